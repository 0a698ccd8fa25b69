"""Each rewrite gives the original's answers, or leaves the graph alone."""

import numpy as np
import onnx
import onnxruntime
import pytest

from ortserve.workers.forms import rewrites
from ortserve.workers.forms.agreement import relative_error
from ortserve.workers.forms.rewrites import attention, attention_check, host_values, mask_lengths
from ortserve.workers.ipc.samples import make_inputs
from tests.graphs import save
from tests.workers.models import floats, parse, studied
from tests.workers.study.test_exports import EXPORTS, exported

ENCODERS = sorted(name for name in EXPORTS if name.startswith(("bert-", "distilbert-sdpa")))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTSERVE_CACHE", str(tmp_path / "cache"))


def answers(model, feed):
    model = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return dict(enumerate(session.run(None, feed)))


def count(path, operator):
    return sum(node.op_type == operator for node in onnx.load(path).graph.node)


@pytest.mark.parametrize("name", ENCODERS)
def test_attention_is_fused_however_it_was_exported(tmp_path, name):
    path, traits = studied(tmp_path, exported(name))
    fused = rewrites.fused(path, traits)
    assert (count(fused, "Attention"), count(fused, "Softmax")) == (count(path, "Softmax"), 0)
    feed = make_inputs(traits, 4, 20, np.random.default_rng(0))
    mask = feed["attention_mask"]
    mask[1, :6] = mask[2, 3:9] = mask[3] = 0
    assert relative_error(answers(fused, feed), answers(path, feed)) < 1e-3
    mask[...] = np.arange(20) < np.array([[20], [1], [7], [19]])
    by_length = answers(fused, feed | {mask_lengths.INPUT: mask_lengths.BY_LENGTH})
    assert relative_error(by_length, answers(path, feed)) < 1e-5


def with_window(model, reach):
    """Each position attends only to those within reach, by way of the padding mask's addend."""
    addend = next(attention.Finder(model.graph).blocks()).addends[0]
    window = parse(f"""(int64[n,t] attention_mask, float[n,1,t,t] whole) => (float[n,1,t,t] near) {{
        zero = Constant<value = int64 {{0}}>()  one = Constant<value = int64 {{1}}>()
        last = Constant<value = int64[1] {{1}}>()  reach = Constant<value = int64 {{{reach}}}>()
        lowest = Constant<value = float {{-3.4028235e38}}>()
        sizes = Shape(attention_mask)  length = Gather(sizes, one)
        keys = Range(zero, length, one)  queries = Unsqueeze(keys, last)
        signed = Sub(keys, queries)  apart = Abs(signed)  far = Greater(apart, reach)
        near = Where(far, lowest, whole) }}""").graph.node
    return changed(model, addend, window)


def changed(model, name, change):
    """The tensor passes through these nodes, which read it as `whole`."""
    change[-1].output[0] = name
    nodes = list(model.graph.node)
    place = next(index for index, node in enumerate(nodes) if name in node.output)
    nodes[place].output[0] = "whole"
    nodes[place + 1 : place + 1] = change
    return onnx.helper.make_model(
        onnx.helper.make_graph(
            nodes, "g", model.graph.input, model.graph.output, model.graph.initializer
        ),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
    )


@pytest.mark.parametrize(("reach", "fused"), [(30, False), (1000, True)])
def test_a_sliding_window_is_not_taken_for_padding(tmp_path, reach, fused):
    _, traits = studied(tmp_path, exported("bert-eager-script-4.57"))
    model = with_window(exported("bert-eager-script-4.57"), reach)
    assert bool(attention_check.confirmed(model, attention.Finder(model.graph), traits)) == fused


@pytest.mark.parametrize(
    ("size", "blocks"),
    [
        ("n = Gather(sizes, one)", 2),
        ("n = Gather(sizes, two)", 1),
        ("t = Gather(sizes, two) n = Range(zero, t, one)", 1),
    ],
    ids=["heads", "length", "position"],
)
def test_a_scale_that_changes_in_long_rows_is_not_taken_for_a_constant(tmp_path, size, blocks):
    model = exported("bert-eager-script-4.57")
    _, traits = studied(tmp_path, model)
    scaled = parse(f"""(float[n,h,t,t] whole) => (float[n,h,t,t] scaled) {{
        zero = Constant<value_int = 0>()  one = Constant<value_int = 1>()
        two = Constant<value_int = 2>()
        least = Constant<value_float = 1.0>()  trained = Constant<value_float = 32.0>()
        sizes = Shape(whole)  {size}
        f = Cast<to=1>(n)  share = Div(f, trained)  scale = Max(share, least)
        scaled = Mul(whole, scale) }}""").graph.node
    model = changed(model, next(attention.Finder(model.graph).blocks()).scores, scaled)
    assert len(attention_check.confirmed(model, attention.Finder(model.graph), traits)) == blocks


def test_a_divisor_that_follows_the_length_survives_the_whole_fusion(tmp_path):
    model = exported("bert-eager-script-4.57")
    finder = attention.Finder(model.graph)
    divisor = finder.makers[next(finder.blocks()).scores].input[1]
    grown = parse("""(int64[n,t] input_ids, float whole) => (float grown) {
        one = Constant<value_int = 1>()
        least = Constant<value_float = 1.0>()  trained = Constant<value_float = 32.0>()
        sizes = Shape(input_ids)  n = Gather(sizes, one)
        f = Cast<to=1>(n)  share = Div(f, trained)  scale = Max(share, least)
        grown = Mul(whole, scale) }""").graph.node
    path, traits = studied(tmp_path, changed(model, divisor, grown))
    fused = rewrites.fused(path, traits)
    assert (count(fused, "Attention"), count(fused, "Softmax")) == (0, 2)
    feed = make_inputs(traits, 2, 64, np.random.default_rng(0))
    assert relative_error(answers(fused, feed), answers(path, feed)) < 1e-5


@pytest.mark.parametrize(
    "body",
    [
        "n = Gather(s, one) f = Cast<to=1>(n) r = Sqrt(f) y = Div(x, r)",
        "n = ReduceProd(s) m = Neg(n) i = Cast<to=7>(x) j = Add(i, m) y = Cast<to=1>(j)",
        "n = Gather(s, one) long = Greater(n, one) m = Neg(x) y = Where(long, x, m)",
        "n = Gather(s, one) f = Cast<to=10>(n) h = Cast<to=10>(x) p = Mul(h, f) y = Cast<to=1>(p)",
    ],
)
def test_a_number_from_a_shape_keeps_its_value_on_its_way_to_the_device(body):
    text = f"(float[n,t] x) => (float[n,t] y) <int64 one = {{1}}> {{ s = Shape(x) {body} }}"
    moved = host_values.move_host_values(parse(text))
    assert host_values.has_host_values(parse(text))
    assert "Range" in {node.op_type for node in moved.graph.node}
    for shape in (1, 1), (3, 7), (2, 3000):
        feed = {"x": 9 * floats(*shape)}
        np.testing.assert_array_equal(answers(moved, feed)[0], answers(parse(text), feed)[0])


def test_weights_that_are_links_as_in_the_hubs_cache_are_rewritten(tmp_path):
    model, blobs, snapshot = exported(ENCODERS[0]), tmp_path / "blobs", tmp_path / "snapshot"
    plain, traits = studied(tmp_path, model)
    save(model, blobs / "model.onnx")
    onnx.save(model, blobs / "model.onnx", save_as_external_data=True, location="weights")
    snapshot.mkdir()
    for file in blobs.iterdir():
        (snapshot / file.name).symlink_to(file)
    rewritten = rewrites.halved(rewrites.fused(str(snapshot / "model.onnx"), traits))
    feed = make_inputs(traits, 2, 9, np.random.default_rng(0))
    assert 0 < relative_error(answers(rewritten, feed), answers(plain, feed)) < 2e-2
