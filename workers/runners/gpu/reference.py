"""What the source graph answers on the CPU, for a few rows of each shape that gets a bucket.

A thread works them out while the worker captures or serves. Its session lasts only as long as
that work, so the host keeps no second copy of the weights.
"""

import functools
import os
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ortserve.workers import meanwhile
from ortserve.workers.faults import LoadError
from ortserve.workers.ipc.load_spec import PIXELS, LoadSpec
from ortserve.workers.ipc.samples import SHORT, make_values
from ortserve.workers.ipc.tensors import Tensors
from ortserve.workers.ipc.weights import content_digest
from ortserve.workers.plain import PlainRunner
from ortserve.workers.runner import Device, run
from ortserve.workers.runners.gpu.shapes import LENGTH, RowShape, Shapes, Unbindable, cut
from ortserve.workers.sessions import open_session

# Of a padded row, the part that is real. There are three rows, so that no stride or shift of a
# power of two brings a row to one like it.
_FILLED = 1, 1 / 4, 1 / 8
# The thread yields to the worker's, but still gets a quarter of a core that is busy.
_NICENESS = 5
# What is kept between captures, for larger buckets of the same rows and for a model's next load.
_KEPT_BYTES = 64 << 20


class KnownRow(NamedTuple):
    """One row, padded to its bucket's length. A model that is not merged has whole requests."""

    inputs: Tensors
    # They may be padded or not.
    outputs: Tensors
    # Without the padding.
    length: int


_thread = ThreadPoolExecutor(1, "reference", os.nice, (_NICENESS,))
# By the model's digest and the shape, the last used at the end.
_known: OrderedDict[tuple[str, RowShape], Future[list[KnownRow]]] = OrderedDict()


class Reference:
    def __init__(self, path: str, load_spec: LoadSpec, shapes: Shapes, device: Device) -> None:
        self._path, self._load_spec, self._shapes = path, load_spec, shapes
        # One core is left to the thread that feeds the GPU.
        self._cpu = Device("cpu", max(1, device.threads - 1))
        self._digest = meanwhile.aside(functools.partial(content_digest, path))

    def ask(self, *rows: RowShape) -> list[Future[list[KnownRow]]]:
        """Starts on those that are new. Each raises Unbindable, or what the model does."""
        source = functools.cache(self._open)
        for row in rows:
            if (key := (self._digest, row)) not in _known:
                _known[key] = _thread.submit(self._answer, source, row)
            _known.move_to_end(key)
        return [_known[self._digest, row] for row in rows]

    def rows(self, row: RowShape) -> list[KnownRow]:
        (answer,) = self.ask(row)
        return answer.result() if answer.done() else meanwhile.aside(answer.result)

    def cancel(self) -> None:
        """Ends the work on this model that has not begun."""
        for key in [key for key in _known if key[0] == self._digest]:
            if _known[key].cancel():
                del _known[key]

    def _open(self) -> PlainRunner:
        try:
            session = open_session(self._path, self._load_spec, self._cpu)
            if content_digest(self._path) != self._digest:
                raise LoadError("its file has changed")
        except (LoadError, OSError) as error:
            raise Unbindable(f"no bucket can be checked on the CPU: {error}") from error
        return PlainRunner(session, self._shapes.traits)

    def _answer(self, source: Callable[[], PlainRunner], row: RowShape) -> list[KnownRow]:
        rng, known = np.random.default_rng(0), []
        wanted = [spec.name for spec in self._shapes.traits.outputs]
        for filled in _FILLED:
            length = max(min(row.length, SHORT), int(row.length * filled))
            feed = inputs = self._inputs(row, length, rng)
            # Padding that is only declared harmless may move the answer, and is no fault of a card.
            if not self._load_spec.declared.harmless_padding:
                feed = cut(inputs, self._shapes.inputs(row), 0, length)
            known.append(KnownRow(inputs, run(source(), [feed], wanted)[0], length))
        return known

    def _inputs(self, row: RowShape, length: int, rng: np.random.Generator) -> Tensors:
        shapes, inputs = self._shapes, {}
        for spec, tensor in zip(shapes.specs, shapes.inputs(row), strict=True):
            shape = tensor.shape(1, length)
            values = make_values(spec, shape, shapes.traits, rng)
            # A network sees all noise alike, and rows must differ if a stale one is to show.
            if spec.name == PIXELS and spec.datatype == "UINT8":
                values = rng.integers(0, rng.integers(32, 256, shape[-1:]), shape, np.uint8)
            elif values.dtype.kind == "f" and LENGTH not in tensor.dimensions and len(shape) > 2:
                values = values * rng.uniform(0.2, 1, shape[:2] + (1,) * (len(shape) - 2))
            inputs[spec.name] = np.zeros(tensor.shape(1, row.length), tensor.dtype)
            inputs[spec.name][tensor.place(0, 1, length)] = values
        padding = shapes.padding
        if padding and padding.masked and not row.by_length and length == row.length > 2:
            # A gap, which a kernel that took the mask for a length would miss.
            inputs[padding.mask][:, 1] = 0
        return inputs


def forget_most() -> None:
    """Call it when no more captures are about to follow."""
    held = 0
    for key, answer in reversed(list(_known.items())):
        if answer.done() and answer.exception():
            del _known[key]
        elif answer.done():
            arrays = (
                a for row in answer.result() for t in (row.inputs, row.outputs) for a in t.values()
            )
            held += sum(array.nbytes for array in arrays)
            if held > _KEPT_BYTES:
                del _known[key]
