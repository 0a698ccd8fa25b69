"""Whisper's part in one recording: its language once, and then each window until it is good."""

import asyncio
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ortserve.app.audio.listening import Listener, Order
from ortserve.app.audio.transcript import Segment, Word, compression_ratio
from ortserve.app.audio.voice import SpeechWindow
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.tasks.transcription.languages import UNSPACED
from ortserve.app.tasks.transcription.settings import hotter_from
from ortserve.app.tasks.transcription.whisper import Whisper, split_timed
from ortserve.workers.ipc.sequence import LANGUAGE, NO_SPEECH, Sampling, new_tensors
from ortserve.workers.ipc.spectrogram import WORKING_BYTES
from ortserve.workers.ipc.speech_model import DETECT, POSITION_SECONDS
from ortserve.workers.ipc.tensors import Array

_LEAST_REST_SECONDS = 0.5


class _Attempt(NamedTuple):
    tokens: list[int]
    # When each ends, if words are wanted.
    times: list[float]
    temperature: float
    confidence: float
    compression: float
    no_speech: float
    is_noise: bool


class Hearing(Listener):
    def __init__(self, call: Call, model: Model, whisper: Whisper, order: Order) -> None:
        """Raises Invalid."""
        assert model.traits.generation
        self.seconds = whisper.model.spectrogram.chunk_length
        self.at_once = 2 * model.traits.generation.rows
        self.language = whisper.language(order)
        self._call, self._model, self._whisper, self._order = call, model, whisper, order
        self._sampling, self._prompt = whisper.sampling(order), whisper.prompt(order.prompt)
        self._temperatures = whisper.defaults.temperatures
        if order.temperature is not None:
            self._temperatures = hotter_from(order.temperature)
        self._open_by = call.deadline

    def parts(self, window: SpeechWindow) -> list[SpeechWindow]:
        return window.utterances() if self._order.timed else [window]

    async def prepare(self, first: SpeechWindow) -> None:
        if not self.language:
            with self._call.hold(WORKING_BYTES):
                await self._attempt(await self._features(first), self._sampling, limit=1)

    async def hear(self, part: SpeechWindow) -> list[Segment]:
        model, segments = self._whisper.model, list[Segment]()
        while not (heard := await self._best(part)).is_noise:
            stretches, covered = [(0.0, part.seconds, slice(0, None))], part.seconds
            if self._sampling.timestamps:
                stretches, covered = split_timed(heard.tokens, model.first_timestamp, part.seconds)
            segments += filter(None, (self._segment(part, heard, *each) for each in stretches))
            rest = part.after(max(covered, _LEAST_REST_SECONDS))
            if rest.seconds < _LEAST_REST_SECONDS or not rest.has_speech:
                break
            part = rest
        return segments

    def _segment(
        self, part: SpeechWindow, heard: _Attempt, start: float, end: float, own: slice
    ) -> Segment | None:
        text, places = self._whisper.text(tokens := heard.tokens[own]), part.spoken(start, end)
        if not (text.strip() and places):
            return None
        words = self._words(part, heard, own) if heard.times else []
        return Segment(
            seek=round(part.time(0) * 100),
            start=part.time(places[0]),
            end=max([part.time(places[1]), *(word.end for word in words)]),
            text=text,
            tokens=tokens,
            temperature=heard.temperature,
            avg_logprob=heard.confidence,
            compression_ratio=heard.compression,
            no_speech_prob=heard.no_speech,
            words=words,
        )

    def _words(self, part: SpeechWindow, heard: _Attempt, own: slice) -> list[Word]:
        speech = part.spoken(0, part.seconds) or (0, part.seconds)
        bounds = np.clip([0.0, *heard.times][own.start :], *speech).tolist()
        words = self._whisper.words(heard.tokens[own], self.language not in UNSPACED)
        return [
            Word(word, part.time(bounds[first]), part.time(bounds[last + 1]))
            for word, first, last in words
        ]

    async def _best(self, part: SpeechWindow) -> _Attempt:
        """The first attempt that is good. Failing that, the surest, or the least repetitive."""
        model, defaults, attempts = self._whisper.model, self._whisper.defaults, []
        aligned = max(1, int(part.seconds / POSITION_SECONDS)) * self._order.words
        limit = model.most_written(len(self._prompt), self._sampling)
        with self._call.hold(WORKING_BYTES) as lease:
            features = await self._features(part)
            lease.resize(features.nbytes)
            # Seeds are fixed, so the same recording always gets the same text.
            for seed, temperature in enumerate(self._temperatures):
                changes = {"temperature": temperature, "seed": seed, "aligned_positions": aligned}
                heard = await self._attempt(features, replace(self._sampling, **changes), limit)
                varied = heard.compression <= defaults.compression_ratio_threshold
                if heard.is_noise or (varied and heard.confidence >= model.logprob_threshold):
                    return heard
                attempts.append(
                    ((varied, heard.confidence if varied else -heard.compression), heard)
                )
        return max(attempts, key=lambda attempt: attempt[0])[1]

    async def _features(self, part: SpeechWindow) -> Array:
        return await asyncio.to_thread(self._whisper.model.spectrogram.features, part.samples)

    async def _attempt(self, features: Array, sampling: Sampling, limit: int) -> _Attempt:
        model = self._whisper.model
        language = model.languages.get(self.language, DETECT)
        tensors = new_tensors(self._prompt, features, limit, language)
        tensors["times"] = np.zeros(limit if sampling.aligned_positions else 0, np.float32)
        async with self._call.generate(self._model, tensors, sampling, self._open_by) as job:
            heard = await job.whole()
        codes = (code for code, token in model.languages.items() if token == heard.state[LANGUAGE])
        self.language, tokens = self.language or next(codes), model.written(heard)
        return _Attempt(
            tokens,
            heard.times[: len(tokens)].tolist(),
            sampling.temperature,
            model.confidence(heard),
            compression_ratio(self._whisper.text(tokens)),
            float(heard.state[NO_SPEECH]),
            model.is_noise(heard),
        )
