"""NumPy files. Axis 0 counts rows; an array's name in an .npz, or a field's, names a column."""

import contextlib
import math
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ortserve.app.bulk.inputs.window import BARE, Column, Window, WindowLimit
from ortserve.workers.ipc.tensors import Array


class Stored:
    """One array in the .npy format, read a run of rows at a time."""

    def __init__(self, file: IO[bytes]) -> None:
        old = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0(file) if old else npy.read_array_header_2_0(file)
        self.shape, self.by_column, self.dtype = header
        if self.dtype.hasobject:
            raise ValueError("it holds pickled Python objects; save numbers or fixed-width text")
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self.offset = file.tell()
        self._file = file
        self._whole: Array | None = None

    def rows(self, first: int, count: int) -> Array:
        if self.shape and not self.by_column:
            self._file.seek(self.offset + first * self.row_bytes)
            return self._next(count * self.row_bytes).reshape(count, *self.shape[1:])
        if self._whole is None:
            size = math.prod(self.shape) * self.dtype.itemsize
            self._whole = self._next(size).reshape(self.shape, order="F")
        # A scalar holds for every row.
        return self._whole[first : first + count] if self.shape else np.full(count, self._whole)

    def _next(self, size: int) -> Array:
        data = self._file.read(size)
        if len(data) < size:
            raise ValueError("it is cut short")
        return np.frombuffer(data, self.dtype)


class NpyFile:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            stored = Stored(file)
        if not stored.shape:
            raise ValueError("it holds one value, and no rows")
        self.rows = stored.shape[0]
        if path.stat().st_size < stored.offset + self.rows * stored.row_bytes:
            raise ValueError(f"it is too short for the {self.rows} rows that its header declares")
        self.names = list(stored.dtype.names or [BARE])
        self.notes: list[str] = []
        self._path = path

    def read(self, span: range, names: Sequence[str], limit: WindowLimit) -> Iterator[Window]:
        with self._path.open("rb") as file:
            stored = Stored(file)
            for first, count in _steps(span, limit, stored.row_bytes):
                if stored.by_column:
                    # Mapped afresh each time, so that pages already read leave the process.
                    rows = np.array(np.load(self._path, mmap_mode="r")[first : first + count])
                else:
                    rows = stored.rows(first, count)
                yield Window(
                    first,
                    count,
                    {n: _decoded(rows[n] if rows.dtype.names else rows) for n in names},
                )


class NpzFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open() as arrays:
            lengths = {name: array.shape[0] for name, array in arrays.items() if array.shape}
            self.names = list(arrays)
        if len(set(lengths.values())) != 1:
            found = ", ".join(f"{name!r} has {rows}" for name, rows in lengths.items())
            raise ValueError(f"its arrays must have one number of rows: {found or 'it has none'}")
        self.rows = max(lengths.values())
        self.notes: list[str] = []

    def read(self, span: range, names: Sequence[str], limit: WindowLimit) -> Iterator[Window]:
        with self._open() as arrays:
            for first, count in _steps(span, limit, sum(arrays[n].row_bytes for n in names)):
                columns: dict[str, Column] = {
                    n: _decoded(arrays[n].rows(first, count)) for n in names
                }
                yield Window(first, count, columns)

    @contextlib.contextmanager
    def _open(self) -> Iterator[dict[str, Stored]]:
        with zipfile.ZipFile(self._path) as archive, contextlib.ExitStack() as stack:
            yield {
                member.removesuffix(".npy"): Stored(stack.enter_context(archive.open(member)))
                for member in archive.namelist()
                if member.endswith(".npy")
            }


def _decoded(array: Array) -> Array:
    return np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array


def _steps(span: range, limit: WindowLimit, row_bytes: int) -> Iterator[tuple[int, int]]:
    first = span.start
    while first < span.stop:
        count = min(limit.rows_of(row_bytes), span.stop - first)
        yield first, count
        first += count
