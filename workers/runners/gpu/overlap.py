"""Keeps a GPU full: while one batch computes, the next goes up and the last comes down.

Two sets of buffers take turns. A set is written again only after its batch has been waited for.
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


class _Turn:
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
        self, api: DeviceApi, launched: list[tuple[_Turn, int]], device_seconds: float | None
    ) -> None:
        self._api = api
        self._launched = launched
        self.device_seconds = device_seconds

    def done(self) -> bool:
        turn, number = self._launched[-1]
        return turn.number != number or not turn.rows or self._api.reached(turn.downloaded)

    def finish(self) -> None:
        for turn, number in self._launched:
            if turn.number == number:
                turn.finish()


class Overlap:
    def __init__(self, api: DeviceApi) -> None:
        self._api = api
        self._turns = [_Turn(api) for _ in range(DEPTH)]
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
        for turn in self._turns:
            turn.finish()

    def close(self) -> None:
        self.finish_all()
        while self._turns:
            turn = self._turns.pop()
            for event in (turn.uploaded, turn.computed, turn.downloaded):
                self._api.destroy_event(event)

    def _launch(self, bucket: Bucket, requests: list[_Rows]) -> tuple[_Turn, int]:
        api, turn, launch = self._api, self._turns[self._next], bucket.launches[self._next]
        turn.finish()
        for buffer in launch.inputs:
            name = buffer.tensor.name
            buffer.upload(
                [(inputs[name], first, rows, n) for inputs, _, first, rows, n in requests]
            )
        api.record(turn.uploaded, api.uploads)
        api.follow(api.compute, turn.uploaded)
        api.launch(launch.session, launch.binding, launch.options)
        api.record(turn.computed, api.compute)
        api.follow(api.downloads, turn.computed)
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
        api.record(turn.downloaded, api.downloads)
        turn.rows, turn.left = requests, left
        turn.number += 1
        bucket.uses += 1
        self._next = (self._next + 1) % DEPTH
        return turn, turn.number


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
