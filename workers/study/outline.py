"""A model's graph as plain Python, with its functions inlined and without its large weights."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from ortserve.workers.ipc.tensors import Array, Shape
from ortserve.workers.reductions import standard_opset
from ortserve.workers.study.model_file import embed_weights, graphs_within

_LARGE = 1 << 16
_LARGEST_MASK = 1 << 24
_DATA_FIELDS = (
    *("raw_data", "float_data", "int32_data", "int64_data", "double_data", "string_data"),
    *("external_data", "data_location"),
)
_LISTED_TYPES = {"float": np.float32, "int": np.int64, "string": object}


@dataclass(frozen=True, eq=False)
class Constant:
    element: int
    shape: Shape
    # None for weights that are too large to keep.
    array: Array | None


@dataclass
class Node:
    """A NodeProto as plain Python, which is many times quicker to read."""

    operator: str
    domain: str
    name: str
    inputs: list[str]
    outputs: list[str]
    proto: onnx.NodeProto
    # Its branches or its body, by the name of the attribute.
    bodies: dict[str, "Body"]
    # In a branch or a body, so a request may never reach it.
    nested: bool

    @cached_property
    def _attributes(self) -> dict[str, onnx.AttributeProto]:
        return {attribute.name: attribute for attribute in self.proto.attribute}

    @cached_property
    def captures(self) -> set[str]:
        """Every name that its bodies read."""
        bodies = self.bodies.values()
        read = {name for body in bodies for node in body.nodes for name in node.reads}
        return read.union(*(body.outputs for body in bodies))

    @property
    def reads(self) -> list[str]:
        return [*self.inputs, *self.captures]

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self._attributes.get(name)
        return default if found is None else helper.get_attribute_value(found)

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    def __str__(self) -> str:
        return f"{self.operator} node {self.name or next(filter(None, self.outputs), '')!r}"


@dataclass
class Body:
    """The main graph, a branch or a loop's body."""

    inputs: list[str]
    outputs: list[str]
    outer: "Body | None"
    constants: dict[str, Constant]
    nodes: list[Node] = field(default_factory=list)

    def find(self, name: str) -> Constant | None:
        return self.constants.get(name) or (self.outer.find(name) if self.outer else None)

    def walk(self) -> Iterator[Node]:
        """Every node at any depth, each after the nodes within it."""
        for node in self.nodes:
            for body in node.bodies.values():
                yield from body.walk()
            yield node


class GraphIndex:
    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        """Takes the model apart: the caller must not use it again."""
        self.opset = standard_opset(model)
        self._folder = folder
        for graph in graphs_within(model.graph):
            self._drop_weights(graph)
        # A protobuf frees nothing until the whole message goes.
        model = onnx.load_model_from_string(model.SerializeToString())
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        self.model = model
        self.opsets = {entry.domain: entry.version for entry in model.opset_import}
        self.opsets[""] = self.opset
        self.graph = self._read(model.graph, None)
        self.nodes = list(self.graph.walk())
        self.constants = {name: constant.shape for name, constant in self.graph.constants.items()}

    @cached_property
    def from_inputs(self) -> set[str]:
        """The tensors that the inputs' values reach, and not just their shapes."""
        return self.reached_from(set(self.graph.inputs) - self.constants.keys())

    def reached_from(self, names: Iterable[str]) -> set[str]:
        found = set(names)
        _spread(self.graph, found)
        return found

    @cached_property
    def convolutions(self) -> list[Node]:
        return [node for node in self.nodes if "Conv" in node.operator]

    @cached_property
    def elements(self) -> set[int]:
        """The types of its inputs, its constants and whatever it casts to."""
        bodies = [self.graph, *(body for node in self.nodes for body in node.bodies.values())]
        found = {constant.element for body in bodies for constant in body.constants.values()}
        found.update(node.attribute("to") for node in self.nodes if node.operator == "Cast")
        return found.union(value.type.tensor_type.elem_type for value in self.model.graph.input)

    def reads_values(self) -> dict[str, bool]:
        """For each node that has a name, whether it computes on the inputs' values."""
        return {n.name: not self.from_inputs.isdisjoint(n.outputs) for n in self.nodes if n.name}

    def _drop_weights(self, graph: onnx.GraphProto) -> None:
        held = (a.t for node in graph.node if node.op_type == "Constant" for a in node.attribute)
        for tensor in (*graph.initializer, *held):
            if not _is_kept(tensor):
                for part in _DATA_FIELDS:
                    tensor.ClearField(part)
            elif uses_external_data(tensor):
                embed_weights(tensor, self._folder)

    def _read(self, graph: onnx.GraphProto, outer: Body | None) -> Body:
        inputs, outputs = ([value.name for value in side] for side in (graph.input, graph.output))
        body = Body(inputs, outputs, outer, {t.name: _constant(t) for t in graph.initializer})
        for proto in graph.node:
            domain = "" if proto.domain == "ai.onnx" else proto.domain
            if proto.op_type == "Constant" and not domain:
                if constant := _stated(proto.attribute[0]):
                    body.constants[proto.output[0]] = constant
                continue
            bodies = {a.name: self._read(a.g, body) for a in proto.attribute if a.HasField("g")}
            names = list(proto.input), list(proto.output)
            nested = outer is not None
            body.nodes.append(
                Node(proto.op_type, domain, proto.name, *names, proto, bodies, nested)
            )
        return body


def _spread(body: Body, found: set[str]) -> None:
    for node in body.nodes:
        for inner in node.bodies.values():
            # A loop's body is given the iteration's number first, and then what it returned last.
            given = zip(inner.inputs, node.inputs, strict=False)
            returned = zip(inner.inputs[node.operator == "Loop" :], inner.outputs, strict=False)
            sources = [*given, *returned]
            _spread(inner, found)
            while more := {name for name, source in sources if source in found} - found:
                found.update(more)
                _spread(inner, found)
        if node.operator not in ("Shape", "Size") and not found.isdisjoint(node.reads):
            found.update(filter(None, node.outputs))


def _is_kept(tensor: TensorProto) -> bool:
    """Small tensors, and those shaped like a table of positions or a causal mask."""
    size, long = math.prod(tensor.dims), [n for n in tensor.dims if n > 1]
    square = len(tensor.dims) > 2 and list(tensor.dims[-2:]) == long == long[::-1]
    like_mask = len(long) == 1 or square or tensor.data_type == TensorProto.BOOL
    return size <= _LARGE or (like_mask and size <= _LARGEST_MASK)


def _constant(tensor: TensorProto) -> Constant:
    array = numpy_helper.to_array(tensor) if _is_kept(tensor) else None
    return Constant(tensor.data_type, tuple(tensor.dims), array)


def _stated(attribute: onnx.AttributeProto) -> Constant | None:
    """The value of a Constant node, unless it is sparse."""
    if attribute.name == "value":
        return _constant(attribute.t)
    dtype = _LISTED_TYPES.get(attribute.name.removeprefix("value_").removesuffix("s"))
    if dtype is None:
        return None
    array = np.array(helper.get_attribute_value(attribute), dtype)
    return Constant(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array)
