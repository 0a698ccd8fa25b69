"""Chooses the buckets that a model gets before it is ready, within a budget of time and memory."""

from collections.abc import Iterator
from concurrent import futures
from functools import partial
from time import monotonic

from ortserve.workers import meanwhile
from ortserve.workers.expected import expected_shapes
from ortserve.workers.faults import DeviceError, plain_words
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.logs import log
from ortserve.workers.ipc.samples import make_shapes
from ortserve.workers.ipc.tensors import Shape
from ortserve.workers.runners.gpu.bound import BoundRunner
from ortserve.workers.runners.gpu.capture import BucketTooLarge
from ortserve.workers.runners.gpu.reference import forget_most
from ortserve.workers.runners.gpu.shapes import SHORTEST, RowShape, Shapes, Unbindable

SECONDS = 6.0
# The share of that time which may go to waiting for the CPU's answers, once there is a bucket.
_PATIENCE = 1 / 12
# Larger batches, and the sizes in between, get their buckets from traffic.
_MOST_ROWS, _MOST_PADDED_UNITS = 256, 8192
# A slower batch would hold up readiness most, and gains least from a graph.
_SLOW_SECONDS = 0.05
_MOST_BYTES, _SHARE_OF_CARD = 512 << 20, 32


def warm_up(runner: BoundRunner, load_spec: LoadSpec, hurried: bool = False) -> None:
    """Raises Unbindable if no bucket can be made, or one is wrong.

    A load is `hurried` where requests wait for it. Traffic then earns all buckets but the first.
    """
    shapes = runner.shapes
    expected = _row_shapes(shapes, expected_shapes(shapes.traits, load_spec))
    row_shapes = list(dict.fromkeys(expected + _padded_rows(shapes)))
    promised = len(expected) if load_spec.declared.shapes else 0
    try:
        failures = _add_all(runner, row_shapes, promised, hurried)
    finally:
        runner.capturer.reference.cancel()
        forget_most()
    if load_spec.declared.shapes:
        for row in failures.keys() & set(expected):
            log.warning("%s: one of its `shapes` gets no bucket: %s", load_spec.name, failures[row])
    if not runner.table:
        example = _row_shapes(shapes, [make_shapes(shapes.traits, 1, None)])
        failures |= _add_all(runner, example, 0, hurried)
    if not runner.table:
        raise Unbindable(next(iter(failures.values()), "random inputs cannot run it"))


def _add_all(
    runner: BoundRunner, row_shapes: list[RowShape], promised: int, hurried: bool
) -> dict[RowShape, str]:
    """The first `promised` get a bucket however long it takes. Returns why any has none."""
    free, total = runner.card.api.memory()
    budget, end = min(_MOST_BYTES, total // _SHARE_OF_CARD, free // 4), monotonic() + SECONDS
    limits, failures, last = dict.fromkeys(row_shapes, _MOST_ROWS), {}, 0.0
    for place, (row, rows) in _as_answered(runner, row_shapes, promised, hurried):
        late = hurried or monotonic() + last > end
        if rows > limits[row] or (late and place >= promised and runner.table):
            continue
        meanwhile.pause()
        started = monotonic()
        try:
            if runner.add(row, rows, budget).compute_seconds > _SLOW_SECONDS:
                limits[row] = rows
        except DeviceError:
            raise
        except Exception as error:  # Too long for the model, or too large for the memory.
            if isinstance(error, Unbindable) and not isinstance(error, BucketTooLarge):
                raise
            limits[row] = rows - 1
            if rows == 1:
                failures[row] = plain_words(error)
        else:
            last = monotonic() - started
    return failures


def _as_answered(
    runner: BoundRunner, row_shapes: list[RowShape], promised: int, hurried: bool
) -> Iterator[tuple[int, tuple[RowShape, int]]]:
    """The numbered plan, with those buckets first for which the CPU has its answers."""
    asked = [] if hurried else [row for row in row_shapes if runner.capturer.may_fit(row, 1)]
    answers = dict(zip(asked, runner.capturer.reference.ask(*asked), strict=True))
    left, patience = dict(enumerate(_plan(runner, row_shapes))), SECONDS * _PATIENCE
    while left:
        place = next(iter(left))
        pending = {row: answer for row, answer in answers.items() if not answer.done()}
        if optional := place >= promised and bool(runner.table):
            place = next((n for n, (row, _) in left.items() if row not in pending), place)
        if answer := pending.get(left[place][0]):
            started, seconds = monotonic(), max(0, patience) if optional else None
            if meanwhile.aside(partial(futures.wait, [answer], seconds)).not_done:
                return
            patience -= monotonic() - started
        yield place, left.pop(place)


def _row_shapes(shapes: Shapes, requests: list[dict[str, Shape]]) -> list[RowShape]:
    return list(dict.fromkeys(filter(None, map(shapes.row_shape, requests))))


def _padded_rows(shapes: Shapes) -> list[RowShape]:
    traits = shapes.traits
    if not traits.padding:
        return []
    longest = min(shapes.longest(), _MOST_PADDED_UNITS, traits.max_units)
    powers = (SHORTEST << shift for shift in range(longest.bit_length()))
    lengths = sorted({longest, *(length for length in powers if length < longest)})
    return _row_shapes(shapes, [make_shapes(traits, 1, length) for length in lengths])


def _plan(runner: BoundRunner, row_shapes: list[RowShape]) -> list[tuple[RowShape, int]]:
    """One row of each; then rows in powers of four, and the other powers of two, smallest first."""
    shapes = runner.shapes
    further = [
        (row, 1 << shift)
        for row in row_shapes
        for shift in range(1, runner.most_rows(row).bit_length())
        if not shapes.padding or row.length << shift <= _MOST_PADDED_UNITS
    ]
    further.sort(key=lambda one: (one[1].bit_length() % 2 == 0, one[1] * shapes.measure(one[0])))
    return [(row, 1) for row in row_shapes] + further
