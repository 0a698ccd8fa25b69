"""Every method but inference. Each asks the HTTP route of the same meaning, in this process."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import httpx
from google.protobuf import json_format
from starlette.types import ASGIApp

from ortserve.app import errors
from ortserve.app.ingress.grpc.codec import read_parameters
from ortserve.app.protocol.wording import quoted

_ERRORS: dict[int, type[errors.RequestError]] = {
    error.status: error
    for error in (errors.Invalid, errors.Forbidden, errors.NotFound, errors.Unavailable)
}
# As on HTTP, they need no key.
OPEN_METHODS = ("ServerLive", "ServerReady")

Method = Callable[[Any], Awaitable[dict[str, Any]]]


def response_bytes(kind: Any, document: dict[str, Any]) -> bytes:
    data: bytes = json_format.ParseDict(document, kind(), True).SerializeToString()
    return data


class Control:
    def __init__(self, application: ASGIApp) -> None:
        self._transport = httpx.ASGITransport(application, raise_app_exceptions=False)
        self.methods: dict[str, Method] = {
            "ServerLive": lambda _: self._ask("GET", "/health/live"),
            "ServerReady": lambda _: self._is_ready(lambda: "/health/ready"),
            "ServerMetadata": lambda _: self._ask("GET", ""),
            "ModelReady": lambda request: self._is_ready(lambda: f"{_model(request)}/ready"),
            "ModelMetadata": lambda request: self._ask("GET", _model(request)),
            "ModelConfig": self._config,
            "ModelStatistics": self._statistics,
            "RepositoryIndex": self._index,
            "RepositoryModelLoad": lambda request: self._change(request, "load"),
            "RepositoryModelUnload": lambda request: self._change(request, "unload"),
        }

    async def _ask(self, method: str, path: str, body: object = None) -> Any:
        request = httpx.Request(method, f"http://localhost/v2{path}", json=body)
        response = await self._transport.handle_async_request(request)
        await response.aread()
        if not response.is_success:
            error = _ERRORS.get(response.status_code, errors.Failed)
            raise error(response.json().get("error", response.reason_phrase))
        return response.json()

    async def _is_ready(self, path: Callable[[], str]) -> dict[str, Any]:
        try:
            return {"ready": (await self._ask("GET", path()))["ready"]}
        except errors.RequestError:
            return {"ready": False}

    async def _config(self, request: Any) -> dict[str, Any]:
        return {"config": await self._ask("GET", f"{_model(request)}/config")}

    async def _statistics(self, request: Any) -> Any:
        with _missing_as(errors.Invalid):
            return await self._ask("GET", f"{_model(request) if request.name else '/models'}/stats")

    async def _index(self, request: Any) -> dict[str, Any]:
        _check_repository(request)
        return {"models": await self._ask("POST", "/repository/index", {"ready": request.ready})}

    async def _change(self, request: Any, verb: str) -> Any:
        _check_repository(request)
        given = read_parameters(request.parameters).items()
        # A file is refused by its name alone.
        parameters = {name: True if isinstance(value, bytes) else value for name, value in given}
        with _missing_as(errors.Failed):
            path = f"/repository/models/{_segment(request.model_name)}/{verb}"
            return await self._ask("POST", path, {"parameters": parameters})


@contextmanager
def _missing_as(kind: type[errors.RequestError]) -> Iterator[None]:
    """Where Triton's code for an unknown model is not NOT_FOUND."""
    try:
        yield
    except errors.NotFound as error:
        raise kind(str(error)) from None


def _check_repository(request: Any) -> None:
    if request.repository_name:
        raise errors.Unimplemented("repository_name is not supported: leave it empty")


def _model(request: Any) -> str:
    version = f"/versions/{_segment(request.version)}" if request.version else ""
    return f"/models/{_segment(request.name)}{version}"


def _segment(name: str) -> str:
    if "/" in name or name in ("", ".", "..") or len(name) > 1024:
        raise errors.NotFound(f"no model or version is called {quoted(name)}")
    return quote(name, safe="")
