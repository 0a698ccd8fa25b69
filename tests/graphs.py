"""Builds tiny real ONNX models."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ortserve.workers.ipc.tensors import DTYPES

node = helper.make_node


def tensor(name, datatype, shape):
    element = helper.np_dtype_to_tensor_dtype(DTYPES[datatype])
    return helper.make_tensor_value_info(name, element, shape)


def constant(name, value, dtype=np.float32):
    return numpy_helper.from_array(np.array(value, dtype=dtype), name)


def build(nodes, inputs, outputs, constants=(), opset=17):
    graph = helper.make_graph(nodes, "test", inputs, outputs, list(constants))
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", 2)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def save(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, str(path))
    return path


def scale(factor, shape=("batch", 4)):
    """y = x * factor."""
    return build(
        [node("Mul", ["x", "factor"], ["y"])],
        [tensor("x", "FP32", shape)],
        [tensor("y", "FP32", shape)],
        [constant("factor", factor)],
    )


def lookup_table(value, mebibytes=8):
    """Large, quick to study, and known by its answer."""
    return build(
        [node("Gather", ["table", "x"], ["y"])],
        [tensor("x", "INT64", ["batch", 1])],
        [tensor("y", "FP32", ["batch", 1])],
        [constant("table", np.full(mebibytes << 18, value, np.float32))],
    )
