"""Histograms cheap enough for the scheduler's loop, and the buckets that all processes share."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

import numpy as np

from ortserve.workers.ipc.tensors import Array

SECONDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075),
    *(0.1, 0.15, 0.2, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0),
)
ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
PADDING = (0.0, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)
PREDICTION = (0.25, 0.5, 0.7, 0.8, 0.85, 0.9, 0.95, 1.0, 1.05, 1.1, 1.15, 1.25, 1.5, 2.0, 4.0)
# Prometheus pays for every bucket, so its are wide. The page's each end 4% above the last.
_FINE_RATIO = 1.04


def fine_steps(seconds: Array) -> dict[int, int]:
    steps = np.rint(np.log(np.maximum(seconds, 1e-6)) / np.log(_FINE_RATIO)).astype(int)
    found, counts = np.unique(steps, return_counts=True)
    return dict(zip(found.tolist(), counts.tolist(), strict=True))


def fine_quantile(counts: Mapping[int, int], share: float) -> float | None:
    """Within 2% of the time of the request that has this rank."""
    rank = share * sum(counts.values())
    for step in sorted(counts):
        if (rank := rank - counts[step]) <= 0:
            return _FINE_RATIO**step
    return None


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        # One more than the bounds, for what lies beyond the last.
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    @staticmethod
    def merged(parts: "Sequence[Histogram]") -> "Histogram":
        whole = Histogram(parts[0].bounds)
        for part in parts:
            whole.add(part.counts, part.sum)
        return whole

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times

    def add(self, counts: Sequence[int], total: float) -> None:
        self.counts = [mine + theirs for mine, theirs in zip(self.counts, counts, strict=True)]
        self.sum += total

    def count(self) -> int:
        return sum(self.counts)
