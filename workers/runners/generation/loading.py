"""Opens a decoder in the fastest way that proves right, and measures how many rows to give it."""

import contextlib
from functools import cached_property
from pathlib import Path
from time import perf_counter

import numpy as np
from msgspec.structs import replace

from ortserve.workers.dropped import drop
from ortserve.workers.faults import (
    DeviceError,
    LoadError,
    classify,
    plain_words,
    raise_if_device_failed,
)
from ortserve.workers.forms import table, trial
from ortserve.workers.forms.table import PLAIN, Form
from ortserve.workers.ipc import cache, weights
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.tensors import Array
from ortserve.workers.ipc.traits import Finding, GenerationTraits
from ortserve.workers.runner import Device
from ortserve.workers.runners.generation import checks
from ortserve.workers.runners.generation.buffers import row_bytes
from ortserve.workers.runners.generation.decoder import Decoder
from ortserve.workers.runners.generation.forms import DecoderForms, Way
from ortserve.workers.runners.generation.sampler import WARM_UP
from ortserve.workers.runners.generation.spec import DecoderSpec
from ortserve.workers.runners.generation.step_graph import REVISION
from ortserve.workers.runners.gpu.forms import hardware
from ortserve.workers.sessions import placement

# Rows double while that gives this much more tokens a second, from the least to the most.
_LEAST_GAIN = 1.15
_LEAST_ROWS, _MOST_ROWS = 16, {"cpu": 32, "cuda": 256}
# Where every row reads a long source, further ones gain a CPU little and slow each other's steps.
_LEAST_LONG_ROWS = 4
_MOST_CPU_BYTES = 4 << 30


def open_decoder(
    spec: DecoderSpec, load_spec: LoadSpec, known: GenerationTraits | None, device: Device
) -> tuple[Decoder, GenerationTraits, list[Finding]]:
    """Raises LoadError or DeviceError."""
    try:
        return _DecoderLoader(spec, load_spec, known, device).load()
    except (LoadError, DeviceError):
        raise
    except Exception as error:  # ONNX Runtime's errors have no common base.
        kind = DeviceError if classify(error)[0] == "device" else LoadError
        raise kind(f"its decoder cannot be stepped: {plain_words(error)}") from error


class _DecoderLoader:
    def __init__(
        self, spec: DecoderSpec, load_spec: LoadSpec, known: GenerationTraits | None, device: Device
    ) -> None:
        self._spec, self._load_spec, self._known, self._device = spec, load_spec, known, device
        self._forms = DecoderForms(spec, load_spec, device)

    def load(self) -> tuple[Decoder, GenerationTraits, list[Finding]]:
        known = self._known
        form, report = (Form.named(known.form), []) if known else self._choose_form()
        decoder, way, seconds = self._first_right(form)
        if known:
            return decoder, known, []
        layout = decoder.layout
        traits = GenerationTraits(
            context=min(layout.context, decoder.capacity),
            vocabulary=layout.vocabulary,
            rows=decoder.rows,
            step_seconds=seconds,
            form=way.form.name,
            cache_bytes=0 if way.on_gpu else decoder.rows * row_bytes(layout),
        )
        return decoder, traits, [*report, *self._report(decoder, way, seconds)]

    def _choose_form(self) -> tuple[Form, list[Finding]]:
        spec, load_spec, device = self._spec, self._load_spec, self._device
        if load_spec.forms == "none" or not (offered := table.offered((), load_spec, device)):
            return PLAIN, []
        key = hardware(device), self._forms.on_gpu, self._encoder_key, REVISION
        form, line = trial.choose(spec.path, offered, self._forms, load_spec, device, key)
        return form, [line]

    def _first_right(self, form: Form) -> tuple[Decoder, Way, float]:
        """A fault on the GPU costs speed and never an answer: the last way is the CPU."""
        if not self._forms.on_gpu:
            return self._open(Way(form, on_gpu=False))
        replays = [True, False] if self._load_spec.binding else [False]
        ways = [Way(each, True, graphs) for each in {form: 0, PLAIN: 0} for graphs in replays]
        expected = self._reference()
        for way in ways:
            try:
                return self._open(way, expected)
            except Exception as error:  # ONNX Runtime's errors have no common base.
                raise_if_device_failed(error)
                # The load is tried again when there is room.
                if classify(error)[0] == "memory":
                    raise
                drop(self._load_spec.name, _path_name(way), plain_words(error)[:300])
        return self._open(Way(PLAIN, on_gpu=False))

    def _open(self, way: Way, expected: Array | None = None) -> tuple[Decoder, Way, float]:
        """Warm, and with its rows. Also gives the time of a step of them all."""
        known, forms = self._known, self._forms
        with contextlib.ExitStack() as unless_right:
            decoder = unless_right.enter_context(contextlib.closing(forms.decoder(way)))
            rows, seconds = (known.rows, known.step_seconds) if known else self._measure(decoder)
            decoder.resize(rows)
            # Every graph is captured before readiness.
            for count in decoder.buckets() if decoder.bucketed else [1]:
                for rule in WARM_UP:
                    checks.step(decoder, [0] * count, [0] * count, rule)
            if expected is not None:
                checks.hold_to_reference(
                    decoder, forms.examples, expected, way.form, self._load_spec, self._device
                )
            unless_right.pop_all()
        return decoder, way, seconds

    def _reference(self) -> Array:
        def build(target: Path) -> None:
            with contextlib.closing(self._forms.on_the_cpu()) as decoder:
                np.save(target, checks.reference(decoder, self._forms.examples))

        key = REVISION, self._spec.context, self._encoder_key, self._load_spec.samples
        kept = cache.cached(self._spec.path, "reference", key, build=build, name="logits.npy")
        return np.asarray(np.load(kept))

    @cached_property
    def _encoder_key(self) -> object:
        encoder = self._spec.encoder
        return encoder and (weights.content_digest(encoder.path), encoder.capacity)

    def _measure(self, decoder: Decoder) -> tuple[int, float]:
        """The rows to serve with, and the time of a step of them all."""
        kind = self._device.kind if decoder.bucketed else "cpu"
        fitting = self._budget(decoder) // row_bytes(decoder.layout)
        declared, encoder = self._load_spec.declared.max_rows, self._spec.encoder
        decoder.resize(most := declared or max(1, min(_MOST_ROWS[kind], fitting)))
        least = _LEAST_LONG_ROWS if encoder and encoder.whole and kind == "cpu" else _LEAST_ROWS
        rows = declared or min(most, least)
        seconds = _step_seconds(decoder, rows)
        while rows < most:
            more = min(most, 2 * rows)
            longer = _step_seconds(decoder, more)
            if more / longer < rows / seconds * _LEAST_GAIN ** (more / rows - 1):
                break
            rows, seconds = more, longer
        return rows, seconds

    def _budget(self, decoder: Decoder) -> int:
        """The bytes that the KV cache may take when every row is full."""
        device, spec = self._device, self._spec
        if decoder.bucketed:
            free, total = decoder.memory.memory()
            budget = min(total // 4, free // 2)
        else:
            budget = min(device.memory // 4, _MOST_CPU_BYTES)
        if device.model_memory:
            files = [spec.path, *([spec.encoder.path] if spec.encoder else [])]
            budget = min(budget, (device.model_memory - sum(map(cache.content_bytes, files))) // 4)
        return budget

    def _report(self, decoder: Decoder, way: Way, seconds: float) -> list[Finding]:
        context, size = decoder.layout.context, row_bytes(decoder.layout) / (1 << 20)
        longest = min(context, decoder.capacity)
        answer = f"{decoder.rows} at a time, of up to {longest} tokens, in {way.form.precision}"
        if decoder.layout.share < context:
            answer += f"; {decoder.capacity} tokens in all"
        cost = f"each may take {size:.0f} MiB, and a step of all takes {seconds * 1e3:.1f} ms"
        if way.on_gpu:
            cost += f" with{'out' * (not way.graphs)} CUDA graphs; every bucket agrees with the CPU"
        where = placement(decoder.session, self._device if way.on_gpu else Device("cpu", 1))
        report = [
            Finding("How many sequences does it generate?", answer, cost),
            replace(where, question="Where do the decoder's nodes run?"),
        ]
        if context < self._spec.context:
            reason = f"past {context} tokens it treats positions in a way that no KV cache follows"
            report.append(Finding("Is all of its context served?", "no", reason, warning=True))
        return report


def _path_name(way: Way) -> str:
    return f"{way.form.precision} decoding {'by CUDA graphs' if way.graphs else 'on the GPU'}"


def _step_seconds(decoder: Decoder, rows: int) -> float:
    times = []
    for _ in range(3):
        started = perf_counter()
        checks.step(decoder, [0] * rows, [1] * rows)
        times.append(perf_counter() - started)
    return min(times)
