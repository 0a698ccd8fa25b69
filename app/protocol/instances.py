"""From the rows of a request to the tensors that the model is fed. Knows nothing of HTTP.

Rows go in one feed where they can: where their shapes are equal, they give equal values to the
inputs that have no batch axis, and the model has a batch axis at all.
"""

import asyncio
import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TypeVar

import msgspec
import numpy as np
from msgspec import Raw

from ortserve.app.errors import Invalid, TooLarge
from ortserve.app.formats.entry import Port, Signature
from ortserve.app.protocol.documents import KEYS, NOTHING, Lifted, read_document, resolve
from ortserve.app.protocol.nesting import has_more_entries, read_nested
from ortserve.app.protocol.ports import MAX_RANK, check_complete, fits, to_graph, unknown_input
from ortserve.app.protocol.scanning import SLICE_BYTES, Text, separators
from ortserve.app.protocol.wording import listed, quoted, shown
from ortserve.workers.ipc.tensors import Array, Shape, Tensors

Row = TypeVar("Row")

MAX_FEEDS = 4096
# Of rows that are handled one at a time: objects, and rows of unequal shapes.
MAX_INSTANCES = 100_000
ROWS_AT_ONCE = 256

_OPENING = re.compile(rb"\[\s*(.)")
_LINE_AND_COLUMN = re.compile(r" \(line \d+, column \d+\)")
_INDEX = re.compile(r"(?<=`\$\[)\d+")
_VALUES = msgspec.json.Decoder(list[Raw])
_OBJECTS = msgspec.json.Decoder(list[dict[str, Raw]])


class RowFeed(msgspec.Struct):
    # Which of the request's rows it holds.
    rows: Sequence[int]
    # In the graph's shapes.
    tensors: Tensors
    # Axis 0 counts rows. Otherwise the feed is one instance, and its tensors are whole.
    stacked: bool = True


def row_shape(port: Port, signature: Signature, shared: Collection[str] = ()) -> Shape | None:
    """What one row holds of a tensor."""
    if port.shape is None or _is_whole(port, signature, shared):
        return port.shape
    return port.shape[1:]


def bare_input(signature: Signature) -> Port | None:
    """The input that a row stands for when it is not an object."""
    ports = list(signature.inputs.values())
    if len(ports) > 1:
        ports = [port for port in ports if not port.optional]
    return ports[0] if len(ports) == 1 else None


def _is_whole(port: Port, signature: Signature, shared: Collection[str]) -> bool:
    return not signature.batched or port.name in shared or port.shape == ()


async def read_instances(
    text: Text, signature: Signature, shared: Collection[str], lifted: Lifted | None = None
) -> list[RowFeed]:
    """`text` is a JSON array of rows, and `shared` names the inputs with no batch axis."""
    if lifted:
        text = resolve(text, lifted)
    opening = _OPENING.match(text)
    if opening is None:
        raise Invalid("instances must be an array, with one entry for each row")
    if opening[1] == b"]":
        return []
    if opening[1] == b"{":
        objects = await _split(text, _OBJECTS)
        feeds = None if lifted else await _stack_objects(objects, signature, shared)
    else:
        if (port := bare_input(signature)) is None:
            names = listed(signature.inputs)
            raise Invalid(f"each instance must be an object, with the inputs as keys: {names}")
        try:
            if feeds := await _stack({port.name: text}, signature, shared):
                return feeds
        except Invalid:
            # Otherwise the fault is found again below, with the number of its instance.
            if await has_more_entries(text, MAX_INSTANCES):
                raise
            feeds = None
        objects = [{port.name: cell} for cell in await split_rows(text)]
    return feeds or await _group(objects, signature, shared, lifted or {})


async def split_rows(text: Text) -> list[Raw]:
    return await _split(text, _VALUES)


async def _split(text: Text, decoder: msgspec.json.Decoder[list[Row]]) -> list[Row]:
    """A long array is decoded a run of rows at a time."""
    view, cuts, count = memoryview(text), [0], 1
    if len(view) > SLICE_BYTES and view[0] == ord("["):
        async for commas in separators(view):
            if (count := count + len(commas)) > MAX_INSTANCES:
                raise TooLarge(f"a request may hold at most {MAX_INSTANCES} instances of this kind")
            cuts.append(int(commas[-1]))
    rows: list[Row] = []
    for start, end in zip(cuts, [*cuts[1:], len(view) - 1], strict=True):
        run = b"".join((b"[", view[start + 1 : end], b"]")) if count > 1 else view
        try:
            counted = KEYS if decoder is _OBJECTS else NOTHING
            more, _ = await read_document(run, decoder, counted, lift=False)
        except Invalid as error:
            # A line, a column and an index would count from the start of the run.
            reason = _INDEX.sub(lambda index: str(len(rows) + int(index[0])), str(error), 1)
            raise Invalid(f"instances: {_LINE_AND_COLUMN.sub('', reason)}") from None
        rows.extend(more)
        if count > 1:
            await asyncio.sleep(0)
    if count > 1 and len(rows) != count:
        raise Invalid("instances: not valid JSON: a stray comma")
    return rows


async def _stack_objects(
    objects: list[dict[str, Raw]], signature: Signature, shared: Collection[str]
) -> list[RowFeed] | None:
    names = objects[0].keys()
    if not names or not names <= signature.inputs.keys() or any(o.keys() != names for o in objects):
        return None
    check_complete(names, signature)
    columns = {name: b"[%b]" % b",".join([cells[name] for cells in objects]) for name in names}
    try:
        return await _stack(columns, signature, shared)
    except Invalid:
        # Row by row, null may leave an optional input out, and a fault gets its instance's number.
        return None


async def _stack(
    columns: Mapping[str, Text], signature: Signature, shared: Collection[str]
) -> list[RowFeed] | None:
    """The usual case, with no step for each row. None where the rows must be looked at singly."""
    tensors: Tensors = {}
    for name, text in columns.items():
        port = signature.inputs[name]
        if _is_whole(port, signature, shared) or (array := await read_nested(text, port)) is None:
            return None
        if not fits(array.shape, port.shape):
            shape = _fitted(array.shape[1:], port, row_shape(port, signature), False)
            array = array.reshape(len(array), *shape)
        tensors[name] = array
    return _feeds(range(len(tensors[name])), tensors, signature, ())


def _fitted(shape: Shape, port: Port, pattern: Shape | None, whole: bool) -> Shape:
    """A bare value may stand for [value], and a whole tensor may leave out a first axis of 1."""
    if fits(shape, pattern):
        return shape
    # An empty list cannot show the axes inside it.
    if pattern and shape[-1:] == (0,):
        unseen = tuple(max(size, 0) for size in pattern[len(shape) :])
        if fits(shape + unseen, pattern):
            return shape + unseen
    if not shape and not whole and pattern == (-1,) and port.datatype != "BYTES":
        # [101, 2023, 102] is far more likely one sequence than three of one value each.
        raise Invalid(
            f"input {quoted(port.name)} expects a list in each row, got a bare value; "
            'one row is written {"instances": [[1, 2, 3]]}'
        )
    if pattern is not None and (whole or not shape) and fits((1, *shape), pattern):
        return (1, *shape)
    # Both at once, as for a text that goes to scikit-learn's [rows, 1].
    if whole and not shape and pattern in ((-1, 1), (1, 1)):
        return (1, 1)
    expected = f"at most {MAX_RANK} dimensions" if pattern is None else f"shape {shown(pattern)}"
    raise Invalid(f"input {quoted(port.name)} expects {expected} in each row, got {shown(shape)}")


async def _group(
    objects: list[dict[str, Raw]], signature: Signature, shared: Collection[str], lifted: Lifted
) -> list[RowFeed]:
    whole = {name for name, port in signature.inputs.items() if _is_whole(port, signature, shared)}
    groups: dict[Hashable, dict[int, Tensors]] = {}
    shortened = set()
    for index, cells in enumerate(objects):
        try:
            row, lacks_axis = await _read_row(cells, signature, shared, lifted)
        except Invalid as error:
            raise Invalid(f"instance {index}: {error}") from None
        if lacks_axis:
            shortened.add(index)
        stackable = not whole.issuperset(row)
        groups.setdefault(_key(row, whole) if stackable else index, {})[index] = row
        _check_feeds(len(groups))
        if lifted or index % ROWS_AT_ONCE == ROWS_AT_ONCE - 1:
            await asyncio.sleep(0)
    feeds = []
    for rows in groups.values():
        index, first = next(iter(rows.items()))
        if whole.issuperset(first):
            feeds.append(RowFeed([index], _for_graph(first, signature), index in shortened))
            continue
        stacked = {
            name: np.stack([row[name] for row in rows.values()]) for name in first.keys() - whole
        }
        feeds += _feeds(list(rows), first | stacked, signature, whole)
    _check_feeds(len(feeds))
    return feeds


async def _read_row(
    cells: dict[str, Raw], signature: Signature, shared: Collection[str], lifted: Lifted
) -> tuple[Tensors, bool]:
    """The row's tensors, and whether any of them left out its first axis."""
    row: Tensors = {}
    lacks_axis = False
    for name, cell in cells.items():
        if (port := signature.inputs.get(name)) is None:
            raise unknown_input(name, signature)
        if port.optional and len(cell) == 4 and bytes(cell) == b"null":
            continue
        if (array := await read_nested(resolve(cell, lifted), port)) is None:
            raise Invalid(
                f"input {quoted(name)} expects lists of equal lengths, at most {MAX_RANK} deep"
            )
        whole = _is_whole(port, signature, shared)
        shape = _fitted(array.shape, port, row_shape(port, signature, shared), whole)
        lacks_axis |= shape != array.shape
        row[name] = array.reshape(shape)
    check_complete(row, signature)
    return row, lacks_axis


def _key(row: Tensors, whole: Collection[str]) -> Hashable:
    return frozenset(
        (name, array.shape, _contents(array) if name in whole else None)
        for name, array in row.items()
    )


def _contents(array: Array) -> Hashable:
    return tuple(array.flat) if array.dtype.hasobject else array.tobytes()


def _feeds(
    rows: Sequence[int], tensors: Tensors, signature: Signature, whole: Collection[str]
) -> list[RowFeed]:
    step = signature.max_rows or len(rows)
    if step >= len(rows):
        return [RowFeed(rows, _for_graph(tensors, signature))]
    _check_feeds(-(-len(rows) // step))
    feeds = []
    for start in range(0, len(rows), step):
        span = slice(start, start + step)
        part = {name: array if name in whole else array[span] for name, array in tensors.items()}
        feeds.append(RowFeed(rows[span], _for_graph(part, signature)))
    return feeds


def _for_graph(tensors: Tensors, signature: Signature) -> Tensors:
    return {name: to_graph(array, signature.inputs[name]) for name, array in tensors.items()}


def _check_feeds(count: int) -> None:
    if count > MAX_FEEDS:
        raise TooLarge(
            f"these instances need more than {MAX_FEEDS} separate runs of the model; "
            "send fewer in one request"
        )
