"""The operations of each loaded model, with its own tensor names, types and sizes."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import numpy as np

from ortserve.app.formats.entry import Port, Signature
from ortserve.app.inference.model import Model
from ortserve.app.ingress.http.openapi.operations import infer_operation
from ortserve.app.ingress.http.openapi.schemas import ref
from ortserve.app.protocol.capabilities import TakesRows, is_decoupled
from ortserve.app.protocol.instances import bare_input, row_shape
from ortserve.app.protocol.schemas import (
    BOOLEAN,
    INFERENCE_ERRORS,
    STRING,
    Json,
    list_of,
    operation,
    record,
)
from ortserve.app.protocol.wording import listed
from ortserve.workers.ipc.tensors import DTYPES, Shape


def typed_paths(models: Sequence[Model]) -> tuple[Json, dict[str, Json]]:
    """The paths, and the named schemas that they refer to."""
    paths: Json = {}
    schemas: dict[str, Json] = {}
    taken = {"version"}
    ordered = sorted(models, key=lambda m: (m.entry.name, len(m.entry.version), m.entry.version))
    # A path with no version reaches the highest.
    for name, model in {model.entry.name: model for model in ordered}.items():
        identifier = _identifier(name, taken)
        if is_decoupled(model.task):
            continue  # Only gRPC's stream can call it.
        reply, body = _name_schemas(model, identifier.title().replace("_", ""), schemas)
        predict = operation(
            f"predict_{identifier}",
            f"Rows through {name}",
            reply,
            body,
            errors=INFERENCE_ERRORS,
        )
        segment = quote(name, safe="")
        paths[f"/v1/models/{segment}:predict"] = {"post": predict | {"tags": ["Models"]}}
        if model.signature.outputs:
            infer = infer_operation(f"infer_{identifier}", f"Tensors through {name}")
            infer["description"] = f"{_tensor_table(model.signature)}\n\n{infer['description']}"
            paths[f"/v2/models/{segment}/infer"] = {"post": infer | {"tags": ["Models"]}}
    return paths, schemas


def _identifier(name: str, taken: set[str]) -> str:
    """A name that is legal, and stays distinct, in every language and letter case."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    stem = "_".join(re.findall(r"[a-z0-9]+", plain.lower())) or "model"
    stem = stem if stem[0].isalpha() else f"model_{stem}"
    identifier, count = stem, 1
    while identifier.replace("_", "") in taken:
        count += 1
        identifier = f"{stem}_{count}"
    taken.add(identifier.replace("_", ""))
    return identifier


def _name_schemas(model: Model, prefix: str, schemas: dict[str, Json]) -> tuple[Json, Json]:
    """Adds the model's schemas, and gives references to those of its reply and its request."""
    own = model.task.row_schemas if isinstance(model.task, TakesRows) else None
    instance, prediction = map(_no_null_unions, own) if own else _row_schemas(model)
    for kind, key, row in (
        ("Instance", "instances", instance),
        ("Prediction", "predictions", prediction),
    ):
        if "properties" in row:
            schemas[prefix + kind] = row
            row = ref(prefix + kind)
        schemas[f"{prefix}{kind}s"] = record({key: list_of(row)})
    return ref(f"{prefix}Predictions"), ref(f"{prefix}Instances")


def _no_null_unions(schema: Any) -> Any:
    """`X | None` as a list of types. Given anyOf, openapi-generator nulls unrelated fields too."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: _no_null_unions(value) for key, value in schema.items()}
    match schema.get("anyOf"):
        case [{"type": str(kind)} as other, {"type": "null"}] if not other.keys() & {
            "enum",
            "const",
        }:
            del schema["anyOf"]
            return _no_null_unions(other) | schema | {"type": [kind, "null"]}
    return schema


def _row_schemas(model: Model) -> tuple[Json, Json]:
    signature, traits = model.signature, model.traits
    required: Json = {}
    optional: Json = {}
    for name, port in signature.inputs.items():
        value = _value(port, traits.index_ranges.get(name))
        shape = row_shape(port, signature, traits.shared_inputs)
        (optional if port.optional else required)[name] = _nested(value, shape)
    bare = bare_input(signature)
    is_bare = bare is not None and len(signature.inputs) == 1
    instance = next(iter((required | optional).values())) if is_bare else record(required, optional)
    outputs = {name: _output(port, signature) for name, port in signature.outputs.items()}
    return instance, next(iter(outputs.values())) if len(outputs) == 1 else record(outputs)


def _output(port: Port, signature: Signature) -> Json:
    shape = row_shape(port, signature)
    if port.classes is None or shape is None:
        return _nested(_value(port), shape)
    description = f"A score for each class: {_code(listed(map(str, port.classes)))}"
    scores = {"type": "object", "additionalProperties": _value(port), "description": description}
    return _nested(scores, shape[:-1])


def _value(port: Port, limits: tuple[int, int] | None = None) -> Json:
    if port.datatype in ("BOOL", "BYTES"):
        return BOOLEAN if port.datatype == "BOOL" else STRING
    if "INT" not in port.datatype:
        return {"type": "number", "format": "double" if port.datatype == "FP64" else "float"}
    info = np.iinfo(DTYPES[port.datatype])
    schema: Json = {"type": "integer", "format": "int32" if info.max < 1 << 31 else "int64"}
    low, high = limits or (info.min, info.max)
    # A bound that the format implies is left out: some generators read bounds as doubles.
    if (low := max(low, info.min)) > -(1 << 31):
        schema["minimum"] = low
    if (high := min(high, info.max)) < 1 << 32 and high != (1 << 31) - 1:
        schema["maximum"] = high
    return schema


def _nested(value: Json, shape: Shape | None) -> Json:
    if shape is None:
        return {"description": "A value or nested arrays of values, of any rank"}
    for size in reversed(shape):
        value = list_of(value) | ({} if size == -1 else {"minItems": size, "maxItems": size})
    return value


def _tensor_table(signature: Signature) -> str:
    lines = ["| | Name | Datatype | Shape |", "|---|---|---|---|"]
    for side, ports in (("Input", signature.inputs), ("Output", signature.outputs)):
        for port in ports.values():
            shape = "any" if port.shape is None else list(port.shape)
            kind = "Optional input" if port.optional else side
            lines.append(f"| {kind} | {_code(port.name)} | {port.datatype} | {shape} |")
    return "\n".join(lines)


def _code(text: str) -> str:
    """Descriptions are Markdown, and a model's own words must not become links or images."""
    return "`" + re.sub(r"[`|\r\n]", " ", text) + "`"
