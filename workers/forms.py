"""Faster forms of a model. One is used only if it agrees with the plain form and outruns it.

A form's name is "plain", or its steps joined by "+": fused, fp16, channels-last, tensorrt. The
verdict is kept on disk for the model and the device, so only the first start pays for the trial.
"""

import itertools
import os
import platform
import statistics
import time
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnxruntime
from msgspec.structs import replace

from workers.agreement import relative_error
from workers.cache import cached
from workers.faults import classify, plain_words, raise_if_device_failed
from workers.findings import Finding, Findings
from workers.gpu import tensorrt
from workers.plain import PlainRunner
from workers.recipe import Recipe
from workers.rewrites import REVISION, rewritten
from workers.runner import Device, run
from workers.sessions import open_session
from workers.study.probe import example_of, read_sample
from workers.study.samples import make_inputs
from workers.tensors import Tensors

QUESTION = "Does a faster form agree?"

# A smaller gain is as likely to be noise.
_LEAST_SPEEDUP = 1.05
_FP16_TOLERANCE, _TF32_TOLERANCE, _TOLERANCE = 5e-2, 1e-2, 1e-3
_TIMED_BATCH = {"cpu": (4, 32), "cuda": (32, 128)}
_TIMED_TURNS = 7
# A GPU spends longer on launching a model this small than any form could save.
_TINY_BYTES = 1 << 20


class Trial(msgspec.Struct, frozen=True):
    form: str
    # Why it cannot be used; empty if it agrees with the plain form.
    problem: str = ""
    error: float = 0.0
    speedup: float = 0.0


def choose(path: str, recipe: Recipe, findings: Findings, device: Device) -> Findings:
    """The findings with the form to serve, and with report lines that say why."""
    forms = candidates(path, recipe, findings, device)
    if not forms:
        return findings
    settings = replace(recipe, name="", path="", companions={})
    key = forms, msgspec.json.encode(settings), _hardware(device), onnxruntime.__version__, REVISION

    def build(target: Path) -> None:
        target.write_bytes(msgspec.json.encode(_try_all(forms, path, recipe, findings, device)))

    try:
        verdict = cached(path, "trials", key, build=build, name="trials.json")
        trials = msgspec.json.decode(verdict.read_bytes(), type=list[Trial])
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise_if_device_failed(error)
        # Nothing is kept, so the next start tries again.
        trials = [Trial(form, f"it could not be tried: {classify(error)[1]}") for form in forms]
    winners = [trial for trial in trials if trial.speedup >= _LEAST_SPEEDUP]
    form = max(winners, key=lambda trial: trial.speedup).form if winners else "plain"
    # Whoever asked for fp16 should learn what it costs, or why it is not used.
    line = Finding(QUESTION, form, "; ".join(map(_describe, trials)), recipe.precision == "fp16")
    if "tensorrt" in form:
        findings = replace(findings, max_units=min(findings.max_units, tensorrt.MOST_ROWS))
    if "fused" in form:
        # Before fused attention, ONNX Runtime may fuse the lookups too, and lose negative indices.
        ranges = {name: (max(low, 0), high) for name, (low, high) in findings.index_ranges.items()}
        findings = replace(findings, index_ranges=ranges)
    return replace(findings, form=form, report=(*findings.report, line))


def open_form(
    path: str,
    recipe: Recipe,
    findings: Findings,
    device: Device,
    provider_options: dict[str, str] | None = None,
) -> Any:
    """A session of the form that the findings name. The options are the device's provider's."""
    steps = findings.form.split("+")
    options = dict(provider_options or {})
    if "tensorrt" in steps:
        stream = options.get("user_compute_stream")
        return tensorrt.open_engine(path, recipe, findings, device, stream, "fp16" in steps)
    if "channels-last" in steps:
        options["prefer_nhwc"] = "1"
    file = rewritten(path, fused="fused" in steps, fp16="fp16" in steps)
    return open_session(file, recipe, device, provider_options=options)


def candidates(path: str, recipe: Recipe, findings: Findings, device: Device) -> list[str]:
    """On a CPU, fusing costs seconds for little gain, so there it must be asked for."""
    on_gpu = device.kind == "cuda"
    steps, engines = [], []
    precisions = ["fp16"] if recipe.precision == "fp16" else []
    unasked = recipe.forms == "auto" and on_gpu and recipe.graph_level == "all"
    if recipe.forms == "all" or unasked:
        import onnx

        graph = onnx.load(path, load_external_data=False).graph
        operators = {node.op_type for node in graph.node}
        external = any(tensor.external_data for tensor in graph.initializer)
        if recipe.forms == "all" or external or os.path.getsize(path) > _TINY_BYTES:
            steps += ["fused"] * ({"Softmax", "MatMul", "Transpose"} <= operators)
            steps += ["channels-last"] * (on_gpu and "Conv" in operators)
            if on_gpu and tensorrt.version() and tensorrt.suits(findings):
                engines = ["tensorrt", *(f"tensorrt+{name}" for name in precisions)]
    steps += precisions
    sizes = range(1, len(steps) + 1)
    return ["+".join(some) for n in sizes for some in itertools.combinations(steps, n)] + engines


def _try_all(
    forms: list[str], path: str, recipe: Recipe, findings: Findings, device: Device
) -> list[Trial]:
    plain = PlainRunner(open_session(path, recipe, device), findings)
    wanted = [spec.name for spec in findings.outputs]
    sample = recipe.declared.sample
    feeds = [read_sample(sample, findings)] if sample else _feeds(findings, device)
    expected = [run(plain, [feed], wanted)[0] for feed in feeds]

    def attempt(form: str) -> Trial:
        session = open_form(path, recipe, replace(findings, form=form), device)
        runner = PlainRunner(session, findings)
        actual = (run(runner, [feed], wanted)[0] for feed in feeds)
        error = max(map(relative_error, actual, expected))
        if error > _tolerance(form, recipe, device):
            return Trial(form, f"its answers differ by {error:.1e}")
        return Trial(form, error=error, speedup=_speedup(runner, plain, feeds[0], wanted))

    trials = []
    for form in forms:
        try:
            trials.append(attempt(form))
        except Exception as error:  # The rewriters raise whatever they run into.
            if isinstance(error, OSError) or classify(error)[0] == "memory":
                raise
            trials.append(Trial(form, f"it failed: {plain_words(error)[:200]}"))
    # A form may have left the GPU unusable, which must not be kept as a verdict on the others.
    run(plain, [feeds[-1]], wanted)
    return trials


def _feeds(findings: Findings, device: Device) -> list[Tensors]:
    """The batch to time, then small ones with masks that end, and that start, with zeros."""
    if findings.steered:
        # On any values but those that the study ran, it might never finish.
        if not findings.example_shapes:
            raise ValueError("random inputs cannot run the model; name a `sample` in model.yaml")
        return [example_of(findings)]
    rng = np.random.default_rng(0x0F0E)
    rows, length = _TIMED_BATCH[device.kind]
    length = min(length, findings.max_length or length, findings.max_units)
    large = length if findings.padding else None
    small = min(length, 11) if findings.padding else None
    _, units = findings.measure(findings.example_shapes) if findings.example_shapes else (1, 1)
    rows = max(1, min(rows, findings.max_units // (large or units)))
    left = make_inputs(findings, min(rows, 3), small, rng, left_padded=True)
    right = make_inputs(findings, min(rows, 3), small, rng, left_padded=True)
    if padding := findings.padding:
        right[padding.mask] = np.flip(right[padding.mask], padding.input_axes[padding.mask]).copy()
    return [make_inputs(findings, rows, large, rng), right, left]


def _speedup(runner: PlainRunner, plain: PlainRunner, feed: Tensors, wanted: list[str]) -> float:
    """The two take turns, so that a busy machine slows both alike."""

    def seconds(which: PlainRunner) -> float:
        start = time.perf_counter()
        run(which, [feed], wanted)
        return time.perf_counter() - start

    return statistics.median(seconds(plain) / seconds(runner) for _ in range(_TIMED_TURNS))


def _tolerance(form: str, recipe: Recipe, device: Device) -> float:
    if "fp16" in form:
        return _FP16_TOLERANCE
    return _TF32_TOLERANCE if device.kind == "cuda" and recipe.tf32 else _TOLERANCE


def _hardware(device: Device) -> tuple[object, ...]:
    if device.kind == "cuda":
        from workers.gpu.cuda import device_name

        return device_name(), tensorrt.version()
    return platform.machine(), np.show_config("dicts")["SIMD Extensions"], device.threads


def _describe(trial: Trial) -> str:
    if trial.problem:
        return f"{trial.form}: {trial.problem}"
    return f"{trial.form}: {trial.speedup:.2f}x the plain speed, relative error {trial.error:.1e}"
