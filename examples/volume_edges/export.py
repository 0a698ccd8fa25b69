"""Writes a 3-D edge detector to FOLDER (by default, beside this file). Nothing is downloaded.

It smooths a tile again and again, takes the gradient's length at each scale, and keeps the
strongest. Like a segmentation network with unpadded convolutions, it returns less than it is given.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# As in pipeline.py.
TILE = 64
HALO = 5
# Each smoothing uses up a voxel of the halo, and the gradient one more.
SCALES = HALO - 1


def kernels(*filters: tuple[np.ndarray, ...]) -> np.ndarray:
    return np.array([[np.einsum("i,j,k->ijk", *axes)] for axes in filters], np.float32)


def cube(name: str, side: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 1, side, side, side])


def detector(scales: int) -> onnx.ModelProto:
    blur, slope = np.array([0.25, 0.5, 0.25]), np.array([-0.5, 0, 0.5])
    sobel = kernels((slope, blur, blur), (blur, slope, blur), (blur, blur, slope))
    weights = {"gaussian": kernels((blur, blur, blur)), "axes": np.array([2, 3, 4], np.int64)}
    nodes, smooth = [], "tile"
    for n in range(1, scales + 1):
        # Smoothing flattens every edge, so the coarser scales are weighted up.
        weights[f"sobel{n}"] = sobel * n**0.25
        weights[f"from{n}"] = np.full(3, SCALES - n, np.int64)
        weights[f"to{n}"] = weights[f"from{n}"] + TILE + 2
        nodes += [
            helper.make_node("Conv", [smooth, "gaussian"], [f"smooth{n}"]),
            helper.make_node("Slice", [f"smooth{n}", f"from{n}", f"to{n}", "axes"], [f"core{n}"]),
            helper.make_node("Conv", [f"core{n}", f"sobel{n}"], [f"gradient{n}"]),
            helper.make_node("ReduceL2", [f"gradient{n}"], [f"edges{n}"], axes=[1]),
        ]
        smooth = f"smooth{n}"
    nodes.append(helper.make_node("Max", [f"edges{n + 1}" for n in range(scales)], ["edges"]))
    constants = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    inputs, outputs = [cube("tile", TILE + 2 * HALO)], [cube("edges", TILE)]
    graph = helper.make_graph(nodes, "detector", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def export(folder: Path, scales: int = SCALES) -> None:
    onnx.save(detector(scales), folder / "detector.onnx")


if __name__ == "__main__":
    export(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
