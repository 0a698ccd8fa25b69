"""Warms a runner up, and times a small table of batches for the scheduler to start from."""

import time
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from ortserve.workers.faults import raise_if_device_failed
from ortserve.workers.ipc.samples import make_inputs
from ortserve.workers.ipc.tensors import Shape, Tensors
from ortserve.workers.ipc.traits import ModelTraits, Timing
from ortserve.workers.runner import BatchItem, Runner
from ortserve.workers.study.probe import example_of, read_sample, shapes_of, take_rows

_BUDGET_SECONDS = 1.2
_ROWS = (1, 4, 16, 64, 256)
_LENGTHS = (32, 128, 512)
# A batch this quick is timed again, since one interruption would outweigh it.
_REPEAT_UNDER_SECONDS = 0.01
# Once a batch takes this long, and many times the smallest, larger ones teach nothing new.
_ENOUGH_SECONDS, _ENOUGH_RATIO = 0.002, 30
_MOST_ROUNDS = 12


def time_batches(
    runner: Runner,
    traits: ModelTraits,
    sample: str | None,
    likely: Sequence[dict[str, Shape]] = (),
) -> list[Timing]:
    """Smallest first, for as long as the next batch is expected to fit the budget."""
    rows = reversed(_rows_to_time(traits, sample, likely))
    rows_by_length = {traits.measure(shapes_of(row))[1]: row for row in rows}
    counts = _ROWS if traits.independent_rows else (1,)
    sizes = sorted((n * length, n, length) for n in counts for length in rows_by_length)
    wanted = [spec.name for spec in traits.outputs]
    timings: list[Timing] = []
    end = time.monotonic() + _BUDGET_SECONDS
    expected = 0.0
    smallest: dict[int, Tensors] = {}
    for units, count, length in sizes:
        if timings:
            last = timings[-1]
            expected = last.seconds * units / (last.rows * last.length)
            # Two points are the least that show how cost grows.
            late = len(timings) > 1 and time.monotonic() + expected > end
            enough = last.seconds > max(_ENOUGH_SECONDS, _ENOUGH_RATIO * timings[0].seconds)
            if late or enough or units > traits.max_units or expected > 4 * _BUDGET_SECONDS:
                break
        try:
            row = rows_by_length[length]
            feed = take_rows(traits, row, [0] * count) if count > 1 else row
            seconds = _time(runner, feed, wanted, cold=not timings)
            # One interruption would pass for the model's cost, and end the table early.
            if seconds < _BUDGET_SECONDS / 4 and (not timings or seconds > 2 * expected):
                seconds = min(seconds, _time(runner, feed, wanted, cold=False))
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise_if_device_failed(error)
            continue
        timings.append(Timing(count, length, seconds))
        if length == timings[0].length and len(smallest) < 2:
            smallest[len(timings) - 1] = feed
    if len(smallest) == 2:
        try:
            _time_again(runner, smallest, wanted, timings)
        except Exception as error:  # The first timings stand.
            raise_if_device_failed(error)
    return timings


def _time_again(
    runner: Runner, feeds: dict[int, Tensors], wanted: list[str], timings: list[Timing]
) -> None:
    """The two smallest batches give the launch cost, and so decide how much is ever merged.

    It is a small difference of their times, which one interruption would erase or double.
    """
    once = sum(timings[index].seconds for index in feeds)
    for _ in range(min(_MOST_ROUNDS, int(_BUDGET_SECONDS / 2 / once))):
        for index, feed in feeds.items():
            seconds = min(timings[index].seconds, _time(runner, feed, wanted, cold=False))
            timings[index] = replace(timings[index], seconds=seconds)


def _rows_to_time(
    traits: ModelTraits, sample: str | None, likely: Sequence[dict[str, Shape]]
) -> list[Tensors]:
    """Requests of one row: the one that the study ran, then longer ones that may run too."""
    if sample is not None:
        inputs = read_sample(sample, traits)
        return [take_rows(traits, inputs, [0]) if traits.independent_rows else inputs]
    if not traits.example_shapes and not all(spec.optional for spec in traits.inputs):
        return []
    rng = np.random.default_rng(5)
    if likely and not traits.value_dependent and not traits.padding:
        return [example_of(replace(traits, example_shapes=shapes)) for shapes in likely]
    lengths = () if traits.value_dependent else (min(n, traits.max_length or n) for n in _LENGTHS)
    return [example_of(traits), *(make_inputs(traits, 1, n, rng) for n in lengths)]


def _time(runner: Runner, feed: Tensors, wanted: list[str], cold: bool) -> float:
    times: list[float] = []
    while len(times) < 3 and sum(times) < _REPEAT_UNDER_SECONDS:
        start = time.perf_counter()
        if running := runner.start([BatchItem(feed, wanted)]):
            running.finish()
        if not cold and not (running and running.cold):
            times.append(time.perf_counter() - start)
        cold = False
    return min(times)
