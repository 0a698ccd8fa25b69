"""The recent traffic of each priority, which less urgent work must leave room for."""

from dataclasses import dataclass, field
from math import inf

from ortserve.app.scheduling.load import OfferedWork

# A level counts for this long after its last request.
_RECENT_SECONDS = 3.0
# Less urgent work is refused by its deadline, and never for want of any time at all.
_LEAST_SHARE = 0.02


@dataclass(slots=True)
class _Level:
    admitted: OfferedWork = field(default_factory=OfferedWork)
    # The time allowed to its latest request, and when that came.
    timeout: float = inf
    seen_at: float = -inf


class Priorities:
    """Lower is more urgent, and 0 is a model's default."""

    def __init__(self) -> None:
        self._levels: dict[int, _Level] = {}
        # While it is past, all traffic has the default priority, and none is recorded.
        self.mixed_until = -inf

    def record(self, priority: int, work: float, timeout: float, now: float) -> None:
        if priority:
            self.mixed_until = now + _RECENT_SECONDS
        if (level := self._levels.get(priority)) is None:
            self._levels = dict(self._above(inf, now))
            level = self._levels[priority] = _Level()
        level.admitted.add(work, now)
        level.timeout, level.seen_at = timeout, now

    def share_left(self, priority: int, workers: int, now: float) -> float:
        """Of the workers' time, by more urgent requests."""
        taken = sum(level.admitted.per_second(now) for _, level in self._above(priority, now))
        return max(_LEAST_SHARE, 1 - taken / max(1, workers))

    def timeout_above(self, priority: int, now: float) -> float:
        """The least time that more urgent requests are allowed."""
        return min((level.timeout for _, level in self._above(priority, now)), default=inf)

    def _above(self, priority: float, now: float) -> list[tuple[int, _Level]]:
        since = now - _RECENT_SECONDS
        return [(p, v) for p, v in self._levels.items() if p < priority and v.seen_at > since]
