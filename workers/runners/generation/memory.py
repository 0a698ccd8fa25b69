"""A CPU's own memory behind the calls that generation makes of a GPU's."""

import contextlib
import ctypes
import mmap
import sys
from typing import Any

import numpy as np

from ortserve.workers.ipc.cgroups import memory_limit


class CpuMemory:
    """Everything happens at once, and a page costs memory only once it is written."""

    device_type = "cpu"
    compute = 0

    def __init__(self) -> None:
        self._mappings: dict[int, mmap.mmap] = {}

    def provider_options(self, graphs: bool) -> dict[str, str]:
        return {}

    def memory(self) -> tuple[int, int]:
        return memory_limit(), memory_limit()

    def allocate(self, size: int) -> int:
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        if sys.platform == "linux":
            # The first token of each head would take 2 MiB.
            with contextlib.suppress(OSError):
                mapping.madvise(mmap.MADV_NOHUGEPAGE)
        address: int = np.frombuffer(mapping, np.uint8).ctypes.data
        self._mappings[address] = mapping
        return address

    def free(self, address: int) -> None:
        self._mappings.pop(address).close()

    def discard(self, allocation: int, start: int, end: int) -> None:
        """The whole pages between these addresses cost nothing until they are written again."""
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end:
            self._mappings[allocation].madvise(mmap.MADV_DONTNEED, start - allocation, end - start)

    allocate_locked = allocate
    free_locked = free

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        ctypes.memmove(target, source, size)

    def copy_lines(
        self,
        target: int,
        target_pitch: int,
        source: int,
        source_pitch: int,
        width: int,
        lines: int,
        stream: int,
    ) -> None:
        for line in range(lines):
            ctypes.memmove(target + line * target_pitch, source + line * source_pitch, width)

    def clear(self, address: int, size: int, stream: int) -> None:
        ctypes.memset(address, 0, size)

    def launch(self, session: Any, binding: Any, options: Any) -> None:
        session.run_with_iobinding(binding, options)

    def wait_for(self, stream: int) -> None:
        pass
