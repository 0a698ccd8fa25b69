"""The OpenAPI document, which follows the loaded models.

It keeps to what client generators handle: no unions, no recursion, explicit number formats, and
JSON request bodies only.
"""

from collections.abc import Sequence
from importlib.metadata import version
from urllib.parse import quote

from ortserve.app.inference.model import Model
from ortserve.app.ingress.http.openapi.operations import error_responses, generic_paths
from ortserve.app.ingress.http.openapi.requests import add_examples
from ortserve.app.ingress.http.openapi.schemas import SCHEMAS
from ortserve.app.ingress.http.openapi.typed import typed_paths
from ortserve.app.protocol.schemas import Json
from ortserve.app.tasks import all_tasks
from ortserve.app.text import tei


def document(models: Sequence[Model], secured: bool) -> Json:
    paths, schemas = typed_paths(models)
    paths |= _task_paths(models) | generic_paths()
    add_examples(paths, models)
    description = "Serves ONNX models. Each loaded model has typed operations, under `Models`."
    spec: Json = {
        "openapi": "3.1.0",
        "info": {"title": "ortserve", "version": version("ortserve"), "description": description},
        "paths": paths,
        "components": {"schemas": SCHEMAS | schemas, "responses": error_responses()},
    }
    if secured:
        spec["components"]["securitySchemes"] = {"apiKey": {"type": "http", "scheme": "bearer"}}
        spec["security"] = [{"apiKey": []}]
        for path in ("/v2/health/live", "/v2/health/ready"):
            paths[path]["get"]["security"] = []
    return spec


def _task_paths(models: Sequence[Model]) -> Json:
    encoders = [model.name for model in models if model.task.name in tei.ENCODERS]
    paths = tei.openapi_paths(encoders[0]) if encoders else {}
    for name, task in all_tasks().items():
        if names := sorted({model.entry.name for model in models if model.task.name == name}):
            # Where tasks share a route, the first describes it.
            paths = task.openapi_paths(names) | paths
    for model in models:
        # Of language models, only one with an encoder answers on the Hub's route.
        spec = model.entry.load_spec
        if model.task.name == "generation" and spec and not spec.companions:
            paths.pop(f"/models/{quote(model.name, safe='')}", None)
    return paths
