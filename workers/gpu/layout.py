"""A model's tensors as functions of a batch's rows and length, and the buckets to round these to.

Rows are added only where they are independent, and length only where padding is harmless.
"""

import math
from functools import lru_cache
from types import EllipsisType
from typing import TypeAlias

from workers.findings import Findings, TensorSpec
from workers.runner import OutputLayout
from workers.tensors import DTYPES, Shape, Tensors

# A batch's rows and length. Each is 1 where the model has no such axis.
Extent: TypeAlias = tuple[int, int]

ROWS, LENGTH = -1, -2
# One set of device buffers, of which a model has two.
_MOST_BYTES = 256 << 20
# Beyond this many rows x length the kernels outlast their launches, and a graph gains little.
_MOST_BUCKET_UNITS = 8192
_MOST_PADDED_ROWS = 256
_SHORTEST, _LONGEST = 16, 512
_REMEMBERED = 4096


class Unbindable(Exception):
    """The model has to be served by `run()`. The text says why."""


class Template:
    def __init__(self, name: str, datatype: str, dimensions: tuple[int, ...]) -> None:
        """Dimensions are sizes, ROWS (only first) and LENGTH (at most once)."""
        self.name = name
        self.datatype = datatype
        self.dimensions = dimensions
        self.dtype = DTYPES[datatype]
        # Every request asks these, and a small batch takes a GPU less than Python takes to answer.
        self.shape = lru_cache(_REMEMBERED)(self._shape)
        self.size = lru_cache(_REMEMBERED)(self._size)
        self.place = lru_cache(_REMEMBERED)(self._place)

    def _shape(self, rows: int, length: int) -> Shape:
        return tuple(rows if n == ROWS else length if n == LENGTH else n for n in self.dimensions)

    def _size(self, rows: int, length: int) -> int:
        return math.prod(self._shape(rows, length)) * self.dtype.itemsize

    def width(self, length: int) -> int:
        """The bytes that stay together when a row is padded: from the length axis on."""
        if LENGTH not in self.dimensions:
            return self.size(1, 1)
        inner = self.dimensions[self.dimensions.index(LENGTH) + 1 :]
        return length * math.prod(inner) * self.dtype.itemsize

    def _place(self, first_row: int, rows: int, length: int) -> tuple[slice, ...] | EllipsisType:
        """Where one request lies in its batch's tensor, as an index that gives a view."""
        where = {ROWS: slice(first_row, first_row + rows), LENGTH: slice(length)}
        return tuple(where.get(n, slice(None)) for n in self.dimensions) or ...


class Layout:
    def __init__(self, findings: Findings) -> None:
        """Raises Unbindable."""
        self._findings = findings
        required = [spec for spec in findings.inputs if not spec.optional]
        if not required:
            raise Unbindable("it has no inputs")
        if findings.steered:
            raise Unbindable("its inputs' values set the sizes of its tensors")
        if findings.sampled:
            raise Unbindable("it needs real inputs, so its buckets cannot be checked")
        self.inputs = {spec.name: self._input(spec) for spec in required}
        self.outputs = {spec.name: self._output(spec) for spec in findings.outputs}
        self.tensors = [*self.inputs.values(), *self.outputs.values()]
        self.padding = findings.padding
        self.answer = lru_cache(_REMEMBERED)(self._answer)
        self._remembered_extent = lru_cache(_REMEMBERED)(self._extent)
        # The input that a request's rows and length are read from.
        self._leader = self.padding.mask if self.padding else required[0].name
        if self._leader not in self.inputs:
            raise Unbindable(f"its mask {self._leader!r} is optional")
        self.has_rows = findings.independent_rows
        # The most rows x length that the buffers hold.
        self.capacity = min(
            findings.max_units if self.has_rows or self.padding else 1,
            _MOST_BYTES // sum(tensor.size(1, 1) for tensor in self.tensors),
        )
        if not self.capacity:
            raise Unbindable(f"its tensors take over {_MOST_BYTES >> 20} MiB for one row")

    def buckets(self) -> list[Extent]:
        """The shapes to prepare ahead, smallest first."""
        units = min(self.capacity, _MOST_BUCKET_UNITS)
        most_rows = units if self.has_rows else 1
        lengths = [1]
        if self.padding:
            most_rows = min(most_rows, _MOST_PADDED_ROWS)
            longest = min(self._findings.max_length or _LONGEST, units)
            lengths = _ladder(min(_SHORTEST, longest), longest)
        extents = [(r, n) for r in _ladder(1, most_rows) for n in lengths if r * n <= units]
        return sorted(extents, key=math.prod)

    def extent(self, inputs: Tensors) -> Extent | None:
        """A request's rows and length; None unless its arrays are exactly what these imply.

        Copies go by address, so this is all that keeps them within their buffers.
        """
        arrays = [(name, a.shape, a.dtype, a.flags.c_contiguous) for name, a in inputs.items()]
        return self._remembered_extent(*arrays)

    def _extent(self, *arrays: tuple[str, Shape, object, bool]) -> Extent | None:
        shapes = {name: shape for name, shape, _, _ in arrays}
        if shapes.keys() != self.inputs.keys():
            return None
        shape = shapes[self._leader]
        if len(shape) != len(self.inputs[self._leader].dimensions):
            return None
        rows = shape[0] if self.has_rows else 1
        length = shape[self.padding.input_axes[self._leader]] if self.padding else 1
        for name, shape, dtype, contiguous in arrays:
            tensor = self.inputs[name]
            if shape != tensor.shape(rows, length) or dtype != tensor.dtype or not contiguous:
                return None
        return (rows, length) if rows and length else None

    def _answer(self, rows: int, length: int, *wanted: str) -> OutputLayout:
        tensors = (self.outputs[name] for name in wanted)
        return tuple((t.name, t.datatype, t.shape(rows, length)) for t in tensors)

    def _input(self, spec: TensorSpec) -> Template:
        findings = self._findings
        if spec.shape is None:
            raise Unbindable(f"the rank of input {spec.name!r} is unknown")
        if findings.independent_rows and spec.name in findings.shared_inputs:
            raise Unbindable(f"input {spec.name!r} is a setting that a whole batch shares")
        free = {0: ROWS} if findings.independent_rows else {}
        if findings.padding and spec.name in findings.padding.input_axes:
            free[findings.padding.input_axes[spec.name]] = LENGTH
        dimensions = []
        for axis, size in enumerate(spec.shape):
            if axis not in free and not isinstance(size, int):
                raise Unbindable(f"axis {axis} of input {spec.name!r} varies and cannot be padded")
            dimensions.append(free[axis] if axis in free else int(size or 0))
        return self._template(spec, dimensions)

    def _output(self, spec: TensorSpec) -> Template:
        findings = self._findings
        rule = findings.output_shapes.get(spec.name)
        if rule is None or not all(isinstance(n, int) or n[0] in self.inputs for n in rule):
            raise Unbindable(f"the shape of output {spec.name!r} does not follow from the inputs'")
        dimensions = [n if isinstance(n, int) else self.inputs[n[0]].dimensions[n[1]] for n in rule]
        trimmed = findings.padding.output_axes.get(spec.name, ()) if findings.padding else ()
        lengths = tuple(axis for axis, n in enumerate(dimensions) if n == LENGTH)
        rows = [axis for axis, n in enumerate(dimensions) if n == ROWS]
        if len(lengths) > 1 or lengths != trimmed or rows != [0] * findings.independent_rows:
            raise Unbindable(f"output {spec.name!r} cannot be cut into requests by plain copies")
        return self._template(spec, dimensions)

    def _template(self, spec: TensorSpec, dimensions: list[int]) -> Template:
        if spec.datatype == "BYTES" or spec.classes is not None or 0 in dimensions:
            raise Unbindable(f"{spec.name!r} is not a tensor of numbers")
        return Template(spec.name, spec.datatype, tuple(dimensions))


def _ladder(first: int, last: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on: no step more than doubles, and most add a half or a third."""
    steps = {step << shift for shift in range(last.bit_length()) for step in (1, 3)}
    return sorted({step for step in steps if first <= step < last} | {last})
