"""What one model's batches cost on one worker: the warm-up curve, corrected by real batches.

typical        = curve(shape) x the worker's present speed x a correction for that shape
upper estimate = typical x margin, where the margin is a high quantile of recent errors
"""

from collections import deque
from collections.abc import Iterable
from functools import lru_cache

from ortserve.app.scheduling.curve import SHORTEST, Curve

# One batch counts as off by at most this factor, so that a single stall moves little.
_LARGEST_ERROR = 2.0
# This many batches in a row, each off by this factor the same way, are a change of speed.
_STREAK, _STREAK_ERROR = 3, 1.3
_ERRORS_KEPT = 64
_LEAST_MARGIN, _FIRST_MARGIN, _MOST_MARGIN = 1.02, 1.1, 1.5


def length_class(length: int, halvings: int = 1) -> int:
    """The next of 8, 12, 16, 24, 32, 48 and so on. Each further halving doubles the classes."""
    if length <= 8:
        return 8
    shift = (length - 1).bit_length() - 1 - halvings
    return (((length - 1) >> shift) + 1) << shift


@lru_cache(4096)
def _cell(rows: int, length: int) -> tuple[int, int]:
    """Four classes of rows to each doubling: fine enough to learn the steps of a GPU's buckets."""
    if rows > 8:
        shift = (rows - 1).bit_length() - 3
        rows = (((rows - 1) >> shift) + 1) << shift
    return rows, length if length <= 8 else length_class(length)


class Costs:
    """Rows and lengths are at least 1 here. Everything costs 0 until something has been timed."""

    def __init__(self, timings: Iterable[tuple[int, int, float]], request_seconds: float) -> None:
        timings = list(timings)
        self.curve = Curve(timings) if timings else None
        self.request_seconds = request_seconds
        self.slowness = 1.0
        self.margin = _FIRST_MARGIN
        self._corrections: dict[tuple[int, int], float] = {}
        self._errors: deque[float] = deque(maxlen=_ERRORS_KEPT)
        self._streak: list[float] = []
        self._warmed_up = bool(timings)
        self._batches = 0
        self._learned_at = 0.0

    @property
    def launch(self) -> float:
        return self.curve.launch * self.slowness if self.curve else 0.0

    def typical(self, rows: int, length: int, jobs: int = 1) -> float:
        if self.curve is None:
            return 0.0
        seconds = self.curve.seconds(rows, length) + self.request_seconds * (jobs - 1)
        return seconds * self.slowness * self._corrections.get(_cell(rows, length), 1.0)

    def rows_within(self, seconds: float, length: int, most: int) -> int:
        """The most rows, from 1 to `most`, that run in this time."""
        if self.curve is None:
            return most
        # Corrections are left out: with them, time would not always rise with rows.
        seconds /= self.slowness
        low, high = 1, most
        while high - low > low // 64:
            middle = (low + high + 1) // 2 if high < 4 * low else int((low * high) ** 0.5)
            if self.curve.seconds(middle, length) <= seconds:
                low = middle
            else:
                high = middle - 1
        return high if self.curve.seconds(high, length) <= seconds else low

    def learn(self, rows: int, length: int, jobs: int, seconds: float, now: float) -> bool:
        """Take in a real batch. True if predictions changed abruptly."""
        self._batches += 1
        seconds = max(seconds, SHORTEST)
        elapsed, self._learned_at = now - self._learned_at, now
        error = seconds / (self.typical(rows, length, jobs) or seconds)
        alone = max(seconds / self.slowness - self.request_seconds * (jobs - 1), SHORTEST)
        # With no warm-up the first batches are cold, and a much faster one supersedes them.
        if self.curve is None or (not self._warmed_up and self._batches <= 3 and error < 0.25):
            self.curve = Curve([(rows, length, max(alone, seconds / self.slowness / 2))])
            return True
        if not self.curve.covers(rows, length):
            expected = self.curve.seconds(rows, length)
            floor = min(expected, self.curve.launch)
            self.curve.extend(rows, length, min(max(alone, floor), expected * _LARGEST_ERROR))
            return True
        if self._speed_changed(error):
            return True
        error = min(max(error, 1 / _LARGEST_ERROR), _LARGEST_ERROR)
        # Where batches are rare each says more, so that a change is followed in seconds.
        self.slowness *= error ** min(0.3, 0.08 + max(0.0, elapsed) / 2)
        cell = _cell(rows, length)
        correction = self._corrections.get(cell)
        self._corrections[cell] = error**0.3 if correction is None else correction * error**0.1
        self._errors.append(error)
        if self._batches % 8 == 0:
            errors = sorted(self._errors)
            self.margin = min(max(errors[-min(2, len(errors))], _LEAST_MARGIN), _MOST_MARGIN)
        return False

    def add_timing(self, rows: int, length: int, seconds: float) -> None:
        """Take in a warm timing, made as the warm-up's were."""
        if self.curve is None:
            self.curve = Curve([(rows, length, seconds)])
        else:
            self.curve.extend(rows, length, seconds)
        self._corrections.pop(_cell(rows, length), None)

    def apply_probe(self, rows: int, length: int, jobs: int, seconds: float) -> None:
        """A probe came back. If it was faster than predicted, it is the only fresh evidence."""
        if seconds < self.typical(rows, length, jobs):
            self._corrections.pop(_cell(rows, length), None)
            self.slowness *= min(1.0, max(seconds, SHORTEST) / self.typical(rows, length, jobs))
            self._errors.clear()
            self.margin = min(self.margin, _FIRST_MARGIN)

    def _speed_changed(self, error: float) -> bool:
        streak = self._streak
        if 1 / _STREAK_ERROR < error < _STREAK_ERROR:
            streak.clear()
            return False
        if streak and (streak[0] > 1) != (error > 1):
            streak.clear()
        streak.append(error)
        if len(streak) < _STREAK:
            return False
        # The earlier ones were measured against predictions that have moved since.
        self.slowness *= min(streak) if error > 1 else max(streak)
        for _ in range(min(_STREAK - 1, len(self._errors))):
            self._errors.pop()
        streak.clear()
        return True
