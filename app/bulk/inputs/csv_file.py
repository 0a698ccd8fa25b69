"""CSV input. Records are cut here, so that each has a line number; Arrow splits their cells."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice

import pyarrow as pa
import pyarrow.csv

from ortserve.app.bulk.inputs.csv_layout import UNNAMED, find_layout
from ortserve.app.bulk.inputs.text import TextRecord, open_text, runs_of
from ortserve.app.bulk.inputs.window import Cells, Column, Window, WindowLimit
from ortserve.app.bulk.job import BulkJob
from ortserve.app.bulk.numerals import is_numeral

_TOTAL = re.compile(r"\W*((grand |sub)?totals?|sum|summe|gesamt):?\"?[,;|\t]", re.IGNORECASE)


class CsvFile:
    def __init__(self, job: BulkJob, expected: Collection[str]) -> None:
        self._job = job
        self._layout = find_layout(job, expected)
        self.names = self._layout.names
        self.notes = list(self._layout.notes)
        # Where files were joined end to end, a header turns up among the rows.
        self._telling_header = len(self.names) > 1 and not all(map(is_numeral, self.names))
        self._empty_lines = 0
        self._first_long_row: range | None = None
        last = deque(enumerate(self._records(), 1), maxlen=1)
        self.rows = last[0][0] if last else 0
        if last and _TOTAL.match(last[0][1].text):
            line = last[0][1].line
            self.notes.append(f"warning: line {line} looks like a total, and is answered as a row")
        if self._empty_lines:
            self.notes.append(f"lines with no values are not rows: {self._empty_lines} skipped")
        if lines := self._first_long_row:
            # Two stray quotes look the same, and swallow the rows between them.
            self.notes.append(
                f"quotes join lines {lines[0]} to {lines[-1]} into one row, and may join others"
            )

    def read(self, span: range, names: Sequence[str], limit: WindowLimit) -> Iterator[Window]:
        delimiter = self._layout.delimiter
        blank = delimiter.join(['""'] * len(self.names))
        for first, run in runs_of(self._records(), span, limit):
            # Arrow drops a byte-order mark at the very start, which here would be a cell's.
            data = "\n".join(["", *(blank if r.fault else r.text for r in run), ""]).encode()
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    column_names=self.names, use_threads=False, block_size=len(data) + 1
                ),
                pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()), include_columns=names
                ),
            )
            columns: dict[str, Column] = {
                name: Cells(table[name].combine_chunks(), self._layout.decimal) for name in names
            }
            faults = {place: record.fault for place, record in enumerate(run) if record.fault}
            yield Window(first, len(run), columns, faults, [record.line for record in run])

    def _records(self) -> Iterator[TextRecord]:
        """Each row as text that has the header's number of cells, or with its fault."""
        delimiter, number = self._layout.delimiter, self._layout.lines_above
        width, padding = len(self.names), f"{delimiter} \t\r\n"
        # Where every number may be missing, a line of empty cells is a row.
        if may_be_empty := self._job.empty_as_nan:
            padding = padding.replace(delimiter, "")
        header = delimiter.join("" if name.startswith(UNNAMED) else name for name in self.names)
        with open_text(self._job) as file:
            for line in islice(file, number, None):
                number += 1
                text = line.rstrip("\r\n")
                if not text.lstrip(padding):
                    self._empty_lines += 1
                elif _is_plain(text, delimiter) and text.count(delimiter) == width - 1:
                    repeated = self._telling_header and text.lstrip("\ufeff") == header
                    yield TextRecord(number, text, "it repeats the header" if repeated else None)
                else:
                    cells, lines = self._cells(chain([line], file), number)
                    if width == 1 or may_be_empty or any(cells):
                        yield self._record(number, cells)
                    else:
                        self._empty_lines += 1
                    if lines > 1 and not self._first_long_row:
                        self._first_long_row = range(number, number + lines)
                    number += lines - 1

    def _cells(self, lines: Iterator[str], number: int) -> tuple[list[str], int]:
        delimiter = self._layout.delimiter
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            return next(reader), reader.line_num
        except csv.Error as error:
            # Where this row ends is unknown, so no later row can be numbered.
            raise ValueError(
                f"the quotes of the row on line {number} do not pair up ({error})."
                ' A quote inside a quoted cell is written ""'
            ) from None

    def _record(self, number: int, cells: list[str]) -> TextRecord:
        width = len(self.names)
        # Spreadsheets add and drop empty cells at the end of a line.
        if not "".join(cells[width:]).strip() and all(
            name.startswith(UNNAMED) for name in self.names[len(cells) :]
        ):
            cells = [*cells, *[""] * width][:width]
        if len(cells) != width:
            return TextRecord(number, "", f"it has {len(cells)} cells, and the header has {width}")
        if self._telling_header and cells == self.names:
            return TextRecord(number, "", "it repeats the header")
        quoted = ('"' + cell.replace('"', '""').replace("\r\n", "\n") + '"' for cell in cells)
        return TextRecord(number, self._layout.delimiter.join(quoted))


def _is_plain(text: str, delimiter: str) -> bool:
    """It has no quotes, and no spaces to drop from the start of a cell."""
    return '"' not in text and text[0] != " " and f"{delimiter} " not in text
