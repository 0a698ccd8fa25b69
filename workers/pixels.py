"""Puts an image's normalisation into its graph, so that a pixel reaches the device as 3 bytes."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ortserve.workers.faults import LoadError
from ortserve.workers.ipc.load_spec import PIXELS, PixelInput


def prepend_pixels(graph: onnx.GraphProto, pixels: PixelInput) -> None:
    """Replaces a float [rows, 3, height, width] input by a uint8 [rows, height, width, 3] one."""
    (source,) = (value for value in graph.input if value.name == pixels.source)
    kind = source.type.tensor_type
    dims = [dim.dim_value or dim.dim_param or None for dim in kind.shape.dim]
    if len(dims) != 4 or kind.elem_type not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        raise LoadError(f"pixel_bytes needs {source.name!r} to be [batch, 3, height, width] floats")
    sides = pixels.size or dims[2:]
    if any(isinstance(d, int) and d != size for d, size in zip(dims[1:], (3, *sides), strict=True)):
        raise LoadError(f"{source.name!r} has the shape {dims}, and its images are {list(sides)}")
    floats, planes, scaled, shifted, scale, shift = (
        f"{PIXELS}:{step}" for step in ("floats", "planes", "scaled", "shifted", "scale", "shift")
    )
    for name, values in ((scale, pixels.scale), (shift, pixels.shift)):
        array = np.array(values, np.float32).reshape(3, 1, 1)
        graph.initializer.append(numpy_helper.from_array(array, name))
    steps = [
        helper.make_node("Cast", [PIXELS], [floats], floats, to=TensorProto.FLOAT),
        helper.make_node("Transpose", [floats], [planes], planes, perm=[0, 3, 1, 2]),
        helper.make_node("Mul", [planes, scale], [scaled], scaled),
        helper.make_node("Add", [scaled, shift], [shifted], shifted),
        helper.make_node("Cast", [shifted], [source.name], f"{PIXELS}:end", to=kind.elem_type),
    ]
    for node in reversed(steps):
        graph.node.insert(0, node)
    source.CopyFrom(helper.make_tensor_value_info(PIXELS, TensorProto.UINT8, [dims[0], *sides, 3]))
