"""Rows become tensors. Rows of one shape are stacked, wherever they lie in their window."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from ortserve.app.bulk.backend import Backend
from ortserve.app.bulk.columns import Columns
from ortserve.app.bulk.inputs.window import Window
from ortserve.app.bulk.job import BulkJob
from ortserve.app.bulk.scoring import Part
from ortserve.app.bulk.values import Converter, Values
from ortserve.app.errors import UserError
from ortserve.app.formats.entry import Port
from ortserve.app.protocol.ports import fits
from ortserve.app.protocol.wording import listed, shown
from ortserve.workers.ipc.tensors import DTYPES, Array, Shape, Tensors


class Prepared(NamedTuple):
    # By input: each row in the shape that a call of that row alone would give it.
    values: dict[str, Values]
    # For each row, whether its call has a first axis that stands for the row.
    has_row_axis: Array


class TensorQuestion:
    def __init__(self, backend: Backend, columns: Columns, job: BulkJob) -> None:
        self._backend, self._model = backend, backend.description
        self._empty_as_nan = job.empty_as_nan
        self._wanted = job.outputs or tuple(self._model.outputs)
        if unknown := [name for name in self._wanted if name not in self._model.outputs]:
            known = listed(self._model.outputs)
            raise UserError(f"--outputs names {unknown[0]!r}; the model's outputs are {known}")
        self._as_maps = job.output.suffix.lower() != ".npy"
        self.mapping = _mapping(self._model.inputs, columns)
        self.nothing = {name: self._no_rows(self._model.outputs[name]) for name in self._wanted}

    def prepare(self, window: Window) -> Prepared:
        prepared = Prepared({}, np.zeros(window.count, bool))
        for name, sources in self.mapping.items():
            port = self._model.inputs[name]
            converter = Converter(DTYPES[port.datatype], empty_as_nan=self._empty_as_nan)
            values = [converter.column(s, window.columns[s], window.faults) for s in sources]
            joined = values[0] if len(values) == 1 else _side_by_side(values, sources, window)
            prepared.values[name] = shaped = self._shaped(joined, port, window)
            prepared.has_row_axis[_gained_row_axis(joined, shaped, port)] = True
        return prepared

    async def ask(self, prepared: Prepared, places: Array) -> list[Part]:
        values, has_row_axis = prepared
        groups = self._groups(values, places)
        feeds = [{n: self._feed(n, v, group) for n, v in values.items()} for group in groups]
        results = await self._backend.tensors(feeds, self._wanted)
        return [
            self._part(group, result, has_row_axis[group[0]])
            for group, result in zip(groups, results, strict=True)
        ]

    def _shaped(self, values: Values, port: Port, window: Window) -> Values:
        stacks = self._model.stacks and port.name not in self._model.shared_inputs
        if isinstance(values, np.ndarray):
            if (shape := _call_shape(values.shape[1:], port.shape, stacks)) is not None:
                return values.reshape(len(values), *shape)
            values = [values[place, ...] for place in range(len(values))]
        rows: list[Array | None] = []
        for place, row in enumerate(values):
            shape = None if row is None else _call_shape(row.shape, port.shape, stacks)
            if row is not None and shape is None:
                window.faults.setdefault(
                    place,
                    f"input {port.name!r} has the shape {shown(port.shape or ())},"
                    f" which a row of shape {shown(row.shape)} does not fit",
                )
            rows.append(None if row is None or shape is None else row.reshape(shape))
        return rows

    def _groups(self, prepared: dict[str, Values], places: Array) -> list[Array]:
        """The rows of each call: alike in shape and in shared values, the shortest first."""
        model = self._model
        if not model.stacks:
            return list(places[:, None])
        telling = {
            name: values
            for name, values in prepared.items()
            if isinstance(values, list) or name in model.shared_inputs
        }
        alike = defaultdict(list)
        for place in places.tolist() if telling else ():
            rows = {name: np.asarray(values[place]) for name, values in telling.items()}
            shared = [repr(rows[name].tolist()) for name in model.shared_inputs if name in rows]
            alike[(*(row.shape for row in rows.values()), *shared)].append(place)
        groups = []
        for group in [np.array(alike[key]) for key in sorted(alike)] or [places]:
            row_bytes = sum(np.asarray(values[group[0]]).nbytes for values in prepared.values())
            step = max(1, min(model.max_rows, model.max_bytes // max(1, row_bytes)))
            groups += [group[start : start + step] for start in range(0, len(group), step)]
        return groups

    def _feed(self, name: str, values: Values, group: Array) -> Array:
        if len(group) == 1 or name in self._model.shared_inputs:
            dtype = DTYPES[self._model.inputs[name].datatype]
            return np.asarray(values[group[0]], dtype, order="C")
        if isinstance(values, list):
            return np.concatenate([np.asarray(values[place]) for place in group.tolist()])
        return np.ascontiguousarray((values if len(group) == len(values) else values[group])[:, 0])

    def _part(self, places: Array, result: Tensors, has_row_axis: bool) -> Part:
        outputs: dict[str, Array | list[Any]] = {}
        for name in self._wanted:
            array, classes = _widened(result[name]), self._model.outputs[name].classes
            by_row = has_row_axis and name not in self._model.whole_outputs
            if not self._model.stacks and not (by_row and array.shape[:1] == (1,)):
                array = array[None]
            if array.shape[:1] != (len(places),):
                raise UserError(
                    f"output {name!r} has the shape {shown(array.shape)} for {len(places)} rows"
                )
            outputs[name] = array
            if classes and self._as_maps and array.ndim == 2:
                keys = [str(key) for key in classes]
                outputs[name] = [dict(zip(keys, row, strict=True)) for row in array]
        return Part(places, outputs)

    def _no_rows(self, port: Port) -> Array | list[Any]:
        shape = port.shape or (-1,)
        by_row = shape[0] in (-1, 1) and port.name not in self._model.whole_outputs
        row = shape[1:] if by_row else shape
        return _widened(np.empty((0, *(max(0, size) for size in row)), DTYPES[port.datatype]))


def _mapping(inputs: dict[str, Port], columns: Columns) -> dict[str, list[str]]:
    required = [port for port in inputs.values() if not port.optional]
    if len(required) != 1:
        found = columns.by_name((port.name for port in required), inputs)
        return {name: [column] for name, column in found.items()}
    [port] = required
    shape = (-1, -1) if port.shape is None else port.shape
    row = shape[1:] if shape[:1] in ((-1,), (1,)) else shape
    if port.datatype == "BYTES":
        several = len(columns.chosen) > 1
        lone = columns.chosen if several else [columns.for_text([port.name])]
    else:
        lone = columns.for_numbers(port.name, None if -1 in row else math.prod(row))
    others = {name: [column] for name in inputs if (column := columns.find(name))}
    return others | {port.name: lone}


def _side_by_side(columns: list[Values], names: list[str], window: Window) -> Values:
    arrays = [column for column in columns if isinstance(column, np.ndarray) and column.ndim == 1]
    if len(arrays) == len(columns):
        return np.stack(arrays, axis=1)
    rows: list[Array | None] = []
    for place, cells in enumerate(zip(*columns, strict=True)):
        if nested := [name for name, cell in zip(names, cells, strict=True) if np.ndim(cell)]:
            window.faults.setdefault(place, f"column {nested[0]!r} holds a list, not one value")
        rows.append(None if place in window.faults else np.stack(cells))
    return rows


def _call_shape(row: Shape, declared: Shape | None, stacks: bool) -> Shape | None:
    """The shape in which one row meets an input, with no value moved. None if there is none."""
    if declared is None:
        return (1, *row)
    candidates = [(1, *row), row, (1, 1, *row), (1, *row, 1)]
    single = (1, *declared[1:]) if declared[:1] == (-1,) else declared
    # A flat row fills any fixed shape, in row-major order.
    if len(row) <= 1 and -1 not in single and math.prod(row) == math.prod(single):
        candidates.append(single)
    allowed = (shape for shape in candidates if not stacks or shape[:1] == (1,))
    return next((shape for shape in allowed if fits(shape, declared)), None)


def _gained_row_axis(given: Values, shaped: Values, port: Port) -> slice | list[int]:
    """The rows whose first axis was added or is fixed at 1, unlike a list of one point."""
    fixed = (port.shape or ())[:1] == (1,)

    def gained(before: Shape, after: Shape) -> bool:
        return after[:1] == (1,) and (fixed or before != after)

    if isinstance(given, np.ndarray) and isinstance(shaped, np.ndarray):
        return slice(None if gained(given.shape[1:], shaped.shape[1:]) else 0)
    pairs = enumerate(zip(given, shaped, strict=True))
    return [
        n for n, (a, b) in pairs if a is not None and b is not None and gained(a.shape, b.shape)
    ]


def _widened(array: Array) -> Array:
    """No output format has bfloat16."""
    return array.astype(np.float32) if array.dtype == DTYPES["BF16"] else array
