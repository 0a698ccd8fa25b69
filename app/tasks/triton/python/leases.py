"""Tensors to and from one instance's process, and the slots that it may be using."""

import asyncio
from itertools import count

import numpy as np

from ortserve.app.inference.call import ROOM_POLL_SECONDS, THREAD_BYTES
from ortserve.app.inference.slots import Full, Slots
from ortserve.workers.ipc.python_model import LEASE_BYTES, Carried
from ortserve.workers.ipc.tensors import (
    DATATYPES,
    DTYPES,
    Array,
    Tensors,
    pack_strings,
    unpack_strings,
)


async def allocate(slots: Slots, size: int, *, wait: bool) -> Array:
    while True:
        try:
            return np.ndarray((size,), np.uint8, slots.allocate(size))
        except Full:
            if not wait:
                raise
        await asyncio.sleep(ROOM_POLL_SECONDS)


async def in_arena(slots: Slots, tensors: Tensors, *, wait: bool) -> Tensors:
    """Large arrays where an instance can read them. It may write to them too, so those that
    are read-only, as another reader's are, are copied."""
    placed = dict(tensors)
    for name, array in tensors.items():
        if _is_leased(array) and not (array.flags.writeable and slots.offset_of(array) is not None):
            slot = await allocate(slots, array.nbytes, wait=wait)
            copy = placed[name] = slot.view(array.dtype).reshape(array.shape)
            if array.nbytes < THREAD_BYTES:
                np.copyto(copy, array)
            else:
                await asyncio.to_thread(np.copyto, copy, array)
    return placed


def _is_leased(array: Array) -> bool:
    return array.nbytes >= LEASE_BYTES and not array.dtype.hasobject


class Leases:
    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._ids = count(1)
        self.held: dict[int, Array] = {}

    def pack(self, tensors: Tensors) -> list[Carried]:
        """They have been through `in_arena`."""
        packed = []
        for name, array in tensors.items():
            tensor = Carried(name, DATATYPES[array.dtype], array.shape)
            if _is_leased(array):
                tensor.lease, tensor.offset = next(self._ids), self._slots.offset_of(array) or 0
                self.held[tensor.lease] = array
            else:
                tensor.data = pack_strings(array) if array.dtype.hasobject else array.tobytes()
            packed.append(tensor)
        return packed

    def unpack(self, packed: list[Carried], *, writeable: bool) -> Tensors:
        tensors = {}
        for tensor in packed:
            if tensor.datatype == "BYTES":
                array = unpack_strings(tensor.data, any_bytes=True).reshape(tensor.shape)
            elif tensor.lease:
                whole = self.held[tensor.lease]
                start = tensor.offset - (self._slots.offset_of(whole) or 0)
                array = np.ndarray(tensor.shape, DTYPES[tensor.datatype], whole, start)
                array.flags.writeable = writeable
            else:
                array = np.ndarray(tensor.shape, DTYPES[tensor.datatype], tensor.data)
            tensors[tensor.name] = array
        return tensors
