"""POST /v1/audio/transcriptions and /v1/audio/translations: a recording in, its words out."""

import asyncio
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from ortserve.app.errors import Invalid, UserError
from ortserve.app.formats.entry import ModelEntry, ServedModel
from ortserve.app.formats.folder import Precision
from ortserve.app.formats.manifest import Manifest
from ortserve.app.inference.model import Model
from ortserve.app.protocol.events import end_events, send_event
from ortserve.app.protocol.exchange import Reply, Request
from ortserve.app.protocol.schemas import Json, path_item, record
from ortserve.app.task_api import routes
from ortserve.app.task_api.task import Bulk, Endpoint, Example, FolderTask
from ortserve.app.tasks.transcription import segments
from ortserve.app.tasks.transcription.features import Spectrogram
from ortserve.app.tasks.transcription.form import SCHEMA, Form, read_form
from ortserve.app.tasks.transcription.hearing import Hearing, Order, Whisper
from ortserve.app.tasks.transcription.reading import read_whisper
from ortserve.app.text.opening import open_tokenizer
from ortserve.workers.faults import LoadError
from ortserve.workers.ipc.sequence import Sampling
from ortserve.workers.ipc.tensors import Array
from ortserve.workers.runners.generation.whisper.vocabulary import (
    DETECT,
    read_settings,
    read_vocabulary,
)

TRANSCRIPTIONS, TRANSLATIONS = "/v1/audio/transcriptions", "/v1/audio/translations"
# ISO 639-1 codes that Whisper spells otherwise.
_WHISPER_CODES = {"jv": "jw", "nb": "no"}
_TEXT = b"text/plain; charset=utf-8"


async def transcribe(request: Request, translate: bool = False) -> Reply:
    content_type = request.headers.get(b"content-type", b"")
    form = await asyncio.to_thread(read_form, content_type, request.body)
    model = routes.choose_model(request.call, Transcriber.name, form.model)
    transcriber: Transcriber = model.task
    hearing = Hearing(request.call, model, transcriber.whisper, transcriber.order(form, translate))
    spoken = False

    async def say(words: str) -> None:
        nonlocal spoken
        if words := words if spoken else words.lstrip():
            spoken = True
            await send_event(request, _encode({"type": "transcript.text.delta", "delta": words}))

    await hearing.run(form.file, say if form.stream else None)
    # Tokens bring their own spaces, in the scripts that use them.
    text = "".join(segment.text for segment in hearing.segments).strip()
    if form.stream:
        await send_event(request, _encode({"type": "transcript.text.done", "text": text}))
        return await end_events(request)
    segments.put_in_order(hearing.segments)
    match form.response_format:
        case "text":
            return Reply([text.encode(), b"\n"], _TEXT)
        case "srt":
            return Reply([segments.srt(hearing.segments).encode()], _TEXT)
        case "vtt":
            return Reply([segments.vtt(hearing.segments).encode()], b"text/vtt; charset=utf-8")
        case "verbose_json":
            language = "en" if translate else transcriber.language_code(hearing.languages, form)
            task = "translate" if translate else "transcribe"
            about = {"task": task, "language": language, "duration": round(hearing.seconds, 3)}
            return Reply([_encode(about | {"text": text, "segments": hearing.segments})])
    return Reply([_encode({"text": text})])


_encode = msgspec.json.Encoder().encode


class Transcriber(FolderTask):
    """One Whisper model's way from a form to tokens, and back to text."""

    endpoints = (
        Endpoint(TRANSCRIPTIONS, transcribe, openai=True),
        Endpoint(TRANSLATIONS, partial(transcribe, translate=True), openai=True),
    )
    bulk = Bulk(None, takes="recordings")
    worker_files = ("config.json", "generation_config.json")
    ingress_files = (*worker_files, "preprocessor_config.json", "tokenizer.json")

    @classmethod
    def read_entries(
        cls, name: str, folder: Path, manifest: Manifest, precision: Precision
    ) -> list[ModelEntry]:
        return [replace(read_whisper(name, folder, manifest, precision), task=cls.name)]

    @classmethod
    def openapi_paths(cls, names: Sequence[str]) -> Json:
        return _openapi_paths(names)

    def __init__(self, served: ServedModel) -> None:
        entry = served.entry
        assert entry.load_spec
        folder = Path(entry.load_spec.companions["folder"])
        self.tokenizer = open_tokenizer(entry)
        try:
            spectrogram = read_settings(folder / "preprocessor_config.json", Spectrogram)
            self.vocabulary = read_vocabulary(folder)
        except LoadError as error:
            raise UserError(f"{entry.name}: {error}") from None
        self.whisper = Whisper(spectrogram, self.vocabulary, self.tokenizer.decode)

    def example(self, model: Model) -> Example:
        note = "Set FILE to a recording."
        return Example("v1/audio/transcriptions", form={"model": model.name}, note=note)

    def order(self, form: Form, translate: bool) -> Order:
        vocabulary = self.vocabulary
        if translate and not (vocabulary.languages and "translate" in vocabulary.tasks):
            raise Invalid(f"this model cannot translate; use {TRANSCRIPTIONS}")
        sampling = Sampling(form.temperature or 0.0, translate=translate, timestamps=form.is_timed)
        prompt = self._prompt_tokens(form.prompt) if form.prompt else np.zeros(0, np.int64)
        language = self._language_token(form.language)
        return Order(language, prompt, sampling, falls_back=form.temperature is not None)

    def language_code(self, heard: list[int], form: Form) -> str:
        """That of the most windows."""
        codes = {token: code for code, token in self.vocabulary.languages.items()}
        most = Counter(heard or [self._language_token(form.language)]).most_common(1)[0][0]
        return codes.get(most, "en")

    def _language_token(self, language: str) -> int:
        if not language:
            return DETECT
        code = re.split("[-_]", language.lower())[0]
        known = self.vocabulary.languages or {"en": DETECT}
        token = known.get(_WHISPER_CODES.get(code, code))
        if token is None:
            raise Invalid(
                f"'language' is {language[:40]!r}; this model knows {', '.join(sorted(known))}"
            )
        return token

    def _prompt_tokens(self, prompt: str) -> Array:
        # "<|endoftext|>" in a prompt is text. Timestamps are no special tokens, and are left out.
        tokens = self.tokenizer.encode([" " + prompt], add_special=False, split_special=True)[0].ids
        words = [token for token in tokens if token < self.vocabulary.end]
        return np.array(words[-self.vocabulary.longest_prompt :], np.int64)


def _openapi_paths(names: Sequence[str]) -> Json:
    string = {"type": "string"}
    fields = SCHEMA | {"model": string | {"description": f"One of: {', '.join(names)}"}}
    form = {"type": "object", "required": ["file"], "properties": fields}
    number = {"type": "number"}
    segment = record({"start": number, "end": number, "text": string})
    timed: Json = {
        "language": string,
        "duration": number,
        "segments": {"type": "array", "items": segment},
    }
    reply, error = (
        record({"text": string}, **timed),
        record({"message": string}),
    )
    routes = {
        TRANSCRIPTIONS: ("transcribe", "Transcribe a recording"),
        TRANSLATIONS: ("translate", "Translate a recording into English"),
    }
    paths = {path: path_item(*said, form, reply, error) for path, said in routes.items()}
    for item in paths.values():
        operation = item["post"]
        operation["tags"] = ["speech"]
        operation["requestBody"]["content"] = {"multipart/form-data": {"schema": form}}
        for kind in ("text/plain", "text/vtt", "text/event-stream"):
            operation["responses"]["200"]["content"][kind] = {"schema": string}
    return paths
