"""A CTC model, such as wav2vec2: a recording in, and a token or a blank for each moment of it."""

import math
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ortserve.app.audio.listening import Listener, Order
from ortserve.app.audio.task import TranscriptionTask
from ortserve.app.audio.transcript import Segment, Word, compression_ratio
from ortserve.app.audio.voice import SpeechWindow
from ortserve.app.errors import Invalid
from ortserve.app.formats.entry import ServedModel
from ortserve.app.formats.folder import matching
from ortserve.app.formats.manifest import Manifest
from ortserve.app.formats.outline import outline
from ortserve.app.formats.saved import SavedSettings, Unfit
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.task_api import scores
from ortserve.app.task_api.task import TaskPlan
from ortserve.workers.ipc.spectrogram import RATE
from ortserve.workers.ipc.tensors import DTYPES, Array, Tensors

SAMPLES, MASK, VOCABULARY = "input_values", "attention_mask", "vocab.json"
# Attention costs the square of a window's length, and such models are trained on short ones.
_WINDOW_SECONDS = 20
# A segment ends at a pause, or before it grows too long for a subtitle.
_PAUSE_SECONDS, _SEGMENT_SECONDS = 0.6, 7.0
# No window is padded.
_HARMLESS = (
    *("feature_extractor_type", "processor_class", "return_attention_mask"),
    *("padding_side", "padding_value"),
)


class _Spelled(NamedTuple):
    word: Word
    tokens: list[int]
    log_probabilities: list[float]


class CtcTranscriber(TranscriptionTask):
    @classmethod
    def plan(cls, folder: Path, graph: Path, manifest: Manifest) -> TaskPlan:
        if {*(inputs := outline(graph).inputs)} - {MASK} != {SAMPLES}:
            raise Unfit(f"a recording gives {SAMPLES} and {MASK}, and it takes {', '.join(inputs)}")
        scores.need_outputs(graph, manifest, "logits")
        extractor = SavedSettings(folder / "preprocessor_config.json")
        extractor.check(["do_normalize"], _HARMLESS, {"sampling_rate": RATE, "feature_size": 1})
        config = SavedSettings(folder / "config.json")
        if not isinstance(strides := config.get("conv_stride"), list):
            raise Unfit("config.json has no conv_stride, which tells the times of its outputs")
        if config.flag("add_adapter"):
            strides += [config.get("adapter_stride")] * config.get("num_adapter_layers")
        options = {
            "spellings": _spellings(folder),
            "normalises": extractor.flag("do_normalize") is not False,
            "stride": math.prod(strides) / RATE,
        }
        # Its convolutions take nothing shorter than a frame.
        return TaskPlan(options, shapes=dict.fromkeys(inputs, ((RATE,),)))

    @classmethod
    def settings_files(cls, folder: Path) -> list[Path]:
        return [*super().settings_files(folder), *matching(folder, [VOCABULARY])]

    def __init__(self, served: ServedModel) -> None:
        options = served.entry.task_options
        self.spellings: list[str] = options["spellings"]
        self.stride: float = options["stride"]
        self.normalises: bool = options["normalises"]
        self.dtypes = {spec.name: DTYPES[spec.datatype] for spec in served.traits.inputs}
        self.workers = served.workers

    def listener(self, call: Call, model: Model, order: Order) -> Listener:
        for name in ("translate", "prompt", "temperature"):
            if getattr(order, name):
                raise Invalid(f"this model only spells what it hears, so {name!r} cannot apply")
        return _Spelling(call, model, self, order)


def sound_feed(samples: Array, normalises: bool, dtypes: dict[str, Any]) -> Tensors:
    if normalises:
        samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
    feed = {SAMPLES: samples, MASK: np.ones_like(samples)}
    return {name: feed[name][None].astype(dtype) for name, dtype in dtypes.items()}


class _Spelling(Listener):
    seconds = _WINDOW_SECONDS

    def __init__(self, call: Call, model: Model, task: CtcTranscriber, order: Order) -> None:
        self._call, self._model, self._task = call, model, task
        # It has one language, which its files do not name.
        self.at_once, self.language = 2 * task.workers, order.language

    async def hear(self, part: SpeechWindow) -> list[Segment]:
        task = self._task
        with self._call.hold(2 * part.samples.nbytes):
            feed = sound_feed(part.samples, task.normalises, task.dtypes)
            logits = (await self._call.infer(self._model, feed, ("logits",)))["logits"][0]
        scores.check_finite(logits, self._model)
        segments: list[list[_Spelled]] = []
        for spelled in self._words(part, logits.astype(np.float32)):
            if not segments or _is_over(segments[-1], spelled.word):
                segments.append([])
            segments[-1].append(spelled)
        return [_segment(part, each) for each in segments]

    def _words(self, part: SpeechWindow, logits: Array) -> Iterator[_Spelled]:
        """A token that lasts several frames counts once, unless a blank comes between."""
        spellings, stride, best = self._task.spellings, self._task.stride, logits.argmax(axis=1)
        sureness = -np.log(np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1))
        starts = np.flatnonzero(np.diff(best, prepend=-1)).tolist()
        runs = [
            (token, start, end)
            for start, end in zip(starts, [*starts[1:], len(best)], strict=True)
            if (token := int(best[start])) < len(spellings) and spellings[token]
        ]
        for is_space, alike in groupby(runs, lambda run: spellings[run[0]] == " "):
            if not is_space:
                tokens, starts, ends = map(list, zip(*alike, strict=True))
                text = " " + "".join(spellings[token] for token in tokens)
                word = Word(text, part.time(starts[0] * stride), part.time(ends[-1] * stride))
                yield _Spelled(word, tokens, sureness[starts].tolist())


def _is_over(segment: list[_Spelled], following: Word) -> bool:
    paused = following.start - segment[-1].word.end > _PAUSE_SECONDS
    return paused or following.end - segment[0].word.start > _SEGMENT_SECONDS


def _segment(part: SpeechWindow, spelled: list[_Spelled]) -> Segment:
    words = [each.word for each in spelled]
    text = "".join(each.word for each in words)
    return Segment(
        seek=round(part.time(0) * 100),
        start=words[0].start,
        end=words[-1].end,
        text=text,
        tokens=[token for each in spelled for token in each.tokens],
        temperature=0.0,
        avg_logprob=float(np.concatenate([each.log_probabilities for each in spelled]).mean()),
        compression_ratio=compression_ratio(text),
        no_speech_prob=0.0,
        words=words,
    )


def _spellings(folder: Path) -> list[str]:
    """Each token's text: nothing for the blank and other marks, and a space between words."""
    saved = SavedSettings(folder / "tokenizer_config.json")
    if saved.text("tokenizer_class") not in (None, "Wav2Vec2CTCTokenizer", "Wav2Vec2Tokenizer"):
        raise saved.refusal("tokenizer_class")
    vocabulary = SavedSettings(folder / VOCABULARY)
    if language := saved.text("target_lang"):
        vocabulary = vocabulary.section(language)
    numbers = vocabulary.values | SavedSettings(folder / "added_tokens.json").values
    if not vocabulary.values or not all(number in range(1 << 20) for number in numbers.values()):
        raise Unfit(f"it needs a {VOCABULARY} that gives each token's number")
    named = SavedSettings(folder / "special_tokens_map.json").values | saved.values

    def token(key: str, usual: str) -> str:
        stated = named.get(key) or usual
        return str(stated.get("content") if isinstance(stated, dict) else stated)

    marks = {token(f"{kind}_token", f"<{kind}>"): "" for kind in ("pad", "unk")}
    marks |= {token("bos_token", "<s>"): "", token("eos_token", "</s>"): ""}
    marks[token("word_delimiter_token", "|")] = " "
    spellings, lowers = [""] * (max(numbers.values()) + 1), saved.flag("do_lower_case")
    for text, number in numbers.items():
        spellings[number] = marks.get(text, text.lower() if lowers else text)
    return spellings
