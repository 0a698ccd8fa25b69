"""The objects in an image, each with its label and box, from DETR and its kin."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import numpy as np

from ortserve.app.formats.entry import ServedModel
from ortserve.app.formats.manifest import Manifest
from ortserve.app.formats.saved import SavedSettings, Unfit
from ortserve.app.images.task import FILE_SCHEMA, ROW_SCHEMA, ImageTask
from ortserve.app.protocol.schemas import INTEGER, NUMBER, STRING, Json, list_of, record
from ortserve.app.task_api import scores
from ortserve.app.task_api.hub_task import NoParameters
from ortserve.app.task_api.task import TaskPlan
from ortserve.workers.ipc.tensors import Array

if TYPE_CHECKING:
    from ortserve.app.images.decoding import Picture

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_BOX = record(dict.fromkeys(_CORNERS, INTEGER))
_OBJECTS = list_of(record({"score": NUMBER, "label": STRING, "box": _BOX}))
_USUAL_THRESHOLD = 0.5
# By image processor. With these, a box has one label, and the last class means no object.
_ONE_LABEL = ("Detr", "Yolos")
# With these, each label of each box has a score, of which so many count: None is one for each box.
_ANY_LABELS = {"ConditionalDetr": 100, "DeformableDetr": 100, "RTDetr": None}


class DetectionParameters(NoParameters, kw_only=True):
    threshold: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = _USUAL_THRESHOLD


class ObjectDetector(ImageTask):
    outputs = ("logits", "pred_boxes")
    parameters: DetectionParameters = DetectionParameters()
    row_schemas = (ROW_SCHEMA, _OBJECTS)
    hub_schemas = (FILE_SCHEMA, _OBJECTS)

    @classmethod
    def plan(cls, folder: Path, graph: Path, manifest: Manifest) -> TaskPlan:
        plan = super().plan(folder, graph, manifest)
        if (processor := plan.options["image"]["processor"]) not in (*_ONE_LABEL, *_ANY_LABELS):
            raise Unfit(f"its image processor, {processor}, does not say how to read boxes")
        scores.plan_labels(plan, SavedSettings(folder / "config.json"))
        return plan

    def __init__(self, served: ServedModel) -> None:
        super().__init__(served)
        self._labels = scores.Labels(served, spare=self.settings.processor in _ONE_LABEL)

    def result(self, picture: "Picture", *outputs: Array) -> list[Json]:
        logits, boxes = outputs
        if self.settings.processor in _ONE_LABEL:
            shares = scores.softmax(logits)[:, :-1]
            places, classes = np.arange(len(shares)), shares.argmax(1)
        else:
            shares = scores.sigmoid(logits)
            most = _ANY_LABELS[self.settings.processor] or len(shares)
            best = np.argsort(-shares, axis=None, kind="stable")[:most]
            places, classes = np.divmod(best, shares.shape[1])
        middles, halves = boxes[:, :2], boxes[:, 2:] / 2
        sides = np.array([picture.width, picture.height] * 2, np.float32)
        corners = (np.hstack([middles - halves, middles + halves]) * sides).astype(np.int64)
        asked = self.parameters.threshold
        kept = shares[places, classes] > (_USUAL_THRESHOLD if asked is None else asked)
        return [
            {
                "score": float(shares[place, label]),
                "label": self._labels[label],
                "box": dict(zip(_CORNERS, corners[place].tolist(), strict=True)),
            }
            for place, label in zip(places[kept].tolist(), classes[kept].tolist(), strict=True)
        ]
