"""Rules for operators that read or write by index."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ortserve.workers.study.proof import intervals, sizes
from ortserve.workers.study.proof.shaping import flattened, laid_out
from ortserve.workers.study.proof.sizes import Size
from ortserve.workers.study.proof.slicing import regrouped, with_axis
from ortserve.workers.study.proof.step import Step
from ortserve.workers.study.proof.values import (
    FIRST,
    LATER,
    PADDED,
    UNIT,
    Axes,
    Axis,
    Value,
    of_sizes,
    real,
    require,
    require_same,
)

_ANY_ROW = "reads by an index that may reach another row"
_ANY_POSITION = "reads the last position, or another that padding may move or fill"


def _check_range(step: Step, indices: Value, size: Size) -> None:
    """An index that padding adds must lie in the table, or a good request fails in a batch."""
    added = indices.regions()[~real(indices.axes, range(indices.rank))]
    known = sizes.least(size)
    if all(part.within(-known, known - 1) or part == intervals.ZERO for part in added):
        return
    if indices.ceiling is not None and isinstance(size, int) and indices.whole.low >= -size:
        step.limit(size - 1 - indices.ceiling, fails=True)
    else:
        # An index that follows from positions alone fails only where a lone row that long does.
        from_values = step.node.inputs[1] in step.shared.outline.from_inputs
        require(not from_values, "may look up a padded position outside its table")


def _addressed(index: Size | None, within: Axes, axis: Axis) -> int | None:
    """Checks that an index into a varying axis stays in its own row, among the real positions.

    Returns the axis of the indices that runs along the length, if one does.
    """
    reason = _ANY_ROW if axis.rows else _ANY_POSITION
    require(index is not None and axis.lengths < 2, reason)
    rest, along = index or 0, None
    for place, factor in enumerate(axis.factors):
        stride = sizes.product(axis.factors[place + 1 :])
        for symbol in sorted(sizes.symbols(rest)):
            without = rest - sizes.of_symbol(symbol) * stride
            counted = symbol.kind == "position" and within[int(symbol.name)].factors == (factor,)
            chosen = symbol.kind == "element" and symbol.parts == (factor,)
            if (counted or chosen) and symbol not in sizes.symbols(without):
                rest = without
                if counted and sizes.has(factor, "length"):
                    along = int(symbol.name)
                break
        else:
            require(not sizes.has(factor, "rows"), reason)
            if stride == 1 and isinstance(rest, int) and 0 <= rest < sizes.least(factor):
                rest = 0
            require(sizes.least(factor) > 0, reason)
    require(rest == 0, reason)
    return along


def _picked(data: Value, span: range, within: Axes, along: int | None) -> Value:
    """`data`, with the axes of `span` replaced by those of the indices."""
    bounds = data.regions()
    before, after = bounds.shape[: span.start], bounds.shape[span.stop :]
    bounds = bounds.reshape(*before, -1, *after)
    shape = [1] * len(within)
    if along is not None:
        shape[along] = 3
    elif bounds.shape[span.start] > 1:
        # At a padded position, an index may be any.
        anywhere = any(axis.lengths for axis in within)
        bounds = regrouped(bounds, span.start, [FIRST, LATER, PADDED][: 3 if anywhere else 2])
    axes = (*data.axes[: span.start], *within, *data.axes[span.stop :])
    bounds = bounds.reshape((*before, *shape, *after))
    return Value(data.element, axes, bounds)


def _only(formula: np.ndarray | None) -> Size | None:
    return formula.item() if formula is not None and formula.size == 1 else None


def gather(step: Step) -> Value:
    data, indices = step.value(0), step.value(1)
    at = step.axis(data.rank, 0)
    axis, shape = data.axes[at], data.fixed_shape
    known = indices.formula is not None and not indices.symbols and indices.fixed_shape is not None
    counts = any(symbol.kind in ("position", "element") for symbol in data.symbols)
    if known and data.formula is not None and shape is not None and not counts:
        chosen = np.reshape(step.integers(1), indices.fixed_shape or ()).astype(int)
        taken = np.broadcast_to(data.formula, shape).take(chosen, at)
        return of_sizes(data.element, np.asarray(taken, object))
    data, along = step.data(0), None
    if axis.varies:
        along = _addressed(_only(indices.formula), indices.axes, axis)
    else:
        _check_range(step, step.data(1), axis.size)
    return _picked(data, range(at, at + 1), indices.axes, along)


def gather_quantised(step: Step) -> Value:
    data, indices, scales = step.data(0), step.data(1), step.parameters(1)[1]
    at = range(data.rank)[step.node.attribute("gather_axis", 0)]
    _check_range(step, indices, data.axes[at].size)
    # Its entries may be packed, so that the last axis is longer than it is stored.
    axes = (*data.axes[:-1], Axis.of(sizes.fresh()))
    part = intervals.multiply(intervals.Interval(-255, 255), scales.whole)
    table = Value(scales.element, axes, step.learned(np.full(data.bounds.shape, part), 1))
    return _picked(table, range(at, at + 1), indices.axes, None)


def _components(indices: Value) -> Sequence[Size | None]:
    """The formula of each number in an index, where it is the same all over the other axes."""
    count = indices.axes[-1].size
    require(isinstance(count, int), "has indices of unknown depth")
    depth = count if isinstance(count, int) else 0
    if indices.formula is None or indices.counts_along(indices.rank - 1):
        return [None] * depth
    shifts = {axis: sizes.position(axis - indices.rank + 1) for axis in range(indices.rank - 1)}
    formula = np.asarray(indices.formula_with(shifts))
    return [_only(formula[..., min(n, formula.shape[-1] - 1)]) for n in range(depth)]


def gather_nd(step: Step) -> Value:
    data, indices, batched = step.data(0), step.value(1), step.node.attribute("batch_dims", 0)
    for a, b in zip(data.axes[:batched], indices.axes, strict=False):
        require_same(a, b)
    components, within = _components(indices), indices.axes[:-1]
    span = range(batched, batched + len(components))
    require(sum(data.axes[at].lengths for at in span) < 2, _ANY_POSITION)
    along = None
    for at, index in zip(span, components, strict=True):
        if data.axes[at].varies:
            found = _addressed(index, within, data.axes[at])
            require(found is None or -found <= len(within) - batched, _ANY_POSITION)
            along = along if found is None else found
        elif index is None:
            _check_range(step, step.data(1), data.axes[at].size)
        else:
            part = Value(indices.element, within, indices.bounds[..., 0], np.array(index, object))
            _check_range(step, part.plain(), data.axes[at].size)
    return _picked(data, span, within[batched:], along)


def gather_elements(step: Step) -> Value:
    data, indices = step.data(0), step.data(1)
    at, bounds = step.axis(data.rank, 0), data.regions()
    for n, (a, b) in enumerate(zip(data.axes, indices.axes, strict=True)):
        if n == at or not (a.varies or b.varies):
            continue
        # Off its own axis, element i of the indices reads element i of the data.
        if a.offset is not None and b.offset is not None and b.offset < a.offset:
            bounds = regrouped(bounds, n, [FIRST], [LATER], [FIRST, LATER, PADDED])
        else:
            require_same(a, b)
    if data.axes[at].varies:
        _addressed(_only(indices.formula), indices.axes, data.axes[at])
        anywhere = any(axis.lengths for axis in indices.axes)
        groups = range(bounds.shape[at]) if anywhere or bounds.shape[at] == 1 else [FIRST, LATER]
        bounds = regrouped(bounds, at, groups)
    else:
        _check_range(step, indices, data.axes[at].size)
    return Value(data.element, indices.axes, bounds)


def scatter_nd(step: Step) -> Value:
    """Only `x[:] = updates`, as the old exporter writes an assignment to a slice."""
    data, indices, updates = step.data(0), step.value(1), step.data(2)
    components = _components(indices)
    depth = len(components)
    whole = indices.axes[:-1] == data.axes[:depth] and updates.axes == data.axes
    in_place = all(
        index == (0 if axis == UNIT else sizes.position(at - depth))
        for at, (index, axis) in enumerate(zip(components, data.axes, strict=False))
    )
    replaces = step.node.attribute("reduction", b"none") == b"none"
    require(whole and in_place and replaces, "writes by an index that may reach another row")
    return updates.plain()


def array_feature_extractor(step: Step) -> Value:
    """Reads along the last axis, where it lays its indices out flat."""
    data, indices = step.data(0).plain(), step.data(1)
    require(not data.axes[-1].varies, _ANY_ROW)
    _check_range(step, replace(indices, ceiling=None), data.axes[-1].size)
    data = laid_out(data, (UNIT, *data.axes)) if data.rank == 1 else data
    return replace(data, axes=with_axis(data.axes, data.rank - 1, flattened(indices.axes)))
