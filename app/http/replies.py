"""Replies as bytes. This is the one place where an error becomes HTTP."""

import math
from collections.abc import Sequence
from http import HTTPStatus
from typing import NamedTuple

import msgspec

from app.errors import Refused, RequestError, Unauthorized
from app.http.routes import Route

STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}
_JSON = b"content-type: application/json\r\n"
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class Response(NamedTuple):
    status: int
    # Lines that end in CRLF. The connection adds the length and the request id.
    headers: bytes
    chunks: Sequence[bytes | memoryview]


def error_response(error: RequestError, route: Route) -> Response:
    status, headers = error.status, _JSON
    text = str(error).encode(errors="backslashreplace").decode()
    if isinstance(error, Refused):
        headers += b"retry-after: %d\r\n" % max(1, math.ceil(min(error.retry_after, 3600)))
    elif isinstance(error, Unauthorized):
        # A browser cannot send a bearer token by itself, but it can ask for a password.
        scheme = b"Basic" if route.path in (b"/", b"/docs") else b"Bearer"
        headers += b'www-authenticate: %s realm="ortserve"\r\n' % scheme
    body: object = text
    if route.openai:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        kind = _OPENAI_TYPES.get(status, kind)
        body = {"message": text, "type": kind, "param": None, "code": None}
    return Response(status, headers, [msgspec.json.encode({"error": body})])
