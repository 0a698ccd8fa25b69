"""Appends reductions to a graph, so that a large output never leaves the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
from onnx import TensorProto, helper, numpy_helper

from ortserve.workers.faults import LoadError, plain_words
from ortserve.workers.ipc.load_spec import Reduction

# The first opset with CumSum and GatherElements.
_OLDEST_OPSET = 11
# The opset from which `axes` is an input, no longer an attribute.
_AXES_AS_INPUT = {"ReduceSum": 13, "Squeeze": 13, "Unsqueeze": 13}
_OTHER_AXES_AS_INPUT = 18
_NARROW_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)

Dims = list[int | str | None]


def append_reductions(model: onnx.ModelProto, reductions: Sequence[Reduction]) -> onnx.ModelProto:
    """The model with an output for each reduction. Raises LoadError for one that cannot apply."""
    if not reductions:
        return model
    if standard_opset(model) < _OLDEST_OPSET:
        model = _upgrade(model)
    sources = {output.name: output for output in model.graph.output}
    for reduction in reductions:
        if reduction.source not in sources:
            names = ", ".join(map(repr, sources))
            raise _refuse(reduction, f"the outputs are {names}, not {reduction.source!r}")
        _Appender(model, reduction, sources[reduction.source]).append()
        # A later one may reduce this one's result.
        sources |= {output.name: output for output in model.graph.output}
    for name in {reduction.source for reduction in reductions}:
        users = [reduction for reduction in reductions if reduction.source == name]
        # The operator's wish comes before a task's.
        if not any(r.keep_source for r in [r for r in users if not r.internal] or users):
            model.graph.output.remove(sources[name])
    return model


def standard_opset(model: onnx.ModelProto) -> int:
    """The opset of ONNX's own operators, which is added to a model that uses none of them."""
    for entry in model.opset_import:
        if entry.domain in ("", "ai.onnx"):
            return int(entry.version)
    model.opset_import.append(helper.make_opsetid("", _OLDEST_OPSET))
    return _OLDEST_OPSET


def _upgrade(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        cause = f"reductions need opset {_OLDEST_OPSET}, and the model cannot be raised to it"
        raise LoadError(f"{cause}: {plain_words(error)}") from error


def _refuse(reduction: Reduction, cause: str) -> LoadError:
    return LoadError(f"reduction {reduction.name!r}: {cause}")


def _dims(value: onnx.ValueInfoProto) -> Dims | None:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [d.dim_value if d.dim_value > 0 else d.dim_param or None for d in tensor.shape.dim]


class _Appender:
    """Writes the nodes of one reduction, in the model's own opset."""

    def __init__(self, model: onnx.ModelProto, reduction: Reduction, source: onnx.ValueInfoProto):
        self._graph = model.graph
        self._opset = standard_opset(model)
        self._reduction = reduction
        self._element = source.type.tensor_type.elem_type
        # ONNX Runtime has every kernel for these two types, and a sum in float16 overflows.
        self._work = TensorProto.FLOAT if self._element in _NARROW_FLOATS else TensorProto.DOUBLE
        if self._element in (TensorProto.UNDEFINED, TensorProto.STRING):
            raise _refuse(reduction, f"{source.name!r} is not a tensor of numbers")
        self._dims = _dims(source) or self._inferred_dims(model)
        self._axes = self._checked_axes()

    def append(self) -> None:
        reduction, axes, element = self._reduction, self._axes, self._element
        dims = [dim for axis, dim in enumerate(self._dims) if axis not in axes]
        mask = self._mask() if reduction.mask and 1 in axes else None
        if reduction.kind in ("first_token", "last_token"):
            result = self._cast(self._token(mask), self._work)
        elif reduction.kind == "mean":
            result = self._mean(mask)
        elif reduction.kind == "max":
            result = self._along("ReduceMax", self._filled(mask, -np.inf), axes, keepdims=0)
        elif reduction.kind == "argmax":
            result = self._node("ArgMax", self._filled(mask, -np.inf), axis=axes[0], keepdims=0)
            element = TensorProto.INT64
        else:
            dims.insert(axes[0], reduction.k)
            count = self._constant([reduction.k], TensorProto.INT64)
            result = self._node("TopK", self._filled(mask, -np.inf), count, axis=axes[0])
            self._graph.node[-1].output.append(indices := f"{result}/indices")
        if reduction.normalize:
            norm = self._along("ReduceL2", result, [len(dims) - 1], keepdims=1)
            result = self._node("Div", result, self._at_least(norm, 1e-12))
        if (reduction.normalize or reduction.kind == "mean") and self._work == TensorProto.DOUBLE:
            element = TensorProto.DOUBLE
        self._output(reduction.name, result, element, dims)
        if reduction.kind == "top_k":
            self._output(f"{reduction.name}_indices", indices, TensorProto.INT64, dims)

    def _inferred_dims(self, model: onnx.ModelProto) -> Dims:
        source = self._reduction.source
        outputs = onnx.shape_inference.infer_shapes(model).graph.output
        if not (dims := next(_dims(output) for output in outputs if output.name == source)):
            raise _refuse(self._reduction, f"the graph gives {source!r} no axes")
        return dims

    def _checked_axes(self) -> list[int]:
        reduction, rank = self._reduction, len(self._dims)
        asked = (1,) if reduction.kind.endswith("_token") else reduction.axes
        if not asked or not all(-rank <= axis < rank for axis in asked):
            raise _refuse(reduction, f"{reduction.source!r} has {rank} axes, so not {list(asked)}")
        axes = sorted({axis % rank for axis in asked})
        if reduction.kind in ("argmax", "top_k") and len(axes) > 1:
            raise _refuse(reduction, f"{reduction.kind} takes one axis, not {list(asked)}")
        size = self._dims[axes[0]]
        if reduction.kind == "top_k" and isinstance(size, int) and not 0 < reduction.k <= size:
            raise _refuse(reduction, f"k is {reduction.k}, and that axis holds {size} values")
        scalar = len(axes) == rank and reduction.kind != "top_k"
        if reduction.normalize and (reduction.kind == "argmax" or scalar):
            raise _refuse(reduction, "its result has no vectors to normalize")
        # An input that declares no axes may still have two.
        masks = [value.name for value in self._graph.input if len(_dims(value) or ()) in (0, 2)]
        if reduction.mask and reduction.mask not in masks:
            raise _refuse(reduction, f"its mask {reduction.mask!r} is no [rows, length] input")
        return axes

    def _mask(self) -> str:
        """True at the positions to keep, as [rows, length, 1, ...]."""
        mask, marked_by = str(self._reduction.mask), self._reduction.marked_by
        if marked_by is not None:
            wanted = self._constant(marked_by, TensorProto.INT64)
            mask = self._node("Equal", self._cast(mask, TensorProto.INT64), wanted)
        mask = self._cast(mask, TensorProto.BOOL)
        further = range(2, len(self._dims))
        return self._along("Unsqueeze", mask, further) if further else mask

    def _filled(self, mask: str | None, filler: float) -> str:
        # Chosen, not multiplied: a masked position may hold NaN.
        source = self._cast(self._reduction.source, self._work)
        if mask is None:
            return source
        return self._node("Where", mask, source, self._constant(filler, self._work))

    def _mean(self, mask: str | None) -> str:
        values = self._filled(mask, 0)
        if mask is None:
            return self._along("ReduceMean", values, self._axes, keepdims=0)
        # Each kept position stands for the same number of values along the other axes.
        if later := [axis for axis in self._axes if axis > 1]:
            values = self._along("ReduceMean", values, later, keepdims=1)
        total = self._along("ReduceSum", values, self._axes, keepdims=0)
        count = self._along("ReduceSum", self._cast(mask, self._work), self._axes, keepdims=0)
        return self._node("Div", total, self._at_least(count, 1))

    def _token(self, mask: str | None) -> str:
        source, last = self._reduction.source, self._reduction.kind == "last_token"
        # With a mask, the edge only lends its shape.
        index = -1 if last and mask is None else 0
        edge = self._node("Gather", source, self._constant([index], TensorProto.INT64), axis=1)
        if mask is not None:
            # ArgMax takes the first of equals: the first 1, or the 1 with the highest count.
            score = self._cast(mask, TensorProto.FLOAT)
            if last:
                count = self._node("CumSum", score, self._constant(1, TensorProto.INT64))
                score = self._node("Mul", count, score)
            position = self._node("ArgMax", score, axis=1, keepdims=1)
            indices = self._node("Expand", position, self._node("Shape", edge))
            edge = self._node("GatherElements", source, indices, axis=1)
        return self._along("Squeeze", edge, [1])

    def _at_least(self, value: str, least: float) -> str:
        return self._node("Max", value, self._constant(least, self._work))

    def _cast(self, value: str, element: int) -> str:
        return self._node("Cast", value, to=element)

    def _constant(self, value: Any, element: int) -> str:
        array = np.array(value, helper.tensor_dtype_to_np_dtype(element))
        return self._node("Constant", value=numpy_helper.from_array(array))

    def _along(self, operator: str, value: str, axes: Sequence[int], **attributes: Any) -> str:
        if self._opset < _AXES_AS_INPUT.get(operator, _OTHER_AXES_AS_INPUT):
            return self._node(operator, value, axes=list(axes), **attributes)
        listed = self._constant(list(axes), TensorProto.INT64)
        return self._node(operator, value, listed, **attributes)

    def _node(self, operator: str, /, *inputs: str, **attributes: Any) -> str:
        name = f"reduction:{self._reduction.name}:{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def _output(self, name: str, value: str, element: int, dims: Dims) -> None:
        taken = {output for node in self._graph.node for output in node.output}
        taken.update(value.name for value in self._graph.input)
        taken.update(tensor.name for tensor in self._graph.initializer)
        if name in taken:
            raise _refuse(self._reduction, f"the graph already has a tensor named {name!r}")
        self._cast(value, element)
        self._graph.node[-1].output[0] = name
        self._graph.output.append(helper.make_tensor_value_info(name, element, dims))
