"""What the tasks that transcribe have in common: OpenAI's routes, and recordings as rows."""

import asyncio
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from ortserve.app.audio import routes
from ortserve.app.audio.listening import Allowance, Listener, Order, abandon, transcribe
from ortserve.app.audio.transcript import Transcript
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.capabilities import TakesRows
from ortserve.app.protocol.schemas import NUMBER, STRING, Json, list_of, record
from ortserve.app.task_api.files import FileRow, file_content, read_file_row
from ortserve.app.task_api.hub_task import HUB_ENDPOINT, HubRowTask, NoParameters, blaming
from ortserve.app.task_api.task import Bulk, Endpoint, Example

# A WAV file of a moment's silence.
_SILENCE = "UklGRjQAAABXQVZFZm10IBAAAAABAAEAgD4AAAB9AAACABAAZGF0YRAAAAAAAAAAAAAAAAAAAAAAAAAA"
_FILE = {
    "type": "string",
    "format": "byte",
    "description": "A recording's file, in base64",
    "examples": [_SILENCE],
}
_CHUNK = record({"text": STRING, "timestamp": list_of(NUMBER)})
_RESULT = record({"text": STRING}, chunks=list_of(_CHUNK))
_AT_ONCE = 8


class TranscriptParameters(NoParameters, kw_only=True):
    return_timestamps: bool | Literal["word"] | None = None
    language: Annotated[str, msgspec.Meta(max_length=40)] | None = None
    prompt: Annotated[str, msgspec.Meta(max_length=16384)] | None = None
    task: Literal["transcribe", "translate"] | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None


class TranscriptionTask(HubRowTask, TakesRows):
    """A subclass adds `listener`."""

    endpoints: ClassVar[tuple[Endpoint, ...]] = (*routes.ENDPOINTS, HUB_ENDPOINT)
    bulk = Bulk("rows", holds="audio")
    parameters: TranscriptParameters = TranscriptParameters()
    row_schemas = (record({"audio": _FILE}), _RESULT)
    hub_schemas = (_FILE, _RESULT)

    @classmethod
    def openapi_paths(cls, names: Sequence[str]) -> Json:
        return routes.openapi_paths(names) | super().openapi_paths(names)

    def listener(self, call: Call, model: Model, order: Order) -> Listener:
        """Raises Invalid for an order that the model cannot follow."""
        raise NotImplementedError

    def example(self, model: Model) -> Example:
        note = "Set FILE to a recording."
        return Example(routes.TRANSCRIPTIONS[1:], form={"model": model.name}, note=note)

    def read(self, row: Any) -> FileRow:
        return read_file_row(row, "audio", "a recording")

    async def answer(self, call: Call, model: Model, inputs: dict[int | None, Any]) -> list[Any]:
        asked, allowance, room = self.parameters, Allowance(call), asyncio.Semaphore(_AT_ONCE)
        order = Order(
            language=asked.language or "",
            prompt=asked.prompt or "",
            temperature=asked.temperature,
            translate=asked.task == "translate" if asked.task else None,
            timed=bool(asked.return_timestamps),
            words=asked.return_timestamps == "word",
        )

        async def result(number: int | None, row: FileRow, listener: Listener) -> Json:
            async with room:
                with blaming(number), call.hold(0 if isinstance(row, bytes) else len(row)):
                    file = await asyncio.to_thread(_content, row)
                    return _result(await transcribe(allowance, file, listener), order)

        work = [(*each, self.listener(call, model, order)) for each in inputs.items()]
        tasks = [asyncio.create_task(result(*each)) for each in work]
        try:
            return [await task for task in tasks]
        finally:
            while tasks:
                abandon(tasks.pop())


def _content(row: FileRow) -> bytes:
    return bytes(file_content(row, "recording"))


def _result(heard: Transcript, order: Order) -> Json:
    """As transformers' pipeline gives it."""
    if not order.timed:
        return {"text": heard.text}
    timed = [(each.text, each.start, each.end) for each in heard.segments]
    if order.words:
        timed = [(each.word, each.start, each.end) for each in heard.words]
    chunks = [{"text": text, "timestamp": times} for text, *times in timed]
    return {"text": heard.text, "chunks": chunks}
