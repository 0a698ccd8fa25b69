"""The operations that are the same for every model, and the error replies of all."""

import re

from ortserve.app.ingress.http.openapi.schemas import ref
from ortserve.app.protocol.schemas import (
    ERRORS,
    INFERENCE_ERRORS,
    OBJECT,
    QUERY_ERRORS,
    STRING,
    Json,
    json_content,
    list_of,
    operation,
)

_CONTROL_ERRORS = (*QUERY_ERRORS, 403, 408, 413, 415, 429)
_BINARY_TENSORS = (
    "For binary tensors, send the JSON and then their bytes, with the length of the JSON in the "
    "header `Inference-Header-Content-Length`. Binary outputs come back in the same way."
)


def error_responses() -> Json:
    responses: Json = {
        name: {"description": description, "content": json_content(ref("Problem"))}
        for name, description in ERRORS.values()
    }
    wait = {"description": "Seconds until the queue has drained", "schema": {"type": "integer"}}
    responses["Refused"]["headers"] = {"Retry-After": wait}
    return responses


def infer_operation(name: str, summary: str) -> Json:
    reply, body = ref("InferResponse"), ref("InferRequest")
    described = operation(name, summary, reply, body, errors=INFERENCE_ERRORS)
    binary = {"schema": {"type": "string", "format": "binary"}}
    described["responses"]["200"]["content"]["application/octet-stream"] = binary
    return described | {"description": _BINARY_TENSORS}


def generic_paths() -> Json:
    paths: Json = {}
    groups = {"Inference": _model_routes(), "Repository": _repository(), "Server": _server()}
    for tag, routes in groups.items():
        for path, described in routes.items():
            parameters = [
                {"name": name, "in": "path", "required": True, "schema": STRING | {"minLength": 1}}
                for name in re.findall(r"{(\w+)}", path)
            ]
            method = "post" if "requestBody" in described or "/repository/" in path else "get"
            paths[path] = {method: described | {"tags": [tag], "parameters": parameters}}
    return paths


def _model_routes() -> Json:
    routes: Json = {
        "/v1/models/{name}:predict": operation(
            "predict",
            "Rows in, rows out",
            ref("PredictResponse"),
            ref("PredictRequest"),
            errors=INFERENCE_ERRORS,
        ),
        "/v1/models": operation("list_models", "The loaded models", ref("ModelList")),
        "/v1/models/{name}": operation("model_status", "KServe v1", ref("ModelReadiness")),
    }
    for version, suffix in (("", ""), ("/versions/{version}", "_version")):
        model = "/v2/models/{name}" + version
        routes[f"{model}/infer"] = infer_operation(f"infer{suffix}", "Tensors in, tensors out")
        for route, name, summary, reply in (
            ("", "metadata", "A model's tensors", ref("ModelMetadata")),
            ("/ready", "ready", "Whether a model is loaded", ref("ModelReadiness")),
            ("/config", "config", "A model's configuration, in Triton's form", OBJECT),
            ("/stats", "stats", "A model's counters", ref("Statistics")),
        ):
            routes[model + route] = operation(f"model{suffix}_{name}", summary, reply)
    return routes


def _repository() -> Json:
    model, errors = "/v2/repository/models/{name}", _CONTROL_ERRORS
    entries = list_of(ref("IndexEntry"))
    return {
        "/v2/repository/index": operation(
            "index", "Every model and its state", entries, ref("IndexRequest"), errors=errors
        ),
        f"{model}/load": operation(
            "load", "Load or reload a model", OBJECT, ref("LoadRequest"), errors=errors
        ),
        f"{model}/unload": operation("unload", "Unload a model", OBJECT, errors=errors),
    }


def _server() -> Json:
    metrics = operation("metrics", "Prometheus metrics", STRING)
    metrics["responses"]["200"]["content"] = {"text/plain": {"schema": STRING}}
    return {
        "/v2": operation("server_metadata", "Version and extensions", ref("ServerMetadata")),
        "/v2/health/live": operation("live", "Liveness", ref("Liveness"), errors=(400, 500)),
        "/v2/health/ready": operation(
            "ready", "Readiness", ref("Readiness"), errors=(400, 500, 503)
        ),
        "/v2/models/stats": operation("stats", "Every model's counters", ref("Statistics")),
        "/status": operation("status", "What the server is doing now", OBJECT),
        "/metrics": metrics,
    }
