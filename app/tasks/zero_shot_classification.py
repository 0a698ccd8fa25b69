"""Labels that a request names, scored by a model that tells whether one text entails another.

With no such labels it is a text classifier like any other, for pairs of premise and hypothesis.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar
from urllib.parse import quote

import msgspec
import numpy as np

from ortserve.app.errors import Invalid
from ortserve.app.formats.architectures import ENTAILMENT
from ortserve.app.formats.entry import ServedModel
from ortserve.app.formats.manifest import Manifest
from ortserve.app.formats.saved import Unfit
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.schemas import STRING, Json, list_of
from ortserve.app.protocol.wording import quoted
from ortserve.app.task_api import routes, scores
from ortserve.app.task_api.task import Example, TaskPlan
from ortserve.app.tasks.text_classification import TextClassifier
from ortserve.app.text import sequences
from ortserve.app.text.model import RESULT_BYTES, by_size, keep
from ortserve.workers.ipc.tensors import Array

_TEMPLATE = "This example is {}."
_MOST_LABELS = 1024
_EXAMPLE = {
    "inputs": "The ferry stays in port until the storm has passed.",
    "parameters": {"candidate_labels": ["travel", "cooking", "music"]},
}


class ZeroShotParameters(sequences.Parameters, kw_only=True):
    # A string lists them with commas.
    candidate_labels: list[str] | str | None = None
    hypothesis_template: Annotated[str, msgspec.Meta(max_length=1000)] | None = None
    multi_label: bool | None = None

    def __post_init__(self) -> None:
        if isinstance(labels := self.candidate_labels, str):
            labels = self.candidate_labels = [*filter(None, map(str.strip, labels.split(",")))]
        if labels is None:
            if self.hypothesis_template is not None or self.multi_label is not None:
                raise ValueError("candidate_labels is missing")
        elif not 0 < len(labels) <= _MOST_LABELS:
            raise ValueError(f"candidate_labels must hold 1 to {_MOST_LABELS} labels")
        elif len(set(labels)) < len(labels):
            raise ValueError("candidate_labels holds a label twice, which would halve its score")
        elif self.hypothesis_template is not None and self.hypothesis_template.count("{}") != 1:
            raise ValueError("hypothesis_template must hold {} once, where the label goes")
        elif self.function_to_apply:
            raise ValueError("function_to_apply does not apply to candidate_labels")


class ZeroShotClassifier(TextClassifier):
    parameters: ZeroShotParameters = ZeroShotParameters()
    hub_schemas: ClassVar[tuple[Json, Json]] = (
        STRING | {"examples": [_EXAMPLE["inputs"]]},
        list_of(scores.LABEL_SCHEMA),
    )
    row_schemas = (
        TextClassifier.row_schemas[0],
        {"description": "With candidate_labels, a list of labels and scores; or else the best one"},
    )

    @classmethod
    def plan(cls, folder: Path, graph: Path, manifest: Manifest) -> TaskPlan:
        plan = super().plan(folder, graph, manifest)
        labels = [label.lower() for label in plan.options["labels"]]
        yes = [n for n, label in enumerate(labels) if label.startswith(ENTAILMENT)]
        if not yes or len(labels) < 2:
            raise Unfit("id2label in config.json has no label for entailment beside another")
        # transformers goes by position alone, which some models' order of labels defeats.
        no = [n for n, label in enumerate(labels) if label.startswith("contra")]
        plan.options["no_and_yes"] = [no[0] if no else 0 if yes[0] else -1, yes[0]]
        return plan

    @classmethod
    def openapi_paths(cls, names: Sequence[str]) -> Json:
        paths = super().openapi_paths(names)
        for name in names:
            operation = paths[f"/models/{quote(name, safe='')}"]["post"]
            request = operation["requestBody"]["content"]["application/json"]["schema"]
            request |= {"required": ["inputs", "parameters"], "examples": [_EXAMPLE]}
            request["properties"]["parameters"]["required"] = ["candidate_labels"]
        return paths

    def __init__(self, served: ServedModel) -> None:
        super().__init__(served)
        self._no_and_yes: list[int] = served.entry.task_options["no_and_yes"]

    def example(self, model: Model) -> Example:
        return Example(f"models/{quote(model.name, safe='')}", json.dumps(_EXAMPLE))

    async def reply(self, call: Call, model: Model, inputs: Any) -> Any:
        """For one text, the client reads a plain list of labels."""
        results = await super().reply(call, model, inputs)
        alone = self.parameters.candidate_labels and not isinstance(inputs, list)
        return results[0] if alone else results

    async def answer(self, call: Call, model: Model, inputs: dict[int | None, Any]) -> list[Any]:
        if not (labels := list(self.parameters.candidate_labels or ())):
            return await super().answer(call, model, inputs)
        texts, results = list(inputs.values()), []
        if not all(isinstance(text, str) for text in texts):
            raise Invalid("with candidate_labels, an input is one text and has no text_pair")
        hypotheses = await by_size(sum(map(len, labels)), self._hypotheses, labels)
        keep(call, len(texts) * (RESULT_BYTES * len(labels) + sum(map(len, labels))))
        # Each text is read once for each label, which must not put a batch over the limits.
        characters = len(labels) * max(map(len, texts)) + sum(map(len, hypotheses)) or 1
        step = max(1, min(routes.MAX_TEXTS // len(labels), routes.MAX_CHARACTERS // characters))
        for first in range(0, len(texts), step):
            pairs = [(text, each) for text in texts[first : first + step] for each in hypotheses]
            logits = await self.logits_of(call, model, pairs)
            by_text = logits[:, self._no_and_yes].reshape(-1, len(labels), 2)
            results += [self._ranked(labels, each) for each in by_text]
        return results

    def _hypotheses(self, labels: list[str]) -> list[str]:
        template = self.parameters.hypothesis_template or _TEMPLATE
        hypotheses = [template.replace("{}", label) for label in labels]
        for label, encoding in zip(labels, self.text.encode(hypotheses), strict=True):
            # Up to here only the text is cut, since the longer of a pair gives way.
            if len(encoding) > (most := self.text.max_length // 2):
                raise Invalid(
                    f"the hypothesis for {quoted(label)} has {len(encoding)} tokens, and may "
                    f"have {most}"
                )
        return hypotheses

    def _ranked(self, labels: list[str], logits: Array) -> list[Json]:
        apart = self.parameters.multi_label or len(labels) == 1
        shares = scores.softmax(logits)[:, 1] if apart else scores.softmax(logits[:, 1])
        best = np.argsort(-shares, kind="stable")[: self.parameters.top_k or None]
        return [{"label": labels[index], "score": float(shares[index])} for index in best]
