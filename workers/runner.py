"""The seam between a worker's loop and whatever executes a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeAlias, runtime_checkable

import numpy as np

from ortserve.workers.ipc.arena import Arena
from ortserve.workers.ipc.cgroups import memory_limit
from ortserve.workers.ipc.tensors import DTYPES, Array, Shape, Tensors
from ortserve.workers.ipc.traits import Timing

# The name, datatype and shape of each output.
OutputLayout: TypeAlias = tuple[tuple[str, str, Shape], ...]


@dataclass(frozen=True)
class Device:
    """What this worker computes on. A CUDA worker sees one GPU, as device 0."""

    kind: Literal["cpu", "cuda"]
    threads: int
    # Items' inputs, and the outputs that they reserve, usually lie in one of these.
    arenas: Sequence[Arena] = ()
    # The bytes that its models may take together, where they are loaded on demand.
    model_memory: int | None = None
    # Its share of the container's memory, from which its default budgets start.
    memory: int = field(default_factory=memory_limit)


@dataclass(slots=True)
class BatchItem:
    """One request of a batch. A runner calls `answer` or `reserve` on it, once."""

    inputs: Tensors
    wanted: Sequence[str]
    outputs: Tensors = field(default_factory=dict)

    def answer(self, outputs: Tensors) -> None:
        """Hand over the wanted outputs, which must stay as they are until the batch finishes."""
        self.outputs = outputs

    def reserve(self, layout: OutputLayout) -> Tensors:
        """Contiguous arrays to fill with the wanted numeric outputs.

        In a worker they lie in the request's slot, which saves the copy that `answer` costs.
        """
        self.outputs = {name: np.empty(shape, DTYPES[kind]) for name, kind, shape in layout}
        return self.outputs


class Running(Protocol):
    """A batch that the device is still working on."""

    # It was its shape's first run, whose time says nothing of the next one's.
    cold: bool
    # How long the device computes, where that can be told.
    device_seconds: float | None

    def done(self) -> bool: ...

    def finish(self) -> None:
        """Wait until every item has its outputs."""


class Runner(Protocol):
    """Executes batches of one model. The scheduler has made sure that the items can merge."""

    # How many batches may be started and not yet finished.
    depth: int

    @property
    def buckets(self) -> Sequence[tuple[int, int]]:
        """The (rows, length) shapes that a batch is rounded up to, where it fits one."""

    def start(self, items: Sequence[BatchItem]) -> Running | None:
        """Run a batch. Returns None when it has already finished."""

    def close(self) -> None: ...


@runtime_checkable
class Adaptive(Protocol):
    """A runner that adds buckets for the shapes that keep coming."""

    # What they have taken of the device.
    bytes_held: int
    # Set by `adapt`, which has then closed this runner: a plainer one, to serve in its place.
    successor: Runner | None

    def is_due(self) -> bool:
        """Whether `adapt` has work to do. It is asked after every batch."""

    def adapt(self) -> list[Timing]:
        """Call it with no batch in flight. Returns the cost of each bucket that it made."""


@runtime_checkable
class Stoppable(Protocol):
    def set_stopped(self, stopped: bool) -> None:
        """While it is set, `start` raises at its next node. Another thread may set it."""


def run(runner: Runner, feeds: Sequence[dict[str, Array]], wanted: Sequence[str]) -> list[Tensors]:
    """One batch, start to finish."""
    items = [BatchItem(feed, wanted) for feed in feeds]
    if running := runner.start(items):
        running.finish()
    return [item.outputs for item in items]
