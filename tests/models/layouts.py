"""Writes model folders, and reads them as the server does."""

import json

import numpy as np
import onnx
from msgspec.structs import replace

from ortserve.app.catalogue import Catalogue
from ortserve.app.formats.entry import Files
from tests.graphs import build, constant, node, save, scale, tensor

SCALE_TENSORS = """
input [ { name: "x" data_type: TYPE_FP32 dims: [ 4 ] } ]
output [ { name: "y" data_type: TYPE_FP32 dims: [ 4 ] } ]
"""


def write(folder, files):
    """Each file from a model, a JSON value, text or bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, onnx.ModelProto):
            save(content, path)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_bytes(
                (content if isinstance(content, str) else json.dumps(content)).encode()
            )
    return folder


def triton_model(folder, config=None, versions=(1,)):
    """Version N multiplies by N."""
    files = {f"{version}/model.onnx": scale(version) for version in versions}
    return write(folder, files | ({} if config is None else {"config.pbtxt": config}))


def entries(*arguments, precision="fp32"):
    catalogue = Catalogue([str(argument) for argument in arguments], precision)
    return [entry for name in catalogue.names() for entry in catalogue.read(name)]


def entry(argument, **options):
    """Without the stamps of its files, so that it equals a reading of equal content."""
    (only,) = entries(argument, **options)
    return replace(only, files=Files())


def projection(weights):
    """y = x @ weights."""
    return build(
        [node("MatMul", ["x", "weights"], ["y"])],
        [tensor("x", "FP32", ["batch", weights.shape[0]])],
        [tensor("y", "FP32", ["batch", weights.shape[1]])],
        [constant("weights", weights)],
    )


def save_with_external_weights(path, weights=None, location="weights.bin"):
    path.parent.mkdir(parents=True, exist_ok=True)
    model = projection(np.eye(4) * 3 if weights is None else weights)
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def encoder(outputs=("last_hidden_state",), inputs=("input_ids", "attention_mask")):
    """Looks each token up in a table; `sentence_embedding` and `logits` are means over tokens."""
    pooled = {"sentence_embedding", "logits"}
    nodes = [node("Gather", ["table", inputs[0]], ["tokens"])]
    for name in outputs:
        mean = node("ReduceMean", ["tokens"], [name], axes=[1], keepdims=0)
        nodes.append(mean if name in pooled else node("Identity", ["tokens"], [name]))
    return build(
        nodes,
        [tensor(name, "INT64", ["batch", "length"]) for name in inputs],
        [
            tensor(n, "FP32", ["batch", 2] if n in pooled else ["batch", "length", 2])
            for n in outputs
        ],
        [constant("table", np.arange(20).reshape(10, 2))],
    )
