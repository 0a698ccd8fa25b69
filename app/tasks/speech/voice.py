"""A Piper voice's settings, and its way from phonemes to the inputs of its graph."""

import textwrap
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from ortserve.app.errors import Invalid
from ortserve.app.formats.saved import SavedSettings, Unfit
from ortserve.app.protocol.wording import listed, quoted
from ortserve.workers.ipc.tensors import Tensors

INPUTS, SPEAKER = ("input", "input_lengths", "scales"), "sid"
# Memory grows with the square of a run's phonemes, and a voice has heard no longer sentence.
_MOST_PHONEMES = 400
_PAD, _START, _END = "_^$"
# Clients must name a voice, and most send one of OpenAI's.
_USUAL_NAMES = {"", "default", "alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"}
_USUAL_NAMES |= {"marin", "nova", "onyx", "sage", "shimmer", "verse"}
_HARMLESS = ("language", "num_symbols", "piper_version", "hop_length")


class _Audio(Struct):
    sample_rate: Annotated[int, Meta(ge=4000, le=192000)]


class _Espeak(Struct):
    # It is passed to a program, for which anything else might be an option or a path.
    voice: Annotated[str, Meta(pattern=r"^[a-zA-Z][\w+-]{0,40}\Z")] = "en"


class _Scales(Struct):
    noise_scale: float = 0.667
    length_scale: Annotated[float, Meta(ge=0.1, le=10)] = 1.0
    noise_w: float = 0.8


class Voice(Struct, kw_only=True):
    """The file MODEL.onnx.json, under its names."""

    audio: _Audio
    phoneme_id_map: dict[str, list[int]]
    dataset: str = ""
    espeak: _Espeak = msgspec.field(default_factory=_Espeak)
    inference: _Scales = msgspec.field(default_factory=_Scales)
    phoneme_type: Literal["espeak", "text"] = "espeak"
    phoneme_map: dict[str, list[str]] = {}
    num_speakers: int = 1
    speaker_id_map: dict[str, int] = {}
    default_speaker_id: int = 0

    @property
    def espeak_voice(self) -> str | None:
        return self.espeak.voice if self.phoneme_type == "espeak" else None

    def speaker(self, name: str, model: str) -> int:
        """An unknown name is never answered by another speaker."""
        if name in self.speaker_id_map:
            return self.speaker_id_map[name]
        if name in map(str, range(self.num_speakers)):
            return int(name)
        if name in _USUAL_NAMES or name in (model, self.dataset):
            return self.default_speaker_id
        names = listed([*self.speaker_id_map] or [self.dataset or model])
        raise Invalid(f"this model has no voice {quoted(name)}; it has {names}")

    def feeds(self, phonemes: str, speaker: int | None, speed: float) -> list[Tensors]:
        """One, unless the sentence is very long. As in Piper, unknown phonemes are left out."""
        own, numbers, feeds = self.inference, self.phoneme_id_map, []
        scales = np.array([own.noise_scale, own.length_scale / speed, own.noise_w], np.float32)
        for piece in textwrap.wrap(phonemes, _MOST_PHONEMES):
            mapped = (new for old in piece for new in self.phoneme_map.get(old, [old]))
            known = [_START, *(each for each in mapped if each in numbers)]
            ids = [n for each in known for n in numbers[each] + numbers[_PAD]] + numbers[_END]
            feed = dict(zip(INPUTS, (np.array([ids]), np.array([len(ids)]), scales), strict=True))
            feeds.append(feed if speaker is None else feed | {SPEAKER: np.array([speaker])})
        return feeds


def read_voice(path: Path) -> Voice:
    """Raises Unfit."""
    if not path.is_file():
        raise Unfit(f"a Piper voice needs {path.name} beside it")
    saved = SavedSettings(path)
    saved.check(Voice.__struct_fields__, _HARMLESS)
    try:
        voice = msgspec.convert({k: v for k, v in saved.values.items() if v is not None}, Voice)
    except msgspec.ValidationError as error:
        raise Unfit(f"{path.name}: {error}") from None
    if missing := {_PAD, _START, _END} - voice.phoneme_id_map.keys():
        raise Unfit(f"{path.name}: phoneme_id_map lacks {min(missing)!r}")
    return voice
