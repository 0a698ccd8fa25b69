"""Reads a job's inputs from its slot, and puts its outputs where its ingress will find them."""

import mmap
import os
import socket
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from msgspec import Raw, msgpack

from workers.arena import Arena, create_memory, read_tensor
from workers.messages import Job, Placed, Result
from workers.placing import in_a_row, numbers_in_a_row
from workers.runner import Item, OutputLayout
from workers.tensors import DATATYPES, Array, Tensors, pack_strings

# Up to this size, outputs that outgrow their room travel in the message.
MESSAGE_BYTES = 16 * 1024
_MOST_REPEATS = 8192

_encode = msgpack.Encoder().encode
_decode_job = msgpack.Decoder(Job).decode


class SlotItem(Item):
    __slots__ = ("_arena", "_job", "_last", "_last_layout", "_reserved")

    def __init__(self, job: Job, arena: Arena) -> None:
        memory = arena.memory
        self.inputs = {
            t.name: read_tensor(memory, t.datatype, t.shape, t.offset, t.size) for t in job.inputs
        }
        self.wanted = job.wanted
        self.outputs = {}
        self._job = job
        self._arena = arena
        self._reserved = False
        # Where the outputs lay last, for a job that repeats: their views, and the result.
        self._last: tuple[Tensors, Raw] | None = None
        self._last_layout: OutputLayout | None = None

    def reserve(self, layout: OutputLayout) -> Tensors:
        if layout is not self._last_layout or not self._last:
            placed, size, encoded = _in_room(layout)
            if size > self._job.room_size:
                return super().reserve(layout)
            self._last, self._last_layout = (self._views(placed), encoded), layout
        self._reserved = True
        self.outputs = self._last[0]
        return self.outputs

    def answer(self, outputs: Tensors) -> None:
        self._reserved = False
        self.outputs = outputs

    def deliver(self, chutes: Sequence[socket.socket]) -> Raw:
        """The encoded result. The item is then ready to be used again."""
        outputs, reserved = self.outputs, self._reserved
        self.outputs, self._reserved = {}, False
        if self._last:
            places, encoded = self._last
            if reserved:
                return encoded
            for name, place in places.items():
                array = outputs[name]
                if array.shape != place.shape:
                    break
                place[...] = array
            else:
                return encoded
        result = self._place(outputs, chutes)
        encoded = Raw(_encode(result))
        if self._job.repeats and result.place == "room":
            self._last, self._last_layout = (self._views(result.outputs), encoded), None
        return encoded

    def _views(self, placed: list[Placed]) -> Tensors:
        memory, room = self._arena.memory, self._job.room_offset
        return {
            t.name: read_tensor(memory, t.datatype, t.shape, room + t.offset, t.size)
            for t in placed
        }

    def _place(self, outputs: Tensors, chutes: Sequence[socket.socket]) -> Result:
        job = self._job
        tensors, sources = [], []
        for name in job.wanted:
            source = array = outputs[name]
            datatype = DATATYPES[array.dtype]
            if datatype == "BYTES":
                source = np.frombuffer(pack_strings(array), np.uint8)
            tensors.append((name, datatype, array.shape, source.nbytes))
            sources.append(source)
        placed, end = in_a_row(tensors)
        if end <= job.room_size:
            _write(self._arena.memory, job.room_offset, placed, sources)
            return Result(placed, "room")
        if end <= MESSAGE_BYTES:
            data = bytearray(end)
            _write(data, 0, placed, sources)
            return Result(placed, "message", bytes(data))
        if end > self._arena.size:
            return Result(placed, "too_large")
        descriptor = create_memory(end)
        try:
            with mmap.mmap(descriptor, end) as mapping:
                _write(mapping, 0, placed, sources)
            socket.send_fds(chutes[job.arena], [job.id.to_bytes(8)], [descriptor])
        finally:
            os.close(descriptor)
        return Result(placed, "mapping")


class Items:
    """Makes the item of each job, and keeps those of jobs that will come again."""

    def __init__(self, arenas: Sequence[Arena]) -> None:
        self._arenas = arenas
        self._kept: dict[tuple[int, bytes], SlotItem] = {}

    def of(self, load: int, jobs: list[Raw]) -> list[SlotItem]:
        kept = self._kept
        return [kept.get((load, job)) or self._make(load, job) for job in map(bytes, jobs)]

    def _make(self, load: int, encoded: bytes) -> SlotItem:
        job = _decode_job(encoded)
        item = SlotItem(job, self._arenas[job.arena])
        if job.repeats:
            if len(self._kept) >= _MOST_REPEATS:
                self._kept.clear()
            self._kept[load, encoded] = item
        return item


@lru_cache(4096)
def _in_room(layout: OutputLayout) -> tuple[list[Placed], int, Raw]:
    placed, end = numbers_in_a_row(layout)
    return placed, end, Raw(_encode(Result(placed, "room")))


def _write(
    memory: mmap.mmap | bytearray, start: int, placed: list[Placed], sources: list[Array]
) -> None:
    for tensor, source in zip(placed, sources, strict=True):
        np.ndarray(source.shape, source.dtype, memory, start + tensor.offset)[...] = source
