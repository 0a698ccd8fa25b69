"""A model as one flat list of nodes, without its weights: cheap to read, to copy and to run.

Functions are inlined. Each branch and one turn of each loop body is copied into the main graph,
ahead of the node that owns it, so that the tensors inside can be watched like any others.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from workers.reductions import standard_opset
from workers.study.model_file import embed_weights, graphs_within, subgraphs
from workers.tensors import Shape

_LARGE = 1024
_WEIGHT_TYPES = {
    *(TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE),
    *(TensorProto.INT8, TensorProto.UINT8, TensorProto.BOOL),
}
_FIRST_OPSET_WITH_EXPAND = 8


@dataclass
class Node:
    """A NodeProto as plain Python, which is many times quicker to read."""

    operator: str
    domain: str
    name: str
    inputs: list[str]
    outputs: list[str]
    proto: onnx.NodeProto
    # The input and output names of its branches or body, as copied into the main graph.
    bodies: list[tuple[list[str], list[str]]] = field(default_factory=list)
    # Copied from a branch or a body, so a request may never reach it.
    nested: bool = False
    # The loop that this node was made to feed, which messages name in its place.
    stands_for: str = ""

    @cached_property
    def _attributes(self) -> dict[str, onnx.AttributeProto]:
        return {attribute.name: attribute for attribute in self.proto.attribute}

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self._attributes.get(name)
        return default if found is None else helper.get_attribute_value(found)

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    def __str__(self) -> str:
        return self.stands_for or f"{self.operator} node {self.name or self.outputs[0]!r}"


class Outline:
    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        """Takes the model apart: the caller must not use it again."""
        self.opset = standard_opset(model)
        # The shape of every constant, and which of them now hold zeros in place of weights.
        self.constants: dict[str, Shape] = {}
        self.blanked: set[str] = set()
        # What a loop body receives, which changes from turn to turn.
        self.carried: set[str] = set()
        self.nodes: list[Node] = []
        for graph in reversed(list(graphs_within(model.graph))):
            self._blank_weights(graph, folder)
        # A protobuf frees nothing until the whole message goes.
        self.model = onnx.load_model_from_string(model.SerializeToString())
        if self.model.functions:
            self.model = onnx.inliner.inline_local_functions(self.model)
        self._copies = 0
        self._add(self.model.graph, nested=False)

    @cached_property
    def from_inputs(self) -> set[str]:
        """The tensors that the inputs' values reach, and not just their shapes."""
        found = {value.name for value in self.model.graph.input} - self.constants.keys()
        for node in self.nodes:
            read = [*node.inputs, *(name for _, outputs in node.bodies for name in outputs)]
            if node.operator not in ("Shape", "Size") and not found.isdisjoint(read):
                found.update(filter(None, node.outputs))
        return found

    def reads_values(self) -> dict[str, bool]:
        """For each node that has a name, whether it computes on the inputs' values."""
        return {n.name: not self.from_inputs.isdisjoint(n.outputs) for n in self.nodes if n.name}

    def _blank_weights(self, graph: onnx.GraphProto, folder: Path) -> None:
        blanks = []
        for index in reversed(range(len(graph.initializer))):
            tensor = graph.initializer[index]
            if blank := self._blank(tensor.name, tensor, folder):
                blanks += blank
                del graph.initializer[index]
        for index in reversed(range(len(graph.node))):
            node = graph.node[index]
            if node.op_type != "Constant":
                continue
            if blank := self._blank(node.output[0], node.attribute[0].t, folder):
                blanks += blank
                del graph.node[index]
        for blank_node in reversed(blanks):
            graph.node.insert(0, blank_node)
        for value in [value for value in graph.input if value.name in self.blanked]:
            graph.input.remove(value)

    def _blank(self, name: str, tensor: TensorProto, folder: Path) -> list[onnx.NodeProto]:
        """Nodes that make zeros of a large tensor's shape; none for a tensor that must stay."""
        self.constants[name] = tuple(tensor.dims)
        large = math.prod(tensor.dims) > _LARGE and self.opset >= _FIRST_OPSET_WITH_EXPAND
        if not large or tensor.data_type not in _WEIGHT_TYPES:
            if uses_external_data(tensor):
                embed_weights(tensor, folder)
            return []
        self.blanked.add(name)
        zero = np.zeros((), helper.tensor_dtype_to_np_dtype(tensor.data_type))
        return [
            _constant(f"{name}:zero", zero),
            _constant(f"{name}:shape", np.array(tensor.dims, np.int64)),
            helper.make_node("Expand", [f"{name}:zero", f"{name}:shape"], [name]),
        ]

    def _add(self, graph: onnx.GraphProto, nested: bool) -> None:
        for proto in graph.node:
            node = _plain(proto, nested)
            if node.operator in ("If", "Loop", "Scan"):
                node.bodies = [self._add_body(node, body) for body in subgraphs(proto)]
            self.nodes.append(node)

    def _add_body(self, owner: Node, original: onnx.GraphProto) -> tuple[list[str], list[str]]:
        self._copies += 1
        body = _renamed(original, f":{self._copies}")
        inputs = [value.name for value in body.input]
        self.carried.update(inputs)
        constants = [helper.make_node("Constant", [], [t.name], value=t) for t in body.initializer]
        for proto in constants + _first_turn(owner, inputs):
            self.nodes.append(_plain(proto, nested=True))
            self.nodes[-1].stands_for = str(owner)
        self._add(body, nested=True)
        return inputs, [value.name for value in body.output]


def _plain(proto: onnx.NodeProto, nested: bool) -> Node:
    inputs, outputs = list(proto.input), list(proto.output)
    return Node(proto.op_type, proto.domain, proto.name, inputs, outputs, proto, nested=nested)


def _constant(name: str, value: Any) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value)))


def _renamed(original: onnx.GraphProto, suffix: str) -> onnx.GraphProto:
    """A copy in which every name that the graph itself defines ends with `suffix`."""
    copy = onnx.GraphProto()
    copy.CopyFrom(original)
    graphs = list(graphs_within(copy))
    own = {name for graph in graphs for node in graph.node for name in node.output if name}
    own.update(value.name for graph in graphs for value in graph.input)
    own.update(tensor.name for graph in graphs for tensor in graph.initializer)
    for graph in graphs:
        named: list[Any] = [*graph.input, *graph.output, *graph.initializer, *graph.value_info]
        for value in named:
            value.name += suffix if value.name in own else ""
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [name + suffix if name in own else name for name in names]
    return copy


def _first_turn(owner: Node, names: list[str]) -> list[onnx.NodeProto]:
    """Nodes that give a loop body the inputs of its first turn."""
    if owner.operator == "Loop":
        nodes = [_constant(names[0], np.int64(0)), _constant(names[1], True)]
        carried = zip(owner.inputs[2:], names[2:], strict=False)
        return nodes + [helper.make_node("Identity", [outer], [inner]) for outer, inner in carried]
    nodes = []
    scanned = owner.attribute("num_scan_inputs", 0)
    axes = [None] * (len(names) - scanned) + owner.attribute("scan_input_axes", [0] * scanned)
    for outer, inner, axis in zip(owner.inputs, names, axes, strict=False):
        if axis is None:
            nodes.append(helper.make_node("Identity", [outer], [inner]))
        else:
            nodes.append(_constant(first := f"{inner}:first", np.int64(0)))
            nodes.append(helper.make_node("Gather", [outer, first], [inner], axis=axis))
    return nodes
