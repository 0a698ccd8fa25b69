"""The baseline: first come first served, with a batch size, a delay and a queue timeout."""

import random
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from heapq import heapreplace
from itertools import accumulate, product
from math import inf
from typing import NamedTuple

from benchmarks.simulator.scenario import NOISE, Scenario, Score

SIZES = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80, 96, 112, 128, 192, 256, 384, 512)
DELAYS = (0.0, 2e-4, 5e-4, 1e-3, 2e-3)
# As shares of the deadline.
TIMEOUTS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, inf)


class Window(NamedTuple):
    size: int
    delay: float
    timeout: float


def search(scenario: Scenario, latencies: bool = False) -> Iterator[Score]:
    """Every window's score on this very trace."""
    repeats = 1 + (len(scenario.arrivals) + 100_000) // len(scenario.lengths)
    lengths = scenario.lengths * repeats
    work = [0.0, *accumulate(map(scenario.table.work, lengths))]
    # A closed loop's queue is bounded by its clients, so a timeout has nothing to cut.
    timeouts = (inf,) if scenario.clients else TIMEOUTS
    for size, delay, share in product(SIZES, DELAYS, timeouts):
        window = Window(size, delay, share * scenario.deadline)
        yield _run(scenario, window, lengths, work, latencies)


def best_goodput(scenario: Scenario) -> float:
    return max(score.goodput for score in search(scenario))


def _run(
    scenario: Scenario, window: Window, lengths: list[int], work: list[float], latencies: bool
) -> Score:
    table, score, draw = scenario.table, Score(scenario), random.Random(scenario.seed + 2)
    arrivals = scenario.arrivals[:] if scenario.clients else scenario.arrivals
    free, first = [0.0] * scenario.workers, 0
    while (first := bisect_left(arrivals, free[0] - window.timeout, first)) < len(arrivals):
        full = first + window.size
        filled = arrivals[full - 1] if full <= len(arrivals) else inf
        start = max(free[0], min(filled, arrivals[first] + min(window.delay, window.timeout)))
        last = min(full, bisect_right(arrivals, start, first))
        seconds = table.seconds(last - first, max(lengths[first:last])) * draw.gauss(1, NOISE)
        end = start + seconds + table.trip
        if end >= scenario.duration:
            break
        heapreplace(free, end)
        if end >= scenario.scored_from:
            on_time = bisect_left(arrivals, end - scenario.deadline, first, last)
            score.on_time_work += work[last] - work[on_time]
            if latencies:
                score.latencies += [end - arrival for arrival in arrivals[first:last]]
        for _ in range(last - first if scenario.clients else 0):
            insort(arrivals, end + draw.uniform(*scenario.turnaround), last)
        first = last
    return score
