"""Shared memory in which tensors are written once and read in place.

An arena has no name in any file system, so the size of /dev/shm does not matter and nothing
outlives a crash. Its pages cost memory only once they are touched.
"""

import contextlib
import mmap
import os
import tempfile

import numpy as np

from ortserve.workers.ipc.tensors import DTYPES, Array, Shape, unpack_strings

ALIGNMENT = 64
# A GPU's worker page-locks an arena in pieces, whose edges are at multiples of this address.
PIECE = 16 << 20


def aligned(size: int) -> int:
    return (size + ALIGNMENT - 1) & -ALIGNMENT


def create_memory(size: int) -> int:
    """The descriptor of `size` bytes that any process which inherits it can map."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("ortserve")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def read_tensor(
    buffer: mmap.mmap | bytes | Array, datatype: str, shape: Shape, offset: int, size: int
) -> Array:
    """A view of a tensor in `buffer`; for strings, a copy."""
    if datatype == "BYTES":
        return unpack_strings(bytes(buffer[offset : offset + size])).reshape(shape)
    return np.ndarray(shape, DTYPES[datatype], buffer, offset)


def copyable(array: Array) -> Array:
    """The array, or a copy if it crosses the edge of a piece, which no transfer to a GPU may."""
    start = array.ctypes.data
    crosses = start // PIECE < (start + array.nbytes - 1) // PIECE
    return array.copy() if crosses and not array.flags.owndata else array


class Arena:
    """One process's mapping of an arena. Only its ingress decides what lies where."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.memory = mmap.mmap(descriptor, 0)
        self.size = len(self.memory)
        self.address: int = np.frombuffer(self.memory, np.uint8).ctypes.data

    def discard(self, start: int, size: int) -> None:
        """Frees these pages in every process. They then read as zeros."""
        with contextlib.suppress(AttributeError, OSError):  # Only Linux itself can.
            self.memory.madvise(mmap.MADV_REMOVE, start, size)
