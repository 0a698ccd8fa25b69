"""Originals that hear: Whisper, and CTC models such as wav2vec2."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers

from ortserve.app.errors import UserError
from ortserve.app.export.language_models import decoder_graph
from ortserve.app.export.originals import SAFELY, Differs, Graph, answers, load_network
from ortserve.app.export.source import Source
from ortserve.app.formats.entry import ModelEntry
from ortserve.app.tasks.ctc_transcription import SAMPLES
from ortserve.workers.ipc.spectrogram import RATE
from ortserve.workers.ipc.tensors import Array, Tensors

_FEATURES, _HEARD = "input_features", "last_hidden_state"


class _Hearing:
    task: str
    _network: Any

    def __init__(self, source: Source) -> None:
        if not any((source.folder / name).exists() for name in ("tokenizer.json", "vocab.json")):
            raise UserError(
                f"{source.name} has no tokenizer. Save the processor that it was trained with "
                "beside it: processor.save_pretrained(FOLDER)"
            )
        self._extractor = transformers.AutoFeatureExtractor.from_pretrained(source.folder, **SAFELY)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder, **SAFELY)

    def save_settings(self, folder: Path) -> dict[str, Any]:
        for part in (self._network.config, self._extractor, self._tokenizer):
            part.save_pretrained(folder)
        return {}

    def _extracted(self, name: str, *sounds: Array) -> dict[str, Any]:
        return {name: self._extractor([*sounds], sampling_rate=RATE, return_tensors="pt")[name]}


class WhisperOriginal(_Hearing):
    task = "transcription"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._network = load_network(source, transformers.WhisperForConditionalGeneration)
        inputs, axes = self._extracted(_FEATURES, _sound(1)), {0: "batch"}
        encoder = Graph(
            self._network.get_encoder(),
            inputs,
            dict.fromkeys((_FEATURES, _HEARD), axes),
            (_HEARD,),
            "encoder_model.onnx",
        )
        # Tracing keeps every tensor, so it gets a short source.
        heard = torch.zeros(2, 5, self._network.config.d_model)
        inputs = {"input_ids": torch.ones(2, 3, dtype=torch.long), "encoder_hidden_states": heard}
        self.graphs = [encoder, decoder_graph(self._network, inputs, "decoder_model.onnx")]

    def save_settings(self, folder: Path) -> dict[str, Any]:
        saved = self._network.generation_config
        # Older fine-tunes lack these, which their tokenizers know.
        for key, value in self._control_tokens().items():
            if getattr(saved, key, None) is None:
                setattr(saved, key, value)
        saved.to_json_file(folder / "generation_config.json")
        return super().save_settings(folder)

    def _control_tokens(self) -> dict[str, Any]:
        numbers = self._tokenizer.get_vocab()
        start, translate = numbers["<|startoftranscript|>"], numbers["<|translate|>"]
        return {
            "no_timestamps_token_id": numbers["<|notimestamps|>"],
            # An English-only vocabulary has these tokens too, one place lower.
            "is_multilingual": start > 50257,
            "lang_to_id": {text: n for text, n in numbers.items() if start < n < translate},
            "task_to_id": {task: numbers[f"<|{task}|>"] for task in ("transcribe", "translate")},
        }

    def cases(self, entry: ModelEntry) -> list[tuple[Tensors, Tensors]]:
        """Of the encoder. The decoder is checked here, at every position."""
        assert entry.load_spec and entry.load_spec.speech_model
        model = entry.load_spec.speech_model
        encoder, decoder = self.graphs
        heard = answers(encoder, self._extracted(_FEATURES, sound := _sound(7)))
        tokens = np.random.default_rng(0).integers(0, model.end, (1, model.positions))
        feed = {"input_ids": tokens, "encoder_hidden_states": heard[_HEARD]}
        expected = answers(decoder, {name: torch.tensor(each) for name, each in feed.items()})
        path = entry.load_spec.companions["decoder"]
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        difference = np.abs(session.run(["logits"], feed)[0] - expected["logits"]).max()
        if not difference <= 1e-3 * max(1, np.abs(expected["logits"]).max()):
            raise Differs(f"its decoder's logits differ from the original's by {difference:.1e}")
        return [({_FEATURES: model.spectrogram.features(sound)[None]}, heard)]


class CtcOriginal(_Hearing):
    task = "ctc-transcription"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        # What stands for masked sound is only for training.
        unused = (f"{source.config.get('model_type')}.masked_spec_embed".replace("-", "_"),)
        self._network = load_network(source, transformers.AutoModelForCTC, unused)
        if self._network.main_input_name != SAMPLES:
            raise UserError(f"{source.name} takes features, and only CTC on samples is served")
        axes = {SAMPLES: {0: "batch", 1: "samples"}, "logits": {0: "batch", 1: "frames"}}
        inputs = self._extracted(SAMPLES, _sound(1), _sound(1))
        self.graphs = [Graph(self._network, inputs, axes, ("logits",))]

    def cases(self, entry: ModelEntry) -> list[tuple[Tensors, Tensors]]:
        feeds = [self._extracted(SAMPLES, _sound(seconds)) for seconds in (0.3, 4.1)]
        return [({SAMPLES: each[SAMPLES].numpy()}, answers(self.graphs[0], each)) for each in feeds]


def _sound(seconds: float) -> Array:
    """A tone that glides and swells, over a little noise."""
    time = np.arange(int(seconds * RATE)) / RATE
    tone = np.sin(2000 * time + 300 * np.sin(3 * time)) * np.sin(5 * time) / 4
    sound: Array = tone + np.random.default_rng(0).normal(0, 0.01, len(time))
    return sound.astype(np.float32)
