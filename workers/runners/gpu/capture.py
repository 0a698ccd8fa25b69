"""Makes a bucket: binds its shape, captures its graphs, checks them and times them.

ONNX Runtime does not check that a graph can be replayed on other data, so each one is held to the
source graph on the CPU, on inputs that it was not captured with.
"""

import itertools
from functools import partial
from time import perf_counter
from typing import Any

import onnx.helper
import onnxruntime

from ortserve.workers.faults import classify
from ortserve.workers.forms.rewrites import mask_lengths
from ortserve.workers.ipc.tensors import Tensors
from ortserve.workers.plain import PlainRunner
from ortserve.workers.runner import BatchItem, run
from ortserve.workers.runners.gpu.buckets import NO_GRAPH, Bucket, Launch, run_options
from ortserve.workers.runners.gpu.buffers import Allocation, bytes_for
from ortserve.workers.runners.gpu.checks import BucketCheck, FailedCheck, Tolerances
from ortserve.workers.runners.gpu.overlap import DEPTH, Overlap
from ortserve.workers.runners.gpu.pages import Pages
from ortserve.workers.runners.gpu.reference import Reference
from ortserve.workers.runners.gpu.shapes import RowShape, Shapes, TensorTemplate, Unbindable

# One set of buffers, of which a model has two.
MOST_BYTES = 256 << 20
_LEAST_BYTES = 64 << 10


class BucketTooLarge(Unbindable):
    pass


def bind_lengths(binding: Any) -> None:
    # It overrides an initializer, and `bind_cpu_input` knows only the inputs that are required.
    value = onnxruntime.OrtValue.ortvalue_from_numpy(mask_lengths.BY_LENGTH)
    binding.bind_ortvalue_input(mask_lengths.INPUT, value)


class Capturer:
    """Call it on the thread that runs the batches: ONNX Runtime keeps graphs by thread."""

    def __init__(
        self,
        shapes: Shapes,
        pages: Pages,
        graphs: bool,
        reference: Reference,
        tolerances: Tolerances,
    ) -> None:
        self.graphs = graphs
        self.overlap = Overlap(pages.api)
        self.reference = reference
        self._shapes = shapes
        self._pages = pages
        self._tolerances = tolerances
        self._names = [spec.name for spec in shapes.traits.outputs]
        self._allocations: list[Allocation] = []
        self._graph_ids = itertools.count(1)
        self._oldest: tuple[Bucket, BucketCheck] | None = None

    def may_fit(self, row: RowShape, rows: int) -> bool:
        return bytes_for(self._shapes.inputs(row), (rows, row.length)) <= MOST_BYTES

    def capture(self, session: Any, row: RowShape, rows: int) -> Bucket:
        """Raises Unbindable, or whatever the model or the device does."""
        if not self.may_fit(row, rows):
            raise BucketTooLarge(f"its tensors take over {MOST_BYTES >> 20} MiB")
        known, ordinary_run = self.reference.rows(row), partial(self.ordinary_run, session)
        check = BucketCheck(self._shapes, row, rows, known, self._tolerances, ordinary_run)
        bucket = self._bind(session, row, rows, check.outputs)
        try:
            seconds = self._check_full(bucket, check)
            self._check_part_filled(bucket, check)
            bucket.compute_seconds = self.compute_seconds(bucket)
            self._check_oldest()
        except Exception as error:  # ONNX Runtime's errors have no common base.
            fault, text = classify(error)
            if fault == "internal":
                raise FailedCheck(text) from error
            raise
        self._oldest = self._oldest or (bucket, check)
        bucket.seconds, bucket.uses = max(seconds, bucket.compute_seconds), 0
        return bucket

    def ordinary_run(self, session: Any, inputs: Tensors) -> Tensors:
        plain = PlainRunner(session, self._shapes.traits, run_options(NO_GRAPH, wait=True))
        return run(plain, [inputs], self._names)[0]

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
        self._oldest = None
        self.overlap.close()
        while self._allocations:
            self._allocations.pop().close()

    def _check_full(self, bucket: Bucket, check: BucketCheck) -> float:
        """Captures on each set of buffers, then replays. Returns the seconds of a batch."""

        def seconds(item: BatchItem) -> float:
            start = perf_counter()
            self.overlap.start([bucket], [item], [(bucket.rows, bucket.row.length)]).finish()
            return perf_counter() - start

        first, times = check.full(0), []
        for _ in range(DEPTH):
            seconds(BatchItem(first, []))
        for shift in range(1, 1 + DEPTH):
            times.append(seconds(item := BatchItem(check.full(shift), self._names)))
            check.judge_full(shift, item.outputs)
        return min(times)

    def _check_part_filled(self, bucket: Bucket, check: BucketCheck) -> None:
        """Both sets of buffers are in flight at once, as they are in service."""
        batches = {shift: check.part_filled(shift) for shift in range(2, 2 + DEPTH)}
        running = [self.overlap.start([bucket], *batch) for batch in batches.values()]
        for batch in running:
            batch.finish()
        for shift, (items, _) in batches.items():
            check.judge_part_filled(shift, items)

    def _check_oldest(self) -> None:
        """For a new shape, ONNX Runtime destroys cuDNN plans that earlier graphs were made from."""
        if not (self.graphs and self._oldest):
            return
        try:
            self._check_part_filled(*self._oldest)
        except FailedCheck as error:
            raise FailedCheck(f"after a later capture, {error}", "buckets") from error

    def _bind(
        self, session: Any, row: RowShape, rows: int, outputs: list[TensorTemplate]
    ) -> Bucket:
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
                bind_lengths(binding)
            options = run_options(next(self._graph_ids) if self.graphs else NO_GRAPH, wait=False)
            sides = buffers[: len(inputs)], buffers[len(inputs) :]
            launches.append(Launch(*sides, session, binding, options))
        return Bucket(row, rows, {t.name: t for t in outputs}, launches, self.graphs)

    def _room_for(self, size: int) -> list[Allocation]:
        """Earlier graphs keep their addresses, so a larger bucket gets a new, doubled pair."""
        if size > MOST_BYTES:
            raise BucketTooLarge(f"its tensors take over {MOST_BYTES >> 20} MiB")
        held = self._allocations[-1].size if self._allocations else 0
        if size > held:
            size, pair = min(MOST_BYTES, max(size, 2 * held, _LEAST_BYTES)), []
            slotless = not self._shapes.traits.output_shapes.keys() >= set(self._names)
            try:
                for _ in range(DEPTH):
                    pair.append(Allocation(size, self._pages, slotless))
            except RuntimeError:
                for allocation in pair:
                    allocation.close()
                raise
            self._allocations += pair
        return self._allocations[-DEPTH:]
