"""Which sequences of one model each worker's cache holds, and when a waiting one may join.

A worker runs its sequences in turns of a few steps, and nothing else changes during a turn. Like
the rest of the scheduler, this has no I/O and no clock.
"""

from bisect import bisect, insort
from collections import deque
from collections.abc import Collection, Hashable
from itertools import chain, count
from typing import Any

from msgspec import Struct

# A turn opens further sequences only while that takes no longer than this.
OPENING_SECONDS = 0.05
# Requests whose deadlines are this close open one after another, and then share their steps.
_ALIKE_SECONDS = 1.0
_FAR_MORE_URGENT = 4


class Sequence(Struct, eq=False):
    # The same for all windows of one recording.
    request: Hashable
    priority: int
    deadline: float
    payload: Any
    # The rest belongs to the scheduler.
    key: int = 0
    worker: int | None = None
    opened_at: float = 0.0
    # Turns that failed with it since it last wrote a token.
    failures: int = 0

    def urgency(self) -> tuple[int, float, int]:
        return self.priority, self.deadline, self.key


class Sequences:
    def __init__(self, rows: int, opening: float = 0.0) -> None:
        """`opening` stands for an opening's time until some have been seen."""
        self.rows = rows
        self.waiting: list[Sequence] = []
        self.running: dict[int, list[Sequence]] = {}
        # Running means: the time to open one, and for which it then holds its row.
        self._opening = self._holding = 0.0
        self._last_openings = deque([opening], maxlen=8)
        # By worker: how long the last openings stalled its sequences, and their steps' time since.
        self._last_stall: dict[int, tuple[float, float]] = {}
        self._keys = count()

    def __len__(self) -> int:
        return len(self.waiting) + sum(map(len, self.running.values()))

    def all(self) -> list[Sequence]:
        return [*self.waiting, *chain.from_iterable(self.running.values())]

    def wait(self, sequence: Sequence | None, workers: int) -> float:
        """Until it would be open; with None, one that is less urgent than all."""
        waiting, workers = self.waiting, max(1, workers)
        ahead, held = len(waiting), len(self) - len(waiting)
        if sequence:
            ahead = bisect(waiting, sequence.urgency()[:2], key=lambda each: each.urgency()[:2])
            # It would displace the less urgent.
            running = chain.from_iterable(self.running.values())
            held = sum(each.priority <= sequence.priority for each in running)
        rows = self.rows * workers
        without_row = held + ahead + 1 - rows
        return max(ahead * self._opening / workers, without_row * self._holding / rows)

    def queued_ahead(self, priority: int) -> int:
        """The requests that wait and hold no row, and are at least that urgent."""
        held = {each.request for each in chain.from_iterable(self.running.values())}
        return len({each.request for each in self.waiting if each.priority <= priority} - held)

    def add(self, sequence: Sequence) -> None:
        sequence.key = next(self._keys)
        insort(self.waiting, sequence, key=Sequence.urgency)

    def remove(self, sequence: Sequence) -> None:
        if sequence.worker is None:
            self.waiting.remove(sequence)
        else:
            self.running[sequence.worker].remove(sequence)
            sequence.worker = None

    def finish(self, sequence: Sequence, now: float) -> None:
        self._holding = _running_mean(self._holding, now - sequence.opened_at)
        self.remove(sequence)

    def put_back(self, sequence: Sequence) -> None:
        """It waits again, to go on from its tokens on any worker."""
        self.remove(sequence)
        insort(self.waiting, sequence, key=Sequence.urgency)

    def put_all_back(self, worker: int) -> None:
        for sequence in list(self.running.get(worker, ())):
            self.put_back(sequence)

    def join(self, worker: int, workers: Collection[int], now: float) -> list[Sequence]:
        """Moves waiting sequences to the worker for its next turn, and returns those."""
        running, joined = self.running.setdefault(worker, []), list[Sequence]()
        share = min(self.rows, -(-len(self) // len(workers)))
        while sequence := self._next(worker, running, share, joined, now):
            self.waiting.remove(sequence)
            sequence.worker, sequence.opened_at = worker, now
            running.append(sequence)
            joined.append(sequence)
        return joined

    def predicted(self, opened: int) -> float:
        """Cautiously, since other requests are admitted behind it."""
        return opened * max(self._last_openings)

    def learn(self, worker: int, opened: int, opening: float, stepping: float) -> None:
        """A turn took these times."""
        if opened:
            self._opening = _running_mean(self._opening, opening / opened)
            self._last_openings.append(opening / opened)
        last, since = self._last_stall.get(worker, (0.0, 0.0))
        self._last_stall[worker] = (opening, 0.0) if opened else (last, since + stepping)

    def _next(
        self, worker: int, running: list[Sequence], share: int, joined: list[Sequence], now: float
    ) -> Sequence | None:
        if not self.waiting:
            return None
        first = self.waiting[0]
        # After a failure a sequence opens alone, so that the next one is blamed on the right one.
        if joined and (
            first.failures
            or joined[-1].failures
            or (len(joined) + 1) * (self._opening or 1.0) > OPENING_SECONDS
        ):
            return None
        if len(running) >= self.rows:
            last = max(running, key=Sequence.urgency)
            if first.priority >= last.priority:
                return None
            self.put_back(last)
        elif len(running) >= share:
            return None
        elif len(running) == self.rows - 1:
            # The last row is kept for a request that has none.
            held = {each.request for each in running}
            without = next((s for s in self.waiting if s.request not in held), None)
            # A less urgent one would be displaced as soon as it was open.
            if without is None or without.priority > first.priority:
                return None
            first = without
        stall, since = self._last_stall.get(worker, (0.0, 0.0))
        owed = stall * max((_precedence(each, first, now) for each in running), default=0)
        return None if not joined and since < owed else first


def _precedence(running: Sequence, waiting: Sequence, now: float) -> int:
    """An opening stalls the others. How many times as long this one then steps before the next."""
    if running.priority != waiting.priority:
        return _FAR_MORE_URGENT * (running.priority < waiting.priority)
    if 2 * (running.deadline - now) < waiting.deadline - now:
        return _FAR_MORE_URGENT
    return int(running.deadline < waiting.deadline - _ALIKE_SECONDS)


def _running_mean(mean: float, sample: float) -> float:
    return mean + (sample - mean) / 8 if mean else sample
