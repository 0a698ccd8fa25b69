"""Replies as bytes. This is the one place where an error becomes HTTP."""

import math
from functools import lru_cache
from http import HTTPStatus

import msgspec

from ortserve.app.errors import Refused, RequestError, Unauthorized
from ortserve.app.ingress.http.requests import HttpRequest
from ortserve.app.ingress.http.routes import Route
from ortserve.app.protocol.events import event
from ortserve.app.protocol.exchange import JSON, Reply

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


@lru_cache
def opening(status: int, content_type: bytes) -> bytes:
    """The first lines of a reply's head."""
    line = b"HTTP/1.1 %d %s\r\n" % (status, HTTPStatus(status).phrase.encode())
    return line + b"content-type: %s\r\n" % content_type if content_type else line


def streaming_head(request: HttpRequest, content_type: bytes, headers: bytes, last: bool) -> bytes:
    """An HTTP/1.0 client, such as a proxy, knows no chunks, and reads until the connection ends."""
    chunked = b"transfer-encoding: chunked" + (b"\r\nconnection: close" if last else b"")
    framing = chunked if request.head.keep_alive else b"connection: close"
    # The second keeps nginx from holding the parts back.
    unbuffered = b"cache-control: no-cache\r\nx-accel-buffering: no"
    lines = (
        opening(200, content_type) + headers + request.head.reply_headers,
        unbuffered,
        request.id,
        framing,
    )
    return b"%s%s\r\nx-request-id: %s\r\n%s\r\n\r\n" % lines


def body_part(request: HttpRequest, data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data) if request.head.keep_alive else data


def streaming_end(request: HttpRequest, reply: Reply) -> bytes:
    """It is too late for an error's status, so its body becomes the last event."""
    error = b"" if reply.status == 200 else body_part(request, event(b"".join(reply.chunks)))
    return error + body_part(request, b"")


def error_reply(error: RequestError, route: Route) -> Reply:
    status, headers = error.status, b""
    text = str(error).encode(errors="backslashreplace").decode()
    if isinstance(error, Refused):
        headers += b"retry-after: %d\r\n" % max(1, math.ceil(min(error.retry_after, 3600)))
    elif isinstance(error, Unauthorized):
        headers += b'www-authenticate: Bearer realm="ortserve"\r\n'
    body: object = text
    if route.openai:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        kind = _OPENAI_TYPES.get(status, kind)
        body = {"message": text, "type": kind, "param": None, "code": error.code}
    return Reply([msgspec.json.encode({"error": body})], JSON, headers, status)
