"""The int8 forms, from the arithmetic to a served model."""

import asyncio
import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from benchmarks.networks import minilm, resnet50
from ortserve.app.catalogue.reading import read_folder
from ortserve.app.errors import UserError
from ortserve.workers.faults import LoadError
from ortserve.workers.forms import graph, rewrites, trial
from ortserve.workers.forms.agreement import relative_error, worst_row_error
from ortserve.workers.forms.rewrites import channels, convolutions, graphs, int8, rounding
from ortserve.workers.forms.rewrites.builder import Builder
from ortserve.workers.ipc.load_spec import TEXTS, LoadSpec
from ortserve.workers.process import loading
from ortserve.workers.runner import Device, run
from ortserve.workers.sessions import open_session
from tests.serving import MINILM, serving

CPU = Device("cpu", 1)
RNG = np.random.default_rng


@pytest.fixture(autouse=True)
def always_faster(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("ORTSERVE_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(trial, "_speedup", lambda *_: 2.0)


def model_of(node, shape, **weights):
    x, y = (
        helper.make_tensor_value_info("x", TensorProto.FLOAT, shape),
        onnx.ValueInfoProto(name="y"),
    )
    stored = [numpy_helper.from_array(np.float32(array), name) for name, array in weights.items()]
    made = helper.make_graph(node.take(), "m", [x], [y], stored)
    return helper.make_model(made, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def product(weights):
    node = Builder("m")
    node("MatMul", "x", "w", into="y")
    return model_of(node, ["rows", len(weights)], w=weights)


def answer(model, x):
    session = open_session(model.SerializeToString(), LoadSpec(name="", path=""), CPU)
    return session.run(None, {session.get_inputs()[0].name: np.float32(x)})[0]


def quantized(model, x, limit=1.0, **options):
    int8.quantize(model, int8.observe(model, [{"x": np.float32(x)}]), limit, **options)
    return model


def operators(model):
    return {node.op_type for node in model.graph.node}


def load(folder, precision="int8"):
    runner, traits, _ = loading.load(
        read_folder("m", folder, precision)[0].load_spec, None, CPU, []
    )
    [line] = [finding for finding in traits.report if finding.question == trial.QUESTION]
    return runner, traits, line


def test_the_largest_weights_and_inputs_do_not_saturate():
    """With 127 for each weight, a CPU without VNNI gives about half of this."""
    ones = np.ones((3, 64))
    model = quantized(product(np.ones((64, 64))), RNG(0).normal(size=(9, 64)))
    assert "MatMulIntegerToFloat" in operators(model)
    np.testing.assert_allclose(answer(model, ones), 64, rtol=0.01)


@pytest.mark.parametrize("inputs", [64, 65])
def test_no_two_neighbouring_weights_can_saturate_on_any_cpu(inputs):
    values = rounding.by_column(np.float32(RNG(0).normal(1, 1, (inputs, 500))))[0].astype(int)
    assert np.abs(values[:-1:2] + values[1::2]).max() in (127, 128)


def test_a_row_is_answered_the_same_beside_a_huge_one_and_is_never_clipped():
    weights, rows = RNG(0).normal(size=(64, 64)), RNG(1).normal(size=(40, 64))
    model = quantized(product(weights), np.abs(rows))
    beside = answer(model, [rows[0], rows[1] * 1e6, rows[2] * 0])
    assert np.array_equal(beside[:1], answer(model, rows[:1])) and not beside[2].any()
    positive = np.abs(rows) * 1e3
    assert (
        relative_error({"y": answer(model, positive)}, {"y": np.float32(positive @ weights)}) < 0.02
    )


@pytest.mark.parametrize("shift", [0, 2, -1])
def test_the_nodes_for_few_rows_give_the_same_bits_alone_and_together(shift):
    weights, rows = RNG(0).normal(size=(64, 64)), RNG(1).normal(shift, size=(40, 64))
    usual, lean = (quantized(product(weights), rows, few_rows=few) for few in (False, True))
    rows[1:5] *= np.array([[1e6], [0], [-1], [np.nan]])
    together = answer(lean, rows)
    assert len(lean.graph.node) < len(usual.graph.node)
    assert not together[2].any() and np.isnan(together[4]).all()
    np.testing.assert_array_equal(together, answer(usual, rows))
    np.testing.assert_array_equal(together[:6], [answer(lean, [row])[0] for row in rows[:6]])


@pytest.mark.parametrize("rest", [0, 1e-9])
def test_a_channel_that_was_silent_in_the_samples_may_be_loud_in_a_request(rest):
    weights, rows = RNG(0).normal(size=(256, 64)), np.abs(RNG(1).normal(size=(65, 256)))
    rows[:, :2] *= 30
    weights[:2] /= 30
    rows[1:, 64:] *= rest
    assert rounding.cheapest(np.float32(rows[1:]), [np.float32(weights)], 1).smoothing is not None
    model, exact = quantized(product(weights), rows[1:]), np.float32(rows[:1] @ weights)
    assert relative_error({"y": answer(model, rows[:1])}, {"y": exact}) < 0.05


@pytest.mark.parametrize(
    ("limit", "operator"), [(1, "MatMulIntegerToFloat"), (0.009, "MatMulNBits"), (1e-4, "MatMul")]
)
def test_a_layer_that_loses_too_much_stays_finer(limit, operator):
    weights, rows = RNG(0).normal(size=(512, 64)), RNG(1).normal(size=(64, 512))
    model = quantized(product(weights), rows, limit)
    assert {name for name in operators(model) if "MatMul" in name} == {operator}
    assert (
        relative_error({"y": answer(model, rows)}, {"y": np.float32(rows @ weights)}) < limit * 1.1
    )


def test_one_wrong_row_is_not_hidden_by_the_others():
    expected = [{"y": np.ones(4, "f4")} for _ in range(100)]
    assert worst_row_error([{"y": np.full(4, 1.5, "f4")}, *expected[1:]], expected) == 0.5


@pytest.fixture
def encoder(tmp_path):
    minilm(tmp_path / "model.onnx", layers=1, hidden=96, vocabulary=100)
    return tmp_path


def test_a_form_that_takes_one_scale_from_the_batch_is_never_offered(encoder, monkeypatch):
    def whole_batch(model, *_):
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(
            model, encoder / "usual", op_types_to_quantize=["MatMul"], reduce_range=True
        )
        return onnx.load(encoder / "usual")

    monkeypatch.setattr(graph, "_quantized", whole_batch)
    _, traits, line = load(encoder)
    assert traits.form == "plain" and "one scale from the whole batch" in line.reason
    usual = loading.load(LoadSpec(name="m", path=str(encoder / "usual")), None, CPU, [])[1]
    assert any(each.warning and "--precision int8" in each.reason for each in usual.report)


def test_a_form_that_gains_nothing_is_not_used_and_that_is_said(encoder, monkeypatch):
    monkeypatch.setattr(trial, "_speedup", lambda *_: 1.0)
    (encoder / "model.yaml").write_text("forms: none")
    _, traits, line = load(encoder)
    assert traits.form == "plain" and line.warning
    assert "int8 is not used" in line.reason and "1.00x the plain speed" in line.reason


def test_a_gpu_refuses_int8_and_names_fp16():
    with pytest.raises(LoadError, match="fp16"):
        loading.load(LoadSpec(name="m", path="m", precision="int8"), None, Device("cuda", 1))


def test_a_model_that_is_no_transformer_needs_samples_and_takes_a_table(tmp_path):
    onnx.save(product(RNG(0).normal(size=(64, 64))), tmp_path / "model.onnx")
    assert "name `samples`" in load(tmp_path)[2].reason
    header = ",".join(f"f{n}" for n in range(64))
    np.savetxt(
        tmp_path / "rows.csv", RNG(1).normal(size=(9, 64)), "%f", ",", header=header, comments=""
    )
    (tmp_path / "model.yaml").write_text("samples: rows.csv")
    _, traits, line = load(tmp_path)
    assert traits.form == "int8" and "on 9 samples" in line.reason


def test_samples_of_text_are_read_and_bad_ones_are_named(encoder):
    (encoder / "tokenizer.json").write_text("{}")
    (encoder / "model.yaml").write_text("samples: rows.jsonl\ntask: tensors")
    with pytest.raises(UserError, match=r"samples names 'rows\.jsonl'"):
        read_folder("m", encoder, "int8")
    (encoder / "rows.jsonl").write_text('{"text": "café"}\n{"text": 3}\n')
    with pytest.raises(UserError, match=r"samples: row 1 \(line 2\).*no text"):
        read_folder("m", encoder, "int8")
    (encoder / "rows.jsonl").write_text('"a bare text"\n')
    assert np.load(read_folder("m", encoder, "int8")[0].load_spec.samples)[TEXTS] == "a bare text"
    (encoder / "rows.jsonl").write_text('{"Question": "a?", "context": "café"}\n')
    prepared = read_folder("m", encoder, "int8")[0].load_spec.samples
    assert np.load(prepared)[TEXTS].tolist() == [["a?", "café"]]


def test_convolutions_get_fixed_scales_from_a_folder_of_pictures(tmp_path):
    resnet50(tmp_path / "model.onnx", side=32, width=8)
    config = {"architectures": ["ResNetForImageClassification"], "model_type": "resnet"}
    labels = {"id2label": {n: str(n) for n in range(1000)}}
    (tmp_path / "config.json").write_text(json.dumps(config | labels))
    (tmp_path / "preprocessor_config.json").write_text('{"size": 32}')
    (tmp_path / "model.yaml").write_text("samples: seen\nprecision: int8")
    (tmp_path / "seen").mkdir()
    for n in range(12):
        Image.fromarray(RNG(n).integers(0, 256, (32, 32, 3), "u1")).save(tmp_path / f"seen/{n}.png")
    runner, traits, line = load(tmp_path, "fp32")
    assert traits.form == "int8" and traits.independent_rows and "of labels stay" in line.reason
    parts = runner.session.get_provider_graph_assignment_info()
    assert "QuantizeLinear" in {node.op_type for part in parts for node in part.get_nodes()}
    quiet, loud = ({"pixel_values": np.float32(RNG(0).random((1, 3, 32, 32)) * n)} for n in (1, 99))
    together, alone = (run(runner, feeds, ["logits"])[0] for feeds in ([quiet, loud], [quiet]))
    assert relative_error(together, alone) < 1e-5


@pytest.mark.parametrize(("front", "floats"), [(0, 1), (0.4, 2), (0.6, 3)])
def test_the_first_convolutions_stay_in_floats(front, floats):
    node, value = Builder("m"), "x"
    for _ in range(4):
        value = node("Relu", node("Conv", value, "w"))
    node("Conv", value, "w", into="y")
    model = model_of(node, [1, 8, 9, 9], w=RNG(0).normal(size=(8, 8, 1, 1)) / 2)
    x = np.float32(RNG(1).normal(size=(1, 8, 9, 9)))
    exact, rounded = answer(model, x), convolutions.quantize(model, [{"x": x}], front)
    stored = graphs.constants(rounded.graph)
    layers = [each for each in rounded.graph.node if each.op_type == "Conv"]
    assert [each.input[1] in stored for each in layers] == [n < floats for n in range(5)]
    assert 0 < relative_error({"y": answer(rounded, x)}, {"y": exact}) < 0.05


def test_evening_out_channels_changes_no_result():
    node, shape = Builder("m"), (4, 4, 1, 1)
    first = node("Relu", node("Conv", "x", "a"))
    second = node("Relu", node("Conv", first, "depthwise", group=4))
    joined = node("Add", node("Conv", second, "b"), first)
    # Sigmoid lets no factor through.
    node("Conv", node("Sigmoid", node("Conv", joined, "b")), "b", into="y")
    uneven = RNG(0).normal(size=shape) * np.reshape([1, 30, 0.1, 1], (4, 1, 1, 1))
    weights = {"a": uneven, "depthwise": np.ones((4, 1, 1, 1)), "b": RNG(1).normal(size=shape) / 9}
    model, x = model_of(node, [1, 4, 5, 5], **weights), np.float32(RNG(2).normal(size=(1, 4, 5, 5)))
    before, layers = answer(model, x), convolutions._layers(model.graph)
    seen = convolutions._observe(model, layers, [{"x": x}])
    largest = {name: np.abs(facts[0, :2]).max(0) for name, facts in seen.items()}
    factors = channels.even_out(model.graph, layers, largest)
    convolutions._store(model.graph, layers)
    assert factors[first].argmin() == 1 and factors[first].max() > 4 * factors[first].min()
    np.testing.assert_allclose(answer(model, x), before, atol=1e-5)


@pytest.mark.parametrize("read_whole", [False, True])
def test_a_last_layer_is_narrowed_only_if_nothing_else_reads_it(tmp_path, read_whole):
    node = Builder("m")
    mixed = node("Softmax", "x", axis=1)
    tokens = node("Add", node("MatMul", node("Relu", node("MatMul", mixed, "w")), "w"), mixed)
    first = node("Gather", tokens, 0, axis=1)
    other = node("ReduceMax", tokens, axes=[1], keepdims=0) if read_whole else first
    node("Add", first, other, into="y")
    model = model_of(node, ["rows", "length", 8], w=RNG(0).normal(size=(8, 8)))
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "model.yaml").write_text("forms: all")
    runner, traits, _ = loading.load(read_folder("m", tmp_path, "fp32")[0].load_spec, None, CPU, [])
    assert traits.form == ("plain" if read_whole else "first-token")
    x = np.float32(RNG(1).normal(size=(2, 5, 8)))
    np.testing.assert_allclose(run(runner, [{"x": x}], ["y"])[0]["y"], answer(model, x), atol=1e-5)
    if not read_whole:
        [inner] = graphs.evaluate(
            graphs.load_whole(runner.session._model_path), [tokens], [{"x": x}]
        )
        assert inner[tokens].shape == (2, 1, 8)


TEXTS_UNSEEN = [
    "A small boat on a wide sea",
    "Invoices are due within thirty days of delivery, unless agreed otherwise in writing.",
    "why is the sky blue",
    "He opened the letter twice before he dared to read it. " * 9,
]


async def test_real_texts_keep_their_vectors_alone_and_among_others(tmp_path):
    """The speed that decides whether int8 is used is given, since tests share their cores."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif 'ortserve.workers' in ' '.join(sys.orig_argv):\n"
        "    from ortserve.workers.forms import trial\n    trial._speedup = lambda *_: 2.0\n"
    )

    async def embed(client, text):
        reply = await client.post("/v1/embeddings", json={"input": text})
        return np.array(reply.json()["data"][0]["embedding"])

    with serving(MINILM) as server:
        async with server.async_client() as client:
            plain = [await embed(client, text) for text in TEXTS_UNSEEN]
    with serving(MINILM, "--precision", "int8", env={"PYTHONPATH": str(tmp_path)}) as server:
        async with server.async_client() as client:
            alone = [await embed(client, text) for text in TEXTS_UNSEEN]
            among = await asyncio.gather(*(embed(client, text) for text in TEXTS_UNSEEN * 8))
            # These are sure to share batches, whatever the scheduler makes of separate requests.
            listed = await client.post("/v1/embeddings", json={"input": TEXTS_UNSEEN * 8})
            among += [np.array(each["embedding"]) for each in listed.json()["data"]]
        assert "int8: 2.00x the plain speed, relative error 0.0" in server.log()
        batches = server.http.get("/v2/models/all-MiniLM-L6-v2/stats").json()["model_stats"][0]
    assert batches["execution_count"] < batches["inference_count"]
    assert all(0.99 < a @ b < 0.99999 for a, b in zip(alone, plain, strict=True))
    assert all(a @ b > 0.999 for a, b in zip(alone * 16, among, strict=True))


@pytest.mark.parametrize("limit", [1, 0.009])
def test_a_row_with_a_missing_value_is_answered_with_nan_as_in_fp32(limit):
    weights, rows = RNG(0).normal(size=(512, 64)), RNG(1).normal(size=(64, 512))
    node = Builder("m")
    node("MatMul", node("MatMul", node("Neg", "x"), "w"), "v", into="y")
    model = model_of(node, ["rows", 512], w=weights, v=RNG(2).normal(size=(64, 64)))
    model, holed = quantized(model, rows, limit), rows[:4].copy()
    holed[[1, 2, 3], [0, 300, 511]] = np.nan
    got = answer(model, holed)
    assert np.isnan(got[1:]).all() and np.array_equal(got[:1], answer(model, rows[:4])[:1])
    assert [each.op_type for each in model.graph.node].count("ReduceMean") == 1


@pytest.mark.parametrize("start", ["Relu", "Softmax"])
def test_a_column_of_scores_is_not_taken_for_a_first_token(tmp_path, start):
    node = Builder("m")
    node("Gather", node("MatMul", node(start, "x"), "w"), 0, axis=1, into="y")
    model = model_of(node, ["rows", 64], w=RNG(0).normal(1, 1, size=(64, 64)))
    onnx.save(model, tmp_path / "model.onnx")
    np.save(tmp_path / "rows.npy", x := np.float32(RNG(1).normal(size=(9, 64))))
    (tmp_path / "model.yaml").write_text("samples: rows.npy\nforms: all\nindependent_rows: false")
    runner, traits, _ = load(tmp_path)
    assert traits.form == "int8" or start == "Softmax"
    got = run(runner, [{"x": x}], ["y"])[0]
    assert relative_error(got, {"y": answer(model, x)}) < 0.02


@pytest.mark.parametrize("stored", ["quantised", "fp16"])
def test_a_file_with_nothing_left_to_round_is_not_called_int8(encoder, stored):
    from onnxruntime.quantization import quantize_dynamic

    if stored == "fp16":
        model = graphs.load_whole(rewrites.halved(str(encoder / "model.onnx")))
        onnx.save(model, encoder / "model.onnx")
    else:
        quantize_dynamic(encoder / "model.onnx", encoder / "model.onnx", reduce_range=True)
    _, traits, line = load(encoder)
    assert traits.form == "plain" and line.reason.count("serve its fp32 file") == 1


def test_an_edited_sample_is_tried_anew(tmp_path):
    onnx.save(product(RNG(0).normal(size=(64, 64))), tmp_path / "model.onnx")
    (tmp_path / "model.yaml").write_text("sample: in.npz")
    files = []
    for power in (0, 5):
        x = np.float32(RNG(1).normal(size=(9, 64)) ** power)
        np.savez(tmp_path / "in.npz", x=x)
        runner, _, line = load(tmp_path)
        files.append((runner.session._model_path, line.reason))
    assert files[0][0] != files[1][0] and files[0][1] != files[1][1]


def test_a_transformer_whose_convolutions_cannot_be_rounded_keeps_its_int8(tmp_path, monkeypatch):
    def spoiled(model, *_):
        next(each for each in model.graph.node if each.op_type == "Relu").op_type = "Neg"
        return model

    node = Builder("m")
    tokens = node(
        "Transpose",
        node("Relu", node("Conv", node("Conv", node("Conv", "x", "c"), "c"), "c")),
        perm=[0, 2, 1],
    )
    node("MatMul", node("Add", node("Softmax", tokens), tokens), "w", into="y")
    weights = {"c": RNG(0).normal(size=(64, 64, 1)), "w": RNG(1).normal(size=(64, 64))}
    onnx.save(model_of(node, ["rows", 64, 5], **weights), tmp_path / "model.onnx")
    np.save(tmp_path / "rows.npy", np.float32(RNG(2).normal(size=(9, 64, 5))))
    (tmp_path / "model.yaml").write_text("samples: rows.npy")
    monkeypatch.setattr(convolutions, "quantize", spoiled)
    assert load(tmp_path)[1].form == "int8+finer"
