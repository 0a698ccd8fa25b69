"""Fixed device buffers, and the copies that take a batch into them and out again.

Every byte that a run reads is written for that batch, and a request gets back its own rows alone,
so nothing of an earlier batch or of a neighbour can reach an answer.
"""

import ctypes
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from ortserve.workers.ipc.tensors import Array
from ortserve.workers.runners.gpu.pages import Pages
from ortserve.workers.runners.gpu.shapes import LENGTH, TensorTemplate

# A copy call from Python costs about as much as NumPy takes to move this many bytes.
SMALL_BYTES = 64 << 10
_STAGING_BYTES = 16 << 20
_ALIGNMENT = 256

# A bucket's rows and length. Each is 1 where the model has no such axis.
Extent: TypeAlias = tuple[int, int]
# One request's part of one tensor of a batch: its array, first row, rows and length.
Share: TypeAlias = tuple[Array, int, int, int]


class Buffer:
    """A tensor's place on the device, and the locked host memory that small requests gather in."""

    def __init__(
        self,
        tensor: TensorTemplate,
        extent: Extent,
        address: int,
        staging: Array | None,
        pages: Pages,
        slotless: bool,
    ) -> None:
        self.tensor = tensor
        self.address = address
        self._extent = extent
        self._size = tensor.size(*extent)
        self._row = tensor.size(1, extent[1])
        self._pages = pages
        self._slotless = slotless
        self._staged = None
        if staging is not None:
            self._staged = np.ndarray(tensor.shape(*extent), tensor.dtype, staging)
            self._staged_at: int = staging.ctypes.data

    def upload(self, shares: Sequence[Share]) -> None:
        """Rows to spare repeat the first ones: zeros may be no valid input."""
        api, tensor, staged = self._pages.api, self.tensor, self._staged
        (capacity, padded), used = self._extent, _rows_up_to(shares[-1])
        ragged = LENGTH in tensor.dimensions and any(share[3] < padded for share in shares)
        if staged is None or self._size > SMALL_BYTES * len(shares):
            if ragged:
                api.clear(self.address, used * self._row, api.uploads)
            for share in shares:
                self._pages.upload(*self._route(share))
            while spare := min(used, capacity - used):
                end = self.address + used * self._row
                api.copy(end, self.address, spare * self._row, api.uploads)
                used += spare
            return
        if ragged:
            staged.fill(0)
        if ragged or len(shares) == 1:
            for array, first_row, rows, length in shares:
                staged[tensor.place(first_row, rows, length)] = array
        else:
            np.concatenate([share[0] for share in shares], out=staged[:used])
        if used < capacity:
            staged[used:] = staged[0]
        api.copy(self.address, self._staged_at, self._size, api.uploads)

    def download(self, shares: Sequence[Share]) -> list[tuple[Array, Array]]:
        """Returns the (target, source) pairs that are left to copy once the download is done."""
        api, tensor, staged = self._pages.api, self.tensor, self._staged
        size = _rows_up_to(shares[-1]) * self._row
        if staged is None or (size > SMALL_BYTES * len(shares) and not self._slotless):
            for share in shares:
                self._pages.download(*self._route(share))
            return []
        api.copy(self._staged_at, self.address, size, api.downloads)
        return [(array, staged[tensor.place(first, rows, n)]) for array, first, rows, n in shares]

    def _route(self, share: Share) -> tuple[int, int, int, int, int]:
        array, first_row, _, length = share
        pitch, width = self.tensor.width(self._extent[1]), self.tensor.width(length)
        return self.address + first_row * self._row, pitch, array.ctypes.data, array.nbytes, width


class Allocation:
    """Device memory that many buckets share, since only one batch uses it at a time."""

    def __init__(self, size: int, pages: Pages, slotless: bool) -> None:
        """`slotless` outputs have no room in a request's slot, since nobody foresaw their size.

        A copy to pageable memory would wait for its batch, so they all come down by way of staging.
        """
        self.size = size
        self._slotless = slotless
        self._pages = pages
        mirrored = size if slotless else min(size, _STAGING_BYTES)
        self._device = pages.api.allocate(size)
        try:
            self._host = pages.api.allocate_locked(mirrored)
        except RuntimeError:
            pages.api.free(self._device)
            raise
        self._staging = np.ctypeslib.as_array((ctypes.c_uint8 * mirrored).from_address(self._host))

    def lay_out(self, tensors: Sequence[TensorTemplate], extent: Extent) -> list[Buffer]:
        """The smallest lie first, where the staging memory mirrors the device's."""
        buffers, start = {}, 0
        for index, tensor in sorted(enumerate(tensors), key=lambda pair: pair[1].size(*extent)):
            end = start + bytes_for([tensor], extent)
            staging = self._staging[start:end] if end <= len(self._staging) else None
            address = self._device + start
            buffers[index] = Buffer(tensor, extent, address, staging, self._pages, self._slotless)
            start = end
        assert start <= self.size
        return [buffers[index] for index in range(len(tensors))]

    def close(self) -> None:
        self._pages.api.free(self._device)
        self._pages.api.free_locked(self._host)


def bytes_for(tensors: Sequence[TensorTemplate], extent: Extent) -> int:
    return sum(-(-tensor.size(*extent) // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)


def _rows_up_to(last: Share) -> int:
    _, first_row, rows, _ = last
    return first_row + rows
