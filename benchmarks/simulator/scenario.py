"""A workload, its seeded trace, and the score of a run."""

import math
import random
from dataclasses import dataclass, field
from functools import cached_property

from benchmarks.simulator.tables import CostTable

NOISE = 0.03
# Lengths are lognormal with a mean of about 55, and clipped to 8-512.
_SIGMA = 0.8
_MU = math.log(55) - _SIGMA**2 / 2
# The share of a run that fills the queues, and is not scored.
_SETTLING = 0.1


@dataclass
class Scenario:
    """Poisson arrivals at `load` times capacity, or else `clients` in a closed loop."""

    table: CostTable
    deadline: float
    load: float = 0.0
    clients: int = 0
    # A client sends its next request within this range of time after an answer.
    turnaround: tuple[float, float] = (2e-4, 4e-4)
    workers: int = 1
    # The share of requests that are more urgent than the rest.
    urgent: float = 0.0
    duration: float = 2.0
    seed: int = 1

    @property
    def scored_from(self) -> float:
        return self.duration * _SETTLING

    @cached_property
    def lengths(self) -> list[int]:
        """Requests take these in order of arrival, and start over at the end."""
        if not self.table.padded:
            return [1]
        draw = random.Random(self.seed).lognormvariate
        return [min(512, max(8, round(draw(_MU, _SIGMA)))) for _ in range(50_000)]

    @cached_property
    def arrivals(self) -> list[float]:
        draw = random.Random(self.seed + 1)
        if self.clients:
            return sorted(draw.uniform(0, self.turnaround[1]) for _ in range(self.clients))
        mean_work = sum(map(self.table.work, self.lengths)) / len(self.lengths)
        rate, now, times = self.load * self.workers / mean_work, 0.0, []
        while (now := now + draw.expovariate(rate)) < self.duration:
            times.append(now)
        return times


@dataclass
class Score:
    """Of the batches that came back in the scored part of a run."""

    scenario: Scenario
    on_time_work: float = 0.0
    late: int = 0
    # Of the urgent requests that arrived in time to be scored.
    urgent_sent: int = 0
    urgent_on_time: int = 0
    latencies: list[float] = field(default_factory=list)
    # Only the scheduler has these: actual over predicted batch times, and its last load figure.
    ratios: list[float] = field(default_factory=list)
    reported_load: float = 0.0

    @property
    def goodput(self) -> float:
        """On-time work over capacity, so that dropping long requests cannot inflate it."""
        scenario = self.scenario
        return self.on_time_work / (scenario.duration - scenario.scored_from) / scenario.workers

    @property
    def late_share(self) -> float:
        return self.late / max(1, len(self.latencies))

    def latency(self, quantile: float) -> float:
        self.latencies.sort()
        return self.latencies[int(quantile * len(self.latencies))]
