"""Learns all that a decoder makes of positions, over the whole context, with no layer being run.

A position reaches the layers in two ways: through tensors such as rotary angles, which become
tables, and through what is done to attention's scores, which becomes a window and a bias. Steps
that agree with the export on a few tokens therefore agree on any number. Where the export does
something that these cannot hold, the context ends.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ortserve.workers.faults import LoadError
from ortserve.workers.forms.rewrites import graphs
from ortserve.workers.ipc.tensors import Array, Tensors
from ortserve.workers.runners.generation import shapes
from ortserve.workers.runners.generation.export import LOGITS, Block, Export
from ortserve.workers.runners.generation.probe import Sizes, TensorProbe

SHORTEST = 11
# Exports hide a key by adding this or less.
HIDDEN = -1e4
_ROUNDING, _BIAS_ROUNDING = 1e-5, 1e-3
# A mask takes the square of its length. Past the first, it is read only as far as it may change.
# Where that lies past the second, the context ends before the change.
_WHOLE_MASK, _LONGEST_MASK = 2048, 8192


@dataclass
class Table:
    """A tensor that follows from the position alone."""

    # By position, along axis 0.
    values: Array
    # Where the export has the positions, in a tensor whose axis 0 is the rows.
    axis: int


@dataclass
class Masking:
    """What a block does to its scores before the softmax."""

    factor: float = 1.0
    # Their tanh is taken before the factor, as in Gemma 2.
    capped: bool = False
    # How many keys a query sees, its own included; None for all that came before.
    window: int | None = None
    # [heads, distance]: what is added for a key that far behind its query, as in T5 and ALiBi.
    bias: Array | None = None


class Positions:
    def __init__(self, model: onnx.ModelProto, source: Array | None, context: int) -> None:
        """The model's shapes must be detached. `context` falls as tables and maskings are read."""
        self._model, self._source, self.context = model, source, context
        self._export, self._varying = Export(model.graph), shapes.varying(model.graph)
        self._twins = shapes.first_twins(model.graph)
        self._maskings: dict[tuple[str, ...], Masking] = {}

    def tables(self, blocks: list[Block]) -> dict[str, Table]:
        """By the names of the tensors that they replace."""
        if any(name in self._varying for block in blocks for name in block.factors):
            raise LoadError("its attention is scaled by something that changes with the length")
        twins = {name: self._twins.get(name, name) for name in self._read_by_layers(blocks)}
        if not twins:
            return {}
        probe = TensorProbe(self._model, twins.values(), self._source)
        short, other = probe(Sizes(1, SHORTEST)), probe(Sizes(1, SHORTEST + 1))
        axes = {name: _position_axis(name, short[name], other[name]) for name in twins.values()}
        found = self._longest(probe, {name: at for name, at in axes.items() if at is not None})
        return {name: found[twin] for name, twin in twins.items() if twin in found}

    def _read_by_layers(self, blocks: list[Block]) -> list[str]:
        """What the layers read outside of attention that is neither fixed nor made of tokens."""
        inner = {b.result: [b.query] if b.cross else [b.query, b.key, b.value] for b in blocks}
        needed = {LOGITS}
        for node in reversed(self._model.graph.node):
            if any(name in needed and self._export.is_content(name) for name in node.output):
                needed.update(inner.get(node.output[0]) or graphs.reads(node))
        return sorted(name for name in needed & self._varying if not self._export.is_content(name))

    def _longest(self, probe: TensorProbe, axes: dict[str, int]) -> dict[str, Table]:
        """Some rotary scalings change every angle once a sequence passes a certain length."""

        def read(length: int) -> Tensors:
            seen = probe(Sizes(1, length))
            return {name: np.moveaxis(seen[name], axis, 0) for name, axis in axes.items()}

        good, tables = SHORTEST, read(SHORTEST)
        parted = False
        while good < self.context:
            length = (good + self.context + 1) // 2 if parted else min(2 * good, self.context)
            try:
                longer = read(length)
                same = all(
                    len(longer[name]) == length
                    and np.allclose(longer[name][:good], table, 0, _ROUNDING)
                    for name, table in tables.items()
                )
            except Exception:  # Past the end of a table. ONNX Runtime's errors have no common base.
                same = False
            if same:
                good, tables = length, longer
            else:
                self.context, parted = length - 1, True
        return {
            name: Table(values[:, 0] if axes[name] else values, axes[name] or 1)
            for name, values in tables.items()
        }

    def masking(self, block: Block) -> Masking:
        steps, flowing = [], block.scores
        for node in block.masking:
            if node.op_type in _ON_SCORES or node.op_type == "Tanh":
                sides = ["" if n == flowing else self._twins.get(n, n) for n in node.input]
                steps.append((node.op_type, *sides))
            flowing = node.output[0]
        key = tuple(map(repr, steps))
        if key not in self._maskings:
            self._maskings[key] = self._read_masking(steps)
        return self._maskings[key]

    def _read_masking(self, steps: list[tuple[str, ...]]) -> Masking:
        names = [name for _, *sides in steps for name in sides if name]
        if not names or any(map(self._export.is_content, names)):
            raise LoadError("its attention is not masked by the positions alone")
        probe = TensorProbe(self._model, names, self._source)
        numbers = self._numbers(names)
        self.context = min([self.context, *(n for n in numbers if n >= _LONGEST_MASK)])
        length = min(
            self.context, max([_WHOLE_MASK, *(n + 2 for n in numbers if n < self.context)])
        )
        masking, added = self._by_distance(steps, probe(Sizes(1, length)), length)
        seen = int(np.argmin(np.append(added.max(axis=0) > HIDDEN, False)))
        if np.abs(added[:, :seen]).max() > _BIAS_ROUNDING or (added[:, seen:] > HIDDEN).any():
            if length < self.context:
                length = self.context = min(self.context, _LONGEST_MASK)
                masking, added = self._by_distance(steps, probe(Sizes(1, length)), length)
            masking.bias = added
        elif seen < added.shape[1]:
            masking.window = seen
        return masking

    def _by_distance(
        self, steps: list[tuple[str, ...]], seen: Tensors, length: int
    ) -> tuple[Masking, Array]:
        """With what is added for each distance. The context ends where more than that counts."""
        masking, known = Masking(), np.zeros((1, 0), np.float32)
        for operator, *sides in steps:
            if operator == "Tanh":
                masking.capped = True
            elif operator in ("Mul", "Div"):
                factor = seen[max(sides)]
                if factor.size > 1 or max(sides) in self._varying:
                    raise LoadError("its attention is scaled by the position")
                masking.factor *= factor.item() ** (1 if operator == "Mul" else -1)
        for position in range(length):
            added = _added(steps, seen, position)
            if position and not np.allclose(added[:, :-1], known, _ROUNDING, _BIAS_ROUNDING):
                self.context = position
                break
            known = added
        return masking, known

    def _numbers(self, names: list[str]) -> set[int]:
        """The whole numbers and the sizes that these tensors are made from."""
        _, needed = graphs.needed_for(self._model.graph, names)
        numbers: set[int] = set()
        for name, tensor in graphs.constants(self._model.graph).items():
            if name in needed:
                numbers.update(tensor.dims)
                if tensor.data_type in (TensorProto.INT64, TensorProto.INT32):
                    numbers.update(map(abs, np.unique(numpy_helper.to_array(tensor)).tolist()))
        return numbers


_ON_SCORES: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Div": np.divide,
    "Max": np.maximum,
    "Where": np.where,
}


def _added(steps: list[tuple[str, ...]], seen: Tensors, position: int) -> Array:
    """[heads, distance]: what becomes of scores of zero, for the query at this position."""

    def row(name: str) -> Array:
        whole = np.atleast_2d(seen[name])
        own = whole[..., min(position, whole.shape[-2] - 1), : position + 1]
        return own.reshape(-1, own.shape[-1])

    scores = np.zeros((1, position + 1), np.float32)
    with np.errstate(over="ignore"):
        for operator, *sides in steps:
            if operator != "Tanh":
                scores = _ON_SCORES[operator](*(row(name) if name else scores for name in sides))
    # What is added to all keys alike changes no softmax.
    relative: Array = np.maximum(scores[:, ::-1] - scores[:, -1:], 2 * HIDDEN)
    return relative


def _position_axis(name: str, short: Array, longer: Array) -> int | None:
    """None for a shape, which a step works out for itself."""
    axes = [axis for axis, size in enumerate(short.shape) if size != longer.shape[axis]]
    if not axes and short.dtype.kind == "i" and short.ndim < 2:
        return None
    if len(axes) != 1 or short.shape[axes[0]] != SHORTEST or (axes[0] and len(short) > 1):
        raise LoadError(f"its layers read {name!r}, which does not follow from a token's position")
    return axes[0]
