"""POST /v1/rerank: a cross-encoder scores each document against a query."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, cast

import msgspec
import numpy as np
import orjson

from app.errors import Failed, UserError
from app.inference.call import Call
from app.inference.model import Model
from app.models.entry import ServedModel
from app.models.files import read_json
from app.protocol.documents import read_document
from app.protocol.exchange import Reply, Request
from app.tasks import text_routes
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


class _Body(msgspec.Struct):
    query: str
    documents: list[str | _Document]
    model: str | None = None
    top_n: Annotated[int, msgspec.Meta(ge=1)] | None = None
    return_documents: bool = False
    truncate: bool = True


_DECODER = msgspec.json.Decoder(_Body)


class Reranker:
    def __init__(self, served: ServedModel) -> None:
        self.text = TextModel(served)
        outputs = [spec.name for spec in served.findings.outputs]
        self._output = "logits" if "logits" in outputs else outputs[0]
        activation = _activation(Path(served.entry.folder))
        if activation not in _ACTIVATIONS:
            raise UserError(
                f"{served.entry.name} asks for the activation {activation}; "
                f"reranking supports {', '.join(_ACTIVATIONS)}"
            )
        self._activation = _ACTIVATIONS[activation]

    async def scores(self, call: Call, model: Model, groups: Groups) -> Array:
        logits = await self.text.run(call, model, groups, self._output)
        if logits.size != len(logits):
            raise Failed(
                f"model {model.name!r} gives {logits[0].size} numbers for each pair, "
                "and reranking needs one"
            )
        return self._activation(logits.ravel().astype(np.float64))


def _activation(folder: Path) -> str:
    """What sentence-transformers' CrossEncoder applies: the one that the files name, or Sigmoid."""
    settings = read_json(folder / "config_sentence_transformers.json")
    config = read_json(folder / "config.json")
    named = (
        settings.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    return str(named or "Sigmoid").rpartition(".")[2]


async def rerank(request: Request) -> Reply:
    call = request.call
    body, _ = await read_document(request.body, _DECODER, lift=False)
    model = text_routes.choose_model(call, "rerank", body.model)
    call.refuse_if_hopeless(model)
    texts = [item if isinstance(item, str) else item.text for item in body.documents]
    # The query is tokenised again with each document.
    characters = len(body.query) * len(texts) + sum(map(len, texts))
    text_routes.check_size("documents", len(texts), characters)
    results: list[dict[str, Any]] = []
    tokens = 0
    if texts:
        reranker = cast(Reranker, model.task)
        groups = await reranker.text.from_texts([(body.query, t) for t in texts], body.truncate)
        scores = await reranker.scores(call, model, groups)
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
        truncate={"type": "boolean", "default": True, "description": "Cut pairs that are too long"},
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
