"""Tells the time in a file from the place in its decoded samples.

The two differ where a track starts late, drops out, or was recorded at a rate that is a little off.
"""

from array import array
from bisect import bisect_right

# Containers round their timestamps, some to the length of a packet.
_JITTER_SECONDS = 0.06
_RESTART_SECONDS = 0.5


class Clock:
    def __init__(self) -> None:
        # Of the samples that have been decoded.
        self.seconds = 0.0
        # From each of these places on, the file's time is so far ahead.
        self._places, self._leads = array("d", [0.0]), array("d", [0.0])
        self._last_stamp = self._joined_at = 0.0

    def advance(self, stamp: float | None, seconds: float) -> None:
        """By one frame, which the file puts at `stamp`."""
        if stamp is not None:
            self._follow(stamp)
        self.seconds += seconds

    def time(self, place: float) -> float:
        return place + self._leads[bisect_right(self._places, place) - 1]

    @property
    def duration(self) -> float:
        return self.time(self.seconds)

    def _follow(self, stamp: float) -> None:
        if self.seconds and stamp < self._last_stamp - _RESTART_SECONDS:
            # Files that were joined each start their own clock.
            self._joined_at = self.duration - stamp
        self._last_stamp = stamp
        lead = max(0.0, self._joined_at + stamp) - self.seconds
        if abs(lead - self._leads[-1]) > _JITTER_SECONDS:
            # However a file's timestamps jump, the table stays small.
            if self.seconds - self._places[-1] > _JITTER_SECONDS:
                self._places.append(self.seconds)
                self._leads.append(lead)
            self._leads[-1] = lead
