"""POST /v1/audio/transcriptions: a recording in, its words out."""

import asyncio
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from threading import Event

import numpy as np
import orjson
from msgspec.structs import replace

from app.errors import Expired, Invalid, Refused, UserError
from app.inference.model import Model
from app.models.entry import ModelEntry, ServedModel
from app.models.folder import Precision, is_whisper
from app.models.manifest import Manifest
from app.protocol.exchange import Reply, Request
from app.tasks.shared import text_routes
from app.tasks.shared.task import Bulk, Endpoint, Example, FolderTask, Json
from app.tasks.shared.tokenizer import open_tokenizer
from app.tasks.transcription.features import Spectrogram, is_silent
from app.tasks.transcription.form import SCHEMA, Form, read_form
from app.tasks.transcription.reading import read_whisper
from workers.faults import LoadError
from workers.ipc.tensors import Array, Tensors
from workers.whisper.vocabulary import DETECT, read_settings, read_vocabulary

# ISO 639-1 codes that Whisper spells otherwise.
_WHISPER_CODES = {"jv": "jw", "nb": "no"}
_MORE_TIME = ". A long recording may need more time: set the header X-Deadline-Ms, or --deadline-ms"


async def transcribe(request: Request) -> Reply:
    content_type = request.headers.get(b"content-type", b"")
    form = await asyncio.to_thread(read_form, content_type, request.body)
    model = text_routes.choose_model(request.call, Transcriber.name, form.model)
    transcriber = model.task
    assert isinstance(transcriber, Transcriber)
    request.call.refuse_if_hopeless(model)
    ended = Event()
    try:
        feeds = await asyncio.to_thread(transcriber.feeds, form, ended)
    finally:
        # Cancelling does not stop a thread, and every route shares these few.
        ended.set()
    advice = _MORE_TIME if len(feeds) > 1 else ""
    try:
        answers = await request.call.infer_all(model, feeds, ("tokens",)) if feeds else []
    except Refused as refusal:
        raise Refused(f"{refusal}{advice}", refusal.retry_after) from None
    except Expired as expiry:
        raise Expired(f"{expiry}{advice}") from None
    text = transcriber.text(answers)
    if form.response_format == "text":
        return Reply([text.encode(), b"\n"], b"text/plain; charset=utf-8")
    return Reply([orjson.dumps({"text": text})])


class Transcriber(FolderTask):
    """One Whisper model's way from a form to tensors, and from tokens to text."""

    endpoints = (Endpoint("/v1/audio/transcriptions", transcribe, openai=True),)
    bulk = Bulk(None, takes="recordings")
    worker_files = ("config.json", "generation_config.json")
    ingress_files = (*worker_files, "preprocessor_config.json", "tokenizer.json")

    @classmethod
    def recognises(cls, folder: Path, manifest: Manifest) -> bool:
        return is_whisper(folder)

    @classmethod
    def read(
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
            self.spectrogram = read_settings(folder / "preprocessor_config.json", Spectrogram)
            self.vocabulary = read_vocabulary(folder)
        except LoadError as error:
            raise UserError(f"{entry.name}: {error}") from None

    def example(self, model: Model) -> Example:
        note = "Set FILE to a recording."
        return Example("v1/audio/transcriptions", form={"model": model.name}, note=note)

    def feeds(self, form: Form, ended: Event) -> list[Tensors]:
        """One feed for each window of the recording in which something can be heard."""
        from app.tasks.transcription.audio import decode

        settings = {"language": np.array([self._language_token(form.language)], np.int64)}
        if form.prompt:
            settings["prompt"] = self._prompt_tokens(form.prompt)
        samples = decode(form.file, self.spectrogram.sampling_rate, ended)
        return [
            {"features": self.spectrogram.features(window)[None], **settings}
            for window in self.spectrogram.windows(samples)
            if not (ended.is_set() or is_silent(window))
        ]

    def text(self, answers: Iterable[Tensors]) -> str:
        # Tokens bring their own spaces, in the scripts that use them.
        rows = [answer["tokens"][0] for answer in answers]
        words = [self.tokenizer.decode(row[row < self.vocabulary.end].tolist()) for row in rows]
        return "".join(words).strip()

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
    reply, error = text_routes.record({"text": string}), text_routes.record({"message": string})
    item = text_routes.path_item("transcribe", "Transcribe a recording", form, reply, error)
    operation = item["post"]
    operation["tags"] = ["speech"]
    operation["requestBody"]["content"] = {"multipart/form-data": {"schema": form}}
    operation["responses"]["200"]["content"]["text/plain"] = {"schema": string}
    return {"/v1/audio/transcriptions": item}
