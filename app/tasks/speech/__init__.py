"""POST /v1/audio/speech: a text in, and a Piper voice's sound out, sentence by sentence."""

import asyncio
import base64
import contextlib
import json
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from ortserve.app.audio.encoding import CODECS, AudioFormat, AudioWriter
from ortserve.app.audio.listening import Allowance, abandon
from ortserve.app.errors import Invalid
from ortserve.app.formats.entry import ServedModel
from ortserve.app.formats.folder import matching
from ortserve.app.formats.manifest import Manifest
from ortserve.app.formats.outline import outline
from ortserve.app.formats.saved import Unfit
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.capabilities import TakesRows
from ortserve.app.protocol.documents import read_document
from ortserve.app.protocol.events import end_events, send_event
from ortserve.app.protocol.exchange import Reply, Request
from ortserve.app.protocol.schemas import STRING, Json, path_item, record
from ortserve.app.task_api import hub_task, scores
from ortserve.app.task_api.routes import choose_model
from ortserve.app.task_api.task import Bulk, Endpoint, Example, TaskPlan
from ortserve.app.tasks.speech import phonemes
from ortserve.app.tasks.speech.voice import INPUTS, SPEAKER, Voice, read_voice
from ortserve.workers.ipc.tensors import Array

SPEECH = "/v1/audio/speech"
# As at OpenAI.
MOST_CHARACTERS = 4096
# A request that states no deadline gets the default one for each so much text.
_CHARACTERS_PER_DEADLINE = 200
_PAUSE_SECONDS = 0.2
_EXAMPLE = "The morning train left the station at seven."
_TEXT = STRING | {"examples": [_EXAMPLE]}
_RESULT = record({"audio": STRING | {"format": "byte"}})


class SpeechParameters(hub_task.NoParameters, kw_only=True):
    voice: str | None = None
    speed: Annotated[float, Meta(ge=0.25, le=4)] | None = None
    response_format: AudioFormat | None = None


class _SpeechBody(SpeechParameters, kw_only=True, forbid_unknown_fields=True):
    input: str
    model: str | None = None
    stream_format: Literal["audio", "sse"] | None = None
    instructions: str | None = None


_BODY = msgspec.json.Decoder(_SpeechBody)


async def speak(request: Request) -> Reply:
    body, _ = await read_document(request.body, _BODY, lift=False)
    if body.instructions:
        raise Invalid("'instructions' cannot apply: a Piper voice has one manner of speaking")
    model = choose_model(request.call, Speaker.name, body.model)
    task, format = model.task, body.response_format or "mp3"
    content_type = CODECS[format].content_type
    pieces = task.file(Allowance(request.call), model, task.read(body.input), body, format, True)
    async with contextlib.aclosing(pieces):
        async for piece in pieces:
            if body.stream_format == "sse":
                delta = {"type": "speech.audio.delta", "audio": base64.b64encode(piece).decode()}
                await send_event(request, json.dumps(delta).encode())
            else:
                await request.stream.write(content_type, model.version_header, piece)
    if body.stream_format == "sse":
        await send_event(request, b'{"type": "speech.audio.done"}')
        return await end_events(request)
    return Reply([], content_type)


class Speaker(hub_task.HubRowTask, TakesRows):
    endpoints = (Endpoint(SPEECH, speak, openai=True), hub_task.HUB_ENDPOINT)
    bulk = Bulk("rows", holds="text")
    parameters: SpeechParameters = SpeechParameters()
    row_schemas = (record({"text": _TEXT}), _RESULT)
    hub_schemas = (_TEXT, _RESULT)

    @classmethod
    def plan(cls, folder: Path, graph: Path, manifest: Manifest) -> TaskPlan:
        voice = read_voice(graph.with_name(f"{graph.name}.json"))
        if {*(inputs := outline(graph).inputs)} - {SPEAKER} != {*INPUTS}:
            raise Unfit(f"a Piper voice takes {', '.join(INPUTS)}, and not {', '.join(inputs)}")
        return TaskPlan({"voice": msgspec.to_builtins(voice)})

    @classmethod
    def settings_files(cls, folder: Path) -> list[Path]:
        return matching(folder, ["*.onnx.json"])

    @classmethod
    def openapi_paths(cls, names: Sequence[str]) -> Json:
        body: Json = hub_task.schema_of(_SpeechBody) | {"required": ["input"]}
        body["properties"]["model"] |= {"description": f"One of: {', '.join(names)}"}
        item = path_item(
            "speak", "Read a text aloud", body, {}, record({"message": STRING}), "speech"
        )
        paths = {SPEECH: item} | super().openapi_paths(names)
        sound = {"schema": STRING | {"format": "binary"}}
        for each in paths.values():
            kinds = (codec.content_type.decode() for codec in CODECS.values())
            each["post"]["responses"]["200"]["content"] = dict.fromkeys(kinds, sound)
        return paths

    def __init__(self, served: ServedModel) -> None:
        self._voice = msgspec.convert(served.entry.task_options["voice"], Voice)
        self._has_speakers = any(spec.name == SPEAKER for spec in served.traits.inputs)
        self._output, self._at_once = served.traits.outputs[0].name, served.workers + 1
        if voice := self._voice.espeak_voice:
            phonemes.check(voice)

    def example(self, model: Model) -> Example:
        body = json.dumps({"model": model.name, "input": _EXAMPLE})
        return Example(SPEECH[1:], body, saved_as="speech.mp3")

    def read(self, row: Any) -> str:
        text: str = hub_task.read_texts(row, ("text",))[0]
        if not text.strip() or len(text) > MOST_CHARACTERS:
            raise Invalid(f"the text must have 1 to {MOST_CHARACTERS} characters that are spoken")
        return text

    async def reply(self, call: Call, model: Model, inputs: Any) -> Reply:
        """As Hugging Face's client expects it: the file itself."""
        file = await self._whole(Allowance(call), model, self.read(inputs))
        return Reply([file], CODECS[self.parameters.response_format or "wav"].content_type)

    async def answer(self, call: Call, model: Model, inputs: dict[int | None, Any]) -> list[Any]:
        allowance, results = Allowance(call), []
        for text in inputs.values():
            file = await self._whole(allowance, model, text)
            # In base64, and again in the reply.
            call.hold(3 * len(file))
            results.append({"audio": base64.b64encode(file).decode()})
        return results

    async def file(
        self,
        allowance: Allowance,
        model: Model,
        text: str,
        asked: SpeechParameters,
        format: AudioFormat,
        streams: bool,
    ) -> AsyncGenerator[bytes]:
        """Its pieces. The header of a file that `streams` several sentences lacks its length."""
        speaker, speed = self._voice.speaker(asked.voice or "", model.name), asked.speed or 1.0
        call, sentences = allowance.call, deque(phonemes.sentences(text) or [[]])
        allowance.add(max(1, len(text) / _CHARACTERS_PER_DEADLINE / speed))
        streams = streams and len(sentences) > 1
        writer = AudioWriter(format, self._voice.audio.sample_rate, streams=streams)
        # The first sentence runs alone, so that nothing delays the first sound.
        pending, most = deque[asyncio.Task[Array]](), 1
        try:
            with call.hold(0) as unsent:
                while sentences or pending:
                    while sentences and len(pending) < most:
                        work = self._sound(call, model, sentences.popleft(), speaker, speed)
                        pending.append(asyncio.create_task(work))
                    sound, most = await pending.popleft(), self._at_once
                    unsent.resize(sound.nbytes + (0 if streams else unsent.size))
                    if piece := await asyncio.to_thread(writer.add, sound):
                        yield piece
                if piece := await asyncio.to_thread(writer.finish):
                    yield piece
        finally:
            writer.discard()
            while pending:
                abandon(pending.pop())

    async def _whole(self, allowance: Allowance, model: Model, text: str) -> bytes:
        format = self.parameters.response_format or "wav"
        pieces = self.file(allowance, model, text, self.parameters, format, streams=False)
        return b"".join([piece async for piece in pieces])

    async def _sound(
        self, call: Call, model: Model, sentence: list[phonemes.Clause], speaker: int, speed: float
    ) -> Array:
        voice, parts = self._voice, []
        spelled = await asyncio.to_thread(phonemes.spell, sentence, voice.espeak_voice)
        for feed in voice.feeds(spelled, speaker if self._has_speakers else None, speed):
            sound = (await call.infer(model, feed, (self._output,)))[self._output].ravel()
            scores.check_finite(sound, model)
            # As in Piper, each sentence is as loud as it can be.
            parts.append(sound / max(float(np.abs(sound).max(initial=0)), 0.01))
        pause = np.zeros(round(voice.audio.sample_rate * _PAUSE_SECONDS / speed))
        return np.concatenate([*parts, pause], dtype=np.float32)
