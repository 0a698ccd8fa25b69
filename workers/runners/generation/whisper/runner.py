"""Whisper's tensors on /v2: a batch of windows is transcribed to its end, in one go."""

from collections.abc import Sequence

import numpy as np

from ortserve.workers.faults import InputError
from ortserve.workers.ipc.sequence import FAULT, LANGUAGE, SequenceTensors, new_tensors
from ortserve.workers.ipc.speech_model import DETECT, SpeechModel
from ortserve.workers.ipc.tensors import Array
from ortserve.workers.runner import BatchItem
from ortserve.workers.runners.generation.generator import Generator


class WhisperRunner:
    depth = 1
    buckets: Sequence[tuple[int, int]] = ()

    def __init__(self, generator: Generator, model: SpeechModel) -> None:
        self.generator = generator
        self._model = model

    def start(self, items: Sequence[BatchItem]) -> None:
        windows = [self._windows(item) for item in items]
        self._transcribe([window for some in windows for window in some])
        if any(window.state[FAULT] for some in windows for window in some):
            raise InputError("its logits are not finite for these features")
        model = self._model
        for item, some in zip(items, windows, strict=True):
            tokens = np.full((len(some), model.positions), model.end, np.int32)
            for row, window in zip(tokens, some, strict=True):
                words = [] if model.is_noise(window) else model.written(window)
                row[: len(words)] = words
            languages = np.array([window.state[LANGUAGE] for window in some], np.int64)
            outputs: dict[str, Array] = {"tokens": tokens, "spoken_language": languages}
            item.answer({name: outputs[name] for name in item.wanted})

    def close(self) -> None:
        self.generator.close()

    def _windows(self, item: BatchItem) -> list[SequenceTensors]:
        model, languages = self._model, item.inputs["language"]
        prompt: Array = item.inputs.get("prompt", np.zeros(0, np.int64))
        if not np.isin(languages, [DETECT, *model.languages.values()]).all():
            raise InputError(f"'language' must hold this model's language tokens, or {DETECT}")
        if len(prompt) > (longest := model.longest_prompt):
            raise InputError(f"'prompt' may hold {longest} tokens, and has {len(prompt)}")
        limit = model.most_written(len(prompt), self._model.sampling)
        return [
            SequenceTensors(**new_tensors(prompt, features, limit, language))
            for features, language in zip(item.inputs["features"], languages, strict=True)
        ]

    def _transcribe(self, windows: list[SequenceTensors]) -> None:
        """It takes the whole cache. Sequences that it puts out go on from their tokens."""
        generator, waiting = self.generator, list(enumerate(windows, -len(windows)))
        generator.release_all_but(())
        try:
            while waiting or generator.sequences:
                while waiting and len(generator.sequences) < generator.decoder.rows:
                    generator.open(*waiting.pop(), self._model.sampling)
                generator.advance(1.0)
                generator.release_all_but(
                    {k for k, s in generator.sequences.items() if not s.finished}
                )
        finally:
            generator.release_all_but(())
