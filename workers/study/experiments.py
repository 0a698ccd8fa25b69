"""Runs requests alone and merged, and compares the answers."""

import contextlib
import time
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from workers.findings import Findings, Padding, TensorSpec
from workers.plain import pad
from workers.study.probe import Probe, Rejected, take_rows
from workers.study.samples import free_axes, is_mask, make_inputs
from workers.tensors import DTYPES, Array, Tensors

# Relative to the largest value of an output. A leak must stand out from rounding, which the
# half-width types have more of.
_TOLERANCE = 5e-4
_HALF_TOLERANCE = {DTYPES["FP16"]: 1e-2, DTYPES["BF16"]: 5e-2}
# Negative rows show up a maximum that padding's zeros would win.
_SCALES = (1, 0.01, 100, -1)
# A row this quick is also tried in a large batch.
_QUICK_SECONDS = 0.002
_LARGE_BATCH = 37
PADDED_LENGTHS = (5, 1, 11, 3, 40)
# One short row is also padded this far, which is as far as a GPU's buckets go.
_FAR = 512


@dataclass(frozen=True)
class Trial:
    inputs: Tensors
    alone: Tensors


def compare_rows(probe: Probe, findings: Findings, example: Tensors) -> str | None:
    """How rows run together differ from the same rows alone, or None where they agree."""
    rng = np.random.default_rng(1)
    count = min(len(a) for name, a in example.items() if name not in findings.shared_inputs)
    fresh = [take_rows(findings, example, [row % count]) for row in range(len(_SCALES))]
    if not findings.sampled and not findings.steered:
        fresh[1:] = [make_inputs(findings, 1, None, rng) for _ in fresh[1:]]
    start = time.perf_counter()
    trials = _trials(probe, findings, fresh, example)
    if not trials:
        return "it accepts no single row"
    batches = [trials * (2 if len(trials) == 1 else 1), [trials[-1], trials[0]]]
    if time.perf_counter() - start < _QUICK_SECONDS * len(fresh):
        batches.append([trials[i] for i in rng.integers(len(trials), size=_LARGE_BATCH)])
    return next(filter(None, (_compare(probe, findings, batch) for batch in batches)), None)


def padding_candidates(findings: Findings, *, maskless: bool) -> list[Padding]:
    """The ways in which this model's requests might be lengthened, likeliest first."""
    batched = [spec for spec in findings.inputs if spec.name not in findings.shared_inputs]
    free = {spec.name: [axis for axis in free_axes(spec) if axis > 0] for spec in batched}
    masks = [s for s in batched if is_mask(s) and free[s.name] == [1] and len(s.shape or ()) == 2]
    if maskless and not masks:
        masks = [spec for spec in batched if free[spec.name]]
    if not masks:
        return []
    mask, candidates = masks[0], []
    symbol = _symbol(mask, free[mask.name][0])
    # Some exporters give each input's length a symbol of its own, or none.
    if all(len(axes) <= 1 for axes in free.values()):
        candidates.append({name: axes[0] for name, axes in free.items() if axes})
    named = {s.name: a for s in batched for a in free[s.name] if _symbol(s, a) == symbol}
    if symbol is not None and named not in candidates:
        candidates.insert(0, named)
    return [Padding(mask.name, axes, {}) for axes in candidates]


def compare_padded(
    probe: Probe, findings: Findings, padding: Padding, example: Tensors
) -> tuple[Padding | None, str | None]:
    """The padding with its output axes, where they can be found, and how it changes answers."""
    findings = replace(findings, padding=padding)
    rng = np.random.default_rng(2)
    lengths = [min(n, findings.max_length or n) for n in PADDED_LENGTHS]
    feeds = [make_inputs(findings, 1, length, rng) for length in lengths]
    if findings.sampled:
        row = take_rows(findings, example, [0])
        feeds = [_resized(row, padding, length) for length in lengths]
    # One request comes with holes in its own mask.
    feeds[2][padding.mask][:, 2::3] = 0
    trials = _trials(probe, findings, feeds, example)
    lengths = [padding.length(trial.inputs) for trial in trials]
    if len(set(lengths)) < 2:
        return None, "it accepts too few lengths to try"
    output_axes = {}
    for spec in findings.outputs:
        shapes = [trial.alone[spec.name].shape for trial in trials]
        sizes = [list(axis) for axis in zip(*shapes, strict=False)]
        if len({*map(len, shapes)}) > 1 or any(len({*s}) > 1 and s != lengths for s in sizes):
            return None, f"the size of output {spec.name!r} does not simply follow the length"
        if axes := tuple(axis for axis, size in enumerate(sizes) if size == lengths):
            output_axes[spec.name] = axes
    padding = replace(padding, output_axes=output_axes)
    findings = replace(findings, padding=padding)
    harm = _compare(probe, findings, trials) or _compare(probe, findings, trials[:2])
    return padding, harm or _compare_far(probe, findings, padding, trials[0])


def _compare_far(probe: Probe, findings: Findings, padding: Padding, trial: Trial) -> str | None:
    own, far = padding.length(trial.inputs), min(_FAR, findings.max_length or _FAR)
    axes = {name: axis for name, axis in padding.input_axes.items() if name in trial.inputs}
    padded = {name: pad([trial.inputs[name]], axis, far, 1) for name, axis in axes.items()}
    try:
        [answer] = probe.together(findings, [trial.inputs | padded])
    except Rejected:
        # Then no request is that long, and none is padded so far.
        return None
    for name, alone in trial.alone.items():
        trimmed = padding.output_axes.get(name, ())
        index = tuple(slice(own if axis in trimmed else None) for axis in range(alone.ndim))
        if difference := _difference(alone, answer[name][index]):
            return f"padded to {far}, output {name!r} {difference}"
    return None


def _symbol(spec: TensorSpec, axis: int) -> int | str | None:
    return (spec.shape or ())[axis]


def _resized(row: Tensors, padding: Padding, length: int) -> Tensors:
    resized = dict(row)
    for name, axis in padding.input_axes.items():
        if name in row:
            resized[name] = row[name].take(range(length), axis, mode="wrap")
    return resized


def _trials(probe: Probe, findings: Findings, feeds: list[Tensors], base: Tensors) -> list[Trial]:
    """Each feed at its own magnitude, with its answer. Those that the model rejects are dropped."""
    shared = {name: base[name] for name in findings.shared_inputs if name in base}
    fixed = {*findings.index_ranges, *(spec.name for spec in findings.inputs if is_mask(spec))}
    trials = []
    for index, feed in enumerate(feeds):
        scale = 1 if findings.steered else _SCALES[index % len(_SCALES)]
        scaled = {name: a if name in fixed else _scaled(a, scale) for name, a in feed.items()}
        for inputs in (scaled | shared, feed | shared):
            with contextlib.suppress(Rejected):
                trials.append(Trial(inputs, probe.alone(findings, inputs)))
                break
    return trials


def _scaled(array: Array, scale: float) -> Array:
    if array.dtype.kind in "bOu" or (array.dtype.kind == "i" and abs(scale) < 1):
        return array
    wide = array.astype(np.float64)
    with np.errstate(all="ignore"):
        return np.asarray(-abs(wide) if scale < 0 else wide * scale).astype(array.dtype)


def _compare(probe: Probe, findings: Findings, trials: list[Trial]) -> str | None:
    try:
        answers = probe.together(findings, [trial.inputs for trial in trials])
    except Rejected as objection:
        return f"{len(trials)} requests that run alone fail together ({objection})"
    for trial, answer in zip(trials, answers, strict=True):
        for name, alone in trial.alone.items():
            if difference := _difference(alone, answer[name]):
                return f"in a batch of {len(trials)}, output {name!r} {difference}"
    return None


def _difference(alone: Array, merged: Array) -> str | None:
    if alone.shape != merged.shape:
        return f"has shape {list(merged.shape)} for a row that alone gives {list(alone.shape)}"
    if alone.dtype.kind in "biuO":
        return None if np.array_equal(alone, merged) else "differs from the row's own"
    tolerance = _HALF_TOLERANCE.get(alone.dtype, _TOLERANCE)
    if alone.dtype in _HALF_TOLERANCE:
        alone, merged = alone.astype(np.float32), merged.astype(np.float32)
    finite = np.isfinite(alone) & np.isfinite(merged)
    if not np.array_equal(alone[~finite], merged[~finite], equal_nan=True):
        return "differs from the row's own in where it is infinite or NaN"
    error = np.abs(alone[finite] - merged[finite]).max(initial=0)
    # The floor is for an output whose terms cancel, leaving only their rounding.
    allowed = tolerance * np.abs(alone[finite]).max(initial=0) + 1e-6
    return f"differs from the row's own by {error:.3g}" if error > allowed else None
