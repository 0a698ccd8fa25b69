import json
import re

import pytest

from ortserve.app.catalogue import Catalogue
from ortserve.app.errors import UserError
from ortserve.app.formats.signature import describe
from ortserve.workers.ipc.traits import ModelTraits, TensorSpec
from tests.graphs import scale
from tests.models.layouts import SCALE_TENSORS, encoder, entries, entry, triton_model, write


def graph(x=("batch", 4), y=("batch", 4), extra=(), independent=True, datatype="FP32"):
    return ModelTraits(
        inputs=(TensorSpec("x", "FP32", x), *extra),
        outputs=(TensorSpec("y", datatype, y),),
        independent_rows=independent,
    )


def in_repository(tmp_path, config, traits):
    return describe(entry(triton_model(tmp_path / "net", config)), traits)


def tensors(x, y="dims: 4", limit=8):
    return f"""max_batch_size: {limit}
        input {{ name: "x" data_type: TYPE_FP32 {x} }}
        output {{ name: "y" data_type: TYPE_FP32 {y} }}"""


@pytest.mark.parametrize(
    ("declared", "shape"),
    [((), ()), (("batch",), (-1,)), ((None, 3, "n"), (-1, 3, -1)), ((2, 0), (2, 0)), (None, None)],
)
def test_an_ordinary_model_keeps_its_shapes(tmp_path, declared, shape):
    found = entry(write(tmp_path / "net", {"model.onnx": scale(1)}))
    signature = describe(found, graph(declared, declared, independent=False))
    assert (signature.inputs["x"].shape, signature.outputs["y"].shape) == (shape, shape)
    assert (signature.inputs["x"].graph_shape, signature.max_rows) == (None, None)
    assert signature.batched == (declared == ("batch",))
    assert (signature.config["name"], signature.config["max_batch_size"]) == ("net", 0)
    assert "dynamic_batching" not in signature.config


def test_a_tasks_own_output_is_hidden(tmp_path):
    files = {"model.onnx": encoder(), "tokenizer.json": {}, "model.yaml": "pooling: mean"}
    outputs = [TensorSpec(n, "FP32", None) for n in ("last_hidden_state", "ortserve:embedding")]
    signature = describe(
        entry(write(tmp_path, files)), ModelTraits(inputs=(), outputs=tuple(outputs))
    )
    assert list(signature.outputs) == ["last_hidden_state"]
    assert "ortserve:embedding" not in json.dumps(signature.config)


def test_a_pipeline_shows_the_tensors_that_it_declares(tmp_path):
    manifest = """
        inputs: [{name: text, datatype: BYTES, shape: [-1]}]
        outputs: [{name: count, datatype: INT64, shape: []}]
    """
    (found,) = entries(write(tmp_path, {"pipeline.py": "", "model.yaml": manifest}))
    signature = describe(found, ModelTraits(inputs=(), outputs=()))
    assert (signature.inputs["text"].shape, signature.outputs["count"].shape) == ((-1,), ())
    assert signature.config["input"][0]["data_type"] == "TYPE_STRING"


@pytest.mark.parametrize(
    ("config", "declared", "limit", "shape", "graph_shape", "dims"),
    [
        (None, ("batch", 4), 1024, (-1, 4), None, [4]),
        ("max_batch_size: 0", ("batch", 4), 1024, (-1, 4), None, [4]),
        ("max_batch_size: 16", ("batch", "n"), 16, (-1, -1), None, [-1]),
        (None, ("batch",), 1024, (-1, 1), (-1,), [1]),
        (None, (2, 4), 0, (2, 4), None, [2, 4]),
        (None, (), 0, (1,), (), [1]),
        ('input { name: "x" dims: [-1, 4] }', ("batch", 4), 0, (-1, 4), None, [-1, 4]),
        ('input { name: "x" dims: [4] }', ("batch", 4), 1024, (-1, 4), None, [4]),
        ('output { name: "y" }', ("batch", 4), 1024, (-1, 4), None, [4]),
    ],
)
def test_auto_completion(tmp_path, config, declared, limit, shape, graph_shape, dims):
    signature = in_repository(tmp_path, config, graph(declared, declared))
    for port in (signature.inputs["x"], signature.outputs["y"]):
        assert (port.shape, port.graph_shape) == (shape, graph_shape)
    assert (signature.batched, signature.max_rows) == (limit > 0, limit or None)
    reply = signature.config
    assert (reply["max_batch_size"], "dynamic_batching" in reply) == (limit, limit > 0)
    assert reply["input"][0]["dims"] == reply["output"][0]["dims"] == dims
    # Clients fetch the configuration and load it back.
    (again,) = Catalogue([str(tmp_path)], "fp32").read("net", json.dumps(reply))
    assert describe(again, graph(declared, declared)) == signature


def test_the_reply_does_not_claim_merging_that_the_study_ruled_out(tmp_path):
    reply = in_repository(tmp_path, None, graph(independent=False)).config
    assert reply["max_batch_size"] > 0
    assert "dynamic_batching" not in reply


@pytest.mark.parametrize(
    ("written", "limit", "declared", "shape", "graph_shape"),
    [
        ("dims: 4", 8, ("batch", "n"), (-1, 4), None),
        ("dims: [-1, 4]", 0, ("batch", 4), (-1, 4), None),
        ("dims: 1 reshape { shape: [] }", 8, ("batch",), (-1, 1), (-1,)),
        ("dims: 6 reshape { shape: [2, 3] }", 8, ("batch", 2, 3), (-1, 6), (-1, 2, 3)),
        ("dims: [-1, 1] reshape { shape: -1 }", 8, ("batch", "n"), (-1, -1, 1), (-1, -1)),
        ("dims: 1", 0, (), (1,), ()),
        ("dims: 5", 8, None, (-1, 5), None),
    ],
)
def test_clients_see_the_configured_dims(tmp_path, written, limit, declared, shape, graph_shape):
    signature = in_repository(tmp_path, tensors(written, written, limit), graph(declared, declared))
    for port in (signature.inputs["x"], signature.outputs["y"]):
        assert (port.shape, port.graph_shape) == (shape, graph_shape)
    assert "dynamic_batching" not in signature.config


def test_the_reply_echoes_the_file_with_numbers_as_numbers(tmp_path):
    config = tensors("dims: 4 format: FORMAT_NCHW")
    config += "dynamic_batching { max_queue_delay_microseconds: 100 }"
    reply = in_repository(tmp_path, config, graph()).config
    assert reply["input"][0]["format"] == "FORMAT_NCHW"
    assert reply["dynamic_batching"]["max_queue_delay_microseconds"] == 100
    assert (reply["platform"], reply["backend"]) == ("onnxruntime_onnx", "onnxruntime")
    assert "sequence_batching" not in reply


def test_only_listed_outputs_and_weights_are_shown(tmp_path):
    weights = (TensorSpec("w", "FP32", (4,), optional=True),)
    traits = graph(extra=weights)
    traits = ModelTraits(inputs=traits.inputs, outputs=(*traits.outputs, *weights))
    signature = in_repository(tmp_path, tensors("dims: 4"), traits)
    assert (list(signature.inputs), list(signature.outputs)) == (["x"], ["y"])
    config = tensors("dims: [-1, 4]", "dims: [-1, 4]", 0)
    config += 'input { name: "w" data_type: TYPE_FP32 dims: 4 optional: true }'
    assert in_repository(tmp_path, config, traits).inputs["w"].optional
    assert list(in_repository(tmp_path, "", graph(extra=weights)).inputs) == ["x"]


@pytest.mark.parametrize(
    ("config", "traits", "message"),
    [
        (tensors("dims: 5"), graph(), "'x' has the shape [-1, 5], with the batch dimension"),
        (tensors("dims: [-1, 4]"), graph(), "but [-1, 4] in the graph"),
        (SCALE_TENSORS, graph(), "'x' has the shape [4], but [-1, 4] in the graph"),
        (tensors(""), graph(), "'x' has no dims"),
        (tensors("dims: -2"), graph(), "below -1"),
        (tensors("dims: 5 reshape { shape: 4 }"), graph(), "cannot be reshaped from [5] to [4]"),
        (tensors("dims: 4 optional: true"), graph(), "'x' is marked optional"),
        (tensors("dims: 4"), graph(datatype="INT64"), "TYPE_FP32, but is TYPE_INT64 in the graph"),
        (tensors("dims: 4").replace('"y"', '"z"'), graph(), "'z' is not in the graph, which has y"),
        (tensors("dims: 4"), graph(extra=[TensorSpec("k", "INT64", ())]), "'k' is not listed"),
        (
            tensors("dims: 4"),
            graph(y=(1, 4)),
            "'y' has the shape [1, 4] in the graph, with no free",
        ),
        ("max_batch_size: 4", graph(x=(2, 4)), "so max_batch_size must be 0"),
    ],
)
def test_a_config_that_contradicts_the_graph_is_refused(tmp_path, config, traits, message):
    with pytest.raises(UserError, match="^net version 1: config.pbtxt: .*" + re.escape(message)):
        in_repository(tmp_path, config, traits)


def labels(tmp_path, text, classes=4, triton=False):
    if triton:
        folder = triton_model(tmp_path / "net", 'output { name: "y" label_filename: "names.txt" }')
    else:
        folder = write(tmp_path, {"model.onnx": scale(1), "model.yaml": "labels: {y: names.txt}"})
    found = entry(write(folder, {"names.txt": text}))
    return describe(found, graph(y=("batch", classes))).outputs["y"].labels


@pytest.mark.parametrize("triton", [False, True])
@pytest.mark.parametrize(
    "saved",
    [
        "thé\ncafé, noir\n茶\n#1",
        "\ufeffthé\r\ncafé, noir\r\n茶\r\n#1\r\n\r\n",
        "thé \rcafé, noir\t\r茶\r#1\r",
        "\nthé\n\ncafé, noir\n\n茶\n\n#1\n",
        "# The drinks\n\nthé\ncafé, noir\n# and more\n茶\n#1\n",
    ],
)
def test_labels_are_the_same_however_they_were_saved(tmp_path, saved, triton):
    assert labels(tmp_path, saved, triton=triton) == ("thé", "café, noir", "茶", "#1")


def test_a_blank_line_names_a_class_where_the_count_says_so(tmp_path):
    assert labels(tmp_path, "\na\n# b\nc\n") == ("", "a", "# b", "c")
    assert labels(tmp_path, "a\nb\nc\n \n") == ("a", "b", "c", "")


def test_labels_that_may_be_shifted_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"names\.txt, line 2, may or may not stand for a class"):
        labels(tmp_path, "a\n\nb", classes="n")
    with pytest.raises(UserError, match="has 5 labels, but 'y' has 4 classes"):
        labels(tmp_path, "label\na\nb\nc\nd")


def test_triton_allows_classes_with_no_label(tmp_path):
    assert labels(tmp_path, "a\nb\n\n", triton=True) == ("a", "b")


def test_labels_for_an_unknown_output_are_refused(tmp_path):
    files = {"model.onnx": scale(1), "model.yaml": "labels: {z: l.txt}", "l.txt": "a"}
    with pytest.raises(UserError, match="labels names 'z', but the outputs are y"):
        describe(entry(write(tmp_path, files)), graph())
