"""Jobs that the scheduler has not answered yet.

An entry leaves the table only when the scheduler says so, never on a cancellation: until then a
worker may be using its slot.
"""

import asyncio
import mmap
import os
import socket
import weakref
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from ortserve.app.inference.model import Model
from ortserve.app.inference.slots import Lease, Slots
from ortserve.app.inference.staging import StagedInputs
from ortserve.app.inference.submissions import UNGROUPED, Submission
from ortserve.app.settings import size_text
from ortserve.workers.ipc.arena import read_tensor
from ortserve.workers.ipc.messages import (
    Answers,
    Cancel,
    Descriptor,
    JobSummary,
    Rejection,
    Result,
    Submit,
)
from ortserve.workers.ipc.pipe import Pipe
from ortserve.workers.ipc.tensors import Array, Tensors

_encode = msgspec.msgpack.Encoder().encode
_decode_result = msgspec.msgpack.Decoder(Result).decode


class _Sent(msgspec.Struct, gc=False):
    """A descriptor that is on its way. It keeps its slot from being freed."""

    staged: StagedInputs
    id: int
    # One for each of its ids.
    submissions: Sequence[Submission]
    # Each one's share.
    rows: int
    output_space: int
    output_start: int


class Jobs:
    def __init__(self, arena: int, slots: Slots, fd_socket: socket.socket, pipe: Pipe[Any]) -> None:
        self._arena = arena
        self._slots = slots
        self._fd_socket = fd_socket
        self._pipe = pipe
        self._loop = asyncio.get_running_loop()
        self._next_id = 1
        self._pending: dict[int, _Sent] = {}
        self._mappings: dict[int, Array] = {}
        fd_socket.setblocking(False)
        # Whatever is there already was meant for an ingress that has died.
        self._take_mappings()
        self._loop.add_reader(fd_socket, self._take_mappings)

    def submit(self, model: Model, staged: Sequence[StagedInputs], submission: Submission) -> None:
        """A job for each part of one request."""
        summaries = []
        for each in staged:
            start = each.copied_bytes
            for index, cut in enumerate(each.plan.cuts):
                summaries.append(self._add(each, index, start, (submission,)))
                start += cut.output_space
        submission.id, submission.count = summaries[0].id, len(summaries)
        self._pipe.send(
            Submit(model.load_id, submission.may_refuse, summaries, submission.open_ended)
        )

    def submit_group(
        self, model: Model, staged: StagedInputs, members: Sequence[Submission], filled: float
    ) -> None:
        """One job for several requests."""
        summary = self._add(staged, 0, staged.copied_bytes, members)
        summary.filled = filled
        first = members[0]
        self._pipe.queue(Submit(model.load_id, first.may_refuse, [summary], first.open_ended))

    def _add(
        self, staged: StagedInputs, part: int, output_start: int, submissions: Sequence[Submission]
    ) -> JobSummary:
        plan, id, count = staged.plan, self._next_id, len(submissions)
        cut = plan.cuts[part]
        self._next_id += count
        sent = _Sent(staged, id, submissions, cut.rows, cut.output_space, output_start)
        deadlines = []
        for member, submission in enumerate(submissions, id):
            submission.id = member
            self._pending[member] = sent
            deadlines.append(submission.deadline)
        output_space = staged.slot.offset + output_start, count * cut.output_space
        descriptor = Descriptor(
            id, self._arena, staged.placed[part], plan.wanted, *output_space, count
        )
        # No digest is negative, so this key is the job's alone.
        key = -(id << 10 | self._arena) if staged.key is None else staged.key
        encoded = msgspec.Raw(_encode(descriptor))
        return JobSummary(
            id, key, count * cut.rows, plan.length, encoded, deadlines, 1.0, submissions[0].priority
        )

    def cancel(self, submission: Submission) -> None:
        """Give up whatever of it is not answered yet."""
        submission.wake = None
        sent = range(submission.id, submission.id + submission.count)
        if ids := [id for id in sent if id in self._pending]:
            self._pipe.send(Cancel(ids))

    def answer(self, answers: Answers) -> None:
        pending = self._pending
        for first, count, encoded in answers.results:
            sent, result = pending[first], _decode_result(encoded)
            outputs = self._read(sent, first, result)
            submissions = sent.submissions[first - sent.id : first - sent.id + count]
            for id in range(first, first + count):
                del pending[id]
            if self._mappings:
                # A worker that died may have sent one for a larger part of the group.
                self._mappings.pop(first, None)
            if outputs is not None and count == 1:
                submissions[0].answer(first, outputs, answers)
            elif outputs is not None and _has_rows(outputs, count * sent.rows):
                _share_out(outputs, sent.rows, first, submissions, answers)
            else:
                for submission in submissions:
                    submission.reject(self._undelivered(result) if count == 1 else UNGROUPED)

    def _read(self, sent: _Sent, first: int, result: Result) -> Tensors | None:
        buffer: Array | None = None
        start = 0
        if result.place == "slot":
            buffer, start = (
                sent.staged.slot,
                sent.output_start + (first - sent.id) * sent.output_space,
            )
        elif result.place == "message":
            buffer = np.frombuffer(bytearray(result.data), np.uint8)
        elif result.place == "mapping":
            self._take_mappings()
            buffer = self._mappings.pop(first, None)
        if buffer is None:
            return None
        outputs = {}
        for t in result.outputs:
            outputs[t.name] = read_tensor(buffer, t.datatype, t.shape, start + t.offset, t.size)
        return outputs

    def reject(self, rejection: Rejection) -> None:
        for id in rejection.ids:
            self._mappings.pop(id, None)
            sent = self._pending.pop(id)
            sent.submissions[id - sent.id].reject(rejection)

    def close(self) -> None:
        self._loop.remove_reader(self._fd_socket)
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
                label, descriptors, _, _ = socket.recv_fds(self._fd_socket, 8, 1)
            except BlockingIOError:
                return
            for descriptor in descriptors:
                try:
                    if (id := int.from_bytes(label)) in self._pending:
                        self._keep(id, descriptor)
                finally:
                    os.close(descriptor)

    def _keep(self, id: int, descriptor: int) -> None:
        """No space was set aside for this output, so only now can the limit apply to it."""
        sent, slots = self._pending[id], self._slots
        submission, grouped = sent.submissions[id - sent.id], len(sent.submissions) > 1
        if not submission.wake and not grouped:
            return
        if (
            submission.may_refuse
            and slots.outside + os.fstat(descriptor).st_size > slots.arena.size
        ):
            refusal = Rejection([], "refused", str(slots.full()), retry_after=1)
            submission.reject(UNGROUPED if grouped else refusal)
        else:
            self._mappings[id] = self._map(descriptor)

    def _map(self, descriptor: int) -> Array:
        mapping = mmap.mmap(descriptor, 0)
        weakref.finalize(mapping, Lease(self._slots, len(mapping)).release).atexit = False
        return np.frombuffer(mapping, np.uint8)


def _has_rows(outputs: Tensors, rows: int) -> bool:
    return all(array.shape[:1] == (rows,) for array in outputs.values())


def _share_out(
    outputs: Tensors, rows: int, first: int, submissions: Sequence[Submission], batch: Answers
) -> None:
    start = 0
    for id, submission in enumerate(submissions, first):
        # A plain loop: before Python 3.12, a comprehension costs a call.
        own = {}
        for name, array in outputs.items():
            own[name] = array[start : start + rows]
        submission.answer(id, own, batch)
        start += rows
