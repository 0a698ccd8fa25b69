"""POST /v1/audio/transcriptions and /v1/audio/translations: a recording in, its words out."""

import asyncio
import re
from collections.abc import Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from ortserve.app.audio.form import SCHEMA, AudioForm, read_form
from ortserve.app.audio.listening import Allowance, Order, transcribe
from ortserve.app.audio.transcript import Segment, Transcript, srt, vtt
from ortserve.app.protocol.events import end_events, send_event
from ortserve.app.protocol.exchange import Reply, Request
from ortserve.app.protocol.schemas import NUMBER, STRING, Json, list_of, path_item, record
from ortserve.app.task_api.routes import choose_model
from ortserve.app.task_api.task import Endpoint

TRANSCRIPTIONS, TRANSLATIONS = "/v1/audio/transcriptions", "/v1/audio/translations"
_TEXT = b"text/plain; charset=utf-8"
_encode = msgspec.json.Encoder().encode


async def answer_form(request: Request, translate: bool | None = None) -> Reply:
    call, content_type = request.call, request.headers.get(b"content-type", b"")
    form = await asyncio.to_thread(read_form, content_type, request.body)
    model = choose_model(call, "transcription", form.model, "ctc-transcription")
    order = Order(
        language=form.language,
        prompt=form.prompt,
        temperature=form.temperature,
        translate=translate,
        timed=form.is_timed,
        words=form.words,
    )
    listener, spoken = model.task.listener(call, model, order), False

    async def say(segments: list[Segment]) -> None:
        nonlocal spoken
        for word in re.findall(r"\s*\S+", "".join(segment.text for segment in segments)):
            delta, spoken = word if spoken else word.lstrip(), True
            await send_event(request, _encode({"type": "transcript.text.delta", "delta": delta}))

    transcript = await transcribe(
        Allowance(call), form.file, listener, say if form.stream else None
    )
    if form.stream:
        done = {"type": "transcript.text.done", "text": transcript.text}
        await send_event(request, _encode(done))
        return await end_events(request)
    return _reply(transcript, form, bool(translate))


ENDPOINTS = (
    Endpoint(TRANSCRIPTIONS, answer_form, openai=True),
    Endpoint(TRANSLATIONS, partial(answer_form, translate=True), openai=True),
)


def _reply(transcript: Transcript, form: AudioForm, translated: bool) -> Reply:
    match form.response_format:
        case "text":
            return Reply([transcript.text.encode(), b"\n"], _TEXT)
        case "srt":
            return Reply([srt(transcript.segments).encode()], _TEXT)
        case "vtt":
            return Reply([vtt(transcript.segments).encode()], b"text/vtt; charset=utf-8")
        case "verbose_json":
            whole: Json = {
                "task": "translate" if translated else "transcribe",
                "language": "en" if translated else transcript.language,
                "duration": round(transcript.duration, 3),
                "text": transcript.text,
                "segments": [replace(each, words=[]) for each in transcript.segments],
            }
            if form.words:
                whole["words"] = [
                    replace(each, word=each.word.strip()) for each in transcript.words
                ]
            return Reply([_encode(whole)])
    return Reply([_encode({"text": transcript.text})])


def openapi_paths(names: Sequence[str]) -> Json:
    fields = SCHEMA | {"model": STRING | {"description": f"One of: {', '.join(names)}"}}
    form = {"type": "object", "required": ["file"], "properties": fields}
    times = {"start": NUMBER, "end": NUMBER}
    reply = record(
        {"text": STRING},
        language=STRING,
        duration=NUMBER,
        segments=list_of(record(times | {"text": STRING})),
        words=list_of(record(times | {"word": STRING})),
    )
    routes = {
        TRANSCRIPTIONS: ("transcribe", "Transcribe a recording"),
        TRANSLATIONS: ("translate", "Translate a recording into English"),
    }
    error = record({"message": STRING})
    paths = {path: path_item(*said, form, reply, error, "speech") for path, said in routes.items()}
    for item in paths.values():
        operation = item["post"]
        operation["requestBody"]["content"] = {"multipart/form-data": {"schema": form}}
        for kind in ("text/plain", "text/vtt", "text/event-stream"):
            operation["responses"]["200"]["content"][kind] = {"schema": STRING}
    return paths
