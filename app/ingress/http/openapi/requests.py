"""Gives each operation a request that works. Swagger UI would make one up from the schema."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any, cast
from urllib.parse import quote

import numpy as np

from ortserve.app.inference.model import Model
from ortserve.app.ingress.http.openapi.examples import MAX_VALUES, constant, examples, value_for
from ortserve.app.protocol.capabilities import TakesRows
from ortserve.app.protocol.instances import row_shape
from ortserve.app.protocol.schemas import GREY_PNG, Json

_JSON = "application/json"
# Where the values are too many to print, /docs writes them out from this: each `data` is repeated
# over its `shape`.
_REPEATED = "x-repeated-example"


def add_examples(paths: Json, models: Sequence[Model]) -> None:
    by_name = {
        model.entry.name: model for model in sorted(models, key=lambda m: int(m.entry.version))
    }
    for model in by_name.values():
        segment = quote(model.entry.name, safe="")
        routes = f"/v2/models/{segment}/infer", f"/v1/models/{segment}:predict"
        for path, example in zip(routes, _requests(model), strict=True):
            if path in paths:
                _content(paths[path])[_JSON] |= example
        # A task's shared routes may suit only some of its models, as chat does.
        own = model.task.example(model)
        if own and own.body and not own.placeholder and (item := paths.get(f"/{own.path}")):
            _content(item)[_JSON].setdefault("example", json.loads(own.body))
    for path, item in paths.items():
        if "{name}" in path:
            _copy_from_a_model(path, item, paths, list(by_name.values()))
        elif not path.startswith(("/v1/models/", "/v2/models/")):
            names = [m.entry.name for m in by_name.values() if _serves(m, path)]
            _from_the_schema(_content(item), names)


def _content(item: Json) -> Json:
    return cast(Json, item.get("post", {}).get("requestBody", {}).get("content", {}))


def _serves(model: Model, path: str) -> bool:
    return any(endpoint.path == path for endpoint in model.task.endpoints)


def _requests(model: Model) -> tuple[Json, Json]:
    """What to add to the media types of the route for tensors, and of that for rows."""
    signature, traits = model.signature, model.traits
    tensors, rows = ({"example": e} for e in examples(traits, signature, model.entry))
    if tensors["example"] is None:
        ports = [port for port in signature.inputs.values() if not port.optional]
        inputs, row = [constant(traits, port) for port in ports], {}
        for port, tensor in zip(ports, inputs, strict=True):
            whole = row_shape(port, signature, traits.shared_inputs) == port.shape
            whole &= port.shape is not None or not signature.batched
            row[port.name] = {"shape": tensor["shape"][not whole :], "data": tensor["data"]}
        instance = next(iter(row.values())) if len(signature.inputs) == len(row) == 1 else row
        tensors, rows = {_REPEATED: {"inputs": inputs}}, {_REPEATED: {"instances": [instance]}}
        if sum(math.prod(tensor["shape"]) for tensor in inputs) <= MAX_VALUES:
            tensors, rows = ({"example": _written_out(e[_REPEATED])} for e in (tensors, rows))
    if isinstance(model.task, TakesRows):
        rows = {"example": {"instances": [value_for(model.task.row_schemas[0], GREY_PNG)]}}
    return tensors, rows


def _written_out(value: Any) -> Any:
    """As /docs does it."""
    if isinstance(value, list):
        return list(map(_written_out, value))
    if not isinstance(value.get("shape"), list):
        return {key: _written_out(each) for key, each in value.items()}
    filled = np.full(value["shape"], value["data"][0])
    return value | {"data": filled.ravel().tolist()} if "datatype" in value else filled.tolist()


def _from_the_schema(content: Json, names: list[str]) -> None:
    if (media := content.get(_JSON)) and "example" not in media:
        example = value_for(media["schema"], GREY_PNG) if "$ref" not in media["schema"] else {}
        media["example"] = ({"model": names[0]} if len(names) > 1 else {}) | example
    if form := content.get("multipart/form-data"):
        # Swagger UI fills a text field that has no example with the word "string".
        fields = form["schema"]["properties"]
        for name, field in fields.items():
            if field["type"] == "string" and not field.keys() & {"format", "default"}:
                fields[name] = field | {"example": names[0] if name == "model" else ""}
            elif field.get("type") == "array":
                fields[name] = field | {"example": []}


def _copy_from_a_model(path: str, item: Json, paths: Json, models: list[Model]) -> None:
    """A route for any model shows the model whose example is the shortest."""
    (operation,) = item.values()
    content = _content(item)
    if "/repository/" in path:
        # With no name filled in, so that no click unloads a model.
        _from_the_schema(content, [])
        return
    choices: list[tuple[Model, Json]] = []
    for model in models:
        own = re.sub(r"{name}(/versions/{version})?", quote(model.entry.name, safe=""), path)
        if not content:
            choices.append((model, {}))
        elif media := _content(paths.get(own, {})).get(_JSON):
            choices.append((model, {key: v for key, v in media.items() if key != "schema"}))
    if choices:
        model, example = min(choices, key=lambda c: (_REPEATED in c[1], len(str(c[1]))))
        values: dict[str, Any] = {"name": model.entry.name, "version": model.entry.version}
        for parameter in operation["parameters"]:
            parameter["example"] = values[parameter["name"]]
        for media in content.values():
            media |= example
