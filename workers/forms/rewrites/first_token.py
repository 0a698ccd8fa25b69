"""Computes the end of a classifier's last layer for the one token that the classifier reads.

After the last attention, no token depends on another. That leaves three quarters of a layer whose
result is thrown away for every token but the first.
"""

from collections import Counter

import onnx
from onnx import numpy_helper

from ortserve.workers.forms.rewrites import graphs
from ortserve.workers.forms.rewrites.builder import Builder

_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Erf", "Tanh", "Sigmoid", "Relu", "Gelu"),
    *("Identity", "Cast"),
}


def suits(graph: onnx.GraphProto) -> bool:
    """With no attention, what is taken along axis 1 is a column of scores, and no token."""
    attends = any(node.op_type == "Softmax" for node in graph.node)
    return attends and any(node.op_type == "MatMul" for node in _tail(graph).values())


def narrow(model: onnx.ModelProto) -> onnx.ModelProto:
    graph, node = model.graph, Builder("first")
    tail, sources = _tail(graph), graphs.value_sources(graph)
    for old in graph.node:
        for index, name in enumerate(old.input if old.output[0] in tail else ()):
            if sources.get(name) and name not in tail:
                # Not -2, which may be the rows' axis: a trial on single rows would miss that.
                old.input[index] = node("Gather", name, [0], axis=1)
        node.nodes.append(old)
    graphs.replace_nodes(graph, node.take())
    # The lengths that they state no longer hold.
    for index in reversed(range(len(graph.value_info))):
        if graph.value_info[index].name in tail:
            del graph.value_info[index]
    return model


def _tail(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    """By their outputs, the nodes that treat tokens one by one, and whose first alone is read."""
    constants, sources = graphs.constants(graph), graphs.value_sources(graph)
    unsettled = Counter(name for node in graph.node for name in graphs.reads(node))
    unsettled.update(value.name for value in graph.output)
    tail = {}
    for node in reversed(graph.node):
        name = node.output[0]
        if _takes_first_token(node, constants):
            unsettled[node.input[0]] -= 1
        elif name in unsettled and not unsettled[name] and sources.get(name):
            fixed = [constants.get(each) for each in node.input if not sources.get(each)]
            if len(node.output) == 1 and _is_by_token(node, fixed, constants):
                tail[name] = node
                unsettled.subtract(node.input)
    return tail


def _takes_first_token(node: onnx.NodeProto, constants: dict[str, onnx.TensorProto]) -> bool:
    if node.op_type != "Gather" or graphs.attributes(node).get("axis") != 1:
        return False
    index = constants.get(node.input[1])
    return bool(index and not index.dims and numpy_helper.to_array(index) == 0)


def _is_by_token(
    node: onnx.NodeProto,
    fixed: list[onnx.TensorProto | None],
    constants: dict[str, onnx.TensorProto],
) -> bool:
    settings = graphs.attributes(node)
    if node.op_type == "MatMul":
        return node.input[1] in constants and len(constants[node.input[1]].dims) == 2
    if not all(each and len(each.dims) <= 1 for each in fixed):
        return False
    if node.op_type == "ReduceMean":
        return settings.get("axes") == [-1] and settings.get("keepdims", 1) == 1
    if node.op_type == "LayerNormalization":
        return bool(settings.get("axis", -1) == -1)
    return node.op_type in _ELEMENTWISE
