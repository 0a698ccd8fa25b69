"""Takes each HTTP request through the gate to its handler: its limits, its codings, its reply."""

import asyncio
import base64
import binascii
import contextlib
import logging
import math
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import TypeAlias

from starlette.types import ASGIApp

from ortserve.app.errors import RequestError, TooLarge
from ortserve.app.inference.call import Call
from ortserve.app.inference.tracing import Tracing
from ortserve.app.ingress.gate import (
    CONTROL_BYTES,
    Gate,
    log_answer,
    log_request,
    read_headers,
    report,
)
from ortserve.app.ingress.http import coding, origins
from ortserve.app.ingress.http.asgi import call_asgi
from ortserve.app.ingress.http.page import is_public
from ortserve.app.ingress.http.replies import error_reply
from ortserve.app.ingress.http.requests import Head, HttpRequest
from ortserve.app.protocol.exchange import Handler, Reply, Request
from ortserve.app.protocol.footprint import COUNTED_BYTES, hold_objects
from ortserve.app.protocol.infer import infer
from ortserve.app.protocol.multipart import is_multipart
from ortserve.app.protocol.rows import predict
from ortserve.app.settings import size_text
from ortserve.workers.ipc.arena import ALIGNMENT

_DEADLINE_ADVICE = "; X-Deadline-Ms sets another"
# Their JSON becomes tensors, which take far less memory than Python's objects.
_COUNT_THEIR_OWN = (infer, predict)

# Takes a request and its reply, or None where it was cancelled.
Send: TypeAlias = Callable[[HttpRequest, Reply | None], None]


class Front:
    def __init__(self, gate: Gate, control: ASGIApp) -> None:
        self.gate = gate
        self.inference = gate.inference
        self.settings = gate.settings
        self._control = control

    def admit(self, head: Head) -> None:
        """Raises for whatever can be told from the head alone."""
        if allowed := self.settings.allow_origins:
            head.reply_headers = origins.origin_headers(head, allowed)
        if self.settings.api_keys and not _needs_no_key(head):
            self.gate.check_key(_authorization(head))
        self.check_length(head, head.length)
        if head.route.handler:
            self.gate.check_open()

    def _body_limit(self, head: Head) -> int:
        most = self.settings.max_body
        return most if head.route.handler else min(most, CONTROL_BYTES)

    def check_length(self, head: Head, length: int) -> None:
        if length > (limit := self._body_limit(head)):
            whose = self._whose(limit)
            raise TooLarge(f"the body of {size_text(length)} is over {whose}, {size_text(limit)}")

    def _whose(self, limit: int) -> str:
        return "--max-body" if limit == self.settings.max_body else "this route's limit"

    def allocate_body(self, head: Head, length: int) -> memoryview:
        """Space in the arena, placed so that the tensors after the JSON are aligned."""
        declared = head.headers.get(b"inference-header-content-length", b"").strip()
        shift = -int(declared) % ALIGNMENT if declared.isdigit() and len(declared) < 20 else 0
        return self.inference.slots.allocate(shift + length).data[shift : shift + length]

    def start(self, http: HttpRequest, send: Send) -> Call | None:
        """Calls `send` exactly once. Returns None if it has done so already."""
        head, inference = http.head, self.inference
        handler, route, size = head.handler, head.route, len(http.body)
        call = self.gate.open_call(head.timeout if handler else math.inf, size, _DEADLINE_ADVICE)
        request = Request(route.model, route.version, head.headers, http.body, call, http)
        if handler is None:
            work = self._call_control(http)
        elif head.unusual or http.error or inference.refusing or size > COUNTED_BYTES:
            work = self._with_codings(handler, http, request)
        elif inference.loads_on_demand:
            work = call.when_loaded(partial(handler, request))
        else:
            work = handler(request)
        return call if call.run(work, partial(self._ended, http, send, call)) else None

    async def _with_codings(self, handler: Handler, http: HttpRequest, request: Request) -> Reply:
        try:
            read_headers(request.call, request.headers)
        finally:
            request.call.count_under(request.model, request.version)
        await self._unpack(http)
        http.head.check()
        self.gate.check_serving()
        request.body, request.call.body_bytes = http.body, len(http.body)
        if is_multipart(request.headers.get(b"content-type", b"")):
            request.call.hold(len(request.body))  # Its parts are copies.
        elif handler not in _COUNT_THEIR_OWN:
            await hold_objects(request.call, request.body)
        reply = await request.call.when_loaded(partial(handler, request))
        if chosen := coding.chosen_coding(request.headers.get(b"accept-encoding", b"")):
            reply.chunks = await asyncio.to_thread(coding.deflate, reply.chunks, chosen)
            reply.headers += b"content-encoding: %s\r\n" % chosen
        return reply

    async def _call_control(self, http: HttpRequest) -> Reply:
        await asyncio.sleep(0)  # FastAPI needs a task.
        try:
            await self._unpack(http)
        except RequestError as error:
            reply = _failure(http, error.with_traceback(None))
        else:
            asks = origins.is_preflight(http.head)
            reply = (
                origins.preflight_reply(http.head) if asks else await call_asgi(self._control, http)
            )
        if (status := reply.status) >= 400 and http.head.method == b"POST":
            # It may have been meant for a model, as with a mistyped path.
            log_request(logging.INFO, _what(http, status), HTTPStatus(status).phrase, http.id)
            self.inference.accounts.record_status(
                "", status, "failed" if status >= 500 else "invalid"
            )
        return reply

    def _ended(
        self, http: HttpRequest, send: Send, call: Call, reply: Reply, error: BaseException | None
    ) -> None:
        if self.gate.tracing and http.head.handler:
            _trace(self.gate.tracing, call, http, error)
        if isinstance(error, asyncio.CancelledError):
            return send(http, None)
        if error:
            reply = _failure(http, error)
        elif self.gate.log_all:
            log_answer(call, _what(http, reply.status), http.id)
        if call.label:
            reply.headers += call.label.version_header
        return send(http, reply)

    async def _unpack(self, http: HttpRequest) -> None:
        """Raise what the connection found wrong, or else decompress the body."""
        if http.error:
            raise http.error
        name = http.head.headers.get(b"content-encoding", b"").strip().lower()
        if name in (b"", b"identity"):
            return
        coding.check_coding(name)
        packed, limit = http.body, self._body_limit(http.head)
        size = await asyncio.to_thread(
            coding.inflated_size, packed, name, limit, self._whose(limit)
        )
        body = self.allocate_body(http.head, size)

        def fill() -> None:
            end = 0
            for chunk in coding.inflate(packed, name):
                body[end : end + len(chunk)] = chunk
                end += len(chunk)

        await asyncio.to_thread(fill)
        http.body = body


def _needs_no_key(head: Head) -> bool:
    return head.route.health or is_public(head) or origins.is_preflight(head)


def _authorization(head: Head) -> bytes:
    given = head.headers.get(b"authorization", b"").strip()
    # A browser repeats a password for any site's request, so it opens nothing but reading.
    if given[:6].lower() == b"basic " and head.method == b"GET":
        with contextlib.suppress(binascii.Error):
            return b"Bearer " + base64.b64decode(given[6:]).partition(b":")[2]
    return given


def _failure(http: HttpRequest, error: BaseException) -> Reply:
    what = _what(http, error.status if isinstance(error, RequestError) else 500)
    return error_reply(report(error, what, http.id), http.head.route)


def _trace(tracing: Tracing, call: Call, http: HttpRequest, error: BaseException | None) -> None:
    route = http.head.route
    facts: dict[str, str | int] = {
        "http.request.method": "POST",
        "http.route": route.template,
        "url.path": route.path[:200].decode("latin-1"),
        "ortserve.request_id": http.id.decode(),
    }
    if not isinstance(error, asyncio.CancelledError):
        failure = error.status if isinstance(error, RequestError) else 500
        facts["http.response.status_code"] = failure if error else 200
    tracing.record(call, f"POST {route.template}", facts, http.head.headers, error)


def _what(http: HttpRequest, status: int) -> str:
    return (b"%s %s %d" % (http.head.method, http.head.route.path[:200], status)).decode("latin-1")
