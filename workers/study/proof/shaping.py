"""Rules for operators that read a shape, make a tensor of one, or lay a tensor out anew."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto, numpy_helper

from ortserve.workers.study.proof import formulas, intervals, sizes
from ortserve.workers.study.proof.intervals import INDICES, Interval
from ortserve.workers.study.proof.sizes import Size
from ortserve.workers.study.proof.step import Step
from ortserve.workers.study.proof.values import (
    LARGEST,
    SMALL,
    UNIT,
    Axes,
    Axis,
    Mismatch,
    Unproved,
    Value,
    axes_of,
    broadcast,
    expanded,
    filled,
    holding,
    of_sizes,
    region_shape,
    require,
)

_SPREADS = "spreads a row over the places of others, at least for some sizes"


def shape(step: Step) -> Value:
    entry = step.inputs[0]
    axes = entry.axes if isinstance(entry, Unproved) else step.value(0).axes
    listed = [axis.size for axis in axes or ()]
    if step.node.operator == "Size":
        return of_sizes(TensorProto.INT64, filled(sizes.product(listed), 0))
    chosen = listed[step.node.attribute("start", 0) : step.node.attribute("end")]
    return of_sizes(TensorProto.INT64, np.array(chosen, object))


def new_axes(listed: Sequence[Size]) -> Axes:
    """Axes of sizes that the graph computed. Each row must have the same share of them."""
    axes = axes_of(n if sizes.varies(n) or sizes.least(n) >= 0 else _unsigned(n) for n in listed)
    for factor in (factor for axis in axes for factor in axis.factors if sizes.varies(factor)):
        plain = factor == sizes.ROWS or Axis((factor,)).offset is not None
        require(plain and sizes.least(factor) >= 0, "makes a size that is no multiple of the rows")
    return axes


def _unsigned(size: Size) -> Size:
    return sizes.named("size", f"max(0,{size})")


def constant_of_shape(step: Step) -> Value:
    tensor = step.node.attribute("value")
    fill = np.zeros(1, np.float32) if tensor is None else numpy_helper.to_array(tensor)
    element = TensorProto.FLOAT if tensor is None else tensor.data_type
    value = holding(element, new_axes(step.sizes(0)), intervals.of_array(fill))
    exact = element in INDICES or element == TensorProto.BOOL
    return replace(value, formula=filled(int(fill.item()), value.rank)) if exact else value


def count(step: Step) -> Value:
    """Range."""
    [start], [end], [delta] = step.sizes(0), step.sizes(1), step.sizes(2)
    require(delta == 1, "counts the batch in steps")
    element, (axis,) = step.value(0).element, new_axes([end - start])
    if isinstance(axis.size, int) and axis.size <= SMALL:
        return of_sizes(element, np.array([start + n for n in range(axis.size)], object))
    formula = start + sizes.position(-1)
    if axis.offset is None or not isinstance(start, int):
        last = start + axis.size - 1
        part = Interval(sizes.least(start), last if isinstance(last, int) else LARGEST)
        return replace(holding(element, [axis], part), formula=filled(formula, 1))
    bounds = formulas.span(formula, (axis,))
    return Value(element, (axis,), bounds, filled(formula, 1), ceiling=start + axis.offset - 1)


def expand(step: Step) -> Value:
    value = step.value(0)
    return expanded(value, broadcast(value.axes, new_axes(step.sizes(1))))


def tile(step: Step) -> Value:
    value, repeats = step.data(0).plain(), new_axes(step.sizes(1))
    pairs = list(zip(repeats, value.axes, strict=True))
    require(not any(a.lengths and b.lengths for a, b in pairs), "repeats the length by itself")
    return replace(value, axes=tuple(Axis.joined(a.factors + b.factors) for a, b in pairs))


def transpose(step: Step) -> Value:
    value = step.value(0)
    order = step.node.attribute("perm") or list(reversed(range(value.rank)))
    moves = {old: sizes.position(new - value.rank) for new, old in enumerate(order)}
    formula = value.formula_with(moves)
    axes = tuple(value.axes[old] for old in order)
    formula = None if formula is None else formula.transpose(order)
    return Value(value.element, axes, value.bounds.transpose(order), formula, None, value.ceiling)


def laid_out(value: Value, axes: Axes) -> Value:
    """The same elements in the same order, along other axes."""
    bounds = value.regions().reshape(region_shape(axes))
    before, after = ([n for n, a in enumerate(side) if a != UNIT] for side in (value.axes, axes))
    result = Value(value.element, axes, bounds, ceiling=value.ceiling)
    if value.formula is None:
        return result
    if [value.axes[n] for n in before] == [axes[n] for n in after]:
        pairs = dict(zip(before, after, strict=True))
        formula = value.formula_with({a: sizes.position(b - len(axes)) for a, b in pairs.items()})
        kept = {b: value.formula.shape[a] for a, b in pairs.items()}
        shape = [kept.get(axis, 1) for axis in range(len(axes))]
        return replace(result, formula=np.reshape(np.asarray(formula), shape))
    old, new = value.fixed_shape, result.fixed_shape
    counts = any(map(value.counts_along, range(value.rank)))
    if old is not None and new is not None and math.prod(old) <= SMALL and not counts:
        return replace(result, formula=np.broadcast_to(value.formula, old).reshape(new))
    value.plain()
    return result


def unsqueeze(step: Step) -> Value:
    value, listed = step.value(0), step.integers(1, "axes")
    rank = value.rank + len(listed)
    added, rest = {axis % rank for axis in listed}, iter(value.axes)
    return laid_out(value, tuple(UNIT if axis in added else next(rest) for axis in range(rank)))


def squeeze(step: Step) -> Value:
    value = step.value(0)
    dropped = {axis % value.rank for axis in step.integers(1, "axes")}
    if not dropped:
        require(value.fixed_shape is not None, "drops whichever axes happen to have size 1")
        dropped = {n for n, axis in enumerate(value.axes) if axis == UNIT}
    require(not any(value.axes[n].varies for n in dropped), "drops an axis that a batch lengthens")
    return laid_out(value, tuple(axis for n, axis in enumerate(value.axes) if n not in dropped))


def flattened(axes: Sequence[Axis]) -> Axis:
    return Axis.joined(factor for axis in axes for factor in axis.factors)


def flatten(step: Step) -> Value:
    value, at = step.value(0), step.node.attribute("axis", 1)
    return laid_out(value, (flattened(value.axes[:at]), flattened(value.axes[at:])))


def reshape(step: Step) -> Value:
    value, target = step.value(0), step.sizes(1, "shape")
    whole = flattened(value.axes)
    for index, size in enumerate(target):
        if size == 0 and not step.node.attribute("allowzero"):
            target[index] = value.axes[index].size
        elif size != -1 and sizes.least(size) < 0:
            # It may turn out to be 0 or -1, which stand for other sizes.
            copies = index < value.rank and value.axes[index].varies
            require(not (copies or sizes.varies(size)), "takes its shape from a request's values")
            target[index] = sizes.fresh()
    if -1 in target:
        target[target.index(-1)] = _rest(whole, [size for size in target if size != -1])
    total = sizes.product(target)
    if isinstance(total, int) and isinstance(whole.size, int) and total != whole.size:
        raise Mismatch(f"lays out {whole.size} elements as {total}")
    return laid_out(value, _regrouped(whole.factors, target))


def _rest(whole: Axis, known: list[Size]) -> Size:
    """What -1 stands for."""
    stated = sizes.product(known)
    if (rest := sizes.divided(whole.size, stated)) is not None:
        return rest
    if isinstance(whole.size, int) and isinstance(stated, int):
        raise Mismatch(f"lays out {whole.size} elements in parts of {stated}")
    # Where the stated sizes hold all that varies, the rest is whole in a batch only if it is alone.
    varying = sizes.product(filter(sizes.varies, whole.factors))
    apart = sizes.divided(stated, varying)
    require(apart is not None, _SPREADS)
    return sizes.fresh() * (varying if apart is None else 1)


def _regrouped(factors: Sequence[Size], target: list[Size]) -> Axes:
    """Places each factor that varies in the target axis where as much lies outside it as before.

    What lies inside the last of them needs no check: the run fails unless the totals agree.
    """
    axes: list[Axis] = []
    pending = list(factors)
    for size in target:
        taken: list[Size] = []
        while sizes.varies(size) and pending:
            factor = pending.pop(0)
            rest = sizes.divided(size, factor)
            require(rest is not None, _SPREADS)
            require(not sizes.varies(factor) or sizes.least(factor) > 0, "reshapes an empty length")
            taken.append(factor)
            size = size if rest is None else rest
        require(not sizes.varies(size), _SPREADS)
        if size != 1 and any(map(sizes.varies, pending)):
            rest = sizes.divided(pending[0], size)
            require(rest is not None, _SPREADS)
            pending[:1] = [] if rest == 1 else [pending[0] if rest is None else rest]
        axes.append(Axis.joined([*taken, size]))
    require(not any(map(sizes.varies, pending)), _SPREADS)
    return tuple(axes)
