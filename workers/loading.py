"""From a recipe to a warm runner: study the model unless that is done, open it, and time it."""

import contextlib
import ctypes
import gc
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from workers import forms, gpu, trials
from workers.expected import expected_shapes
from workers.findings import Finding, Findings, Timing
from workers.gpu.bound import BoundRunner
from workers.gpu.opening import Opener, for_card
from workers.gpu.unbound import UnboundRunner
from workers.gpu.warm_up import warm_up
from workers.logs import log
from workers.plain import PlainRunner
from workers.recipe import Recipe
from workers.runner import Device, Runner
from workers.sessions import open_session, placement, run_options
from workers.study.inquiry import study
from workers.study.model_file import map_classes, read_model, served_path
from workers.study.outline import Outline
from workers.study.signature import read_signature
from workers.study.timing import time_batches

# A batch may wait behind a new shape's first run or its capture, which no prediction covers.
_LEAST_FIRST_RUN_SECONDS, _FIRST_RUN_MARGIN = 10.0, 5


def load(
    recipe: Recipe, findings: Findings | None, device: Device
) -> tuple[Runner, Findings, list[Timing]]:
    """Given findings, it repeats no experiment. Raises LoadError or DeviceError."""
    try:
        if gpu.binds(device):
            gpu.card_of(device).wait_for_builder()
        if recipe.runner == "whisper":
            from workers import whisper

            return whisper.load(recipe, findings, device)
        runner, findings = _open(recipe, findings, device)
        try:
            return runner, findings, _timings(runner, findings, recipe)
        except BaseException:
            runner.close()
            raise
    finally:
        return_freed_memory()


def _open(recipe: Recipe, known: Findings | None, device: Device) -> tuple[Runner, Findings]:
    reads_values: dict[str, bool] = {}
    if known is None:
        path, findings, session, reads_values = _study(recipe, device)
        expected_shapes(findings, recipe)  # A bad one is named before the slow steps.
        if device.kind == "cuda":
            findings = for_card(findings, gpu.card_of(device))
        findings = trials.choose(path, recipe, findings, device)
    else:
        path = served_path(recipe, has_maps=any(spec.classes for spec in known.outputs))
        findings, session = known, None
    runner: BoundRunner | UnboundRunner | PlainRunner
    report: list[Finding] = []
    if gpu.binds(device):
        # Its memory goes before the bound session takes its own.
        del session
        opener = Opener(path, recipe, findings, device, gpu.card_of(device))
        runner, way = opener.best(partial(warm_up, recipe=recipe))
        log.info("%s: batches run %s: %s", recipe.name, way.answer, way.reason)
        report.append(way)
    else:
        if session is None or findings.form != "plain":
            session = forms.open_form(path, recipe, findings, device)
        runner = PlainRunner(session, findings, run_options(recipe))
    if known:
        return runner, known
    if device.kind == "cuda":
        first_run = runner.slowest_capture if isinstance(runner, BoundRunner) else 0.0
        overrun = max(_LEAST_FIRST_RUN_SECONDS, _FIRST_RUN_MARGIN * first_run)
        findings = replace(findings, overrun_seconds=overrun)
    # Of the form that is served, since a rewrite may use operators that CUDA lacks.
    report.insert(0, placement(runner.session, device, reads_values))
    return runner, replace(findings, report=(*findings.report, *report))


def _timings(runner: Runner, findings: Findings, recipe: Recipe) -> list[Timing]:
    if isinstance(runner, BoundRunner):
        # Any other shape would cost cuDNN's plans and memory, and is not how it will serve.
        return [runner.timing(bucket) for bucket in runner.table.all()]
    return time_batches(runner, findings, recipe.declared.sample, expected_shapes(findings, recipe))


def _study(recipe: Recipe, device: Device) -> tuple[str, Findings, Any, dict[str, bool]]:
    """The file to serve, its findings, a session that may serve it, and which nodes compute."""
    model = read_model(recipe.path)
    classes = map_classes(model.graph)
    path = served_path(recipe, has_maps=bool(classes))
    if path != recipe.path:
        model = read_model(path)
    # TF32 rounds coarsely enough to hide one row's effect on another.
    session = open_session(path, replace(recipe, tf32=False), device)
    signature = read_signature(session, model.graph, classes)
    outline = Outline(model, Path(path).parent)
    del model
    findings = study(path, session, outline, signature, recipe, device)
    return path, findings, session if device.kind == "cpu" else None, outline.reads_values()


def return_freed_memory() -> None:
    """Loading makes copies of the weights, whose pages glibc would keep for good."""
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
