"""JSON Lines input: an object a line, keyed by column, or a bare value for a lone input."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import orjson

from ortserve.app.bulk.inputs.text import TextRecord, open_text, runs_of
from ortserve.app.bulk.inputs.window import BARE, Column, Window, WindowLimit, fold
from ortserve.app.bulk.job import BulkJob

_SAMPLE_ROWS = 100
# orjson rounds an integer past 64 bits to a float, which would spoil a kept id.
_LONG_INTEGER = re.compile(r":\s*[-\d]\d{19}")


class JsonLinesFile:
    def __init__(self, job: BulkJob) -> None:
        self._job = job
        self.rows = sum(1 for _ in self._records())
        self.notes: list[str] = []
        self.names: list[str] = []
        faults = []
        for record in islice(self._records(), _SAMPLE_ROWS):
            try:
                row = _parse(record.text)
            except ValueError as error:
                faults.append(f"line {record.line} {error}")
                continue
            known = set(map(fold, self.names))
            self.names += [name for name in row if fold(name) not in known]
        if 2 * len(faults) > min(self.rows, _SAMPLE_ROWS):
            raise ValueError(f"{faults[0]}. JSON Lines has one whole row on each line")

    def read(self, span: range, names: Sequence[str], limit: WindowLimit) -> Iterator[Window]:
        for first, run in runs_of(self._records(), span, limit):
            rows, faults = [], {}
            for place, record in enumerate(run):
                try:
                    rows.append(_parse(record.text))
                except ValueError as error:
                    rows.append({})
                    faults[place] = f"the line {error}"
            columns: dict[str, Column] = {
                name: [row[name] if name in row else self._respelt(row, name) for row in rows]
                for name in names
            }
            yield Window(first, len(run), columns, faults, [record.line for record in run])

    def _respelt(self, row: dict[str, Any], name: str) -> Any:
        others = (key for key in row if key not in self.names and fold(key) == fold(name))
        return next((row[key] for key in others), None)

    def _records(self) -> Iterator[TextRecord]:
        with open_text(self._job) as file:
            for number, line in enumerate(file, 1):
                # Files that were joined with `cat` have a byte-order mark on inner lines.
                if text := line.lstrip("\ufeff").strip():
                    yield TextRecord(number, text)


def _parse(text: str) -> dict[str, Any]:
    with contextlib.suppress(orjson.JSONDecodeError):
        row = orjson.loads(text)
        # With no colon to spare, no key is repeated.
        if isinstance(row, dict) and text.count(":") == len(row) and not _LONG_INTEGER.search(text):
            return row
        if not isinstance(row, dict):
            return _bare(row)
    # Slower, but it reads NaN and long integers, and shows repeated keys.
    try:
        row = json.loads(text, object_pairs_hook=_without_repeats)
        if "\\u" in text:
            json.dumps(row, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON: {error.msg} (character {error.pos + 1})") from None
    except UnicodeEncodeError:
        raise ValueError("holds half of a surrogate pair, which is not text") from None
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    return row if isinstance(row, dict) else _bare(row)


def _bare(value: Any) -> dict[str, Any]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        raise ValueError("is an array of objects")
    return {BARE: value}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for key, value in pairs:
        if key in row:
            raise ValueError(f"has the key {key!r} twice")
        row[key] = value
    return row
