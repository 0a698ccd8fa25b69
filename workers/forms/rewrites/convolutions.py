"""Convolutions in 8-bit integers, with scales that are fixed beforehand from real inputs.

Fixed scales leave each row's answer to that row alone. ONNX Runtime's quantiser writes the graph.
It is told the weights' scales, since its own either saturate without VNNI or give up a whole bit.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ortserve.workers.forms.rewrites import graphs, rounding
from ortserve.workers.ipc.tensors import Array, Tensors
from ortserve.workers.reductions import standard_opset

# The first with a scale for each channel.
_LEAST_OPSET = 13
# Left in floats between two convolutions, each would cost two conversions.
_BETWEEN = ("Add", "Relu", "Clip", "MaxPool", "Concat", "GlobalAveragePool")


def suits(graph: onnx.GraphProto) -> bool:
    """A vision transformer's one convolution is too little work to be worth its error."""
    return len(_weights(graph)) > 2


def quantize(
    model: onnx.ModelProto, feeds: Sequence[Tensors], layer_error: float
) -> onnx.ModelProto:
    """A convolution whose input would lose more than `layer_error` stays in floats."""
    from onnxruntime.quantization import QuantType, quantize_static

    if standard_opset(model) < _LEAST_OPSET:
        model = onnx.version_converter.convert_version(model, _LEAST_OPSET)
    graph = model.graph
    _name_everything(graph)
    weights = _weights(graph)
    convolutions = [
        node for node in graph.node if node.op_type == "Conv" and node.input[1] in weights
    ]
    errors = _input_errors(model, [node.input[0] for node in convolutions], feeds)
    chosen = [node for node in convolutions if errors[node.input[0]] <= layer_error]
    overrides = {node.input[1]: _channel_scales(weights[node.input[1]]) for node in chosen}
    rows = iter(feeds)
    with tempfile.TemporaryDirectory() as folder:
        quantize_static(
            model,
            target := Path(folder, "model.onnx"),
            SimpleNamespace(get_next=lambda: next(rows, None)),
            nodes_to_quantize=[node.name for node in _with_neighbours(graph, chosen)],
            per_channel=True,
            activation_type=QuantType.QUInt8,
            calibration_providers=["CPUExecutionProvider"],
            extra_options={"TensorQuantOverrides": overrides},
        )
        return graphs.load_whole(str(target))


def _name_everything(graph: onnx.GraphProto) -> None:
    """The quantiser knows nodes by name, and weights only as initializers of their own."""
    constants = graphs.constants(graph)
    stored = {tensor.name for tensor in graph.initializer}
    for index, node in enumerate(graph.node):
        node.name = f"{node.name}:{index}"
        for at, name in enumerate(node.input if node.op_type == "Conv" else ()):
            if name in constants and name not in stored:
                node.input[at] = f"{node.name}:{at}"
                array = numpy_helper.to_array(constants[name])
                graph.initializer.append(numpy_helper.from_array(array, node.input[at]))
    graphs.replace_nodes(graph, list(graph.node))


def _weights(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    constants = graphs.constants(graph)
    names = (node.input[1] for node in graph.node if node.op_type == "Conv")
    found = {name: constants[name] for name in names if name in constants}
    return {name: tensor for name, tensor in found.items() if tensor.data_type == TensorProto.FLOAT}


def _channel_scales(tensor: onnx.TensorProto) -> list[dict[str, object]]:
    # The kernels read a filter with its input channels innermost.
    filters = np.moveaxis(numpy_helper.to_array(tensor), 1, -1).reshape(tensor.dims[0], -1)
    scales = np.maximum(rounding.by_column(filters.T)[1], np.float32(1e-9))
    return [
        {"axis": 0, "scale": np.array(each), "zero_point": np.array(0, "i1")} for each in scales
    ]


def _input_errors(
    model: onnx.ModelProto, names: list[str], feeds: Sequence[Tensors]
) -> dict[str, float]:
    """The noise of 256 levels over each tensor's whole range, against its values' own size."""
    seen: dict[str, list[Array]] = {name: [] for name in names}
    for run in graphs.evaluate(model, names, feeds):
        for name, facts in seen.items():
            facts.append(np.array([run[name].min(), run[name].max(), run[name].std()]))
    errors = {}
    for name, facts in seen.items():
        lowest, highest, spread = np.transpose(facts)
        step = (max(highest.max(), 0) - min(lowest.min(), 0)) / 255
        errors[name] = float(step / 12**0.5 / (np.median(spread) + rounding.TINY))
    return errors


def _with_neighbours(graph: onnx.GraphProto, chosen: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    nodes, made = list(chosen), {node.output[0] for node in chosen}
    for node in graph.node:
        if node.op_type in _BETWEEN and node.input[0] in made:
            if node.op_type in ("Add", "Concat") and not made.issuperset(node.input):
                continue
            nodes.append(node)
            made.add(node.output[0])
    return nodes
