"""The front door of both transports: the key, draining, a call's headers, and how it ended.

Headers are given by lower-case name, and gRPC's metadata count as headers.
"""

import asyncio
import hmac
import logging
import os
import re
from itertools import count
from time import monotonic
from typing import TypeAlias

from ortserve.app.errors import Failed, Invalid, RequestError, Unauthorized, Unavailable
from ortserve.app.inference.call import Call
from ortserve.app.inference.client import Inference
from ortserve.app.inference.tracing import start_tracing
from ortserve.app.ingress.control import Control
from ortserve.app.protocol.wording import quoted
from ortserve.app.settings import MIB, Settings
from ortserve.workers.ipc.logs import log

# Of a request that runs no model: it holds a few keys and a config at most.
CONTROL_BYTES = MIB
_REQUEST_ID = re.compile(rb"[!-~]{1,128}")
# Overload would flood the log, and the metrics count it.
_LEVELS = {429: logging.DEBUG, 503: logging.DEBUG, 504: logging.DEBUG, 500: logging.ERROR}

Headers: TypeAlias = dict[bytes, bytes]


class Gate:
    def __init__(self, settings: Settings, inference: Inference) -> None:
        self.settings = settings
        self.inference = inference
        self.control = Control(inference, settings.allow_model_control)
        self._keys = [key.encode() for key in settings.api_keys]
        # While the server drains: first clients are asked to go elsewhere, then new requests
        # are turned away.
        self.closing = False
        self.closed = False
        self.ids = map((os.urandom(6).hex().encode() + b"-%d").__mod__, count(1))
        self.log_all = log.isEnabledFor(logging.DEBUG)
        self.tracing = start_tracing(announce=inference.index == 0)

    def close(self) -> None:
        self.inference.send_tally()
        if self.tracing is not None:
            self.tracing.close()

    def request_id(self, headers: Headers) -> bytes:
        given = headers.get(b"x-request-id")
        return given if given and _REQUEST_ID.fullmatch(given) else next(self.ids)

    def check_key(self, authorization: bytes) -> None:
        if self._keys:
            scheme, _, token = authorization.strip().partition(b" ")
            # A sum, so that the time does not tell which key matched.
            matches = sum(hmac.compare_digest(token.strip(), key) for key in self._keys)
            if not matches or scheme.lower() != b"bearer":
                raise Unauthorized(
                    "the API key is missing or wrong: send 'authorization: Bearer KEY'"
                )

    def check_open(self) -> None:
        if self.closed:
            raise Unavailable("the server is shutting down")

    def check_serving(self) -> None:
        if self.inference.refusing:
            raise Unavailable(self.inference.problem)

    def open_call(self, timeout: float, body_bytes: int, deadline_advice: str) -> Call:
        """`timeout` is in seconds, where the request states one, and is otherwise 0."""
        now, default = monotonic(), 0.0 if timeout > 0 else self.settings.deadline
        deadline = now + (default or timeout)
        return Call(self.inference, now, deadline, deadline_advice, body_bytes, 0, default)

    async def give_notice(self) -> None:
        """Returns once new requests are turned away."""
        self.closing = True
        await asyncio.sleep(self.settings.shutdown_delay)
        self.closed = True


def read_headers(call: Call, headers: Headers) -> None:
    call.version = headers.get(b"x-model-version", b"").strip().decode("latin-1") or None
    if (given := headers.get(b"x-priority")) is not None:
        if not (given.strip().isdigit() and len(given) <= 20):
            came = quoted(given.decode("latin-1"))
            raise Invalid(f"X-Priority: expected a whole number, 1 the most urgent, got {came}")
        call.priority = int(given)


def log_request(level: int, what: str, detail: object, id: bytes) -> None:
    log.log(level, "%s: %s", what, detail, extra={"request_id": id.decode()})


def log_answer(call: Call, what: str, id: bytes) -> None:
    log_request(logging.DEBUG, what, f"{(monotonic() - call.started) * 1e3:.1f} ms", id)


def report(error: BaseException, what: str, id: bytes) -> RequestError:
    """Logs why a request failed, and returns what its client may be told."""
    if isinstance(error, RequestError):
        log_request(_LEVELS.get(error.status, logging.INFO), what, str(error), id)
        return error
    log.error("a request failed", exc_info=error, extra={"request_id": id.decode()})
    return Failed("internal error; the server's log has the cause")
