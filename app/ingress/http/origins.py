"""Lets the pages of other origins call the server from a browser (CORS)."""

from collections.abc import Collection

from ortserve.app.ingress.http.requests import Head
from ortserve.app.protocol.exchange import Reply

_ALLOWED = b"access-control-allow-origin: %s\r\naccess-control-expose-headers: *\r\n"
_PREFLIGHT = (
    b"access-control-allow-methods: GET, POST\r\n"
    b"access-control-allow-headers: %s\r\n"
    b"access-control-max-age: 7200\r\n"
)


def origin_headers(head: Head, allowed: Collection[str]) -> bytes:
    """For any reply to this request. A browser's own password is never allowed with it."""
    origin = head.headers.get(b"origin", b"").strip()
    if origin and ("*" in allowed or origin.decode("latin-1") in allowed):
        return _ALLOWED % origin + b"vary: origin\r\n"
    return b"vary: origin\r\n"


def is_preflight(head: Head) -> bool:
    """A browser asks first whether it may send the request, and sends no key with that."""
    asks = head.method == b"OPTIONS" and b"access-control-request-method" in head.headers
    return asks and bool(head.reply_headers)


def preflight_reply(head: Head) -> Reply:
    # A wildcard would not cover Authorization.
    return Reply([], b"", _PREFLIGHT % head.headers.get(b"access-control-request-headers", b""))
