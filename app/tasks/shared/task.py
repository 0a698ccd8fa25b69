"""What the rest of the server asks of a task. docs/design.md shows how to add one."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

from msgspec import Struct

from ortserve.app.formats.entry import ModelEntry, ServedModel
from ortserve.app.formats.folder import TASK_FILES, Precision, matching
from ortserve.app.formats.manifest import Manifest
from ortserve.app.inference.call import Call, Parameters
from ortserve.app.inference.model import Model
from ortserve.app.protocol.exchange import Handler
from ortserve.workers.ipc.load_spec import LanguageModel, PixelInput, Reduction
from ortserve.workers.ipc.tensors import Tensors
from ortserve.workers.ipc.traits import Finding

Json: TypeAlias = dict[str, Any]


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
    # Further graphs that its workers open, by role.
    companions: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    # Each setting that decides the answers, and where it comes from.
    report: list[Finding] = field(default_factory=list)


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
    holds: Literal["text", "image"] | None = None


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
    note: str = ""


class Response(NamedTuple):
    """One of a decoupled model's responses. It may lack any of the outputs."""

    outputs: Tensors
    parameters: Parameters
    final: bool


class Task:
    """The class is a kind of model, and an instance serves one load in one ingress.

    Every member has a default, and together they serve a graph's plain tensors.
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

    # Whether `parameters` in a request, and predict's --parameters, reach `with_parameters`.
    takes_parameters: ClassVar[bool] = False
    # Once recognised, it must not stop a model that has tensors to serve: any UserError from
    # `plan` or `__init__` is then a warning. For a task whose models were once served without it.
    optional: ClassVar[bool] = False
    # The first release served it, so stored bulk runs hold its answers and that release's digest.
    in_first_release: ClassVar[bool] = False
    # Whether its entry runs the user's code where it has no graph, which a bucket must be allowed.
    runs_code: ClassVar[bool] = True

    # The JSON Schemas of one row in and one row out, where `predict_rows` takes rows of its own.
    row_schemas: tuple[Json, Json] | None = None
    # Whether a request has any number of responses, which only `stream` can give.
    decoupled: bool = False
    # Whether it uses `call.id` and `call.parameters`, which cost HTTP a second parse.
    reads_parameters: ClassVar[bool] = False
    # It answers one row with many results, by `stream_row`.
    streams = False

    def __init_subclass__(cls) -> None:
        cls.name = cls.__module__.rpartition(".")[2].replace("_", "-")

    @classmethod
    def recognises(cls, folder: Path, manifest: Manifest) -> bool:
        """Asked of each task in the order of their names, where model.yaml states none."""
        return False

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

    @classmethod
    def check_parameters(cls, parameters: Json) -> Any:
        """What `with_parameters` would apply. Raises Invalid."""
        raise NotImplementedError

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

    def stream(
        self, call: Call, model: Model, inputs: Tensors, wanted: tuple[str, ...]
    ) -> AsyncGenerator[Response, None]:
        """Takes the place of `infer` where the model is decoupled."""
        raise NotImplementedError

    def with_parameters(self, parameters: Json) -> Self:
        """A copy that answers with these. Raises Invalid."""
        raise NotImplementedError

    async def predict_rows(self, call: Call, model: Model, rows: list[Any]) -> list[Any]:
        """A result for each row, both as plain JSON values. Nothing has checked the rows yet.

        `:predict` calls it only where there are `row_schemas`.
        """
        raise NotImplementedError

    async def stream_row(
        self, call: Call, row: Any, send: Callable[[Any], Awaitable[None]]
    ) -> None:
        """Awaits `send` with each result."""
        raise NotImplementedError


class FolderTask(Task):
    """A task whose model is a whole folder, and not one graph in it. These are asked first."""

    @classmethod
    def read(
        cls, name: str, folder: Path, manifest: Manifest, precision: Precision
    ) -> list[ModelEntry]:
        """Takes the place of `plan`. Any models that it owns come before its own entry."""
        raise NotImplementedError
