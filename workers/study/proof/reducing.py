"""Rules for operators that read along an axis. Along the length, padding must count for nothing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from ortserve.workers.ipc.tensors import Array
from ortserve.workers.study.proof import intervals, sizes
from ortserve.workers.study.proof.intervals import ANY, ONE, ZERO, Interval
from ortserve.workers.study.proof.slicing import regrouped, with_axis
from ortserve.workers.study.proof.step import Entry, Step, with_bounds
from ortserve.workers.study.proof.values import (
    FIRST,
    LARGEST,
    LATER,
    PADDED,
    UNIT,
    Axis,
    Value,
    broadcast,
    crossing,
    each,
    filled,
    holding,
    merged,
    of_sizes,
    real,
    require,
    require_fixed,
)

_UNMASKED = "works along the length without the mask"
# Further below the largest score than this, a position's weight is zero even in float64.
_NEGLIGIBLE = 750
_TERMS: dict[str, Callable[[Interval], Interval]] = {
    **dict.fromkeys(("ReduceSum", "ReduceLogSum"), lambda x: x),
    **dict.fromkeys(("ReduceSumSquare", "ReduceL2"), intervals.square),
    "ReduceL1": intervals.absolute,
}
_AFTER_SUM = {"ReduceL2": intervals.root, "ReduceLogSum": intervals.rising(np.log, 0)}


def _others(value: Value, along: Sequence[int]) -> list[int]:
    return [axis for axis in range(value.rank) if axis not in along]


def _added(value: Value, along: Sequence[int]) -> Array:
    """The regions that padding adds to what a real result reads."""
    for at in along:
        require(not value.axes[at].rows, crossing(value.axes[at]))
    return np.asarray(real(value.axes, _others(value, along)) & ~real(value.axes, along))


def _first(value: Value, along: Sequence[int]) -> Array:
    index = tuple(slice(1 if axis in along else None) for axis in range(value.rank))
    return np.asarray(value.regions()[index], object)


def _never_empty(value: Value, along: Sequence[int]) -> bool:
    factors = (factor for at in along for factor in value.axes[at].factors)
    return all(sizes.least(factor) > 0 for factor in factors if sizes.varies(factor))


def _require_neutral(value: Value, along: Sequence[int], neutral: Interval) -> None:
    require(all(part == neutral for part in value.regions()[_added(value, along)]), _UNMASKED)


def require_outweighed(step: Step, value: Value, along: Sequence[int], margin: float) -> None:
    """Padded positions must lie this far below position 0, which every padded request has."""
    added = _added(value, along)
    if not added.any():
        return
    require(_never_empty(value, along), "works along a length that may be empty")
    regions = value.regions()
    require(
        not any(part.nan for part in regions[real(value.axes, _others(value, along))]), _UNMASKED
    )
    firsts = np.broadcast_to(_first(value, along), added.shape)[added]
    # Added to the lowest float, the margin would be lost in rounding.
    below = all(
        first.low - pad.high >= margin if margin else pad.high <= first.low
        for pad, first in zip(regions[added], firsts, strict=True)
    )
    name = step.node.outputs[0]
    if below and step.shared.estimate:
        step.shared.outweighed.add(name)
    require(below or name in step.shared.outweighed, _UNMASKED)


def _read(value: Value, along: Sequence[int]) -> Array:
    """The hull of what each result reads, once padding is known to count for nothing."""
    return merged(value.regions(), along, ~_added(value, along))


def summed(value: Value, along: Sequence[int]) -> Array:
    """The bounds of a sum along these axes, which are kept."""
    _require_neutral(value, along, ZERO)
    count = sizes.product(value.axes[at].size for at in along)
    fewest = max(0, sizes.least(count))
    most = count if isinstance(count, int) else LARGEST
    terms = _read(value, along)
    if not fewest:
        return each(lambda x: intervals.multiply(x, Interval(0, most)), terms)
    others = each(lambda x: intervals.multiply(x, Interval(fewest - 1, most - 1)), terms)
    return each(intervals.add, _first(value, along), others)


def _reduced(step: Step, value: Value, along: Sequence[int], bounds: Array) -> Value:
    if step.node.attribute("keepdims", 1):
        axes = tuple(UNIT if at in along else axis for at, axis in enumerate(value.axes))
    else:
        axes, bounds = (
            tuple(value.axes[at] for at in _others(value, along)),
            bounds.squeeze(tuple(along)),
        )
    return with_bounds(Value(value.element, axes, bounds), bounds)


def _negated(value: Value) -> Value:
    return replace(value, bounds=each(intervals.negated, value.bounds))


def reduction(step: Step) -> Value:
    name, value = step.node.operator, step.value(0)
    along = sorted({axis % value.rank for axis in step.integers(1, "axes")})
    if not along and not step.node.attribute("noop_with_empty_axes"):
        along = list(range(value.rank))
    if name == "ReduceProd" and value.formula is not None and along == [0] and value.rank == 1:
        total = filled(sizes.product(step.sizes(0)), step.node.attribute("keepdims", 1))
        return of_sizes(value.element, total)
    value = value.plain()
    if name in _TERMS:
        bounds = summed(replace(value, bounds=each(_TERMS[name], value.bounds)), along)
        result = _reduced(step, value, along, each(_AFTER_SUM.get(name, lambda x: x), bounds))
        return _counted(result, value, along) if name == "ReduceSum" else result
    if name == "ReduceMean":
        require_fixed(value, along)
    elif name == "ReduceProd":
        _require_neutral(value, along, ONE)
    else:
        margin = _NEGLIGIBLE if name == "ReduceLogSumExp" else 0
        require_outweighed(step, _negated(value) if name == "ReduceMin" else value, along, margin)
    bounds = _read(value, along)
    if name == "ReduceMean":
        bounds = each(lambda x: x if x.finite else ANY, bounds)
    elif name in ("ReduceProd", "ReduceLogSumExp"):
        bounds = each(intervals.finite, bounds)
    return _reduced(step, value, along, bounds)


def _counted(result: Value, flags: Value, along: Sequence[int]) -> Value:
    """The sum of a mask is one more than the index of some real position."""
    if len(along) != 1 or flags.axes[along[0]].offset != 0 or any(a.lengths for a in result.axes):
        return result
    if result.element not in intervals.INDICES or not flags.whole.within(0, 1):
        return result
    if result.whole.low < 1:
        return result
    return replace(result, formula=filled(sizes.fresh("element", sizes.LENGTH) + 1, result.rank))


def arg_extreme(step: Step) -> Value:
    value = step.data(0).plain()
    at = step.axis(value.rank, 0)
    axis = value.axes[at]
    require(not axis.lengths or axis.offset is not None, "counts a length that is flattened")
    # Of equals it takes the first, unless it is told to take the last.
    margin = _NEGLIGIBLE if step.node.attribute("select_last_index") else 0
    lowest = step.node.operator == "ArgMin"
    require_outweighed(step, _negated(value) if lowest else value, [at], margin)
    places = Interval(0, axis.size - 1 if isinstance(axis.size, int) else LARGEST)
    indices = replace(value, element=TensorProto.INT64)
    result = _reduced(step, indices, [at], filled(places, value.rank))
    if not result.varies:
        return result
    return replace(result, formula=filled(sizes.fresh("element", axis.size), result.rank))


def softmax(step: Step) -> Value:
    name, value = step.node.operator, step.data(0).plain()
    step.parameters(0)
    quantised = name == "QLinearSoftmax"
    modern = (step.node.attribute("opset", 0) if quantised else step.opset) >= 13
    at = step.axis(value.rank, -1 if modern or quantised else 1)
    along = [at] if modern else list(range(at, value.rank))
    if name in ("Hardmax", "QLinearSoftmax"):
        require_fixed(value, along)
        return holding(value.element, value.axes, ANY)
    require_outweighed(step, value, along, _NEGLIGIBLE)
    low, high = (0, 1) if name == "Softmax" else (-math.inf, 0)

    def weight(read: Interval, first: Interval, added: bool) -> Interval:
        nan = read.nan or read.high == math.inf or first.low == -math.inf
        if name == "LogSoftmax" and intervals.finite(read) == intervals.FINITE:
            return intervals.FINITE
        return Interval(low, low if added and name == "Softmax" else high, nan)

    read = merged(value.regions(), along)
    return replace(value, bounds=each(weight, read, _first(value, along), _added(value, along)))


def running(step: Step) -> Value:
    """CumSum and CumProd. Forwards, no position reads a later one."""
    value, [at] = step.data(0).plain(), step.integers(1)
    at %= value.rank
    axis, sums = value.axes[at], step.node.operator == "CumSum"
    require(not axis.rows, crossing(axis))
    require(not axis.lengths or axis.offset is not None, "counts a length that is flattened")
    backwards = step.node.attribute("reverse")
    if backwards:
        _require_neutral(value, [at], ZERO if sums else ONE)
    terms = merged(value.regions(), [at])
    if axis.lengths and not backwards:
        terms = regrouped(value.regions(), at, [FIRST], [FIRST, LATER], [FIRST, LATER, PADDED])
    count = Interval(0, axis.size if isinstance(axis.size, int) else LARGEST)
    bounds = each(lambda x: intervals.multiply(x, count) if sums else intervals.finite(x), terms)
    if not sums or backwards or step.node.attribute("exclusive") or not value.whole.within(0, 1):
        return with_bounds(value, bounds)
    # A running count of flags is never below the first of them.
    bounds = each(intervals.maximum, bounds, _first(value, [at]))
    return with_bounds(replace(value, ceiling=axis.offset), bounds)


def top_k(step: Step) -> list[Entry]:
    value, [count] = step.data(0).plain(), step.sizes(1, "k")
    at = step.axis(value.rank, -1)
    require_fixed(value, [at])
    require(not sizes.varies(count), "computes with the size of the batch")
    size = value.axes[at].size
    axes = with_axis(value.axes, at, Axis.of(count if sizes.least(count) >= 0 else sizes.fresh()))
    places = Interval(0, size - 1 if isinstance(size, int) else LARGEST)
    return [replace(value, axes=axes), holding(TensorProto.INT64, axes, places)]


def layer_norm(step: Step) -> list[Entry]:
    """Also with a residual that is added first, as ONNX Runtime's optimiser writes it."""
    skips = step.node.operator.startswith("Skip")
    terms = [step.data(index) for index in range(1 + skips)]
    weights = [value.whole for value in step.parameters(*range(len(terms)))]
    axes = broadcast(*(value.axes for value in (*terms, *step.parameters(*range(len(terms))))))
    bounds = each(lambda *parts: intervals.finite(*parts, *weights), *(t.bounds for t in terms))
    value = Value(terms[0].element, axes, bounds)
    along = range(value.rank)[-1 if skips else step.axis(value.rank, -1) :]
    require_fixed(value, along)
    if step.node.attribute("epsilon", 1e-5) <= 0:
        bounds = filled(ANY, value.rank)
    reduced = [UNIT if at in along else axis for at, axis in enumerate(axes)]
    statistic = holding(TensorProto.FLOAT, reduced, ANY)
    return [
        replace(value, bounds=step.learned(bounds, *range(len(terms)))),
        statistic,
        statistic,
        value,
    ]


def normalisation(step: Step) -> Value:
    """LpNormalization and MeanVarianceNormalization."""
    value = step.data(0)
    if step.node.operator == "LpNormalization":
        require_fixed(value, [step.axis(value.rank, -1)])
        bounds = each(lambda x: Interval(-1, 1) if x.finite else ANY, value.bounds)
        return Value(value.element, value.axes, bounds)
    require_fixed(value, step.node.attribute("axes", [0, 2, 3]))
    return holding(value.element, value.axes, ANY)
