"""Random inputs that a model accepts, made from its traits alone."""

import math

import numpy as np

from ortserve.workers.ipc.tensors import DTYPES, Array, Shape, Tensors
from ortserve.workers.ipc.traits import ModelTraits, TensorSpec

_WORDS = ["tea", "green tea", "café", "a", "the quick brown fox", "1", "b", "over the lazy dog"]
SHORT = 8


def make_inputs(
    traits: ModelTraits,
    rows: int,
    length: int | None,
    rng: np.random.Generator,
    *,
    left_padded: bool = False,
) -> Tensors:
    """A request of about that size, in the terms of `ModelTraits.measure`.

    A length of None keeps the example's. With `left_padded`, masks start with zeros.
    """
    specs = {spec.name: spec for spec in traits.inputs}
    inputs = {
        name: make_values(specs[name], shape, traits, rng)
        for name, shape in make_shapes(traits, rows, length).items()
    }
    for name, mask in inputs.items():
        if left_padded and is_mask(specs[name]) and mask.ndim == 2 and mask.shape[1] > 1:
            for row in mask:
                row[: rng.integers(1, len(row))] = 0
    return inputs


def make_shapes(traits: ModelTraits, rows: int, length: int | None) -> dict[str, Shape]:
    shapes = {}
    for spec in traits.inputs:
        example = traits.example_shapes.get(spec.name)
        if example is None and spec.optional:
            continue
        shape = list(guess_shape(spec, 1, SHORT) if example is None else example)
        if spec.name not in traits.shared_inputs:
            if length is not None:
                axes = _length_axes(spec, shape, traits)
                for axis in axes:
                    shape[axis] = max(1, round(math.pow(length, 1 / len(axes))))
            if traits.independent_rows:
                shape[0] = rows
        shapes[spec.name] = tuple(shape)
    return shapes


def guess_shape(spec: TensorSpec, first: int, others: int) -> Shape:
    """The input's shape with sizes for its free dimensions. A decoder's cache starts empty."""
    if spec.shape is None:
        return (first, others)
    return tuple(
        dim if isinstance(dim, int) else first if axis == 0 else 0 if _is_past(dim) else others
        for axis, dim in enumerate(spec.shape)
    )


def free_axes(spec: TensorSpec) -> list[int]:
    return [axis for axis, dim in enumerate(spec.shape or ()) if not isinstance(dim, int)]


def is_width(dim: int | str | None, traits: ModelTraits) -> bool:
    """Whether this symbol names a later axis of some input, and so does not count rows."""
    return isinstance(dim, str) and any(dim in (spec.shape or ())[1:] for spec in traits.inputs)


def is_mask(spec: TensorSpec) -> bool:
    return "mask" in spec.name.lower() and spec.datatype != "BYTES"


def _is_past(dim: str | None) -> bool:
    return dim is not None and dim.startswith("past") and "+" not in dim


def _length_axes(spec: TensorSpec, shape: list[int], traits: ModelTraits) -> list[int]:
    if padding := traits.padding:
        return [padding.input_axes[spec.name]] if spec.name in padding.input_axes else []
    free = range(len(shape)) if spec.shape is None else free_axes(spec)
    later = [axis for axis in free if axis > 0 and shape[axis] > 0]
    if later or traits.independent_rows:
        return later
    # An unmerged model's rows count as length, but only where no input has any other.
    has_length = any(axis > 0 for other in traits.inputs for axis in free_axes(other))
    return [] if has_length else list(free)


def make_values(
    spec: TensorSpec, shape: Shape, traits: ModelTraits, rng: np.random.Generator
) -> Array:
    dtype = DTYPES[spec.datatype]
    if spec.datatype == "BYTES":
        return np.array(rng.choice(_WORDS, shape), dtype=object)
    if is_mask(spec):
        return np.ones(shape, dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind not in "iu":
        return np.asarray(rng.standard_normal(shape, np.float32), dtype)
    if spec.name in traits.index_ranges:
        low, high = traits.index_ranges[spec.name]
        high = min(high, np.iinfo(dtype).max)
        return np.asarray(rng.integers(max(low, min(0, high)), high, shape, endpoint=True), dtype)
    # An integer may count iterations, size a tensor or divide: keep it small, and not zero.
    return np.asarray(rng.integers(1, 4, shape), dtype)
