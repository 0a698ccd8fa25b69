"""Which requests go straight to a handler. The rest go to the FastAPI application."""

import re
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from ortserve.app.protocol.exchange import Handler
from ortserve.app.tasks import all_endpoints


def _pattern(template: str) -> re.Pattern[bytes]:
    """Some clients percent-encode the colon."""
    pattern = re.escape(template).replace(":", "(?::|%3[Aa])")
    return re.compile(re.sub(r"\\{(name|version)\\}", r"(?P<\1>[^/]+?)", pattern).encode())


_ENDPOINTS = [(_pattern(endpoint.path), endpoint) for endpoint in all_endpoints()]
_HEALTH_PATHS = (b"/v2/health/live", b"/v2/health/ready", b"/health")


class Route(NamedTuple):
    path: bytes
    query: bytes
    # It needs no API key.
    health: bool
    # For a POST; None where no task has this path.
    handler: Handler | None = None
    # The path with `{name}` and `{version}` in it.
    template: str = ""
    model: str = ""
    version: str | None = None
    # Its errors have OpenAI's shape.
    openai: bool = False


@lru_cache(maxsize=512)
def route(target: bytes) -> Route:
    path, _, query = target.partition(b"?")
    # A proxy may send the whole URL.
    path = re.sub(rb"^https?://[^/]*", b"", path)
    for pattern, endpoint in _ENDPOINTS:
        if match := pattern.fullmatch(path):
            named = {key: unquote(value) for key, value in match.groupdict().items()}
            model, version = named.get("name", ""), named.get("version")
            handler, template = endpoint.handler, endpoint.path
            return Route(path, query, False, handler, template, model, version, endpoint.openai)
    return Route(path, query, health=path in _HEALTH_PATHS)
