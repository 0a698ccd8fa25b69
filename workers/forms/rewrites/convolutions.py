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

from ortserve.workers.forms.rewrites import channels, graphs, rounding
from ortserve.workers.forms.rewrites.channels import Convolution
from ortserve.workers.ipc.tensors import Array, Tensors
from ortserve.workers.reductions import standard_opset

# The first with a scale for each channel.
_LEAST_OPSET = 13
# Left in floats between two convolutions, each would cost two conversions.
_BETWEEN = ("Add", "Relu", "Clip", "MaxPool", "Concat")
# A layer stays in floats if a few extreme values leave the rest of its input or result so coarse.
_MOST_NOISE = 0.12


def suits(graph: onnx.GraphProto) -> bool:
    """A vision transformer's one convolution is too little work to be worth its error."""
    constants = graphs.constants(graph)
    weights = (constants.get(node.input[1]) for node in graph.node if node.op_type == "Conv")
    return sum(each.data_type == TensorProto.FLOAT for each in weights if each) > 2


def quantize(model: onnx.ModelProto, feeds: Sequence[Tensors], front: float) -> onnx.ModelProto:
    """The first layers stay in floats: the share `front` of them, and at least one.

    They see an input's faintest details. On ResNet-50, rounding the first fifth moves the answers
    several times as far as rounding all the rest.
    """
    from onnxruntime.quantization import QuantType, quantize_static

    if standard_opset(model) < _LEAST_OPSET:
        model = onnx.version_converter.convert_version(model, _LEAST_OPSET)
    graph, layers = model.graph, _layers(model.graph)
    seen = _observe(model, layers, feeds)
    largest = {name: np.abs(facts[:, :2]).max(axis=(0, 1)) for name, facts in seen.items()}
    for name, factor in channels.even_out(graph, layers, largest).items():
        if name in seen:
            seen[name] *= factor
    noisy = {name for name, facts in seen.items() if _error(facts) > _MOST_NOISE}
    # A layer in integers rounds its result too.
    noisy.update(n.input[0] for n in graph.node if n.op_type == "Relu" and n.output[0] in noisy)
    later = layers[max(1, round(front * len(layers))) :]
    chosen = [each for each in later if noisy.isdisjoint([*each.node.input, *each.node.output])]
    scales = [_round(layer, seen[layer.node.input[0]][:, 2].mean(axis=0)) for layer in chosen]
    _store(graph, layers)
    overrides = {
        layer.node.input[1]: [
            {"axis": 0, "scale": np.array(scale), "zero_point": np.array(0, "i1")} for scale in each
        ]
        for layer, each in zip(chosen, scales, strict=True)
    }
    names, rows = _with_neighbours(graph, chosen, noisy), iter(feeds)
    graphs.replace_nodes(graph, list(graph.node))
    with tempfile.TemporaryDirectory() as folder:
        quantize_static(
            model,
            target := Path(folder, "model.onnx"),
            SimpleNamespace(get_next=lambda: next(rows, None)),
            # Given no name, it would take every node.
            nodes_to_quantize=names or [""],
            per_channel=True,
            activation_type=QuantType.QUInt8,
            calibration_providers=["CPUExecutionProvider"],
            extra_options={"TensorQuantOverrides": overrides},
        )
        return graphs.load_whole(str(target))


def _layers(graph: onnx.GraphProto) -> list[Convolution]:
    constants, layers = graphs.constants(graph), []
    for node in graph.node:
        tensors = [constants.get(name) for name in filter(None, node.input[1:])]
        if node.op_type == "Conv" and all(t and t.data_type == TensorProto.FLOAT for t in tensors):
            weights, *bias = (numpy_helper.to_array(each) for each in tensors if each)
            layers.append(Convolution(node, weights, (*bias, np.zeros(len(weights), "f4"))[0]))
    return layers


def _observe(
    model: onnx.ModelProto, layers: list[Convolution], feeds: Sequence[Tensors]
) -> dict[str, Array]:
    """For the layers' inputs and outputs: [feeds, lowest, highest, mean and spread, channels]."""
    rectified = {node.input[0] for node in model.graph.node if node.op_type == "Relu"}
    # What a ReLU cuts off is never rounded.
    names = {layer.node.output[0] for layer in layers} - rectified
    seen: dict[str, list[Array]] = {n: [] for n in names | {each.node.input[0] for each in layers}}
    for run in graphs.evaluate(model, sorted(seen), feeds):
        for name, facts in seen.items():
            rows = run[name].swapaxes(0, 1).reshape(run[name].shape[1], -1)
            facts.append(np.array([rows.min(1), rows.max(1), rows.mean(1), rows.std(1)]))
    return {name: np.array(facts) for name, facts in seen.items()}


def _error(facts: Array) -> float:
    """The noise of 256 levels over a tensor's whole range, against the spread of its values."""
    step = (max(facts[:, 1].max(), 0) - min(facts[:, 0].min(), 0)) / 255
    spread = np.sqrt(np.mean(facts[:, 3] ** 2) + facts[:, 2].var(axis=0).mean())
    return float(step / 12**0.5 / (spread + rounding.TINY))


def _round(layer: Convolution, means: Array) -> Array:
    """Returns the filters' scales. The bias takes up what rounding adds to an average input."""
    # The kernels read a filter with its input channels innermost.
    filters = np.moveaxis(layer.weights, 1, -1).reshape(len(layer.weights), -1)
    scales: Array = np.maximum(rounding.by_column(filters.T)[1], np.float32(1e-9))
    rounded = (np.rint(layer.weights.T / scales) * scales).T
    lost = layer.by_group(layer.weights - rounded).sum(axis=3)
    layer.weights = rounded
    layer.bias = layer.bias + (lost @ means.reshape(layer.groups, -1, 1)).ravel()
    return scales


def _store(graph: onnx.GraphProto, layers: list[Convolution]) -> None:
    """The quantiser knows nodes by their names, and weights only as initializers of their own."""
    for index, node in enumerate(graph.node):
        node.name = f"{node.name}:{index}"
    for layer in layers:
        del layer.node.input[1:]
        for part, array in (("weights", layer.weights), ("bias", layer.bias)):
            layer.node.input.append(f"{layer.node.name}:{part}")
            graph.initializer.append(numpy_helper.from_array(array, layer.node.input[-1]))


def _with_neighbours(
    graph: onnx.GraphProto, chosen: list[Convolution], noisy: set[str]
) -> list[str]:
    """The names of these layers, and of the light nodes that follow them."""
    made, sources = {layer.node.output[0] for layer in chosen}, graphs.value_sources(graph)
    for node in graph.node:
        data = [name for name in node.input if sources.get(name) or node.op_type == "Add"]
        light = node.op_type in _BETWEEN and noisy.isdisjoint([*node.input, *node.output])
        if light and not made.isdisjoint(data) and all(map(sources.get, data)):
            made.add(node.output[0])
    return [node.name for node in graph.node if node.output[0] in made]
