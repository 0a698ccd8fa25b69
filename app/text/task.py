"""What the tasks of a text encoder have in common."""

from pathlib import Path
from typing import Any, ClassVar

from ortserve.app.formats.entry import ServedModel
from ortserve.app.formats.manifest import Manifest
from ortserve.app.formats.tokenizer_files import TOKENIZER
from ortserve.app.task_api.hub_task import HubRowTask, read_texts
from ortserve.app.task_api.scores import need_outputs
from ortserve.app.task_api.task import TaskPlan
from ortserve.app.text.model import TextModel
from ortserve.app.text.plan import TextPlanner


class TextTask(HubRowTask):
    """A subclass names its `planner`, and adds `answer`."""

    planner: ClassVar[type[TextPlanner]]
    # Those that its graph must have.
    outputs: ClassVar[tuple[str, ...]] = ("logits",)
    keys: ClassVar[tuple[str, ...]] = ("max_length",)
    ingress_files = (TOKENIZER,)

    @classmethod
    def plan(cls, folder: Path, graph: Path, manifest: Manifest) -> TaskPlan:
        need_outputs(graph, manifest, *cls.outputs)
        return cls.planner(folder, graph, manifest).plan()

    def __init__(self, served: ServedModel) -> None:
        self.text = TextModel(served)

    def read(self, row: Any) -> Any:
        return read_texts(row, ("text",))[0]
