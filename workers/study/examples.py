"""Finds a small request that a model accepts."""

import itertools
import math
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.samples import SHORT, guess_shape, is_width
from ortserve.workers.ipc.tensors import Shape, Tensors
from ortserve.workers.ipc.traits import Dimension, ModelTraits, TensorSpec
from ortserve.workers.study.outline import GraphIndex
from ortserve.workers.study.probe import Overdue, Probe, Rejected, example_of
from ortserve.workers.study.proof.claims import Proof, follow_sizes, shapes_at
from ortserve.workers.study.proof.values import Mismatch

# For free dimensions: a short text, then sizes that deep convolutions accept, then the least.
_SIZES = (SHORT, 64, 224, 3, 2, 1)
_SMALL_SIDE, _LARGEST_SIDE = 224, 1024
_MOST_ELEMENTS = 1 << 22
_MOST_RUNS, _MOST_COSTLY_RUNS = 12, 2

Shapes = dict[str, Shape]


def find_example(
    probe: Probe, outline: GraphIndex, traits: ModelTraits, load_spec: LoadSpec, proof: Proof
) -> Tensors:
    """Random inputs that the model runs. Raises Rejected with its first objection."""
    objections: list[Exception] = []
    mismatches: list[Exception] = []
    tried: list[Shapes] = []
    for shapes in _candidates(outline, traits, load_spec, proof):
        if shapes in tried:
            continue
        tried.append(shapes)
        try:
            if outline.convolutions:
                # A run that fails late still costs a GPU the plans of the convolutions before it.
                shapes_at(outline, traits, shapes)
            example = example_of(replace(traits, example_shapes=shapes))
            probe.alone(traits, example)
        except Overdue:
            raise
        except Mismatch as mismatch:
            mismatches.append(mismatch)
        except Rejected as objection:
            objections.append(objection)
            if len(objections) == (_MOST_COSTLY_RUNS if probe.shapes_are_costly else _MOST_RUNS):
                break
        else:
            return example
    raise Rejected(str([*objections, *mismatches][0]))


def _candidates(
    outline: GraphIndex, traits: ModelTraits, load_spec: LoadSpec, proof: Proof
) -> Iterator[Shapes]:
    required = [spec for spec in traits.inputs if not spec.optional]
    # A proof that stopped may not have come to the node that needs a size.
    needs = (follow_sizes(outline, traits) if proof.objection else proof).needs
    usual = {spec.name: _guess(spec, traits, needs, SHORT, SHORT) for spec in required}
    for rows in _stated_rows(required, load_spec):
        yield usual | {s.name: shape for s in required if (shape := _with_row(s, rows.get(s.name)))}
    # A vision transformer runs only at its own size, which is a whole number of patches.
    stride = max(outline.convolutions[0].attribute("strides", [1])) if outline.convolutions else 1
    sides = range(stride, _LARGEST_SIDE + 1, stride) if stride > 1 else ()
    for size in itertools.chain(_SIZES, sides):
        for first in (size, 1):
            shapes = {spec.name: _guess(spec, traits, needs, first, size) for spec in required}
            # Where values set sizes, 64 small integers already multiply to more than any memory.
            largest = max(map(math.prod, shapes.values()), default=0)
            if size <= SHORT or not (traits.value_dependent or largest > _MOST_ELEMENTS):
                yield shapes


def _guess(
    spec: TensorSpec, traits: ModelTraits, needs: Mapping[Dimension, int], first: int, size: int
) -> Shape:
    """`first` is for a first dimension whose name suggests that it does not count rows."""
    shape = guess_shape(spec, first if spec.shape and is_width(spec.shape[0], traits) else 1, size)
    return tuple(needs.get((spec.name, axis), n) for axis, n in enumerate(shape))


def _stated_rows(required: list[TensorSpec], load_spec: LoadSpec) -> Iterator[Mapping[str, Shape]]:
    stated = load_spec.declared.shapes
    for rows in zip(*stated.values(), strict=False):
        yield dict(zip(stated, rows, strict=True))
    if load_spec.image_shape:
        channels, height, width = load_spec.image_shape
        # The experiments cost a dozen runs, and learn as much from a small image.
        sides = [(_SMALL_SIDE,) * 2] * (height * width > 4 * _SMALL_SIDE**2) + [(height, width)]
        for row in (row for each in sides for row in ((channels, *each), (*each, channels))):
            if fitting := {spec.name: row for spec in required if _with_row(spec, row)}:
                yield fitting


def _with_row(spec: TensorSpec, row: Shape | None) -> Shape | None:
    """The shape of a request of such rows, if the input takes it."""
    if row is None or spec.shape is None:
        return row and (1, *row)
    shape = (*guess_shape(spec, 1, 1)[:1], *row)
    pairs = zip(spec.shape, shape, strict=False)
    fits = all(not isinstance(dim, int) or dim == size for dim, size in pairs)
    return shape if fits and len(shape) == len(spec.shape) else None
