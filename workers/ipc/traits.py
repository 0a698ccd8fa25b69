"""What the first worker learns about a model, which every other process then relies on."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from msgspec import Struct

from ortserve.workers.ipc.tensors import Shape, Tensors

# An input, and one of its axes.
Dimension: TypeAlias = tuple[str, int]
# A dimension, and those whose sum it must be.
SizeRule: TypeAlias = tuple[Dimension, tuple[Dimension, ...]]
# The question of a finding whose answer is a tuned path that failed its check.
DROPPED = "Which path was dropped?"
# Its fourth power is still a float32. As a plain float it would overflow beside a float16.
_LARGEST_PADDED = np.float32(2**31)


class TensorSpec(Struct, frozen=True):
    name: str
    datatype: str
    # A dimension is a size, a symbol or None. The shape is None where even the rank is unknown.
    shape: tuple[int | str | None, ...] | None
    # An optional input, or an initializer that may be overridden.
    optional: bool = False
    # A sequence of maps travels as [rows, classes]; these are the keys, in column order.
    classes: tuple[int | str, ...] | None = None


class Padding(Struct, frozen=True):
    """Rows may be lengthened with zeros, the mask's included, and trimmed afterwards."""

    mask: str
    input_axes: dict[str, int]
    output_axes: dict[str, tuple[int, ...]]
    # False where padding was declared harmless without one, and `mask` only gives the length.
    masked: bool = True

    def length(self, inputs: Tensors) -> int:
        """A request's length. Raises ValueError where its padded inputs disagree on it."""
        length: int = inputs[self.mask].shape[self.input_axes[self.mask]]
        for name, axis in self.input_axes.items():
            if name in inputs and inputs[name].shape[axis] != length:
                raise ValueError(f"inputs {self.mask!r} and {name!r} differ in length")
        return length

    def suits(self, inputs: Tensors) -> bool:
        """Whether this request may be lengthened: every row must start with a real position.

        Attention that has nothing to attend to spreads over all positions, added ones included.
        That happens in a row that is all masked, and on the left of a left-padded causal one.
        The proof also takes a mask to hold nothing above 1 or below 0, and inputs to be of an
        ordinary size. A huge value outweighs a mask's constant, or overflows, and an infinity that
        reaches a padded position is not hidden by a product with zero.
        """
        mask = inputs[self.mask]
        if not mask.size or not self.masked:
            return mask.size > 0 and all(mask[:, 0].tolist())
        for array in inputs.values():
            # bfloat16 is of kind V.
            if array.dtype.kind in "fV" and not (np.abs(array) <= _LARGEST_PADDED).all():
                return False
        # Nearly every mask is all ones, and bytes compare faster than NumPy starts a reduction.
        if mask.tobytes() == _one(mask.dtype) * mask.size:
            return True
        return set(mask[:, 0].tolist()) == {1} and bool(mask.min() >= 0 and mask.max() <= 1)


@cache
def _one(dtype: np.dtype[Any]) -> bytes:
    return np.ones((), dtype).tobytes()


class Finding(Struct, frozen=True):
    """One line of `ortserve inspect`."""

    question: str
    answer: str
    reason: str
    # The operator should know without asking, so it is logged at load.
    warning: bool = False


class Timing(Struct, frozen=True, array_like=True):
    """What one batch cost, in the terms of `ModelTraits.measure`."""

    rows: int
    length: int
    seconds: float


class GenerationTraits(Struct, frozen=True):
    # The most tokens in one sequence, and how many different ones there are.
    context: int
    vocabulary: int
    # How many sequences a worker's cache holds, and what a step of them all takes.
    rows: int
    step_seconds: float
    form: str
    # What the KV cache of a CPU may grow to. A GPU's is taken whole as the model loads.
    cache_bytes: int
    # What its encoder takes for one sequence, where all sources have one size.
    encoder_seconds: float = 0.0


class ModelTraits(Struct, frozen=True, kw_only=True):
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    # Requests may be merged and split along axis 0 of every output and every unshared input.
    independent_rows: bool = False
    # Inputs with no batch axis: only requests that give them equal values merge.
    shared_inputs: tuple[str, ...] = ()
    # Outputs of an unmerged model whose free first axis does not count rows, as detections do not.
    whole_outputs: tuple[str, ...] = ()
    # Rows were proved independent only for requests that obey these. Any other runs alone, whole.
    size_rules: tuple[SizeRule, ...] = ()
    padding: Padding | None = None
    # The lowest and the highest value allowed, for inputs that index a table.
    index_ranges: dict[str, tuple[int, int]] = {}
    # The longest that the padded axis may be, where the model has a position table.
    max_length: int | None = None
    # A request outruns a table of positions if all of these dimensions are longer than it.
    length_limits: tuple[tuple[tuple[Dimension, ...], int], ...] = ()
    # For outputs whose size follows from the inputs': each dimension as a size, or as the
    # (input, axis) that it copies. True of every request that may be merged, whatever its sizes:
    # one whose inputs agree in rows and in padded length, and which obeys the size rules.
    output_shapes: dict[str, tuple[int | tuple[str, int], ...]] = {}
    # The most rows x length that one batch should hold, for its memory.
    max_units: int = 1 << 20
    # How far past its prediction an honest batch may run, where cost follows the data and not the
    # shapes, as in a decoding loop. The watchdog waits this much longer.
    overrun_seconds: float = 0.0
    # The shapes of a small request that the model accepts, where one is known.
    example_shapes: dict[str, Shape] = {}
    # That request is the operator's sample: random values of its shapes may be rejected.
    sampled: bool = False
    # Input values set sizes or loop counts, so other random values might never finish.
    value_dependent: bool = False
    # Which faster form of the model was chosen, so that no other worker repeats the trial.
    form: str = "plain"
    generation: GenerationTraits | None = None
    report: tuple[Finding, ...] = ()

    def obeys_size_rules(self, inputs: Tensors) -> bool:
        return all(
            inputs[name].shape[axis] == sum(inputs[other].shape[at] for other, at in terms)
            for (name, axis), terms in self.size_rules
        )

    def measure(self, shapes: Mapping[str, Shape]) -> tuple[int, int]:
        """A request's rows, and the length of each: the two numbers that its cost follows.

        Length is the padded axis where there is one, and otherwise the largest product of one
        input's free dimensions. A request that cannot be merged is one row.
        """
        rows = length = 1
        for spec in self.inputs:
            shape = shapes.get(spec.name)
            if shape is None or spec.name in self.shared_inputs:
                continue
            first = 0
            if self.independent_rows:
                rows, first = shape[0], 1
            declared = spec.shape or (None,) * len(shape)
            sizes = zip(shape[first:], declared[first:], strict=False)
            length = max(length, math.prod(n for n, dim in sizes if not isinstance(dim, int)))
        if self.padding:
            mask = self.padding.mask
            length = max(1, shapes[mask][self.padding.input_axes[mask]])
        return rows, length
