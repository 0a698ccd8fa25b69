"""Turns `samples`, which are whatever `predict` reads, into inputs for the trial of forms.

It runs as a process of its own, which keeps Arrow and Pillow out of the scheduler.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import msgspec
import numpy as np
import onnx

from ortserve.app.bulk.backend import Backend, Description
from ortserve.app.bulk.columns import TEXT_NAMES, Columns
from ortserve.app.bulk.inputs import check_input, open_source, reading
from ortserve.app.bulk.inputs.files import IMAGES
from ortserve.app.bulk.inputs.window import RowSource, Window, WindowLimit, values_of
from ortserve.app.bulk.job import BulkJob
from ortserve.app.bulk.questions.tensors import TensorQuestion
from ortserve.app.errors import Invalid, TooLarge, UserError
from ortserve.app.formats.entry import ModelEntry, Port
from ortserve.app.images.decoding import prepare_image
from ortserve.app.images.settings import PIXEL_VALUES, ImageSettings
from ortserve.app.task_api.files import file_content, read_file_row
from ortserve.workers.ipc.load_spec import PIXELS, TEXTS
from ortserve.workers.ipc.tensors import DATATYPES, Array, Tensors

_ROWS, _FARTHEST_ROW = 64, 10_000
_PAIRS = (("text", "text_pair"), ("question", "context"), ("query", "document"))


def read_samples(path: Path, entry: ModelEntry) -> Tensors:
    """Texts under TEXTS, or else each row's inputs under ROW/INPUT. Raises UserError."""
    assert entry.load_spec
    job = BulkJob(model=entry.name, input=path, output=Path("/dev/null"))
    check_input(job)
    ports = _ports(entry.load_spec.path)
    source = open_source(job, [*ports, *TEXT_NAMES])
    if not source.rows:
        raise UserError(f"{path} holds no row")
    columns = Columns(source, job)
    with reading(job):
        windows = list(_spread(source))
    takes_tensors = any(columns.find(name) for name in ports)
    if "image" in entry.task_options and not takes_tensors:
        column, settings = columns.require(IMAGES.column, "the model"), ImageSettings.of(entry)
        rows = [_picture(window, column, settings, entry) for window in windows]
    elif entry.load_spec.tokenizer and not takes_tensors:
        pairs = ([name for each in pair if (name := columns.find(each))] for pair in _PAIRS)
        names = next((pair for pair in pairs if len(pair) == 2), None)
        names = names or [columns.for_text(TEXT_NAMES)]
        return {TEXTS: np.array([[_text(window, name) for name in names] for window in windows])}
    else:
        model = Description(name="", task="", digest="", inputs=ports, outputs={}, stacks=False)
        question = TensorQuestion(cast(Backend, SimpleNamespace(description=model)), columns, job)
        rows = [_tensors(window, question) for window in windows]
    return {f"{n}/{name}": array for n, row in enumerate(rows) for name, array in row.items()}


def _spread(source: RowSource) -> Iterator[Window]:
    """A file is often sorted by its labels, so its first rows are not typical."""
    wanted = sorted({min(source.rows, _FARTHEST_ROW) * n // _ROWS for n in range(_ROWS)})
    for row in wanted:
        yield next(source.read(range(row, row + 1), source.names, WindowLimit(1, 1 << 30)))


def _ports(graph: str) -> dict[str, Port]:
    model = onnx.load(graph, load_external_data=False)
    stored, ports = {tensor.name for tensor in model.graph.initializer}, {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        if value.name not in stored and tensor.elem_type:
            datatype = DATATYPES[onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)]
            shape = tuple(size.dim_value if size.dim_value > 0 else -1 for size in tensor.shape.dim)
            known = shape if tensor.HasField("shape") else None
            ports[value.name] = Port(name=value.name, datatype=datatype, shape=known)
    return ports


def _check(window: Window) -> None:
    if window.faults:
        raise UserError(f"{window.locate(0)}: {window.faults[0]}")


def _value(window: Window, column: str) -> Any:
    _check(window)
    return values_of(window.columns[column])[0]


def _text(window: Window, column: str) -> str:
    if not isinstance(text := _value(window, column), str):
        raise UserError(f"{window.locate(0)}: column {column!r} holds no text")
    return text


def _picture(window: Window, column: str, settings: ImageSettings, entry: ModelEntry) -> Tensors:
    try:
        file = read_file_row(_value(window, column), IMAGES.column, "an image")
        pixels = prepare_image(file_content(file, IMAGES.column), settings).pixels
    except (Invalid, TooLarge) as error:
        raise UserError(f"{window.locate(0)}: {error}") from None
    if entry.load_spec and entry.load_spec.pixels:
        return {PIXELS: pixels[None]}
    floats = pixels * np.array(settings.scale, "f4") + np.array(settings.shift, "f4")
    return {PIXEL_VALUES: floats.transpose(2, 0, 1)[None].copy()}


def _tensors(window: Window, question: TensorQuestion) -> Tensors:
    values = question.prepare(window).values
    _check(window)
    rows: dict[str, Array] = {name: np.asarray(each[0]) for name, each in values.items()}
    return {name: row.astype(str) if row.dtype == object else row for name, row in rows.items()}


if __name__ == "__main__":
    try:
        model_entry = msgspec.json.decode(sys.stdin.buffer.read(), type=ModelEntry)
        np.savez(sys.argv[2], allow_pickle=False, **read_samples(Path(sys.argv[1]), model_entry))
    except UserError as problem:
        sys.exit(str(problem))
