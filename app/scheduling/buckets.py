"""The shapes that a worker rounds a batch up to. Its spare rows cost as much as real ones."""

from bisect import bisect_left
from collections.abc import Iterable


class Buckets:
    def __init__(self, shapes: Iterable[tuple[int, int]]) -> None:
        self._rows: dict[int, list[int]] = {}
        self.add(shapes)

    def add(self, shapes: Iterable[tuple[int, int]]) -> None:
        for rows, length in shapes:
            self._rows[length] = sorted({rows, *self._rows.get(length, ())})
        self._lengths = sorted(self._rows)

    def __bool__(self) -> bool:
        return bool(self._rows)

    def around(self, rows: int, length: int) -> tuple[int, int]:
        """The rows of the last bucket that is too small, or 0; and the rows that would run."""
        index = bisect_left(self._lengths, length)
        steps = self._rows[self._lengths[index]] if index < len(self._lengths) else []
        index = bisect_left(steps, rows)
        return (steps[index - 1], steps[index]) if 0 < index < len(steps) else (0, rows)
