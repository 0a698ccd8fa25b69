"""Every route but the inference routes, as a FastAPI application.

The connection has already checked the key and the body's size. The OpenAPI document is written
by `ortserve.app.ingress.http.openapi`, because it follows the loaded models.
"""

from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from ortserve.app.errors import RequestError
from ortserve.app.ingress.gate import Gate
from ortserve.app.ingress.http import page
from ortserve.app.protocol.documents import read_document
from ortserve.app.protocol.wording import clip, quoted
from ortserve.app.tasks import all_endpoints
from ortserve.app.text import tei

router = APIRouter()


class IndexRequest(msgspec.Struct):
    ready: bool | None = None


class LoadRequest(msgspec.Struct):
    parameters: dict[str, Any] | None = None


_INDEX = msgspec.json.Decoder(IndexRequest)
_LOAD = msgspec.json.Decoder(LoadRequest)


def create_app(gate: Gate) -> FastAPI:
    app = FastAPIOffline(
        title="ortserve",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        static_url=page.SWAGGER_PATH,
    )
    app.state.gate = gate

    def describe() -> dict[str, Any]:
        from ortserve.app.ingress.http.openapi import document

        return document(gate.inference.models(), bool(gate.settings.api_keys))

    app.openapi = describe  # type: ignore[method-assign]
    for kind in (RequestError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _error)
    # The connection answers POST on these itself.
    for endpoint in all_endpoints():
        app.add_route(endpoint.path, _post_only, ["GET", "PUT", "PATCH", "DELETE", "OPTIONS"])
    app.include_router(router)
    app.include_router(page.router)
    return app


def _json(body: object, status: int = 200) -> Response:
    content = body if isinstance(body, bytes) else msgspec.json.encode(body)
    return Response(content, status, media_type="application/json")


async def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return _json({"error": str(error)}, error.status)
    if isinstance(error, RequestValidationError):
        return _json({"error": clip(error.errors()[0]["msg"], 300)}, 400)
    if not isinstance(error, HTTPException):
        return _json({"error": "the server failed; its log has the cause"}, 500)
    route = f"{request.method} {quoted(request.scope['path'])}"
    reply = _json({"error": f"{error.detail}: {route}; /docs lists the routes"}, error.status_code)
    reply.headers.update(error.headers or {})
    return reply


async def _post_only(request: Request) -> Response:
    raise HTTPException(405, headers={"Allow": "POST"})


async def _gate(request: Request) -> Any:
    return request.app.state.gate


async def _name_and_version(request: Request) -> tuple[str, str | None]:
    return request.path_params.get("name", ""), request.path_params.get("version")


async def _parameters(request: Request) -> dict[str, Any]:
    asked, _ = await read_document(await request.body() or b"{}", _LOAD, lift=False)
    return asked.parameters or {}


Gated = Annotated[Gate, Depends(_gate)]
Named = Annotated[tuple[str, str | None], Depends(_name_and_version)]


@router.get("/v2/health/live")
async def live() -> Response:
    return _json({"live": True})


@router.get("/health")
@router.get("/v2/health/ready")
async def ready(gate: Gated) -> Response:
    if gate.inference.problem is None:
        return _json({"ready": True})
    return _json({"ready": False, "error": gate.inference.problem}, 503)


@router.get("/info")
async def text_model_info(gate: Gated, model: str | None = None) -> Response:
    return _json(await tei.info(gate.inference, model))


# Hugging Face's client adds /info or /health to the address of its model.
@router.get("/models/{name}/info")
async def named_text_model_info(name: str, gate: Gated) -> Response:
    return await text_model_info(gate, name)


@router.get("/v2")
@router.get("/v2/")
async def server_metadata(gate: Gated) -> Response:
    return _json(gate.control.server_metadata())


@router.get("/v2/models/stats")
@router.get("/v2/models/{name}/stats")
@router.get("/v2/models/{name}/versions/{version}/stats")
async def statistics(model: Named, gate: Gated) -> Response:
    return _json(await gate.control.statistics(*model))


@router.get("/v2/models/{name}")
@router.get("/v2/models/{name}/versions/{version}")
async def model_metadata(model: Named, gate: Gated) -> Response:
    return _json(await gate.control.metadata(*model))


@router.get("/models/{name}/health")
@router.get("/v2/models/{name}/ready")
@router.get("/v2/models/{name}/versions/{version}/ready")
async def model_ready(model: Named, gate: Gated) -> Response:
    await gate.control.check_ready(*model)
    return _json({"name": model[0], "ready": True})


@router.get("/v2/models/{name}/config")
@router.get("/v2/models/{name}/versions/{version}/config")
async def model_config(model: Named, gate: Gated) -> Response:
    return _json(await gate.control.config(*model))


@router.post("/v2/repository/index")
async def repository_index(request: Request, gate: Gated) -> Response:
    asked, _ = await read_document(await request.body() or b"{}", _INDEX, lift=False)
    return _json(await gate.control.index(bool(asked.ready)))


@router.post("/v2/repository/models/{name}/load")
async def load_model(name: str, request: Request, gate: Gated) -> Response:
    return _json(await gate.control.load(name, await _parameters(request)))


@router.post("/v2/repository/models/{name}/unload")
async def unload_model(name: str, request: Request, gate: Gated) -> Response:
    return _json(await gate.control.unload(name, await _parameters(request)))


@router.get("/v1/models")
async def list_models(gate: Gated) -> Response:
    """KServe reads `models`, and OpenAI's clients `data`."""
    names = list(gate.inference.directory.tasks())
    return _json({"models": names, "object": "list", "data": [_card(name) for name in names]})


@router.get("/v1/models/{name}")
async def model_status(name: str, gate: Gated) -> Response:
    await gate.control.check_ready(name, None)
    return _json({"name": name, "ready": True, **_card(name)})


def _card(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "ortserve"}


@router.get("/metrics")
async def metrics(gate: Gated) -> Response:
    return Response(
        await gate.inference.request_control("metrics"), media_type="text/plain; version=0.0.4"
    )


@router.get("/status")
async def status(gate: Gated) -> Response:
    return _json(await gate.inference.request_control("status"))
