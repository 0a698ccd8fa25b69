"""POST /v1/audio/transcriptions: a recording in, its words out."""

import asyncio
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson

from app.errors import Expired, Invalid, Refused
from app.models.entry import ServedModel
from app.protocol.exchange import Reply, Request
from app.tasks.audio_features import Spectrogram, is_silent
from app.tasks.audio_form import SCHEMA, Form, read_form
from workers.tensors import Array, Tensors
from workers.whisper.vocabulary import DETECT, Vocabulary, read_settings, read_vocabulary

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from app.inference.model import Model

# ISO 639-1 codes that Whisper spells otherwise.
_WHISPER_CODES = {"jv": "jw", "nb": "no"}
_MORE_TIME = ". A long recording may need more time: set the header X-Deadline-Ms, or --deadline-ms"


@dataclass(frozen=True)
class Transcriber:
    """One Whisper model's way from a form to tensors, and from tokens to text."""

    spectrogram: Spectrogram
    vocabulary: Vocabulary
    tokenizer: "Tokenizer"

    def feeds(self, form: Form) -> list[Tensors]:
        """One feed for each window of the recording in which something can be heard."""
        from app.tasks.audio import decode

        settings = {"language": np.array([self._language_token(form.language)], np.int64)}
        if form.prompt:
            settings["prompt"] = self._prompt_tokens(form.prompt)
        samples = decode(form.file, self.spectrogram.sampling_rate)
        return [
            {"features": self.spectrogram.features(window)[None], **settings}
            for window in self.spectrogram.windows(samples)
            if not is_silent(window)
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
        # Not through `encode`, which would read "<|endoftext|>" in the text as that token.
        pieces = self.tokenizer.pre_tokenizer.pre_tokenize_str(" " + prompt)
        tokens = [token.id for piece, _ in pieces for token in self.tokenizer.model.tokenize(piece)]
        return np.array(tokens[-self.vocabulary.longest_prompt :], np.int64)


def prepare(served: ServedModel) -> object:
    from tokenizers import Tokenizer

    assert served.entry.recipe
    folder = Path(served.entry.recipe.companions["folder"])
    return Transcriber(
        read_settings(folder / "preprocessor_config.json", Spectrogram),
        read_vocabulary(folder),
        Tokenizer.from_file(str(folder / "tokenizer.json")),
    )


async def transcribe(request: Request) -> Reply:
    content_type = request.headers.get(b"content-type", b"")
    form = await asyncio.to_thread(read_form, content_type, request.body)
    model = request.call.model(form.model)
    transcriber = model.task
    if not isinstance(transcriber, Transcriber):
        raise Invalid(f"model {model.name!r} does not transcribe speech")
    request.call.refuse_if_hopeless(model)
    feeds = await asyncio.to_thread(transcriber.feeds, form)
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


def openapi_paths(models: Iterable["Model | ServedModel"]) -> dict[str, Any]:
    names = sorted({model.entry.name for model in models if model.entry.task == "transcription"})
    if not names:
        return {}
    fields = {**SCHEMA, "model": {"type": "string", "enum": names}}
    form = {"type": "object", "required": ["file", "model"], "properties": fields}
    error = _object("error", _object("message", {"type": "string"}))
    operation = {
        "operationId": "create_transcription",
        "summary": "Transcribe a recording",
        "tags": ["OpenAI"],
        "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": form}}},
        "responses": {
            "200": {
                "description": "The words that were spoken. Silence gives an empty text.",
                "content": {
                    "application/json": {"schema": _object("text", {"type": "string"})},
                    "text/plain": {"schema": {"type": "string"}},
                },
            },
            "default": {
                "description": "What went wrong.",
                "content": {"application/json": {"schema": error}},
            },
        },
    }
    return {"/v1/audio/transcriptions": {"post": operation}}


def _object(key: str, value: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "required": [key], "properties": {key: value}}
