"""Labels for a whole text or pair: what text classification and reranking have in common."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import orjson

from ortserve.app.errors import Invalid
from ortserve.app.formats.entry import ServedModel
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.exchange import Reply, Request
from ortserve.app.protocol.schemas import STRING, Json, list_of, path_item, record
from ortserve.app.task_api import routes
from ortserve.app.task_api.hub_task import NoParameters, read_texts
from ortserve.app.task_api.scores import LABEL_SCHEMA, Function, Labels
from ortserve.app.task_api.task import Endpoint
from ortserve.app.text import bodies
from ortserve.app.text.model import characters
from ortserve.app.text.task import TextTask
from ortserve.app.text.tokenizer import Text
from ortserve.workers.ipc.tensors import Array

CLASSIFIERS = ("text-classification", "zero-shot-classification")


class Parameters(NoParameters, kw_only=True):
    top_k: Annotated[int, msgspec.Meta(ge=1)] | msgspec.UnsetType | None = msgspec.UNSET
    function_to_apply: Function | None = None
    truncation: bool | None = True


class SequenceTask(TextTask):
    parameters: Parameters = Parameters()
    hub_schemas = (
        STRING | {"examples": ["What a fine day for sailing."]},
        list_of(list_of(LABEL_SCHEMA)),
    )

    def __init__(self, served: ServedModel) -> None:
        super().__init__(served)
        outputs = [spec.name for spec in served.traits.outputs]
        self.output = "logits" if "logits" in outputs else outputs[0]
        self.labels = Labels(served, self.output)

    def read(self, row: Any) -> Text:
        if isinstance(row, str):
            return row
        if isinstance(row, list) and len(row) in (1, 2):
            row = dict(zip(("text", "text_pair"), row, strict=False))
        text, pair = read_texts(row, ("text",), ("text_pair",))
        return str(text) if pair is None else (text, pair)

    async def reply(self, call: Call, model: Model, inputs: Any) -> Any:
        """The client reads a list of labels for each text, however many of either there are."""
        rows = inputs if isinstance(inputs, list) else [inputs]
        results = await self.predict_rows(call, model, rows)
        return [result if isinstance(result, list) else [result] for result in results]

    async def answer(self, call: Call, model: Model, inputs: dict[int | None, Any]) -> list[Any]:
        asked, logits = self.parameters, await self.logits_of(call, model, list(inputs.values()))
        if asked.top_k is msgspec.UNSET:
            return [best for (best,) in self.labels.ranked(logits, asked.function_to_apply, 1)]
        return self.labels.ranked(logits, asked.function_to_apply, asked.top_k)

    async def logits_of(self, call: Call, model: Model, texts: Sequence[Text]) -> Array:
        _check_size(texts)
        groups = await self.text.from_texts(call, texts, self.parameters.truncation is not False)
        return await self.text.run(call, model, groups, self.output)


def _check_size(texts: Sequence[Text]) -> None:
    routes.check_size("inputs", len(texts), sum(map(characters, texts)))


class _TeiPredictBody(bodies.TextBody, kw_only=True):
    inputs: str | list[str | list[str]]
    raw_scores: bool | None = None


_READER = bodies.BodyReader(
    _TeiPredictBody, "/predict", {**bodies.FOREIGN, "top_k": ((), ""), "parameters": (({},), "")}
)


async def tei_predict(request: Request) -> Reply:
    """As in Text Embeddings Inference, a list of strings is one text or pair, and no batch."""
    call = request.call
    body = await _READER.read(request.body)
    # A request that names no model means the classifier, if there is one.
    served = call.inference.directory.tasks().values()
    rerankers = ("rerank",) if body.model or set(served).isdisjoint(CLASSIFIERS) else ()
    model = routes.choose_model(call, CLASSIFIERS[0], body.model, *CLASSIFIERS, *rerankers)
    if not isinstance(task := model.task, SequenceTask):
        raise Invalid(f"model {model.name!r} serves only its tensors; the server's log says why")
    call.refuse_if_hopeless(model)
    given = body.inputs
    batch = isinstance(given, list) and all(isinstance(row, list) for row in given)
    rows = given if isinstance(given, list) and batch else [given]
    if not rows or any(isinstance(row, list) and len(row) not in (1, 2) for row in rows):
        raise Invalid('inputs must be "text", ["text", "pair"], or a batch: [["text"], ["text"]]')
    _check_size(texts := [task.read(row) for row in rows])
    prompt = task.text.prompts.choose(body.prompt, body.prompt_name)
    groups = await task.text.from_texts(call, texts, body.truncate, body.cuts_left(), prompt)
    logits = await task.text.run(call, model, groups, task.output)
    ranked = task.labels.ranked(logits, "none" if body.raw_scores else None, None)
    return Reply([orjson.dumps(ranked if batch else ranked[0])])


TEI_PREDICT = Endpoint("/predict", tei_predict)


def tei_predict_path() -> Json:
    request = record(
        {"inputs": STRING | {"examples": ["What a fine day for sailing."]}},
        raw_scores={"type": "boolean", "default": False, "description": "Give the logits"},
        truncate={"type": "boolean", "default": True},
    )
    summary = "Every label's score, as Text Embeddings Inference gives them"
    return {"/predict": path_item("tei_predict", summary, request, list_of(LABEL_SCHEMA), STRING)}
