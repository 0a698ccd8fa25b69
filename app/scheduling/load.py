"""Seconds of work offered per second, over the recent past."""

from collections import deque
from math import inf

_WINDOW_SECONDS = 3.0
_STEP_SECONDS = 0.1


class OfferedWork:
    def __init__(self) -> None:
        self._steps: deque[tuple[float, float]] = deque(maxlen=int(_WINDOW_SECONDS / _STEP_SECONDS))
        self._step_end = -inf
        self._work = 0.0

    def add(self, work: float, now: float) -> None:
        if now >= self._step_end:
            self._steps.append((self._step_end, self._work))
            self._step_end, self._work = now + _STEP_SECONDS, 0.0
        self._work += work

    def per_second(self, now: float, seconds: float = _WINDOW_SECONDS) -> float:
        start = now - seconds
        steps = [*self._steps, (self._step_end, self._work)]
        inside = (
            work * min(1.0, (end - start) / _STEP_SECONDS) for end, work in steps if end > start
        )
        return sum(inside) / seconds
