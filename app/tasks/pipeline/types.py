"""What the annotations of a pipeline's `predict` say: its validation and its JSON Schemas."""

import inspect
import operator
import typing
from collections.abc import Callable
from functools import partial, reduce
from types import GenericAlias, SimpleNamespace, UnionType
from typing import Annotated, Any, NotRequired, cast, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
    with_config,
)
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from typing_extensions import TypedDict

from ortserve.app.formats.entry import Port
from ortserve.app.protocol.multipart import from_base64
from ortserve.app.tasks.pipeline.values import to_array, to_tensor
from ortserve.workers.ipc.tensors import DATATYPES, Tensors

Schema = dict[str, Any]

_ANY_ARRAY = {"type": "array", "items": {}}


class _Schemas(GenerateJsonSchema):
    def bytes_schema(self, schema: Any) -> Schema:
        return {"type": "string", "format": "byte"}

    def is_instance_schema(self, schema: Any) -> Schema:
        if schema["cls"] is np.ndarray:
            return {**_ANY_ARRAY, "format": "ndarray"}
        raise TypeError(f"{schema['cls'].__name__} cannot travel as JSON")


class Types:
    """Raises whatever a mistaken signature causes, with a message for its author."""

    def __init__(self, predict: Callable[..., Any], ports: dict[str, Port]) -> None:
        parameters = list(inspect.signature(predict).parameters.values())
        if not parameters or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
            raise TypeError("its first parameter must be `models`")
        self._first = parameters[0].name
        hints = _hints(predict, leaving_out=self._first)
        self._arrays: set[str] = set()
        fields: dict[str, Any] = {}
        for parameter in parameters[1:]:
            name = parameter.name
            if parameter.kind is parameter.VAR_KEYWORD:
                fields |= {n: self._tensor(p) for n, p in ports.items() if n not in fields}
            elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                raise TypeError(f"`{name}` cannot be passed by name")
            else:
                fields[name] = self._field(parameter, hints.get(name, Any), ports.get(name))
        open_ended = parameters[-1].kind is inspect.Parameter.VAR_KEYWORD
        self._row = _adapter(fields, "allow" if open_ended else "forbid")
        returned: Any = hints.get("return", Any)
        if inspect.isasyncgenfunction(predict):
            returned = GenericAlias(list, (get_args(returned) or (Any,))[:1])
        self._result = _adapter({"result": returned}, "ignore")
        self._row_schema = _schema(self._row, "validation")
        result = _schema(self._result, "serialization")
        self.schemas = (
            _inline(self._row_schema, self._row_schema),
            _inline(result["properties"]["result"], result),
        )
        for schema in self.schemas:
            schema.pop("title", None)
        self._check_ports(ports, fields)

    def arguments(self, row: Any) -> dict[str, Any]:
        """`predict`'s keyword arguments. Raises ValueError, which names the parameter."""
        if not isinstance(row, dict):
            keys = ", ".join(self._row_schema["properties"])
            raise ValueError(f"a row must be an object keyed by parameter name ({keys})")
        if self._first in row:
            raise ValueError(f"{self._first}: a row cannot give this parameter")
        try:
            return dict(self._row.validate_python(self._decode(row, self._row_schema, "")))
        except ValidationError as error:
            raise ValueError(_explain(error)) from None
        except RecursionError:
            raise ValueError("the row is nested too deeply") from None

    def row_from(self, inputs: Tensors) -> dict[str, Any]:
        """Tensors stay arrays, but for parameters annotated as lists, bytes or single values."""
        row: dict[str, Any] = dict(inputs)
        for name in inputs.keys() - self._arrays:
            schema = self.schemas[0]["properties"].get(name, {})
            options = schema.get("anyOf", [schema])
            is_list = any(option.get("type") == "array" for option in options)
            array = inputs[name]
            if array.dtype == np.uint8 and any(o.get("format") == "byte" for o in options):
                row[name] = array.tobytes()
            else:
                row[name] = array.item() if array.size == 1 and not is_list else array.tolist()
        return row

    def check_result(self, result: Any) -> None:
        try:
            self._result.validate_python({"result": result})
        except ValidationError as error:
            raise ValueError(_explain(error)) from None

    def _field(self, parameter: inspect.Parameter, hint: Any, port: Port | None) -> Any:
        if port and (hint is Any or _mentions_array(hint)):
            hint = self._tensor(port)
        else:
            hint = _with_arrays(hint)
        if isinstance(parameter.default, FieldInfo):
            hint = Annotated[hint, parameter.default]
            return hint if parameter.default.is_required() else NotRequired[hint]
        if parameter.default is parameter.empty:
            return hint
        return NotRequired[Annotated[hint, Field(default=parameter.default)]]

    def _tensor(self, port: Port) -> Any:
        self._arrays.add(port.name)
        schema = {"description": f"{port.datatype}, of shape {list(port.shape or ())}"}
        return Annotated[
            Any,
            PlainValidator(partial(to_tensor, port=port)),
            WithJsonSchema(schema | _ANY_ARRAY if port.shape else schema),
        ]

    def _check_ports(self, ports: dict[str, Port], fields: dict[str, Any]) -> None:
        if unknown := [name for name in ports if name not in fields]:
            raise TypeError(f"model.yaml declares the input `{unknown[0]}`, which is no parameter")
        for name in self._row_schema.get("required", ()):
            if ports and (name not in ports or ports[name].optional):
                raise TypeError(
                    f"`{name}` needs a default, or to be a required input in model.yaml"
                )

    def _decode(self, value: Any, schema: Any, place: str) -> Any:
        """Makes bytes and arrays wherever the schema has them.

        Pydantic's own base64 setting stops at a nested model, which would get the text's UTF-8.
        """
        if not schema or schema is True or value is None:
            return value
        if "$ref" in schema:
            return self._decode(value, _definition(schema, self._row_schema), place)
        if options := schema.get("anyOf") or schema.get("oneOf"):
            if isinstance(value, str) and any(_is_text(option) for option in options):
                return value
            for option in options:
                value = self._decode(value, option, place)
            return value
        if schema.get("format") in ("byte", "ndarray"):
            return _decode_leaf(value, schema["format"], place.lstrip("."))
        if isinstance(value, dict):
            known, rest = schema.get("properties", {}), schema.get("additionalProperties")
            if _is_another_variant(value, known):
                return value
            return {
                k: self._decode(v, known.get(k, rest), f"{place}.{k}") for k, v in value.items()
            }
        if isinstance(value, list) and _may_hold_leaves(schema):
            first, rest = dict(enumerate(schema.get("prefixItems", ()))), schema.get("items")
            return [
                self._decode(v, first.get(i, rest), f"{place}.{i}") for i, v in enumerate(value)
            ]
        return value


def _hints(predict: Callable[..., Any], leaving_out: str) -> dict[str, Any]:
    written = {k: v for k, v in inspect.get_annotations(predict).items() if k != leaving_out}
    namespace = inspect.unwrap(predict).__globals__
    holder = SimpleNamespace(__annotations__=written)
    return typing.get_type_hints(holder, namespace, include_extras=True)


def _decode_leaf(value: Any, kind: str, place: str) -> Any:
    try:
        if kind == "ndarray":
            return to_array(value, None) if isinstance(value, list) else value
        # TensorFlow Serving's clients wrap bytes so.
        if isinstance(value, dict) and value.keys() == {"b64"}:
            value = value["b64"]
        return from_base64(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{place}: {'not base64' if kind == 'byte' else error}") from None


def _is_another_variant(value: dict[str, Any], properties: Schema) -> bool:
    tags = {key: field["const"] for key, field in properties.items() if "const" in field}
    return any(value.get(key, tag) != tag for key, tag in tags.items())


def _is_text(schema: Schema) -> bool:
    return schema.get("type") == "string" and schema.get("format") != "byte"


def _may_hold_leaves(schema: Schema) -> bool:
    """False for a list of numbers, which may be long."""
    items = schema.get("items") or {}
    return "prefixItems" in schema or (
        bool(items) and items.get("type") not in ("number", "integer", "boolean")
    )


def _is_array(hint: Any) -> bool:
    return (typing.get_origin(hint) or hint) in (np.ndarray, NDArray) or hint is NDArray


def _parts(hint: Any) -> list[Any]:
    return [hint, *(part for argument in typing.get_args(hint) for part in _parts(argument))]


def _mentions_array(hint: Any) -> bool:
    return any(map(_is_array, _parts(hint)))


def _with_arrays(hint: Any) -> Any:
    """The annotation, with each `NDArray[...]` in it made from lists, in the type that it names."""
    if _is_array(hint):
        dtype = next((dtype for dtype in DATATYPES if dtype.type in _parts(hint)), None)
        convert = PlainValidator(partial(to_array, dtype=dtype))
        return Annotated[Any, convert, WithJsonSchema(_ANY_ARRAY)]
    if not _mentions_array(hint):
        return hint
    origin: Any = typing.get_origin(hint)
    arguments = tuple(map(_with_arrays, typing.get_args(hint)))
    return reduce(operator.or_, arguments) if origin is UnionType else origin[arguments]


def _adapter(fields: dict[str, Any], extra: Any) -> TypeAdapter[Any]:
    row = cast(Any, TypedDict)("Row", fields)
    return TypeAdapter(with_config(ConfigDict(extra=extra, arbitrary_types_allowed=True))(row))


def _schema(adapter: TypeAdapter[Any], mode: JsonSchemaMode) -> Schema:
    return adapter.json_schema(mode=mode, schema_generator=_Schemas)


def _definition(reference: Schema, root: Schema) -> Any:
    return root["$defs"][reference["$ref"].rpartition("/")[2]]


def _inline(node: Any, root: Schema, within: tuple[str, ...] = ()) -> Any:
    """A schema with no references. Where a type contains itself, it is left untyped."""
    if isinstance(node, list):
        return [_inline(item, root, within) for item in node]
    if not isinstance(node, dict):
        return node
    # A discriminator's mapping points into the definitions too.
    dropped = ("$ref", "$defs", "discriminator" if "oneOf" in node else None)
    own = {key: _inline(item, root, within) for key, item in node.items() if key not in dropped}
    if "$ref" not in node or node["$ref"] in within:
        return own
    return _inline(_definition(node, root), root, (*within, node["$ref"])) | own


def _explain(error: ValidationError) -> str:
    return "; ".join(
        f"{'.'.join(map(str, item['loc']))[:200]}: {item['msg'].removeprefix('Value error, ')}"
        for item in error.errors(include_url=False, include_input=False)[:3]
    )
