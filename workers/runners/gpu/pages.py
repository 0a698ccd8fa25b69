"""Copies between requests' arrays and the device, with arenas page-locked as they come into use.

Locking commits memory, and an arena may be gigabytes, so it is locked a piece at a time. A piece
stays locked for the life of the process: its pages must never be handed back to the kernel.
"""

from collections.abc import Iterator, Sequence

from ortserve.workers.ipc.arena import PIECE, Arena
from ortserve.workers.ipc.logs import log
from ortserve.workers.runners.gpu.device_api import DeviceApi


class Pages:
    def __init__(self, api: DeviceApi, arenas: Sequence[Arena], piece: int = PIECE) -> None:
        self.api = api
        self._arenas = arenas
        self._piece = piece
        # Holding the arena keeps its addresses from being given to other memory.
        self._locked: dict[int, Arena] = {}
        self._can_lock = True

    def upload(self, device: int, pitch: int, host: int, size: int, width: int) -> None:
        """Copy contiguous host bytes, as lines of `width` that lie `pitch` apart on the device."""
        api = self.api
        for start, offset, run, lines in self._blocks(host, size, width, pitch):
            if lines == 1:
                api.copy(device + offset, host + start, run, api.uploads)
            else:
                api.copy_lines(device + offset, pitch, host + start, run, run, lines, api.uploads)

    def download(self, device: int, pitch: int, host: int, size: int, width: int) -> None:
        """The reverse of `upload`."""
        api, stream = self.api, self.api.downloads
        for start, offset, run, lines in self._blocks(host, size, width, pitch):
            if lines == 1:
                api.copy(host + start, device + offset, run, stream)
            else:
                api.copy_lines(host + start, run, device + offset, pitch, run, lines, stream)

    def _blocks(
        self, host: int, size: int, width: int, pitch: int
    ) -> Iterator[tuple[int, int, int, int]]:
        """(host offset, device offset, width, lines) of rectangles that each lie in one piece."""
        if width == pitch:
            width = pitch = size
        start = 0
        while start < size:
            room = min(size - start, self._lock_piece(host + start) or size)
            line, column = divmod(start, width)
            if column or room < width:
                run, lines = min(room, width - column), 1
            else:
                run, lines = width, room // width
            yield start, line * pitch + column, run, lines
            start += run * lines

    def _lock_piece(self, address: int) -> int | None:
        """How many bytes lie between the address and the end of its piece, if it is in an arena."""
        for arena in self._arenas:
            offset = address - arena.address
            if 0 <= offset < arena.size:
                edge = offset - address % self._piece
                first = max(0, edge)
                size = min(edge + self._piece, arena.size) - first
                if self._can_lock and arena.address + first not in self._locked:
                    self._lock(arena, first, size)
                return first + size - offset
        return None

    def _lock(self, arena: Arena, first: int, size: int) -> None:
        try:
            self.api.lock(arena.address + first, size)
        except RuntimeError as error:
            self._can_lock = False
            log.warning("Memory cannot be page-locked, so copies to the GPU are slower: %s", error)
        else:
            self._locked[arena.address + first] = arena
