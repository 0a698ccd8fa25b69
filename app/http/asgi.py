"""Calls an ASGI application with a whole request, and collects its whole reply."""

import asyncio
from urllib.parse import unquote

from starlette.types import ASGIApp, Message

from app.http.incoming import Incoming
from app.http.replies import Response


async def call_asgi(app: ASGIApp, incoming: Incoming) -> Response:
    route = incoming.route
    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        # The connection leaves the body out of the reply to a HEAD.
        "method": "GET" if incoming.method == b"HEAD" else incoming.method.decode(),
        "scheme": "http",
        "root_path": "",
        "path": unquote(route.path),
        "raw_path": route.path,
        "query_string": route.query,
        "headers": list(incoming.headers.items()),
    }
    inbox = asyncio.Queue[Message]()
    inbox.put_nowait({"type": "http.request", "body": bytes(incoming.body)})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    await app(scope, inbox.get, send)
    start, *parts = sent
    headers = (b"%s: %s\r\n" % (k, v) for k, v in start["headers"] if k != b"content-length")
    return Response(start["status"], b"".join(headers), [part.get("body", b"") for part in parts])
