"""What every RPC goes through: the key, the wait for its message, and errors as status codes."""

import asyncio
import logging
import os
from itertools import count
from typing import Any, NoReturn

from grpc import StatusCode

from ortserve.app import errors
from ortserve.app.errors import Failed, Invalid, RequestError, TimedOut, Unauthorized
from ortserve.app.inference.client import Inference
from ortserve.app.inference.gate import Gate
from ortserve.app.inference.tracing import Tracing
from ortserve.app.ingress.grpc.core import Aborted, Rpc
from ortserve.workers.ipc.logs import log

# gRPC does not tell how much of a message has come, so the whole of it has this long, or until
# its own deadline where that is later.
STALL_SECONDS = 10.0
LONGEST_UPLOAD_SECONDS = 600.0

# Triton's codes. The first class that fits decides.
_CODES: list[tuple[type[RequestError], StatusCode]] = [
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
]
# Overload would flood the log, and the metrics count it.
_LEVELS = {429: logging.DEBUG, 503: logging.DEBUG, 504: logging.DEBUG, 500: logging.ERROR}


def status_code(error: RequestError) -> StatusCode:
    return next((code for kind, code in _CODES if isinstance(error, kind)), StatusCode.INTERNAL)


class Front:
    def __init__(self, inference: Inference, gate: Gate, tracing: Tracing | None) -> None:
        self.inference = inference
        self.gate = gate
        self.tracing = tracing
        # Requests that were taken, and whose replies gRPC has not been given yet.
        self.open_requests = 0
        self.calls = 0
        # While the server drains, replies wait for this.
        self.released: asyncio.Event | None = None
        self.log_all = log.isEnabledFor(logging.DEBUG)
        self._ids = map(f"{os.urandom(6).hex()}-{{}}".format, count(1))
        # For each task that waits for its message: its call, and the seconds it has waited.
        self._receiving: dict[asyncio.Task[Any], list[Any]] = {}

    def check_key(self, rpc: Rpc) -> None:
        if self.gate.secured:
            scheme, _, token = rpc.metadata.get("authorization", "").strip().partition(" ")
            if not (self.gate.accepts(token.strip().encode()) and scheme.lower() == "bearer"):
                raise Unauthorized(
                    "the API key is missing or wrong: send the metadata 'authorization: Bearer KEY'"
                )

    def request_id(self, rpc: Rpc) -> str:
        return rpc.metadata.get("x-request-id", "")[:128] or next(self._ids)

    async def receive(self, rpc: Rpc) -> bytes:
        """The one message of a unary method."""
        task = asyncio.current_task()
        assert task
        waiting: list[Any] = [rpc, 0]
        self._receiving[task] = waiting
        try:
            data = await rpc.read()
        except asyncio.CancelledError:
            if task in self._receiving:
                raise
            task.uncancel()
            raise TimedOut(
                f"the message was not complete after {waiting[1] - 1} s; "
                "a call with a later deadline gets until then"
            ) from None
        finally:
            self._receiving.pop(task, None)
        if data is None:
            raise Invalid("the call ended with no complete message")
        return data

    async def end_stalled(self) -> NoReturn:
        """One sweep a second, which spares each call a timer."""
        while True:
            await asyncio.sleep(1)
            for task, waiting in list(self._receiving.items()):
                waiting[1] += 1
                patient = waiting[0].time_remaining() is not None and not self.gate.closed
                if waiting[1] > (LONGEST_UPLOAD_SECONDS if patient else STALL_SECONDS):
                    del self._receiving[task]
                    task.cancel()

    def report(self, rpc: Rpc, method: str, error: Exception) -> tuple[StatusCode, str]:
        """Logs the error, and gives what the client may see of it."""
        extra = {"request_id": self.request_id(rpc)}
        if not isinstance(error, RequestError):
            log.error("a request failed", exc_info=error, extra=extra)
            error = Failed("internal error; the server's log has the cause")
        code = status_code(error)
        log.log(
            _LEVELS.get(error.status, logging.INFO),
            "%s %s: %s",
            method,
            code.name,
            error,
            extra=extra,
        )
        # It travels percent-encoded in a trailer, and clients drop those of over 8 KiB.
        return code, str(error).encode(errors="backslashreplace")[:2000].decode(errors="ignore")

    def aborted(self, rpc: Rpc, method: str, error: Exception) -> Aborted:
        code, text = self.report(rpc, method, error)
        # These frames may be in a cycle, and would hold the request's slots.
        error.__traceback__ = None
        return Aborted(code, text)
