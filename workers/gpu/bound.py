"""The runner that keeps a GPU full: while one batch computes, the next goes up and the last down.

Two sets of buffers take turns. A set is written again only after its batch has been waited for.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx.helper
import onnxruntime

from workers.gpu.buffers import BufferSet, Share
from workers.gpu.layout import Extent, Layout
from workers.gpu.pages import Pages
from workers.gpu.seam import Seam
from workers.runner import Item, Runner, Running
from workers.tensors import Array

NO_GRAPH = -1


def run_options(graph: int, *, wait: bool) -> Any:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    options.add_run_config_entry("disable_synchronize_execution_providers", str(int(not wait)))
    return options


class Launch(NamedTuple):
    """A graph replays the addresses that it recorded, so its id never gets another binding."""

    binding: Any
    options: Any


class Flight:
    """A batch on its way. It keeps the arrays that the device is copying alive."""

    cold = False
    device_seconds: float | None = None

    def __init__(
        self, seam: Seam, event: int, items: Sequence[Item], left: list[tuple[Array, Array]]
    ) -> None:
        self._seam = seam
        self._event = event
        self._items = items
        self._left = left

    def done(self) -> bool:
        return not self._items or self._seam.reached(self._event)

    def finish(self) -> None:
        if self._items:
            self._seam.wait(self._event)
            for target, source in self._left:
                target[...] = source
            self._items, self._left = (), []


class BoundRunner:
    depth = 2

    def __init__(self, session: Any, layout: Layout, pages: Pages, plain: Runner) -> None:
        """`plain` runs the same session, uncaptured, for batches that the buffers cannot take."""
        self.session = session
        self.plain = plain
        self.buckets: Sequence[Extent] = ()
        self._layout = layout
        self._seam = pages.seam
        self._pages = pages
        self._sets: list[BufferSet] = []
        self._flights: list[Flight | None] = [None] * self.depth
        self._turn = 0
        self._launches: dict[Extent, list[Launch]] = {}
        self._row_steps: list[int] = []
        self._length_steps: list[int] = []
        self._graph_ids = itertools.count(1)
        self._uncaptured = run_options(NO_GRAPH, wait=False)

    def allocate(self) -> None:
        for _ in range(self.depth):
            self._sets.append(BufferSet(self._layout, self._pages))

    def add_bucket(self, extent: Extent, graph: bool) -> None:
        """With a graph, the bucket's first batch on each set captures it, and is slow."""
        self._launches[extent] = [
            Launch(
                self._bind(buffers, extent),
                run_options(next(self._graph_ids), wait=False) if graph else self._uncaptured,
            )
            for buffers in self._sets
        ]
        self.buckets = sorted(self._launches)
        self._row_steps = sorted({rows for rows, _ in self._launches})
        self._length_steps = sorted({length for _, length in self._launches})

    def start(self, items: Sequence[Item]) -> Running | None:
        try:
            flight = self.start_bound(items)
        except Exception:
            # No copy may outlive its batch: the slots are about to be reused.
            self._seam.drain()
            if any(item.outputs for item in items):
                raise
            # Either an output is not of the foreseen shape, which `run()` takes in its stride, or
            # the batch is at fault, and only `run()` raises errors that can be told apart.
            flight = None
        return flight or self.plain.start(items)

    def start_bound(self, items: Sequence[Item]) -> Flight | None:
        """Returns None for a batch that does not fit the buffers."""
        places = self._places(items)
        extent = self._round(items, places) if places else None
        if not places or not extent:
            return None
        turn, seam = self._turn, self._seam
        buffers = self._sets[turn]
        if earlier := self._flights[turn]:
            earlier.finish()
        for buffer in buffers.inputs:
            name = buffer.tensor.name
            pairs = zip(items, places, strict=True)
            buffer.upload([(item.inputs[name], *place) for item, place in pairs], extent)
        seam.record(buffers.uploaded, seam.uploads)
        seam.follow(seam.compute, buffers.uploaded)
        if launches := self._launches.get(extent):
            seam.launch(self.session, *launches[turn])
        else:
            seam.launch(self.session, self._bind(buffers, extent), self._uncaptured)
        seam.record(buffers.computed, seam.compute)
        seam.follow(seam.downloads, buffers.computed)
        left = self._download(buffers, items, places, extent)
        seam.record(buffers.downloaded, seam.downloads)
        flight = self._flights[turn] = Flight(seam, buffers.downloaded, items, left)
        self._turn = (turn + 1) % self.depth
        return flight

    def close(self) -> None:
        self._seam.drain()
        for flight in filter(None, self._flights):
            flight.finish()
        self._launches.clear()
        self.plain.close()
        self.session = None
        while self._sets:
            self._sets.pop().close()

    def _places(self, items: Sequence[Item]) -> list[tuple[int, int, int]] | None:
        """Each request's first row, rows and length."""
        places, first_row = [], 0
        for item in items:
            extent = self._layout.extent(item.inputs)
            if extent is None:
                return None
            places.append((first_row, *extent))
            first_row += extent[0]
        return places

    def _round(self, items: Sequence[Item], places: list[tuple[int, int, int]]) -> Extent | None:
        """The nearest bucket, or else the exact shape if the buffers hold it."""
        rows = places[-1][0] + places[-1][1]
        length = max(length for _, _, length in places)
        if rows > 1 and not self._layout.has_rows:
            return None
        bucket = _step_up(self._row_steps, rows), _step_up(self._length_steps, length)
        padding = self._layout.padding
        if padding and any(own < bucket[1] for _, _, own in places):
            pairs = zip(items, places, strict=True)
            if unpaddable := {own for item, (_, _, own) in pairs if not padding.suits(item.inputs)}:
                if unpaddable != {length}:
                    return None
                bucket = bucket[0], length
        if bucket in self._launches and bucket[0] <= 2 * rows:
            return bucket
        return (rows, length) if rows * length <= self._layout.capacity else None

    def _bind(self, buffers: BufferSet, extent: Extent) -> Any:
        binding = self.session.io_binding()
        sides = (binding.bind_input, buffers.inputs), (binding.bind_output, buffers.outputs)
        for bind, side in sides:
            for buffer in side:
                tensor = buffer.tensor
                element = onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype)
                shape = tensor.shape(*extent)
                bind(tensor.name, self._seam.device_type, 0, int(element), shape, buffer.address)
        return binding

    def _download(
        self,
        buffers: BufferSet,
        items: Sequence[Item],
        places: list[tuple[int, int, int]],
        extent: Extent,
    ) -> list[tuple[Array, Array]]:
        layout = self._layout
        shares: dict[str, list[Share]] = {name: [] for name in layout.outputs}
        for item, (first_row, rows, length) in zip(items, places, strict=True):
            for name, array in item.reserve(layout.answer(rows, length, *item.wanted)).items():
                shares[name].append((array, first_row, rows, length))
        left = []
        for buffer in buffers.outputs:
            if wanting := shares[buffer.tensor.name]:
                left += buffer.download(wanting, extent)
        return left


def _step_up(steps: list[int], size: int) -> int:
    index = bisect.bisect_left(steps, size)
    return steps[index] if index < len(steps) else size
