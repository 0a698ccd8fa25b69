"""Every route but the inference routes, as a FastAPI application.

The connection has already checked the key and the body's size. The OpenAPI document is written
by `ortserve.app.ingress.http.openapi`, because it follows the loaded models.
"""

import asyncio
from importlib.metadata import version as distribution_version
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from ortserve.app.catalogue.properties import properties
from ortserve.app.errors import Forbidden, Invalid, NotLoaded, RequestError
from ortserve.app.formats.entry import Port
from ortserve.app.inference.client import Inference
from ortserve.app.inference.model import Model
from ortserve.app.ingress.http import page
from ortserve.app.protocol.documents import read_document
from ortserve.app.protocol.wording import clip, quoted
from ortserve.app.tasks import all_endpoints

EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
    "schedule_policy",
    "statistics",
)

router = APIRouter()


class IndexRequest(msgspec.Struct):
    ready: bool | None = None


class LoadRequest(msgspec.Struct):
    parameters: dict[str, Any] | None = None


_INDEX = msgspec.json.Decoder(IndexRequest)
_LOAD = msgspec.json.Decoder(LoadRequest)


def create_app(inference: Inference, *, allow_model_control: bool, secured: bool) -> FastAPI:
    app = FastAPIOffline(
        title="ortserve",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        static_url=page.SWAGGER_PATH,
    )
    app.state.inference = inference
    app.state.allow_model_control = allow_model_control
    app.state.secured = secured

    def describe() -> dict[str, Any]:
        from ortserve.app.ingress.http.openapi import document

        return document(inference.models(), secured)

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


async def _inference(request: Request) -> Inference:
    inference: Inference = request.app.state.inference
    return inference


Served = Annotated[Inference, Depends(_inference)]


async def _model(request: Request, inference: Served) -> Model:
    return await inference.find_loaded(*_name_and_version(request))


def _name_and_version(request: Request) -> tuple[str, str | None]:
    return request.path_params["name"], request.path_params.get("version")


async def _ready_name(request: Request, inference: Served) -> str:
    """A model that loads on demand is ready, and a probe must not have it loaded."""
    name, version = _name_and_version(request)
    try:
        inference.find(name, version)
    except NotLoaded:
        if version is not None:
            await inference.find_loaded(name, version)
    return name


Named = Annotated[Model, Depends(_model)]
ReadyName = Annotated[str, Depends(_ready_name)]


@router.get("/v2/health/live")
async def live() -> Response:
    return _json({"live": True})


@router.get("/v2/health/ready")
async def ready(inference: Served) -> Response:
    if inference.problem is None:
        return _json({"ready": True})
    return _json({"ready": False, "error": inference.problem}, 503)


@router.get("/v2")
@router.get("/v2/")
async def server_metadata() -> Response:
    version = distribution_version("ortserve")
    return _json({"name": "ortserve", "version": version, "extensions": EXTENSIONS})


@router.get("/v2/models/stats")
async def all_statistics(inference: Served) -> Response:
    return _json(await inference.request_control("statistics", "", ""))


@router.get("/v2/models/{name}/stats")
@router.get("/v2/models/{name}/versions/{version}/stats")
async def statistics(request: Request, model: Named, inference: Served) -> Response:
    version = model.version if "version" in request.path_params else ""
    return _json(await inference.request_control("statistics", model.name, version))


@router.get("/v2/models/{name}")
@router.get("/v2/models/{name}/versions/{version}")
async def model_metadata(request: Request, model: Named, inference: Served) -> Response:
    versions = [model.version]
    if "version" not in request.path_params:
        versions = [other.version for other in inference.models() if other.name == model.name]
    return _json(
        {
            "name": model.name,
            "versions": sorted(versions, key=lambda version: (len(version), version)),
            "platform": model.signature.config["platform"] or "python",
            "inputs": [_tensor_metadata(port) for port in model.signature.inputs.values()],
            "outputs": [_tensor_metadata(port) for port in model.signature.outputs.values()],
            "properties": await asyncio.to_thread(properties, model),
        }
    )


def _tensor_metadata(port: Port) -> dict[str, Any]:
    # The protocol cannot say that the rank is unknown.
    shape = (-1,) if port.shape is None else port.shape
    metadata: dict[str, Any] = {"name": port.name, "datatype": port.datatype, "shape": shape}
    if port.optional:
        metadata["optional"] = True
    if port.classes is not None:
        metadata["classes"] = [str(key) for key in port.classes]
    return metadata


@router.get("/v2/models/{name}/ready")
@router.get("/v2/models/{name}/versions/{version}/ready")
async def model_ready(name: ReadyName) -> Response:
    return _json({"name": name, "ready": True})


@router.get("/v2/models/{name}/config")
@router.get("/v2/models/{name}/versions/{version}/config")
async def model_config(model: Named) -> Response:
    return _json({"name": model.name, "max_batch_size": 0, **model.signature.config})


@router.post("/v2/repository/index")
async def repository_index(request: Request, inference: Served) -> Response:
    asked, _ = await read_document(await request.body() or b"{}", _INDEX, lift=False)
    index = msgspec.json.decode(await inference.request_control("index"))
    return _json([entry for entry in index if not asked.ready or entry.get("state") == "READY"])


async def _controlled(request: Request) -> None:
    if not request.app.state.allow_model_control:
        raise Forbidden("loading and unloading are off; start with --allow-model-control")


@router.post("/v2/repository/models/{name}/load", dependencies=[Depends(_controlled)])
async def load_model(name: str, request: Request, inference: Served) -> Response:
    asked, _ = await read_document(await request.body() or b"{}", _LOAD, lift=False)
    parameters = asked.parameters or {}
    if any(key.startswith("file:") for key in parameters):
        raise Forbidden("a load request may not carry files; put them in the model repository")
    config = parameters.get("config")
    if not isinstance(config, str | None):
        raise Invalid("the parameter config must be a string that holds the configuration as JSON")
    await inference.request_control("load", name, config or "")
    return _json({})


@router.post("/v2/repository/models/{name}/unload", dependencies=[Depends(_controlled)])
async def unload_model(name: str, request: Request, inference: Served) -> Response:
    asked, _ = await read_document(await request.body() or b"{}", _LOAD, lift=False)
    with_steps = (asked.parameters or {}).get("unload_dependents", False)
    if not isinstance(with_steps, bool):
        raise Invalid("the parameter unload_dependents must be true or false")
    await inference.request_control("unload", name, "with steps" if with_steps else "")
    return _json({})


@router.get("/v1/models")
async def list_models(inference: Served) -> Response:
    """KServe reads `models`, and OpenAI's clients `data`."""
    names = list(inference.directory.tasks())
    return _json({"models": names, "object": "list", "data": [_card(name) for name in names]})


@router.get("/v1/models/{name}")
async def model_status(name: ReadyName) -> Response:
    return _json({"name": name, "ready": True, **_card(name)})


def _card(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "ortserve"}


@router.get("/metrics")
async def metrics(inference: Served) -> Response:
    return Response(
        await inference.request_control("metrics"), media_type="text/plain; version=0.0.4"
    )


@router.get("/status")
async def status(inference: Served) -> Response:
    return _json(await inference.request_control("status"))
