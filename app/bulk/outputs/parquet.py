"""Parquet output. Its footer comes last, so progress is kept as Arrow streams and converted."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ortserve.app.bulk.inputs.parquet import batches_of
from ortserve.app.bulk.inputs.window import Cells, Column
from ortserve.app.bulk.outputs.format import ERROR, Chunk, WindowAnswers
from ortserve.app.errors import UserError
from ortserve.workers.ipc.tensors import Array

_GROUP_BYTES = 16 << 20
_ADVICE = "Parquet needs one type a column; write .jsonl instead"


class Parquet:
    reserved = 0

    def __init__(self, record_errors: bool) -> None:
        self._record_errors = record_errors

    def encode(self, answers: WindowAnswers) -> Chunk:
        columns = {name: _arrow(name, c) for name, c in (answers.kept | answers.outputs).items()}
        if self._record_errors:
            columns[ERROR] = pa.array(map(answers.errors.get, range(answers.count)), pa.string())
        table = pa.table(columns)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table)
        data = sink.getvalue().to_pybytes()
        return Chunk(answers.count, len(answers.errors), data, _layout(table.schema))

    def widen(self, layout: str, other: str) -> str:
        return layout if layout == other else _layout(_unify([_schema(layout), _schema(other)]))

    def finish(self, appended: Path, rows: int, layout: str) -> Path:
        whole = appended.with_name("whole")
        _write(_streams(appended), _unify([_schema(layout)]), whole)
        return whole

    def join(self, parts: Sequence[Path], whole: Path) -> None:
        schema = _unify([pq.read_schema(part) for part in parts])
        _write((table for part in parts for table in batches_of(part)), schema, whole)


def _arrow(name: str, column: Column) -> pa.Array:
    if isinstance(column, Cells):
        return column.texts
    if isinstance(column, pa.Array):
        return column
    try:
        if isinstance(column, np.ndarray):
            return _nested(column)
        sample = next((row for row in column if row is not None), None)
        if not isinstance(sample, np.ndarray):
            return pa.array(column)
        null = pa.nulls(1, _nested(sample[None]).type)
        return pa.concat_arrays([null if row is None else _nested(row[None]) for row in column])
    except (pa.ArrowException, OverflowError) as error:
        raise UserError(f"cannot write {name!r}: {error}. {_ADVICE}") from None


def _nested(array: Array) -> pa.Array:
    flat = array.astype(array.dtype.newbyteorder("="), copy=False).ravel()
    values = pa.array(flat, pa.string() if array.dtype.hasobject else None)
    for axis in range(array.ndim - 1, 0, -1):
        lists = int(np.prod(array.shape[:axis]))
        offsets = np.arange(lists + 1, dtype=np.int32) * np.int32(array.shape[axis])
        values = pa.ListArray.from_arrays(offsets, values)
    return values


def _layout(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def _schema(layout: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(layout)))


def _unify(schemas: list[pa.Schema]) -> pa.Schema:
    try:
        fields = pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise UserError(f"{error}. {_ADVICE}") from None
    return pa.schema(sorted(fields, key=lambda field: field.name == ERROR))


def _streams(path: Path) -> Iterator[pa.Table]:
    with pa.OSFile(str(path)) as file:
        while file.tell() < file.size():
            yield pa.ipc.open_stream(file).read_all()


def _write(tables: Iterable[pa.Table], schema: pa.Schema, path: Path) -> None:
    group: list[Any] = []
    size = 0
    # A dictionary of floats is slow to build and saves nothing.
    repeating = [field.name for field in schema if pa.types.is_string(field.type)]
    try:
        with (
            path.open("wb") as file,
            pq.ParquetWriter(file, schema, use_dictionary=repeating) as out,
        ):
            for table in tables:
                group.append(_conform(table, schema))
                size += table.nbytes
                if size >= _GROUP_BYTES:
                    out.write_table(pa.concat_tables(group))
                    group, size = [], 0
            if group:
                out.write_table(pa.concat_tables(group))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise UserError(f"{error}. {_ADVICE}") from None


def _conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    present = set(table.column_names)
    columns = [
        table[field.name].cast(field.type)
        if field.name in present
        else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)
