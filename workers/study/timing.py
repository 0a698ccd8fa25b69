"""Warms a runner up, and times a small table of batches for the scheduler to start from."""

import time
from collections.abc import Callable

from workers.faults import DeviceError, classify
from workers.findings import Findings, Timing
from workers.runner import Runner, run
from workers.tensors import Tensors

_BUDGET_SECONDS = 1.2
_ROWS = (1, 4, 16, 64, 256)
_LENGTHS = (None, 32, 128, 512)
# A batch this quick is timed again, since one interruption would outweigh it.
_REPEAT_UNDER_SECONDS = 0.02

# One row of about that length (None: the example's), or None where there is no such input.
MakeRow = Callable[[int | None], Tensors | None]


def time_batches(runner: Runner, findings: Findings, make_row: MakeRow) -> list[Timing]:
    """Smallest first, for as long as the next batch is expected to fit the budget."""
    rows_by_length: dict[int, Tensors] = {}
    for asked in _LENGTHS:
        if (row := make_row(asked and min(asked, findings.max_length or asked))) is not None:
            _, length = findings.measure({name: array.shape for name, array in row.items()})
            rows_by_length.setdefault(length, row)
    counts = _ROWS if findings.independent_rows else (1,)
    sizes = sorted((n * length, n, length) for n in counts for length in rows_by_length)
    wanted = [spec.name for spec in findings.outputs]
    timings: list[Timing] = []
    end = time.monotonic() + _BUDGET_SECONDS
    for units, rows, length in sizes:
        if timings:
            last = timings[-1]
            expected = last.seconds * units / (last.rows * last.length)
            # Two points are the least that show how cost grows.
            late = len(timings) > 1 and time.monotonic() + expected > end
            if late or units > findings.max_units or expected > 4 * _BUDGET_SECONDS:
                break
        try:
            seconds = _time(runner, [rows_by_length[length]] * rows, wanted, cold=not timings)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            fault, text = classify(error)
            if fault == "device":
                raise DeviceError(text) from error
            continue
        timings.append(Timing(rows, length, seconds))
    return timings


def _time(runner: Runner, feeds: list[Tensors], wanted: list[str], cold: bool) -> float:
    if cold:
        run(runner, feeds, wanted)
    times: list[float] = []
    while len(times) < 3 and sum(times) < _REPEAT_UNDER_SECONDS:
        start = time.perf_counter()
        run(runner, feeds, wanted)
        times.append(time.perf_counter() - start)
    return min(times)
