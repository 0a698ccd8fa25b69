"""Tries a model's faster forms. One is used only if it agrees with the plain form and outruns it.

Each is opened and timed as it would be served. The verdict is kept on disk for the model and the
device, so only the first start pays for the trial.
"""

import contextlib
import platform
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import onnxruntime
from msgspec.structs import replace

from ortserve.workers.cache import cached
from ortserve.workers.expected import expected_shapes
from ortserve.workers.faults import classify, plain_words, raise_if_device_failed
from ortserve.workers.forms.agreement import relative_error
from ortserve.workers.forms.rewrites import REVISION, attention_check
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.tensors import Tensors
from ortserve.workers.ipc.traits import Finding, ModelTraits
from ortserve.workers.plain import PlainRunner
from ortserve.workers.runner import BatchItem, Device, Runner, run
from ortserve.workers.runners import gpu
from ortserve.workers.runners.gpu import tensorrt
from ortserve.workers.runners.gpu.bound import BoundRunner
from ortserve.workers.runners.gpu.forms import LEAST_SPEEDUP, candidates, open_form
from ortserve.workers.runners.gpu.opening import Opener
from ortserve.workers.runners.gpu.shapes import Unbindable
from ortserve.workers.sessions import open_session
from ortserve.workers.study.probe import example_of, read_sample
from ortserve.workers.study.samples import is_mask, make_inputs, make_shapes, make_values

QUESTION = "Does a faster form agree?"

_FP16_TOLERANCE, _TF32_TOLERANCE, _TOLERANCE = 5e-2, 1e-2, 1e-3
_TIMED_BATCH = {"cpu": (4, 32), "cuda": (32, 128)}
_TIMED_TURNS = 7
# Three sessions are open at once, so the timed batch takes this part of what a batch may.
_SHARE_OF_MEMORY = 4


class Trial(msgspec.Struct, frozen=True):
    form: str
    # Why it cannot be used; empty if it agrees with the plain form.
    problem: str = ""
    error: float = 0.0
    speedup: float = 0.0


def choose(path: str, load_spec: LoadSpec, traits: ModelTraits, device: Device) -> ModelTraits:
    """The traits with the form to serve, and with report lines that say why."""
    forms = candidates(path, load_spec, traits, device)
    if not forms:
        return traits
    settings = replace(load_spec, name="", path="", companions={})
    key = forms, msgspec.json.encode(settings), _hardware(device), onnxruntime.__version__, REVISION

    def build(target: Path) -> None:
        target.write_bytes(msgspec.json.encode(_try_all(forms, path, load_spec, traits, device)))

    try:
        verdict = cached(path, "trials", key, build=build, name="trials.json")
        trials = msgspec.json.decode(verdict.read_bytes(), type=list[Trial])
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise_if_device_failed(error)
        # Nothing is kept, so the next start tries again.
        trials = [Trial(form, f"it could not be tried: {classify(error)[1]}") for form in forms]
    winners = [trial for trial in trials if trial.speedup >= LEAST_SPEEDUP]
    form = max(winners, key=lambda trial: trial.speedup).form if winners else "plain"
    # Whoever asked for fp16 should learn what it costs, or why it is not used.
    line = Finding(QUESTION, form, "; ".join(map(_describe, trials)), load_spec.precision == "fp16")
    if "tensorrt" in form:
        traits = replace(traits, max_units=min(traits.max_units, tensorrt.MOST_ROWS))
    if "fused" in form:
        # Before fused attention, ONNX Runtime may fuse the lookups too, and lose negative indices.
        ranges = {name: (max(low, 0), high) for name, (low, high) in traits.index_ranges.items()}
        if mask := attention_check.mask_of(traits):
            # The operator only asks whether a mask is above 0, where an export computes with it.
            ranges[mask] = (0, 1)
        traits = replace(traits, index_ranges=ranges)
    return replace(traits, form=form, report=(*traits.report, line))


def _try_all(
    forms: list[str], path: str, load_spec: LoadSpec, traits: ModelTraits, device: Device
) -> list[Trial]:
    wanted = [spec.name for spec in traits.outputs]
    feeds = _feeds(traits, load_spec, device)
    original = PlainRunner(open_session(path, load_spec, device), traits)
    expected = [run(original, [feed], wanted)[0] for feed in feeds]
    original.close()

    def attempt(form: str, plain: Runner) -> Trial:
        with _opened(path, load_spec, replace(traits, form=form), device, feeds[0]) as runner:
            actual = (run(runner, [feed], wanted)[0] for feed in feeds)
            error = max(map(relative_error, actual, expected))
            if error > _tolerance(form, load_spec, device):
                return Trial(form, f"its answers differ by {error:.1e}")
            return Trial(form, error=error, speedup=_speedup(runner, plain, feeds[0], wanted))

    trials = []
    with _opened(path, load_spec, traits, device, feeds[0]) as plain:
        for form in forms:
            try:
                trials.append(attempt(form, plain))
            except Exception as error:  # The rewriters raise whatever they run into.
                if isinstance(error, OSError) or classify(error)[0] == "memory":
                    raise
                trials.append(Trial(form, f"it failed: {plain_words(error)[:200]}"))
        # A form may have left the GPU unusable, which must not be kept as a verdict on the others.
        run(plain, [feeds[0]], wanted)
    return trials


@contextlib.contextmanager
def _opened(
    path: str, load_spec: LoadSpec, traits: ModelTraits, device: Device, timed: Tensors
) -> Iterator[Runner]:
    """On a GPU, with one bucket: the timed batch's."""

    def prepare(runner: BoundRunner) -> None:
        if not (read := runner.shapes.read([BatchItem(timed, ())])):
            raise Unbindable("its example inputs fit no bucket")
        runner.add(read[0].row, read[0].rows, budget=0)

    if gpu.binds(device):
        opener = Opener(path, load_spec, traits, device, gpu.card_of(device))
        runner: Runner = opener.best(prepare)[0]
    else:
        runner = PlainRunner(open_form(path, load_spec, traits, device), traits)
    with contextlib.closing(runner):
        yield runner


def _feeds(traits: ModelTraits, load_spec: LoadSpec, device: Device) -> list[Tensors]:
    """The batch to time; with a mask, also small ones whose masks end, and start, with zeros."""
    if load_spec.declared.sample:
        return [read_sample(load_spec.declared.sample, traits)]
    if traits.value_dependent:
        # On any values but those that the study ran, it might never finish.
        if not traits.example_shapes:
            raise ValueError("random inputs cannot run the model; name a `sample` in model.yaml")
        return [example_of(traits)]
    rng, specs = np.random.default_rng(0x0F0E), {spec.name: spec for spec in traits.inputs}
    rows, length = _TIMED_BATCH[device.kind]
    length = min(length, traits.max_length or length, traits.max_units)
    usual = make_shapes(traits, 1, length if traits.padding else None)
    row = next(iter(expected_shapes(traits, load_spec)), usual)
    rows = max(1, min(rows, traits.max_units // _SHARE_OF_MEMORY // traits.measure(row)[1]))
    shapes = make_shapes(replace(traits, example_shapes=row), rows, None)
    timed = {name: make_values(specs[name], shape, traits, rng) for name, shape in shapes.items()}
    masks = [spec.name for spec in traits.inputs if is_mask(spec) and spec.name in timed]
    if not masks:
        return [timed]
    small = min(length, 11) if traits.padding else None
    left, right = (make_inputs(traits, 3, small, rng, left_padded=True) for _ in range(2))
    return [timed, right | {name: np.flip(right[name]).copy() for name in masks}, left]


def _speedup(runner: Runner, plain: Runner, feed: Tensors, wanted: list[str]) -> float:
    """The two take turns, so that a busy machine slows both alike."""

    def seconds(which: Runner) -> float:
        if isinstance(which, BoundRunner):
            # In service its copies overlap other batches.
            return which.capturer.compute_seconds(which.table.all()[0])
        start = time.perf_counter()
        run(which, [feed], wanted)
        return time.perf_counter() - start

    return statistics.median(seconds(plain) / seconds(runner) for _ in range(_TIMED_TURNS))


def _tolerance(form: str, load_spec: LoadSpec, device: Device) -> float:
    if "fp16" in form:
        return _FP16_TOLERANCE
    return _TF32_TOLERANCE if device.kind == "cuda" and load_spec.tf32 else _TOLERANCE


def _hardware(device: Device) -> tuple[object, ...]:
    if device.kind == "cuda":
        from ortserve.workers.runners.gpu.cuda import device_name

        return device_name(), tensorrt.version()
    simd = np.show_config("dicts")["SIMD Extensions"]
    return platform.machine(), simd, device.threads, gpu.binds(device)


def _describe(trial: Trial) -> str:
    if trial.problem:
        return f"{trial.form}: {trial.problem}"
    return f"{trial.form}: {trial.speedup:.2f}x the plain speed, relative error {trial.error:.1e}"
