"""Prepares a model's buckets before it serves, and keeps the fastest way that proves right.

In order: a CUDA graph for each bucket, IO binding alone, and `run()`. ONNX Runtime does not check
that a graph can be replayed on other data, so every bucket is compared with `run()` here.
"""

from time import perf_counter
from typing import Any

import numpy as np

from workers.agreement import relative_error
from workers.faults import DeviceError, LoadError, classify, plain_words
from workers.findings import Finding, Findings
from workers.forms import open_form
from workers.gpu.bound import NO_GRAPH, BoundRunner, run_options
from workers.gpu.layout import Extent, Layout, Unbindable
from workers.gpu.pages import Pages
from workers.logs import log
from workers.plain import PlainRunner
from workers.recipe import Recipe
from workers.runner import Device, Item, Runner, run
from workers.sessions import run_options as recipe_run_options
from workers.study.samples import make_inputs
from workers.tensors import Tensors

QUESTION = "How do batches reach the device?"

# A replay would repeat the shapes, or the random numbers, of the run that it recorded.
_UNREPEATABLE = {
    *("NonZero", "NonMaxSuppression", "Unique", "Compress", "Multinomial", "Bernoulli"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
}
# The same kernels run on the same shapes, but some add up in no fixed order.
_TOLERANCE = {"fp32": 1e-3, "fp16": 1e-2}
# For one run of every padded bucket. Capturing and checking them takes about ten times as long.
_ROUND_SECONDS = 0.5


def best_runner(
    path: str, recipe: Recipe, findings: Findings, device: Device, pages: Pages
) -> tuple[BoundRunner | PlainRunner, Finding]:
    reasons = []
    for graphs in (True, False):
        try:
            runner, buckets = bound_runner(path, recipe, findings, device, pages, graphs=graphs)
        except (Unbindable, LoadError) as error:
            reasons.append(str(error))
            continue
        way = "a CUDA graph each" if graphs else "without CUDA graphs"
        answer = f"by IO binding, in {buckets} shape bucket{'s' * (buckets > 1)}, {way}"
        reason = reasons[0] if reasons else "every bucket agrees with run() on fresh inputs"
        log.info("%s: batches run %s: %s", recipe.name, answer, reason)
        return runner, Finding(QUESTION, answer, reason)
    session = open_form(path, recipe, findings, device)
    log.info("%s: batches go through run(): %s", recipe.name, reasons[-1])
    plain = PlainRunner(session, findings, recipe_run_options(recipe))
    return plain, Finding(QUESTION, "through run()", reasons[-1])


def bound_runner(
    path: str, recipe: Recipe, findings: Findings, device: Device, pages: Pages, *, graphs: bool
) -> tuple[BoundRunner, int]:
    """A warm, verified runner and its number of buckets. Raises Unbindable or LoadError."""
    layout = Layout(findings)
    if recipe_run_options(recipe) is not None:
        raise Unbindable("its parameters ask for memory to be given back after each run")
    if graphs and "tensorrt" in findings.form:
        raise Unbindable("TensorRT keeps only one graph for a session")
    session = open_form(path, recipe, findings, device, pages.seam.provider_options(graphs))
    _check_session(session, device, graphs)
    plain = PlainRunner(session, findings, run_options(NO_GRAPH, wait=True))
    runner = BoundRunner(session, layout, pages, plain)
    try:
        runner.allocate()
        buckets = _affordable(runner.plain, findings, layout.buckets())
        _capture(runner, findings, buckets, graphs)
        _verify(runner, findings, buckets, _TOLERANCE[recipe.precision])
    except Exception as error:  # ONNX Runtime's errors have no common base.
        try:
            runner.close()
        except RuntimeError as lasting:
            raise DeviceError(classify(lasting)[1]) from error
        raise Unbindable(plain_words(error)) from error
    return runner, len(buckets)


def _check_session(session: Any, device: Device, graphs: bool) -> None:
    if device.kind == "cuda":
        # ONNX Runtime would copy such an input once, when it is bound, and never see it change.
        tensors = [*session.get_inputs(), *session.get_outputs()]
        places = [*session.get_input_memory_infos(), *session.get_output_memory_infos()]
        for tensor, place in zip(tensors, places, strict=False):
            if place is not None and place.name in ("Cpu", "CudaPinned"):
                raise Unbindable(f"ONNX Runtime keeps {tensor.name!r} on the CPU")
    parts = session.get_provider_graph_assignment_info()
    operators = {node.op_type for part in parts for node in part.get_nodes()}
    if graphs and (found := sorted(operators & _UNREPEATABLE)):
        raise Unbindable(f"its {found[0]} node cannot be replayed")


def _affordable(plain: Runner, findings: Findings, extents: list[Extent]) -> list[Extent]:
    """The shapes that run, smallest first. Of a padded model's many, the slow ones are left out.

    They would hold up readiness most, and gain least: their kernels outlast their launches, and
    rounding up costs them more than a graph saves.
    """
    rng = np.random.default_rng(0)
    buckets, spent = [], 0.0
    for extent in extents:
        inputs = _inputs(findings, extent, rng, left_padded=False)
        try:
            run(plain, [inputs], _names(findings))
            if findings.padding:
                # Only a shape's second run shows its cost: the first also loads kernels.
                start = perf_counter()
                run(plain, [inputs], _names(findings))
                spent += perf_counter() - start
        except Exception as error:  # Too long for the model, or too large for the memory.
            if classify(error)[0] == "device":
                raise
            continue
        buckets.append(extent)
        if spent > _ROUND_SECONDS:
            break
    if not buckets:
        raise Unbindable("it does not run on random inputs, so binding cannot be checked")
    return buckets


def _capture(runner: BoundRunner, findings: Findings, buckets: list[Extent], graphs: bool) -> None:
    """Largest first, since ONNX Runtime's memory must not have to grow during a capture."""
    rng = np.random.default_rng(0)
    for extent in reversed(buckets):
        inputs = _inputs(findings, extent, rng, left_padded=False)
        runner.add_bucket(extent, graphs)
        for _ in range(runner.depth):
            _run_bound(runner, inputs, [])


def _verify(
    runner: BoundRunner, findings: Findings, buckets: list[Extent], tolerance: float
) -> None:
    """After all captures and between uncaptured runs, as the graphs will be when they serve."""
    rng = np.random.default_rng(1)
    for rows, length in buckets:
        inputs = _inputs(findings, (rows, length), rng, left_padded=True)
        (expected,) = run(runner.plain, [inputs], _names(findings))
        for _ in range(runner.depth):
            error = relative_error(_run_bound(runner, inputs, _names(findings)), expected)
            if error > tolerance:
                raise Unbindable(
                    f"{rows} rows of length {length} differ from run() by {error:.1e} when bound"
                )


def _run_bound(runner: BoundRunner, inputs: Tensors, wanted: list[str]) -> Tensors:
    item = Item(inputs, wanted)
    flight = runner.start_bound([item])
    if flight is None:
        raise Unbindable("its example inputs do not have the shapes that it declares")
    flight.finish()
    return item.outputs


def _inputs(
    findings: Findings, extent: Extent, rng: np.random.Generator, *, left_padded: bool
) -> Tensors:
    length = extent[1] if findings.padding else None
    inputs = make_inputs(findings, extent[0], length, rng, left_padded=left_padded)
    return {spec.name: inputs[spec.name] for spec in findings.inputs if not spec.optional}


def _names(findings: Findings) -> list[str]:
    return [spec.name for spec in findings.outputs]
