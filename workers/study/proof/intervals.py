"""What a part of a tensor may hold: zero, minus infinity, or anything between two bounds.

Zero times a padded position is zero only if that position is finite, so infinities and NaN are
followed too. Overflow is not: a number computed from ordinary numbers is taken to be ordinary.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ortserve.workers.ipc.tensors import Array

# No ordinary number is larger. The constants that masks are made of are.
ORDINARY = 2.0**83
_FLOAT_MAX = 3.40282356e38
_HALF_MAX = 65504.0
FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE}
INDICES = {TensorProto.INT32, TensorProto.INT64}
_RANGES: dict[int, tuple[float, float]] = {TensorProto.BOOL: (0, 1)} | {
    helper.np_dtype_to_tensor_dtype(np.dtype(name)): (np.iinfo(name).min, np.iinfo(name).max)
    for name in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
}


@dataclass(frozen=True, slots=True)
class Interval:
    low: float
    high: float
    nan: bool = False

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def finite(self) -> bool:
        return not self.nan and self.magnitude < math.inf

    def within(self, low: float, high: float) -> bool:
        return not self.nan and low <= self.low and self.high <= high

    def holds(self, number: float) -> bool:
        return self.low <= number <= self.high


def point(number: float) -> Interval:
    return Interval(number, number)


ZERO, ONE, FLAG = point(0), point(1), Interval(0, 1)
FINITE = Interval(-ORDINARY, ORDINARY)
ANY = Interval(-math.inf, math.inf, nan=True)


def hull(*parts: Interval) -> Interval:
    if len(parts) == 1:
        return parts[0]
    lows, highs, nans = zip(*((part.low, part.high, part.nan) for part in parts), strict=True)
    return Interval(min(lows), max(highs), any(nans))


def of_array(array: Array) -> Interval:
    if array.dtype.kind in "OSUc" or not array.size:
        return FINITE if array.size else ZERO
    numbers = array if array.dtype.kind in "biuf" else array.astype(np.float32)
    low, high = float(numbers.min()), float(numbers.max())
    return ANY if math.isnan(low) else Interval(low, high)


def fitted(part: Interval, element: int) -> Interval:
    """As that type holds it: whole numbers wrap, and floats round or overflow."""
    if element in _RANGES:
        if not part.within(*_RANGES[element]):
            return Interval(*_RANGES[element])
        return Interval(math.trunc(part.low), math.trunc(part.high))
    if element not in FLOATS:
        return FINITE if part.finite else ANY
    if part is FINITE or part is ANY or element == TensorProto.DOUBLE:
        return part
    most = _HALF_MAX if element == TensorProto.FLOAT16 else _FLOAT_MAX
    kind = helper.tensor_dtype_to_np_dtype(element).type
    low, high = (float(kind(n)) if abs(n) <= most else n for n in (part.low, part.high))
    # Only what must overflow, or is a mask's constant, counts as infinite.
    low = -math.inf if high < -most or low < -max(most, ORDINARY) else min(low, most)
    high = math.inf if part.low > most or high > max(most, ORDINARY) else max(high, -most)
    return Interval(low, high, part.nan)


def _result(ends: list[float], nan: bool, *operands: Interval) -> Interval:
    low, high = min(ends), max(ends)
    if low < ORDINARY and high > -ORDINARY and all(x.magnitude <= ORDINARY for x in operands):
        low, high = max(low, -ORDINARY), min(high, ORDINARY)
    return Interval(low, high, nan or any(x.nan for x in operands))


def negated(x: Interval) -> Interval:
    return Interval(-x.high, -x.low, x.nan)


def add(a: Interval, b: Interval) -> Interval:
    if -a.low == b.high == math.inf or -b.low == a.high == math.inf:
        return ANY
    return _result([a.low + b.low, a.high + b.high], False, a, b)


def subtract(a: Interval, b: Interval) -> Interval:
    return add(a, negated(b))


def multiply(a: Interval, b: Interval) -> Interval:
    nan = (a.holds(0) and not b.finite) or (b.holds(0) and not a.finite)
    ends = [x * y if x and y else 0 for x in (a.low, a.high) for y in (b.low, b.high)]
    return _result(ends, nan, a, b)


def divide(a: Interval, b: Interval) -> Interval:
    if b.holds(0) or not (a.finite or b.finite):
        return ANY
    return _result([x / y for x in (a.low, a.high) for y in (b.low, b.high)], False, a, b)


def absolute(x: Interval) -> Interval:
    return Interval(0 if x.holds(0) else min(abs(x.low), abs(x.high)), x.magnitude, x.nan)


def square(x: Interval) -> Interval:
    return multiply(absolute(x), absolute(x))


def power(x: Interval, exponent: Interval) -> Interval:
    n = exponent.low
    if exponent != point(n) or n not in (0.5, 1, 2, 3, 4):
        return ANY
    if n == 0.5:
        return root(x)
    return reduce(multiply, [x if n % 2 else absolute(x)] * int(n))


def maximum(*parts: Interval) -> Interval:
    return Interval(max(x.low for x in parts), hull(*parts).high, hull(*parts).nan)


def minimum(*parts: Interval) -> Interval:
    return negated(maximum(*map(negated, parts)))


def rising(function: Callable[[Any], Any], start: float = -math.inf) -> Callable[..., Interval]:
    """For a function that never falls, and is NaN below `start`."""

    def image(x: Interval) -> Interval:
        low, high = (float(function(np.float64(max(n, start)))) for n in (x.low, x.high))
        return Interval(low, high, x.nan or x.low < start)

    return image


root = rising(np.sqrt, 0)


def finite(*parts: Interval) -> Interval:
    """For a function of which nothing is known but that it is finite where its arguments are."""
    return FINITE if all(part.magnitude <= ORDINARY and not part.nan for part in parts) else ANY


def activation(x: Interval, *parameters: Interval) -> Interval:
    """The same, for one that keeps zero."""
    return ZERO if x == ZERO and finite(*parameters) == FINITE else finite(x, *parameters)


def flag(possible: bool, certain: bool) -> Interval:
    return ONE if certain else FLAG if possible else ZERO


def nonzero(x: Interval) -> Interval:
    return flag(x != ZERO, not x.holds(0))


def greater(a: Interval, b: Interval) -> Interval:
    return flag(a.high > b.low, a.low > b.high and not (a.nan or b.nan))


def at_least(a: Interval, b: Interval) -> Interval:
    return flag(a.high >= b.low, a.low >= b.high and not (a.nan or b.nan))


def equal(a: Interval, b: Interval) -> Interval:
    return minimum(at_least(a, b), at_least(b, a))


def where(condition: Interval, a: Interval, b: Interval) -> Interval:
    return a if condition == ONE else b if condition == ZERO else hull(a, b)
