"""Lets numbers that the host works out from shapes reach the device with no copy.

Exports compute attention's scale, or an offset, from a tensor's shape. ONNX Runtime does that on
the CPU and copies the result over, and a session with such a copy cannot capture a CUDA graph.
`Range` takes its start from the host as a kernel's argument instead. A graph records that
argument, so each bucket keeps its own constants while all share one session and one set of weights.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ortserve.workers.forms.rewrites.graphs import constants, replace_nodes
from ortserve.workers.reductions import standard_opset

_FIRST_OPSET_WITH_RANGE = 11
# ONNX Runtime counts a constant up to about this size as being on either side.
_SMALL = 64
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "And", "Or", "Not"}
_ARITHMETIC = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Clip", "Where", "Cast"),
    *("Sqrt", "Reciprocal", "Neg", "Abs", "Floor", "Ceil", "Log", "Exp"),
    *_COMPARISONS,
}
# These keep the values of their first input, and read any other on the host.
_LAYOUTS = {"Identity", "Reshape", "Squeeze", "Unsqueeze"}
_FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16}
# A limit and a step that make a range of exactly one number, wherever it starts.
_ONE_STEP: dict[int, tuple[Any, Any]] = {
    TensorProto.FLOAT: (np.float32(1e38), np.float32(3e38)),
    TensorProto.DOUBLE: (np.float64(1e300), np.float64(3e300)),
    TensorProto.INT64: (np.int64(1 << 61), np.int64(1 << 62)),
}


@dataclass(frozen=True)
class _HostValue:
    maker: onnx.NodeProto
    element: int
    # It holds one number, whatever the inputs' shapes.
    single: bool


def has_host_values(model: onnx.ModelProto) -> bool:
    return bool(_Mover(model).crossings())


def move_host_values(model: onnx.ModelProto) -> onnx.ModelProto:
    mover = _Mover(model)
    crossings = mover.crossings()
    nodes: list[onnx.NodeProto] = []
    for place, node in enumerate(model.graph.node):
        for index in crossings.get(place, ()):
            node.input[index] = mover.on_device(node.input[index], nodes)
        nodes.append(node)
    replace_nodes(model.graph, nodes)
    return model


class _Mover:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = model.graph
        self._small = {
            name: tensor
            for name, tensor in constants(model.graph).items()
            if math.prod(tensor.dims) <= _SMALL and not tensor.external_data
        }
        self._host: dict[str, _HostValue] = {}
        self._moved: dict[str, str] = {}
        if standard_opset(model) >= _FIRST_OPSET_WITH_RANGE:
            for node in model.graph.node:
                if node.domain in ("", "ai.onnx") and (value := self._follow(node)):
                    self._host[node.output[0]] = value

    def crossings(self) -> dict[int, list[int]]:
        """By the place of each node on the device, its inputs that come from the host."""
        found = {}
        for place, node in enumerate(self._graph.node):
            if node.op_type in _ARITHMETIC | {"Concat"}:
                data = range(len(node.input))
            else:
                data = {"Gather": range(1, 2), "Expand": range(1)}.get(node.op_type, range(0))
            crossing = [index for index in data if self._can_move(node.input[index])]
            # Clip reads its bounds on the device only in some versions.
            if crossing and node.output[0] not in self._host and node.op_type != "Clip":
                found[place] = crossing
        return found

    def on_device(self, name: str, nodes: list[onnx.NodeProto]) -> str:
        """The name of the same tensor on the device. The nodes that make it are appended."""
        if name in self._moved or name not in self._host:
            return self._moved.get(name, name)
        value, moved = self._host[name], f"{name}:device"
        self._moved[name] = moved

        def add(operator: str, /, *inputs: str, **attributes: Any) -> str:
            output = f"{moved}:{len(nodes)}"
            nodes.append(helper.make_node(operator, inputs, [output], output, **attributes))
            return output

        def constant(array: Any) -> str:
            return add("Constant", value=numpy_helper.from_array(np.array(array)))

        if value.single:
            wide = TensorProto.FLOAT if value.element in _FLOATS else value.element
            wide = wide if wide in _ONE_STEP else TensorProto.INT64
            start = add("Reshape", add("Cast", name, to=wide), constant(np.zeros(0, np.int64)))
            number = add("Range", start, *map(constant, _ONE_STEP[wide]))
            add("Reshape", add("Cast", number, to=value.element), add("Shape", name))
        else:
            inputs = list(value.maker.input)
            for index in _data_inputs(value.maker):
                inputs[index] = self.on_device(inputs[index], nodes)
            add(value.maker.op_type, *inputs)
            nodes[-1].attribute.extend(value.maker.attribute)
        nodes[-1].output[0] = moved
        return moved

    def _can_move(self, name: str) -> bool:
        """A vector moves if it is put together from single numbers."""
        value = self._host.get(name)
        if value is None or value.single:
            return value is not None
        if value.maker.op_type == "ConstantOfShape":
            return True
        parts = [value.maker.input[index] for index in _data_inputs(value.maker)]
        return bool(parts) and all(part in self._small or self._can_move(part) for part in parts)

    def _follow(self, node: onnx.NodeProto) -> _HostValue | None:
        operator, inputs = node.op_type, [name for name in node.input if name]
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if operator in ("Shape", "Size"):
            span = attributes.get("start", 0), attributes.get("end", 1 << 31)
            return _HostValue(node, TensorProto.INT64, operator == "Size" or _is_one_wide(*span))
        if operator == "ConstantOfShape" and self._is_size_of_a_shape(inputs[0]):
            # PyTorch's `expand` makes one, to find the -1s in a shape.
            filler = attributes.get("value")
            return _HostValue(node, filler.data_type if filler else TensorProto.FLOAT, False)
        on_host = [name in self._host for name in inputs]
        known = operator in _ARITHMETIC | _LAYOUTS | {"Concat", "Gather", "Slice", "ReduceProd"}
        if not known or not any(on_host) or not (on_host[0] or operator not in _LAYOUTS):
            return None
        if not all(host or name in self._small for host, name in zip(on_host, inputs, strict=True)):
            return None
        typed = inputs[1 if operator == "Where" else 0]
        element = self._host[typed].element if typed in self._host else self._small[typed].data_type
        element = TensorProto.BOOL if operator in _COMPARISONS else attributes.get("to", element)
        return _HostValue(node, element, self._is_single(node, inputs))

    def _is_size_of_a_shape(self, name: str) -> bool:
        if name in self._small:
            return bool(numpy_helper.to_array(self._small[name]).prod() <= _SMALL)
        maker = self._host[name].maker if name in self._host else None
        measured = maker.input[0] if maker and maker.op_type == "Shape" else ""
        return measured in self._host or measured in self._small

    def _is_single(self, node: onnx.NodeProto, inputs: list[str]) -> bool:
        def single(name: str) -> bool:
            value = self._host.get(name)
            return value.single if value else math.prod(self._small[name].dims) == 1

        of_a_shape = inputs[0] in self._host and self._host[inputs[0]].maker.op_type == "Shape"
        match node.op_type:
            case "Gather":
                return of_a_shape and single(inputs[1])
            case "ReduceProd":
                return of_a_shape
            case "Slice":
                bounds = [self._small.get(name) for name in inputs[1:3]]
                numbers = [numpy_helper.to_array(b).ravel() for b in bounds if b is not None]
                return of_a_shape and len(numbers) == 2 and _is_one_wide(*(n[0] for n in numbers))
            case "Concat":
                return len(inputs) == 1 and single(inputs[0])
        return all(single(node.input[index]) for index in _data_inputs(node))


def _data_inputs(node: onnx.NodeProto) -> list[int]:
    if node.op_type in _ARITHMETIC | {"Concat"}:
        return [index for index, name in enumerate(node.input) if name]
    return [0] if node.op_type in _LAYOUTS else []


def _is_one_wide(start: int, end: int) -> bool:
    return bool((start == -1 and end >= _SMALL) or (start != -1 and end == start + 1))
