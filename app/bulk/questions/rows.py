"""Columns become the properties of a task's own rows, such as a pipeline's parameters, by name."""

import json
from typing import Any

import msgspec
import numpy as np

from ortserve.app.bulk.backend import Backend
from ortserve.app.bulk.columns import TEXT_NAMES, Columns
from ortserve.app.bulk.inputs.window import BARE, Cells, Window, values_of
from ortserve.app.bulk.job import BulkJob
from ortserve.app.bulk.numerals import parse_numeral
from ortserve.app.bulk.scoring import Part
from ortserve.app.errors import Failed, Invalid, UserError
from ortserve.app.protocol.capabilities import TakesParameters
from ortserve.app.protocol.rows import read_parameters
from ortserve.app.tasks import all_tasks
from ortserve.workers.ipc.tensors import Array

# Where a result is no object, whose keys would name the outputs.
_OUTPUT = "prediction"


class RowQuestion:
    def __init__(self, backend: Backend, columns: Columns, job: BulkJob) -> None:
        self._backend, self._wanted = backend, job.outputs
        self._parameters = _read_parameters(job.parameters, backend.description.task)
        schema = backend.description.parameters
        self._schemas: dict[str, Any] = schema.get("properties", {})
        self._required = required = schema.get("required", [])
        lone = columns.chosen or [column for column in [columns.find(BARE)] if column]
        if backend.description.bulk.holds == "text":
            lone = [columns.for_text(TEXT_NAMES)]
        if len(required) == len(lone) == 1 and (columns.chosen or not columns.find(required[0])):
            found = {name: column for name in self._schemas if (column := columns.find(name))}
            found[required[0]] = lone[0]
        else:
            found = columns.by_name(required, self._schemas)
        self.mapping = {name: [column] for name, column in found.items()}
        self.nothing: dict[str, Array | list[Any]] = {name: [] for name in job.outputs or [_OUTPUT]}

    def prepare(self, window: Window) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = [{} for _ in range(window.count)]
        for name, [source] in self.mapping.items():
            column = window.columns[source]
            for place, value in enumerate(values_of(column)):
                try:
                    if isinstance(column, Cells):
                        value = _from_cell(value, self._schemas[name], column.decimal)
                except ValueError as error:
                    window.faults.setdefault(place, f"column {source!r} {error}")
                # A missing value leaves the parameter at its default.
                if value is not None or name in self._required:
                    rows[place][name] = value.tolist() if isinstance(value, np.ndarray) else value
        return rows

    async def ask(self, prepared: list[dict[str, Any]], places: Array) -> list[Part]:
        results = await self._backend.rows([prepared[n] for n in places.tolist()], self._parameters)
        rows = [result if isinstance(result, dict) else {_OUTPUT: result} for result in results]
        if absent := [name for name in self._wanted for row in rows if name not in row]:
            raise Failed(f"the result has no {absent[0]!r}, which --outputs names")
        # A part for each row, because rows need not have the same keys.
        return [
            Part(places[index : index + 1], {name: [row[name]] for name in self._wanted or row})
            for index, row in enumerate(rows)
        ]


def _read_parameters(text: str | None, task: str) -> dict[str, Any]:
    """Checked before the run, or else every row would be blamed for them."""
    if text is None:
        return {}
    try:
        parameters = read_parameters(msgspec.Raw(text.encode(errors="replace")))
        if issubclass(kind := all_tasks()[task], TakesParameters):
            kind.check_parameters(parameters)
    except Invalid as error:
        raise UserError(f"--parameters: {error}") from None
    return parameters


def _from_cell(text: str, schema: dict[str, Any], decimal: str | None) -> Any:
    """A CSV cell is text; the parameter's type says what it stands for."""
    types = {option.get("type") for option in schema.get("anyOf", [schema])}
    if types & {"string", None}:
        return text if text or "default" not in schema else None
    if not text.strip():
        return None
    if types & {"array", "object"} and text.lstrip()[0] in "[{":
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise ValueError(f"holds {text[:40]!r}, which is not JSON") from None
    return parse_numeral(text, decimal) if types & {"number", "integer"} else text.strip()
