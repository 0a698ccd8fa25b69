"""Tells a hung batch from an honest long one. Time is an argument."""

from collections.abc import Callable
from math import inf

from ortserve.app.scheduling.core import Scheduler
from ortserve.app.scheduling.work import Batch

LEAST_SECONDS = 5.0
TIMES_PREDICTED = 10
# Stands in for the deadline of bulk work, which has none.
LONGEST_SECONDS = 3600.0


def patience(
    batch: Batch, started: float, overrun: float, second_try: bool, awaited_until: float
) -> float:
    """How long a batch may run. Only the deadlines of those who still wait for it count.

    Cost can follow the data in ways that no prediction sees, and a long deadline is the caller's
    word that long work is expected. A sixth of it leaves time for a second try, which gets half
    of what remains.
    """
    time_left = min(LONGEST_SECONDS, awaited_until - started)
    share = 1 if not batch.timed else 2 if second_try else 6
    return max(LEAST_SECONDS, TIMES_PREDICTED * batch.predicted + overrun, time_left / share)


class Watchdog:
    def __init__(self, core: Scheduler) -> None:
        self._core = core
        self._excused_until = -inf

    def excuse(self, now: float) -> None:
        """The time until now counts against no batch."""
        self._excused_until = now

    def is_overdue(
        self, worker: int, now: float, allowance: Callable[[Batch], tuple[float, bool, float]]
    ) -> bool:
        if (oldest := self._core.flights.oldest(worker)) is None:
            return False
        batch, since = oldest[0], max(oldest[1], self._excused_until)
        return now - since > patience(batch, since, *allowance(batch))
