"""Batches that go through `run()` on a GPU, where a shape's first run costs more than the rest."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortserve.workers.ipc.samples import make_values
from ortserve.workers.ipc.traits import ModelTraits
from ortserve.workers.plain import PlainRunner
from ortserve.workers.runner import BatchItem, run
from ortserve.workers.runners.gpu.shapes import step_up

# ONNX Runtime keeps cuDNN's plans for this many shapes of each convolution.
_PLANS_KEPT = 8
_SHAPES_KEPT = 4096


@dataclass
class FinishedBatch:
    cold: bool
    device_seconds: float | None = None

    def done(self) -> bool:
        return True

    def finish(self) -> None:
        pass


class UnboundRunner:
    depth = 1
    buckets: Sequence[tuple[int, int]] = ()

    def __init__(self, session: Any, traits: ModelTraits, options: Any, convolves: bool) -> None:
        self.session = session
        self._traits = traits
        self._plain = PlainRunner(session, traits, options)
        self._convolves = convolves
        self._seen: OrderedDict[object, None] = OrderedDict()

    def start(self, items: Sequence[BatchItem]) -> FinishedBatch:
        traits, first = self._traits, items[0]
        batched = [name for name in first.inputs if name not in traits.shared_inputs]
        # Where a request's inputs differ in their rows, it is alone and runs as it is.
        regular = traits.independent_rows and len({first.inputs[n].shape[:1] for n in batched}) == 1
        rows = sum(len(item.inputs[batched[0]]) for item in items) if regular else 0
        if regular and not rows:
            return self._answer_no_rows(items)
        if self._convolves and rows and (spare := self._rounded(first, rows) - rows):
            # Every number of rows is a new shape to cuDNN.
            filler = {n: np.resize(a, (spare, *a.shape[1:])) for n, a in first.inputs.items()}
            items = [
                *items,
                BatchItem(first.inputs | {n: filler[n] for n in batched}, first.wanted),
            ]
            rows += spare
        self._plain.start(items)
        shapes = max([a.shape[regular:] for a in item.inputs.values()] for item in items)
        return FinishedBatch(self._is_new((rows, *shapes)))

    def set_stopped(self, stopped: bool) -> None:
        self._plain.set_stopped(stopped)

    def close(self) -> None:
        self._plain.close()
        self.session = None

    def _answer_no_rows(self, items: Sequence[BatchItem]) -> FinishedBatch:
        """CUDA refuses a kernel with nothing to do, so a made-up row gives the outputs' shapes."""
        traits, rng = self._traits, np.random.default_rng(0)
        specs = [spec for spec in traits.inputs if spec.name not in traits.shared_inputs]
        for item in items:
            row = {
                spec.name: make_values(spec, (1, *item.inputs[spec.name].shape[1:]), traits, rng)
                for spec in specs
                if spec.name in item.inputs
            }
            (outputs,) = run(self._plain, [item.inputs | row], item.wanted)
            item.answer({name: array[:0] for name, array in outputs.items()})
        return FinishedBatch(cold=True)

    def _rounded(self, first: BatchItem, rows: int) -> int:
        if not all(array.size for array in first.inputs.values()):
            return rows
        _, length = self._traits.measure({name: a.shape for name, a in first.inputs.items()})
        return max(rows, min(step_up(rows, coarse=True), self._traits.max_units // length))

    def _is_new(self, shape: object) -> bool:
        new = shape not in self._seen
        self._seen[shape] = None
        self._seen.move_to_end(shape)
        if len(self._seen) > (_PLANS_KEPT if self._convolves else _SHAPES_KEPT):
            self._seen.popitem(last=False)
        return new
