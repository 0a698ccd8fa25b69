"""Runs requests alone and merged, and compares the answers: a check on the proof's rules."""

import contextlib
import time
from collections.abc import Set
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from onnx import TensorProto

from ortserve.workers.ipc.samples import is_mask, make_inputs
from ortserve.workers.ipc.tensors import Array, Tensors
from ortserve.workers.ipc.traits import ModelTraits, Padding
from ortserve.workers.plain import pad
from ortserve.workers.study.probe import Probe, Rejected, take_rows

# A leak must stand out from rounding, which follows the narrowest type that the graph computes in.
_TOLERANCE = 1e-3
_NARROW_TOLERANCES: dict[int, float] = {TensorProto.FLOAT16: 0.1, TensorProto.BFLOAT16: 0.3}
# Negative rows show up a maximum that padding's zeros would win.
_SCALES = (1, 0.01, 100, -1)
# A row this quick is also tried in a large batch.
_QUICK_SECONDS = 0.002
_LARGE_BATCH = 37
_LENGTHS = (5, 1, 11, 3, 40)
# One short row is also padded this far, which is as far as a GPU's buckets go.
_FAR = 512


@dataclass(frozen=True)
class Trial:
    inputs: Tensors
    alone: Tensors


def tolerance_for(elements: Set[int]) -> float:
    return max([_TOLERANCE, *(_NARROW_TOLERANCES.get(element, 0) for element in elements)])


def compare_rows(
    probe: Probe, traits: ModelTraits, example: Tensors, tolerance: float
) -> str | None:
    """How rows run together differ from the same rows alone, or None where they agree."""
    rng = np.random.default_rng(1)
    count = min(len(a) for name, a in example.items() if name not in traits.shared_inputs)
    fresh = [take_rows(traits, example, [row % count]) for row in range(len(_SCALES))]
    if not traits.sampled and not traits.value_dependent:
        fresh[1:] = [make_inputs(traits, 1, None, rng) for _ in fresh[1:]]
    start = time.perf_counter()
    trials = _trials(probe, traits, fresh, example)
    if not trials:
        return "it accepts no single row"
    batches = [trials * (2 if len(trials) == 1 else 1)]
    if not probe.shapes_are_costly:
        batches.append([trials[-1], trials[0]])
        if time.perf_counter() - start < _QUICK_SECONDS * len(fresh):
            batches.append([trials[i] for i in rng.integers(len(trials), size=_LARGE_BATCH)])
    return next(filter(None, (_compare(probe, traits, b, tolerance) for b in batches)), None)


def compare_padded(
    probe: Probe, traits: ModelTraits, padding: Padding, example: Tensors, tolerance: float
) -> tuple[Padding | None, str | None]:
    """The padding with its output axes, where they can be found, and how it changes answers."""
    traits = replace(traits, padding=padding)
    trials = _trials(probe, traits, _feeds(probe, traits, padding, example), example)
    lengths = [padding.length(trial.inputs) for trial in trials]
    if len(set(lengths)) < 2:
        return None, "it accepts too few lengths to try"
    output_axes = {}
    for name in trials[0].alone:
        shapes = [trial.alone[name].shape for trial in trials]
        sizes = [list(axis) for axis in zip(*shapes, strict=False)]
        if len({*map(len, shapes)}) > 1 or any(len({*s}) > 1 and s != lengths for s in sizes):
            return None, f"the size of output {name!r} does not simply follow the length"
        if axes := tuple(axis for axis, size in enumerate(sizes) if size == lengths):
            output_axes[name] = axes
    watching = replace(padding, output_axes=output_axes)
    traits = replace(traits, padding=watching)
    harm = _compare(probe, traits, trials, tolerance)
    if not probe.shapes_are_costly:
        harm = harm or _compare(probe, traits, trials[:2], tolerance)
        harm = harm or _compare_far(probe, traits, watching, trials[0], tolerance)
    served = {s.name: output_axes[s.name] for s in traits.outputs if s.name in output_axes}
    return replace(padding, output_axes=served), harm


def _feeds(probe: Probe, traits: ModelTraits, padding: Padding, example: Tensors) -> list[Tensors]:
    lengths = [min(n, traits.max_length or n) for n in _LENGTHS]
    if probe.shapes_are_costly:
        own = padding.length(example)
        lengths = [own // 2 or 2, own, own]
    rng, row = np.random.default_rng(2), take_rows(traits, example, [0])
    feeds = [
        _resized(row, padding, length) if traits.sampled else make_inputs(traits, 1, length, rng)
        for length in lengths
    ]
    # One request comes with holes in its own mask.
    feeds[2][padding.mask][:, 2::3] = 0
    return feeds


def _compare_far(
    probe: Probe, traits: ModelTraits, padding: Padding, trial: Trial, tolerance: float
) -> str | None:
    own, far = padding.length(trial.inputs), min(_FAR, traits.max_length or _FAR)
    axes = {name: axis for name, axis in padding.input_axes.items() if name in trial.inputs}
    padded = {name: pad([trial.inputs[name]], axis, far, 1) for name, axis in axes.items()}
    try:
        [answer] = probe.together(traits, [trial.inputs | padded])
    except Rejected:
        # Then no request is that long, and none is padded so far.
        return None
    for name, alone in trial.alone.items():
        trimmed = padding.output_axes.get(name, ())
        index = tuple(slice(own if axis in trimmed else None) for axis in range(alone.ndim))
        if found := difference(alone, answer[name][index], tolerance, _typical([alone])):
            return f"padded to {far}, {name!r} {found}"
    return None


def _resized(row: Tensors, padding: Padding, length: int) -> Tensors:
    resized = dict(row)
    for name, axis in padding.input_axes.items():
        if name in row:
            resized[name] = row[name].take(range(length), axis, mode="wrap")
    return resized


def _trials(probe: Probe, traits: ModelTraits, feeds: list[Tensors], base: Tensors) -> list[Trial]:
    """Each feed at its own magnitude, with its answer. Those that the model rejects are dropped."""
    shared = {name: base[name] for name in traits.shared_inputs if name in base}
    fixed = {*traits.index_ranges, *(spec.name for spec in traits.inputs if is_mask(spec))}
    trials = []
    for index, feed in enumerate(feeds):
        scale = 1 if traits.value_dependent else _SCALES[index % len(_SCALES)]
        scaled = {name: a if name in fixed else _scaled(a, scale) for name, a in feed.items()}
        for inputs in (scaled | shared, feed | shared):
            with contextlib.suppress(Rejected):
                trials.append(Trial(inputs, probe.alone(traits, inputs)))
                break
    return trials


def _scaled(array: Array, scale: float) -> Array:
    if array.dtype.kind in "bOu" or (array.dtype.kind == "i" and abs(scale) < 1):
        return array
    wide = array.astype(np.float64)
    with np.errstate(all="ignore"):
        return np.asarray(-abs(wide) if scale < 0 else wide * scale).astype(array.dtype)


def _compare(
    probe: Probe, traits: ModelTraits, trials: list[Trial], tolerance: float
) -> str | None:
    try:
        answers = probe.together(traits, [trial.inputs for trial in trials])
    except Rejected as objection:
        return f"{len(trials)} requests that run alone fail together ({objection})"
    for name in trials[0].alone:
        # An output of a single value says too little of the size of the terms behind it.
        floor = _typical([trial.alone[name] for trial in trials[: len(_SCALES)]])
        for trial, answer in zip(trials, answers, strict=True):
            if found := difference(trial.alone[name], answer[name], tolerance, floor):
                return f"in a batch of {len(trials)}, {name!r} {found}"
    return None


def _typical(arrays: list[Array]) -> float:
    """The size of the smaller values, which no number of huge ones changes much."""
    if arrays[0].dtype.kind in "biuO":
        return 0
    sampled = (array.ravel()[:: 1 + array.size // 1021] for array in arrays)
    sizes = np.abs(np.concatenate([part.astype(np.float64) for part in sampled]))
    sizes = np.sort(sizes[np.isfinite(sizes) & (sizes > 0)])
    return float(sizes[(len(sizes) - 1) // 5]) if len(sizes) else 0


def difference(alone: Array, merged: Array, tolerance: float, floor: float = 0) -> str | None:
    """Compares each value on its own scale. `floor` is for values whose terms cancel."""
    if alone.shape != merged.shape:
        return f"has shape {list(merged.shape)} for a row that alone gives {list(alone.shape)}"
    if np.array_equal(alone, merged):
        return None
    if alone.dtype.kind in "biuO":
        return "differs from the row's own"
    if alone.itemsize < 4:
        alone, merged = alone.astype(np.float32), merged.astype(np.float32)
    finite = np.isfinite(alone) & np.isfinite(merged)
    if not np.array_equal(alone[~finite], merged[~finite], equal_nan=True):
        return "differs from the row's own in where it is infinite or NaN"
    alone, merged = alone[finite], merged[finite]
    errors = np.abs(alone - merged)
    errors = errors[errors > tolerance * (np.abs(alone) + max(floor, _typical([alone]))) + 1e-6]
    return f"differs from the row's own by {errors.max():.3g}" if errors.size else None
