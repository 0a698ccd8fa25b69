"""What every input format yields: windows of consecutive rows, by column."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import pyarrow as pa

from ortserve.workers.ipc.tensors import Array

# The column of a file whose rows are bare values.
BARE = "value"


@dataclass(frozen=True)
class Cells:
    """A CSV column: text that may stand for numbers."""

    texts: pa.Array
    # None where the file does not show which mark it uses.
    decimal: str | None


# A numpy array with rows along axis 0, an Arrow array, a list of JSON values, or Cells.
Column: TypeAlias = Array | pa.Array | list[Any] | Cells


@dataclass
class Window:
    # The number in the file of its first row, from 0.
    first: int
    count: int
    columns: dict[str, Column]
    # Why rows could not be read, by their place in the window. They still have a place.
    faults: dict[int, str] = field(default_factory=dict)
    # Where each row starts in a text file, from 1.
    lines: Sequence[int] = ()
    # Or else each row's own file.
    files: Sequence[str] = ()

    def locate(self, place: int) -> str:
        if self.files:
            return repr(self.files[place])
        line = f" (line {self.lines[place]})" if self.lines else ""
        return f"row {self.first + place}{line}"


@dataclass
class WindowLimit:
    """The size of the next window, which holds one row even if that is over `bytes`."""

    rows: int
    bytes: int

    def rows_of(self, row_bytes: int) -> int:
        return max(1, min(self.rows, self.bytes // max(1, row_bytes)))


class RowSource(Protocol):
    names: list[str]
    rows: int
    # How the file was understood, where the user should be told.
    notes: list[str]

    def read(self, span: range, names: Sequence[str], limit: WindowLimit) -> Iterator[Window]:
        """The rows of `span`. `limit` may change between windows."""


def fold(name: str) -> str:
    """A column's name without what people vary: letter case and the marks between words."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def values_of(column: Column) -> list[Any]:
    """One Python value, or array, for each row."""
    if isinstance(column, Cells):
        column = column.texts
    if isinstance(column, pa.Array):
        if pa.types.is_temporal(column.type) and not pa.types.is_interval(column.type):
            # Python's own types stop at microseconds.
            column = column.cast(pa.string())
        return list(column.to_pylist())
    if isinstance(column, list):
        return column
    if column.dtype.kind in "Mm":
        column = column.astype(str)
    return list(column.tolist() if column.ndim == 1 or column.dtype.kind == "U" else column)
