"""POST /models/{name}, as `huggingface_hub.InferenceClient` calls it, and the tasks behind it."""

import asyncio
import contextlib
import copy
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self, TypeAlias
from urllib.parse import quote

import msgspec
import orjson

from ortserve.app.errors import Invalid, TooLarge
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.capabilities import (
    TakesParameters,
    TakesRows,
)
from ortserve.app.protocol.documents import STRINGS, explain, read_document
from ortserve.app.protocol.exchange import Reply, Request
from ortserve.app.protocol.multipart import is_multipart, read_row
from ortserve.app.protocol.rows import read_parameters
from ortserve.app.protocol.schemas import STRING, Json, path_item, record
from ortserve.app.protocol.wording import clip, listed, quoted
from ortserve.app.task_api.routes import MAX_TEXTS
from ortserve.app.task_api.task import Endpoint, Example, Task

# With no numbers in it, a body cannot become many times its size in objects.
_Fields: TypeAlias = dict[str, str | list[str] | dict[str, str] | None]
_INPUTS = msgspec.json.Decoder(str | _Fields | list[str | _Fields | list[str]])
_BODY = msgspec.json.Decoder(dict[str, msgspec.Raw])
_JSON_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:\{|//|/\*)")
_FORM = 'this route takes {"inputs": ..., "parameters": {...}}'


class NoParameters(msgspec.Struct, kw_only=True):
    """A task's own are the fields of a subclass."""


async def answer_inputs(request: Request) -> Reply:
    call = request.call
    model = call.model(request.model)
    if not isinstance(task := model.task, HubTask):
        raise Invalid(
            f"model {model.name!r} takes no text or file here; `ortserve inspect` gives its task. "
            f"Its rows go to /v1/models/{model.name}:predict"
        )
    call.refuse_if_hopeless(model)
    inputs, parameters = await _read(request, task)
    if isinstance(inputs, list) and len(inputs) > MAX_TEXTS:
        raise Invalid(f"inputs has {len(inputs)} entries, and one request may have {MAX_TEXTS}")
    reply = await task.with_parameters(parameters).reply(call, model, inputs)
    if isinstance(reply, Reply):
        return reply
    return Reply([orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)])


async def _read(request: Request, task: "HubTask") -> tuple[Any, Json]:
    content_type, body = request.headers.get(b"content-type", b"").lower(), request.body
    if is_multipart(content_type) and isinstance(task, TakesRows):
        return await asyncio.to_thread(read_row, request, task.row_schemas[0])
    if not _JSON_START.match(body) and len(body):
        # No such file starts as JSON does. Text may be broken JSON, so its type must say.
        if task.bulk.holds in ("image", "audio"):
            return body, {}
        if content_type.startswith(b"text/plain"):
            request.call.hold(4 * len(body))  # A character may take four bytes.
            try:
                return str(body, "utf-8-sig"), {}
            except UnicodeDecodeError:
                raise Invalid("the body is not UTF-8 text") from None
    try:
        fields, _ = await read_document(body, _BODY, STRINGS, lift=False)
    except Invalid as error:
        raise Invalid(f"{error}; {_FORM}") from None
    if (text := fields.pop("inputs", None)) is None:
        raise Invalid(f"inputs is missing; {_FORM}")
    try:
        inputs = _INPUTS.decode(text)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"inputs: {explain(error, text).replace('`$', '`inputs')}") from None
    # Of Hugging Face's own service: whether to wait for a model, and to use its cache.
    fields.pop("options", None)
    parameters = read_parameters(fields.pop("parameters")) if "parameters" in fields else {}
    if fields:
        # The client puts the parameters of embeddings here.
        parameters |= read_parameters(msgspec.Raw(msgspec.json.encode(fields)))
    return inputs, parameters


HUB_ENDPOINT = Endpoint("/models/{name}", answer_inputs)


class HubTask(Task, TakesParameters):
    """Answers as transformers' pipeline of its name does. A subclass adds `reply`."""

    endpoints: ClassVar[tuple[Endpoint, ...]] = (HUB_ENDPOINT,)
    optional = True
    # The defaults. A subclass gives an instance of its own struct.
    parameters: Any = NoParameters()
    # The JSON Schemas of `inputs` and of the reply, where `inputs` is not a list.
    hub_schemas: ClassVar[tuple[Json, Json]]

    @classmethod
    def openapi_paths(cls, names: Sequence[str]) -> Json:
        inputs, reply = cls.hub_schemas
        request = record({"inputs": inputs}, parameters=schema_of(type(cls.parameters)))
        summary = cls.name.replace("-", " ").capitalize()
        return {
            f"/models/{quote(name, safe='')}": path_item(
                _operation(name), f"{summary} by {name}", request, reply, STRING, tag="Models"
            )
            for name in names
        }

    def example(self, model: Model) -> Example:
        body = json.dumps({"inputs": self.hub_schemas[0]["examples"][0]})
        return Example(f"models/{quote(model.name, safe='')}", body)

    @classmethod
    def check_parameters(cls, parameters: Json) -> Any:
        kind = type(cls.parameters)
        if unknown := parameters.keys() - kind.__struct_fields__:
            raise Invalid(
                f"the parameter {quoted(min(unknown))} is not supported; this model takes "
                + listed(kind.__struct_fields__)
            )
        try:
            return msgspec.convert(parameters, kind)
        except msgspec.ValidationError as error:
            raise Invalid(clip(str(error).replace("`$", "`parameters"), 300)) from None

    def with_parameters(self, parameters: Json) -> Self:
        if not parameters:
            return self
        changed = copy.copy(self)
        changed.parameters = self.check_parameters(parameters)
        return changed

    async def reply(self, call: Call, model: Model, inputs: Any) -> Any:
        raise NotImplementedError


class HubRowTask(HubTask):
    """Each of its inputs is a row. A subclass adds `read` and `answer`.

    With `TakesRows` and its schemas, it answers the same rows on `:predict`.
    """

    # How many rows `answer` is given at a time, which bounds a request's memory.
    rows_at_once: ClassVar[int] = MAX_TEXTS

    async def reply(self, call: Call, model: Model, inputs: Any) -> Any:
        if isinstance(inputs, list):
            return await self.predict_rows(call, model, inputs)
        return (await self.predict_rows(call, model, [inputs]))[0]

    async def predict_rows(self, call: Call, model: Model, rows: list[Any]) -> list[Any]:
        results: list[Any] = []
        for first in range(0, len(rows), self.rows_at_once):
            inputs = {}
            for index, row in enumerate(rows[first : first + self.rows_at_once], first):
                with blaming(number := index if len(rows) > 1 else None):
                    inputs[number] = self.read(row)
            results += await self.answer(call, model, inputs)
        return results

    def read(self, row: Any) -> Any:
        """One input, from a row that nothing has checked. Raises Invalid."""
        raise NotImplementedError

    async def answer(self, call: Call, model: Model, inputs: dict[int | None, Any]) -> list[Any]:
        """A result for each input. They are keyed by their numbers, for `blaming`."""
        raise NotImplementedError


@contextlib.contextmanager
def blaming(number: int | None) -> Iterator[None]:
    """Says in an error which of several inputs is at fault."""
    try:
        yield
    except (Invalid, TooLarge) as error:
        raise error if number is None else type(error)(f"input {number}: {error}") from None


def read_texts(row: Any, required: tuple[str, ...], optional: tuple[str, ...] = ()) -> list[Any]:
    """An object's strings, in this order. A bare string stands for the only required one."""
    if isinstance(row, str) and len(required) == 1:
        row = {required[0]: row}
    names = (*required, *optional)
    if not isinstance(row, dict):
        bare = "a string, or " if len(required) == 1 else ""
        raise Invalid(f"an input must be {bare}an object with {listed(names)}")
    if unknown := row.keys() - names:
        raise Invalid(f"{quoted(min(unknown))} is no field of an input, which has {listed(names)}")
    for name in names:
        if not isinstance(row.get(name), str) and (name in required or row.get(name) is not None):
            raise Invalid(f"{name} {'is missing' if row.get(name) is None else 'must be a string'}")
    return [row.get(name) for name in names]


def _operation(name: str) -> str:
    """Legal and distinct in every language, whatever the model's name."""
    plain = "_".join(re.findall(r"[a-z]+|[0-9]+", name.lower()))
    digest = (
        "" if re.fullmatch(r"[a-z]+[0-9]*", name) else hashlib.sha256(name.encode()).hexdigest()
    )
    return f"answer_{plain}_{digest[:6]}".rstrip("_")


def schema_of(parameters: type) -> Json:
    """With no unions, which break generated clients: null is as good as absent."""
    properties = {}
    fields = msgspec.json.schema(parameters)["$defs"][parameters.__name__]["properties"]
    for name, field in fields.items():
        options = (option for option in field.pop("anyOf", [{}]) if option.get("type") != "null")
        field = {key: value for key, value in (next(options) | field).items() if value is not None}
        properties[name] = field | (STRING if "enum" in field else {})
    return {"type": "object", "properties": properties}
