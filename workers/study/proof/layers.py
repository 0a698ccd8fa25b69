"""Rules for whole layers that take one sample at a time: convolutions, recurrences and trees."""

from collections.abc import Sequence
from dataclasses import replace

from onnx import TensorProto

from ortserve.workers.study.proof import intervals, sizes
from ortserve.workers.study.proof.intervals import ANY, ZERO
from ortserve.workers.study.proof.sizes import Size
from ortserve.workers.study.proof.slicing import with_axis
from ortserve.workers.study.proof.step import Entry, Step
from ortserve.workers.study.proof.values import (
    PADDED,
    Axis,
    Mismatch,
    Unproved,
    Value,
    axes_of,
    each,
    filled,
    holding,
    merged,
    real,
    require,
    require_fixed,
    require_same,
)

_FLOAT = TensorProto.FLOAT
_KEEP_SHAPE = {"GroupNorm", "Imputer", "Normalizer", "Scaler"}
_KEEP_FINITE = {"AveragePool", "Conv", "ConvTranspose", "GlobalAveragePool", "GlobalMaxPool"}


def _samples(step: Step, indices: Sequence[int] = (0,)) -> Value:
    """The first of the inputs whose axis 0 counts samples."""
    values = [step.data(index) for index in indices if step.given(index)]
    step.parameters(*indices)
    for value in values:
        # Given one axis, these read it as the features of a single sample.
        require_fixed(value, range(value.rank > 1, value.rank))
        require_same(value.axes[0], values[0].axes[0])
    if values[0].rank < 2:
        raise Unproved("takes a single sample")
    return values[0]


def samplewise(step: Step) -> list[Entry]:
    name = step.node.operator
    value = _samples(step, (0, 1) if name == "GridSample" else (0,))
    if name in ("Conv", "FusedConv") and value.rank == step.data(1).rank:
        step.need(value.axes[1], step.data(1).axes[1].size * step.node.attribute("group", 1))
    described = step.inferred()[0]
    if name in _KEEP_SHAPE:
        described = replace(
            value, element=_FLOAT if name in ("Normalizer", "Scaler") else value.element
        )
    elif described is None:
        described = holding(value.element, axes_of(sizes.fresh() for _ in value.axes), ANY)
    if name == "Conv" and any(axis.size == 0 for axis in described.axes[2:]):
        raise Mismatch("has too small an input")
    axes = (value.axes[0], *described.axes[1:])
    bounds = filled(intervals.fitted(ANY, described.element), len(axes))
    if name in _KEEP_FINITE:
        weights = [parameter.whole for parameter in step.parameters(0)]
        bounds = step.learned(each(lambda x: intervals.finite(x, *weights), value.bounds))
    # MaxPool's second output.
    numbered = Unproved("gives indices that count from the start of the batch", axes)
    return [Value(described.element, axes, bounds), numbered]


def convolution(step: Step) -> Value | list[Entry]:
    """Along the length, a window may reach past a row's end only where padding is zero."""
    value, attribute = step.data(0), step.node.attribute
    if value.rank != 3 or value.axes[2].offset is None:
        return samplewise(step)
    weights, *bias = step.parameters(0)
    require_fixed(value, [1])
    before, after = attribute("pads", [0, 0])
    reach = (weights.axes[2].size - 1) * attribute("dilations", [1])[0]
    explicit = attribute("auto_pad", b"NOTSET") == b"NOTSET"
    kept = explicit and attribute("strides", [1]) == [1] and before + after == reach
    require(kept and sizes.least(value.axes[2].size) > 0, "changes the length")
    added = value.regions()[real(value.axes, [0])[..., PADDED], PADDED]
    require(not after or all(part == ZERO for part in added), "reads padding that is not zero")
    parameters = [parameter.whole for parameter in (weights, *bias)]
    bounds = each(lambda x: intervals.finite(x, *parameters), merged(value.regions(), [2]))
    return Value(value.element, with_axis(value.axes, 1, weights.axes[0]), step.learned(bounds))


def batch_norm(step: Step) -> Value:
    value, parameters = step.data(0), step.parameters(0)
    trains = step.node.attribute("training_mode") or sum(map(bool, step.node.outputs)) > 1
    require(not trains, "is in training mode: it normalises across the batch axis")
    require_fixed(value, [min(1, value.rank - 1)])
    weights = [parameter.whole for parameter in parameters]
    weights.append(
        intervals.FINITE if weights[3].low + step.node.attribute("epsilon", 1e-5) > 0 else ANY
    )
    bounds = each(lambda x: intervals.finite(x, *weights), value.bounds)
    return Value(value.element, value.axes, step.learned(bounds))


def estimator(step: Step) -> list[Entry]:
    """The classifiers and regressors of ai.onnx.ml."""
    name, attribute = step.node.operator, step.node.attribute
    every = range(len(step.inputs))
    rows = _samples(step, every if name == "FeatureVectorizer" else (0,)).axes[0]
    described = step.inferred()[-1]
    width: Size = sizes.fresh()
    if described is not None and described.rank == 2 and name == "TfIdfVectorizer":
        width = described.axes[1].size
    elif name.endswith("Regressor"):
        width = attribute("n_targets") or attribute("targets", 1)
    double = name == "TreeEnsemble" and step.data(0).element == TensorProto.DOUBLE
    scores = holding(TensorProto.DOUBLE if double else _FLOAT, [rows, Axis.of(width)], ANY)
    if not name.endswith("Classifier"):
        return [scores]
    label = TensorProto.STRING if attribute("classlabels_strings") else TensorProto.INT64
    return [holding(label, [rows], ANY), scores]


def one_hot_encoder(step: Step) -> Value:
    value, attribute = step.data(0), step.node.attribute
    fails = not attribute("zeros", 1) and any(axis.lengths for axis in value.axes)
    require(not fails, "may fail on the zeros of padding")
    count = len(attribute("cats_int64s") or attribute("cats_strings"))
    return holding(_FLOAT, [*value.axes, Axis.of(count)], intervals.FLAG)


def fourier(step: Step) -> list[Entry]:
    if step.node.operator == "DFT":
        default = step.node.attribute("axis", 1 if step.opset < 20 else -2)
        require_fixed(step.data(0), step.integers(2) or [default])
    value, [described] = _samples(step), step.inferred()
    if described is None:
        raise Unproved("gives a tensor whose rank is unknown")
    return [replace(described, axes=(value.axes[0], *described.axes[1:]))]


def resize(step: Step) -> Value:
    value, attribute = step.data(0), step.node.attribute
    require_fixed(value, range(1, value.rank))
    # With fewer axes it interpolates along all of them, and zero times a neighbour's NaN is NaN.
    require(value.rank > 3 or attribute("mode", b"nearest") == b"nearest", "blends its rows")
    crops = attribute("coordinate_transformation_mode") in (
        b"tf_crop_and_resize",
        b"tf_half_pixel_for_nn",
    )
    require(
        not crops and attribute("keep_aspect_ratio_policy", b"stretch") == b"stretch",
        "moves its rows",
    )
    along = [axis % value.rank for axis in attribute("axes", range(value.rank))]
    axes = [
        axis if at not in along else Axis.of(sizes.fresh()) for at, axis in enumerate(value.axes)
    ]
    if step.given(3):
        wanted = dict(zip(along, step.sizes(3), strict=True))
        kept = wanted.pop(0, value.axes[0].size) == value.axes[0].size
        require(kept and not any(map(sizes.varies, wanted.values())), "resizes the batch axis")
        axes = [
            Axis.of(wanted[at]) if sizes.least(wanted.get(at, -1)) >= 0 else axis
            for at, axis in enumerate(axes)
        ]
    else:
        scales = (
            step.parameters(0)[-1].constant
            if step.given(1) or step.given(2)
            else attribute("scales")
        )
        factors = dict(zip(along, () if scales is None else scales, strict=False))
        require(0 not in along or factors.get(0) == 1, "resizes the batch axis")
        for at, factor in factors.items():
            if factor >= 1 and factor == int(factor):
                axes[at] = Axis.of(value.axes[at].size * int(factor))
    return Value(value.element, (value.axes[0], *axes[1:]), each(intervals.finite, value.bounds))


def recurrence(step: Step) -> list[Entry]:
    value, attribute = step.data(0), step.node.attribute
    require(not attribute("layout"), "has a layout that ONNX Runtime does not run")
    time, rows, _ = value.axes
    require(not time.rows, "works across the batch axis")
    require_fixed(value, [2])
    parameters = [parameter.whole for parameter in step.parameters(0, 4, 5, 6)]
    for index, at in ((4, 0), (5, 1), (6, 1)):
        if step.given(index):
            state = step.data(index)
            require_same(state.axes[at], rows)
            require_fixed(state, [axis for axis in range(state.rank) if axis != at])
            parameters.append(state.whole)
    forward = attribute("direction", b"forward") == b"forward" and not step.given(4)
    plain = time.offset is not None and sizes.least(time.size) > 0
    require(
        not time.lengths or (forward and plain), "reads the padding before a row's own positions"
    )
    require(not (rows.lengths and step.given(4)), "takes lengths from padded positions")
    directions, _, hidden = step.data(2).axes
    part = intervals.finite(value.whole, *parameters)
    every = holding(value.element, [time, directions, rows, hidden], part)
    last: Entry = holding(value.element, [directions, rows, hidden], part)
    try:
        require(not time.lengths, "gives its state after the padding")
    except Unproved as refusal:
        last = refusal
    # With other activations than its own, such as Relu, the state may grow at every step.
    bounds = every.bounds if attribute("activations") else step.learned(every.bounds)
    return [replace(every, bounds=bounds), last, last]


def reverse_sequence(step: Step) -> Value:
    value, lengths = step.data(0).plain(), step.data(1)
    require_fixed(value, [step.node.attribute("time_axis", 0)])
    require_same(value.axes[step.node.attribute("batch_axis", 1)], lengths.axes[0])
    return value


def determinant(step: Step) -> Value:
    value = step.data(0)
    require_fixed(value, [-2, -1])
    return holding(value.element, value.axes[:-2], ANY)
