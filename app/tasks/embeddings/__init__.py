"""POST /v1/embeddings, as OpenAI's clients call it."""

import binascii
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import msgspec
import numpy as np
import orjson

from ortserve.app.errors import Invalid
from ortserve.app.formats.entry import ServedModel
from ortserve.app.formats.sentence_files import POOLED
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.capabilities import EmbedsPictures
from ortserve.app.protocol.exchange import Reply, Request
from ortserve.app.protocol.footprint import hold_json_of
from ortserve.app.protocol.schemas import STRING, Json, list_of, path_item, record
from ortserve.app.task_api import routes
from ortserve.app.task_api.hub_task import HUB_ENDPOINT, NoParameters
from ortserve.app.task_api.task import Bulk, Endpoint, Example
from ortserve.app.tasks.embeddings.inputs import read_items
from ortserve.app.tasks.embeddings.pooling import VectorPlanner
from ortserve.app.text import bodies
from ortserve.app.text.feeds import TokenisedTexts
from ortserve.app.text.model import TextModel
from ortserve.app.text.plan import text_settings_files
from ortserve.app.text.task import TextTask
from ortserve.app.text.tei import TOKENIZE
from ortserve.workers.ipc.tensors import Array


class _Body(bodies.TextBody, kw_only=True):
    input: msgspec.Raw
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None
    normalize: bool | None = None
    input_type: str | None = None


_FOREIGN: bodies.Foreign = {
    **bodies.FOREIGN,
    **dict.fromkeys(("normalized", "normalize_embeddings", "use_activation"), ((), "normalize")),
    **dict.fromkeys(
        ("output_dimension", "output_dimensionality", "truncate_dim"), ((), "dimensions")
    ),
    **dict.fromkeys(("task", "task_type"), ((), "prompt_name")),
    **dict.fromkeys(
        ("embedding_type", "embedding_types", "output_dtype", "embed_dtype", "precision"),
        (("float", "float32", ["float"]), ""),
    ),
    **dict.fromkeys(("late_chunking", "return_multivector"), ((False,), "")),
    "pooling": ((), "`pooling` in model.yaml"),
    "endianness": (("little", "native"), ""),
    "modality": (("text",), ""),
}
_READER = bodies.BodyReader(_Body, "/v1/embeddings", _FOREIGN)
_ITEM = b'{"object":"embedding","index":%d,"embedding":%b}'
_REPLY = b'{"object":"list","data":[%b],"model":%b,"usage":{"prompt_tokens":%d,"total_tokens":%d}}'
VECTOR = list_of({"type": "number", "format": "float"})
_OF_PICTURES = ("image-embeddings", "image-text-embeddings")
_EXAMPLE = {"input": ["A first text", "and a second"]}


async def embeddings(request: Request) -> Reply:
    call = request.call
    pictures = len(request.body) > routes.MAX_CHARACTERS and any(
        task in _OF_PICTURES for task in call.inference.directory.tasks().values()
    )
    body = await _READER.read(request.body, may_hold_files=pictures)
    # A request that names no model means the one for texts, if there is one.
    for_texts = not body.model and Embedder.name in call.inference.directory.tasks().values()
    model = routes.choose_model(call, Embedder.name, body.model, *() if for_texts else _OF_PICTURES)
    call.refuse_if_hopeless(model)
    if isinstance(model.task, EmbedsPictures):
        inputs, parameters = await _picture_inputs(body)
        vectors, tokens = await model.task.embed_inputs(call, model, inputs, parameters), 0
    else:
        embedder = cast(Embedder, model.task)
        groups = await _tokens(call, embedder.text, body)
        vectors = await embedder.vectors(call, model, groups, body.dimensions, body.normalize)
        tokens = groups.tokens
    hold_json_of(call, {"vectors": vectors})
    data = []
    for index in range(len(vectors)):
        if body.encoding_format == "base64":
            vector = b'"%b"' % binascii.b2a_base64(vectors[index], newline=False)
        else:
            vector = orjson.dumps(vectors[index], option=orjson.OPT_SERIALIZE_NUMPY)
        data.append(_ITEM % (index, vector))
    name = orjson.dumps(model.name)
    return Reply([_REPLY % (b",".join(data), name, tokens, tokens)])


EMBEDDINGS = Endpoint("/v1/embeddings", embeddings, openai=True)


async def _picture_inputs(body: _Body) -> tuple[list[str], Json]:
    """With the parameters of a model that takes pictures."""
    if body.prompt or body.prompt_name or body.truncate is False or body.cuts_left():
        raise Invalid("a model that takes pictures has no prompts, and cuts a long text's end")
    items = await read_items(body.input)
    if not isinstance(items[0], str):
        raise Invalid("input must be a string or a list of them, with each picture as a data: URL")
    routes.check_size("input", len(items), 0)
    return items, {"dimensions": body.dimensions, "normalize": body.normalize}


class _TeiBody(bodies.TextBody, kw_only=True):
    inputs: msgspec.Raw
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None
    normalize: bool | None = True


_TEI_READER = bodies.BodyReader(_TeiBody, "/embed", {**_FOREIGN, "input_type": ((), "prompt_name")})


async def tei_embed(request: Request) -> Reply:
    call = request.call
    given = await _TEI_READER.read(request.body)
    model = routes.choose_model(call, Embedder.name, given.model)
    call.refuse_if_hopeless(model)
    fields = {name: getattr(given, name) for name in bodies.TextBody.__struct_fields__}
    groups = await _tokens(call, model.task.text, _Body(input=given.inputs, **fields))
    vectors = await model.task.vectors(call, model, groups, given.dimensions, given.normalize)
    hold_json_of(call, {"vectors": vectors})
    return Reply([orjson.dumps(vectors, option=orjson.OPT_SERIALIZE_NUMPY)])


class EmbeddingParameters(NoParameters, kw_only=True):
    normalize: bool | None = None
    prompt_name: str | None = None
    truncate: bool | None = True
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None
    encoding_format: Literal["float"] | None = None


class Embedder(TextTask):
    planner = VectorPlanner
    outputs = ()
    endpoints = (
        EMBEDDINGS,
        Endpoint("/embed", tei_embed),
        TOKENIZE,
        HUB_ENDPOINT,
    )
    optional = False
    parameters: EmbeddingParameters = EmbeddingParameters()
    hub_schemas = (STRING | {"examples": ["A text"]}, VECTOR)
    bulk = Bulk("texts")
    keys = ("pooling", "normalize", "max_length", "prompts")

    @classmethod
    def settings_files(cls, folder: Path) -> list[Path]:
        return text_settings_files(folder)

    @classmethod
    def openapi_paths(cls, names: Sequence[str]) -> Json:
        return embeddings_path(names, _EXAMPLE) | _tei_path() | super().openapi_paths(names)

    def example(self, model: Model) -> Example:
        return Example(
            "v1/embeddings", json.dumps({"model": model.name, **_EXAMPLE}, ensure_ascii=False)
        )

    def __init__(self, served: ServedModel) -> None:
        super().__init__(served)
        self._refusal: str | None = served.entry.task_options.get("refusal")
        self._output: str = served.entry.task_options.get("output", "")
        self._normalize: bool = served.entry.task_options["normalize"]
        self._width: int | None = served.entry.task_options.get("truncate_dim")

    async def reply(self, call: Call, model: Model, inputs: Any) -> Any:
        """The client's `feature_extraction`, or for an object its `sentence_similarity`."""
        asked, texts = self.parameters, inputs if isinstance(inputs, list) else [inputs]
        compares = isinstance(inputs, dict) and inputs.keys() == {"source_sentence", "sentences"}
        if compares and isinstance(inputs["sentences"], list):
            texts = [inputs["source_sentence"], *inputs["sentences"]]
        if not texts or not all(isinstance(text, str) for text in texts):
            raise Invalid(
                'inputs must be a string, a list of them, or {"source_sentence", "sentences"}'
            )
        prompt = self.text.prompts.choose(name=asked.prompt_name)
        routes.check_size("inputs", len(texts), sum(map(len, texts)) + len(prompt) * len(texts))
        left = asked.truncation_direction.lower() == "left" if asked.truncation_direction else None
        groups = await self.text.from_texts(call, texts, asked.truncate is not False, left, prompt)
        vectors = await self.vectors(
            call, model, groups, asked.dimensions, compares or asked.normalize
        )
        if compares:
            return vectors[1:] @ vectors[0]
        hold_json_of(call, {"vectors": vectors})
        return vectors if isinstance(inputs, list) else vectors[0]

    async def embed(
        self, call: Call, model: Model, texts: list[str], prompt_name: str | None = None
    ) -> Array:
        """One float32 vector for each of one or more texts."""
        prompt = self.text.prompts.choose(name=prompt_name)
        return await self.vectors(
            call, model, await self.text.from_texts(call, texts, prompt=prompt)
        )

    async def vectors(
        self,
        call: Call,
        model: Model,
        groups: TokenisedTexts,
        dimensions: int | None = None,
        normalize: bool | None = None,
    ) -> Array:
        if self._refusal:
            raise Invalid(f"{model.name!r} cannot embed texts yet: {self._refusal}")
        if normalize is False and self._normalize:
            raise Invalid(
                f"normalize is false, but {model.name!r} normalises its vectors; leave it out, "
                "or serve the model with `normalize: false` in model.yaml"
            )
        vectors = await self.text.run(call, model, groups, self._output)
        size = vectors.shape[1]
        if dimensions and dimensions > size:
            raise Invalid(f"dimensions is {dimensions}, but {model.name!r} gives {size}")
        if self._normalize and self._output == POOLED:
            vectors = unit(vectors)
        if (width := dimensions or self._width) and width < size:
            vectors = vectors[:, :width].copy()
            # OpenAI scales a shortened vector again, and sentence-transformers does not.
            normalize = normalize or (self._normalize and dimensions is not None)
        return unit(vectors) if normalize else vectors


def unit(vectors: Array) -> Array:
    scaled: Array = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    return scaled


async def _tokens(call: Call, text: TextModel, body: _Body) -> TokenisedTexts:
    items = await read_items(body.input)
    prompt = text.prompts.choose(body.prompt, body.prompt_name, body.input_type)
    routes.check_size("input", len(items), sum(map(len, items)) + len(prompt) * len(items))
    if isinstance(items[0], str):
        return await text.from_texts(call, items, body.truncate, body.cuts_left(), prompt)
    if prompt and (body.prompt, body.prompt_name, body.input_type) != (None, None, None):
        raise Invalid("a prompt cannot be put before token ids; send text")
    return await text.from_ids(call, items, body.truncate, body.cuts_left())


def embeddings_path(names: Sequence[str], example: Json) -> Json:
    # Unions with a list in them break generated clients, so the two that OpenAI has are untyped.
    request = record(
        {
            "input": {
                "description": f"A string, a list of up to {routes.MAX_TEXTS} strings, "
                "a list of token ids, or a list of such lists"
            }
        },
        model={"type": "string", "description": f"One of: {', '.join(names)}"},
        encoding_format={"type": "string", "enum": ["float", "base64"]},
        dimensions={"type": "integer", "minimum": 1, "description": "Keep the first so many"},
        normalize={"type": "boolean", "description": "Scale each vector to length 1"},
        input_type={"type": "string", "description": "query or document: chooses the prompt"},
        **bodies.schema(),
    )
    request["examples"] = [{"model": names[0], **example}]
    vector = {"description": "A list of numbers, or little-endian float32 in base64"}
    item = record({"object": STRING, "index": {"type": "integer"}, "embedding": vector})
    usage = record({"prompt_tokens": {"type": "integer"}, "total_tokens": {"type": "integer"}})
    reply = record({"object": STRING, "data": list_of(item), "model": STRING, "usage": usage})
    error = record({"message": STRING, "type": STRING})
    summary = "One vector for each text or picture"
    return {"/v1/embeddings": path_item("embeddings", summary, request, reply, error)}


def _tei_path() -> Json:
    summary = "One vector for each text"
    tei = record(
        {"inputs": list_of(STRING) | {"examples": [["A first text", "and a second"]]}},
        normalize={"type": "boolean", "default": True},
        dimensions={"type": "integer", "minimum": 1},
        **bodies.schema(),
    )
    return {"/embed": path_item("tei_embed", summary, tei, list_of(VECTOR), STRING)}
