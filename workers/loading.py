"""From a load spec to a warm runner: study the model unless that is done, open it, and time it."""

import contextlib
import ctypes
import gc
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from workers import gpu, trials
from workers.expected import expected_shapes
from workers.gpu import forms
from workers.gpu.bound import BoundRunner
from workers.gpu.opening import Opener, for_card
from workers.gpu.unbound import UnboundRunner
from workers.gpu.warm_up import warm_up
from workers.ipc.load_spec import LoadSpec
from workers.ipc.logs import log
from workers.ipc.traits import Finding, ModelTraits, Timing
from workers.plain import PlainRunner
from workers.portable import portable_path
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
    load_spec: LoadSpec, traits: ModelTraits | None, device: Device
) -> tuple[Runner, ModelTraits, list[Timing]]:
    """Given traits, it repeats no experiment. Raises LoadError or DeviceError."""
    try:
        if gpu.binds(device):
            gpu.card_of(device).wait_for_builder()
        if load_spec.runner == "whisper":
            from workers import whisper

            return whisper.load(load_spec, traits, device)
        load_spec = replace(load_spec, path=portable_path(load_spec.path))
        runner, traits = _open(load_spec, traits, device)
        try:
            return runner, traits, _timings(runner, traits, load_spec)
        except BaseException:
            runner.close()
            raise
    finally:
        return_freed_memory()


def _open(
    load_spec: LoadSpec, known: ModelTraits | None, device: Device
) -> tuple[Runner, ModelTraits]:
    reads_values: dict[str, bool] = {}
    if known is None:
        path, traits, session, reads_values = _study(load_spec, device)
        expected_shapes(traits, load_spec)  # A bad one is named before the slow steps.
        if device.kind == "cuda":
            traits = for_card(traits, gpu.card_of(device))
        traits = trials.choose(path, load_spec, traits, device)
    else:
        path = served_path(load_spec, has_maps=any(spec.classes for spec in known.outputs))
        traits, session = known, None
    runner: BoundRunner | UnboundRunner | PlainRunner
    report: list[Finding] = []
    if gpu.binds(device):
        # Its memory goes before the bound session takes its own.
        del session
        opener = Opener(path, load_spec, traits, device, gpu.card_of(device))
        runner, way = opener.best(partial(warm_up, load_spec=load_spec))
        log.info("%s: batches run %s: %s", load_spec.name, way.answer, way.reason)
        report.append(way)
    else:
        if session is None or traits.form != "plain":
            session = forms.open_form(path, load_spec, traits, device)
        runner = PlainRunner(session, traits, run_options(load_spec))
    if known:
        return runner, known
    if device.kind == "cuda":
        first_run = runner.slowest_capture if isinstance(runner, BoundRunner) else 0.0
        overrun = max(_LEAST_FIRST_RUN_SECONDS, _FIRST_RUN_MARGIN * first_run)
        traits = replace(traits, overrun_seconds=overrun)
    # Of the form that is served, since a rewrite may use operators that CUDA lacks.
    report.insert(0, placement(runner.session, device, reads_values))
    return runner, replace(traits, report=(*traits.report, *report))


def _timings(runner: Runner, traits: ModelTraits, load_spec: LoadSpec) -> list[Timing]:
    if isinstance(runner, BoundRunner):
        # Any other shape would cost cuDNN's plans and memory, and is not how it will serve.
        return [runner.timing(bucket) for bucket in runner.table.all()]
    return time_batches(
        runner, traits, load_spec.declared.sample, expected_shapes(traits, load_spec)
    )


def _study(load_spec: LoadSpec, device: Device) -> tuple[str, ModelTraits, Any, dict[str, bool]]:
    """The file to serve, its traits, a session that may serve it, and which nodes compute."""
    model = read_model(load_spec.path)
    classes = map_classes(model.graph)
    path = served_path(load_spec, has_maps=bool(classes))
    if path != load_spec.path:
        model = read_model(path)
    # TF32 rounds coarsely enough to hide one row's effect on another.
    session = open_session(path, replace(load_spec, tf32=False), device)
    signature = read_signature(session, model.graph, classes)
    outline = Outline(model, Path(path).parent)
    del model
    traits = study(path, session, outline, signature, load_spec, device)
    return path, traits, session if device.kind == "cpu" else None, outline.reads_values()


def return_freed_memory() -> None:
    """Loading makes copies of the weights, whose pages glibc would keep for good."""
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
