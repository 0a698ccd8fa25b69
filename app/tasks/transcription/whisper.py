"""One Whisper model's way from a client's order to tokens, and from tokens to timed text."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from ortserve.app.audio.listening import Order
from ortserve.app.audio.routes import TRANSCRIPTIONS
from ortserve.app.errors import Invalid
from ortserve.app.tasks.transcription.languages import code_of_tag
from ortserve.app.tasks.transcription.settings import Defaults
from ortserve.app.text.detokenizer import Detokenizer
from ortserve.app.text.tokenizer import Tokenizer
from ortserve.workers.ipc.sequence import Sampling
from ortserve.workers.ipc.speech_model import POSITION_SECONDS, SpeechModel
from ortserve.workers.ipc.tensors import Array

_OPENING_MARKS = "\"'“¡¿([{-"


@dataclass(frozen=True)
class Whisper:
    model: SpeechModel
    defaults: Defaults
    tokenizer: Tokenizer

    def sampling(self, order: Order) -> Sampling:
        model, defaults = self.model, self.defaults
        translate = defaults.translate if order.translate is None else order.translate
        if translate and not (model.languages and "translate" in model.tasks):
            raise Invalid(f"this model cannot translate; use {TRANSCRIPTIONS}")
        if order.words and not model.alignment_heads:
            raise Invalid(
                "this model cannot time words: generation_config.json names none of its heads "
                "as alignment_heads"
            )
        timestamps = order.timed or defaults.timestamps
        return replace(model.sampling, translate=translate, timestamps=timestamps)

    def language(self, order: Order) -> str:
        """Its code, or nothing where it is to be detected."""
        known = self.model.languages or ["en"]
        if order.language and code_of_tag(order.language) not in known:
            listed = ", ".join(sorted(known))
            raise Invalid(f"'language' is {order.language[:40]!r}; this model knows {listed}")
        stated = code_of_tag(order.language) or self.defaults.language
        return stated if self.model.languages else "en"

    def prompt(self, text: str) -> Array:
        if not text:
            return np.zeros(0, np.int64)
        # "<|endoftext|>" in a prompt is text. Timestamps are no special tokens, and are left out.
        tokens = self.tokenizer.encode([" " + text], add_special=False, split_special=True)[0].ids
        words = [token for token in tokens if token < self.model.end]
        return np.array(words[-self.model.longest_prompt :], np.int64)

    def text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token < self.model.end])

    def words(self, tokens: list[int], spaced: bool) -> Iterator[tuple[str, int, int]]:
        """Each word with its punctuation, and the places of its first and its last token."""
        pieces, word, first, last, unread = Detokenizer(self.text), "", 0, 0, 0
        for place, token in enumerate(tokens):
            if token >= self.model.end:
                unread = place + 1
            elif piece := pieces.add(token):
                # As in transformers, a hyphen begins a word.
                begins = piece[0].isspace() or piece == "-" or (not spaced and piece[0].isalnum())
                if begins and word.strip().strip(_OPENING_MARKS):
                    yield word, first, last
                    word = ""
                first = first if word else unread
                word, last, unread = word + piece, place, place + 1
        if word.strip():
            yield word, first, last


def split_timed(
    tokens: list[int], first_timestamp: int, seconds: float
) -> tuple[list[tuple[float, float, slice]], float]:
    """Each stretch's start, end and tokens; and up to which time they cover the window.

    A stretch that is opened and never closed did not fit, and is to be heard again.
    """
    stretches: list[tuple[float, float, slice]] = []
    start, opened = 0.0, 0
    for place, token in enumerate(tokens):
        if token >= first_timestamp:
            time = (token - first_timestamp) * POSITION_SECONDS
            if place and tokens[place - 1] < first_timestamp:
                stretches.append((start, time, slice(opened, place + 1)))
                opened = place + 1
            start = time
    if opened < len(tokens) and stretches:
        return stretches, stretches[-1][1]
    if opened < len(tokens):
        stretches.append((start, max(start, seconds), slice(0, len(tokens))))
    return stretches, seconds
