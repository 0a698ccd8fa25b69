"""ModelInfer and ModelStreamInfer."""

import asyncio
import contextlib
from collections import deque
from functools import partial
from typing import Any, TypeAlias

from grpc import StatusCode
from msgspec import Struct

from ortserve.app.errors import Expired, Unavailable
from ortserve.app.inference.call import Call
from ortserve.app.inference.slots import Lease
from ortserve.app.ingress.gate import Gate, log_answer, read_headers
from ortserve.app.ingress.grpc import codec
from ortserve.app.ingress.grpc.core import Rpc
from ortserve.app.ingress.grpc.front import GrpcFront, status_code
from ortserve.app.ingress.grpc.wire import Parted
from ortserve.app.protocol.capabilities import is_decoupled
from ortserve.app.protocol.footprint import COUNTED_BYTES
from ortserve.app.protocol.infer import check_has_tensors, prepare_inputs

SERVICE = "inference.GRPCInferenceService"
# Of one stream. With this many unanswered, it is not read any further.
STREAM_REQUESTS = 256
# gRPC ends a call at its deadline by cancelling it, on a clock that rounds to milliseconds.
_DEADLINE_SLACK = 0.01
_DEADLINE_ADVICE = "; the call's deadline or the parameter timeout sets another"

Pieces: TypeAlias = list[bytes | memoryview]


class _Streamed(Struct, eq=False):
    """One request of a stream."""

    stream: "InferStream"
    call: Call
    ordered: bool = True
    # Once it has ended: what is to be sent after those before it.
    last: bytes | None = None
    lease: Lease | None = None


def model_infer(front: GrpcFront, rpc: Rpc, data: bytes) -> None:
    front.open_requests += 1
    front.calls += 1
    call = front.gate.open_call(rpc.time_remaining() or 0.0, len(data), _DEADLINE_ADVICE)
    if call.run(_answer(front.gate, rpc, call, data, None), partial(_ended, front, rpc, call)):
        rpc.watch(partial(_hang_up, rpc, call))


def _hang_up(rpc: Rpc, call: Call) -> None:
    call.cancel(expired=(rpc.time_remaining() or 1) < _DEADLINE_SLACK)


def _ended(
    front: GrpcFront, rpc: Rpc, call: Call, reply: Pieces, error: BaseException | None
) -> None:
    front.open_requests -= 1
    if error := _recorded(front.gate, rpc, call, error):
        front.fail(rpc, error)
    elif front.postponed is None:
        rpc.finish(StatusCode.OK, "", b"".join(reply))
    else:
        front.postponed.append(finish := partial(rpc.finish, StatusCode.OK, "", b"".join(reply)))
        if remaining := rpc.time_remaining():
            call.inference.loop.call_later(remaining / 2, finish)


async def _answer(gate: Gate, rpc: Rpc, call: Call, data: bytes, part: _Streamed | None) -> Pieces:
    """One request's response. A decoupled model's have been sent instead."""
    lease = Lease(gate.inference.slots, len(data)) if len(data) > COUNTED_BYTES else None
    try:
        request, parted = codec.parse_infer(call, data)
        call.id = request.id
        read_headers(call, rpc.headers)
        return await call.when_loaded(partial(_infer, gate, call, request, parted, part))
    finally:
        if lease:
            lease.release()


async def _infer(
    gate: Gate, call: Call, request: Any, parted: Parted | None, part: _Streamed | None
) -> Pieces:
    model = call.model(request.model_name, request.model_version or None)
    if part:
        part.ordered = not is_decoupled(model.task)
        part.stream.front.check_open()
    gate.check_serving()
    if call.body_bytes > COUNTED_BYTES:
        call.hold(0)  # Its message counts already, and may have been one too many.
    check_has_tensors(model)
    id = call.id
    if request.parameters:
        call.parameters = given = codec.read_parameters(request.parameters)
        if timeout := codec.whole_number(given, "timeout"):
            call.set_timeout(timeout / 1e6)
        call.priority = codec.whole_number(given, "priority") or call.priority
    call.refuse_if_hopeless(model)
    wanted = codec.read_wanted(request, model)
    inputs = await codec.read_inputs(call, request, parted, model)
    rows = prepare_inputs(inputs, model)
    reply: Pieces = []
    if part and is_decoupled(model.task):
        await asyncio.sleep(0)  # Gives the call a task, which its model's code may need.
        mark_end = (call.parameters or {}).get("triton_enable_empty_final_response")
        responses = model.task.stream(call, model, inputs, tuple(wanted))
        async with contextlib.aclosing(responses):
            async for outputs, parameters, final in responses:
                if outputs or (final and mark_end):
                    parameters = {**parameters, "triton_final_response": final}
                    await part.stream.send(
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


def _recorded(
    gate: Gate, rpc: Rpc, call: Call, error: BaseException | None
) -> BaseException | None:
    """Logs and traces a request that has ended. Returns the error that its client is to get."""
    if gate.log_all and not error:
        log_answer(call, f"{rpc.method} OK", gate.request_id(rpc.headers))
    if gate.tracing:
        facts = {
            "rpc.system": "grpc",
            "rpc.service": SERVICE,
            "rpc.method": rpc.method,
            "rpc.grpc.status_code": (status_code(error) if error else StatusCode.OK).value[0],
            "ortserve.request_id": gate.request_id(rpc.headers).decode(),
        }
        gate.tracing.record(call, f"{SERVICE}/{rpc.method}", facts, rpc.headers, error)
    # Triton knows its own timeouts as a queue's, and gives them that code.
    if isinstance(error, Expired) and call.has_models_timeout:
        return Unavailable(str(error))
    return error


class InferStream:
    """Requests run at once. As on Triton, their responses keep their order unless decoupled."""

    def __init__(self, front: GrpcFront, rpc: Rpc) -> None:
        self.front = front
        self._rpc = rpc
        self._slots = front.gate.inference.slots
        self._open: deque[_Streamed] = deque()
        self._changed = asyncio.Event()
        # With this, the first error ends the stream with its status.
        self._strict = rpc.headers.get(b"triton_grpc_error") == b"true"
        rpc.on_sent = self._write_ready

    async def serve(self) -> None:
        front, rpc = self.front, self._rpc
        try:
            while not front.closed and (data := await rpc.read()) is not None:
                self._start(data)
                del data
                while len(self._open) >= STREAM_REQUESTS or self._takes_too_much():
                    await self._change()
            while self._open:
                await self._change()
            front.check_open()
        finally:
            left, self._open = self._open, deque()
            self.front.open_requests -= len(left)
            for part in left:
                if part.last is None:
                    _hang_up(rpc, part.call)

    async def send(self, response: Pieces) -> None:
        """One response of a decoupled model. It returns once the client has room for more."""
        self._rpc.write(codec.streamed(response))
        while self._rpc.is_backed_up():
            await self._change()

    def _takes_too_much(self) -> bool:
        """A client that reads slowly leaves half of the memory to the others."""
        return self._rpc.is_backed_up() and self._slots.held() > self._slots.arena.size // 2

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _start(self, data: bytes) -> None:
        gate, rpc = self.front.gate, self._rpc
        call = gate.open_call(rpc.time_remaining() or 0.0, len(data), _DEADLINE_ADVICE)
        self._open.append(part := _Streamed(self, call))
        self.front.open_requests += 1
        call.run(_answer(gate, rpc, call, data, part), partial(self._ended, part))

    def _ended(self, part: _Streamed, reply: Pieces, error: BaseException | None) -> None:
        front, rpc, part.last = self.front, self._rpc, b""
        error = _recorded(front.gate, rpc, part.call, error)
        if error and (self._strict or isinstance(error, asyncio.CancelledError)):
            front.fail(rpc, error)
        elif error:
            part.last = codec.streamed_error(front.report(rpc, error), part.call.id)
        elif reply:
            part.last = codec.streamed(reply)
        if part.last and not part.ordered:
            rpc.write(part.last)
            part.last = b""
        if len(part.last) > COUNTED_BYTES:
            part.lease = Lease(self._slots, len(part.last))
        self._write_ready()

    def _write_ready(self) -> None:
        rpc, parts = self._rpc, self._open
        while parts and parts[0].last is not None and not rpc.is_backed_up():
            self.front.open_requests -= 1
            if last := parts.popleft().last:
                rpc.write(last)
        self._changed.set()
