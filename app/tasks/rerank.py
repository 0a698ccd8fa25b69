"""A cross-encoder scores each document against a query, for Cohere's clients and TEI's.

Both expect a score from 0 to 1, so it is a sigmoid's, whatever activation the model's files name.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, cast

import msgspec
import numpy as np
import orjson

from ortserve.app.errors import Failed, Invalid
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.exchange import Reply, Request
from ortserve.app.protocol.schemas import NUMBER, STRING, Json, list_of, path_item, record
from ortserve.app.task_api import routes, scores
from ortserve.app.task_api.hub_task import HUB_ENDPOINT
from ortserve.app.task_api.task import Endpoint, Example
from ortserve.app.text import bodies
from ortserve.app.text.plan import TextPlanner, text_settings_files
from ortserve.app.text.sequences import TEI_PREDICT, SequenceTask, tei_predict_path
from ortserve.workers.ipc.tensors import Array


class _Document(msgspec.Struct):
    text: str


class _RerankBody(bodies.TextBody, kw_only=True):
    query: str
    documents: list[str | _Document]
    top_n: Annotated[int, msgspec.Meta(ge=1)] | None = None
    return_documents: bool | None = False
    raw_scores: bool | None = None
    max_tokens_per_doc: int | None = None


class _TeiRerankBody(bodies.TextBody, kw_only=True):
    query: str
    texts: list[str]
    raw_scores: bool | None = None
    return_text: bool | None = None


_FOREIGN: bodies.Foreign = {
    **bodies.FOREIGN,
    **dict.fromkeys(("normalize", "activation", "activation_fn"), ((), "raw_scores")),
    "use_activation": ((True,), "raw_scores"),
    "apply_softmax": ((False,), ""),
    "top_k": ((), "top_n"),
    "input_type": ((), "prompt_name"),
    "rank_fields": ((["text"],), ""),
    "max_chunks_per_doc": ((1,), ""),
}
_READER = bodies.BodyReader(_RerankBody, "/v1/rerank", _FOREIGN)
_TEI_READER = bodies.BodyReader(
    _TeiRerankBody, "/rerank", {**_FOREIGN, "top_n": ((), "/v1/rerank")}
)
_EXAMPLE = {"query": "Who eats hay?", "documents": ["Cats purr.", "Cows graze."]}


class _ScorePlanner(TextPlanner):
    kind = ("CrossEncoder", "sequence-classification", "logits")
    takes_pairs = True

    def _plan_outputs(self) -> None:
        self._files.check_modules(["Transformer"])
        names = self._config.section("id2label").values.values()
        self._options["labels"] = [str(name) for name in names] if len(names) == 1 else []
        regresses = self._config.get("problem_type") == "regression"
        self._options["function"] = "none" if regresses else "sigmoid"


async def rerank(request: Request) -> Reply:
    call = request.call
    body = await _READER.read(request.body)
    model = routes.choose_model(call, Reranker.name, body.model)
    call.refuse_if_hopeless(model)
    texts = [item if isinstance(item, str) else item.text for item in body.documents]
    reranker = cast(Reranker, model.task)
    if body.max_tokens_per_doc is not None and body.max_tokens_per_doc < reranker.text.max_length:
        raise Invalid(
            f"max_tokens_per_doc below the model's length of {reranker.text.max_length} is not "
            "supported; leave it out"
        )
    logits, tokens = await reranker.logits(call, model, body, texts)
    found = logits if body.raw_scores else scores.sigmoid(logits)
    results: list[dict[str, Any]] = []
    for index in np.argsort(-logits, kind="stable")[: body.top_n].tolist():
        document = {"document": {"text": texts[index]}} if body.return_documents else {}
        results.append({"index": index, "relevance_score": float(found[index]), **document})
    reply = {"model": model.name, "results": results, "usage": {"total_tokens": tokens}}
    return Reply([orjson.dumps(reply)])


async def tei_rerank(request: Request) -> Reply:
    call = request.call
    body = await _TEI_READER.read(request.body)
    model = routes.choose_model(call, Reranker.name, body.model)
    call.refuse_if_hopeless(model)
    logits, _ = await cast(Reranker, model.task).logits(call, model, body, body.texts)
    found = logits if body.raw_scores else scores.sigmoid(logits)
    results = [
        {"index": index, "score": float(found[index])}
        | ({"text": body.texts[index]} if body.return_text else {})
        for index in np.argsort(-logits, kind="stable").tolist()
    ]
    return Reply([orjson.dumps(results)])


class Reranker(SequenceTask):
    planner = _ScorePlanner
    outputs = ()
    endpoints = (
        Endpoint("/v1/rerank", rerank),
        Endpoint("/v2/rerank", rerank),
        Endpoint("/rerank", tei_rerank),
        HUB_ENDPOINT,
        TEI_PREDICT,
    )
    optional = False
    keys = ("max_length", "prompts")

    @classmethod
    def settings_files(cls, folder: Path) -> list[Path]:
        return text_settings_files(folder)

    @classmethod
    def openapi_paths(cls, names: Sequence[str]) -> Json:
        return _openapi_paths(names) | super().openapi_paths(names) | tei_predict_path()

    def example(self, model: Model) -> Example:
        return Example(
            "v1/rerank", json.dumps({"model": model.name, **_EXAMPLE}, ensure_ascii=False)
        )

    async def logits(
        self, call: Call, model: Model, body: _RerankBody | _TeiRerankBody, texts: list[str]
    ) -> tuple[Array, int]:
        """One for each text, and how many tokens were read."""
        prompt = self.text.prompts.choose(body.prompt, body.prompt_name)
        # The query is tokenised again with each document.
        characters = (len(prompt) + len(body.query)) * len(texts) + sum(map(len, texts))
        field = "documents" if isinstance(body, _RerankBody) else "texts"
        routes.check_size(field, len(texts), characters)
        if not texts:
            return np.empty(0), 0
        pairs = [(body.query, text) for text in texts]
        groups = await self.text.from_texts(call, pairs, body.truncate, body.cuts_left(), prompt)
        logits = await self.text.run(call, model, groups, self.output)
        if logits.size != len(logits):
            raise Failed(
                f"model {model.name!r} gives {logits[0].size} numbers for each pair, "
                "and reranking needs one"
            )
        return logits.ravel().astype(np.float64), groups.tokens


def _openapi_paths(names: Sequence[str]) -> Json:
    documents = list_of(STRING) | {"maxItems": routes.MAX_TEXTS}
    request = record(
        {"query": STRING, "documents": documents},
        model={"type": "string", "description": f"One of: {', '.join(names)}"},
        top_n={"type": "integer", "minimum": 1, "description": "Return only the best so many"},
        return_documents={"type": "boolean", "default": False},
        raw_scores={"type": "boolean", "default": False, "description": "Give the logits"},
        **bodies.schema(),
    )
    request["examples"] = [{"model": names[0], **_EXAMPLE}]
    result = record(
        {"index": {"type": "integer"}, "relevance_score": {"type": "number", "format": "double"}},
        document=record({"text": STRING}),
    )
    usage = record({"total_tokens": {"type": "integer"}})
    reply = record({"model": STRING, "results": list_of(result), "usage": usage})
    summary = "Documents by relevance to a query, best first"
    tei = record(
        {"query": STRING, "texts": documents},
        raw_scores={"type": "boolean", "default": False, "description": "Give the logits"},
        return_text={"type": "boolean", "default": False},
        **bodies.schema(),
    )
    ranks = list_of(record({"index": {"type": "integer"}, "score": NUMBER}, text=STRING))
    return {
        "/v1/rerank": path_item("rerank", summary, request, reply, STRING),
        "/v2/rerank": path_item("rerank_v2", summary, request, reply, STRING),
        "/rerank": path_item("tei_rerank", summary, tei, ranks, STRING),
    }
