"""Decides which of a file's columns feed which of a model's inputs, or says why it cannot."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ortserve.app.bulk.inputs.window import (
    BARE,
    Cells,
    Column,
    RowSource,
    WindowLimit,
    fold,
    values_of,
)
from ortserve.app.bulk.job import BulkJob
from ortserve.app.bulk.numerals import is_meant_as_number
from ortserve.app.errors import UserError
from ortserve.app.protocol.wording import listed

TEXT_NAMES = ("text", "input", "sentence")
# Numbers, but never a model's features.
_BOOKKEEPING = re.compile(r"id|index|row|row_id|unnamed:?_\d+|_index_level_\d+_|")
_SAMPLE = WindowLimit(rows=100, bytes=1 << 20)


class Columns:
    def __init__(self, source: RowSource, job: BulkJob) -> None:
        self._source, self._job = source, job
        self._is_csv = job.input_format in (".csv", ".tsv")
        # By the name that the user gave, which is the one written.
        self.kept = {name: self.require(name, "--keep") for name in job.keep}
        self.chosen = [self.require(name, "--columns") for name in job.columns]

    def find(self, name: str) -> str | None:
        if name in self._source.names:
            return name
        alike = [column for column in self._source.names if fold(column) == fold(name)]
        if len(alike) > 1:
            raise UserError(f"{name!r} could be any of the columns {listed(alike)}")
        return alike[0] if alike else None

    def require(self, name: str, purpose: str) -> str:
        if column := self.find(name):
            return column
        if not self._source.names:
            # An empty file lacks nothing.
            return name
        raise self._problem(f"{purpose} needs a column {name!r}")

    def by_name(self, required: Iterable[str], optional: Iterable[str]) -> dict[str, str]:
        if self.chosen:
            raise UserError("--columns is for a model with one input; these columns go by name")
        found = {name: self.require(name, "the model") for name in required}
        return found | {name: column for name in optional if (column := self.find(name))}

    def for_text(self, names: Sequence[str]) -> str:
        """The one column of text."""
        if len(self.chosen) > 1:
            raise UserError("the model takes one column of text, and --columns names several")
        if named := self.chosen or [column for n in names if (column := self.find(n))]:
            return named[0]
        if not self._source.rows:
            return names[0]
        sample = self._sample()
        texts = [name for name in self._free() if _kind(sample[name]) == "text"]
        # In a CSV file with no header, the first text would pass for the column's name.
        doubtful = self._is_csv and self._job.header_line is None and not self.kept
        if len(texts) == 1 and not (doubtful and self._source.names == self._free()):
            return texts[0]
        raise self._problem(f"name the column of text {names[0]!r}, or choose it with --columns")

    def for_numbers(self, name: str, width: int | None) -> list[str]:
        """One column that holds whole rows of the input, or one for each of its `width` values."""
        if self.chosen:
            if width not in (None, len(self.chosen)) and len(self.chosen) > 1:
                raise UserError(f"{name!r} takes {width} values; --columns has {len(self.chosen)}")
            return self.chosen
        if column := self.find(name) or (self._source.names == [BARE] and BARE):
            return [column]
        if not self._source.rows:
            return [name]
        sample, free = self._sample(), self._free()
        kinds = {column: _kind(sample[column]) for column in free}
        if len(arrays := [column for column in free if kinds[column] == "array"]) == 1:
            return arrays
        # A column with no values so far may well be numeric.
        numeric = [column for column in free if kinds[column] in ("number", None)]
        if numeric and width in (None, len(numeric)) and not arrays:
            return _in_sequence(numeric)
        raise self._problem(
            f"{name!r} takes {width or 'some'} numbers a row. Name a column of arrays {name!r},"
            f" or list the columns with --columns. Not counting ids and --keep, {len(numeric)}"
            f" are numeric ({listed(numeric)})"
        )

    def holds_numbers(self, column: str) -> bool:
        return bool(self._source.rows) and _kind(self._sample()[column]) in ("number", "array")

    def _free(self) -> list[str]:
        names = (name for name in self._source.names if name not in self.kept.values())
        return [name for name in names if not _BOOKKEEPING.fullmatch(fold(name))]

    def _sample(self) -> dict[str, Column]:
        """Always from the start of the file, so that every shard and rerun decides alike."""
        return next(
            self._source.read(range(self._source.rows), self._source.names, _SAMPLE)
        ).columns

    def _problem(self, text: str) -> UserError:
        advice = ""
        if self._is_csv:
            advice = ". If those are not its columns, see --header-line and --delimiter"
        return UserError(f"{text}. {self._job.input} has {listed(self._source.names)}{advice}")


def _in_sequence(columns: list[str]) -> list[str]:
    """Refuses f2, f0, f1: the file's order and the names' order cannot both be meant."""
    matches = [re.fullmatch(r"(\D*)(\d{1,9})", fold(column)) for column in columns]
    numbers = [int(match[2]) for match in matches if match]
    one_series = all(matches) and len({match[1] for match in matches if match}) == 1
    if one_series and numbers != sorted(numbers):
        raise UserError(
            f"the columns {listed(columns)} are not in the order of their numbers."
            " Give the model's order with --columns"
        )
    return columns


def _kind(column: Column) -> str | None:
    """What most of a column's values are."""
    kinds = [kind for value in values_of(column) if (kind := _kind_of(value, column))]
    return max(("number", "array", "text", "other"), key=kinds.count) if kinds else None


def _kind_of(value: Any, column: Column) -> str | None:
    if isinstance(value, str):
        word = value.strip().lower()
        if word in ("", "na", "n/a", "null", "#n/a"):
            return None
        if is_meant_as_number(word):
            return "number"
        return "array" if isinstance(column, Cells) and word[0] + word[-1] == "[]" else "text"
    if isinstance(value, list | np.ndarray):
        return "array"
    return None if value is None else "number" if hasattr(value, "__float__") else "other"
