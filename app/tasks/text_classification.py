"""Labels for a text, or for a pair of texts."""

from collections.abc import Sequence

from ortserve.app.inference.model import Model
from ortserve.app.protocol.capabilities import TakesRows
from ortserve.app.protocol.schemas import STRING, Json, record
from ortserve.app.task_api import scores
from ortserve.app.task_api.hub_task import HUB_ENDPOINT
from ortserve.app.task_api.task import Bulk, Example
from ortserve.app.text.plan import TextPlanner
from ortserve.app.text.sequences import TEI_PREDICT, SequenceTask, tei_predict_path


class _Planner(TextPlanner):
    kind = ("CrossEncoder", "sequence-classification", "logits")
    takes_pairs = True

    def _plan_outputs(self) -> None:
        self._files.check_modules(["Transformer"])
        scores.plan_labels(self._plan, self._config)
        scores.plan_function(self._plan, self._config)


class TextClassifier(SequenceTask, TakesRows):
    planner = _Planner
    endpoints = (HUB_ENDPOINT, TEI_PREDICT)
    bulk = Bulk("rows", holds="text")
    row_schemas = (record({"text": STRING}, text_pair=STRING), scores.LABEL_SCHEMA)

    @classmethod
    def openapi_paths(cls, names: Sequence[str]) -> Json:
        return super().openapi_paths(names) | tei_predict_path()

    def example(self, model: Model) -> Example:
        return super().example(model).with_parameters(top_k=5)
