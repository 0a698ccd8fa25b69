"""What the rest of the server asks of a task. docs/design.md shows how to add one."""

import json
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from ortserve.app.formats.entry import ModelEntry, ServedModel
from ortserve.app.formats.folder import TASK_FILES, matching
from ortserve.app.formats.manifest import Manifest
from ortserve.app.formats.samples import with_real_inputs
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.exchange import Handler
from ortserve.app.protocol.schemas import Json
from ortserve.workers.ipc.load_spec import LanguageModel, PixelInput, Precision, Reduction
from ortserve.workers.ipc.tensors import Tensors
from ortserve.workers.ipc.traits import Finding


class Endpoint(Struct, frozen=True):
    """A POST route. Tasks that share one list the same Endpoint."""

    # `{name}` and `{version}` reach the handler as `request.model` and `request.version`.
    path: str
    handler: Handler
    # Its errors have OpenAI's shape.
    openai: bool = False


@dataclass
class TaskPlan:
    """What a task has read from a model's files."""

    # Plain data, which the task's instances find in `served.entry.task_options`.
    options: dict[str, Any] = field(default_factory=dict)
    # Outputs to add to the graph.
    reductions: tuple[Reduction, ...] = ()
    pixels: PixelInput | None = None
    language_model: LanguageModel | None = None
    # One row's shapes, by input, where the study could not guess any and model.yaml states none.
    shapes: dict[str, tuple[tuple[int, ...], ...]] = field(default_factory=dict)
    # Further graphs that its workers open, by role.
    companions: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    # Each setting that decides the answers, and where it comes from.
    report: list[Finding] = field(default_factory=list)

    def applied(self, entry: ModelEntry, folder: Path, manifest: Manifest) -> ModelEntry:
        """`folder` holds the model.yaml."""
        assert entry.load_spec
        declared = entry.load_spec.declared
        load_spec = replace(
            entry.load_spec,
            declared=replace(declared, shapes=declared.shapes or self.shapes),
            reductions=entry.load_spec.reductions + self.reductions,
            pixels=self.pixels,
            language_model=self.language_model,
            companions=self.companions,
        )
        entry = replace(
            entry,
            load_spec=load_spec,
            task_stated=manifest.task is not None,
            task_options=self.options,
            task_report=tuple(self.report),
            warnings=self.warnings,
        )
        return with_real_inputs(entry, folder, manifest.samples)


class Bulk(Struct, frozen=True):
    """What `ortserve predict` makes of a file's columns."""

    # "tensors": a column for each input of the graph. "texts": one column, for `embed`.
    # "rows": a column for each property of `row_schemas`, for `predict_rows`.
    # None: predict refuses the model.
    columns: Literal["tensors", "texts", "rows"] | None = "tensors"
    # Completes "it takes ...", for that refusal.
    takes: str = ""
    # Whether a file whose columns are named for the graph's inputs is taken as tensors.
    or_tensors: bool = True
    # What the first property of a row is, where a column of another name may hold it.
    holds: Literal["text", "image", "audio"] | None = None


class Example(Struct, frozen=True):
    """One request that a model accepts, which the live page turns into a command."""

    path: str
    # Already JSON, because a browser would round large integers.
    body: str | None = None
    # The fields of a form that also takes a `file`.
    form: dict[str, str] | None = None
    # Each input's `data` is one value, to be repeated over its shape.
    repeat: bool = False
    # What stands in the body for a file's content in base64.
    placeholder: str | None = None
    # The file for a reply that is no text.
    saved_as: str | None = None
    note: str = ""

    def with_parameters(self, **parameters: object) -> "Example":
        body = json.loads(self.body or "{}") | {"parameters": parameters}
        return replace(self, body=json.dumps(body))


class Task:
    """The class is a kind of model, and an instance serves one load in one ingress.

    Every member has a default, and together they serve a graph's plain tensors. What else a task
    can do is in app/protocol/capabilities.py, and its folders are in app/formats/architectures.py.
    """

    # Its module's name, with dashes for underscores.
    name: ClassVar[str]
    # Beside the routes for tensors and rows, which every model has.
    endpoints: ClassVar[tuple[Endpoint, ...]] = ()
    bulk: ClassVar[Bulk] = Bulk()
    # The keys of model.yaml that are refused for tasks which do not list them.
    keys: ClassVar[tuple[str, ...]] = ()
    # The files of the folder that an instance reads, and that a worker reads beside the graph.
    # A process that finds them changed since the load has the model reloaded.
    ingress_files: ClassVar[tuple[str, ...]] = ()
    worker_files: ClassVar[tuple[str, ...]] = ()

    # Once recognised, it must not stop a model that has tensors to serve: any UserError from
    # `plan` or `__init__` is then a warning.
    optional: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.name = cls.__module__.rpartition(".")[2].replace("_", "-")

    @classmethod
    def plan(cls, folder: Path, graph: Path, manifest: Manifest) -> TaskPlan:
        """Raises Unfit where the original's answers cannot be given."""
        return TaskPlan()

    @classmethod
    def settings_files(cls, folder: Path) -> list[Path]:
        """Those that may decide its answers, and so belong in its digest and are watched."""
        return matching(folder, TASK_FILES)

    @classmethod
    def openapi_paths(cls, names: Sequence[str]) -> Json:
        """The path items of its endpoints, given the one or more models that have this task."""
        return {}

    def __init__(self, served: ServedModel) -> None:
        """Runs off the event loop, so it may block. Raises UserError."""

    async def close(self) -> None:
        """Once no request uses this load any more, and as the server stops."""

    def example(self, model: Model) -> Example | None:
        """None leaves the page to make one up, from `row_schemas` or from the tensors."""
        return None

    def infer(
        self, call: Call, model: Model, inputs: Tensors, wanted: tuple[str, ...]
    ) -> Awaitable[Tensors]:
        """The Open Inference Protocol, on any transport."""
        return call.infer(model, inputs, wanted)


class FolderTask(Task):
    """A task whose model is a whole folder, and not one graph in it."""

    # Whether its entry runs the user's code where it has no graph, which a bucket must be allowed.
    runs_code: ClassVar[bool] = True

    @classmethod
    def read_entries(
        cls, name: str, folder: Path, manifest: Manifest, precision: Precision
    ) -> list[ModelEntry]:
        """Takes the place of `plan`. Any models that it owns come before its own entry."""
        raise NotImplementedError
