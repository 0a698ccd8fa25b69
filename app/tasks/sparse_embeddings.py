"""SPLADE: a weight for each token of the vocabulary that a text calls up, and 0 for the rest.

A weight rises with the token's largest logit in the text, so the graph picks the largest of those
and only they leave the worker.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import orjson

from ortserve.app.errors import Invalid
from ortserve.app.formats import text_report
from ortserve.app.formats.entry import ServedModel
from ortserve.app.formats.saved import Unfit
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.capabilities import TakesRows
from ortserve.app.protocol.exchange import Reply, Request
from ortserve.app.protocol.schemas import INTEGER, NUMBER, STRING, Json, list_of, path_item, record
from ortserve.app.task_api import routes, scores
from ortserve.app.task_api.hub_task import HUB_ENDPOINT, NoParameters
from ortserve.app.task_api.task import Bulk, Endpoint, Example
from ortserve.app.text import bodies
from ortserve.app.text.model import keep
from ortserve.app.text.plan import TextPlanner, text_settings_files
from ortserve.app.text.task import TextTask
from ortserve.workers.ipc.load_spec import Reduction
from ortserve.workers.ipc.tensors import Array

_PEAKS, _BEST = "ortserve:peaks", "ortserve:best_peaks"
# Trained models give a long text a few hundred weights. One with more than this is run again.
_USUAL_MOST = 1024
# A weight and its index, in lists and then as JSON.
_WEIGHT_BYTES = 160
_VECTOR = record({"indices": list_of(INTEGER), "values": list_of(NUMBER)})
_EXAMPLE = ["A first text", "and a second"]


class SparseParameters(NoParameters, kw_only=True):
    prompt_name: str | None = None
    truncate: bool | None = True
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None


class _SparseBody(bodies.TextBody, kw_only=True):
    inputs: str | list[str]


_FOREIGN: bodies.Foreign = {
    **bodies.FOREIGN,
    **dict.fromkeys(("max_active_dims", "dimensions"), ((), "")),
    "normalize": ((False,), ""),
    "input_type": ((), "prompt_name"),
}
_READER = bodies.BodyReader(_SparseBody, "/embed_sparse", _FOREIGN)


class _SparsePlanner(TextPlanner):
    kind = ("SparseEncoder", "fill-mask", "logits")

    def _plan_outputs(self) -> None:
        self._files.check_modules(["MLMTransformer", "Transformer", "SpladePooling"])
        if self._files.model.get("truncate_dim"):
            raise self._files.model.refusal("truncate_dim")
        pooling = self._files.pooling
        if "SpladePooling" in self._files.modules and not pooling.values:
            raise Unfit(f"{pooling.name} is missing")
        sizes = {"embedding_dimension", "word_embedding_dimension", "chunk_size"}
        pooling.check({"activation_function"}, sizes, neutral={"pooling_strategy": "max"})
        if (activation := pooling.text("activation_function")) not in (None, "relu", "log1p_relu"):
            raise pooling.refusal("activation_function")
        if not (vocabulary := self._config.number("vocab_size")):
            raise Unfit("config.json gives no vocab_size")
        self._options["logarithms"] = 2 if activation == "log1p_relu" else 1
        most = min(int(vocabulary), _USUAL_MOST)
        shared: dict[str, Any] = {"keep_source": True, "internal": True}
        self._plan.reductions = (
            Reduction(
                name=_PEAKS, source="logits", kind="max", axes=(1,), mask="attention_mask", **shared
            ),
            Reduction(name=_BEST, source=_PEAKS, kind="top_k", k=most, **shared),
        )
        self._say(text_report.POOLING, "SPLADE", pooling.name if pooling.values else "its task")


async def embed_sparse(request: Request) -> Reply:
    call = request.call
    body = await _READER.read(request.body)
    model = routes.choose_model(call, SparseEmbedder.name, body.model)
    if not isinstance(task := model.task, SparseEmbedder):
        raise Invalid(f"model {model.name!r} serves only its tensors; the server's log says why")
    call.refuse_if_hopeless(model)
    if not (texts := [body.inputs] if isinstance(body.inputs, str) else body.inputs):
        raise Invalid("inputs is an empty list")
    pieces = []
    for vector in await task.vectors(call, model, texts, body):
        weights = zip(vector["indices"], vector["values"], strict=True)
        pieces.append(orjson.dumps([{"index": index, "value": value} for index, value in weights]))
    return Reply([b"[%b]" % b",".join(pieces)])


class SparseEmbedder(TextTask, TakesRows):
    planner = _SparsePlanner
    endpoints = (Endpoint("/embed_sparse", embed_sparse), HUB_ENDPOINT)
    keys = ("max_length", "prompts")
    bulk = Bulk("rows", holds="text")
    parameters: SparseParameters = SparseParameters()
    row_schemas = (record({"text": STRING}), _VECTOR)
    hub_schemas = (STRING | {"examples": ["A text"]}, _VECTOR)

    @classmethod
    def settings_files(cls, folder: Path) -> list[Path]:
        return text_settings_files(folder)

    @classmethod
    def openapi_paths(cls, names: Sequence[str]) -> Json:
        model = STRING | {"description": f"One of: {', '.join(names)}"}
        request = record({"inputs": list_of(STRING)}, bodies.schema(), model=model)
        request["examples"] = [{"model": names[0], "inputs": _EXAMPLE}]
        reply = list_of(list_of(record({"index": INTEGER, "value": NUMBER})))
        item = path_item("tei_embed_sparse", "Each text's weights", request, reply, STRING)
        return {"/embed_sparse": item} | super().openapi_paths(names)

    def __init__(self, served: ServedModel) -> None:
        super().__init__(served)
        self._logarithms: int = served.entry.task_options["logarithms"]

    def example(self, model: Model) -> Example:
        return Example("embed_sparse", json.dumps({"model": model.name, "inputs": _EXAMPLE}))

    async def answer(self, call: Call, model: Model, inputs: dict[int | None, Any]) -> list[Any]:
        given = self.parameters
        asked = bodies.TextBody(
            prompt_name=given.prompt_name,
            truncate=given.truncate is not False,
            truncation_direction=given.truncation_direction,
        )
        return await self.vectors(call, model, list(inputs.values()), asked)

    async def vectors(
        self, call: Call, model: Model, texts: list[str], asked: bodies.TextBody
    ) -> list[Json]:
        prompt = self.text.prompts.choose(asked.prompt, asked.prompt_name)
        routes.check_size("inputs", len(texts), sum(map(len, texts)) + len(prompt) * len(texts))

        async def run(some: list[str], *outputs: str) -> list[list[Array]]:
            fed = await self.text.from_texts(call, some, asked.truncate, asked.cuts_left(), prompt)
            return await self.text.run_rows(call, model, fed, outputs)

        vectors, best = [], await run(texts, _BEST, f"{_BEST}_indices")
        keep(call, _WEIGHT_BYTES * sum(int(np.count_nonzero(peaks > 0)) for peaks, _ in best))
        for text, (peaks, tokens) in zip(texts, best, strict=True):
            if len(peaks) == _USUAL_MOST and peaks[-1] > 0:
                ((peaks,),) = await run([text], _PEAKS)
                keep(call, _WEIGHT_BYTES * len(tokens := np.arange(len(peaks))))
            scores.check_finite(peaks, model)
            vectors.append(self._weights(peaks, tokens))
        return vectors

    def _weights(self, peaks: Array, tokens: Array) -> Json:
        order = np.argsort(tokens)
        order = order[peaks[order] > 0]
        values = peaks[order].astype(np.float32)
        for _ in range(self._logarithms):
            values = np.log1p(values)
        return {"indices": tokens[order].tolist(), "values": values.tolist()}
