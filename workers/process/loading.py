"""From a load spec to a warm runner: study the model unless that is done, open it, and time it."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median_high
from typing import Any

import msgspec
import onnxruntime
import psutil
from msgspec.structs import replace

from ortserve.workers.expected import expected_shapes
from ortserve.workers.faults import LoadError
from ortserve.workers.ipc import cache
from ortserve.workers.ipc.heap import return_freed_memory
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.logs import log
from ortserve.workers.ipc.traits import Finding, ModelTraits, Timing
from ortserve.workers.ipc.weights import stamps
from ortserve.workers.meanwhile import aside
from ortserve.workers.plain import PlainRunner
from ortserve.workers.portable import portable_path
from ortserve.workers.process import trials
from ortserve.workers.runner import Device, Runner
from ortserve.workers.runners import gpu
from ortserve.workers.runners.generation import text
from ortserve.workers.runners.generation.whisper import loading as whisper
from ortserve.workers.runners.gpu import forms
from ortserve.workers.runners.gpu.bound import BoundRunner
from ortserve.workers.runners.gpu.opening import Opener, for_card
from ortserve.workers.runners.gpu.unbound import UnboundRunner
from ortserve.workers.runners.gpu.warm_up import warm_up
from ortserve.workers.sessions import open_session, placement, run_options
from ortserve.workers.study.inquiry import study
from ortserve.workers.study.model_file import map_classes, read_model, served_path
from ortserve.workers.study.outline import GraphIndex
from ortserve.workers.study.signature import read_signature
from ortserve.workers.study.timing import time_batches

# A batch may wait behind a new shape's first run or its capture, which no prediction covers.
_LEAST_FIRST_RUN_SECONDS, _FIRST_RUN_MARGIN = 10.0, 5
# A language model's first batch of tensors opens a session.
_OPENING_SECONDS = 60.0
_REMEMBERED_BYTES = 16 << 20
_MOST_MEASUREMENTS, _DEVICE_PAGE = 5, 2 << 20


def load(
    load_spec: LoadSpec,
    traits: ModelTraits | None,
    device: Device,
    timings: list[Timing] | None = None,
    on_traits: Callable[[ModelTraits], None] | None = None,
) -> tuple[Runner, ModelTraits, list[Timing]]:
    """Given traits, it repeats no experiment; given timings too, it is as quick as it can be.

    `on_traits` is called before the batches are timed. Raises LoadError or DeviceError.
    """
    if load_spec.precision == "int8" and device.kind == "cuda":
        raise LoadError("int8 is for a CPU. On a GPU use the precision fp16, or pass --device cpu")
    cache.model = load_spec.name
    work = partial(_load, load_spec, traits, device, timings, on_traits)
    try:
        if gpu.binds(device):
            gpu.card_of(device).wait_for_builder()
        loaded = work() if gpu.binds(device) else aside(work)
        cache.release(loaded[0])
        return loaded
    finally:
        cache.release()
        if timings is None:
            return_freed_memory()


def examine(load_spec: LoadSpec, device: Device) -> tuple[ModelTraits, list[Timing], int]:
    """Its traits and timings; under --model-memory, also the bytes that a worker needs for it."""
    runner, traits, timings = load(load_spec, None, device)
    runner.close()
    del runner

    def freed_by_closing() -> int:
        # Opened anew, since what a study leaves behind is no part of it.
        runner = load(load_spec, traits, device, timings)[0]
        held = _memory_in_use(device)
        runner.close()
        del runner
        return held - _memory_in_use(device)

    size = 0
    if device.model_memory and device.kind == "cuda":
        size = agreed_size(freed_by_closing)
    elif device.model_memory:
        # External weights are mapped, and take memory only as requests come to read them.
        files = {load_spec.path, *filter(os.path.isfile, load_spec.companions.values())}
        size = max(freed_by_closing(), sum(map(cache.content_bytes, files)))
    return_freed_memory()
    return traits, timings, max(0, size)


def agreed_size(measure: Callable[[], int]) -> int:
    """CUDA counts the whole device's memory, which a worker's load or eviction changes too."""
    sizes: list[int] = []
    while len(sizes) < _MOST_MEASUREMENTS:
        size = measure()
        if agreeing := [other for other in sizes if abs(other - size) <= _DEVICE_PAGE]:
            return max(size, *agreeing)
        sizes.append(size)
    return median_high(sizes)


def _memory_in_use(device: Device) -> int:
    return_freed_memory()
    if device.kind == "cpu":
        return psutil.Process().memory_info().rss
    free, total = gpu.card_of(device).api.memory()
    return total - free


def _load(
    load_spec: LoadSpec,
    traits: ModelTraits | None,
    device: Device,
    timings: list[Timing] | None,
    on_traits: Callable[[ModelTraits], None] | None = None,
) -> tuple[Runner, ModelTraits, list[Timing]]:
    if load_spec.runner == "transcription":
        return whisper.load(load_spec, traits, device)
    load_spec = replace(load_spec, path=aside(partial(portable_path, load_spec.path)))
    if load_spec.language_model and (traits is None or traits.generation):
        return _language_model(load_spec, traits, device)
    runner, traits = _open(load_spec, traits, device, hurried=timings is not None)
    try:
        if on_traits:
            on_traits(traits)
        return runner, traits, _timings(runner, traits, load_spec) if timings is None else timings
    except BaseException:
        runner.close()
        raise


def _open(
    load_spec: LoadSpec, known: ModelTraits | None, device: Device, hurried: bool
) -> tuple[Runner, ModelTraits]:
    reads_values: dict[str, bool] = {}
    if known is None:
        path, traits, session, reads_values = _study(load_spec, device)
        expected_shapes(traits, load_spec)  # A bad one is named before the slow steps.
        if device.kind == "cuda":
            traits = for_card(traits, gpu.card_of(device))
        traits = trials.choose(path, load_spec, traits, device)
    else:
        path = aside(partial(served_path, load_spec, any(spec.classes for spec in known.outputs)))
        traits, session = known, None
    runner: BoundRunner | UnboundRunner | PlainRunner
    report: list[Finding] = []
    if gpu.binds(device):
        # Its memory goes before the bound session takes its own.
        del session
        opener = Opener(path, load_spec, traits, device, gpu.card_of(device))
        runner, way = opener.best(partial(warm_up, load_spec=load_spec, hurried=hurried))
        if not hurried:
            log.info("%s: batches run %s: %s", load_spec.name, way.answer, way.reason)
        report.append(way)
    else:
        if session is None or traits.form != "plain":
            del session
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


def _language_model(
    load_spec: LoadSpec, known: ModelTraits | None, device: Device
) -> tuple[Runner, ModelTraits, list[Timing]]:
    assert load_spec.language_model
    try:
        generator, generation, report = text.open_generator(
            load_spec, known.generation if known else None, device
        )
    except LoadError as error:
        if known or load_spec.language_model.required:
            raise
        runner, traits, timings = _load(replace(load_spec, language_model=None), None, device, None)
        line = Finding("Can it generate text?", "no", str(error), warning=True)
        return runner, replace(traits, report=(*traits.report, line)), timings
    traits = known or _study(load_spec, device)[1]
    if not known:
        whole = (*traits.report, *report)
        traits = replace(
            traits, generation=generation, overrun_seconds=_OPENING_SECONDS, report=whole
        )
    # With an encoder, these traits are the encoder's.
    apart = traits.independent_rows and not traits.shared_inputs
    generator.merges_sources = apart and not gpu.binds(device)

    loaded_from = stamps(load_spec.path)

    def open_plain() -> Runner:
        session = open_session(served_path(load_spec, has_maps=False), load_spec, device)
        if stamps(load_spec.path) != loaded_from:
            raise LoadError("its files have changed since it was loaded; load it again")
        return PlainRunner(session, traits, run_options(load_spec))

    return text.TextRunner(generator, open_plain), traits, []


def _timings(runner: Runner, traits: ModelTraits, load_spec: LoadSpec) -> list[Timing]:
    if isinstance(runner, BoundRunner):
        # Any other shape would cost cuDNN's plans and memory, and is not how it will serve.
        return [runner.timing(bucket) for bucket in runner.table.all()]
    likely = expected_shapes(traits, load_spec)
    return aside(partial(time_batches, runner, traits, load_spec.declared.sample, likely))


def _study(load_spec: LoadSpec, device: Device) -> tuple[str, ModelTraits, Any, dict[str, bool]]:
    """As `_study_anew`. A large model's traits are kept, which spares later starts a session."""
    session = None

    def build(target: Path) -> None:
        nonlocal session
        _, traits, session, _ = _study_anew(load_spec, device)
        target.write_bytes(msgspec.json.encode(traits))

    # The study itself names a file that is missing, and needs no cache.
    with contextlib.suppress(OSError):
        if device.kind == "cpu" and cache.content_bytes(load_spec.path) > _REMEMBERED_BYTES:
            sample = load_spec.declared.sample and Path(load_spec.declared.sample).read_bytes()
            settings = replace(load_spec, name="", path="", precision="fp32", samples=None)
            key = settings, sample, device.threads, device.memory, _code_version()
            kept = cache.cached(load_spec.path, "study", key, build=build, name="traits.json")
            traits = msgspec.json.decode(kept.read_bytes(), type=ModelTraits)
            has_maps = any(spec.classes for spec in traits.outputs)
            return served_path(load_spec, has_maps), traits, session, {}
    return _study_anew(load_spec, device)


@functools.cache
def _code_version() -> tuple[str, str]:
    """No proof outlives the code that made it."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    code = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return code, onnxruntime.__version__


def _study_anew(
    load_spec: LoadSpec, device: Device
) -> tuple[str, ModelTraits, Any, dict[str, bool]]:
    """The file to serve, its traits, a session that may serve it, and which nodes compute."""
    model = read_model(load_spec.path)
    classes = map_classes(model.graph)
    path = served_path(load_spec, has_maps=bool(classes))
    if path != load_spec.path:
        model = read_model(path)
    # TF32 rounds coarsely enough to hide one row's effect on another.
    session = open_session(path, replace(load_spec, tf32=False), device)
    signature = read_signature(session, model.graph, classes)
    outline = GraphIndex(model, Path(path).parent)
    del model
    traits = study(path, session, outline, signature, load_spec, device)
    return path, traits, session if device.kind == "cpu" else None, outline.reads_values()
