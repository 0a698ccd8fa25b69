"""Calls an ASGI application with a whole request, and collects its whole reply."""

import asyncio
from urllib.parse import unquote

from starlette.types import ASGIApp, Message

from ortserve.app.ingress.http.requests import HttpRequest
from ortserve.app.protocol.exchange import Reply


async def call_asgi(app: ASGIApp, http: HttpRequest) -> Reply:
    head, route = http.head, http.head.route
    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        # The connection leaves the body out of the reply to a HEAD.
        "method": "GET" if head.method == b"HEAD" else head.method.decode(),
        "scheme": "http",
        "root_path": "",
        "path": unquote(route.path),
        "raw_path": route.path,
        "query_string": route.query,
        "headers": list(head.headers.items()),
    }
    inbox = asyncio.Queue[Message]()
    inbox.put_nowait({"type": "http.request", "body": bytes(http.body)})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    await app(scope, inbox.get, send)
    start, *parts = sent
    headers = (b"%s: %s\r\n" % (k, v) for k, v in start["headers"] if k != b"content-length")
    return Reply([part.get("body", b"") for part in parts], b"", b"".join(headers), start["status"])
