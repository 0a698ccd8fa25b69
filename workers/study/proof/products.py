"""Rules for matrix products, each of which is an Einsum."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from onnx import TensorProto

from ortserve.workers.study.proof import intervals
from ortserve.workers.study.proof.reducing import summed
from ortserve.workers.study.proof.shaping import laid_out
from ortserve.workers.study.proof.step import Step, with_bounds
from ortserve.workers.study.proof.values import (
    UNIT,
    Axis,
    Value,
    broadcast,
    each,
    holding,
    require,
    require_fixed,
    require_same,
)

# Labels for the axes that an equation leaves unnamed.
_LEADING = "0123456789"
# For quantised products: the inputs that are multiplied, and the one that gives the result's type.
_QUANTISED = {
    "MatMulInteger": (1, None),
    "MatMulIntegerToFloat": (1, 2),
    "QLinearMatMul": (3, 7),
    "QGemm": (3, 8),
}


def _leading(count: int) -> str:
    return _LEADING[len(_LEADING) - count :]


def _contracted(step: Step, operands: Sequence[Value], terms: Sequence[str], result: str) -> Value:
    labels = result + "".join(sorted(set("".join(terms)) - set(result)))
    aligned = []
    for value, term in zip(operands, terms, strict=True):
        require(len(set(term)) == len(term) == value.rank, "takes a diagonal")
        order = sorted(range(value.rank), key=lambda at: labels.index(term[at]))
        axes = tuple(value.axes[at] for at in order)
        moved = Value(value.element, axes, value.bounds.transpose(order))
        spread = (value.axes[term.index(label)] if label in term else UNIT for label in labels)
        aligned.append(laid_out(moved, tuple(spread)))
    axes = broadcast(*(value.axes for value in aligned))
    bounds = functools.reduce(
        functools.partial(each, intervals.multiply), (value.bounds for value in aligned)
    )
    along = range(len(result), len(labels))
    bounds = summed(Value(operands[0].element, axes, bounds), along).squeeze(tuple(along))
    value = Value(operands[0].element, axes[: len(result)], bounds)
    fixed = all(isinstance(axes[at].size, int) for at in along)
    return with_bounds(value, step.learned(bounds) if fixed else bounds)


def _product(step: Step, a: Value, b: Value) -> Value:
    flip_a, flip_b = (step.node.attribute(name, 0) for name in ("transA", "transB"))
    left = "k" if a.rank == 1 else _leading(a.rank - 2) + ("ki" if flip_a else "ik")
    right = "k" if b.rank == 1 else _leading(b.rank - 2) + ("jk" if flip_b else "kj")
    inner = a.axes[left.index("k")], b.axes[right.index("k")]
    require_same(*inner)
    step.need(inner[0], inner[1].size)
    result = _leading(max(a.rank, b.rank, 2) - 2) + "i" * (a.rank > 1) + "j" * (b.rank > 1)
    value = _contracted(step, [a, b], [left, right], result)
    scale = intervals.point(step.node.attribute("alpha", 1))
    return replace(value, bounds=each(lambda x: intervals.multiply(x, scale), value.bounds))


def matmul(step: Step) -> Value:
    moves_batch = step.node.attribute("transBatchA") or step.node.attribute("transBatchB")
    require(not moves_batch, "moves its leading axes")
    return _product(step, step.data(0), step.data(1))


def gemm(step: Step) -> Value:
    value = _product(step, step.data(0), step.data(1))
    if step.given(2):
        bias, scale = step.data(2), intervals.point(step.node.attribute("beta", 1))
        for a, b in zip(reversed(value.axes), reversed(bias.axes), strict=False):
            require_same(a, a if b == UNIT else b)
        scaled = each(lambda x: intervals.multiply(x, scale), bias.bounds)
        value = with_bounds(value, each(intervals.add, value.bounds, scaled))
    fused = step.node.operator == "FusedGemm"
    return replace(value, bounds=each(intervals.finite, value.bounds)) if fused else value


def quantised_product(step: Step) -> Value:
    second, typed = _QUANTISED[step.node.operator]
    # A zero point makes zero count for something.
    a, b = (holding(v.element, v.axes, intervals.ANY) for v in (step.data(0), step.data(second)))
    parameters = step.parameters(0, second)
    by_row = any(p.rank > 1 for p in parameters) or (
        step.node.operator == "MatMulInteger"
        and step.given(2)
        and step.data(2).axes not in ((), (UNIT,))
    )
    require(not by_row, "has parameters for each row")
    element: int = TensorProto.INT32 if typed is None else TensorProto.FLOAT
    element = step.data(typed).element if typed is not None and step.given(typed) else element
    return holding(element, _product(step, a, b).axes, intervals.FINITE)


def packed_product(step: Step) -> Value:
    """MatMulNBits and its like, whose weights alone are quantised."""
    value = step.data(0)
    step.parameters(0)
    require_fixed(value, [-1])
    axes = (*value.axes[:-1], Axis.of(step.node.attribute("N")))
    return Value(value.element, axes, step.learned(each(intervals.finite, value.bounds)))


def einsum(step: Step) -> Value:
    operands = [step.data(index) for index in range(len(step.inputs))]
    left, arrow, result = step.node.attribute("equation").decode().replace(" ", "").partition("->")
    terms = [
        term.replace("...", _leading(value.rank - len(term) + 3))
        for term, value in zip(left.split(","), operands, strict=True)
    ]
    unnamed = "".join(sorted(set("".join(terms)) & set(_LEADING)))
    if not arrow:
        result = "..." + "".join(sorted(n for n in left if n.isalpha() and left.count(n) == 1))
    return _contracted(step, operands, terms, result.replace("...", unnamed))
