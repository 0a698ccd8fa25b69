"""Text Embeddings Inference's /tokenize and /info, which any text encoder answers."""

from importlib.metadata import version
from itertools import accumulate

import orjson

from ortserve.app.errors import Invalid, NotLoaded
from ortserve.app.formats.entry import ModelEntry
from ortserve.app.inference.call import Call, open_call
from ortserve.app.inference.client import Inference
from ortserve.app.inference.model import Model
from ortserve.app.protocol.exchange import Reply, Request
from ortserve.app.protocol.schemas import (
    BOOLEAN,
    INTEGER,
    OBJECT,
    STRING,
    Json,
    list_of,
    operation,
    path_item,
    record,
)
from ortserve.app.task_api import routes
from ortserve.app.task_api.hub_task import blaming
from ortserve.app.task_api.task import Endpoint
from ortserve.app.text import bodies
from ortserve.app.text.model import LOCATED_BYTES, TextModel, by_size, keep, leased
from ortserve.app.text.sequences import CLASSIFIERS
from ortserve.app.text.spans import check_characters

ENCODERS = (
    *("embeddings", "sparse-embeddings", "rerank", "fill-mask", *CLASSIFIERS),
    *("token-classification", "question-answering"),
)
_KINDS = {"rerank": "reranker"} | dict.fromkeys(CLASSIFIERS, "classifier")


class _TokenizeBody(bodies.TextBody, kw_only=True):
    inputs: str | list[str]
    add_special_tokens: bool = True
    # Nothing is cut, so that a client can count a text's tokens.
    truncate: bool = False


_READER = bodies.BodyReader(_TokenizeBody, "/tokenize", {})


def _encoder(call: Call, asked: str | None) -> tuple[Model, TextModel]:
    model = routes.choose_model(call, "text", asked, *ENCODERS)
    if not isinstance(text := getattr(model.task, "text", None), TextModel):
        raise Invalid(f"model {model.name!r} serves only its tensors; the server's log says why")
    return model, text


async def tokenize(request: Request) -> Reply:
    call = request.call
    body = await _READER.read(request.body)
    _, text = _encoder(call, body.model)
    if body.truncate:
        raise Invalid("/tokenize cuts no text; leave truncate out")
    prompt = text.prompts.choose(body.prompt, body.prompt_name)
    inputs = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    routes.check_size("inputs", len(inputs), sum(map(len, inputs)) + len(prompt) * len(inputs))
    pieces = []
    for number, given in enumerate(inputs):
        with blaming(number if len(inputs) > 1 else None):
            check_characters("the text", whole := prompt + given)
            pieces.append(await by_size(len(whole), _tokens, call, text, whole, body))
        keep(call, 2 * len(pieces[-1]))
    return Reply([b"[%b]" % b",".join(pieces)])


def _tokens(call: Call, model: TextModel, text: str, body: _TokenizeBody) -> bytes:
    """As in that server, a token's place is in bytes of UTF-8."""

    def special(ids: list[int]) -> list[Json]:
        fields = {"special": True, "start": None, "stop": None}
        tokens = [{"id": each, "text": model.tokenizer.token(each), **fields} for each in ids]
        return tokens if body.add_special_tokens else []

    ids, spans, _ = model.locate(call, text)
    with leased(call, 3 * LOCATED_BYTES * len(ids) + 40 * len(text)):
        at = list(accumulate((len(character.encode()) for character in text), initial=0))
        tokens = [
            {"id": each, "text": text[a:b], "special": False, "start": at[a], "stop": at[b]}
            for each, (a, b) in zip(ids, spans, strict=True)
        ]
        template = model.template
        return orjson.dumps(special(template.opening) + tokens + special(template.closing))


TOKENIZE = Endpoint("/tokenize", tokenize)


async def info(inference: Inference, asked: str | None) -> Json:
    """Less the fields for that server's own queue, whose sizes are measured here and not set."""
    try:
        with open_call(inference) as call:
            model, text = _encoder(call, asked)
    except NotLoaded as absent:
        await inference.loaded(absent.name)
        return await info(inference, asked)
    entry = model.entry
    assert entry.load_spec
    return {
        "model_id": model.name,
        "model_sha": None,
        "model_dtype": entry.load_spec.precision.replace("fp", "float"),
        "model_type": _kind(entry),
        "max_input_length": text.max_length,
        "max_client_batch_size": routes.MAX_TEXTS,
        "auto_truncate": True,
        "version": version("ortserve"),
    }


def _kind(entry: ModelEntry) -> Json:
    assert entry.load_spec
    if entry.task == "sparse-embeddings":
        return {"embedding": {"pooling": "splade"}}
    if entry.task == "embeddings":
        pooling = next((each.kind for each in entry.load_spec.reductions if each.internal), None)
        return {"embedding": {"pooling": "cls" if pooling == "first_token" else pooling}}
    labels = dict(enumerate(entry.task_options.get("labels", ())))
    names = {"id2label": labels, "label2id": {name: n for n, name in labels.items()}}
    return {_KINDS.get(entry.task, entry.task): names}


def openapi_paths(name: str) -> Json:
    """Its examples ask for the model of this name."""
    request = record(
        {"inputs": list_of(STRING)},
        model=STRING,
        add_special_tokens=BOOLEAN | {"default": True},
        prompt_name=STRING,
    )
    place = {"description": "In bytes of UTF-8; null for a special token"}
    token = record({"id": INTEGER, "text": STRING, "special": BOOLEAN}, start=place, stop=place)
    facts = record({"model_id": STRING, "model_type": OBJECT, "max_input_length": INTEGER})
    described = operation("tei_info", "A text encoder's kind and limits", facts)
    described["parameters"] = [{"name": "model", "in": "query", "schema": STRING, "example": name}]
    summary = "Each text's tokens"
    item = path_item("tei_tokenize", summary, request, list_of(list_of(token)), STRING)
    example = {"model": name, "inputs": ["A first text", "and a second"]}
    item["post"]["requestBody"]["content"]["application/json"]["example"] = example
    return {"/tokenize": item, "/info": {"get": described | {"tags": ["text"]}}}
