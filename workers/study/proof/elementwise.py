"""Rules for operators that work element by element, with broadcasting."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
from onnx import TensorProto

from ortserve.workers.study.proof import formulas, intervals, sizes
from ortserve.workers.study.proof.intervals import (
    ANY,
    FLAG,
    FLOATS,
    INDICES,
    ONE,
    ZERO,
    Interval,
    rising,
)
from ortserve.workers.study.proof.step import Entry, Step, with_bounds
from ortserve.workers.study.proof.values import (
    Axis,
    Unproved,
    Value,
    broadcast,
    each,
    expanded,
    filled,
    holding,
    real,
    require,
    require_fixed,
)

_BOOL = TensorProto.BOOL
_KEEP_ZERO = "Asinh Atan Celu Elu Gelu HardSwish LeakyRelu Mish PRelu QuickGelu Selu Swish"
_UNBOUNDED = """Acos Acosh Asin Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cosh Mod
    QLinearAdd QLinearLeakyRelu QLinearMul QLinearSigmoid Sinh StringConcat Tan"""


def _unknown(*_: Interval) -> Interval:
    return ANY


def _bounded(low: float, high: float) -> Callable[..., Interval]:
    return lambda x: Interval(low, high, not x.finite)


_FLAGS: dict[str, Callable[..., Interval]] = formulas.COMPARISONS | {
    "And": intervals.minimum,
    "Or": intervals.maximum,
    "Not": lambda x: intervals.subtract(ONE, x),
    "IsNaN": lambda x: FLAG if x.nan else ZERO,
    "IsInf": lambda x: ZERO if x.finite else FLAG,
    **dict.fromkeys(("Xor", "RegexFullMatch"), _unknown),
}
# What each operator makes of the bounds of its operands.
BOUNDS: dict[str, Callable[..., Interval]] = _FLAGS | {
    "Abs": intervals.absolute,
    "Add": intervals.add,
    "Ceil": rising(np.ceil),
    "Div": intervals.divide,
    "Erf": rising(math.erf),
    "Exp": rising(lambda x: np.exp(x) if x < math.log(intervals.ORDINARY) else np.inf),
    "Floor": rising(np.floor),
    "Log": rising(np.log, 0),
    "Max": intervals.maximum,
    "Min": intervals.minimum,
    "Mul": intervals.multiply,
    "Neg": intervals.negated,
    "Pow": intervals.power,
    "Reciprocal": lambda x: intervals.divide(ONE, x),
    "Relu": lambda x: intervals.maximum(x, ZERO),
    "Round": rising(np.round),
    "Sigmoid": _bounded(0, 1),
    "Sign": rising(np.sign),
    "Sqrt": intervals.root,
    "Sub": intervals.subtract,
    "Sum": lambda *parts: reduce(intervals.add, parts),
    "Tanh": rising(np.tanh),
    "Where": intervals.where,
    "HardSigmoid": _bounded(0, 1),
    **dict.fromkeys(("Cos", "Sin", "Softsign"), _bounded(-1, 1)),
    **dict.fromkeys(("Mean", "Softplus", "Binarizer", "Shrink"), intervals.finite),
    **dict.fromkeys(("BiasGelu", "FastGelu", "ThresholdedRelu"), intervals.finite),
    **dict.fromkeys(_KEEP_ZERO.split(), intervals.activation),
    **dict.fromkeys(_UNBOUNDED.split(), _unknown),
}


def elementwise(step: Step) -> Value:
    name = step.node.operator
    operands = [step.value(n) for n in range(len(step.inputs)) if step.given(n)]
    if name == "Min" and (length := _clamped_length(step, operands)):
        return length
    element = _BOOL if name in _FLAGS else operands[name == "Where"].element
    axes = broadcast(*(value.axes for value in operands))
    values = [expanded(value, axes) for value in operands]
    function = BOUNDS[name]
    if name == "Mul" and step.node.inputs[0] == step.node.inputs[1]:
        bounds = each(intervals.square, values[0].bounds)
    elif name in formulas.COMPARISONS and any(value.symbols for value in values):
        # Both are true, so the narrower is.
        bounds = each(function, *(value.bounds for value in values))
        if (by_position := formulas.compared(name, *values)) is not None:
            bounds = each(lambda a, b: b if a == FLAG else a, bounds, by_position)
    else:
        bounds = each(function, *(value.bounds for value in values))
    if step.shared.estimate and step.node.outputs[0] in step.shared.estimate.normalised:
        bounds = step.normalised(bounds)
    if name in ("Div", "Mod") and element not in FLOATS:
        _check_divisor(values[1])
    exact = element in INDICES or element == _BOOL
    formula = formulas.combined(name, values) if exact else None
    if name == "Mod" and formula is None and exact and not step.node.attribute("fmod"):
        formula = _remainder(*values)
    result = Value(element, axes, bounds, formula, ceiling=_ceiling(name, values))
    return with_bounds(_checked(result, values), bounds)


def _clamped_length(step: Step, operands: list[Value]) -> Value | None:
    """`min(length, 1024)` is the length, in a model that refuses a longer row."""
    for length, most in zip(operands, reversed(operands), strict=True):
        if len(operands) == 2 and length.rank >= most.rank and length.fixed_shape in ((), (1,)):
            a, b = (
                None if v.formula is None or v.formula.size > 1 else v.formula.item()
                for v in (length, most)
            )
            if (
                a is not None
                and isinstance(b, int)
                and (offset := Axis((a,)).offset) is not None
                and most.fixed_shape in ((), (1,))
            ):
                step.limit(b - offset, fails=False)
                return length
    return None


def _checked(result: Value, operands: Sequence[Value]) -> Value:
    flaw = next((value.flaw for value in operands if value.flaw), None)
    try:
        require(flaw is None or result.formula is not None, str(flaw))
    except Unproved as refusal:
        # Exporters compute such a tensor only to read its shape.
        raise Unproved(str(refusal), result.axes) from None
    return result


def _check_divisor(divisor: Value) -> None:
    """A whole number divided by zero fails the run."""
    added = divisor.regions()[~real(divisor.axes, range(divisor.rank))]
    require(not any(part.holds(0) for part in added), "may divide by the zeros of padding")
    nonzero = divisor.formula is not None and min(map(sizes.least, divisor.formula.flat)) > 0
    require(divisor.flaw is None or nonzero, str(divisor.flaw))


def _remainder(dividend: Value, divisor: Value) -> np.ndarray | None:
    """`index % length`, as a classifier finds the token before the first padding token."""
    if dividend.flaw or divisor.flaw or divisor.formula is None or divisor.formula.size != 1:
        return None
    size = divisor.formula.item()
    if sizes.least(size) < 0 or sizes.has(size, "position", "element"):
        return None
    return filled(sizes.fresh("element", size), dividend.rank)


def _ceiling(name: str, values: Sequence[Value]) -> int | None:
    """Follows a count of positions to the table that it indexes."""
    counts = [(n, v.ceiling) for n, v in enumerate(values) if v.ceiling is not None]
    if len(counts) != 1 or len(values) < 2:
        return None
    [(index, ceiling)] = counts
    other = values[3 - index if name == "Where" else 1 - index].whole if index < 3 else ANY
    if name == "Mul" and other.within(0, 1) and ceiling >= -1:
        return ceiling
    if name == "Where" and other.within(-math.inf, ceiling + 1):
        return ceiling
    if other.finite and other.low == other.high and (name == "Add" or (name, index) == ("Sub", 0)):
        return ceiling + math.ceil(other.low if name == "Add" else -other.low)
    return None


def identity(step: Step) -> list[Entry]:
    return [step.inputs[0]]


def cast(step: Step) -> Value:
    value = step.value(0)
    like = step.node.operator == "CastLike"
    element = step.value(1).element if like else int(step.node.attribute("to"))
    if element == value.element:
        return value
    bounds = value.bounds
    if TensorProto.STRING in (element, value.element):
        # Padding's empty strings are no numbers.
        parses = value.element == TensorProto.STRING
        require(not (parses and any(a.lengths for a in value.axes)), "parses padded text")
        bounds = filled(ANY, value.rank)
    if element == _BOOL:
        bounds = each(intervals.nonzero, bounds)
    narrows = element == TensorProto.INT32 and value.whole.magnitude >= 2**31 and not value.flaw
    formula = value.formula if element in INDICES and not narrows else None
    wide = element in (*INDICES, TensorProto.FLOAT, TensorProto.DOUBLE)
    result = Value(element, value.axes, bounds, formula, ceiling=value.ceiling if wide else None)
    if element == _BOOL and value.constant is not None and value.element != TensorProto.STRING:
        result = replace(result, constant=value.constant.astype(bool))
    return with_bounds(_checked(result, [value]), bounds)


def clip(step: Step) -> Value:
    value = step.data(0).plain()
    step.parameters(0)
    low, high = (
        step.data(n).whole if step.given(n) else intervals.point(step.node.attribute(name, end))
        for n, name, end in ((1, "min", -math.inf), (2, "max", math.inf))
    )
    bounds = each(lambda x: intervals.minimum(intervals.maximum(x, low), high), value.bounds)
    return replace(value, bounds=bounds)


def dropout(step: Step) -> list[Entry]:
    require(not step.given(2) or step.data(2).whole == ZERO, "drops values at random")
    value = step.data(0)
    return [value, holding(_BOOL, value.axes, FLAG)]


def quantise(step: Step) -> Value:
    value, (scale, *zero) = step.data(0), step.parameters(0)
    if scale.rank and scale.fixed_shape != (1,):
        blocked = step.node.attribute("block_size")
        require_fixed(value, range(value.rank) if blocked else [step.axis(value.rank, 1)])
    if step.node.operator == "DequantizeLinear":
        part = intervals.finite(value.whole, scale.whole)
        if part.finite:
            steps = intervals.subtract(value.whole, zero[0].whole if zero else ZERO)
            part = intervals.multiply(steps, scale.whole)
        return holding(scale.element, value.axes, part)
    stated = step.node.attribute("output_dtype") or TensorProto.UINT8
    return holding(zero[0].element if zero else stated, value.axes, ANY)


def mapped(step: Step) -> Value:
    """LabelEncoder and CategoryMapper: a table of their own gives each element's result."""
    value, [described] = step.data(0), step.inferred()
    return holding(described.element if described else TensorProto.UNDEFINED, value.axes, ANY)


def string_normalizer(step: Step) -> Value:
    value = step.data(0).plain()
    require(not step.node.attribute("stopwords"), "drops the elements that are stop words")
    require_fixed(value, range(value.rank - 1))
    return value


def triangle(step: Step) -> Value:
    value = step.data(0).plain()
    for axis in value.axes[-2:]:
        require(not axis.rows, "depends on a row's position in the batch")
        require(not axis.lengths or axis.offset is not None, "counts a length that is flattened")
    [diagonal] = step.sizes(1) or [0]
    require(not sizes.varies(diagonal), "computes with the size of the batch")
    above = formulas.span(sizes.position(-1) - sizes.position(-2) - diagonal, value.axes)
    keeps = formulas.COMPARISONS[
        "GreaterOrEqual" if step.node.attribute("upper", 1) else "LessOrEqual"
    ]
    bounds = each(lambda d, x: intervals.where(keeps(d, ZERO), x, ZERO), above, value.bounds)
    return replace(value, bounds=bounds)
