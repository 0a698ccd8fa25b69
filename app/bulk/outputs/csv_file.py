"""CSV output, for spreadsheets. Its header may grow, so progress is kept as JSON."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from ortserve.app.bulk.inputs.window import values_of
from ortserve.app.bulk.outputs.format import ERROR, Chunk, WindowAnswers
from ortserve.app.bulk.outputs.json_lines import to_json

# Without the byte-order mark, Excel takes UTF-8 for the local code page.
_ENCODING = "utf-8-sig"
_NUMBER = re.compile(r"-?((0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?|Infinity)")
# What a spreadsheet would run. Quotes that came before it count, so that one can be taken off.
_FORMULA = re.compile(r"'*([\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20])")

Rows = tuple[Sequence[str], Iterable[Sequence[str]]]


class Csv:
    reserved = 0

    def __init__(self, record_errors: bool) -> None:
        self._record_errors = record_errors

    def encode(self, answers: WindowAnswers) -> Chunk:
        columns = {name: values_of(column) for name, column in answers.kept.items()}
        columns |= {name: list(map(_bare, rows)) for name, rows in answers.outputs.items()}
        if self._record_errors:
            columns[ERROR] = list(map(answers.errors.get, range(answers.count)))
        cells = {_inert(name): list(map(_cell, values)) for name, values in columns.items()}
        data = orjson.dumps([answers.count, cells], option=orjson.OPT_APPEND_NEWLINE)
        return Chunk(answers.count, len(answers.errors), data, json.dumps(list(cells)))

    def widen(self, layout: str, other: str) -> str:
        return json.dumps(_union(map(json.loads, (layout, other))))

    def finish(self, appended: Path, rows: int, layout: str) -> Path:
        whole = appended.with_name("whole")
        _write(_chunks(appended), json.loads(layout), whole)
        return whole

    def join(self, parts: Sequence[Path], whole: Path) -> None:
        header = _union(names for names, _ in _files(parts))
        _write(_files(parts), header, whole)


def _bare(row: Any) -> Any:
    """A lone score belongs in its cell as a number, and not as a list of one."""
    return row.flat[0] if isinstance(row, np.ndarray) and row.size == 1 else row


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str | Decimal):
        return _inert(str(value))
    text = to_json(value).decode()
    # Dates and bytes become strings.
    return _inert(json.loads(text)) if text.startswith('"') else text


def _inert(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _union(headers: Iterable[Sequence[str]]) -> list[str]:
    names = dict.fromkeys(name for header in headers for name in header)
    return sorted(names, key=lambda name: name == ERROR)


def _chunks(appended: Path) -> Iterator[Rows]:
    with appended.open("rb") as file:
        for count, cells in map(orjson.loads, file):
            yield list(cells), zip(*cells.values(), strict=True) if cells else [()] * count


def _files(parts: Sequence[Path]) -> Iterator[Rows]:
    csv.field_size_limit(1 << 30)
    for part in parts:
        with part.open(encoding=_ENCODING, newline="") as file:
            reader = csv.reader(file)
            yield next(reader), reader


def _write(tables: Iterable[Rows], header: Sequence[str], path: Path) -> None:
    with path.open("w", encoding=_ENCODING, newline="") as file:
        file.write(_line(header))
        for names, rows in tables:
            places = [names.index(name) if name in names else None for name in header]
            file.writelines(_line("" if p is None else row[p] for p in places) for row in rows)


def _line(cells: Iterable[str]) -> str:
    """All text is quoted, since a spreadsheet may also split at semicolons or tabs."""
    quoted = (
        cell if not cell or _NUMBER.fullmatch(cell) else '"' + cell.replace('"', '""') + '"'
        for cell in cells
    )
    # A blank line would not be a row.
    return (",".join(quoted) or '""') + "\r\n"
