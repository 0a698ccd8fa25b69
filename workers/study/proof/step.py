"""One node as its rule sees it, and what a whole pass shares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ortserve.workers.ipc.tensors import Array
from ortserve.workers.study.outline import Body, GraphIndex, Node
from ortserve.workers.study.proof import intervals, sizes
from ortserve.workers.study.proof.estimate import PRODUCT, WEIGHT, Estimate, capped
from ortserve.workers.study.proof.intervals import FLOATS
from ortserve.workers.study.proof.sizes import Size, Symbol
from ortserve.workers.study.proof.values import (
    SMALL,
    Axis,
    Mismatch,
    Unproved,
    Value,
    each,
    holding,
    require,
)

# A sequence is a tuple. None is a tensor of unknown shape that no batch changes.
Entry: TypeAlias = Value | tuple[Value, ...] | Unproved | None


@dataclass(frozen=True)
class Limit:
    """A table that holds no more than this many positions."""

    length: int
    node: Node
    # A longer request fails at this node. Otherwise the node only cuts it short.
    fails: bool


@dataclass
class Pass:
    outline: GraphIndex
    # Where this is given, the pass only estimates the bounds.
    estimate: Estimate | None = None
    # The nodes at which, by such an estimate, a finite constant such as -10000 masks the padding.
    outweighed: set[str] = field(default_factory=set)
    limits: list[Limit] = field(default_factory=list)
    # The only size that a free dimension can have, as the channels of a Conv's input.
    needs: dict[Symbol, int] = field(default_factory=dict)
    # Nodes that may fail alone and not in a batch, whether or not an output reads them.
    failures: list[Unproved] = field(default_factory=list)


@dataclass
class Step:
    node: Node
    inputs: list[Entry]
    shared: Pass
    # Follows a branch or a loop's body from its inputs to its outputs.
    follow: Callable[[Body, Sequence[Entry]], list[Entry]]

    @property
    def opset(self) -> int:
        return self.shared.outline.opset

    def given(self, index: int) -> bool:
        return bool(self.node.input(index))

    def value(self, index: int) -> Value:
        """An input whose formula may depend on the batch."""
        entry = self.inputs[index]
        if not isinstance(entry, Value):
            raise Unproved("reads a sequence, or a tensor whose rank is unknown")
        return entry

    def data(self, index: int) -> Value:
        """An input that holds what it would hold alone."""
        value = self.value(index)
        require(value.flaw is None, str(value.flaw))
        return value

    def parameters(self, *besides: int) -> list[Value]:
        """The other inputs, which must be the same for every row and position."""
        others = [n for n in range(len(self.inputs)) if n not in besides and self.given(n)]
        values = [self.data(index) for index in others]
        require(not any(v.varies for v in values), "takes its parameters from the whole batch")
        return values

    def sizes(self, index: int, attribute: str = "") -> list[Size]:
        """An argument, which older opsets give as an attribute. Empty where it is left out."""
        if not self.given(index):
            return list(np.ravel(self.node.attribute(attribute, [])).tolist())
        value = self.value(index)
        shape = value.fixed_shape
        by_element = any(symbol.kind in ("position", "element") for symbol in value.symbols)
        if value.formula is None or shape is None or by_element:
            raise Unproved("takes a shape or an axis from the values of a request")
        return list(np.broadcast_to(value.formula, shape).flat)

    def integers(self, index: int, attribute: str = "") -> list[int]:
        listed = self.sizes(index, attribute)
        known = [n for n in listed if isinstance(n, int)]
        if len(known) < len(listed):
            raise Unproved("lets a request choose the axes that it works on")
        return known

    def axis(self, rank: int, default: int) -> int:
        return range(rank)[int(self.node.attribute("axis", default))]

    def need(self, axis: Axis, size: Size) -> None:
        """Notes that the node runs only where the axis has that size."""
        if isinstance(size, int) and isinstance(axis.size, int) and axis.size != size:
            raise Mismatch(f"takes {size} elements, not {axis.size}")
        if isinstance(size, int) and (symbol := sizes.as_symbol(axis.size)):
            self.shared.needs.setdefault(symbol, size)

    def limit(self, length: int, *, fails: bool) -> None:
        require(not self.node.nested, "reads a table of positions in a branch or a loop")
        self.shared.limits.append(Limit(length, self.node, fails))

    def reads_usual(self, *besides: int) -> bool:
        """Whether this pass estimates, and the node's other inputs are all of the usual size."""
        estimate, from_inputs = self.shared.estimate, self.shared.outline.from_inputs
        return estimate is not None and all(
            isinstance(entry, Value) and estimate.is_usual(name, entry.whole)
            for index, (name, entry) in enumerate(zip(self.node.inputs, self.inputs, strict=True))
            if name and index not in besides
            # Constant whole numbers are packed weights, whose scales are among the floats.
            if name in from_inputs or not isinstance(entry, Value) or entry.element in FLOATS
        )

    def learned(self, bounds: Array, *besides: int) -> Array:
        """The bounds of a sum of a fixed number of products of the node's other inputs."""
        return each(lambda x: capped(x, PRODUCT), bounds) if self.reads_usual(*besides) else bounds

    def normalised(self, bounds: Array) -> Array:
        """The bounds of values whose mean square is 1."""
        return each(lambda x: capped(x, WEIGHT), bounds) if self.shared.estimate else bounds

    def inferred(self) -> list[Value | None]:
        """The outputs' types and shapes by ONNX's own inference, with any values in them."""
        node, names, types, data = self.node, dict[str, Axis](), {}, {}
        for name, entry in zip(node.inputs, self.inputs, strict=True):
            if isinstance(entry, Value):
                names |= {repr(axis.factors): axis for axis in entry.axes}
                dims = [a.size if isinstance(a.size, int) else repr(a.factors) for a in entry.axes]
                types[name] = helper.make_tensor_type_proto(entry.element, dims)
                if (known := _known(entry)) is not None:
                    data[name] = numpy_helper.from_array(known, name)
        imports = self.shared.outline.opsets
        try:
            schema = onnx.defs.get_schema(node.operator, imports[node.domain], node.domain)
            found = onnx.shape_inference.infer_node_outputs(schema, node.proto, types, data)
        except Exception:  # Its errors have no common base.
            return [None] * len(node.outputs)
        return [_described(found.get(name), names) for name in node.outputs]


Rule: TypeAlias = Callable[[Step], Value | list[Entry]]


def _known(value: Value) -> Array | None:
    shape = value.fixed_shape
    if value.constant is not None and value.constant.shape == shape:
        return value.constant if value.constant.size <= SMALL else None
    if value.formula is None or value.symbols or shape is None or np.prod(shape) > SMALL:
        return None
    dtype = helper.tensor_dtype_to_np_dtype(value.element)
    return np.broadcast_to(value.formula, shape).astype(dtype)


def _described(kind: onnx.TypeProto | None, names: dict[str, Axis]) -> Value | None:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    if any(dim.dim_value < 0 for dim in dims):
        raise Mismatch("has too small an input")
    axes = [
        Axis.of(dim.dim_value)
        if dim.HasField("dim_value")
        else names.get(dim.dim_param) or Axis.of(sizes.fresh())
        for dim in dims
    ]
    return holding(kind.tensor_type.elem_type, axes, intervals.ANY)


def with_bounds(value: Value, bounds: Array) -> Value:
    fitted = each(lambda part: intervals.fitted(part, value.element), bounds)
    return replace(value, bounds=fitted)
