"""Keeps a GPU full: while one batch computes, the next goes up and the last comes down.

Two sets of buffers alternate. A set is written again only after its batch has been waited for.
"""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from ortserve.workers.ipc.tensors import Array, Tensors
from ortserve.workers.runner import BatchItem
from ortserve.workers.runners.gpu.buckets import Bucket
from ortserve.workers.runners.gpu.buffers import Share
from ortserve.workers.runners.gpu.device_api import DeviceApi

DEPTH = 2

# Rows of one request: its inputs, the arrays for its outputs, its first row, rows and length.
_Rows: TypeAlias = tuple[Tensors, Tensors, int, int, int]


class _BufferSet:
    """One set of buffers, and what is on its way through them."""

    def __init__(self, api: DeviceApi) -> None:
        self._api = api
        self.uploaded, self.computed, self.downloaded = (api.create_event() for _ in range(3))
        # Counts its launches, so that a batch can tell whether it is still the one in flight.
        self.number = 0
        # Keeps the arrays that the device is copying alive.
        self.rows: list[_Rows] = []
        self.left: list[tuple[Array, Array]] = []

    def finish(self) -> None:
        if self.rows:
            self._api.wait(self.downloaded)
            for target, source in self.left:
                target[...] = source
            self.rows, self.left = [], []


class BoundBatch:
    cold = False

    def __init__(
        self, api: DeviceApi, launched: list[tuple[_BufferSet, int]], device_seconds: float | None
    ) -> None:
        self._api = api
        self._launched = launched
        self.device_seconds = device_seconds

    def done(self) -> bool:
        buffers, number = self._launched[-1]
        return buffers.number != number or not buffers.rows or self._api.reached(buffers.downloaded)

    def finish(self) -> None:
        for buffers, number in self._launched:
            if buffers.number == number:
                buffers.finish()


class Overlap:
    def __init__(self, api: DeviceApi) -> None:
        self._api = api
        self._sets = [_BufferSet(api) for _ in range(DEPTH)]
        self._next = 0

    def start(
        self,
        buckets: Sequence[Bucket],
        items: Sequence[BatchItem],
        extents: Sequence[tuple[int, int]],
    ) -> BoundBatch:
        """The items' rows fill the buckets in order."""
        answer, requests, first_row = buckets[0].answer, [], 0
        for item, (rows, length) in zip(items, extents, strict=True):
            outputs = item.reserve(answer(rows, length, *item.wanted))
            requests.append((item.inputs, outputs, first_row, rows, length))
            first_row += rows
        launched, seconds = [], 0.0
        parts = _cut(requests, buckets) if len(buckets) > 1 else [requests]
        try:
            for bucket, part in zip(buckets, parts, strict=True):
                launched.append(self._launch(bucket, part))
                seconds += bucket.compute_seconds
        except Exception:
            # No copy may outlive its batch: the slots are about to be reused.
            self.finish_all()
            raise
        # Kernels that are launched one by one may leave the device idle in between.
        return BoundBatch(self._api, launched, seconds if buckets[0].graph else None)

    def finish_all(self) -> None:
        self._api.drain()
        for buffers in self._sets:
            buffers.finish()

    def close(self) -> None:
        self.finish_all()
        while self._sets:
            buffers = self._sets.pop()
            for event in (buffers.uploaded, buffers.computed, buffers.downloaded):
                self._api.destroy_event(event)

    def _launch(self, bucket: Bucket, requests: list[_Rows]) -> tuple[_BufferSet, int]:
        api, buffers, launch = self._api, self._sets[self._next], bucket.launches[self._next]
        buffers.finish()
        for buffer in launch.inputs:
            name = buffer.tensor.name
            buffer.upload(
                [(inputs[name], first, rows, n) for inputs, _, first, rows, n in requests]
            )
        api.record(buffers.uploaded, api.uploads)
        api.follow(api.compute, buffers.uploaded)
        api.launch(launch.session, launch.binding, launch.options)
        api.record(buffers.computed, api.compute)
        api.follow(api.downloads, buffers.computed)
        left = []
        for buffer in launch.outputs:
            name = buffer.tensor.name
            shares: list[Share] = [
                (outputs[name], first, rows, n)
                for _, outputs, first, rows, n in requests
                if name in outputs
            ]
            if shares:
                left += buffer.download(shares)
        api.record(buffers.downloaded, api.downloads)
        buffers.rows, buffers.left = requests, left
        buffers.number += 1
        bucket.uses += 1
        self._next = (self._next + 1) % DEPTH
        return buffers, buffers.number


def _cut(requests: list[_Rows], buckets: Sequence[Bucket]) -> Iterator[list[_Rows]]:
    start = index = 0
    for bucket in buckets:
        end, part = start + bucket.rows, []
        while index < len(requests) and requests[index][2] < end:
            inputs, outputs, first_row, rows, length = requests[index]
            low, high = max(0, start - first_row), min(rows, end - first_row)
            if high - low < rows:
                inputs = {name: array[low:high] for name, array in inputs.items()}
                outputs = {name: array[low:high] for name, array in outputs.items()}
            part.append((inputs, outputs, first_row + low - start, high - low, length))
            if high < rows:
                break
            index += 1
        yield part
        start = end
