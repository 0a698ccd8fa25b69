"""Takes each RPC through the gate: its key, the wait for its message, and its status code."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from time import monotonic
from typing import Any, NoReturn, TypeAlias

from grpc import StatusCode

from ortserve.app import errors
from ortserve.app.errors import Invalid, RequestError, TimedOut, forget_frames
from ortserve.app.ingress.gate import Gate, report
from ortserve.app.ingress.grpc.core import Method, Rpc
from ortserve.app.settings import MIB

# gRPC does not tell how much of a message has come, so the whole of it has this long, or until
# its own deadline where that is later.
STALL_SECONDS = 10.0
LONGEST_UPLOAD_SECONDS = 600.0

# Triton's codes. The first class that fits decides.
_CODES: list[tuple[type[BaseException], StatusCode]] = [
    (errors.AlreadyExists, StatusCode.ALREADY_EXISTS),
    (errors.Cancelled, StatusCode.CANCELLED),
    (errors.Unknown, StatusCode.UNKNOWN),
    (errors.Invalid, StatusCode.INVALID_ARGUMENT),
    (errors.Unauthorized, StatusCode.UNAUTHENTICATED),
    (errors.NotFound, StatusCode.NOT_FOUND),
    (errors.TooLarge, StatusCode.RESOURCE_EXHAUSTED),
    (errors.Unimplemented, StatusCode.UNIMPLEMENTED),
    (errors.Forbidden, StatusCode.UNAVAILABLE),
    (errors.Refused, StatusCode.UNAVAILABLE),
    (errors.Unavailable, StatusCode.UNAVAILABLE),
    (errors.TimedOut, StatusCode.DEADLINE_EXCEEDED),
    (errors.Expired, StatusCode.DEADLINE_EXCEEDED),
    (asyncio.CancelledError, StatusCode.CANCELLED),
]

# Takes a call and its one message, and sees to it that the call ends.
Answer: TypeAlias = Callable[[Rpc, bytes], None]


def status_code(error: BaseException) -> StatusCode:
    return next((code for kind, code in _CODES if isinstance(error, kind)), StatusCode.INTERNAL)


class GrpcFront:
    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        # Inference requests that were taken, and whose replies gRPC has not been given yet.
        self.open_requests = 0
        self.calls = 0
        # The calls whose message has not come yet, and since when.
        self.receiving: dict[Rpc, float] = {}
        # Those that a task answers, which it keeps from being collected.
        self.running: dict[Rpc, asyncio.Task[bytes | None]] = {}
        # While the server drains, replies wait here.
        self.postponed: list[Callable[[], None]] | None = None
        # Streams take no more requests. It follows the gate, since clients hear of that later.
        self.closed = False

    def check_open(self) -> None:
        if self.closed:
            self.gate.check_open()

    def unary(self, answer: Answer, needs_key: bool = True) -> Method:
        is_open = not (needs_key and self.gate.settings.api_keys)

        def accept(rpc: Rpc) -> None:
            if is_open or self._has_key(rpc):
                self.receiving[rpc] = monotonic()
                rpc.receive(partial(self._received, rpc, answer))

        return accept

    def streaming(self, serve: Callable[[Rpc], Coroutine[Any, Any, None]]) -> Method:
        return lambda rpc: self.run(rpc, serve(rpc)) if self._has_key(rpc) else None

    def run(self, rpc: Rpc, work: Coroutine[Any, Any, bytes | None]) -> None:
        """Ends the call with what `work` returns or raises."""
        task = self.running[rpc] = asyncio.create_task(work)
        task.add_done_callback(partial(self._ran, rpc))
        rpc.watch(task.cancel)

    def fail(self, rpc: Rpc, error: BaseException) -> None:
        cancelled = isinstance(error, asyncio.CancelledError)
        rpc.finish(status_code(error), "" if cancelled else self.report(rpc, error))
        forget_frames(error)
        if task := self.running.get(rpc):
            task.cancel()

    def report(self, rpc: Rpc, error: BaseException) -> str:
        """Logs the error, and gives what the client may see of it."""
        what = f"{rpc.method} {status_code(error).name}"
        text = str(report(error, what, self.gate.request_id(rpc.headers)))
        # It travels percent-encoded in a trailer, and clients drop those of over 8 KiB.
        return text.encode(errors="backslashreplace")[:2000].decode(errors="ignore")

    async def end_stalled(self) -> NoReturn:
        """One sweep a second, which spares each call a timer."""
        while True:
            await asyncio.sleep(1)
            self._sweep()

    def _sweep(self) -> None:
        """Apart from the endless loop, whose variables would keep a call and its messages."""
        now = monotonic()
        for rpc, since in list(self.receiving.items()):
            patient = rpc.time_remaining() is not None and not self.gate.closed
            if now - since > (most := LONGEST_UPLOAD_SECONDS if patient else STALL_SECONDS):
                del self.receiving[rpc]
                advice = "a call with a later deadline gets until then"
                self.fail(
                    rpc, TimedOut(f"the message was not complete after {most:.0f} s; {advice}")
                )
        for rpc in list(self.running):
            allowed = STALL_SECONDS + rpc.unsent_bytes / MIB
            if rpc.is_backed_up() and now - rpc.sending_since > allowed:
                self.fail(rpc, TimedOut("the client has stopped reading its responses"))

    def _has_key(self, rpc: Rpc) -> bool:
        try:
            self.gate.check_key(rpc.headers.get(b"authorization", b""))
        except RequestError as error:
            self.fail(rpc, error)
            return False
        return True

    def _received(self, rpc: Rpc, answer: Answer, data: bytes | None) -> None:
        if self.receiving.pop(rpc, None) is None:
            return
        if data is None:
            self.fail(rpc, Invalid("the call ended with no complete message"))
        else:
            answer(rpc, data)

    def _ran(self, rpc: Rpc, task: asyncio.Task[bytes | None]) -> None:
        del self.running[rpc]
        try:
            rpc.finish(StatusCode.OK, "", task.result())
        except BaseException as error:
            self.fail(rpc, error)
