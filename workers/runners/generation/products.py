"""Joins the products that read one tensor, as those of queries, keys and values do.

A step of one row is bound by the start of each node and by its threads' meeting at the end.
"""

from collections import defaultdict

import numpy as np
import onnx
from onnx import numpy_helper

from ortserve.workers.forms.rewrites import graphs
from ortserve.workers.forms.rewrites.builder import Builder
from ortserve.workers.reductions import standard_opset

_FIRST_OPSET_WITH_SIZES_AS_INPUT = 13


def join_products(model: onnx.ModelProto) -> None:
    graph, node = model.graph, Builder("joined")
    constants = graphs.constants(graph)
    siblings: dict[str, list[onnx.NodeProto]] = defaultdict(list)
    for old in graph.node:
        if old.op_type == "MatMul" and (weights := constants.get(old.input[1])):
            siblings[old.input[0]] += [old] * (len(weights.dims) == 2)
    groups = {each.output[0]: group for group in siblings.values() for each in group if group[1:]}
    wholes: dict[tuple[str, ...], str] = {}
    for old in graph.node:
        if not (group := groups.get(old.output[0])):
            if old.op_type == "GroupQueryAttention" and (whole := wholes.get(tuple(old.input[:3]))):
                old.input[:3] = [whole, "", ""]
            node.nodes.append(old)
        elif old.output[0] == group[0].output[0]:
            parts = [numpy_helper.to_array(constants[each.input[1]]) for each in group]
            names, name = [each.output[0] for each in group], f"{old.output[0]}:joined"
            graph.initializer.append(numpy_helper.from_array(np.hstack(parts), name))
            whole = wholes[tuple(names)] = node("MatMul", old.input[0], name)
            sizes = [part.shape[1] for part in parts]
            if standard_opset(model) >= _FIRST_OPSET_WITH_SIZES_AS_INPUT:
                node.several("Split", (whole, sizes), names, axis=-1)
            else:
                node.several("Split", (whole,), names, axis=-1, split=sizes)
    graphs.replace_nodes(graph, node.take())
