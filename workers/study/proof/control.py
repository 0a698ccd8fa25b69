"""Rules for branches and loops, which keep rows apart if their bodies do and no row steers them."""

from collections.abc import Sequence

from onnx import TensorProto

from ortserve.workers.study.outline import Body
from ortserve.workers.study.proof import intervals, sizes
from ortserve.workers.study.proof.intervals import ANY, FLAG, ONE, ZERO, Interval
from ortserve.workers.study.proof.slicing import with_axis
from ortserve.workers.study.proof.step import Entry, Step
from ortserve.workers.study.proof.values import (
    LARGEST,
    Axes,
    Axis,
    Unproved,
    Value,
    each,
    holding,
    require,
    require_fixed,
)

_ONE_PATH = "takes one path for the whole batch, chosen by its rows"


def _tensor(entry: Entry) -> Value:
    if isinstance(entry, Unproved):
        raise entry
    if not isinstance(entry, Value):
        raise Unproved("gives a sequence, or a tensor whose rank is unknown")
    return entry.plain()


def _either(a: Value, b: Value) -> Axes:
    """Axes that describe both."""
    if a.rank != b.rank:
        raise Unproved("gives tensors of different ranks")
    pairs = list(zip(a.axes, b.axes, strict=True))
    require(all(x == y or not (x.varies or y.varies) for x, y in pairs), "moves its rows")
    return tuple(x if x == y or x.varies else Axis.of(sizes.fresh()) for x, y in pairs)


def branch(step: Step) -> list[Entry]:
    condition = step.data(0)
    require(not condition.varies, _ONE_PATH)
    bodies = step.node.bodies
    if condition.whole in (ZERO, ONE):
        return step.follow(bodies["then_branch" if condition.whole == ONE else "else_branch"], [])
    sides = [map(_tensor, step.follow(body, [])) for body in bodies.values()]
    return [
        Value(a.element, _either(a, b), each(intervals.hull, a.bounds, b.bounds))
        for a, b in zip(*sides, strict=True)
    ]


def _iterated(
    step: Step, body: Body, before: Sequence[Value], state: Sequence[Value], after: Sequence[Value]
) -> tuple[list[Value], list[Value]]:
    """The state after any number of iterations, and the body's other outputs."""
    skipped = 1 if before else 0
    state = [holding(value.element, value.axes, ANY) for value in state]
    widened: set[tuple[int, int]] = set()
    while True:
        results = list(map(_tensor, step.follow(body, [*before, *state, *after])))
        ends = results[skipped : skipped + len(state)]
        joined = [_either(start, end) for start, end in zip(state, ends, strict=True)]
        changed = {
            (n, at)
            for n, axes in enumerate(joined)
            for at, axis in enumerate(axes)
            if axis != state[n].axes[at]
        }
        state = [
            holding(value.element, axes, ANY) for value, axes in zip(ends, joined, strict=True)
        ]
        # A size that changes is followed again as an unknown one.
        if changed <= widened:
            return state, results[:skipped] + results[skipped + len(state) :]
        widened |= changed


def _stacked(value: Value, at: int, iterations: Axis) -> Value:
    at %= value.rank + 1
    return holding(value.element, (*value.axes[:at], iterations, *value.axes[at:]), ANY)


def loop(step: Step) -> list[Entry]:
    carried = range(2, len(step.inputs))
    step.parameters(*carried)
    before = (
        holding(TensorProto.INT64, (), Interval(0, LARGEST)),
        holding(TensorProto.BOOL, (), FLAG),
    )
    start = [step.data(index) for index in carried]
    state, (condition, *others) = _iterated(step, step.node.bodies["body"], before, start, ())
    require(not condition.varies, _ONE_PATH)
    iterations = Axis.of(sizes.fresh())
    return [*state, *(_stacked(value, 0, iterations) for value in others)]


def scan(step: Step) -> list[Entry]:
    require(step.opset > 8, "has a batch axis of its own")
    values, attribute = [step.data(index) for index in range(len(step.inputs))], step.node.attribute
    count = attribute("num_scan_inputs")
    slices = []
    for value, at in zip(values[-count:], attribute("scan_input_axes", [0] * count), strict=True):
        require_fixed(value, [at])
        iterations = value.axes[at]
        slices.append(holding(value.element, with_axis(value.axes, at % value.rank), ANY))
    state, others = _iterated(step, step.node.bodies["body"], (), values[:-count], slices)
    places = attribute("scan_output_axes", [0] * len(others))
    return [
        *state,
        *(_stacked(value, at, iterations) for value, at in zip(others, places, strict=True)),
    ]


def has_element(step: Step) -> Value:
    """Requests merge only if they give the same inputs."""
    return holding(TensorProto.BOOL, (), FLAG)
