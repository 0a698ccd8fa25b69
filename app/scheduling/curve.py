"""A batch's time by its shape, interpolated between timings.

Each timed length has a line of seconds over units (rows x length). Lines are blended at equal
units, which is exact for `launch + a x units + b x units x length`, attention's form.
"""

from bisect import bisect_left
from collections.abc import Iterable
from functools import lru_cache

# Keeps ratios finite where a clock was too coarse to see a batch.
SHORTEST = 1e-7
# A row's cost for each unit is taken to grow up to about this many times the longest timed length.
_FARTHEST = 8


class Curve:
    """Needs at least one timing. Time never falls as rows are added."""

    def __init__(self, timings: Iterable[tuple[int, int, float]]) -> None:
        self._points: dict[int, dict[int, float]] = {}
        for rows, length, seconds in timings:
            line = self._points.setdefault(length or 1, {})
            units = (rows or 1) * (length or 1)
            line[units] = max(SHORTEST, min(seconds, line.get(units, seconds)))
        # Every decision asks, and a lone request waits for the answer.
        self.seconds = lru_cache(1024)(self._seconds)
        self._fit()

    def _seconds(self, rows: int, length: int) -> float:
        lengths, units = self._lengths, rows * length
        above = bisect_left(lengths, length)
        if above == len(lengths):
            above -= 1
        longer = self._along(above, units)
        if above == 0 or lengths[above] == length:
            return longer
        shorter = self._along(above - 1, units)
        beyond = (length - lengths[above]) / (lengths[above] - lengths[above - 1])
        if beyond > 0:
            # Two close lengths say little about one far away: their difference may be noise.
            reach = min(beyond, length / lengths[above], _FARTHEST)
            return longer + max(0.0, longer - shorter) * reach
        return longer + (longer - shorter) * beyond

    def covers(self, rows: int, length: int) -> bool:
        """Whether anything of about this size has been timed."""
        units = rows * length
        return self._fewest <= 2 * units and units <= 2 * self._most

    def extend(self, rows: int, length: int, seconds: float) -> None:
        nearest = min(self._lengths, key=lambda timed: max(timed / length, length / timed))
        # Put on a far shorter line, it would be extrapolated from there once more.
        line = self._points.setdefault(length if length > 2 * nearest else nearest, {})
        line[rows * length] = max(SHORTEST, seconds)
        self._fit()

    def _along(self, line: int, units: int) -> float:
        sizes, times, slopes = self._lines[line]
        below = bisect_left(sizes, units, 1) - 1
        return times[below] + slopes[below] * (units - sizes[below])

    def _fit(self) -> None:
        self.seconds.cache_clear()
        self._lengths = sorted(self._points)
        lines = [_rising(self._points[length]) for length in self._lengths]
        self._fewest = min(line[0][0] for line in lines)
        self._most = max(line[-1][0] for line in lines)
        self.launch = _launch(lines)
        self._lines = [_segments([(0, self.launch), *line]) for line in lines]


def _rising(points: dict[int, float]) -> list[tuple[int, float]]:
    """Noise only ever adds time, so a larger batch's lower time corrects a smaller one's."""
    line: list[tuple[int, float]] = []
    for units in sorted(points, reverse=True):
        line.append((units, min(points[units], line[-1][1]) if line else points[units]))
    return line[::-1]


def _launch(lines: list[list[tuple[int, float]]]) -> float:
    """The part of a batch's time that does not grow with it."""
    points = next((line for line in lines if len(line) > 1), sorted(line[0] for line in lines))
    fastest = min(line[0][1] for line in lines)
    units, seconds = points[0]
    # A second point well away from the first keeps noise out of the slope.
    far_units, far_seconds = next((p for p in points if p[0] >= 4 * units), points[-1])
    if far_units == units:
        return fastest / 2
    intercept = seconds - units * (far_seconds - seconds) / (far_units - units)
    return min(fastest, max(intercept, fastest / 50))


def _segments(line: list[tuple[int, float]]) -> tuple[list[int], list[float], list[float]]:
    sizes, times = [units for units, _ in line], [seconds for _, seconds in line]
    slopes = [(times[i + 1] - times[i]) / (sizes[i + 1] - sizes[i]) for i in range(len(line) - 1)]
    # Past the last timing the mean slope holds: the last one may lie on a step or between two.
    # Even a line that is flat so far must rise in the end.
    slopes.append(max(times[-1] - times[0], times[-1] / 50) / sizes[-1])
    return sizes, times, slopes
