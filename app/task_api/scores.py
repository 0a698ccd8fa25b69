"""From logits to labelled scores, as transformers' pipelines give them."""

from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from ortserve.app.errors import Failed, UserError
from ortserve.app.formats.entry import ServedModel
from ortserve.app.formats.manifest import FILENAME, Manifest
from ortserve.app.formats.outline import outline
from ortserve.app.formats.saved import SavedSettings, Unfit
from ortserve.app.inference.model import Model
from ortserve.app.protocol.schemas import NUMBER, Json, record
from ortserve.app.task_api.task import TaskPlan
from ortserve.workers.ipc.tensors import Array
from ortserve.workers.ipc.traits import Finding

Function: TypeAlias = Literal["softmax", "sigmoid", "none"]

LABEL_SCHEMA = record({"label": {"type": "string"}, "score": NUMBER})


def softmax(logits: Array) -> Array:
    raised = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(raised / raised.sum(-1, keepdims=True))


def sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def check_finite(output: Array, model: Model) -> None:
    # `all` takes longer to start than this takes for a whole vector.
    if 0 in np.isfinite(output).tobytes():
        raise Failed(f"model {model.name!r} answered with numbers that are not finite")


def need_outputs(graph: Path, manifest: Manifest, *names: str) -> None:
    """Raises Unfit."""
    for name in names:
        if name not in outline(graph).outputs:
            raise Unfit(f"it has no output {name!r}")
        reducing = [each for each in manifest.reductions if each.source == name]
        if reducing and not any(each.keep_source for each in reducing):
            raise Unfit(f"a reduction in {FILENAME} drops its output {name!r}: see keep_source")


def plan_labels(plan: TaskPlan, config: SavedSettings) -> None:
    names = config.section("id2label").values
    if names.keys() != set(map(str, range(len(names)))):
        raise Unfit(f"id2label in {config.name} must number its labels from 0, with no gap")
    plan.options["labels"] = [str(names[str(index)]) for index in range(len(names))]


def plan_function(plan: TaskPlan, config: SavedSettings) -> None:
    kind = config.get("problem_type")
    function = {"regression": "none", "multi_label_classification": "sigmoid"}.get(str(kind))
    source = f"problem_type in {config.name}"
    if not function:
        one = (len(plan.options["labels"]) or config.get("num_labels")) == 1
        function, source = (
            ("sigmoid", "it has one label") if one else ("softmax", "it has several labels")
        )
    plan.options["function"] = function
    plan.report.append(Finding("How do logits become scores?", function, source))


class Labels:
    def __init__(self, served: ServedModel, output: str = "logits", spare: int = 0) -> None:
        """`spare` is how many of the output's classes have no label."""
        self._model = served.entry.name
        self._names: list[str] = served.entry.task_options.get("labels", [])
        self._function: Function = served.entry.task_options.get("function", "softmax")
        shape = next(spec.shape for spec in served.traits.outputs if spec.name == output)
        width = (shape or (None,))[-1]
        if self._names and isinstance(width, int) and width - spare != len(self._names):
            raise UserError(
                f"{self._model}: config.json has {len(self._names)} labels, and the output "
                f"{output!r} has {width - spare} classes"
            )

    def __getitem__(self, index: int) -> str:
        if not self._names:
            return f"LABEL_{index}"
        if index >= len(self._names):
            raise Failed(f"model {self._model!r} answered with a class that has no label")
        return self._names[index]

    def ranked(
        self, logits: Array, function: Function | None, most: int | None
    ) -> list[list[Json]]:
        """For each row, its best labels. Equal scores keep the labels' order."""
        scores = _FUNCTIONS[function or self._function](logits.reshape(len(logits), -1))
        best = np.argsort(-scores, kind="stable")[:, :most].tolist()
        return [
            [{"label": self[index], "score": float(row[index])} for index in indices]
            for row, indices in zip(scores, best, strict=True)
        ]


_FUNCTIONS: dict[str, Any] = {"softmax": softmax, "sigmoid": sigmoid, "none": np.asarray}
