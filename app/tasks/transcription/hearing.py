"""One request's way through a recording. Only a few of its windows are in memory at a time."""

import asyncio
import zlib
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from threading import Event
from typing import NamedTuple

from msgspec.structs import replace

from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.tasks.transcription.features import Spectrogram, is_silent
from ortserve.app.tasks.transcription.segments import Segment, split_timed
from ortserve.app.text.detokenizer import Detokenizer
from ortserve.workers.ipc.sequence import (
    LANGUAGE,
    NO_SPEECH,
    Sampling,
    SequenceTensors,
    new_tensors,
)
from ortserve.workers.ipc.tensors import Array
from ortserve.workers.runners.generation.whisper.vocabulary import (
    NO_SPEECH_PROBABILITY,
    UNSURE_LOG_PROBABILITY,
    Vocabulary,
)

# Each holds 4 MB. Of that 1 MB is in the arena, which they may fill to a quarter.
_MOST_WINDOWS, _ARENA_BYTES_PER_WINDOW = 64, 4 << 20
# Its authors' rule: text that compresses better than this repeats itself, and is tried hotter.
_MOST_COMPRESSION, _TEMPERATURE_STEP = 2.4, 0.2
_LEAST_REST_SECONDS = 0.5


@dataclass(frozen=True)
class Whisper:
    spectrogram: Spectrogram
    vocabulary: Vocabulary
    decode: Callable[[list[int]], str]

    def text(self, tokens: list[int]) -> str:
        return self.decode([token for token in tokens if token < self.vocabulary.end])


@dataclass(frozen=True)
class Order:
    language: int
    prompt: Array
    sampling: Sampling
    falls_back: bool


# A window's text in pieces, and then None.
_Words = asyncio.Queue[str | None]


class _Window(NamedTuple):
    task: asyncio.Task[list[Segment]]
    words: _Words


class Hearing:
    def __init__(self, call: Call, model: Model, whisper: Whisper, order: Order) -> None:
        self.segments: list[Segment] = []
        self.languages: list[int] = []
        self.seconds = 0.0
        self._call, self._model, self._whisper, self._order = call, model, whisper, order
        self._open_by = call.deadline

    async def run(self, file: bytes, say: Callable[[str], Awaitable[None]] | None) -> None:
        """`say` gets the text in pieces, in order, as soon as each is sure."""
        from ortserve.app.audio.decoding import measure, samples

        spectrogram, ended = self._whisper.spectrogram, Event()
        assert self._model.traits.generation
        fitting = self._call.inference.slots.arena.size // _ARENA_BYTES_PER_WINDOW
        most = max(1, min(_MOST_WINDOWS, 2 * self._model.traits.generation.rows, fitting))
        started: asyncio.Queue[_Window | None] = asyncio.Queue(most)
        unread: deque[_Window] = deque()

        async def read(windows: Iterator[Array], seconds: float) -> None:
            try:
                while found := await asyncio.to_thread(self._next, windows):
                    self._call.extend(max(seconds, self.seconds) / spectrogram.chunk_length)
                    unread.append(self._start(*found, streams=say is not None))
                    await started.put(unread[-1])
            finally:
                if not ended.is_set():
                    await started.put(None)

        seconds = await asyncio.to_thread(measure, file)
        self._call.extend(seconds / spectrogram.chunk_length)
        windows = spectrogram.windows(samples(file, spectrogram.sampling_rate, ended))
        reading = asyncio.create_task(read(windows, seconds))
        try:
            while window := await started.get():
                while (words := await window.words.get()) is not None and say:
                    await say(words)
                self.segments += await window.task
                unread.popleft()
            await reading
        finally:
            # Cancelling does not stop a thread, and every route shares these few.
            ended.set()
            for task in (reading, *(task for task, _ in unread)):
                task.cancel()
                task.add_done_callback(lambda task: task.cancelled() or task.exception())

    def _start(self, start: float, window: Array, features: Array, streams: bool) -> _Window:
        words = _Words()
        task = asyncio.create_task(self._hear(start, window, features, words if streams else None))
        task.add_done_callback(lambda _: words.put_nowait(None))
        return _Window(task, words)

    def _next(self, windows: Iterator[Array]) -> tuple[float, Array, Array] | None:
        """The start, samples and features of the next window in which something can be heard."""
        spectrogram = self._whisper.spectrogram
        for window in windows:
            start, self.seconds = (
                self.seconds,
                self.seconds + len(window) / spectrogram.sampling_rate,
            )
            if not is_silent(window):
                return start, window, spectrogram.features(window)
        return None

    async def _hear(
        self, start: float, window: Array, features: Array, words: _Words | None
    ) -> list[Segment]:
        whisper, language, segments = self._whisper, self._order.language, list[Segment]()
        vocabulary, rate = whisper.vocabulary, whisper.spectrogram.sampling_rate
        while True:
            heard, temperature, said = await self._best(features, language, words)
            if vocabulary.is_noise(heard):
                return segments
            tokens, seconds = vocabulary.written(heard), len(window) / rate
            self.languages.append(language := int(heard.state[LANGUAGE]))
            stretches, covered = [(0.0, seconds, tokens)], seconds
            if self._order.sampling.timestamps:
                stretches, covered = split_timed(tokens, vocabulary.first_timestamp, seconds)
            whole = whisper.text(tokens)
            if words and not said:
                words.put_nowait(whole)
            segments += [
                Segment(
                    seek=round(start * 100),
                    start=round(start + begins, 2),
                    end=round(start + ends, 2),
                    text=text,
                    tokens=own,
                    temperature=temperature,
                    avg_logprob=vocabulary.confidence(heard),
                    compression_ratio=_compression(whole),
                    no_speech_prob=float(heard.state[NO_SPEECH]),
                )
                for begins, ends, own in stretches
                if (text := whisper.text(own)).strip()
            ]
            start, window = start + covered, window[round(covered * rate) :]
            if seconds - covered < _LEAST_REST_SECONDS or is_silent(window):
                return segments
            del heard
            features = await asyncio.to_thread(whisper.spectrogram.features, window)

    async def _best(
        self, features: Array, language: int, words: _Words | None
    ) -> tuple[SequenceTensors, float, bool]:
        """With the temperature that gave it, and whether its words went into the queue."""
        order, vocabulary = self._order, self._whisper.vocabulary
        sampling, said = order.sampling, False
        limit = vocabulary.most_written(len(order.prompt), sampling)
        while True:
            tensors = new_tensors(order.prompt, features, limit, language)
            async with self._call.generate(self._model, tensors, sampling, self._open_by) as job:
                if words and not order.falls_back:
                    tokens = await job.more()
                    # Otherwise its words may yet be discarded.
                    said = bool(job.tensors.state[NO_SPEECH] <= NO_SPEECH_PROBABILITY)
                    text = Detokenizer(self._whisper.text)
                    while said and tokens:
                        words.put_nowait("".join(map(text.add, tokens)))
                        tokens = await job.more()
                    words.put_nowait(text.rest())
                heard = await job.whole()
            hotter = round(sampling.temperature + _TEMPERATURE_STEP, 6)
            if not order.falls_back or hotter > 1 or not self._has_failed(heard):
                return heard, sampling.temperature, said
            sampling = replace(sampling, temperature=hotter, seed=sampling.seed + 1)
            del heard, job

    def _has_failed(self, heard: SequenceTensors) -> bool:
        vocabulary = self._whisper.vocabulary
        repeats = _compression(self._whisper.text(vocabulary.written(heard))) > _MOST_COMPRESSION
        unsure = vocabulary.confidence(heard) < UNSURE_LOG_PROBABILITY
        return (repeats or unsure) and not vocabulary.is_noise(heard)


def _compression(text: str) -> float:
    data = text.strip().encode()
    return len(data) / len(zlib.compress(data))
