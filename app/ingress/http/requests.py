"""A request as it came off the wire."""

import math
from typing import Protocol

from msgspec import Struct

from ortserve.app.errors import Invalid, RequestError
from ortserve.app.ingress.http.coding import chosen_coding
from ortserve.app.ingress.http.routes import Route
from ortserve.app.protocol.exchange import Handler

_OF_THE_CALL = frozenset([b"x-model-version", b"x-priority"])


class Head(Struct, gc=False):
    """A client sends the same few again and again, so many requests may share one."""

    method: bytes
    route: Route
    # By lower-case name.
    headers: dict[bytes, bytes]
    keep_alive: bool
    # None where the request is for the FastAPI application.
    handler: Handler | None = None
    # Of the body, where it is declared.
    length: int = 0
    # In seconds, from X-Deadline-Ms. 0 where there is none, and NaN where it is no use.
    timeout: float = 0.0
    # Its body or its reply is compressed, it has a version or a priority, or a header is wrong.
    unusual: bool = False
    # Header lines that any reply to it carries.
    reply_headers: bytes = b""

    def check(self) -> None:
        if math.isnan(self.timeout):
            came = self.headers[b"x-deadline-ms"][:40].decode("latin-1")
            raise Invalid(
                f"X-Deadline-Ms: expected a positive number of milliseconds, got '{came}'"
            )


class PartWriter(Protocol):
    async def write_part(
        self, request: "HttpRequest", content_type: bytes, headers: bytes, data: bytes
    ) -> None: ...


class HttpRequest(Struct, gc=False):
    connection: PartWriter
    head: Head
    id: bytes
    body: bytes | memoryview = b""
    # What was wrong before the body had even arrived. The connection then closes.
    error: RequestError | None = None
    # The content type of its reply, once the head has been sent and the body goes out in parts.
    streaming: bytes = b""

    async def write(self, content_type: bytes, headers: bytes, data: bytes) -> None:
        await self.connection.write_part(self, content_type, headers, data)


def read_head(method: bytes, route: Route, headers: dict[bytes, bytes], keep_alive: bool) -> Head:
    timeout = _seconds(headers[b"x-deadline-ms"]) if b"x-deadline-ms" in headers else 0.0
    accepted = headers.get(b"accept-encoding")
    coded = b"content-encoding" in headers or bool(accepted and chosen_coding(accepted))
    handler = route.handler if method == b"POST" else None
    length = int(headers.get(b"content-length", 0))
    unusual = coded or math.isnan(timeout) or not _OF_THE_CALL.isdisjoint(headers)
    return Head(method, route, headers, keep_alive, handler, length, timeout, unusual)


def _seconds(milliseconds: bytes) -> float:
    try:
        number = float(milliseconds)
    except ValueError:
        return math.nan
    return max(number / 1e3, math.ulp(0)) if 0 < number < math.inf else math.nan
