"""Sequences that workers are writing. As with jobs, only the scheduler's word frees their slots."""

import asyncio
import zlib
from collections.abc import Callable
from itertools import count
from typing import Any

import msgspec
import numpy as np

from ortserve.app.errors import Failed, Invalid
from ortserve.app.inference.slots import Slot
from ortserve.workers.ipc.arena import aligned
from ortserve.workers.ipc.messages import (
    Generate,
    Placed,
    Progress,
    Rejection,
    Release,
    SequenceDescriptor,
)
from ortserve.workers.ipc.pipe import Pipe
from ortserve.workers.ipc.sequence import (
    FAULT,
    GRAMMAR_TOO_COMPLEX,
    NOT_FINITE,
    Sampling,
    SequenceTensors,
)
from ortserve.workers.ipc.tensors import DATATYPES, Array, Tensors

# A sequence whose reader is this many tokens behind gives its row up, until they are read.
MOST_UNREAD = 256
_HASHED_TOKENS = 64
_FAULTS = {
    NOT_FINITE: (Failed, "the model's logits are not finite, so no token can be chosen"),
    GRAMMAR_TOO_COMPLEX: (Invalid, "the schema is too complex to be enforced for this text"),
}


def slot_size(tensors: Tensors) -> int:
    return sum(aligned(array.nbytes) for array in tensors.values())


def prefix_hashes(prompt: Array, tenant: bytes | None) -> list[int]:
    """They only choose a worker, which compares the tokens themselves."""
    if tenant is None:
        return []
    hashes = [zlib.crc32(tenant)]
    for end in range(_HASHED_TOKENS, len(prompt), _HASHED_TOKENS):
        hashes.append(zlib.crc32(prompt[end - _HASHED_TOKENS : end].data, hashes[-1]))
    return hashes[1:]


class Generation:
    """One sequence. Whoever starts it must close it."""

    def __init__(
        self,
        table: "Generations",
        tensors: SequenceTensors,
        message: Generate,
        raise_for: Callable[[Rejection], Exception],
    ) -> None:
        self.tensors = tensors
        self.finished = False
        self.run_seconds = 0.0
        self._table = table
        self._message = message
        self._raise_for = raise_for
        self._written = self._read = 0
        # None while the scheduler does not have it, or has been told to give it up.
        self._id: int | None = None
        self._held = False
        self._rejection: Rejection | None = None
        self._changed = asyncio.Event()
        self._followed = False
        self._submit()

    async def more(self) -> list[int]:
        """The tokens since the last call, once there are any. Empty at the end."""
        self._followed = True
        await self._until(lambda: self._written > self._read)
        start, self._read = self._read, self._written
        tokens: list[int] = self.tensors.tokens[start : self._read].tolist()
        return tokens

    async def whole(self) -> SequenceTensors:
        self._followed = False
        await self._until(lambda: False)
        return self.tensors

    def close(self) -> None:
        if self._id is not None:
            self._table.pipe.send(Release([self._id]))
            self._id = None

    def advanced(self, written: int, finished: bool, seconds: float) -> None:
        self._written, self.finished = written, finished
        self.run_seconds += seconds
        if finished:
            self._id, self._held = None, False
        elif self._followed and written - self._read > MOST_UNREAD:
            self.close()
        self._changed.set()

    def rejected(self, rejection: Rejection) -> None:
        if self._id is not None:
            self._rejection = rejection
        self._id, self._held = None, False
        self._changed.set()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (self.finished or condition()):
            if self._rejection:
                raise self._raise_for(self._rejection)
            self._changed.clear()
            if not self._held:
                self._message.open_by, self._message.count = float("inf"), self._written
                self._submit()
            await self._changed.wait()
        if self.finished and not condition() and (fault := int(self.tensors.state[FAULT])):
            kind, text = _FAULTS[fault]
            raise kind(text)

    def _submit(self) -> None:
        self._id = self._message.id = self._table.add(self)
        self._held = True
        self._table.pipe.send(msgspec.structs.replace(self._message))


class Generations:
    def __init__(self, arena: int, pipe: Pipe[Any]) -> None:
        self.pipe = pipe
        self._arena = arena
        self._ids = count(1)
        self._pending: dict[int, Generation] = {}

    def add(self, generation: Generation) -> int:
        self._pending[id := next(self._ids)] = generation
        return id

    def place(
        self, slot: Slot, tensors: Tensors, sampling: Sampling
    ) -> tuple[SequenceTensors, msgspec.Raw]:
        """Copies of the tensors in the slot, and their descriptor."""
        views, placed, start = {}, [], 0
        for name, array in tensors.items():
            views[name] = np.ndarray(array.shape, array.dtype, slot, start)
            views[name][...] = array
            offset = slot.offset + start
            placed.append(Placed(name, DATATYPES[array.dtype], array.shape, offset, array.nbytes))
            start += aligned(array.nbytes)
        descriptor = SequenceDescriptor(self._arena, placed, sampling)
        return SequenceTensors(**views), msgspec.Raw(msgspec.msgpack.encode(descriptor))

    def progress(self, progress: Progress) -> None:
        for id, written, finished in progress.sequences:
            generation = self._pending.pop(id) if finished else self._pending[id]
            generation.advanced(written, finished, progress.run_seconds)

    def reject(self, rejection: Rejection) -> None:
        for id in rejection.ids:
            self._pending.pop(id).rejected(rejection)

    def close(self) -> None:
        self.reject(Rejection(list(self._pending), "unavailable", "the server has stopped"))
