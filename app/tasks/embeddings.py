"""POST /v1/embeddings, as OpenAI's clients call it."""

import base64
from collections.abc import Iterable
from typing import Annotated, Any, Literal, cast

import msgspec
import numpy as np
import orjson

from app.errors import Invalid, TooLarge
from app.inference.call import Call
from app.inference.model import Model
from app.models.entry import ServedModel
from app.protocol.documents import explain, read_document
from app.protocol.exchange import Reply, Request
from app.tasks import text_routes
from app.tasks.text_model import Groups, TextModel
from app.tasks.text_routes import record
from workers.tensors import Array


class _Body(msgspec.Struct):
    input: msgspec.Raw
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None
    truncate: bool = True


_DECODER = msgspec.json.Decoder(_Body)
_TEXTS = msgspec.json.Decoder(str | list[str])
_TEXTS_OR_IDS = msgspec.json.Decoder(str | list[str | int | list[int]])
# Decoded, token ids take up to twenty times the bytes of their JSON.
_MAX_ID_BYTES = 16_000_000


class Embedder:
    def __init__(self, served: ServedModel) -> None:
        self.text = TextModel(served)
        self._output: str = served.entry.task_options["output"]
        self._normalize: bool = served.entry.task_options["normalize"]

    async def embed(self, call: Call, model: Model, texts: list[str]) -> Array:
        """One float32 vector for each of one or more texts."""
        return await self.vectors(call, model, await self.text.from_texts(texts))

    async def vectors(
        self, call: Call, model: Model, groups: Groups, dimensions: int | None = None
    ) -> Array:
        vectors = await self.text.run(call, model, groups, self._output)
        size = vectors.shape[1]
        if dimensions in (None, size):
            return vectors
        if dimensions and dimensions > size:
            raise Invalid(f"dimensions is {dimensions}, but {model.name!r} gives {size}")
        vectors = vectors[:, :dimensions].copy()
        if self._normalize:
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        return vectors


async def embeddings(request: Request) -> Reply:
    call = request.call
    body, _ = await read_document(request.body, _DECODER, lift=False)
    model = text_routes.choose_model(call, "embeddings", body.model)
    call.refuse_if_hopeless(model)
    embedder = cast(Embedder, model.task)
    groups = await _tokens(embedder.text, body)
    vectors = await embedder.vectors(call, model, groups, body.dimensions)
    encoded: Iterable[Any] = vectors
    if body.encoding_format == "base64":
        encoded = (base64.b64encode(vector.tobytes()).decode() for vector in vectors)
    reply = {
        "object": "list",
        "data": [
            {"object": "embedding", "index": index, "embedding": vector}
            for index, vector in enumerate(encoded)
        ],
        "model": model.name,
        "usage": {"prompt_tokens": groups.tokens, "total_tokens": groups.tokens},
    }
    return Reply([orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)])


def _items(given: msgspec.Raw) -> list[Any]:
    large = len(given) > _MAX_ID_BYTES
    try:
        items = (_TEXTS if large else _TEXTS_OR_IDS).decode(given)
    except (ValueError, RecursionError) as error:
        if large and isinstance(error, msgspec.ValidationError):
            raise TooLarge(
                f"an input of over {_MAX_ID_BYTES} bytes may hold only strings"
            ) from None
        raise Invalid(f"input: {explain(error, given).replace('`$', '`input')}") from None
    return [items] if isinstance(items, str) else list(items)


async def _tokens(text: TextModel, body: _Body) -> Groups:
    items = _items(body.input)
    kinds = set(map(type, items))
    if not kinds:
        raise Invalid("input is an empty list")
    if len(kinds) > 1:
        raise Invalid("input must hold only strings, only token ids, or only lists of token ids")
    if kinds == {int}:
        items = [items]
    text_routes.check_size("input", len(items), sum(map(len, items)))
    if kinds == {str}:
        return await text.from_texts(items, body.truncate)
    return await text.from_ids(items, body.truncate)


def openapi_paths(models: Iterable[Model]) -> dict[str, Any]:
    names = text_routes.names_for("embeddings", models)
    if not names:
        return {}
    # Unions with a list in them break generated clients, so the two that OpenAI has are untyped.
    request = record(
        {
            "input": {
                "description": f"A string, a list of up to {text_routes.MAX_TEXTS} strings, "
                "a list of token ids, or a list of such lists"
            }
        },
        model={"type": "string", "description": f"One of: {', '.join(names)}"},
        encoding_format={"type": "string", "enum": ["float", "base64"]},
        dimensions={"type": "integer", "minimum": 1, "description": "Keep the first so many"},
        truncate={"type": "boolean", "default": True, "description": "Cut text that is too long"},
    )
    request["examples"] = [{"model": names[0], "input": ["A first text", "and a second"]}]
    vector = {"description": "A list of numbers, or little-endian float32 in base64"}
    item = record({"object": {"type": "string"}, "index": {"type": "integer"}, "embedding": vector})
    usage = record({"prompt_tokens": {"type": "integer"}, "total_tokens": {"type": "integer"}})
    reply = record(
        {
            "object": {"type": "string"},
            "data": {"type": "array", "items": item},
            "model": {"type": "string"},
            "usage": usage,
        }
    )
    error = record({"message": {"type": "string"}, "type": {"type": "string"}})
    summary = "One vector for each text"
    return {"/v1/embeddings": text_routes.path_item("embeddings", summary, request, reply, error)}
