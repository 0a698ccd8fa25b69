"""The questions that a pass answers: may rows merge, may they be padded, and what are the sizes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from onnx import helper

from ortserve.workers.ipc.tensors import DTYPES, Shape
from ortserve.workers.ipc.traits import Dimension, ModelTraits, Padding, TensorSpec
from ortserve.workers.study.outline import GraphIndex
from ortserve.workers.study.proof import intervals, sizes
from ortserve.workers.study.proof.estimate import Estimate
from ortserve.workers.study.proof.forward import follow
from ortserve.workers.study.proof.intervals import ANY, FINITE, FLAG, ONE, ZERO, Interval
from ortserve.workers.study.proof.sizes import LENGTH, ROWS, Size
from ortserve.workers.study.proof.step import Entry, Limit, Pass
from ortserve.workers.study.proof.values import Axis, Unproved, Value, axes_of, holding, require


@dataclass(frozen=True)
class Proof:
    # What stopped it, or None where it holds.
    objection: str | None
    tensors: Mapping[str, Entry]
    # The size of each free dimension of the inputs.
    dimensions: Mapping[Dimension, Size]
    limits: list[Limit]
    # The free dimensions that can have only one size.
    needs: dict[Dimension, int]

    def trimmed_axes(self, name: str) -> tuple[int, ...] | None:
        """Where a tensor has the padded length; None unless it can be cut into requests."""
        try:
            return _trimmed_axes(self.tensors.get(name))
        except Unproved:
            return None


def prove_rows(outline: GraphIndex, traits: ModelTraits) -> Proof:
    """Whether requests may be merged and split, given the shared inputs and the size rules."""
    return _prove(Pass(outline), traits, _dimensions(traits, ROWS), None)


def prove_padding(
    outline: GraphIndex, traits: ModelTraits, padding: Padding, source: GraphIndex | None = None
) -> Proof:
    """Whether requests that `padding.suits` may also be lengthened.

    A graph that only rounds its `source` differently has scores of the same size.
    """
    dimensions = _dimensions(traits, ROWS, padding, LENGTH)
    proof = _prove(Pass(outline), traits, dimensions, padding)
    if proof.objection is None:
        return proof
    # No bound on a model's weights shows that -10000 outweighs a score. An estimate may.
    estimate = Pass(source or outline, Estimate(source or outline))
    estimated = _prove(estimate, traits, dimensions, padding)
    if estimated.objection is not None:
        return estimated
    return _prove(Pass(outline, outweighed=estimate.outweighed), traits, dimensions, padding)


def tables_along(outline: GraphIndex, traits: ModelTraits, padding: Padding) -> list[Limit]:
    """The tables of positions that are read along these axes, whatever size the others have."""
    dimensions = _dimensions(traits, ROWS, padding, LENGTH)
    return _prove(Pass(outline), traits, dimensions, padding).limits


def follow_sizes(outline: GraphIndex, traits: ModelTraits) -> Proof:
    """The shape of every tensor of one request. It proves nothing of batches."""
    rows = sizes.named("size", "rows") if traits.independent_rows else None
    dimensions = _dimensions(traits, rows, traits.padding, sizes.named("size", "length"))
    return _prove(Pass(outline), traits, dimensions, None)


def shapes_at(
    outline: GraphIndex, traits: ModelTraits, given: Mapping[str, Shape]
) -> dict[str, Shape]:
    """The shapes that follow from these of the inputs. Raises Mismatch where a node must fail."""
    inputs: dict[str, Entry] = {spec.name: _input(spec, {}, ANY) for spec in traits.inputs}
    for spec in traits.inputs:
        if spec.name in given:
            inputs[spec.name] = holding(_element(spec), axes_of(given[spec.name]), ANY)
    tensors = follow(Pass(outline), inputs, strict=True)
    values = {name: value for name, value in tensors.items() if isinstance(value, Value)}
    return {name: shape for name, v in values.items() if (shape := v.fixed_shape) is not None}


def _dimensions(
    traits: ModelTraits, rows: Size | None, padding: Padding | None = None, length: Size = 0
) -> dict[Dimension, Size]:
    """A symbol for each, whatever the exporter named it."""
    found: dict[Dimension, Size] = {}
    for spec in traits.inputs:
        for axis, dim in enumerate(spec.shape or ()):
            if isinstance(dim, int):
                continue
            found[spec.name, axis] = sizes.named("size", f"{spec.name}[{axis}]")
            if axis == 0 and rows is not None and spec.name not in traits.shared_inputs:
                found[spec.name, axis] = rows
    padded = set(padding.input_axes.items()) if padding else set()
    found |= dict.fromkeys(padded, length)
    for dimension, terms in traits.size_rules:
        # A rule is checked before padding, so it says nothing of a dimension that is padded.
        if padded.isdisjoint([dimension, *terms]):
            found[dimension] = sum((found[term] for term in terms), 0)
    return found


def _element(spec: TensorSpec) -> int:
    return helper.np_dtype_to_tensor_dtype(DTYPES[spec.datatype])


def _input(spec: TensorSpec, dimensions: Mapping[Dimension, Size], part: Interval) -> Value | None:
    if spec.shape is None:
        return None
    shape = (
        dim if isinstance(dim, int) else dimensions.get((spec.name, axis)) or sizes.fresh()
        for axis, dim in enumerate(spec.shape)
    )
    return holding(_element(spec), axes_of(shape), part)


def _padded(value: Value, is_mask: bool, is_text: bool) -> Value:
    own = value.whole
    regions = [ONE, FLAG, ZERO] if is_mask else [own, own, own if is_text else ZERO]
    shape = [3 if axis.lengths else 1 for axis in value.axes]
    return Value(value.element, value.axes, np.array(regions, object).reshape(shape))


def _prove(
    shared: Pass, traits: ModelTraits, dimensions: dict[Dimension, Size], padding: Padding | None
) -> Proof:
    inputs: dict[str, Entry] = {}
    for spec in traits.inputs:
        part = FINITE if padding else ANY
        if spec.name in traits.index_ranges:
            part = intervals.Interval(*traits.index_ranges[spec.name])
        value = _input(spec, dimensions, part)
        if value is not None and padding and spec.name in padding.input_axes:
            is_mask = padding.masked and spec.name == padding.mask
            value = _padded(value, is_mask, spec.datatype == "BYTES")
        inputs[spec.name] = value
    tensors = follow(shared, inputs)
    objections = [*map(str, shared.failures)]
    for spec in traits.outputs:
        entry = tensors.get(spec.name)
        try:
            _trimmed_axes(entry)
        except Unproved as refusal:
            objections.append(
                str(refusal) if refusal is entry else f"output {spec.name!r} {refusal}"
            )
    symbols = {dimension: sizes.as_symbol(size) for dimension, size in dimensions.items()}
    needs = {key: shared.needs[s] for key, s in symbols.items() if s and s in shared.needs}
    return Proof(next(iter(objections), None), tensors, dimensions, shared.limits, needs)


def _trimmed_axes(entry: Entry) -> tuple[int, ...]:
    if isinstance(entry, Unproved):
        raise entry
    by_row = "does not have one entry for each row along axis 0"
    if not isinstance(entry, Value):
        raise Unproved(by_row)
    require(entry.flaw is None, str(entry.flaw))
    require(entry.axes[:1] == (Axis.of(ROWS),), by_row)
    trimmed = tuple(at for at, axis in enumerate(entry.axes) if axis.lengths)
    simple = all(entry.axes[at].offset == 0 for at in trimmed)
    require(simple, "has a size that does not simply follow the length")
    return trimmed
