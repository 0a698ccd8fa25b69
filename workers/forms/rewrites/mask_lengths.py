"""Lets one session give its attention either the whole mask or each row's length.

The fastest kernels take only lengths, which are right only for right-padded rows. The operator
tells the two apart by their rank, so an extra input chooses between them: by default the mask is
summed along an added axis of one, and with `BY_LENGTH` along its length.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ortserve.workers.forms.rewrites import graphs
from ortserve.workers.reductions import standard_opset

INPUT = "ortserve:mask_shape"
BY_LENGTH = np.array([0, 0], np.int64)
_WHOLE = np.array([0, 0, 1], np.int64)
# Before it, no initializer may be overridden.
_OLDEST_IR = 4
_FIRST_OPSET_WITH_AXES_INPUT = 13


def offer_lengths(model: onnx.ModelProto, mask: str) -> None:
    graph = model.graph
    casts = {n.output[0] for n in graph.node if n.op_type == "Cast" and n.input[0] == mask}
    users = [
        node
        for node in graph.node
        if (node.domain, node.op_type) == (graphs.CONTRIB, "Attention")
        and casts.intersection(node.input[3:4])
    ]
    if not users or model.ir_version < _OLDEST_IR:
        return
    whole, shaped, axes, index = (f"{INPUT}:{part}" for part in ("mask", "shaped", "axes", "index"))
    total = helper.make_node("ReduceSum", [shaped], [index], index, keepdims=0)
    if standard_opset(model) < _FIRST_OPSET_WITH_AXES_INPUT:
        total.attribute.append(helper.make_attribute("axes", [-1]))
    else:
        total.input.append(axes)
        graph.initializer.append(numpy_helper.from_array(np.array([-1], np.int64), axes))
    graph.initializer.append(numpy_helper.from_array(_WHOLE, INPUT))
    graph.input.append(helper.make_tensor_value_info(INPUT, TensorProto.INT64, [None]))
    for node in users:
        node.input[3] = index
    first = [
        helper.make_node("Cast", [mask], [whole], whole, to=TensorProto.INT32),
        helper.make_node("Reshape", [whole, INPUT], [shaped], shaped),
        total,
    ]
    graphs.replace_nodes(graph, [*first, *graph.node])
