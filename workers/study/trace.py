"""Runs a model's outline, to see the shape of every tensor and the values of the small ones.

Watching real shapes at two batch sizes shows where the batch axis is after any Reshape or
Transpose, which static shape inference loses in every exported transformer.
"""

from dataclasses import dataclass

import onnx
from msgspec.structs import replace
from onnx import TensorProto, helper

from workers.faults import LoadError
from workers.findings import Findings
from workers.plain import to_feed
from workers.recipe import Recipe
from workers.runner import Device
from workers.sessions import open_session
from workers.study.outline import Node, Outline
from workers.study.probe import Rejected, limited, shapes_of
from workers.tensors import DTYPES, Shape, Tensors

_NO_TENSOR = {
    *("SplitToSequence", "SequenceConstruct", "SequenceEmpty", "SequenceInsert", "SequenceErase"),
    *("SequenceMap", "Optional", "ZipMap"),
}
_READABLE = {TensorProto.UNDEFINED} | {
    helper.np_dtype_to_tensor_dtype(dtype) for name, dtype in DTYPES.items() if name != "BF16"
}


@dataclass(frozen=True)
class Trace:
    shapes: dict[str, Shape]
    # Of every index, and of whatever follows from shapes and small constants alone.
    values: Tensors


class Tracer:
    """Raises Rejected where the outline cannot be run."""

    def __init__(self, outline: Outline, findings: Findings, recipe: Recipe, device: Device):
        self._findings = findings
        made = [name for node in outline.nodes for name in node.outputs if name]
        self._watched = _tensors_among(outline, made)
        self._read = _tensors_among(outline, _worth_reading(outline))
        self._known = dict(outline.constants)
        model = onnx.ModelProto()
        model.CopyFrom(outline.model)
        self._fed = {value.name for value in model.graph.input}
        for part in ("node", "output", "value_info"):
            model.graph.ClearField(part)
        graph = model.graph
        graph.node.extend(node.proto for node in outline.nodes)
        for node in graph.node:
            node.name = ""
        for name in self._watched:
            graph.node.add(op_type="Shape", input=[name], output=[f"{name}:traced"])
        self._names = [*(f"{name}:traced" for name in self._watched), *self._read]
        for name in self._names:
            graph.output.add(name=name)
        untouched = replace(recipe, graph_level="none", parameters={"enable_mem_arena": "0"})
        try:
            self._session = open_session(model.SerializeToString(), untouched, device)
        except LoadError as error:
            raise Rejected(str(error)) from error

    def trace(self, inputs: Tensors) -> Trace:
        feed = to_feed({name: array for name, array in inputs.items() if name in self._fed})
        with limited(self._findings) as options:
            results = self._session.run(self._names, feed, options)
        count = len(self._watched)
        shapes = {n: tuple(r.tolist()) for n, r in zip(self._watched, results, strict=False)}
        values = dict(zip(self._read, results[count:], strict=True))
        return Trace(self._known | shapes | shapes_of(inputs), values | inputs)


def _tensors_among(outline: Outline, names: list[str]) -> list[str]:
    """Without sequences and maps, which have no shape."""
    others: set[str] = set()
    for node in outline.nodes:
        if node.operator in _NO_TENSOR or (
            node.operator == "Identity" and node.inputs[0] in others
        ):
            others.update(node.outputs)
    return [name for name in names if name not in others]


def _worth_reading(outline: Outline) -> list[str]:
    initializers = outline.model.graph.initializer
    inputs = {value.name for value in outline.model.graph.input} - outline.constants.keys()
    unread = {*outline.blanked, *outline.from_inputs}
    unread.update(tensor.name for tensor in initializers if tensor.data_type not in _READABLE)
    read = [tensor.name for tensor in initializers if tensor.name not in unread]
    for node in outline.nodes:
        from_weights = node.operator not in ("Shape", "Size") and not unread.isdisjoint(node.inputs)
        if from_weights or node.bodies or not _gives_readable(node):
            unread.update(filter(None, node.outputs))
        read += [name for name in node.outputs if name and name not in unread]
        if node.operator in ("Gather", "GatherND") and node.inputs[1] not in inputs:
            read.append(node.inputs[1])
    return list(dict.fromkeys(read))


def _gives_readable(node: Node) -> bool:
    if node.operator == "Cast":
        return node.attribute("to") in _READABLE
    if node.operator in ("Constant", "ConstantOfShape"):
        return node.attribute("value", TensorProto()).data_type in _READABLE
    return True
