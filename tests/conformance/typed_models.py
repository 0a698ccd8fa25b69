"""The models that generated clients are checked against."""

import numpy as np
from onnx import TensorProto, helper

from tests.graphs import build, constant, node, save, scale, tensor

PIPELINE = """
async def predict(models, text: str, times: int = 2, suffix: str | None = None) -> list[str]:
    return [text + (suffix or "")] * max(0, min(times, 5))
"""


def write_models(folder):
    """The arguments that serve them."""
    tally = build(
        [
            node("Add", ["features", "features"], ["scaled"]),
            node("Add", ["count", "one"], ["total"]),
            node("Identity", ["label"], ["echo"]),
        ],
        [
            tensor("features", "FP32", ["batch", 2]),
            tensor("count", "INT64", ["batch"]),
            tensor("label", "BYTES", ["batch"]),
        ],
        [
            tensor("scaled", "FP32", ["batch", 2]),
            tensor("total", "INT64", ["batch"]),
            tensor("echo", "BYTES", ["batch"]),
        ],
        [constant("one", 1, np.int64)],
    )
    awkward = build(
        [node("Mul", ["input.1", "gpu_0/gain"], ["class"]), node("Not", ["2nd"], ["for"])],
        [
            tensor("input.1", "FP64", ["batch", 2, "width"]),
            tensor("gpu_0/gain", "FP64", []),
            tensor("2nd", "BOOL", ["batch"]),
        ],
        [tensor("class", "FP64", ["batch", 2, "width"]), tensor("for", "BOOL", ["batch"])],
    )
    (folder / "repeat").mkdir()
    (folder / "repeat" / "pipeline.py").write_text(PIPELINE)
    return [
        save(tally, folder / "tally.onnx"),
        save(scale(3, ("batch", 2)), folder / "triple.onnx"),
        save(awkward, folder / "3d-net.v2.onnx"),
        save(_classifier(), folder / "classes.onnx"),
        folder / "repeat",
    ]


def _classifier():
    score = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.STRING, score))
    zipped = node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", classlabels_strings=["no", "yes"])
    return build([zipped], [tensor("x", "FP32", ["batch", 2])], [helper.make_value_info("y", maps)])
