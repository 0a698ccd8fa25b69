"""Makes a bucket: binds its shape, captures its graphs, checks them and times them.

ONNX Runtime does not check that a graph can be replayed on other data, so each one is compared
with an ordinary run, on inputs that it was not captured with.
"""

import itertools
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
import onnx.helper

from ortserve.workers.forms.agreement import relative_error
from ortserve.workers.forms.rewrites import mask_lengths
from ortserve.workers.ipc.tensors import Tensors
from ortserve.workers.plain import PlainRunner
from ortserve.workers.runner import BatchItem, run
from ortserve.workers.runners.gpu.buckets import NO_GRAPH, Bucket, Launch, run_options
from ortserve.workers.runners.gpu.buffers import Allocation, bytes_for
from ortserve.workers.runners.gpu.overlap import DEPTH, Overlap
from ortserve.workers.runners.gpu.pages import Pages
from ortserve.workers.runners.gpu.shapes import RowShape, Shapes, Template, Unbindable
from ortserve.workers.study.samples import make_values

# One set of buffers, of which a model has two.
MOST_BYTES = 256 << 20
_LEAST_BYTES = 64 << 10
# Further rows repeat these, since random numbers for a large batch take longer than running it.
_DISTINCT_ROWS = 7


class TooLarge(Unbindable):
    pass


class Capturer:
    """Call it on the thread that runs the batches: ONNX Runtime keeps graphs by thread."""

    def __init__(self, shapes: Shapes, pages: Pages, graphs: bool, tolerance: float) -> None:
        self.graphs = graphs
        self.overlap = Overlap(pages.api)
        self._shapes = shapes
        self._pages = pages
        self._tolerance = tolerance
        self._names = [spec.name for spec in shapes.traits.outputs]
        self._allocations: list[Allocation] = []
        self._graph_ids = itertools.count(1)
        self._rng = np.random.default_rng(0)

    def capture(
        self,
        session: Any,
        row: RowShape,
        rows: int,
        reference: Callable[[Tensors], Tensors] | None = None,
    ) -> Bucket:
        """Raises Unbindable, or whatever the model or the device does."""
        if bytes_for(self._shapes.inputs(row), (rows, row.length)) > MOST_BYTES:
            raise TooLarge(f"its tensors take over {MOST_BYTES >> 20} MiB")
        inputs = self.inputs(row, rows)
        # A row that is shorter than the bucket shows whether its length is read.
        length = max(1, row.length - 3) if row.by_length else row.length
        if padding := self._shapes.padding:
            mask = inputs[padding.mask]
            mask[:, length:] = 0
            if not row.by_length and length > 1:
                mask[::2, 0] = 0
        expected = reference(inputs) if reference else self.ordinary_run(session, inputs)
        bucket = self._bind(session, row, rows, self._shapes.outputs(expected, row, rows))
        other = self.inputs(row, rows)
        for _ in range(DEPTH):
            self.run(bucket, other, [])
        request = _shortened(inputs, self._shapes.inputs(row), rows, length)
        expected = _shortened(expected, list(bucket.outputs.values()), rows, length)
        times = []
        for _ in range(DEPTH):
            start = perf_counter()
            actual = self.run(bucket, request, self._names, length)
            times.append(perf_counter() - start)
            if (error := relative_error(actual, expected)) > self._tolerance:
                raise Unbindable(f"{rows} of its rows differ from run() by {error:.1e} when bound")
        bucket.compute_seconds = self.compute_seconds(bucket)
        bucket.seconds, bucket.uses = max(min(times), bucket.compute_seconds), 0
        return bucket

    def inputs(self, row: RowShape, rows: int) -> Tensors:
        shapes, inputs = self._shapes, {}
        for spec, tensor in zip(shapes.specs, shapes.inputs(row), strict=True):
            few = tensor.shape(min(rows, _DISTINCT_ROWS), row.length)
            values = make_values(spec, few, shapes.traits, self._rng)
            inputs[spec.name] = np.resize(values, tensor.shape(rows, row.length))
        return inputs

    def ordinary_run(self, session: Any, inputs: Tensors) -> Tensors:
        plain = PlainRunner(session, self._shapes.traits, run_options(NO_GRAPH, wait=True))
        return run(plain, [inputs], self._names)[0]

    def run(
        self, bucket: Bucket, inputs: Tensors, wanted: list[str] | None = None, length: int = 0
    ) -> Tensors:
        item = BatchItem(inputs, self._names if wanted is None else wanted)
        self.overlap.start([bucket], [item], [(bucket.rows, length or bucket.row.length)]).finish()
        return item.outputs

    def compute_seconds(self, bucket: Bucket) -> float:
        """Right after the bucket has run on both sets of buffers, which then hold valid inputs."""
        api, times = self._pages.api, []
        for launch in bucket.launches:
            start = perf_counter()
            api.launch(launch.session, launch.binding, launch.options)
            api.drain()
            times.append(perf_counter() - start)
        return min(times)

    def close(self) -> None:
        self.overlap.close()
        while self._allocations:
            self._allocations.pop().close()

    def _bind(self, session: Any, row: RowShape, rows: int, outputs: list[Template]) -> Bucket:
        inputs, extent, launches = self._shapes.inputs(row), (rows, row.length), []
        for allocation in self._room_for(bytes_for(inputs + outputs, extent)):
            buffers = allocation.lay_out(inputs + outputs, extent)
            binding, device = session.io_binding(), self._pages.api.device_type
            for index, buffer in enumerate(buffers):
                bind, tensor = binding.bind_input, buffer.tensor
                bind = bind if index < len(inputs) else binding.bind_output
                element = int(onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype))
                bind(tensor.name, device, 0, element, tensor.shape(*extent), buffer.address)
            if row.by_length:
                binding.bind_cpu_input(mask_lengths.INPUT, mask_lengths.BY_LENGTH)
            options = run_options(next(self._graph_ids) if self.graphs else NO_GRAPH, wait=False)
            sides = buffers[: len(inputs)], buffers[len(inputs) :]
            launches.append(Launch(*sides, session, binding, options))
        return Bucket(row, rows, {t.name: t for t in outputs}, launches, self.graphs)

    def _room_for(self, size: int) -> list[Allocation]:
        """Earlier graphs keep their addresses, so a larger bucket gets a new, doubled pair."""
        if size > MOST_BYTES:
            raise TooLarge(f"its tensors take over {MOST_BYTES >> 20} MiB")
        held = self._allocations[-1].size if self._allocations else 0
        if size > held:
            size, pair = min(MOST_BYTES, max(size, 2 * held, _LEAST_BYTES)), []
            try:
                for _ in range(DEPTH):
                    pair.append(Allocation(size, self._pages))
            except RuntimeError:
                for allocation in pair:
                    allocation.close()
                raise
            self._allocations += pair
        return self._allocations[-DEPTH:]


def _shortened(arrays: Tensors, tensors: list[Template], rows: int, length: int) -> Tensors:
    return {t.name: arrays[t.name][t.place(0, rows, length)].copy() for t in tensors}
