"""Writes a 3-D edge detector to FOLDER (by default, beside this file). Nothing is downloaded.

It smooths a tile, takes its gradient along each axis and returns the gradient's length. Like a
segmentation network with unpadded convolutions, it returns less than it is given.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# As in pipeline.py.
TILE = 64
HALO = 2


def detector() -> onnx.ModelProto:
    blur, slope = np.array([0.25, 0.5, 0.25]), np.array([-0.5, 0, 0.5])
    sobel = [(slope, blur, blur), (blur, slope, blur), (blur, blur, slope)]
    kernels = {
        name: np.array([[np.einsum("i,j,k->ijk", *axes)] for axes in filters], np.float32)
        for name, filters in {"gaussian": [(blur, blur, blur)], "sobel": sobel}.items()
    }
    nodes = [
        helper.make_node("Conv", ["tile", "gaussian"], ["smooth"]),
        helper.make_node("Conv", ["smooth", "sobel"], ["gradient"]),
        helper.make_node("ReduceL2", ["gradient"], ["edges"], axes=[1]),
    ]

    def cube(name: str, side: int) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 1, *[side] * 3])

    weights = [numpy_helper.from_array(kernel, name) for name, kernel in kernels.items()]
    inputs, outputs = [cube("tile", TILE + 2 * HALO)], [cube("edges", TILE)]
    graph = helper.make_graph(nodes, "detector", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def export(folder: Path) -> None:
    onnx.save(detector(), folder / "detector.onnx")


if __name__ == "__main__":
    export(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
