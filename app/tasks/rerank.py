"""POST /v1/rerank: a cross-encoder scores each document against a query."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, cast

import msgspec
import numpy as np
import orjson

from app.errors import Failed, Invalid
from app.inference.call import Call
from app.inference.model import Model
from app.models.entry import ServedModel
from app.protocol.exchange import Reply, Request
from app.tasks import text_fields, text_routes
from app.tasks.text_model import Groups, TextModel
from app.tasks.text_routes import record
from workers.tensors import Array

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda logits: logits,
    "Sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "Tanh": np.tanh,
}


class _Document(msgspec.Struct):
    text: str


class _Body(text_fields.TextBody, kw_only=True):
    query: str
    documents: list[str | _Document]
    top_n: Annotated[int, msgspec.Meta(ge=1)] | None = None
    return_documents: bool = False
    raw_scores: bool | None = None
    max_tokens_per_doc: int | None = None


_FOREIGN: text_fields.Foreign = {
    **text_fields.FOREIGN,
    **dict.fromkeys(("normalize", "activation", "activation_fn"), ((), "raw_scores")),
    "use_activation": ((True,), "raw_scores"),
    "apply_softmax": ((False,), ""),
    "top_k": ((), "top_n"),
    "input_type": ((), "prompt_name"),
    "rank_fields": ((["text"],), ""),
    "max_chunks_per_doc": ((1,), ""),
}
_READER = text_fields.BodyReader(_Body, "/v1/rerank", _FOREIGN)


class Reranker:
    def __init__(self, served: ServedModel) -> None:
        self.text = TextModel(served)
        outputs = [spec.name for spec in served.findings.outputs]
        self._output = "logits" if "logits" in outputs else outputs[0]
        self._activation = _ACTIVATIONS[served.entry.task_options["activation"]]

    async def scores(self, call: Call, model: Model, groups: Groups, raw: bool = False) -> Array:
        logits = await self.text.run(call, model, groups, self._output)
        if logits.size != len(logits):
            raise Failed(
                f"model {model.name!r} gives {logits[0].size} numbers for each pair, "
                "and reranking needs one"
            )
        scores = logits.ravel().astype(np.float64)
        return scores if raw else self._activation(scores)


async def rerank(request: Request) -> Reply:
    call = request.call
    body = await _READER.read(request.body)
    model = text_routes.choose_model(call, "rerank", body.model)
    call.refuse_if_hopeless(model)
    texts = [item if isinstance(item, str) else item.text for item in body.documents]
    reranker = cast(Reranker, model.task)
    if body.max_tokens_per_doc is not None and body.max_tokens_per_doc < reranker.text.max_length:
        raise Invalid(
            f"max_tokens_per_doc below the model's length of {reranker.text.max_length} is not "
            "supported; leave it out"
        )
    prompt = reranker.text.prompts.choose(body.prompt, body.prompt_name)
    # The query is tokenised again with each document.
    characters = (len(prompt) + len(body.query)) * len(texts) + sum(map(len, texts))
    text_routes.check_size("documents", len(texts), characters)
    results: list[dict[str, Any]] = []
    tokens = 0
    if texts:
        pairs = [(body.query, text) for text in texts]
        groups = await reranker.text.from_texts(pairs, body.truncate, body.cuts_left(), prompt)
        scores = await reranker.scores(call, model, groups, raw=bool(body.raw_scores))
        tokens = groups.tokens
        for index in np.argsort(-scores, kind="stable")[: body.top_n].tolist():
            document = {"document": {"text": texts[index]}} if body.return_documents else {}
            results.append({"index": index, "relevance_score": float(scores[index]), **document})
    reply = {"model": model.name, "results": results, "usage": {"total_tokens": tokens}}
    return Reply([orjson.dumps(reply)])


def openapi_paths(models: Iterable[Model]) -> dict[str, Any]:
    names = text_routes.names_for("rerank", models)
    if not names:
        return {}
    string = {"type": "string"}
    documents = {"type": "array", "items": string, "maxItems": text_routes.MAX_TEXTS}
    request = record(
        {"query": string, "documents": documents},
        model={"type": "string", "description": f"One of: {', '.join(names)}"},
        top_n={"type": "integer", "minimum": 1, "description": "Return only the best so many"},
        return_documents={"type": "boolean", "default": False},
        raw_scores={"type": "boolean", "default": False, "description": "Give the logits"},
        **text_fields.schema(),
    )
    request["examples"] = [
        {"model": names[0], "query": "Who eats hay?", "documents": ["Cats purr.", "Cows graze."]}
    ]
    result = record(
        {"index": {"type": "integer"}, "relevance_score": {"type": "number", "format": "double"}},
        document=record({"text": string}),
    )
    reply = record(
        {
            "model": string,
            "results": {"type": "array", "items": result},
            "usage": record({"total_tokens": {"type": "integer"}}),
        }
    )
    summary = "Documents by relevance to a query, best first"
    return {"/v1/rerank": text_routes.path_item("rerank", summary, request, reply, error=string)}
