"""From a recipe to a warm runner: study the model unless that is done, open it, and time it."""

import contextlib
import ctypes
import gc
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from workers import forms, gpu
from workers.findings import Finding, Findings, Timing
from workers.plain import PlainRunner
from workers.recipe import Recipe
from workers.runner import Device, Runner
from workers.sessions import open_session, placement, run_options
from workers.study.inquiry import study
from workers.study.model_file import map_classes, read_model, served_path
from workers.study.outline import Outline
from workers.study.signature import read_signature
from workers.study.timing import time_batches


def load(
    recipe: Recipe, findings: Findings | None, device: Device
) -> tuple[Runner, Findings, list[Timing]]:
    """Given findings, it repeats no experiment. Raises LoadError or DeviceError."""
    try:
        if recipe.runner == "whisper":
            from workers import whisper

            return whisper.load(recipe, findings, device)
        runner, findings = _open(recipe, findings, device)
        try:
            return runner, findings, time_batches(runner, findings, recipe.declared.sample)
        except BaseException:
            runner.close()
            raise
    finally:
        return_freed_memory()


def _open(recipe: Recipe, known: Findings | None, device: Device) -> tuple[Runner, Findings]:
    reads_values: dict[str, bool] = {}
    if known is None:
        path, findings, session, reads_values = _study(recipe, device)
        findings = forms.choose(path, recipe, findings, device)
    else:
        path = served_path(recipe, has_maps=any(spec.classes for spec in known.outputs))
        findings, session = known, None
    report: list[Finding] = []
    if gpu.binds(device):
        # Its memory goes before the bound session takes its own.
        del session
        runner = gpu.bind(path, recipe, findings, device, report)
    else:
        if session is None or findings.form != "plain":
            session = forms.open_form(path, recipe, findings, device)
        runner = PlainRunner(session, findings, run_options(recipe))
    if known:
        return runner, known
    # Of the form that is served, since a rewrite may use operators that CUDA lacks.
    report.insert(0, placement(runner.session, device, reads_values))
    return runner, replace(findings, report=(*findings.report, *report))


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
