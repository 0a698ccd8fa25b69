"""Which requests go straight to a handler. The rest go to the FastAPI application."""

import re
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from app.protocol.exchange import Handler
from app.protocol.infer import infer
from app.protocol.rows import predict
from app.tasks.embeddings import embeddings
from app.tasks.rerank import rerank
from app.tasks.transcription import transcribe

_VERSION = rb"(?:/versions/(?P<version>[^/]+))?"
_TENSOR_ROUTES: list[tuple[re.Pattern[bytes], Handler]] = [
    (re.compile(rb"/v2/models/(?P<model>[^/]+)" + _VERSION + rb"/infer"), infer),
    (re.compile(rb"/v1/models/(?P<model>[^/]+?)" + _VERSION + rb"(?::|%3[Aa])predict"), predict),
]
_TASK_ROUTES: dict[bytes, Handler] = {
    b"/v1/embeddings": embeddings,
    b"/v1/rerank": rerank,
    b"/v1/audio/transcriptions": transcribe,
}
_OPENAI_PATHS = (b"/v1/embeddings", b"/v1/audio/transcriptions")
_HEALTH_PATHS = (b"/v2/health/live", b"/v2/health/ready")


class Route(NamedTuple):
    path: bytes
    query: bytes
    # For a POST; None where no handler has this path.
    handler: Handler | None
    model: str
    version: str | None
    # Its errors have OpenAI's shape.
    openai: bool
    # It needs no API key.
    health: bool


@lru_cache(maxsize=512)
def route(target: bytes) -> Route:
    path, _, query = target.partition(b"?")
    # A proxy may send the whole URL.
    path = re.sub(rb"^https?://[^/]*", b"", path)
    handler, model, version = _TASK_ROUTES.get(path), "", None
    for pattern, candidate in _TENSOR_ROUTES:
        if match := pattern.fullmatch(path):
            handler, model = candidate, unquote(match["model"])
            version = match["version"] and unquote(match["version"])
    return Route(
        path, query, handler, model, version or None, path in _OPENAI_PATHS, path in _HEALTH_PATHS
    )
