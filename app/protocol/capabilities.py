"""What a task may do beyond answering tensors. It says so by inheriting from these.

They are plain classes and no `typing.Protocol`s, whose `isinstance` is too slow for every request.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, NamedTuple, Self, TypeGuard

from ortserve.app.inference.call import Call, Parameters
from ortserve.app.inference.model import Model
from ortserve.app.protocol.schemas import Json
from ortserve.workers.ipc.tensors import Array, Tensors


class TakesRows:
    """It has rows of its own, such as texts or pictures, on `:predict` and in `predict`."""

    # The JSON Schemas of one row in and one row out.
    row_schemas: tuple[Json, Json]

    async def predict_rows(self, call: Call, model: Model, rows: list[Any]) -> list[Any]:
        """A result for each row, both as plain JSON values. Nothing has checked the rows yet."""
        raise NotImplementedError


class TakesParameters:
    """A request's `parameters`, and predict's --parameters, change its answers."""

    @classmethod
    def check_parameters(cls, parameters: Json) -> Any:
        """What `with_parameters` would apply. Raises Invalid."""
        raise NotImplementedError

    def with_parameters(self, parameters: Json) -> Self:
        """A copy that answers with these. Raises Invalid."""
        raise NotImplementedError


class StreamsRows(TakesRows):
    """It can answer one row with many results."""

    # Whether this model does.
    streams: bool

    async def stream_row(
        self, call: Call, row: Any, send: Callable[[Any], Awaitable[None]]
    ) -> None:
        """Awaits `send` with each result."""
        raise NotImplementedError


class EmbedsPictures:
    """It answers /v1/embeddings, where an input may be a picture."""

    async def embed_inputs(
        self, call: Call, model: Model, inputs: list[str], parameters: Json
    ) -> Array:
        """A float32 vector for each."""
        raise NotImplementedError


class Response(NamedTuple):
    """One of a decoupled model's responses. It may lack any of the outputs."""

    outputs: Tensors
    parameters: Parameters
    final: bool


class StreamsTensors:
    """It takes a request as Triton does, with `call.id` and `call.parameters`."""

    # Whether a request has any number of responses, so that `infer` cannot answer it.
    decoupled: bool

    def stream(
        self, call: Call, model: Model, inputs: Tensors, wanted: tuple[str, ...]
    ) -> AsyncGenerator[Response, None]:
        raise NotImplementedError


def is_decoupled(task: object) -> TypeGuard[StreamsTensors]:
    return isinstance(task, StreamsTensors) and task.decoupled
