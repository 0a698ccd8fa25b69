"""The traffic with one process: its batches, its responses and its calls of other models."""

import asyncio
import contextlib
import math
import socket
from collections.abc import Coroutine
from functools import partial
from itertools import count
from time import monotonic
from typing import Any

from ortserve.app import errors
from ortserve.app.errors import Failed, RequestError
from ortserve.app.inference.call import Call
from ortserve.app.inference.client import Inference
from ortserve.app.protocol.capabilities import Response
from ortserve.app.tasks.triton import ask, inner_call, inner_model
from ortserve.app.tasks.triton.python.leases import Leases, allocate, in_arena
from ortserve.app.tasks.triton.python.process import Process
from ortserve.app.tasks.triton.python.waiting import InstanceJob
from ortserve.workers.ipc import python_model as messages
from ortserve.workers.ipc.logs import log
from ortserve.workers.ipc.pipe import Pipe
from ortserve.workers.ipc.tensors import Tensors

# By the name of a TritonError's code.
_ERRORS: dict[str, type[RequestError]] = {
    "ALREADY_EXISTS": errors.AlreadyExists,
    "CANCELLED": errors.Cancelled,
    "UNKNOWN": errors.Unknown,
    "INVALID_ARG": errors.Invalid,
    "NOT_FOUND": errors.NotFound,
    "UNSUPPORTED": errors.Unimplemented,
    "INTERNAL": errors.Failed,
    "UNAVAILABLE": errors.Unavailable,
}
# Of one request, where its client is slower than the model.
MOST_UNREAD_RESPONSES = 100_000


class Session:
    def __init__(self, process: Process, inference: Inference) -> None:
        self._process = process
        self._inference = inference
        self.pipe = Pipe[messages.FromInstance](messages.FromInstance, self._receive)
        self.leases = Leases(inference.slots)
        self.executed = asyncio.Event()
        self.jobs: dict[int, InstanceJob] = {}
        self._ids = count(1)
        # What the instance has asked for, by its own ids.
        self._asked: dict[int, asyncio.Task[None]] = {}

    async def open(self) -> None:
        connection = self._process.connection
        end = socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
        with end, contextlib.suppress(OSError):  # The pipe then closes, as after any death.
            socket.send_fds(end, [b"a"], [self._inference.slots.arena.descriptor])
        await self.pipe.open(connection)

    def execute(self, batch: list[InstanceJob]) -> None:
        requests = []
        for job in batch:
            self.jobs[id := next(self._ids)] = job
            job.started, job.cancel = monotonic(), partial(self._cancel, id)
            inputs, parameters = self.leases.pack(job.inputs), job.call.parameters or {}
            requests.append(
                messages.InstanceRequest(id, job.call.id, inputs, job.wanted, parameters)
            )
            job.inputs = {}
        self.executed.clear()
        self.pipe.send_now(messages.Execute(requests))

    def fail_all(self, text: str) -> None:
        for job in self.jobs.values():
            job.responses.put_nowait(Failed(text))
        self.jobs.clear()
        self._abandon()

    def _cancel(self, id: int) -> None:
        if self.jobs.pop(id, None):
            self.pipe.send(messages.CancelRequest(id))
            if not self.jobs:
                self._abandon()

    def _abandon(self) -> None:
        for task in self._asked.values():
            task.cancel()

    def _receive(self, received: list[messages.FromInstance]) -> None:
        for message in received:
            match message:
                case messages.InstanceResponse():
                    self._deliver(message)
                case messages.Executed():
                    self.executed.set()
                case messages.ReleaseLeases():
                    for lease in message.leases:
                        del self.leases.held[lease]
                case messages.InstanceRequest():
                    # Read-only, since the caller still has them.
                    inputs = self.leases.unpack(message.inputs, writeable=False)
                    self._start(message.id, self._call(message, inputs))
                case messages.Allocate():
                    self._start(message.id, self._allocate(message))
                case messages.IsReady():
                    self._start(message.id, self._find(message))
                case messages.CancelRequest() if task := self._asked.get(message.id):
                    task.cancel()
                case messages.Log():
                    self._process.log(message)

    def _deliver(self, message: messages.InstanceResponse) -> None:
        if (job := self.jobs.get(message.id)) is None:
            return
        if message.final:
            del self.jobs[message.id]
        if message.error:
            job.responses.put_nowait(_ERRORS[message.error[0]](message.error[1]))
        elif job.responses.qsize() >= MOST_UNREAD_RESPONSES:
            job.responses.put_nowait(
                errors.Unavailable("too many responses are waiting to be read")
            )
            self._cancel(message.id)
        else:
            outputs = self.leases.unpack(message.outputs or [], writeable=True)
            job.responses.put_nowait(Response(outputs, message.parameters, message.final))

    def _start(self, id: int, work: Coroutine[Any, Any, None]) -> None:
        task = self._asked[id] = asyncio.create_task(work)
        task.add_done_callback(partial(self._ended, id))

    def _ended(self, id: int, task: asyncio.Task[None]) -> None:
        """Whatever the instance asks for gets exactly one final response."""
        del self._asked[id]
        error = errors.Cancelled("the call was cancelled") if task.cancelled() else task.exception()
        if error is None:
            return
        if not isinstance(error, RequestError):
            log.error("%s: a call of another model failed", self._process.name, exc_info=error)
            error = Failed("internal error; the server's log has the cause")
        # As on Triton, where a model that passes the error on gives its client this code.
        self.pipe.send(messages.InstanceResponse(id, error=("INTERNAL", str(error))))
        error.__traceback__ = None

    async def _allocate(self, message: messages.Allocate) -> None:
        slot = await allocate(self._inference.slots, message.size, wait=bool(self.jobs))
        self.pipe.send_now(messages.InstanceResponse(message.id, self.leases.pack({"": slot})))

    async def _find(self, message: messages.IsReady) -> None:
        await self._inference.find_loaded(message.model, message.version)
        self.pipe.send(messages.InstanceResponse(message.id))

    async def _call(self, request: messages.InstanceRequest, inputs: Tensors) -> None:
        # The code does not say on whose behalf it calls, so the most patient request gives the
        # deadline, and the most urgent the priority.
        calls = [job.call for job in self.jobs.values()]
        outer = max(calls, key=lambda call: call.deadline, default=None)
        outer = outer or Call(self._inference, monotonic(), math.inf)
        # The model is already at work, which a refusal would waste.
        outer.answered = monotonic()
        with inner_call(outer, request.request_id, request.parameters) as call:
            if self.jobs:
                call.priority = min(self.jobs.values(), key=lambda job: job.level).call.priority
            model = await inner_model(call, request.model, request.version)
            if timeout := request.parameters.get("timeout"):
                call.set_timeout(min(timeout / 1e6, call.deadline - call.started))
            last = None
            asking = ask(call, model, inputs, request.wanted, streamed=request.decoupled)
            async with contextlib.aclosing(asking) as responses:
                async for outputs, parameters, final in responses:
                    placed = await in_arena(self._inference.slots, outputs, wait=True)
                    last = messages.InstanceResponse(
                        request.id, self.leases.pack(placed), parameters
                    )
                    if not final:
                        last.final = False
                        self.pipe.send(last)
        assert last
        self.pipe.send(last)
