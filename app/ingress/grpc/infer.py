"""ModelInfer and ModelStreamInfer."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import Any, TypeAlias

import grpc
from msgspec import Struct
from tritonclient.grpc import service_pb2 as pb

from ortserve.app.errors import Expired, Invalid, RequestError, TimedOut, Unavailable
from ortserve.app.inference.call import Call
from ortserve.app.ingress.grpc import codec
from ortserve.app.ingress.grpc.core import Rpc
from ortserve.app.ingress.grpc.front import STALL_SECONDS, Front, status_code
from ortserve.app.protocol.capabilities import (
    is_decoupled,
)
from ortserve.app.protocol.infer import prepare_inputs
from ortserve.app.protocol.wording import quoted
from ortserve.app.settings import MIB
from ortserve.workers.ipc.logs import log

SERVICE = "inference.GRPCInferenceService"
# Of one stream. With this many unanswered, it is not read any further.
STREAM_REQUESTS = 256
# gRPC ends a call at its deadline by cancelling it, on a clock that rounds to milliseconds.
_DEADLINE_SLACK = 0.01
_DEADLINE_ADVICE = "; the call's deadline or the parameter timeout sets another"

Pieces: TypeAlias = list[bytes | memoryview]


class _Streamed(Struct):
    """One request of a stream."""

    # Takes one response of a decoupled model.
    send: Callable[[Pieces], Awaitable[None]]
    id: str = ""
    ordered: bool = True


async def model_infer(front: Front, rpc: Rpc) -> bytes:
    front.open_requests += 1
    front.calls += 1
    try:
        front.check_key(rpc)
        reply = await _answer(front, rpc, await front.receive(rpc), None)
        if front.released:
            with contextlib.suppress(TimeoutError):
                remaining = rpc.time_remaining()
                await asyncio.wait_for(front.released.wait(), remaining and remaining / 2)
    except Exception as error:
        raise front.aborted(rpc, "ModelInfer", error) from None
    finally:
        front.open_requests -= 1
    data = b"".join(reply)
    if (size := len(data)) >= MIB:
        slots = front.inference.slots
        slots.outside += size
        rpc.on_sent = lambda: setattr(slots, "outside", slots.outside - size)
    return data


async def _answer(front: Front, rpc: Rpc, data: bytes, part: _Streamed | None) -> Pieces:
    """One request's response. A decoupled model's have been sent instead."""
    inference, now, remaining = front.inference, monotonic(), rpc.time_remaining()
    timeout = front.gate.timeout if remaining is None else remaining
    call = Call(inference, now, now + timeout, _DEADLINE_ADVICE)
    call.default_seconds = timeout if remaining is None else 0.0
    slots, size, ending = inference.slots, len(data), None
    slots.outside += size
    try:
        with call:
            request = codec.parse(pb.ModelInferRequest, data)
            if part:
                part.id = request.id
            del data
            _read_metadata(rpc, call)
            try:
                return await call.when_loaded(partial(_infer, front, call, request, size, part))
            except asyncio.CancelledError:
                if remaining is not None and monotonic() > now + remaining - _DEADLINE_SLACK:
                    raise Expired("the call's deadline passed") from None
                raise
    except BaseException as error:
        ending = error
        # Triton knows its own timeouts as a queue's, and gives them that code.
        if (
            isinstance(error, Expired)
            and not call.default_seconds
            and call.deadline != now + timeout
        ):
            raise Unavailable(str(error)) from None
        raise
    finally:
        slots.outside -= size
        if front.tracing or front.log_all:
            _record(front, rpc, call, "ModelStreamInfer" if part else "ModelInfer", ending)
        ending = None


def _read_metadata(rpc: Rpc, call: Call) -> None:
    """The headers of HTTP, which a proxy sets alike on both ports."""
    call.version = rpc.metadata.get("x-model-version") or None
    if (priority := rpc.metadata.get("x-priority")) is not None:
        if not (priority.isdecimal() and len(priority) <= 20):
            raise Invalid(
                f"x-priority: expected a whole number, 1 the most urgent, got {quoted(priority)}"
            )
        call.priority = int(priority)


async def _infer(
    front: Front, call: Call, request: Any, size: int, part: _Streamed | None
) -> Pieces:
    inference = front.inference
    model = call.model(request.model_name, request.model_version or None)
    if part:
        part.ordered = not is_decoupled(model.task)
        front.gate.check_open()
    if inference.refusing:
        raise Unavailable(inference.problem)
    if size >= MIB and inference.slots.held() > inference.slots.arena.size:
        inference.slots.check_size(size)
        raise inference.slots.full()
    if not model.signature.outputs:
        raise Invalid(
            f"model {quoted(model.name)} declares no tensors; "
            f"send its rows over HTTP, to /v1/models/{model.name}:predict"
        )
    id = call.id = request.id
    if request.parameters:
        call.parameters = given = codec.read_parameters(request.parameters)
        if timeout := codec.whole_number(given, "timeout"):
            call.set_timeout(timeout / 1e6)
        call.priority = codec.whole_number(given, "priority") or call.priority
    call.refuse_if_hopeless(model)
    wanted = codec.read_wanted(request, model)
    inputs = await codec.read_inputs(call, request, model)
    rows = prepare_inputs(inputs, model)
    reply: Pieces = []
    if part and is_decoupled(model.task):
        mark_end = (call.parameters or {}).get("triton_enable_empty_final_response")
        responses = model.task.stream(call, model, inputs, tuple(wanted))
        async with contextlib.aclosing(responses):
            async for outputs, parameters, final in responses:
                if outputs or (final and mark_end):
                    parameters = {**parameters, "triton_final_response": final}
                    await part.send(
                        await codec.write_response(model, id, outputs, wanted, parameters)
                    )
    else:
        outputs = await model.task.infer(call, model, inputs, tuple(wanted))
        added = call.reply_parameters
        if part:
            added = {**(added or {}), "triton_final_response": True}
        reply = await codec.write_response(model, id, outputs, wanted, added)
    if rows:
        call.rows = rows
    return reply


def _record(front: Front, rpc: Rpc, call: Call, method: str, error: BaseException | None) -> None:
    id = front.request_id(rpc)
    if front.log_all and not error:
        spent = (monotonic() - call.started) * 1e3
        log.debug("%s OK: %.1f ms", method, spent, extra={"request_id": id})
    if front.tracing:
        code = grpc.StatusCode.INTERNAL if error else grpc.StatusCode.OK
        if isinstance(error, RequestError):
            code = status_code(error)
        elif isinstance(error, asyncio.CancelledError):
            code = grpc.StatusCode.CANCELLED
        facts = {"rpc.system": "grpc", "rpc.service": SERVICE, "rpc.method": method}
        facts |= {"rpc.grpc.status_code": code.value[0], "ortserve.request_id": id}
        headers = {key.encode(): value.encode() for key, value in rpc.metadata.items()}
        front.tracing.record(call, f"{SERVICE}/{method}", facts, headers, error)


class Stream:
    """Requests run at once. As on Triton, their responses keep their order unless decoupled."""

    def __init__(self, front: Front, rpc: Rpc) -> None:
        self._front = front
        self._rpc = rpc
        self._room = asyncio.Semaphore(STREAM_REQUESTS)
        self._tasks: set[asyncio.Task[None]] = set()
        # With this, the first error ends the stream with its status.
        self._strict = rpc.metadata.get("triton_grpc_error") == "true"
        self._ending: asyncio.Future[Exception | None] = front.inference.loop.create_future()

    async def serve(self, streams: "set[Stream]") -> None:
        streams.add(self)
        reading = asyncio.create_task(self._read())
        try:
            error = await self._ending
        finally:
            streams.discard(self)
            for task in (reading, *self._tasks):
                task.cancel()
        if error:
            raise self._front.aborted(self._rpc, "ModelStreamInfer", error) from None

    def end(self, error: Exception | None) -> None:
        if not self._ending.done():
            self._ending.set_result(error)

    async def _read(self) -> None:
        front, turn = self._front, None
        try:
            front.check_key(self._rpc)
            front.gate.check_open()
            self._rpc.reads_ahead = True
            while not front.gate.closed:
                await self._room.acquire()
                if (data := await self._rpc.read()) is None:
                    break
                earlier, turn = turn, asyncio.Event()
                task = asyncio.create_task(self._respond(data, earlier, turn))
                del data
                front.open_requests += 1
                self._tasks.add(task)
                task.add_done_callback(self._responded)
            if self._tasks:
                await asyncio.wait(self._tasks)
            front.gate.check_open()
        except Exception as error:
            self.end(error)
        self.end(None)

    def _responded(self, task: asyncio.Task[None]) -> None:
        self._front.open_requests -= 1
        self._tasks.discard(task)
        self._room.release()
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self.end(error)

    async def _respond(
        self, data: bytes, earlier: asyncio.Event | None, turn: asyncio.Event
    ) -> None:
        part = _Streamed(self._send)
        try:
            reply = await _answer(self._front, self._rpc, data, part)
            last = codec.streamed(reply) if reply else b""
            del reply, data
        except Exception as error:
            if self._strict:
                raise
            last = codec.streamed_error(
                self._front.report(self._rpc, "ModelStreamInfer", error)[1], part.id
            )
        if last and not part.ordered:
            await self._write(last)
        if earlier:
            await earlier.wait()
        if part.ordered:
            await self._write(last)
        turn.set()

    async def _send(self, response: Pieces) -> None:
        # Unsent bytes stay counted when the request's deadline passes meanwhile.
        await asyncio.shield(self._write(codec.streamed(response)))

    async def _write(self, data: bytes) -> None:
        if not self._rpc.would_wait(data):
            return await self._rpc.write(data)
        slots = self._front.inference.slots
        slots.outside += len(data)
        try:
            async with asyncio.timeout(STALL_SECONDS + (self._rpc.unsent_bytes + len(data)) / MIB):
                await self._rpc.write(data)
        except TimeoutError:
            self.end(TimedOut("the client has stopped reading its responses"))
        finally:
            slots.outside -= len(data)
