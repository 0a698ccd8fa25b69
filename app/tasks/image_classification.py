"""Labels for an image."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec

from ortserve.app.formats.entry import ServedModel
from ortserve.app.formats.manifest import Manifest
from ortserve.app.formats.saved import SavedSettings
from ortserve.app.images.task import FILE_SCHEMA, ROW_SCHEMA, ImageTask
from ortserve.app.protocol.schemas import Json, list_of
from ortserve.app.task_api import scores
from ortserve.app.task_api.hub_task import NoParameters
from ortserve.app.task_api.task import TaskPlan
from ortserve.workers.ipc.tensors import Array

if TYPE_CHECKING:
    from ortserve.app.images.decoding import Picture

_USUAL_LABELS = 5


class LabelParameters(NoParameters, kw_only=True):
    top_k: Annotated[int, msgspec.Meta(ge=1)] | None = _USUAL_LABELS
    function_to_apply: scores.Function | None = None


class ImageClassifier(ImageTask):
    outputs = ("logits",)
    parameters: LabelParameters = LabelParameters()
    row_schemas = (ROW_SCHEMA, list_of(scores.LABEL_SCHEMA))
    hub_schemas = (FILE_SCHEMA, list_of(scores.LABEL_SCHEMA))

    @classmethod
    def plan(cls, folder: Path, graph: Path, manifest: Manifest) -> TaskPlan:
        plan = super().plan(folder, graph, manifest)
        config = SavedSettings(folder / "config.json")
        scores.plan_labels(plan, config)
        # timm's way to name them.
        if isinstance(names := config.get("label_names"), list) and not plan.options["labels"]:
            plan.options["labels"] = list(map(str, names))
        scores.plan_function(plan, config)
        return plan

    def __init__(self, served: ServedModel) -> None:
        super().__init__(served)
        self._labels = scores.Labels(served)

    def result(self, picture: "Picture", *outputs: Array) -> list[Json]:
        asked = self.parameters
        most = asked.top_k or _USUAL_LABELS
        return self._labels.ranked(outputs[0][None], asked.function_to_apply, most)[0]
