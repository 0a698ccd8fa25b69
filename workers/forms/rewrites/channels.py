"""Evens out the sizes of the channels between convolutions, which changes no result.

One scale serves all channels of a tensor, so a few large ones would leave the others no levels. A
channel may be multiplied by any positive factor where it is made, and divided where it is read.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from ortserve.workers.forms.rewrites import graphs, rounding
from ortserve.workers.ipc.tensors import Array

# A positive factor passes through these, channel by channel.
PASSING = ("Relu", "Add", "MaxPool", "AveragePool", "Identity")


@dataclass
class Convolution:
    node: onnx.NodeProto
    # [outputs, inputs of a group, ...] and [outputs]
    weights: Array
    bias: Array

    @property
    def groups(self) -> int:
        return int(graphs.attributes(self.node).get("group", 1))

    def by_group(self, weights: Array) -> Array:
        """As [groups, outputs, inputs, positions]."""
        return weights.reshape(self.groups, len(weights) // self.groups, weights.shape[1], -1)


def even_out(
    graph: onnx.GraphProto, layers: list[Convolution], largest: Mapping[str, Array]
) -> dict[str, Array]:
    """Changes the layers' weights. `largest` is by tensor and channel; so are the factors."""
    making = {layer.node.output[0]: layer for layer in layers}
    reading = defaultdict(list)
    for layer in layers:
        reading[layer.node.input[0]].append(layer)
    factors: dict[str, Array] = {}
    for names in _families(graph, layers):
        readers = [layer for name in names for layer in reading[name]]
        if not readers or len({largest[name].shape for name in names if name in largest}) > 1:
            continue
        sizes = np.max([largest[name] for name in names if name in largest], axis=0)
        weights = np.sqrt(np.mean([_weight_shares(layer) for layer in readers], axis=0))
        factor = np.sqrt(rounding.floored(weights, 1 / 4) / rounding.floored(sizes, 1 / 2))
        factor = np.asarray(factor / np.median(factor), np.float32)
        for layer in (making[name] for name in names if name in making):
            layer.weights, layer.bias = (layer.weights.T * factor).T, layer.bias * factor
        for layer in readers:
            divided = layer.by_group(layer.weights) / factor.reshape(layer.groups, 1, -1, 1)
            layer.weights = divided.reshape(layer.weights.shape)
        factors |= dict.fromkeys(names, factor)
    return factors


def _families(graph: onnx.GraphProto, layers: list[Convolution]) -> list[set[str]]:
    """Tensors that must share their factors, and that only these layers make and read."""
    family: dict[str, set[str]] = {layer.node.output[0]: {layer.node.output[0]} for layer in layers}
    made, foreign = set(family), {value.name for value in graph.output}
    for node in graph.node:
        if node.op_type in PASSING and all(name in family for name in node.input):
            joined = {node.output[0]}.union(*(family[name] for name in node.input))
            family |= dict.fromkeys(joined, joined)
        elif node.output[0] not in made and node.op_type not in graphs.SHAPE_READERS:
            foreign.update(graphs.reads(node))
    return [names for name, names in family.items() if name == min(names) and not names & foreign]


def _weight_shares(layer: Convolution) -> Array:
    """For each input channel, how much of their filters' range its weights take, squared."""
    sizes = np.abs(layer.by_group(layer.weights)).max(axis=3)
    shares = sizes / (sizes.max(axis=2, keepdims=True) + rounding.TINY)
    return np.asarray((shares**2).mean(axis=1).ravel())
