"""Divides an ingress's arena into slots.

A slot is an array, and is free again when nothing refers to it or to a view of it. The table of
pending jobs refers to it for as long as a worker may, and a reply for as long as it is being
written, so no order of disconnects, deadlines and retries can free one that is in use.

Pages stay resident after their slot is freed, which spares the next request their faults. They go
back to the kernel when leases need their share of the memory, or when they have long been unused.
"""

import gc
import math
import threading
from bisect import bisect
from collections import deque
from time import monotonic
from typing import Self

import numpy as np

from ortserve.app.errors import Refused, TooLarge
from ortserve.app.settings import MIB, size_text
from ortserve.workers.ipc.arena import ALIGNMENT, Arena, aligned
from ortserve.workers.ipc.tensors import Array

_BYTE = np.dtype(np.uint8)
# Pages are given back in stretches of this size, which is that of a huge page.
STRETCH = 2 * MIB
UNUSED_SECONDS = 5.0
# Giving back holds the event loop, so unused pages go this many bytes at a time.
_SWEPT_BYTES = 64 * MIB


class Slot(np.ndarray[tuple[int], np.dtype[np.uint8]]):
    __slots__ = ("offset", "released")
    offset: int
    released: deque[tuple[int, int]]

    def __del__(self) -> None:
        # Any thread may drop the last reference, so only a deque is touched here.
        # NumPy makes slices instances of this class too; they own nothing.
        if hasattr(self, "released"):
            self.released.append((self.offset, self.offset + len(self)))


class Lease:
    """Bytes outside the arena that count against it all the same. Any thread may use one.

    It ends at `release`, at the end of a `with` statement, or when nothing refers to it.
    """

    __slots__ = ("_slots", "size")

    def __init__(self, slots: "Slots", size: int = 0) -> None:
        """Checks nothing: it is for memory that is already in use."""
        self._slots, self.size = slots, 0
        self.resize(size)

    def resize(self, size: int) -> None:
        if size != self.size:
            with self._slots.lock:
                growth, self.size = size - self.size, size
                self._slots.outside += growth
                if growth > 0:
                    self._slots.fit_pages()

    def release(self, *_: object) -> None:
        self.resize(0)

    def __enter__(self) -> Self:
        return self

    __exit__ = __del__ = release


class Full(Refused):
    def __init__(self, arena_size: int) -> None:
        text = f"the memory for requests in flight ({size_text(arena_size)}) is full"
        super().__init__(text, retry_after=1)


class Slots:
    """First fit from the lowest address, so that the same few pages are used again and again."""

    def __init__(self, arena: Arena, *, locked: bool = True) -> None:
        """Pages that a GPU may have `locked` are never given back: it would go on using them."""
        self.arena = arena
        # Large requests leave a share of the arena, so that they cannot shut small ones out.
        self.largest = arena.size - arena.size // 16
        # The sum of all leases.
        self.outside = 0
        self.lock = threading.RLock()
        self._held = 0
        # The starts and ends of the free stretches, in turn.
        self._edges = [0, arena.size]
        self._released: deque[tuple[int, int]] = deque()
        self._next_collection = 0.0
        # The pages below this are kept, so that small requests need no accounts of them.
        self._kept = arena.size if locked else arena.size // 16 // STRETCH * STRETCH
        # By its start, when each resident stretch above that was last given to a slot.
        self._resident: dict[int, float] = {}

    def held(self) -> int:
        if self._released:
            with self.lock:
                self._reclaim()
        return self._held + self.outside

    def allocate(self, size: int) -> Slot:
        """Raises Refused when there is no room now, and TooLarge when there never will be."""
        size = aligned(size) or ALIGNMENT
        with self.lock:
            offset = self._take(size)
        if offset is None:
            self.check_size(size)
        if offset is None and monotonic() > self._next_collection:
            # A traceback's reference cycle may be all that holds a slot.
            self._next_collection = monotonic() + 1
            gc.collect()
            with self.lock:
                offset = self._take(size)
        if offset is None:
            raise self.full()
        if offset + size > self._kept:
            starts = range(max(self._kept, offset - offset % STRETCH), offset + size, STRETCH)
            with self.lock:
                self._resident.update(dict.fromkeys(starts, monotonic()))
                self.fit_pages()
        slot = Slot((size,), _BYTE, self.arena.memory, offset)
        slot.offset = offset
        slot.released = self._released
        return slot

    def fit_pages(self) -> None:
        """Gives back free pages until those that are resident and the leases fit together."""
        excess = self._kept + len(self._resident) * STRETCH + self.outside - self.arena.size
        if excess > 0 and self._resident:
            self._give_back(excess, math.inf)

    def sweep(self, now: float) -> None:
        self._give_back(_SWEPT_BYTES, now - UNUSED_SECONDS)

    def _give_back(self, size: int, used_before: float) -> None:
        with self.lock:
            self._reclaim()
            for start in sorted(self._resident, reverse=True):
                index, end = bisect(self._edges, start), min(start + STRETCH, self.arena.size)
                is_free = index % 2 and self._edges[index] >= end
                if is_free and self._resident[start] < used_before:
                    del self._resident[start]
                    self.arena.discard(start, end - start)
                    if (size := size - STRETCH) <= 0:
                        return

    def check_size(self, size: int) -> None:
        if size > self.largest:
            raise TooLarge(
                f"the request needs {size_text(size)} for its inputs and outputs, and "
                f"--memory leaves at most {size_text(self.largest)} for one"
            )

    def has_room(self, size: int) -> bool:
        return self.held() + size <= (self.arena.size if size < MIB else self.largest)

    def full(self) -> Full:
        return Full(self.arena.size)

    def offset_of(self, array: Array) -> int | None:
        """Where an array lies, if a worker can read it there."""
        offset: int = array.__array_interface__["data"][0] - self.arena.address
        usable = array.flags.c_contiguous and array.flags.aligned
        return offset if usable and 0 <= offset < self.arena.size else None

    def _take(self, size: int) -> int | None:
        self._reclaim()
        if self._held + self.outside + size > (self.arena.size if size < MIB else self.largest):
            return None
        edges = self._edges
        for index in range(0, len(edges), 2):
            start = edges[index]
            spare = edges[index + 1] - start - size
            if spare >= 0:
                if spare:
                    edges[index] = start + size
                else:
                    del edges[index : index + 2]
                self._held += size
                return start
        return None

    def _reclaim(self) -> None:
        edges, released = self._edges, self._released
        while released:
            start, end = released.popleft()
            self._held -= end - start
            index = bisect(edges, start)
            joins_before = index > 0 and edges[index - 1] == start
            joins_after = index < len(edges) and edges[index] == end
            if joins_before and joins_after:
                del edges[index - 1 : index + 1]
            elif joins_before:
                edges[index - 1] = end
            elif joins_after:
                edges[index] = start
            else:
                edges[index:index] = (start, end)
