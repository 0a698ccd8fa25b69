"""What every request goes through, whatever its route: the key, the limits, the deadline."""

import asyncio
import base64
import binascii
import hmac
import logging
import math
import os
import re
from itertools import count
from time import monotonic

from starlette.types import ASGIApp

from app.errors import Failed, Invalid, RequestError, TooLarge, Unauthorized, Unavailable
from app.http import coding
from app.http.asgi import call_asgi
from app.http.incoming import Incoming
from app.http.replies import Response, error_response
from app.http.tracing import start_tracing
from app.inference.client import Inference
from app.inference.slots import Full
from app.protocol.exchange import Handler, Request
from app.settings import MIB, Settings, size_text
from workers.arena import ALIGNMENT
from workers.logs import log

# The control routes take a few keys and a config at most.
CONTROL_BODY_BYTES = MIB
_REQUEST_ID = re.compile(rb"[!-~]{1,128}")


class Front:
    def __init__(self, settings: Settings, inference: Inference, control: ASGIApp) -> None:
        self.inference = inference
        # While the server drains: first each connection is closed after its reply, then new
        # requests are turned away.
        self.closing = False
        self.closed = False
        self.settings = settings
        self._control = control
        self._key = None if settings.api_key is None else settings.api_key.encode()
        self._id_prefix = os.urandom(6).hex().encode()
        self._ids = count(1)
        self._log_all = log.isEnabledFor(logging.DEBUG)
        self._tracing = start_tracing(announce=inference.index == 0)
        # Whether every request is logged or traced.
        self.follows_each = self._log_all or self._tracing is not None

    def close(self) -> None:
        self.inference.send_tally()
        if self._tracing is not None:
            self._tracing.close()

    def request_id(self, given: bytes | None) -> bytes:
        if given and _REQUEST_ID.fullmatch(given):
            return given
        return b"%s-%d" % (self._id_prefix, next(self._ids))

    def admit(self, incoming: Incoming, length: int) -> None:
        """Raises for whatever can be told from the head alone."""
        if self._key is not None and not incoming.route.health:
            _check_key(incoming, self._key)
        if length > CONTROL_BODY_BYTES or length > self.settings.max_body:
            self.check_length(incoming, length)
        if self.closed and incoming.route.handler:
            raise Unavailable("the server is shutting down")

    def body_limit(self, incoming: Incoming) -> int:
        most = self.settings.max_body
        return most if incoming.route.handler else min(most, CONTROL_BODY_BYTES)

    def check_length(self, incoming: Incoming, length: int) -> None:
        if length > (limit := self.body_limit(incoming)):
            whose = self._whose(limit)
            raise TooLarge(f"the body of {size_text(length)} is over {whose}, {size_text(limit)}")

    def _whose(self, limit: int) -> str:
        return "--max-body" if limit == self.settings.max_body else "this route's limit"

    def allocate_body(self, incoming: Incoming, length: int) -> memoryview:
        """Room in the arena, placed so that the tensors after the JSON are aligned."""
        declared = incoming.headers.get(b"inference-header-content-length", b"").strip()
        shift = -int(declared) % ALIGNMENT if declared.isdigit() and len(declared) < 20 else 0
        return self.inference.slots.allocate(shift + length).data[shift : shift + length]

    async def respond(self, incoming: Incoming) -> Response:
        started = monotonic() if self._log_all else 0.0
        route = incoming.route
        try:
            if route.handler and incoming.method == b"POST":
                response = await self._infer(route.handler, incoming)
            else:
                await self._unpack(incoming)
                response = await call_asgi(self._control, incoming)
        except RequestError as error:
            return refusal(incoming, error)
        except Exception:
            log.exception("a request failed", extra={"request_id": incoming.id.decode()})
            return error_response(Failed("internal error; the server's log has the cause"), route)
        if self._log_all:
            _log(
                incoming, logging.DEBUG, response.status, f"{(monotonic() - started) * 1e3:.1f} ms"
            )
        return response

    async def _infer(self, handler: Handler, incoming: Incoming) -> Response:
        inference, headers, route = self.inference, incoming.headers, incoming.route
        timeout = self.settings.deadline
        if b"x-deadline-ms" in headers:
            try:
                timeout = read_deadline(headers[b"x-deadline-ms"])
            except Invalid as error:
                incoming.error = incoming.error or error
        call = inference.call(timeout, incoming.started)
        with call if self._tracing is None else self._tracing.around(call, incoming):
            if incoming.error or inference.refusing or b"content-encoding" in headers:
                call.count_under(route.model, route.version)
                await self._unpack(incoming)
                if inference.refusing:
                    raise Unavailable(inference.problem)
            request = Request(route.model, route.version, headers, incoming.body, call)
            try:
                reply = await handler(request)
            except Full as full:
                # Where its own body is what is in the way, retrying would not help.
                inference.slots.check_size(len(incoming.body) + full.needed)
                raise
            lines = b"content-type: %s\r\n%s" % (reply.content_type, reply.headers)
            accepted = headers.get(b"accept-encoding")
            if accepted and (chosen := coding.chosen_coding(accepted)):
                chunks = await asyncio.to_thread(coding.deflate, reply.chunks, chosen)
                return Response(200, lines + b"content-encoding: %s\r\n" % chosen, chunks)
            return Response(200, lines, reply.chunks)

    async def _unpack(self, incoming: Incoming) -> None:
        """Raise what the connection found wrong, or else decompress the body."""
        if incoming.error:
            raise incoming.error
        name = incoming.headers.get(b"content-encoding", b"").strip().lower()
        if name in (b"", b"identity"):
            return
        coding.check_coding(name)
        packed, limit = incoming.body, self.body_limit(incoming)
        size = await asyncio.to_thread(
            coding.inflated_size, packed, name, limit, self._whose(limit)
        )
        body = self.allocate_body(incoming, size)

        def fill() -> None:
            end = 0
            for chunk in coding.inflate(packed, name):
                body[end : end + len(chunk)] = chunk
                end += len(chunk)

        await asyncio.to_thread(fill)
        incoming.body = body


# Overload would flood the log, and the metrics count it.
_LEVELS = {429: logging.DEBUG, 503: logging.DEBUG, 504: logging.DEBUG, 500: logging.ERROR}


def refusal(incoming: Incoming, error: RequestError) -> Response:
    _log(incoming, _LEVELS.get(error.status, logging.INFO), error.status, str(error))
    return error_response(error, incoming.route)


def _log(incoming: Incoming, level: int, status: int, detail: str) -> None:
    if log.isEnabledFor(level):
        target = (incoming.method + b" " + incoming.route.path[:200]).decode("latin-1")
        log.log(
            level, "%s %d: %s", target, status, detail, extra={"request_id": incoming.id.decode()}
        )


def read_deadline(header: bytes) -> float:
    try:
        milliseconds = float(header)
    except ValueError:
        milliseconds = math.nan
    if not 0 < milliseconds < math.inf:
        came = header[:40].decode("latin-1")
        raise Invalid(f"X-Deadline-Ms: expected a positive number of milliseconds, got '{came}'")
    return milliseconds / 1e3


def _check_key(incoming: Incoming, key: bytes) -> None:
    scheme, _, token = incoming.headers.get(b"authorization", b"").strip().partition(b" ")
    scheme, token = scheme.lower(), token.strip()
    # A browser repeats a password for any site's request, so it opens nothing but reading.
    if scheme == b"basic" and incoming.method == b"GET":
        try:
            scheme, token = b"bearer", base64.b64decode(token).partition(b":")[2]
        except binascii.Error:
            token = b""
    if not (hmac.compare_digest(token, key) and scheme == b"bearer"):
        raise Unauthorized("the API key is missing or wrong: send 'Authorization: Bearer KEY'")
