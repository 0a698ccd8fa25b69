"""The seam between a run and its model, which is in this machine's workers or behind a URL."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ortserve.app.bulk.stored import AsTensors
from ortserve.app.errors import Failed, Invalid, TooLarge
from ortserve.app.formats.entry import Port
from ortserve.app.protocol.capabilities import TakesParameters
from ortserve.app.task_api.task import Bulk
from ortserve.app.tasks import all_tasks
from ortserve.workers.ipc.tensors import Array, Tensors

# What a backend raises when some row of a call is to blame. Anything else ends the run.
ROW_FAULTS = (Invalid, TooLarge, Failed)


@dataclass(frozen=True, kw_only=True)
class Description:
    name: str
    task: str
    # One of these changes whenever the answers may: see stored.Identity.
    digest: str
    files: str | None = None
    revision: int = 0
    as_tensors: AsTensors = None
    # In the shapes that `Backend.tensors` takes and gives.
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    # Rows may be stacked along axis 0 without changing each other's answers.
    stacks: bool
    shared_inputs: tuple[str, ...] = ()
    # Outputs whose first axis is never a row's, even where an answer happens to give it size 1.
    whole_outputs: tuple[str, ...] = ()
    # The names of a text model's prompts.
    prompts: tuple[str, ...] = ()
    # The JSON Schema of a row, where the task has rows of its own.
    parameters: dict[str, Any] = field(default_factory=dict)
    # The most rows, and bytes of input, that one call may hold.
    max_rows: int = 1 << 30
    max_bytes: int = 1 << 62
    # How many windows to have in flight, and the fewest rows in flight that leave no worker idle.
    windows: int = 3
    least_rows: int = 1

    @property
    def bulk(self) -> Bulk:
        """Any server's model takes tensors, even where this release does not know its task."""
        task = all_tasks().get(self.task)
        return task.bulk if task else Bulk()

    @property
    def hears(self) -> bool:
        return self.bulk.holds == "audio"

    @property
    def takes_parameters(self) -> bool:
        return issubclass(all_tasks().get(self.task, object), TakesParameters)


class Backend(Protocol):
    description: Description

    async def tensors(self, feeds: Sequence[Tensors], wanted: tuple[str, ...]) -> list[Tensors]: ...

    async def embed(self, texts: list[str], prompt_name: str | None) -> Array: ...

    async def rows(self, rows: list[dict[str, Any]], parameters: dict[str, Any]) -> list[Any]: ...
