"""Inference for a small request whose shapes have been seen before, with no task and no await.

Nearly all of a small request's cost is bookkeeping that its shapes decide. A *berth* is that work
done once: a slot, views of it, and the encoded job. It is used again once the scheduler has
replied and the answer is encoded. Whatever is unusual is left to `Call.infer`.
"""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from app.errors import RequestError
from app.inference.call import TIMER_HORIZON, Call
from app.inference.model import Model
from app.inference.plans import Plan
from app.inference.slots import Slot
from workers.arena import aligned
from workers.messages import Job, Part, Placed, Rejection, Result
from workers.placing import numbers_in_a_row
from workers.tensors import DATATYPES, DTYPES, Array, Tensors

if TYPE_CHECKING:
    from app.inference.client import Inference

_encode = msgspec.msgpack.encode
# Beyond the id of any other job.
_FIRST_BERTH_ID = 1 << 60


def _laid_out(tensors: Tensors) -> tuple[list[Placed], int]:
    placed, end = numbers_in_a_row((n, DATATYPES[a.dtype], a.shape) for n, a in tensors.items())
    return placed, aligned(end)


class Layout:
    """Where the tensors of one inference lay, for others of the same shapes."""

    def __init__(self, model: Model, plan: Plan, inputs: Tensors, outputs: Tensors) -> None:
        findings = model.findings
        self.plan = plan
        self.inputs, self.room_offset = _laid_out(inputs)
        self.outputs, self.room = _laid_out({name: outputs[name] for name in plan.wanted})
        self.size = self.room_offset + self.room
        # What a worker reports when the outputs have these shapes again.
        self.result = msgspec.Raw(_encode(Result(self.outputs, "room")))
        self.reads_values = bool(
            findings.index_ranges or findings.shared_inputs or findings.padding
        )


class Berth:
    __slots__ = ("inputs", "layout", "memory", "outputs", "part", "slot")

    def __init__(self, layout: Layout, slot: Slot, arena: int) -> None:
        plan, start = layout.plan, slot.offset
        # Named by its place, so that a worker knows a berth that is made anew, and keeps no more.
        id = _FIRST_BERTH_ID + start
        self.layout = layout
        self.slot = slot
        self.memory = slot.data
        self.inputs = {t.name: _view(slot, t, 0) for t in layout.inputs}
        self.outputs = [_view(slot, t, layout.room_offset).ravel() for t in layout.outputs]
        placed = [msgspec.structs.replace(t, offset=start + t.offset) for t in layout.inputs]
        job = Job(id, arena, placed, plan.wanted, start + layout.room_offset, layout.room, True)
        self.part = Part(
            id, plan.key or 0, plan.cuts[0].rows, plan.length, msgspec.Raw(_encode(job))
        )


def _view(slot: Slot, tensor: Placed, start: int) -> Array:
    return np.ndarray(tensor.shape, DTYPES[tensor.datatype], slot, start + tensor.offset)


class RepeatCall(Call):
    """Calls `deliver` at most once: with the outputs, an error, or None to start afresh.

    The outputs are valid only during that call.
    """

    label: Model
    _berth: Berth
    _deliver: Callable[[list[Array] | RequestError | None], None] | None = None

    def __init__(self, inference: Inference, model: Model, started: float, timeout: float) -> None:
        self.inference = inference
        self.label = model
        self.started = started
        self.deadline = started + timeout

    def submit(
        self, berth: Berth, deliver: Callable[[list[Array] | RequestError | None], None]
    ) -> None:
        inference = self.inference
        self._berth = berth
        self._deliver = deliver
        self.submitted = now = monotonic()
        inference.begin(self)
        if self.deadline - now < TIMER_HORIZON:
            self.arm(now)
        inference.jobs.submit_repeat(self, self.label.load, berth)

    def answer(self, result: msgspec.Raw, run_seconds: float, now: float) -> None:
        if result == self._berth.layout.result:
            self.answered, self.run_seconds = now, run_seconds
            self._end("ok", self._berth.outputs)
        else:
            # The outputs' shapes follow the data after all.
            self.label.repeats.clear()
            self.label.repeatable = False
            self._end(None, None)

    def reject(self, rejection: Rejection) -> None:
        if rejection.kind == "memory":
            self._end(None, None)
        else:
            error = self._error(self.label, rejection)
            self._end(error.outcome, error)

    def cancel(self) -> None:
        if self._deliver:
            self.inference.jobs.cancel_repeat(self._berth)
            self._deliver = None
            self._close("cancelled")

    def _expire(self) -> None:
        if self._deliver:
            self.inference.jobs.cancel_repeat(self._berth)
            self._end("expired", self._expiry())

    def _end(self, outcome: str | None, ending: list[Array] | RequestError | None) -> None:
        deliver, self._deliver = self._deliver, None
        if deliver:
            deliver(ending)
            self._close(outcome)

    def _close(self, outcome: str | None) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self.inference.end(self, outcome)
