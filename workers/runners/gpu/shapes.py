"""A batch's shape as a row shape and a number of rows, and the steps that these are rounded up to.

Rows are added only where they are independent, and length only where padding is harmless.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from types import EllipsisType
from typing import NamedTuple, TypeAlias

import numpy as np

from ortserve.workers.ipc.tensors import DTYPES, Array, Shape, Tensors
from ortserve.workers.ipc.traits import ModelTraits
from ortserve.workers.runner import BatchItem

ROWS, LENGTH = -1, -2
SHORTEST = 16
# Without a known position table, no row is lengthened beyond this.
LONGEST = 512
_REMEMBERED = 4096

# Each input's dimensions: sizes, ROWS (only first) and LENGTH (at most once).
Dimensions: TypeAlias = tuple[tuple[int, ...], ...]


class Unbindable(Exception):
    """The model has to be served by `run()`. The text says why."""


class RowShape(NamedTuple):
    """All that a bucket fixes but its rows."""

    dimensions: Dimensions
    # 1 where the model is not padded.
    length: int
    # Attention gets each row's length in place of its mask.
    by_length: bool = False


class BatchShape(NamedTuple):
    row: RowShape
    rows: int
    # Its longest request may be lengthened too.
    extensible: bool


class TensorTemplate:
    """A tensor's shape as a function of rows and length."""

    def __init__(self, name: str, datatype: str, dimensions: tuple[int, ...]) -> None:
        self.name = name
        self.datatype = datatype
        self.dimensions = dimensions
        self.dtype = DTYPES[datatype]
        # Every request asks these, and a small batch takes a GPU less than Python takes to answer.
        self.shape = lru_cache(_REMEMBERED)(self._shape)
        self.size = lru_cache(_REMEMBERED)(self._size)
        self.width = lru_cache(_REMEMBERED)(self._width)
        self.place = lru_cache(_REMEMBERED)(self._place)

    def _shape(self, rows: int, length: int) -> Shape:
        return tuple(rows if n == ROWS else length if n == LENGTH else n for n in self.dimensions)

    def _size(self, rows: int, length: int) -> int:
        return math.prod(self._shape(rows, length)) * self.dtype.itemsize

    def _width(self, length: int) -> int:
        """The bytes that stay together when a row is padded: from the length axis on."""
        if LENGTH not in self.dimensions:
            return self.size(1, 1)
        inner = self.dimensions[self.dimensions.index(LENGTH) + 1 :]
        return length * math.prod(inner) * self.dtype.itemsize

    def _place(self, first_row: int, rows: int, length: int) -> tuple[slice, ...] | EllipsisType:
        """Where one request lies in its batch's tensor, as an index that gives a view."""
        where = {ROWS: slice(first_row, first_row + rows), LENGTH: slice(length)}
        return tuple(where.get(n, slice(None)) for n in self.dimensions) or ...


class Shapes:
    """Reads one model's requests."""

    def __init__(self, traits: ModelTraits) -> None:
        """Raises Unbindable."""
        self.traits = traits
        self.specs = [spec for spec in traits.inputs if not spec.optional]
        self.padding = traits.padding
        # Whether the session can take lengths for a mask, and does so in its buckets.
        self.takes_lengths = False
        self.template = lru_cache(_REMEMBERED)(TensorTemplate)
        self._of_arrays = lru_cache(_REMEMBERED)(self._read_arrays)
        self._check()

    def read(self, items: Sequence[BatchItem]) -> tuple[BatchShape, list[tuple[int, int]]] | None:
        """The batch's shape, and each item's rows and length. None if no bucket could hold it."""
        extents, dimensions, rows, longest = [], None, 0, 0
        for item in items:
            found = self._of_arrays(
                *[(name, a.shape, a.dtype, a.flags.c_contiguous) for name, a in item.inputs.items()]
            )
            if found is None or (dimensions is not None and found[0] != dimensions):
                return None
            dimensions, extent = found
            extents.append(extent)
            rows += extent[0]
            if extent[1] > longest:
                longest = extent[1]
        if dimensions is None or (rows > 1 and not self.traits.independent_rows):
            return None
        extensible = by_length = False
        if padding := self.padding:
            pairs = zip(items, extents, strict=True)
            fixed = {length for item, (_, length) in pairs if not padding.suits(item.inputs)}
            if fixed - {longest}:
                return None
            extensible = not fixed
            by_length = self.takes_lengths and all(map(self._suits_lengths, items))
        return BatchShape(RowShape(dimensions, longest, by_length), rows, extensible), extents

    def row_shape(self, shapes: dict[str, Shape]) -> RowShape | None:
        """Of a request with these shapes, all masks set."""
        specs = [spec for spec in self.specs if spec.name in shapes]
        found = self._read_arrays(
            *((s.name, shapes[s.name], DTYPES[s.datatype], True) for s in specs)
        )
        return found and RowShape(found[0], found[1][1], self.takes_lengths)

    def inputs(self, row: RowShape) -> list[TensorTemplate]:
        pairs = zip(self.specs, row.dimensions, strict=True)
        return [self.template(spec.name, spec.datatype, dimensions) for spec, dimensions in pairs]

    def outputs(self, seen: Tensors, row: RowShape, rows: int) -> list[TensorTemplate]:
        """From the outputs of an ordinary run at that shape. Raises Unbindable."""
        templates = []
        for spec in self.traits.outputs:
            dimensions = list(seen[spec.name].shape)
            free = dict.fromkeys(self._length_axes(spec.name), LENGTH)
            free |= {0: ROWS} if self.traits.independent_rows else {}
            for axis, kind in free.items():
                if dimensions[axis : axis + 1] != [rows if kind == ROWS else row.length]:
                    raise Unbindable(f"output {spec.name!r} does not follow the rows and length")
                dimensions[axis] = kind
            if 0 in dimensions:
                raise Unbindable(f"output {spec.name!r} is empty")
            templates.append(self.template(spec.name, spec.datatype, tuple(dimensions)))
        return templates

    def measure(self, row: RowShape) -> int:
        """The length that the scheduler knows such rows by."""
        return self.traits.measure({t.name: t.shape(1, row.length) for t in self.inputs(row)})[1]

    def longest(self) -> int:
        return self.traits.max_length or LONGEST

    def _length_axes(self, output: str) -> tuple[int, ...]:
        return self.padding.output_axes.get(output, ()) if self.padding else ()

    def _suits_lengths(self, item: BatchItem) -> bool:
        """Its kernels give other values at masked positions, so none of those may be asked for."""
        assert self.padding
        mask = item.inputs[self.padding.mask]
        if mask.tobytes() == _ones(mask.size, mask.dtype):
            return True
        return not any(map(self._length_axes, item.wanted)) and _is_right_padded(mask)

    def _read_arrays(
        self, *arrays: tuple[str, Shape, object, bool]
    ) -> tuple[Dimensions, tuple[int, int]] | None:
        """Copies go by address, so this is all that keeps them within their buffers."""
        given = {name: (shape, dtype, contiguous) for name, shape, dtype, contiguous in arrays}
        if given.keys() != {spec.name for spec in self.specs}:
            return None
        sizes: dict[int, int] = {}
        dimensions = []
        for spec in self.specs:
            shape, dtype, contiguous = given[spec.name]
            if dtype != DTYPES[spec.datatype] or not contiguous or 0 in shape:
                return None
            free = {0: ROWS} if self.traits.independent_rows else {}
            if self.padding and spec.name in self.padding.input_axes:
                free[self.padding.input_axes[spec.name]] = LENGTH
            for axis, kind in free.items():
                if axis >= len(shape) or sizes.setdefault(kind, shape[axis]) != shape[axis]:
                    return None
            dimensions.append(tuple(free.get(axis, size) for axis, size in enumerate(shape)))
        return tuple(dimensions), (sizes.get(ROWS, 1), sizes.get(LENGTH, 1))

    def _check(self) -> None:
        traits = self.traits
        if not self.specs:
            raise Unbindable("it has no inputs")
        if traits.value_dependent:
            raise Unbindable("its inputs' values set the sizes of its tensors")
        if traits.sampled:
            raise Unbindable("it needs real inputs, so its buckets cannot be checked")
        for spec in (*self.specs, *traits.outputs):
            if spec.datatype == "BYTES" or spec.classes is not None:
                raise Unbindable(f"{spec.name!r} is not a tensor of numbers")
        names = [spec.name for spec in self.specs]
        if traits.independent_rows and (shared := set(names) & set(traits.shared_inputs)):
            raise Unbindable(f"input {min(shared)!r} is a setting that a whole batch shares")
        if self.padding and self.padding.mask not in names:
            raise Unbindable(f"its mask {self.padding.mask!r} is optional")
        for spec in traits.outputs:
            if len(self._length_axes(spec.name)) > 1:
                raise Unbindable(
                    f"output {spec.name!r} cannot be cut into requests by plain copies"
                )


def cut(arrays: Tensors, tensors: Sequence[TensorTemplate], row: int, length: int) -> Tensors:
    """A copy of one row, without its padding."""
    return {t.name: arrays[t.name][t.place(row, 1, length)].copy() for t in tensors}


def step_up(size: int, *, coarse: bool = False) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12 and so on; if coarse, the next power of two."""
    power = 1 << (size - 1).bit_length()
    return power if coarse or 4 * size > 3 * power else 3 * power // 4


@lru_cache(_REMEMBERED)
def _ones(size: int, dtype: np.dtype[np.generic]) -> bytes:
    return np.ones(size, dtype).tobytes()


def _is_right_padded(mask: Array) -> bool:
    lengths = np.count_nonzero(mask, axis=1)
    return bool(lengths.all() and (mask == (np.arange(mask.shape[1]) < lengths[:, None])).all())
