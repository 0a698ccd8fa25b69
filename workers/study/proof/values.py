"""What the proof knows of one tensor: its axes, and what its real and padded positions hold."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from ortserve.workers.ipc.tensors import Array
from ortserve.workers.study.proof import intervals, sizes
from ortserve.workers.study.proof.intervals import Interval
from ortserve.workers.study.proof.sizes import LENGTH, ROWS, Size, Symbol

# The regions of a length: position 0, the request's other positions, and those that were added.
FIRST, LATER, PADDED = range(3)
# A tensor of whole numbers with more elements than this is not followed one by one.
SMALL = 64
# No size is larger.
LARGEST = 2**31 - 1


class Unproved(Exception):
    """Why a batch may change a tensor. `axes` is given where its shape is sound all the same."""

    def __init__(self, reason: str, axes: "Axes | None" = None) -> None:
        super().__init__(reason)
        self.axes = axes


class Mismatch(Unproved):
    """The node fails at these sizes, alone as in a batch."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unproved(reason)


@dataclass(frozen=True)
class Axis:
    """One dimension, as the factors that were flattened into it, outermost first."""

    factors: tuple[Size, ...]

    @staticmethod
    def joined(factors: Iterable[Size]) -> "Axis":
        kept: list[Size] = []
        for factor in factors:
            if kept and not sizes.varies(kept[-1]) and not sizes.varies(factor):
                kept[-1] = kept[-1] * factor
            elif factor != 1:
                kept.append(factor)
        return Axis(tuple(kept))

    @staticmethod
    @functools.lru_cache(1024)
    def of(size: Size) -> "Axis":
        """For a tensor that is the same all along it, so that any order of factors is right."""
        factors: list[Size] = []
        for factor in (ROWS, LENGTH):
            if sizes.varies(size) and (rest := sizes.divided(size, factor)) is not None:
                factors, size = [*factors, factor], rest
        return Axis.joined([*factors, size])

    @functools.cached_property
    def size(self) -> Size:
        return sizes.product(self.factors)

    @functools.cached_property
    def rows(self) -> int:
        return sum(sizes.has(factor, "rows") for factor in self.factors)

    @functools.cached_property
    def lengths(self) -> int:
        return sum(sizes.has(factor, "length") for factor in self.factors)

    @property
    def varies(self) -> bool:
        return bool(self.rows or self.lengths)

    @property
    def offset(self) -> int | None:
        """How much longer than the padded length it is, if it is that length and nothing else."""
        difference = self.size - LENGTH
        return difference if isinstance(difference, int) else None


UNIT = Axis(())
Axes: TypeAlias = tuple[Axis, ...]


@dataclass(frozen=True, eq=False)
class Value:
    element: int
    axes: Axes
    # An Interval for each region: three entries along an axis for each length in it, or else one.
    bounds: Array
    # Each element as a Size, in an array that broadcasts to the shape. A formula may depend on the
    # batch, and is then good only for a shape or an index: see `flaw`.
    formula: Array | None = None
    # The array that this tensor is, or, along a length, begins.
    constant: Array | None = None
    # No element exceeds the padded length by more than this.
    ceiling: int | None = None

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def varies(self) -> bool:
        return any(axis.varies for axis in self.axes)

    @property
    def fixed_shape(self) -> tuple[int, ...] | None:
        known = tuple(axis.size for axis in self.axes if isinstance(axis.size, int))
        return known if len(known) == self.rank else None

    @functools.cached_property
    def symbols(self) -> set[Symbol]:
        entries = () if self.formula is None else self.formula.flat
        return {symbol for entry in entries for symbol in sizes.symbols(entry)}

    @functools.cached_property
    def flaw(self) -> str | None:
        """How its values differ from the lone run's."""
        if not self.symbols:
            return None
        kinds = {symbol.kind for symbol in self.symbols}
        if any(s.kind == "position" and self.axes[int(s.name)].rows for s in self.symbols):
            return "depends on a row's position in the batch"
        if "rows" in kinds:
            return "computes with the number of rows"
        counted = (self.axes[int(s.name)] for s in self.symbols if s.kind == "position")
        if "length" in kinds or any(axis.lengths and axis.offset is None for axis in counted):
            return "computes with the length, which padding changes"
        return None

    @property
    def whole(self) -> Interval:
        return intervals.hull(*self.bounds.flat)

    def regions(self) -> Array:
        """The bounds, with an entry for every region."""
        shape = region_shape(self.axes)
        return self.bounds if self.bounds.shape == shape else np.broadcast_to(self.bounds, shape)

    def plain(self) -> "Value":
        """Without what holds only while its elements stay where they are."""
        require(self.flaw is None, str(self.flaw))
        return Value(self.element, self.axes, self.bounds)

    def counts_along(self, axis: int) -> bool:
        return Symbol("position", str(axis - self.rank)) in self.symbols

    def formula_with(self, positions: Mapping[int, Size]) -> Array | None:
        """The formula, with the position along each of these axes replaced."""
        changes = {Symbol("position", str(a - self.rank)): new for a, new in positions.items()}
        if self.formula is None or self.symbols.isdisjoint(changes):
            return self.formula
        return each(lambda entry: sizes.substituted(entry, changes), self.formula)


def each(function: Callable[..., Any], *arrays: Array) -> Array:
    """The function of each element, with broadcasting."""
    if all(array.size == 1 for array in arrays):
        return filled(function(*(a.item() for a in arrays)), max(a.ndim for a in arrays))
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def filled(entry: Interval | Size, rank: int) -> Array:
    return np.array(entry, object, ndmin=rank)


def holding(element: int, axes: Sequence[Axis], part: Interval) -> Value:
    return Value(element, tuple(axes), filled(intervals.fitted(part, element), len(axes)))


def of_sizes(element: int, formula: Array) -> Value:
    """A small tensor that is known element by element."""
    ends = (
        intervals.point(n) if isinstance(n, int) else Interval(sizes.least(n), LARGEST)
        for n in formula.flat
    )
    part = intervals.hull(*ends) if formula.size else intervals.ZERO
    return replace(holding(element, axes_of(formula.shape), part), formula=formula)


def axes_of(shape: Iterable[Size]) -> Axes:
    return tuple(map(Axis.of, shape))


def region_shape(axes: Iterable[Axis]) -> tuple[int, ...]:
    return tuple(3**axis.lengths for axis in axes)


def real(axes: Axes, along: Iterable[int]) -> Array:
    """For each region, whether it is the request's own along all of these axes."""
    return _real(tuple(axis.lengths for axis in axes), tuple(along))


@functools.cache
def _real(lengths: tuple[int, ...], along: tuple[int, ...]) -> Array:
    own = np.ones([3**count for count in lengths], bool)
    for axis in along:
        digits = np.indices((3,) * lengths[axis]).reshape(-1, own.shape[axis])
        column = (digits != PADDED).all(axis=0)
        own &= column.reshape([-1 if n == axis else 1 for n in range(own.ndim)])
    return own


def merged(bounds: Array, along: Iterable[int], chosen: Array | None = None) -> Array:
    """The hull along these axes, which are kept, of the chosen regions."""
    along = list(along)
    shape = [1 if axis in along else n for axis, n in enumerate(bounds.shape)]
    if math.prod(shape) == bounds.size:
        return bounds
    result = np.empty(shape, object)
    for place in np.ndindex(*shape):
        index = tuple(slice(None) if axis in along else n for axis, n in enumerate(place))
        parts = bounds[index] if chosen is None else bounds[index][chosen[index]]
        result[place] = intervals.hull(*parts.flat)
    return result


def crossing(axis: Axis) -> str:
    return "works across the batch axis" if axis.rows else "works along the length without the mask"


def require_fixed(value: Value, along: Iterable[int]) -> None:
    """For the axes along which an operator combines or moves values."""
    for axis in along:
        require(not value.axes[axis].varies, crossing(value.axes[axis]))


def require_same(a: Axis, b: Axis) -> None:
    """For axes whose elements are paired."""
    what = "rows" if a.rows or b.rows else "positions"
    require(a == b or not (a.varies or b.varies), f"pairs its {what} with something else")
    if isinstance(a.size, int) and isinstance(b.size, int) and a != b:
        raise Mismatch(f"pairs {a.size} elements with {b.size}")


def broadcast(*shapes: Axes) -> Axes:
    rank = max(map(len, shapes))
    columns = zip(*((UNIT,) * (rank - len(axes)) + axes for axes in shapes), strict=True)
    return tuple(functools.reduce(_broadcast_axis, column) for column in columns)


def _broadcast_axis(a: Axis, b: Axis) -> Axis:
    if a == b or UNIT in (a, b):
        return b if a == UNIT else a
    require_same(a, b)
    return a if a.varies else b if b.varies else Axis.of(sizes.broadcast(a.size, b.size))


def expanded(value: Value, axes: Axes) -> Value:
    """As broadcasting leaves it."""
    lead = len(axes) - value.rank
    # An axis of another size may be a single element that is repeated.
    repeated = [a for a, axis in enumerate(value.axes) if axis != axes[lead + a]]
    formula = value.formula_with(
        {a: sizes.fresh("element", value.axes[a].size) for a in repeated if value.counts_along(a)}
    )
    index = (None,) * lead + (...,)
    formula = None if formula is None else formula[index]
    return Value(value.element, axes, value.bounds[index], formula, ceiling=value.ceiling)
