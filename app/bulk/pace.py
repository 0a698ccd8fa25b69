"""Sizes windows, so that the work in flight keeps the workers busy yet costs little to redo."""

import math

from ortserve.app.bulk.inputs.window import WindowLimit

# The work that is in flight at any time, and so what a kill can lose.
SECONDS_IN_FLIGHT = 1.3
MAX_ROWS = 16_384
BYTES_PER_WORKER = 8 << 20
MAX_BYTES = 128 << 20


class Pace:
    """Takes times as arguments, and reads no clock."""

    def __init__(self, windows: int, least_rows: int) -> None:
        self._windows = windows
        self._least = math.ceil(least_rows / windows)
        size = BYTES_PER_WORKER * max(least_rows // 2, 3) // windows * 2
        self.limit = WindowLimit(rows=self._least, bytes=min(size, MAX_BYTES))

    def observe(self, rows: int, rows_in_flight: int, seconds: float, answer_bytes: int) -> None:
        """A window was written `seconds` after it joined the `rows_in_flight`, its own included."""
        rate = rows_in_flight / max(seconds, 1e-6)
        timely = rate * SECONDS_IN_FLIGHT / self._windows
        roomy = self.limit.bytes * rows / max(1, answer_bytes)
        # A few cheap rows at the start say little about the rest, so growth is gradual.
        self.limit.rows = max(self._least, int(min(timely, roomy, 8 * rows, MAX_ROWS)))
