"""Tells a hung batch from an honest long one. Time is an argument."""

from collections import defaultdict, deque
from collections.abc import Callable

from app.scheduling.core import Batch

LEAST_SECONDS = 5.0
TIMES_PREDICTED = 10
# Stands in for the deadline of bulk work, which has none.
LONGEST_SECONDS = 3600.0


def patience(batch: Batch, started: float, overrun: float, second_try: bool) -> float:
    """How long a batch may run.

    Cost can follow the data in ways that no prediction sees, and a long deadline is the caller's
    word that long work is expected. A sixth of it leaves time for a second try, which gets half
    of what remains.
    """
    time_left = min(LONGEST_SECONDS, max(r.deadline for r in batch.requests) - started)
    share = 1 if not batch.timed else 2 if second_try else 6
    return max(LEAST_SECONDS, TIMES_PREDICTED * batch.predicted + overrun, time_left / share)


class Watchdog:
    def __init__(self) -> None:
        self._batches: defaultdict[int, deque[Batch]] = defaultdict(deque)
        # When each worker's oldest batch got the device to itself.
        self._since: dict[int, float] = {}

    def sent(self, batch: Batch, now: float) -> None:
        batches = self._batches[batch.worker]
        if not batches:
            self._since[batch.worker] = now
        batches.append(batch)

    def returned(self, worker: int, now: float) -> Batch:
        self._since[worker] = now
        return self._batches[worker].popleft()

    def forget(self, worker: int) -> None:
        self._batches.pop(worker, None)

    def excuse(self, seconds: float) -> None:
        self._since = {worker: since + seconds for worker, since in self._since.items()}

    def is_overdue(
        self, worker: int, now: float, allowance: Callable[[Batch], tuple[float, bool]]
    ) -> bool:
        if not (batches := self._batches[worker]):
            return False
        since = self._since[worker]
        return now - since > patience(batches[0], since, *allowance(batches[0]))
