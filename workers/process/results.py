"""Reads a job's inputs from its slot, and puts its outputs where its ingress will find them."""

import mmap
import os
import socket
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from msgspec import Raw, msgpack

from ortserve.workers.ipc.arena import Arena, create_memory, read_tensor
from ortserve.workers.ipc.messages import Descriptor, Placed, Result
from ortserve.workers.ipc.placing import in_a_row, numbers_in_a_row
from ortserve.workers.ipc.tensors import DATATYPES, DTYPES, Array, Tensors, pack_strings
from ortserve.workers.runner import BatchItem, OutputLayout

# Up to this size, outputs that outgrow their space travel in the message.
MESSAGE_BYTES = 16 * 1024

_encode = msgpack.Encoder().encode
_decode = msgpack.Decoder(Descriptor).decode


class SlotItem(BatchItem):
    """A job's rows, which lie together however many requests they belong to."""

    __slots__ = ("_arena", "_descriptor", "_result")

    def __init__(self, arenas: Sequence[Arena], descriptor: Raw, first: int, count: int) -> None:
        job = self._descriptor = _decode(descriptor)
        self._arena = arenas[job.arena]
        memory = self._arena.memory
        self.inputs = inputs = {}
        for t in job.inputs:
            inputs[t.name] = read_tensor(memory, t.datatype, t.shape, t.offset, t.size)
        self.wanted = job.wanted
        self.outputs = {}
        self._result: Raw | None = None
        if count < job.members:
            self._narrow(first, count)

    def _narrow(self, first: int, count: int) -> None:
        """To some of a group's members: their rows, and their share of the output space."""
        job = self._descriptor
        for name, array in self.inputs.items():
            rows = len(array) // job.members
            self.inputs[name] = array[first * rows : (first + count) * rows]
        share = job.output_size // job.members
        job.id += first
        job.output_offset += first * share
        job.output_size = count * share

    def reserve(self, layout: OutputLayout) -> Tensors:
        placed, size, result = _in_slot(layout)
        if size > self._descriptor.output_size:
            return super().reserve(layout)
        memory, output_space = self._arena.memory, self._descriptor.output_offset
        self.outputs, self._result = {}, result
        for t in placed:
            self.outputs[t.name] = np.ndarray(
                t.shape, DTYPES[t.datatype], memory, output_space + t.offset
            )
        return self.outputs

    def answer(self, outputs: Tensors) -> None:
        self.outputs, self._result = outputs, None

    def deliver(self, fd_sockets: Sequence[socket.socket]) -> Raw:
        """The encoded result, once the outputs are where it says."""
        return self._result or Raw(_encode(self._place(fd_sockets)))

    def _place(self, fd_sockets: Sequence[socket.socket]) -> Result:
        job = self._descriptor
        tensors, sources = [], []
        for name in job.wanted:
            source = array = self.outputs[name]
            datatype = DATATYPES[array.dtype]
            if datatype == "BYTES":
                source = np.frombuffer(pack_strings(array), np.uint8)
            tensors.append((name, datatype, array.shape, source.nbytes))
            sources.append(source)
        placed, end = _in_a_row(tuple(tensors))
        if end <= job.output_size:
            _write(self._arena.memory, job.output_offset, placed, sources)
            return Result(placed, "slot")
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
            socket.send_fds(fd_sockets[job.arena], [job.id.to_bytes(8)], [descriptor])
        finally:
            os.close(descriptor)
        return Result(placed, "mapping")


_in_a_row = lru_cache(4096)(in_a_row)


@lru_cache(4096)
def _in_slot(layout: OutputLayout) -> tuple[list[Placed], int, Raw]:
    placed, end = numbers_in_a_row(layout)
    return placed, end, Raw(_encode(Result(placed, "slot")))


def _write(
    memory: mmap.mmap | bytearray, start: int, placed: list[Placed], sources: list[Array]
) -> None:
    for tensor, source in zip(placed, sources, strict=True):
        np.ndarray(source.shape, source.dtype, memory, start + tensor.offset)[...] = source
