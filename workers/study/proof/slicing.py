"""Rules for operators that cut, join or pad a tensor along an axis."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ortserve.workers.ipc.tensors import Array
from ortserve.workers.study.proof import intervals, sizes
from ortserve.workers.study.proof.intervals import INDICES
from ortserve.workers.study.proof.shaping import laid_out
from ortserve.workers.study.proof.sizes import Size
from ortserve.workers.study.proof.step import Entry, Step
from ortserve.workers.study.proof.values import (
    FIRST,
    LARGEST,
    LATER,
    PADDED,
    SMALL,
    Axes,
    Axis,
    Unproved,
    Value,
    crossing,
    each,
    filled,
    merged,
    of_sizes,
    region_shape,
    require,
    require_fixed,
    require_same,
)


def with_axis(axes: Axes, at: int, *new: Axis) -> Axes:
    return (*axes[:at], *new, *axes[at + 1 :])


def regrouped(bounds: Array, at: int, *groups: Sequence[int]) -> Array:
    """Along a length, each new region is the hull of a group of the old ones."""
    return np.concatenate([merged(bounds.take(group, at), [at]) for group in groups], at)


def cut(step: Step) -> Value:
    """Slice."""
    value = step.value(0)
    starts, ends = step.sizes(1, "starts"), step.sizes(2, "ends")
    along = step.integers(3, "axes") or range(len(starts))
    strides = step.sizes(4) or [1] * len(starts)
    for at, start, end, stride in zip(along, starts, ends, strides, strict=True):
        at %= value.rank
        axis = value.axes[at]
        to_end = sizes.least(end) >= LARGEST or sizes.least(end - axis.size) >= 0
        if to_end and stride == 1 and (start in (0, -axis.size) or sizes.least(-start) >= LARGEST):
            continue
        require(not axis.rows, crossing(axis))
        if axis.lengths:
            require(stride == 1 and axis.offset is not None, "takes positions in steps")
            value = _cut_length(value, at, start, axis.size if to_end else end)
        elif any(map(sizes.varies, (start, end, stride))):
            value = _cut_table(step, value.plain(), value.constant, at, (start, end, stride))
        else:
            value = _cut_fixed(value, at, start, end, stride)
    return value


def _cut_length(value: Value, at: int, start: Size, end: Size) -> Value:
    size = value.axes[at].size
    require(isinstance(start, int) and start >= 0, "reads the last position, which padding moves")
    end = size + end if isinstance(end, int) and end < 0 else end
    inside = sizes.least(end - start) >= 0 and sizes.least(size - end) >= 0
    require(inside and not sizes.has(end, "rows"), "reads positions that a short row lacks")
    first = [FIRST] if start == 0 else [LATER]
    if sizes.varies(end):
        added = [PADDED] if end == size else [FIRST, LATER, PADDED]
        bounds = regrouped(value.regions(), at, first, [LATER], added)
    else:
        bounds = regrouped(value.regions(), at, first if end - start == 1 else [FIRST, LATER])
    formula = value.formula_with({at: sizes.position(at - value.rank) + start})
    axes = with_axis(value.axes, at, Axis.joined([end - start]))
    return Value(value.element, axes, bounds, formula)


def _cut_table(
    step: Step, value: Value, constant: Array | None, at: int, span: tuple[Size, Size, Size]
) -> Value:
    """`table[start : start + length]`, for as long as the table lasts."""
    start, end, stride = span
    size, axis = value.axes[at].size, Axis.joined([end - start])
    forward = stride == 1 and isinstance(start, int) and start >= 0
    require(forward and axis.offset is not None, "cuts a table by the size of the batch")
    require(sizes.least(axis.size) >= 0, "reads positions that a short row lacks")
    last = size - (end - sizes.LENGTH)
    require(isinstance(last, int), "cuts a table of unknown size by the length")
    if isinstance(last, int):
        step.limit(last, fails=False)
    value = replace(value, axes=with_axis(value.axes, at, axis))
    if constant is None or not isinstance(start, int):
        return value
    constant = constant[(slice(None),) * at + (slice(start, None),)]
    bounds = np.empty(region_shape(value.axes), object)
    for place in np.ndindex(bounds.shape):
        # Padding starts at position 0 only of a length that was shortened.
        regions = (slice(1), slice(1, None), slice(None))
        index = (
            regions[n if a.lengths else PADDED] for n, a in zip(place, value.axes, strict=True)
        )
        bounds[place] = intervals.of_array(constant[tuple(index)])
    return replace(value, bounds=bounds, constant=constant)


def _cut_fixed(value: Value, at: int, start: Size, end: Size, stride: Size) -> Value:
    size = value.axes[at].size
    if not (isinstance(start, int) and isinstance(end, int) and isinstance(stride, int)):
        part = None
    else:
        part = slice(start, end, stride)
    if part is None or not isinstance(size, int):
        prefix = start == 0 and stride == 1 and sizes.least(end) >= 0
        name = f"slice{[size, start, end, stride]}"
        new = sizes.minimum(end, size) if prefix else sizes.named("size", name)
        return replace(value.plain(), axes=with_axis(value.axes, at, Axis.of(new)))
    index = (slice(None),) * at + (part,)
    axes = with_axis(value.axes, at, Axis.of(len(range(size)[part])))
    if value.formula is None or value.counts_along(at):
        constant = None if value.constant is None else value.constant[index]
        return replace(value.plain(), axes=axes, constant=constant)
    formula = value.formula[index] if value.formula.shape[at] == size else value.formula
    if formula.shape == tuple(axis.size for axis in axes) and not any(
        symbol.kind in ("position", "element") for symbol in value.symbols
    ):
        return of_sizes(value.element, formula)
    return Value(value.element, axes, value.bounds, formula)


def _pieces(step: Step, listed: list[Size], count: int) -> list[Value]:
    value = step.value(0)
    at = step.axis(value.rank, 0)
    require_fixed(value, [at])
    require(not any(map(sizes.varies, listed)), "computes with the size of the batch")
    size = value.axes[at].size
    if not listed and isinstance(size, int):
        listed = [-(-size // count)] * count
    pieces: list[Value] = []
    start: Size = 0
    for part in listed or [sizes.fresh() for _ in range(count)]:
        piece = _cut_fixed(value, at, start, start + part, 1)
        exact = isinstance(size, int) or sizes.least(part) < 0
        pieces.append(
            piece if exact else replace(piece, axes=with_axis(piece.axes, at, Axis.of(part)))
        )
        start = start + part
    return pieces


def split(step: Step) -> list[Entry]:
    return [*_pieces(step, step.sizes(1, "split"), len(step.node.outputs))]


def split_to_sequence(step: Step) -> list[Entry]:
    value, listed = step.value(0), step.sizes(1) or [1]
    at = step.axis(value.rank, 0)
    if not step.given(1) or step.value(1).rank == 0:
        size, each_size = value.axes[at].size, listed[0]
        if not isinstance(size, int) or not isinstance(each_size, int):
            raise Unproved("makes a sequence of unknown length")
        listed = [each_size] * -(-size // each_size)
    pieces = _pieces(step, listed, len(listed))
    if not step.given(1) and not step.node.attribute("keepdims", 1):
        pieces = [laid_out(piece, with_axis(piece.axes, at)) for piece in pieces]
    return [tuple(pieces)]


def sequence(step: Step) -> list[Entry]:
    return [tuple(step.data(index) for index in range(len(step.inputs)))]


def sequence_at(step: Step) -> Value:
    tensors, [index] = step.inputs[0], step.integers(1)
    if not isinstance(tensors, tuple):
        raise Unproved("reads a sequence that is not known")
    return tensors[index]


def concat(step: Step) -> Value:
    quantised = step.node.operator == "QLinearConcat"
    chosen = range(2, len(step.inputs), 3) if quantised else range(len(step.inputs))
    step.parameters(*chosen)
    values = [step.value(index) for index in chosen]
    first, at = values[0], step.axis(values[0].rank, 0)
    if len(values) == 1 and not quantised:
        return first
    for value in values:
        require(not value.axes[at].rows, crossing(value.axes[at]))
        for a, b in zip(with_axis(first.axes, at), with_axis(value.axes, at), strict=True):
            require_same(a, b)
    total = sum((value.axes[at].size for value in values), 0)
    axes = with_axis(first.axes, at, Axis.joined([total]))
    if any(value.axes[at].lengths for value in values):
        bounds = _prefixed([value.plain() for value in values], at, axes[at])
        return Value(first.element, axes, filled(intervals.ANY, len(axes)) if quantised else bounds)
    bounds = each(intervals.hull, *(value.bounds for value in values))
    if quantised:
        bounds = filled(intervals.ANY, len(axes))
    return Value(first.element, axes, bounds, _joined_formula(values, at))


def _prefixed(values: list[Value], at: int, axis: Axis) -> Array:
    """A fixed number of positions may come before the length, as a class token does."""
    *before, last = values
    fixed = all(isinstance(v.axes[at].size, int) and v.axes[at].size != 0 for v in before)
    require(fixed and axis.offset is not None, "puts values after the padding")
    own, added = (regrouped(last.regions(), at, group) for group in ([FIRST, LATER], [PADDED]))
    later = each(intervals.hull, own, *(merged(value.bounds, [at]) for value in before))
    return np.concatenate(np.broadcast_arrays(merged(before[0].bounds, [at]), later, added), at)


def _joined_formula(values: list[Value], at: int) -> Array | None:
    counts = [value.axes[at].size for value in values]
    small = all(isinstance(n, int) and n <= SMALL for n in counts)
    if not small or values[0].element not in INDICES or any(v.counts_along(at) for v in values):
        for value in values:
            value.plain()
        return None
    formulas = [
        filled(sizes.fresh("element"), value.rank) if value.formula is None else value.formula
        for value in values
    ]
    shape = np.broadcast_shapes(*((*f.shape[:at], 1, *f.shape[at + 1 :]) for f in formulas))
    shapes = ((*shape[:at], n, *shape[at + 1 :]) for n in counts if isinstance(n, int))
    return np.concatenate(list(map(np.broadcast_to, formulas, shapes)), at)


def pad(step: Step) -> Value:
    value, amounts = step.data(0).plain(), step.sizes(1, "pads")
    step.parameters(0)
    along = step.integers(3) or range(value.rank)
    axes = list(value.axes)
    for at, before, after in zip(along, amounts, amounts[len(along) :], strict=False):
        if before != 0 or after != 0:
            require_fixed(value, [at])
            size = axes[at].size + before + after
            axes[at] = Axis.joined([size if sizes.least(size) >= 0 else sizes.fresh()])
    fill = step.data(2).whole if step.given(2) else intervals.point(step.node.attribute("value", 0))
    return Value(value.element, tuple(axes), each(lambda x: intervals.hull(x, fill), value.bounds))


def one_hot(step: Step) -> Value:
    value, (depth, fills) = step.data(0), step.parameters(0)
    at, known = step.axis(value.rank + 1, -1), depth.whole
    size = int(known.low) if known.low == known.high else sizes.fresh()
    axes = (*value.axes[:at], Axis.of(size), *value.axes[at:])
    return Value(fills.element, axes, filled(fills.whole, len(axes)))
