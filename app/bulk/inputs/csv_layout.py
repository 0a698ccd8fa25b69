"""Finds a CSV file's delimiter, header and decimal mark from its first lines, or asks for them."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import NamedTuple

from ortserve.app.bulk.inputs.text import open_text
from ortserve.app.bulk.inputs.window import fold
from ortserve.app.bulk.job import BulkJob
from ortserve.app.bulk.numerals import decimal_mark_of, is_meant_as_number, is_numeral
from ortserve.app.errors import UserError

_SAMPLE_LINES = 200
_TITLE_LINES = 20
_NO_DELIMITER = "\x1f"
UNNAMED = "unnamed "
_ARRAY = re.compile(r'\[\s*[-\d\["].*\]', re.DOTALL)

csv.field_size_limit(1 << 26)


class _Line(NamedTuple):
    first: int
    last: int
    cells: list[str]


@dataclass(frozen=True)
class CsvLayout:
    delimiter: str
    decimal: str | None
    names: list[str]
    # The lines before the first row: the header, and any title.
    lines_above: int
    notes: list[str]


def find_layout(job: BulkJob, expected: Collection[str]) -> CsvLayout:
    if job.decimal not in (None, ".", ","):
        raise UserError(f"--decimal takes '.' or ','; got {job.decimal!r}")
    start = max(1, job.header_line or 0)
    with open_text(job) as file:
        sample = list(islice(file, start - 1, start - 1 + _SAMPLE_LINES))
    if sample and "\0" in sample[0]:
        raise UnicodeError("it holds NUL bytes")
    wanted = set(map(fold, expected))
    delimiter = _delimiter(job, sample, wanted)
    lines = _split(sample, delimiter, start)
    if job.header_line and (not lines or lines[0].first != start):
        raise UserError(f"--header-line is {start}, and {job.input} has no names on that line")
    if not lines:
        return CsvLayout(delimiter, ".", [], 0, [])
    if job.header_line == 0:
        header = _Line(0, 0, [str(n + 1) for n in range(_width(lines))])
    else:
        header = lines[0] if job.header_line else _header(job, lines, wanted)
    notes = []
    if lines[0].first < header.first:
        notes.append(f"line {header.first} is the header; the lines above it are skipped")
    if len(header.cells) == 1 and job.delimiter is None:
        # With one column there is no delimiter, so a comma in a cell needs no quotes.
        delimiter, lines = _NO_DELIMITER, _split(sample, _NO_DELIMITER, start)
    cells = (cell for line in lines if line.first > header.last for cell in line.cells)
    decimal = job.decimal or ("." if delimiter == "," else decimal_mark_of(cells))
    if delimiter == _NO_DELIMITER:
        decimal = decimal or "."
    return CsvLayout(delimiter, decimal, _names(job, header), header.last, notes)


def _split(sample: Sequence[str], delimiter: str, start: int = 1) -> list[_Line]:
    reader = csv.reader(sample, delimiter=delimiter, skipinitialspace=True)
    lines, first = [], start
    for cells in reader:
        if any(stripped := [cell.strip() for cell in cells]):
            lines.append(_Line(first, start + reader.line_num - 1, stripped))
        first = start + reader.line_num
    return lines


def _width(lines: Sequence[_Line]) -> int:
    counts = Counter(len(line.cells) for line in lines)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _delimiter(job: BulkJob, sample: Sequence[str], wanted: set[str]) -> str:
    if job.delimiter is not None:
        delimiter = "\t" if job.delimiter in ("tab", "\\t") else job.delimiter
        if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n':
            raise UserError(f"--delimiter takes one character, or 'tab'; got {job.delimiter!r}")
        return delimiter
    if sample and (stated := re.fullmatch(r'"?sep=([,;\t|])"?[\r\n]*', sample[0])):
        return stated[1]

    def fit(delimiter: str) -> tuple[bool, int, int]:
        lines = _split(sample, delimiter)
        width = _width(lines)
        even = [line for line in lines if len(line.cells) == width]
        # Decimal commas split the rows evenly too, but never the header.
        named = width > 1 and not any(map(is_numeral, even[0].cells))
        known = sum(fold(cell) in wanted for cell in even[0].cells) if named else 0
        return named, known, len(even) if width > 1 else 0

    # The first of equals wins, and commas are the likeliest to be part of a cell.
    best = max("\t;|,", key=fit)
    usual = "\t" if job.input_format == ".tsv" else ","
    top = _split(sample[:1], best)
    lone_name = bool(top) and len(top[0].cells) == 1 and fold(top[0].cells[0]) in wanted
    return best if fit(best)[2] and not lone_name else usual


def _header(job: BulkJob, lines: Sequence[_Line], wanted: set[str]) -> _Line:
    def known(line: _Line) -> bool:
        return any(fold(cell) in wanted for cell in line.cells)

    def wordy(line: _Line) -> bool:
        return not any(is_meant_as_number(cell) or _ARRAY.fullmatch(cell) for cell in line.cells)

    top = lines[:_TITLE_LINES]
    # A spreadsheet pads a title with empty cells, to the width of the table.
    usual = Counter(sum(map(bool, line.cells)) for line in lines)
    filled = max(usual, key=lambda count: (usual[count], count))
    full = [line for line in top if sum(map(bool, line.cells)) >= max(min(filled, 2), filled - 1)]
    if known(top[0]) and wordy(top[0]):
        # A title may hold a column's name too, and then says little about the delimiter.
        for line in top[1:3]:
            cells = [part for cell in line.cells for part in re.split("[,;|\t]", cell)]
            rival = line._replace(cells=cells)
            if line.cells != top[0].cells and known(rival) and wordy(rival):
                raise _unclear(job, top[0], line)
        return top[0]
    full = [line for line in full if len(line.cells) == _width(lines)] or full or [top[0]]
    candidates = list(takewhile(wordy, full))
    if not candidates:
        raise UserError(
            f"line {full[0].first} of {job.input} holds numbers where column names were expected."
            " Pass --header-line 0 if the file has no header, or the number of the header's line"
        )
    header = next(filter(known, candidates), candidates[0])
    above = [line for line in top if line.first < header.first]
    # In a single column, nothing but a gap tells a title and a header from a header and a row.
    unclear = above and len(header.cells) == 1 and above[-1].last + 1 == header.first
    if unclear or any(2 * sum(map(is_numeral, line.cells)) > len(line.cells) for line in above):
        raise _unclear(job, top[0], header)
    return header


def _unclear(job: BulkJob, one: _Line, other: _Line) -> UserError:
    return UserError(
        f"the header of {job.input} could be line {one.first} or line {other.first}."
        " Say which with --header-line"
    )


def _names(job: BulkJob, header: _Line) -> list[str]:
    names = [cell or f"{UNNAMED}{number}" for number, cell in enumerate(header.cells, 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(
            f"the header of {job.input} (line {header.first}) has more than one column"
            f" named {repeated[0]!r}"
        )
    return names
