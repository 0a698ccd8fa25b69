"""Turns `samples`, which are whatever `predict` reads, into inputs for the trial of forms.

It runs as a process of its own, which keeps Arrow and Pillow out of the scheduler.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import msgspec
import numpy as np
import onnx

from ortserve.app.audio.decoding import samples
from ortserve.app.bulk.backend import Backend, Description
from ortserve.app.bulk.columns import TEXT_NAMES, Columns
from ortserve.app.bulk.inputs import check_input, open_source, reading
from ortserve.app.bulk.inputs.files import IMAGES, RECORDINGS
from ortserve.app.bulk.inputs.window import BARE, RowSource, Window, WindowLimit, values_of
from ortserve.app.bulk.job import BulkJob
from ortserve.app.bulk.questions.tensors import TensorQuestion
from ortserve.app.errors import Invalid, RequestError, UserError
from ortserve.app.formats.entry import ModelEntry, Port
from ortserve.app.images.decoding import prepare_image
from ortserve.app.images.settings import PIXEL_VALUES, ImageSettings
from ortserve.app.images.task import PIXEL_MASK, image_feed
from ortserve.app.task_api.files import file_content, read_file_row
from ortserve.app.tasks import all_tasks
from ortserve.app.tasks.ctc_transcription import CtcTranscriber, sound_feed
from ortserve.workers.ipc.load_spec import TEXTS
from ortserve.workers.ipc.spectrogram import RATE
from ortserve.workers.ipc.tensors import DATATYPES, DTYPES, Array, Tensors

_ROWS, _FARTHEST_ROW = 64, 10_000
# Of a text in characters, and of a recording in seconds, only the start is tried.
_LONGEST_TEXT, _SECONDS, _LEAST_SECONDS = 1 << 14, 5, 0.1
_PAIRS = (("text", "text_pair"), ("question", "context"), ("query", "document"))


def read_samples(path: Path, entry: ModelEntry) -> Tensors:
    """Texts under TEXTS, or else each row's inputs under ROW/INPUT. Raises UserError."""
    assert entry.load_spec
    job = BulkJob(model=entry.name, input=path, output=Path("/dev/null"))
    check_input(job)
    ports = _ports(entry.load_spec.path)
    hears = issubclass(all_tasks()[entry.task], CtcTranscriber)
    source = open_source(job, [*ports, *TEXT_NAMES, *itertools.chain(*_PAIRS)], hears)
    if not source.rows:
        raise UserError(f"{path} holds no row")
    columns = Columns(source, job)
    with reading(job):
        windows = list(_spread(source))
    is_array = source.names == [BARE] and columns.holds_numbers(BARE)
    takes_tensors = is_array or any(columns.find(name) for name in ports)
    takes_texts = entry.load_spec.tokenizer and "input_ids" in ports
    if (hears or "image" in entry.task_options) and not takes_tensors:
        kind, feed = (RECORDINGS.column, _sound) if hears else (IMAGES.column, _picture)
        column = columns.require(kind, "the model")
        rows = [_of_file(w, column, kind, partial(feed, entry=entry, ports=ports)) for w in windows]
    elif entry.load_spec.language_model or (takes_texts and not takes_tensors):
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
    return text[:_LONGEST_TEXT]


def _picture(file: bytes, entry: ModelEntry, ports: dict[str, Port]) -> Tensors:
    assert entry.load_spec
    settings, floats = ImageSettings.of(entry), ports[PIXEL_VALUES]
    pixels, as_bytes = prepare_image(file, settings).pixels, entry.load_spec.pixels
    return image_feed(pixels, settings, None if as_bytes else floats, ports.get(PIXEL_MASK))


def _sound(file: bytes, entry: ModelEntry, ports: dict[str, Port]) -> Tensors:
    start = np.concatenate([np.empty(0, "f4"), *itertools.islice(samples(file, RATE), _SECONDS)])
    if len(start) < _LEAST_SECONDS * RATE:
        raise Invalid(f"the recording is shorter than {_LEAST_SECONDS} s")
    dtypes = {name: DTYPES[port.datatype] for name, port in ports.items()}
    return sound_feed(start, entry.task_options["normalises"], dtypes)


def _of_file(window: Window, column: str, kind: str, feed: Callable[[bytes], Tensors]) -> Tensors:
    try:
        row = read_file_row(_value(window, column), kind, f"the {kind}")
        return feed(bytes(file_content(row, kind)))
    except RequestError as error:
        raise UserError(f"{window.locate(0)}: {error}") from None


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
        advice = ". Those flags are predict's: a file of samples must do without them"
        sys.exit(f"{problem}{advice * (' --' in str(problem))}")
