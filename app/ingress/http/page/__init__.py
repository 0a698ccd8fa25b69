"""The live page: static files that poll /status, and the routes that serve them."""

from functools import cache
from importlib.resources import files

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response

from ortserve.app.ingress.http.requests import Head

_SCRIPTS = ("page", "charts", "docs", "extras", "key", "models", "results", "text", "trial")
_MEDIA_TYPES = {f"{name}.js": "text/javascript" for name in _SCRIPTS} | {
    "page.css": "text/css",
    "icon.svg": "image/svg+xml",
}
SWAGGER_PATH = "/swagger"
_PUBLIC_FILES = frozenset(
    [f"/page/{name}".encode() for name in _MEDIA_TYPES]
    + [f"{SWAGGER_PATH}/swagger-ui{end}".encode() for end in (".css", "-bundle.js")]
)
_POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; base-uri 'none'; "
    "media-src blob:; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    # With Trusted Types and no policy, the browser refuses every way of turning text into markup.
    "Content-Security-Policy": f"{_POLICY}; style-src 'self'; img-src 'self'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}
# Swagger UI writes markup and styles of its own.
_DOCS_HEADERS = _HEADERS | {
    "Content-Security-Policy": f"{_POLICY}; style-src 'self' 'unsafe-inline'; img-src 'self' data:"
}

router = APIRouter(include_in_schema=False)


def is_public(head: Head) -> bool:
    """What a browser needs in order to ask for the key. It is the same on every server."""
    wants_html = b"text/html" in head.headers.get(b"accept", b"")
    document = wants_html and head.route.path in (b"/", b"/docs")
    return head.method == b"GET" and (document or head.route.path in _PUBLIC_FILES)


@cache
def _read(name: str) -> bytes:
    return files(__name__).joinpath("static", name).read_bytes()


@router.get("/")
async def root(request: Request) -> Response:
    """Browsers ask for HTML. KServe's v1 client, which does not, reads liveness here."""
    if "text/html" in request.headers.get("accept", ""):
        return Response(_read("index.html"), headers=_HEADERS, media_type="text/html")
    return Response(b'{"status":"alive"}', headers=_HEADERS, media_type="application/json")


@router.get("/docs")
async def docs() -> Response:
    return Response(_read("docs.html"), headers=_DOCS_HEADERS, media_type="text/html")


@router.get("/page/example")
async def example(request: Request, model: str, version: str | None = None) -> Response:
    from ortserve.app.ingress.http.page.example import example_for

    gate = request.app.state.gate
    described = example_for(await gate.inference.find_loaded(model, version), version)
    body = msgspec.json.encode(
        {"secured": bool(gate.settings.api_keys), **msgspec.structs.asdict(described)}
    )
    return Response(body, headers=_HEADERS, media_type="application/json")


@router.get("/page/{name}")
async def static(name: str) -> Response:
    if name not in _MEDIA_TYPES:
        raise HTTPException(404)
    return Response(_read(name), headers=_HEADERS, media_type=_MEDIA_TYPES[name])
