"""Opens a decoder in the fastest way that proves right, and measures how many rows to give it."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import numpy as np
import onnxruntime as ort
from msgspec.structs import replace

from ortserve.workers.faults import DeviceError, LoadError, classify, plain_words
from ortserve.workers.forms.agreement import relative_error
from ortserve.workers.ipc.cache import cached
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.tensors import Array
from ortserve.workers.ipc.traits import Finding, GenerationTraits
from ortserve.workers.runner import Device
from ortserve.workers.runners import gpu
from ortserve.workers.runners.generation.buffers import row_bytes
from ortserve.workers.runners.generation.decoder import Decoder
from ortserve.workers.runners.generation.memory import CpuMemory
from ortserve.workers.runners.generation.probe import UNPACKED
from ortserve.workers.runners.generation.sampler import WARM_UP
from ortserve.workers.runners.generation.sampler_graph import Rule, TokenTable, noise_for
from ortserve.workers.runners.generation.step_graph import (
    REFERENCE,
    REVISION,
    STEP,
    Options,
    write_graphs,
)
from ortserve.workers.runners.gpu.device_api import Memory
from ortserve.workers.sessions import placement

_TOLERANCE, _TF32_TOLERANCE, FP16_TOLERANCE = 1e-3, 1e-2, 5e-2
# Rows double while that gives this much more tokens a second, from the least to the most.
_LEAST_GAIN = 1.15
_LEAST_ROWS, _MOST_ROWS = 16, {"cpu": 32, "cuda": 256}
# Where every row reads a long source, further ones gain a CPU little and slow each other's steps.
_LEAST_LONG_ROWS = 4
_MOST_CPU_BYTES = 4 << 30
_PROBED_SOURCE = 7


@dataclass(frozen=True)
class DecoderSpec:
    """A decoder, as its model's settings describe it."""

    path: str
    vocabulary: TokenTable
    context: int
    # The most positions of the encoder's output, and their width; None with no encoder.
    source: tuple[int, int] | None = None
    # Every source has exactly that many.
    whole_source: bool = False

    def example_source(self) -> Array | None:
        if self.source is None:
            return None
        length = self.source[0] if self.whole_source else min(_PROBED_SOURCE, self.source[0])
        return np.random.default_rng(0).standard_normal((1, length, self.source[1]), np.float32)


def memory_of(device: Device) -> Memory:
    return gpu.card_of(device).api if gpu.binds(device) else CpuMemory()


def open_decoder(
    spec: DecoderSpec, load_spec: LoadSpec, known: GenerationTraits | None, device: Device
) -> tuple[Decoder, GenerationTraits, list[Finding]]:
    """Raises LoadError or DeviceError."""
    try:
        if known:
            decoder = _open(spec, load_spec, device, known.half, known.graphs)
            _prepare(decoder, known.rows)
            return decoder, known, []
        decoder, graphs, reason = _best(spec, load_spec, device)
        rows, seconds = _measure(decoder, spec, load_spec, device)
    except (LoadError, DeviceError):
        raise
    except Exception as error:  # ONNX Runtime's errors have no common base.
        kind = DeviceError if classify(error)[0] == "device" else LoadError
        raise kind(f"its decoder cannot be stepped: {plain_words(error)}") from error
    half, size = decoder.layout.half, row_bytes(decoder.layout) / (1 << 20)
    context = decoder.layout.context
    traits = GenerationTraits(context, decoder.layout.vocabulary, rows, seconds, half, graphs)
    way = f"{rows} at a time, of up to {context} tokens, in {'fp16' if half else 'fp32'}"
    cost = f"each has {size:.0f} MiB of cache, and a step of all takes {seconds * 1e3:.1f} ms"
    refused = load_spec.precision == "fp16" and not half
    report = [
        Finding("How many sequences does it generate?", way, f"{cost}; {reason}", refused),
        replace(placement(decoder.session, device), question="Where do the decoder's nodes run?"),
    ]
    if context < spec.context:
        reason = f"past {context} tokens it treats positions in a way that a cache cannot follow"
        report.append(Finding("Is all of its context served?", "no", reason, warning=True))
    return decoder, traits, report


def _best(spec: DecoderSpec, load_spec: LoadSpec, device: Device) -> tuple[Decoder, bool, str]:
    """The decoder, whether it replays graphs, and why."""
    plain = _open(spec, load_spec, device, half=False, graphs=False)
    if not gpu.binds(device):
        return plain, False, "a CPU has neither graphs nor fp16"
    expected, reasons = (
        _trace(plain, spec),
        ["model.yaml has binding: false"] * (not load_spec.binding),
    )
    halves = [True] * (load_spec.precision == "fp16") + [False]
    for half, graphs in [(half, graphs) for half in halves for graphs in (True, False)][:-1]:
        if graphs and not load_spec.binding:
            continue
        way = f"{'fp16' if half else 'fp32'} with{'out' * (not graphs)} CUDA graphs"
        try:
            decoder = _open(spec, load_spec, device, half, graphs)
            error = _error(_trace(decoder, spec), expected)
        except Exception as failure:  # ONNX Runtime's errors have no common base.
            gpu.card_of(device).api.drain()
            reasons.append(f"{way} failed: {plain_words(failure)[:200]}")
            continue
        reasons.append(f"{way} differs from fp32 by {error:.1e}")
        if error <= (FP16_TOLERANCE if half else _TF32_TOLERANCE):
            return decoder, graphs, "; ".join(reasons)
    return plain, False, "; ".join(reasons)


def _open(
    spec: DecoderSpec, load_spec: LoadSpec, device: Device, half: bool, graphs: bool
) -> Decoder:
    options = Options(
        context=spec.context,
        source_capacity=spec.source[0] if spec.source else 0,
        whole_source=spec.whole_source,
        half=half,
        on_gpu=gpu.binds(device),
    )

    def build(target: Path) -> None:
        write_graphs(spec.path, spec.example_source(), options, target.parent)
        if not half:
            _check(target.parent, spec)

    try:
        folder = cached(spec.path, "step", REVISION, options, build=build, name=STEP).parent
    except OSError as error:
        raise LoadError(f"its decoder's rewritten copy cannot be made: {error}") from error
    return Decoder(folder, spec.vocabulary, load_spec, device, memory_of(device), graphs)


def _check(folder: Path, spec: DecoderSpec) -> None:
    """On the CPU, against the export's own logits."""
    load_spec = LoadSpec(name="", path="", parameters=UNPACKED)
    decoder = Decoder(folder, spec.vocabulary, load_spec, Device("cpu", 1), CpuMemory(), False)
    with np.load(folder / REFERENCE) as seen:
        actual, logits = _trace(decoder, spec, seen["tokens"]), seen["logits"]
    expected = np.stack([logits[0, -len(actual) :], logits[1, 2 : 2 + len(actual)]], axis=1)
    if not (error := _error(actual, expected)) <= _TOLERANCE:
        raise LoadError(
            f"stepped through a fixed cache, its logits differ from the export's by {error:.1e}, "
            "so its attention or its positions are of a kind that is not supported"
        )
    (folder / REFERENCE).unlink()


def _trace(decoder: Decoder, spec: DecoderSpec, tokens: Array | None = None) -> Array:
    """The logits of two rows that stand at different positions, step by step."""
    first, second = (np.arange(3, 25).reshape(2, -1) if tokens is None else tokens).tolist()
    source, steps = spec.example_source(), []
    decoder.resize(2)
    with contextlib.closing(decoder):
        for row in range(2):
            decoder.open(row, None if source is None else ort.OrtValue.ortvalue_from_numpy(source))
        decoder.feed(0, first[:4], 0)
        decoder.feed(0, first[4:7], 4)
        decoder.feed(1, second[:2], 0)
        for one, other in zip(range(7, len(first)), range(2, len(second)), strict=False):
            _step(decoder, [first[one], second[other]], [one, other])
            steps.append(decoder.logits(2))
    return np.stack(steps)


def _error(actual: Array, expected: Array) -> float:
    """What is added to all of a row's logits means nothing, and can be far larger than they are."""
    mean = expected.mean(axis=-1, keepdims=True)
    return relative_error({"logits": actual - mean}, {"logits": expected - mean})


def _measure(
    decoder: Decoder, spec: DecoderSpec, load_spec: LoadSpec, device: Device
) -> tuple[int, float]:
    """The rows to serve with, which it then has, and the time of a step of them all."""
    free, total = memory_of(device).memory()
    budget = min(total // 4, free // 2) if gpu.binds(device) else min(total // 4, _MOST_CPU_BYTES)
    most = max(1, min(_MOST_ROWS[device.kind], budget // row_bytes(decoder.layout)))
    most = load_spec.declared.max_rows or most
    decoder.resize(most)
    least = _LEAST_LONG_ROWS if spec.whole_source and device.kind == "cpu" else _LEAST_ROWS
    rows = most if load_spec.declared.max_rows else min(most, least)
    seconds = _step_seconds(decoder, rows)
    while rows < most:
        more = min(most, 2 * rows)
        longer = _step_seconds(decoder, more)
        if more / longer < rows / seconds * _LEAST_GAIN ** (more / rows - 1):
            break
        rows, seconds = more, longer
    _prepare(decoder, rows)
    return rows, seconds


def _step_seconds(decoder: Decoder, rows: int) -> float:
    times = []
    for _ in range(3):
        started = perf_counter()
        _step(decoder, [0] * rows, [1] * rows)
        times.append(perf_counter() - started)
    return min(times)


def _prepare(decoder: Decoder, rows: int) -> None:
    """Every graph is captured before readiness."""
    decoder.resize(rows)
    buckets = sorted({decoder.bucket(count) for count in range(1, rows + 1)}, reverse=True)
    for count in buckets if decoder.bucketed else [1]:
        for rule in WARM_UP:
            _step(decoder, [0] * count, [0] * count, rule)


def _step(decoder: Decoder, tokens: list[int], starts: list[int], rule: Rule = WARM_UP[0]) -> None:
    noise = noise_for(0, 0, 0, decoder.vocabulary.side)
    decoder.step(tokens, starts, [rule] * len(tokens), lambda *_: noise)
