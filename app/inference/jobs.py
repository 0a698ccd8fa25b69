"""Jobs that the scheduler has not answered yet.

An entry leaves the table only when the scheduler says so, never on a cancellation: until then a
worker may be using its slot.
"""

import asyncio
import mmap
import os
import socket
import weakref
from collections.abc import Callable, Sequence
from itertools import count
from time import monotonic

import msgspec
import numpy as np

from app.inference.model import Model
from app.inference.repeats import Berth, Layout, RepeatCall
from app.inference.slots import Slots
from app.inference.staging import Staged
from app.settings import MIB, size_text
from workers.arena import read_tensor
from workers.messages import Answers, Cancel, Job, Message, Part, Rejection, Result, Submit
from workers.tensors import Array

_encode = msgspec.msgpack.Encoder().encode
_decode_result = msgspec.msgpack.Decoder(Result).decode

# The most memory that idle berths may hold.
SPARE_BYTES = 8 * MIB
# About what a berth's Python objects take.
BERTH_BYTES = 2048


class Submission:
    """Jobs that succeed or fail together. `done` gives their rejection, if any."""

    __slots__ = ("done", "ids", "last_answers", "may_refuse", "run_seconds", "unanswered")

    def __init__(self, done: asyncio.Future[Rejection | None], may_refuse: bool) -> None:
        self.done = done
        self.may_refuse = may_refuse
        self.ids: list[int] = []
        self.unanswered = 0
        self.run_seconds = 0.0
        self.last_answers = 0


class Jobs:
    def __init__(
        self, arena: int, slots: Slots, chute: socket.socket, send: Callable[[Message], None]
    ) -> None:
        self._arena = arena
        self._slots = slots
        self._chute = chute
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._ids = count(1)
        self._batches = 0
        self._pending: dict[int, tuple[Submission, Staged, int, int]] = {}
        self._mappings: dict[int, Array] = {}
        self._repeats: dict[int, tuple[RepeatCall, Berth]] = {}
        self._berths: dict[Layout, list[Berth]] = {}
        self._spare_bytes = min(SPARE_BYTES, slots.arena.size // 32)
        slots.free_spares = self.free_berths
        chute.setblocking(False)
        # Whatever is there already was meant for an ingress that has died.
        self._take_mappings()
        self._loop.add_reader(chute, self._take_mappings)

    def submit(
        self, model: Model, staged: Sequence[Staged], deadline: float, may_refuse: bool
    ) -> Submission:
        submission = Submission(self._loop.create_future(), may_refuse)
        parts = []
        for each in staged:
            plan, room = each.plan, each.copied_bytes
            for index, cut in enumerate(plan.cuts):
                id = next(self._ids)
                room_offset = each.slot.offset + room
                job = Job(id, self._arena, each.placed[index], plan.wanted, room_offset, cut.room)
                # No digest is negative, so this key is the job's alone.
                key = -(id << 10 | self._arena) if each.key is None else each.key
                parts.append(Part(id, key, cut.rows, plan.length, msgspec.Raw(_encode(job))))
                self._pending[id] = (submission, each, index, room)
                submission.ids.append(id)
                room += cut.room
        submission.unanswered = len(parts)
        self._send(Submit(model.load, deadline, may_refuse, parts))
        return submission

    def cancel(self, submission: Submission) -> None:
        if ids := [id for id in submission.ids if id in self._pending]:
            self._send(Cancel(ids))

    def take_berth(self, layout: Layout) -> Berth:
        if idle := self._berths.get(layout):
            self._spare_bytes += layout.size + BERTH_BYTES
            return idle.pop()
        return Berth(layout, self._slots.allocate(layout.size), self._arena)

    def return_berth(self, berth: Berth) -> None:
        layout = berth.layout
        if self._spare_bytes < layout.size + BERTH_BYTES:
            # Berths of shapes that no longer come must not keep the others out.
            self.free_berths()
        else:
            self._spare_bytes -= layout.size + BERTH_BYTES
            self._berths.setdefault(layout, []).append(berth)

    def free_berths(self) -> None:
        for layout, idle in self._berths.items():
            self._spare_bytes += (layout.size + BERTH_BYTES) * len(idle)
        self._berths.clear()

    def submit_repeat(self, call: RepeatCall, load: int, berth: Berth) -> None:
        self._repeats[berth.part.id] = (call, berth)
        self._send(Submit(load, call.deadline, True, [berth.part]))

    def cancel_repeat(self, berth: Berth) -> None:
        self._send(Cancel([berth.part.id]))

    def answer(self, answers: Answers) -> None:
        self._batches += 1
        now = monotonic()
        for id, raw in zip(answers.ids, answers.results, strict=True):
            if repeat := self._repeats.pop(id, None):
                repeat[0].answer(raw, answers.run_seconds, now)
                self.return_berth(repeat[1])
                continue
            result = _decode_result(raw)
            if result.place == "mapping":
                self._take_mappings()
            mapping = self._mappings.pop(id, None)
            submission, staged, index, start = self._pending.pop(id)
            if submission.done.done():
                continue
            buffer: Array | None = staged.slot
            if result.place != "room":
                start = 0
                inline = result.place == "message"
                buffer = np.frombuffer(bytearray(result.data), np.uint8) if inline else mapping
            if buffer is None:
                submission.done.set_result(self._undelivered(result))
                continue
            staged.outputs[index] = {
                t.name: read_tensor(buffer, t.datatype, t.shape, start + t.offset, t.size)
                for t in result.outputs
            }
            if submission.last_answers != self._batches:
                submission.last_answers = self._batches
                submission.run_seconds += answers.run_seconds
            submission.unanswered -= 1
            if not submission.unanswered:
                submission.done.set_result(None)

    def reject(self, rejection: Rejection) -> None:
        for id in rejection.ids:
            if repeat := self._repeats.pop(id, None):
                repeat[0].reject(rejection)
                self.return_berth(repeat[1])
                continue
            self._mappings.pop(id, None)
            submission = self._pending.pop(id)[0]
            if not submission.done.done():
                submission.done.set_result(rejection)

    def close(self) -> None:
        self._loop.remove_reader(self._chute)
        self.reject(Rejection(list(self._pending), "unavailable", "the server has stopped"))

    def _undelivered(self, result: Result) -> Rejection:
        if result.place == "mapping":
            return Rejection([], "failed", "the server is out of file descriptors")
        largest = max(result.outputs, key=lambda tensor: tensor.size)
        return Rejection(
            [],
            "too_large",
            f"output '{largest.name}' is {size_text(largest.size)}, and --memory leaves at most "
            f"{size_text(self._slots.arena.size)} for one request's outputs",
        )

    def _take_mappings(self) -> None:
        while True:
            try:
                label, descriptors, _, _ = socket.recv_fds(self._chute, 8, 1)
            except BlockingIOError:
                return
            for descriptor in descriptors:
                try:
                    if (id := int.from_bytes(label)) in self._pending:
                        self._keep(id, descriptor)
                finally:
                    os.close(descriptor)

    def _keep(self, id: int, descriptor: int) -> None:
        """No room was set aside for this output, so only now can the limit apply to it."""
        submission, slots = self._pending[id][0], self._slots
        if submission.done.done():
            return
        if (
            submission.may_refuse
            and slots.outside + os.fstat(descriptor).st_size > slots.arena.size
        ):
            submission.done.set_result(Rejection([], "refused", str(slots.full()), retry_after=1))
        else:
            self._mappings[id] = self._map(descriptor)

    def _map(self, descriptor: int) -> Array:
        mapping = mmap.mmap(descriptor, 0)
        self._count_outside(len(mapping))
        release = weakref.finalize(
            mapping, self._loop.call_soon_threadsafe, self._count_outside, -len(mapping)
        )
        release.atexit = False
        return np.frombuffer(mapping, np.uint8)

    def _count_outside(self, size: int) -> None:
        self._slots.outside += size
