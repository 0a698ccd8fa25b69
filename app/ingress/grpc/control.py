"""Every method of the protocol but inference: its request's fields in, and a document out."""

from typing import Any

import msgspec
from google.protobuf import json_format
from tritonclient.grpc import service_pb2 as pb

from ortserve.app.errors import Failed, Invalid, NotFound, RequestError, Unimplemented
from ortserve.app.ingress.gate import CONTROL_BYTES, Gate
from ortserve.app.ingress.grpc import codec

# As on HTTP, they need no key.
OPEN_METHODS = ("ServerLive", "ServerReady")
# Where Triton's code for an unknown model is not NOT_FOUND.
_MISSING = {
    "ModelStatistics": Invalid,
    "RepositoryModelLoad": Failed,
    "RepositoryModelUnload": Failed,
}


async def answer_control(gate: Gate, method: str, data: bytes) -> bytes:
    request = codec.parse(getattr(pb, f"{method}Request"), data, CONTROL_BYTES)
    if getattr(request, "repository_name", ""):
        raise Unimplemented("repository_name is not supported: leave it empty")
    try:
        document = await _document(gate, method, request)
    except NotFound as error:
        raise _MISSING.get(method, NotFound)(str(error)) from None
    response = getattr(pb, f"{method}Response")()
    json_format.Parse(msgspec.json.encode(document), response, ignore_unknown_fields=True)
    return bytes(response.SerializeToString())


async def _document(gate: Gate, method: str, request: Any) -> object:
    control = gate.control
    model = getattr(request, "name", ""), getattr(request, "version", "") or None
    match method:
        case "ServerLive":
            return {"live": True}
        case "ServerReady":
            return {"ready": gate.inference.problem is None}
        case "ServerMetadata":
            return control.server_metadata()
        case "ModelReady":
            try:
                await control.check_ready(*model)
            except RequestError:
                return {"ready": False}
            return {"ready": True}
        case "ModelMetadata":
            return await control.metadata(*model)
        case "ModelConfig":
            return {"config": await control.config(*model)}
        case "ModelStatistics":
            return await control.statistics(*model)
        case "RepositoryIndex":
            return {"models": await control.index(request.ready)}
        case "RepositoryModelLoad":
            return await control.load(request.model_name, codec.read_parameters(request.parameters))
        case "RepositoryModelUnload":
            parameters = codec.read_parameters(request.parameters)
            return await control.unload(request.model_name, parameters)
    raise Unimplemented(f"this server does not support {method}")
