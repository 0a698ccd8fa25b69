"""Opens Whisper's sessions, and states what a study would find out about any other model."""

import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from msgspec.structs import replace

from ortserve.workers.dropped import drop
from ortserve.workers.faults import DeviceError, LoadError, classify
from ortserve.workers.forms import speech, trial
from ortserve.workers.ipc.cache import cached
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.sequence import Sampling
from ortserve.workers.ipc.speech_model import DETECT, SpeechModel
from ortserve.workers.ipc.tensors import Array
from ortserve.workers.ipc.traits import Finding, ModelTraits, TensorSpec, Timing
from ortserve.workers.runner import Device, Runner
from ortserve.workers.runners.generation.encoder import Encoder
from ortserve.workers.runners.generation.generator import Generator
from ortserve.workers.runners.generation.loading import open_decoder
from ortserve.workers.runners.generation.spec import DecoderSpec, EncoderSpec, TrialSequence
from ortserve.workers.runners.generation.whisper.alignment import Aligner
from ortserve.workers.runners.generation.whisper.attention import REVISION, write_lean_encoder
from ortserve.workers.runners.generation.whisper.runner import WhisperRunner
from ortserve.workers.runners.generation.whisper.script import choices, script
from ortserve.workers.sessions import placement

# A batch of tensors holds up everything else on its worker until its last window ends.
_BATCH_ROWS = {"cpu": 8, "cuda": 16}
# The steps that the first predictions assume. The scheduler corrects them from real batches.
_TYPICAL_STEPS = 40
# An encoder this quick is timed again when warm.
_QUICK_SECONDS = 0.15
# Steps slow down on a busy machine.
_OVERRUN_MARGIN = 5


def load(
    load_spec: LoadSpec, known: ModelTraits | None, device: Device
) -> tuple[Runner, ModelTraits, list[Timing]]:
    model = load_spec.speech_model
    assert model
    hearing = EncoderSpec(_encoder_path(load_spec, device), *model.source, whole=True, halves=True)
    path, examples = load_spec.companions["decoder"], partial(_examples, model)
    spec = DecoderSpec(path, choices(model), model.positions, examples, [model.end], hearing)
    decoder, generation, report = open_decoder(
        spec, load_spec, known.generation if known else None, device
    )
    features = np.random.default_rng(0).uniform(-1, 1, model.spectrogram.shape).astype(np.float32)
    encoder = decoder.encoder
    assert encoder
    try:
        aligner = Aligner(model, encoder, load_spec, device)
        seconds = _timed(encoder, features)
        if device.kind == "cuda" or seconds < _QUICK_SECONDS:
            seconds = _timed(encoder, features)
    except Exception as error:  # ONNX Runtime's errors have no common base.
        decoder.close()
        fault, text = classify(error)
        kind = DeviceError if fault == "device" else LoadError
        raise kind(f"it does not run as a Whisper model: {text}") from error
    rows = load_spec.declared.max_rows or _BATCH_ROWS[device.kind]
    steps = _TYPICAL_STEPS * generation.step_seconds / generation.rows
    timings = [Timing(n, 1, n * seconds + (n + 1) * steps) for n in sorted({1, rows})]
    traits = known or replace(
        _signature(model),
        max_units=rows,
        overrun_seconds=_OVERRUN_MARGIN * model.positions * generation.step_seconds,
        generation=replace(generation, encoder_seconds=seconds),
        report=(*_report(encoder, device), *report),
    )
    generator = Generator(decoder, encoder, partial(script, model, aligner))
    return WhisperRunner(generator, model), traits, timings


def _examples(model: SpeechModel) -> list[TrialSequence]:
    prompt = [model.start, *model.instructions(model.languages.get("en", 0), Sampling())]
    return [
        TrialSequence(prompt, model.spectrogram.features(sound)) for sound in speech.recordings()
    ]


def _timed(encoder: Encoder, features: Array) -> float:
    started = time.perf_counter()
    encoder(features)
    return time.perf_counter() - started


def _encoder_path(load_spec: LoadSpec, device: Device) -> str:
    assert load_spec.speech_model
    if load_spec.graph_level == "none":
        return load_spec.path
    key = REVISION, load_spec.speech_model.encoder_heads
    try:
        build = partial(write_lean_encoder, load_spec, device)
        return str(cached(load_spec.path, "whisper", key, build=build))
    except trial.FailedTrial as reason:
        drop(load_spec.name, "tiled attention", str(reason))
        return load_spec.path
    except (OSError, DecodeError, onnx.checker.ValidationError, IndexError) as error:
        raise LoadError(
            f"cannot prepare the encoder {Path(load_spec.path).name}: {error}"
        ) from error


def _signature(model: SpeechModel) -> ModelTraits:
    return ModelTraits(
        inputs=(
            TensorSpec("features", "FP32", ("rows", *model.spectrogram.shape)),
            TensorSpec("language", "INT64", ("rows",)),
            TensorSpec("prompt", "INT64", ("prompt_length",), optional=True),
        ),
        outputs=(
            TensorSpec("tokens", "INT32", ("rows", model.positions)),
            TensorSpec("spoken_language", "INT64", ("rows",)),
        ),
        independent_rows=True,
        shared_inputs=("prompt",),
        index_ranges={
            "language": (DETECT, max(model.languages.values(), default=DETECT)),
            "prompt": (0, model.end - 1),
        },
        output_shapes={
            "tokens": (("features", 0), model.positions),
            "spoken_language": (("features", 0),),
        },
        example_shapes={"features": (1, *model.spectrogram.shape), "language": (1,)},
    )


def _report(encoder: Encoder, device: Device) -> list[Finding]:
    return [
        Finding("Are rows independent?", "yes", "each window is decoded from its own audio alone"),
        replace(placement(encoder.session, device), question="Where do the encoder's nodes run?"),
    ]
