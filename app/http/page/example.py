"""One request that a model accepts, which the page turns into a command."""

import json
from typing import Any
from urllib.parse import quote

from app.http.openapi.examples import examples
from app.http.openapi.schemas import Json
from app.inference.model import Model
from app.models.entry import Port
from app.tasks.shared.task import Example, Task

_FILE = "@FILE@"
_VALUES = {"string": "text", "boolean": False, "object": {}}
_MAX_ITEMS = 64


def example_for(model: Model, version: str | None) -> Example:
    task: Task = model.task
    if own := task.example(model):
        return own
    where = quote(model.name, safe="") + (f"/versions/{version}" if version else "")
    if task.row_schemas:
        body = _text({"instances": [_value_for(task.row_schemas[0])]})
        source = "row's schema" if model.entry.load_spec else "pipeline's annotations"
        note = f"The values are made up from the {source}."
        note += " Set FILE to a file that it reads." if _FILE in body else ""
        return Example(f"v1/models/{where}:predict", body, placeholder=_FILE, note=note)
    _, rows = examples(model.traits, model.signature, model.entry)
    if rows:
        return Example(f"v1/models/{where}:predict", _text(rows))
    inputs = [_constant(model, p) for p in model.signature.inputs.values() if not p.optional]
    note = "Python fills each tensor with one value."
    if not model.traits.example_shapes:
        note += " No request is known to suit this model, so the shapes are a guess."
    return Example(f"v2/models/{where}/infer", _text({"inputs": inputs}), repeat=True, note=note)


def _text(body: Json) -> str:
    return json.dumps(body, ensure_ascii=False)


def _constant(model: Model, port: Port) -> Json:
    tried = model.traits.example_shapes.get(port.name, (1,))
    declared = tried if port.shape is None else port.shape
    free = tried if len(tried) == len(declared) else (1,) * len(declared)
    shape = [size if fixed == -1 else fixed for size, fixed in zip(free, declared, strict=True)]
    low, high = model.traits.index_ranges.get(port.name, (1, 1))
    value = {"BOOL": True, "BYTES": "text"}.get(port.datatype, min(max(low, 1), high))
    return {"name": port.name, "datatype": port.datatype, "shape": shape, "data": [value]}


def _value_for(schema: Json) -> Any:
    """The plainest value that a JSON Schema allows."""
    if "const" in schema:
        return schema["const"]
    if given := schema.get("examples") or schema.get("enum"):
        return given[0]
    if choices := schema.get("anyOf"):
        return _value_for(choices[0])
    if "properties" in schema:
        return {key: _value_for(schema["properties"][key]) for key in schema.get("required", ())}
    if "prefixItems" in schema:
        return [_value_for(item) for item in schema["prefixItems"]]
    if "items" in schema:
        return [_value_for(schema["items"])] * min(schema.get("minItems") or 1, _MAX_ITEMS)
    if schema.get("format") == "byte":
        return _FILE
    if (kind := schema.get("type")) in _VALUES:
        return _VALUES[kind]
    low = schema.get("minimum", schema.get("exclusiveMinimum", 0) + 1)
    return min(max(low, 1), schema.get("maximum", max(low, 1)))
