"""Arithmetic on shapes and positions, which stays exact for as long as it can."""

import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from ortserve.workers.ipc.tensors import Array
from ortserve.workers.study.proof import intervals, sizes
from ortserve.workers.study.proof.intervals import Interval
from ortserve.workers.study.proof.sizes import Size
from ortserve.workers.study.proof.values import (
    FIRST,
    LARGEST,
    LATER,
    Axes,
    Unproved,
    Value,
    each,
    region_shape,
)

_POLYNOMIAL: dict[str, Callable[..., Size]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Cast": lambda size: size,
}
COMPARISONS: dict[str, Callable[[Interval, Interval], Interval]] = {
    "Equal": intervals.equal,
    "Greater": intervals.greater,
    "GreaterOrEqual": intervals.at_least,
    "Less": lambda a, b: intervals.greater(b, a),
    "LessOrEqual": lambda a, b: intervals.at_least(b, a),
}


def combined(name: str, values: Sequence[Value]) -> Array | None:
    """The formula of an elementwise operator's result, whose operands are broadcast already."""
    formulas = [value.formula for value in values if value.formula is not None]
    kinds = [{symbol.kind for symbol in value.symbols} for value in values]
    # One symbol stands for all of a tensor's elements, so two of them must not cancel.
    if len(formulas) < len(values) or sum("element" in found for found in kinds) > 1:
        return None
    if name in _POLYNOMIAL:
        return each(_POLYNOMIAL[name], *formulas)
    if any(found & {"position", "element"} for found in kinds):
        return None
    try:
        return each(lambda *operands: _computed(name, operands), *formulas)
    except Unproved:
        return None


def _computed(name: str, operands: Sequence[Size]) -> Size:
    if name in ("Min", "Max") and len(operands) == 1:
        return operands[0]
    exact = _exact(name, *operands)
    if exact is not None:
        return exact
    if any(map(sizes.varies, operands)):
        raise Unproved("is no polynomial")
    if name == "Min" and len(operands) == 2:
        return sizes.minimum(*operands)
    unsigned = name in ("Div", "Max", "Mod", "Where") and min(map(sizes.least, operands)) >= 0
    return sizes.named("size" if unsigned else "number", f"{name}{list(operands)}")


def _exact(name: str, a: Size, b: Size = 0, *others: Size) -> Size | None:
    if name == "Where":
        return (b if a else others[0]) if isinstance(a, int) else None
    difference = Interval(sizes.least(a - b), -sizes.least(b - a))
    if name in COMPARISONS:
        outcome = COMPARISONS[name](difference, intervals.ZERO)
        return int(outcome.low) if outcome.low == outcome.high else None
    if name in ("Min", "Max") and not others and (difference.low >= 0 or difference.high <= 0):
        return a if (difference.low >= 0) == (name == "Max") else b
    if name == "Abs" and sizes.least(a) >= 0:
        return a
    if not isinstance(a, int) or not isinstance(b, int):
        return sizes.divided(a, b) if name == "Div" else None
    if name in ("Div", "Mod") and a >= 0 and b > 0:
        return a // b if name == "Div" else a % b
    return {"Not": 1 - a, "And": a & b, "Or": a | b}.get(name)


def compared(name: str, a: Value, b: Value) -> Array | None:
    """The bounds of a comparison of positions, as a causal mask makes one."""
    difference = combined("Sub", [a, b])
    if difference is None or difference.size != 1:
        return None
    return each(
        lambda part: COMPARISONS[name](part, intervals.ZERO), span(difference.item(), a.axes)
    )


def span(size: Size, axes: Axes) -> Array:
    """The bounds, in each region, of a sum of positions along plain lengths."""
    result = np.full(region_shape(axes), intervals.ANY, object)
    slopes, constant = {}, 0
    for monomial, factor in sizes.terms(size):
        if not monomial:
            constant = factor
        elif len(monomial) == 1 and monomial[0].kind == "position":
            slopes[int(monomial[0].name)] = factor
        else:
            return result
    offsets = {axis: offset for axis in slopes if (offset := axes[axis].offset) is not None}
    if len(offsets) < len(slopes):
        return result
    for place in np.ndindex(result.shape):
        # It is linear, so its extremes are at the corners. A region that is read is not empty.
        shortest = max([1, *(2 - offsets[axis] for axis in slopes if place[axis] == LATER)])
        corners = [
            constant + sum(map(operator.mul, slopes.values(), corner))
            for length in (shortest, LARGEST)
            for corner in itertools.product(*(_ends(place[a], length + offsets[a]) for a in slopes))
        ]
        result[place] = Interval(min(corners), max(corners))
    return result


def _ends(region: int, own: int) -> tuple[int, ...]:
    return (0,) if region == FIRST else (1, own - 1) if region == LATER else (own, 2 * LARGEST)
