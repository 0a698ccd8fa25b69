"""Opens Whisper's sessions, and states what a study would find out about any other model."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import onnx
from google.protobuf.message import DecodeError

from workers.cache import cached
from workers.faults import DeviceError, LoadError, classify
from workers.ipc.load_spec import LoadSpec
from workers.ipc.traits import Finding, ModelTraits, TensorSpec, Timing
from workers.runner import Device, Runner
from workers.sessions import open_session, placement
from workers.whisper.attention import REVISION, write_lean_encoder
from workers.whisper.decoding import WhisperRunner
from workers.whisper.network import Cache, Network
from workers.whisper.vocabulary import DETECT, Vocabulary, read_settings, read_vocabulary

_BATCH_ROWS = {"cpu": 8, "cuda": 16}
# The steps that the first predictions assume. The scheduler corrects them from real batches.
_TYPICAL_STEPS = 40
# An encoder this quick is timed again when warm, and on a full batch.
_QUICK_SECONDS = 0.15
# Steps slow down as the cache grows, and on a busy machine.
_OVERRUN_MARGIN = 5

Result = TypeVar("Result")


class _Audio(msgspec.Struct):
    num_mel_bins: int
    max_source_positions: int


def load_whisper(
    load_spec: LoadSpec, traits: ModelTraits | None, device: Device
) -> tuple[Runner, ModelTraits, list[Timing]]:
    folder = Path(load_spec.companions["folder"])
    vocabulary = read_vocabulary(folder)
    audio = read_settings(folder / "config.json", _Audio)
    window = (audio.num_mel_bins, 2 * audio.max_source_positions)
    network = Network(open_session(_encoder_path(load_spec), load_spec, device), load_spec, device)
    rows = load_spec.declared.max_rows or _BATCH_ROWS[device.kind]
    try:
        timings, step_seconds = _warm_up(network, vocabulary, window, rows)
    except Exception as error:  # ONNX Runtime's errors have no common base.
        fault, text = classify(error)
        kind = DeviceError if fault == "device" else LoadError
        raise kind(f"it does not run as a Whisper model: {text}") from error
    traits = traits or msgspec.structs.replace(
        _signature(vocabulary, window),
        max_units=rows,
        overrun_seconds=_OVERRUN_MARGIN * vocabulary.positions * step_seconds,
        report=_report(network, vocabulary, load_spec, device),
    )
    return WhisperRunner(network, vocabulary), traits, timings


def _encoder_path(load_spec: LoadSpec) -> str:
    if load_spec.graph_level == "none":
        return load_spec.path
    try:
        lean = cached(
            load_spec.path,
            "whisper",
            REVISION,
            build=lambda to: write_lean_encoder(load_spec.path, to),
        )
    except (OSError, DecodeError, onnx.checker.ValidationError, IndexError) as error:
        raise LoadError(
            f"cannot prepare the encoder {Path(load_spec.path).name}: {error}"
        ) from error
    return str(lean)


def _signature(vocabulary: Vocabulary, window: tuple[int, int]) -> ModelTraits:
    return ModelTraits(
        inputs=(
            TensorSpec("features", "FP32", ("rows", *window)),
            TensorSpec("language", "INT64", ("rows",)),
            TensorSpec("prompt", "INT64", ("prompt_length",), optional=True),
        ),
        outputs=(
            TensorSpec("tokens", "INT32", ("rows", vocabulary.positions)),
            TensorSpec("spoken_language", "INT64", ("rows",)),
        ),
        independent_rows=True,
        # The decoder takes no mask, so prompts of unequal length could not share a batch.
        shared_inputs=("prompt",),
        index_ranges={
            "language": (DETECT, max(vocabulary.languages.values(), default=DETECT)),
            "prompt": (0, vocabulary.end - 1),
        },
        output_shapes={
            "tokens": (("features", 0), vocabulary.positions),
            "spoken_language": (("features", 0),),
        },
        example_shapes={"features": (1, *window), "language": (1,)},
    )


def _report(
    network: Network, vocabulary: Vocabulary, load_spec: LoadSpec, device: Device
) -> tuple[Finding, ...]:
    count = len(vocabulary.languages)
    report = [
        Finding("Are rows independent?", "yes", "each window is decoded from its own audio alone"),
        Finding(
            "Which languages does it know?",
            f"{count}, detected unless given" if count else "English only",
            "generation_config.json says so",
        ),
    ]
    for part, session in (("encoder", network.encoder), ("decoder", network.decoder)):
        question = f"Where do the {part}'s nodes run?"
        report.append(msgspec.structs.replace(placement(session, device), question=question))
    if load_spec.precision != "fp32":
        reason = "Whisper is not converted to another precision"
        report.append(Finding("Does it run in fp16?", "no", reason, warning=True))
    return tuple(report)


def _warm_up(
    network: Network, vocabulary: Vocabulary, window: tuple[int, int], rows: int
) -> tuple[list[Timing], float]:
    """The cost of one window and of a full batch, and of one step of that batch.

    The parts are timed and added up, since a whole batch takes many seconds on a CPU.
    """

    def listen(count: int) -> Cache:
        heard = network.encode(np.zeros((count, *window), np.float32))
        return network.begin(heard, np.full((count, 1), vocabulary.start, np.int64))[1]

    def step(cache: Cache, count: int) -> float:
        tokens = np.zeros(count, np.int64)
        return min(_timed(lambda: network.step(cache, tokens))[1] for _ in range(3))

    cache, alone = _timed(lambda: listen(1))
    if network.device == "cuda" or alone < _QUICK_SECONDS:
        cache, alone = _timed(lambda: listen(1))
    step_seconds = step(cache, 1)
    timings = [Timing(1, 1, alone + _TYPICAL_STEPS * step_seconds)]
    if rows > 1:
        together = rows * alone
        if alone < _QUICK_SECONDS:
            together = min(_timed(lambda: listen(rows))[1] for _ in range(2))
        network.keep(cache, np.zeros(rows, np.int64))
        step_seconds = step(cache, rows)
        timings.append(Timing(rows, 1, together + _TYPICAL_STEPS * step_seconds))
    return timings, step_seconds


def _timed(work: Callable[[], Result]) -> tuple[Result, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start
