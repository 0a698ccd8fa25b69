"""The device calls on host memory, so that the bound path can be tested on any machine.

It is as late and as strict as CUDA may be. Queued work happens only when something waits for it,
so a missing copy, event or wait gives a wrong answer. Fresh memory holds NaNs, and a copy that
CUDA would refuse raises.
"""

import ctypes
import itertools
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ortserve.workers.ipc.tensors import Array

_POISON = 0xFF


class HostApi:
    device_type = "cpu"
    uploads, compute, downloads = range(3)

    def __init__(self) -> None:
        self.capacity = 16 << 30
        self.allocations: dict[int, Array] = {}
        self.locked: dict[int, int] = {}
        self._queues: list[deque[Callable[[], object]]] = [deque(), deque(), deque()]
        # What is to happen right after the next run, for a test to plant a fault.
        self.afterwards: list[Callable[[], object]] = []
        self._completed = [0, 0, 0]
        # For each event, a stream and how much of its work came before the event.
        self._events: dict[int, tuple[int, int]] = {}
        self._event_numbers = itertools.count()

    def provider_options(self, graphs: bool) -> dict[str, str]:
        return {}

    def memory(self) -> tuple[int, int]:
        return self.capacity - sum(map(len, self.allocations.values())), self.capacity

    def allocate(self, size: int) -> int:
        if size > self.memory()[0]:
            raise RuntimeError("out of memory")
        memory = np.full(size, _POISON, np.uint8)
        self.allocations[memory.ctypes.data] = memory
        return memory.ctypes.data

    def free(self, address: int) -> None:
        self.drain()
        del self.allocations[address]

    allocate_locked = allocate
    free_locked = free

    def lock(self, address: int, size: int) -> None:
        if any(start < address + size and address < start + n for start, n in self.locked.items()):
            raise RuntimeError("part of this memory is locked already")
        self.locked[address] = size

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        self.copy_lines(target, size, source, size, size, 1, stream)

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
        self._check_range(target, target_pitch * (lines - 1) + width)
        self._check_range(source, source_pitch * (lines - 1) + width)

        def move() -> None:
            for line in range(lines):
                ctypes.memmove(target + line * target_pitch, source + line * source_pitch, width)

        self._queues[stream].append(move)

    def clear(self, address: int, size: int, stream: int) -> None:
        self._check_range(address, size)
        self._queues[stream].append(partial(ctypes.memset, address, 0, size))

    def launch(self, session: Any, binding: Any, options: Any) -> None:
        """The run is made now, as its faults are raised now, but its outputs appear in turn."""
        self._advance(*self._end_of(self.compute))
        session.run_with_iobinding(binding, options)
        for output in binding.get_outputs():
            address, size = output.data_ptr(), output.tensor_size_in_bytes()
            self._check_range(address, size)
            result = ctypes.string_at(address, size)
            ctypes.memset(address, _POISON, size)
            self._queues[self.compute].append(partial(ctypes.memmove, address, result, size))
        self._queues[self.compute] += self.afterwards
        self.afterwards = []

    def create_event(self) -> int:
        event = next(self._event_numbers)
        self._events[event] = (self.compute, 0)
        return event

    def destroy_event(self, event: int) -> None:
        del self._events[event]

    def record(self, event: int, stream: int) -> None:
        self._events[event] = self._end_of(stream)

    def follow(self, stream: int, event: int) -> None:
        self._queues[stream].append(partial(self._advance, *self._events[event]))

    def reached(self, event: int) -> bool:
        """Each question lets one piece of work happen, so that a caller who polls gets there."""
        stream, position = self._events[event]
        self._advance(stream, min(position, self._completed[stream] + 1))
        return self._completed[stream] >= position

    def wait(self, event: int) -> None:
        self._advance(*self._events[event])

    def wait_for(self, stream: int) -> None:
        self._advance(*self._end_of(stream))

    def drain(self) -> None:
        for stream in (self.downloads, self.compute, self.uploads):
            self.wait_for(stream)

    def _end_of(self, stream: int) -> tuple[int, int]:
        return stream, self._completed[stream] + len(self._queues[stream])

    def _advance(self, stream: int, position: int) -> None:
        while self._completed[stream] < position:
            self._completed[stream] += 1
            self._queues[stream].popleft()()

    def _check_range(self, address: int, size: int) -> None:
        allocated = ((start, len(memory)) for start, memory in self.allocations.items())
        for start, extent in itertools.chain(allocated, self.locked.items()):
            if address < start < address + size or address < start + extent < address + size:
                raise RuntimeError("a copy crosses the edge of an allocation or a locked range")
