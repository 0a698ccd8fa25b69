"""One set of fixed device buffers, and the copies that take a batch into it and out again.

Every byte that a run reads is written for that batch, and a request gets back its own rows alone,
so nothing of an earlier batch or of a neighbour can reach an answer.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from workers.gpu.layout import LENGTH, Extent, Layout, Template
from workers.gpu.pages import Pages
from workers.tensors import Array

# A copy call from Python costs about as much as NumPy takes to move this many bytes.
SMALL_BYTES = 64 << 10
_STAGING_BYTES = 4 << 20
_ALIGNMENT = 256


# One request's part of one tensor of a batch: its array, first row, rows and length.
Share: TypeAlias = tuple[Array, int, int, int]


@dataclass(frozen=True)
class Buffer:
    """A tensor's place on the device, and the locked host memory that small requests gather in."""

    tensor: Template
    address: int
    staging: Array
    pages: Pages

    def upload(self, shares: Sequence[Share], extent: Extent) -> None:
        """Rows to spare repeat the first ones: zeros may be no valid input."""
        seam, tensor = self.pages.seam, self.tensor
        used = _rows_up_to(shares[-1])
        spare = extent[0] - used
        ragged = LENGTH in tensor.dimensions and any(share[3] < extent[1] for share in shares)
        if (staged := self._staged(shares, extent)) is not None:
            if ragged:
                staged.fill(0)
            if ragged or len(shares) == 1:
                for array, first_row, rows, length in shares:
                    staged[tensor.place(first_row, rows, length)] = array
            else:
                np.concatenate([share[0] for share in shares], out=staged[:used])
            if spare:
                staged[used:] = staged[:spare]
            seam.copy(self.address, self.staging.ctypes.data, staged.nbytes, seam.uploads)
            return
        row = tensor.size(1, extent[1])
        if ragged:
            seam.clear(self.address, used * row, seam.uploads)
        for share in shares:
            self.pages.upload(*self._route(share, extent))
        if spare:
            seam.copy(self.address + used * row, self.address, spare * row, seam.uploads)

    def download(self, shares: Sequence[Share], extent: Extent) -> list[tuple[Array, Array]]:
        """Returns the (target, source) pairs that are left to copy once the download is done."""
        seam, tensor = self.pages.seam, self.tensor
        if (staged := self._staged(shares, extent)) is None:
            for share in shares:
                self.pages.download(*self._route(share, extent))
            return []
        size = tensor.size(_rows_up_to(shares[-1]), extent[1])
        seam.copy(self.staging.ctypes.data, self.address, size, seam.downloads)
        return [(array, staged[tensor.place(first, rows, n)]) for array, first, rows, n in shares]

    def _staged(self, shares: Sequence[Share], extent: Extent) -> Array | None:
        if self.tensor.size(*extent) > min(len(self.staging), SMALL_BYTES * len(shares)):
            return None
        return np.ndarray(self.tensor.shape(*extent), self.tensor.dtype, self.staging)

    def _route(self, share: Share, extent: Extent) -> tuple[int, int, int, int, int]:
        tensor, (array, first_row, _, length) = self.tensor, share
        device = self.address + first_row * tensor.size(1, extent[1])
        pitch, width = tensor.width(extent[1]), tensor.width(length)
        return device, pitch, array.ctypes.data, array.nbytes, width


class BufferSet:
    """All shapes share one allocation, since only one batch uses a set at a time."""

    def __init__(self, layout: Layout, pages: Pages) -> None:
        seam = self._seam = pages.seam
        sizes = [
            -(-t.size(1, 1) * layout.capacity // _ALIGNMENT) * _ALIGNMENT for t in layout.tensors
        ]
        staging_size = sum(min(size, _STAGING_BYTES) for size in sizes)
        self._device = address = seam.allocate(sum(sizes))
        try:
            self._host = seam.allocate_locked(staging_size)
        except RuntimeError:
            seam.free(self._device)
            raise
        staging = np.ctypeslib.as_array((ctypes.c_uint8 * staging_size).from_address(self._host))
        buffers = []
        for tensor, size in zip(layout.tensors, sizes, strict=True):
            own, staging = np.split(staging, [min(size, _STAGING_BYTES)])
            buffers.append(Buffer(tensor, address, own, pages))
            address += size
        self.inputs = buffers[: len(layout.inputs)]
        self.outputs = buffers[len(layout.inputs) :]
        self.uploaded, self.computed, self.downloaded = (seam.create_event() for _ in range(3))

    def close(self) -> None:
        for event in (self.uploaded, self.computed, self.downloaded):
            self._seam.destroy_event(event)
        self._seam.free(self._device)
        self._seam.free_locked(self._host)


def _rows_up_to(last: Share) -> int:
    _, first_row, rows, _ = last
    return first_row + rows
