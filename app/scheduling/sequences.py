"""Which sequences of one model each worker's KV cache holds, and when a waiting one may join.

A worker runs its sequences in turns of a few steps, and nothing else changes during a turn. Like
the rest of the scheduler, this has no I/O and no clock.
"""

from bisect import bisect, insort
from collections import OrderedDict, deque
from collections.abc import Collection, Hashable
from itertools import chain, count
from typing import Any

from msgspec import Struct

# A turn opens further sequences only while that takes no longer than this.
OPENING_SECONDS = 0.05
# Requests whose deadlines are this close open one after another, and then share their steps.
_ALIKE_SECONDS = 1.0
_FAR_MORE_URGENT = 4
# For each block of its prompt that only another worker has cached, a sequence waits this long for
# that worker, and joins it though it has this many sequences beyond its share.
_SECONDS_PER_BLOCK, _SEQUENCES_PER_BLOCK = 0.05, 0.25
_BLOCKS_REMEMBERED = 4096


class Sequence(Struct, eq=False):
    # The same for all windows of one recording.
    request: Hashable
    priority: int
    deadline: float
    payload: Any
    # A hash of each longer start of its prompt, block by block.
    prefixes: list[int] = []
    # The rest belongs to the scheduler.
    key: int = 0
    worker: int | None = None
    opened_at: float = 0.0
    # When it first left a worker's turn to wait for another's.
    passed_at: float | None = None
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
        # By worker: the prefixes that it has opened, the latest last. It may have evicted some.
        self._prefixes: dict[int, OrderedDict[int, None]] = {}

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
        """The worker has lost its caches."""
        self._prefixes.pop(worker, None)
        for sequence in list(self.running.get(worker, ())):
            self.put_back(sequence)

    def join(self, worker: int, workers: Collection[int], now: float) -> list[Sequence]:
        """Moves waiting sequences to the worker for its next turn, and returns those."""
        running, joined = self.running.setdefault(worker, []), list[Sequence]()
        share = min(self.rows, -(-len(self) // len(workers)))
        while sequence := self._next(worker, workers, share, joined, now):
            self.waiting.remove(sequence)
            self._remember(worker, sequence)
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
        self, worker: int, workers: Collection[int], share: int, joined: list[Sequence], now: float
    ) -> Sequence | None:
        running = self.running[worker]
        willing = (s for s in self.waiting if self._suits(worker, s, workers, share, now))
        if (first := next(willing, None)) is None:
            return None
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
        elif len(running) >= share + _SEQUENCES_PER_BLOCK * self._lead(worker, first, workers) // 1:
            return None
        elif len(running) == self.rows - 1:
            # The last row is kept for a request that has none.
            held = {each.request for each in running}
            without = next((s for s in chain([first], willing) if s.request not in held), None)
            # A less urgent one would be displaced as soon as it was open.
            if without is None or without.priority > first.priority:
                return None
            first = without
        stall, since = self._last_stall.get(worker, (0.0, 0.0))
        owed = stall * max((_precedence(each, first, now) for each in running), default=0)
        return None if not joined and since < owed else first

    def _suits(
        self, worker: int, sequence: Sequence, workers: Collection[int], share: int, now: float
    ) -> bool:
        """Not while a worker that has cached more of its prompt is about to take it."""
        if not sequence.prefixes or len(workers) == 1:
            return True
        best = max(workers, key=lambda each: self._cached(each, sequence))
        gain = self._cached(best, sequence) - self._cached(worker, sequence)
        room = min(self.rows - 1, share + _SEQUENCES_PER_BLOCK * gain // 1)
        if not gain or len(self.running.get(best, ())) >= room:
            return True
        sequence.passed_at = now if sequence.passed_at is None else sequence.passed_at
        return now - sequence.passed_at > gain * _SECONDS_PER_BLOCK

    def _lead(self, worker: int, sequence: Sequence, workers: Collection[int]) -> int:
        """How many more blocks of its prompt the worker has cached than the one with the fewest."""
        return self._cached(worker, sequence) - min(self._cached(w, sequence) for w in workers)

    def _cached(self, worker: int, sequence: Sequence) -> int:
        known = self._prefixes.get(worker, ())
        return bisect(sequence.prefixes, False, key=lambda prefix: prefix not in known)

    def _remember(self, worker: int, sequence: Sequence) -> None:
        known = self._prefixes.setdefault(worker, OrderedDict())
        # Backwards, so that a prefix is never forgotten before a longer one.
        for prefix in reversed(sequence.prefixes):
            known[prefix] = None
            known.move_to_end(prefix)
        while len(known) > _BLOCKS_REMEMBERED:
            known.popitem(last=False)


def _precedence(running: Sequence, waiting: Sequence, now: float) -> int:
    """An opening stalls the others. How many times as long this one then steps before the next."""
    if running.priority != waiting.priority:
        return _FAR_MORE_URGENT * (running.priority < waiting.priority)
    if 2 * (running.deadline - now) < waiting.deadline - now:
        return _FAR_MORE_URGENT
    return int(running.deadline < waiting.deadline - _ALIKE_SECONDS)


def _running_mean(mean: float, sample: float) -> float:
    return mean + (sample - mean) / 8 if mean else sample
