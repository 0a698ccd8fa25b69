"""What must pass between the scheduler and a worker while that one is not reading its pipe."""

import contextlib
import mmap
import os
from collections.abc import Iterator

from ortserve.workers.ipc.arena import create_memory

_ID_BYTES = 8


class SideChannel:
    """The scheduler's end. It outlives the worker's processes."""

    def __init__(self) -> None:
        memory, (stops, self._stop) = create_memory(_ID_BYTES), os.pipe()
        os.set_blocking(self._stop, False)
        # For the worker.
        self.descriptors = memory, stops
        self._begun = begun(memory)

    def last_begun(self) -> int:
        """The id of the last batch that the worker began. It can be read after a crash."""
        return self._begun[0]

    def stop(self, batch_id: int) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._stop, batch_id.to_bytes(_ID_BYTES))

    def close(self) -> None:
        for descriptor in (*self.descriptors, self._stop):
            os.close(descriptor)


def begun(memory: int) -> memoryview:
    return memoryview(mmap.mmap(memory, _ID_BYTES)).cast("q")


def stops(descriptor: int) -> Iterator[int]:
    """The ids of the batches to stop, as they come."""
    while sent := os.read(descriptor, _ID_BYTES):
        yield int.from_bytes(sent)
