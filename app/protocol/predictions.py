"""From a model's outputs to the JSON rows that answer its instances. Knows nothing of HTTP."""

import asyncio
from collections.abc import Sequence

import orjson

from ortserve.app.errors import Invalid
from ortserve.app.formats.entry import Port, Signature
from ortserve.app.protocol.instances import ROWS_AT_ONCE, RowFeed
from ortserve.app.protocol.ports import from_graph
from ortserve.app.protocol.wording import quoted, shown
from ortserve.app.protocol.writing import SLICE_VALUES, write_long_values, write_values
from ortserve.workers.ipc.tensors import Array, Tensors


async def write_predictions(
    feeds: Sequence[RowFeed], results: Sequence[Tensors], signature: Signature
) -> list[bytes | memoryview]:
    """The pieces of a JSON array with one entry for each instance."""
    port, *others = signature.outputs.values()
    if len(feeds) == 1 and not others and port.classes is None:
        return await write_long_values(_by_row(results[0], port, feeds[0], signature))
    return [b"[", b",".join(await write_rows(feeds, results, signature)), b"]"]


async def write_rows(
    feeds: Sequence[RowFeed], results: Sequence[Tensors], signature: Signature
) -> list[bytes]:
    """Each instance's answer: a bare value for one output, else an object keyed by output."""
    ports = signature.outputs.values()
    template = _template(list(signature.outputs)) if len(ports) > 1 else b"%b"
    rows = [b""] * sum(len(feed.rows) for feed in feeds)
    for feed, outputs in zip(feeds, results, strict=True):
        columns = [await _cells(_by_row(outputs, port, feed, signature), port) for port in ports]
        for index, cells in zip(feed.rows, zip(*columns, strict=True), strict=True):
            rows[index] = template % cells
            if index % ROWS_AT_ONCE == ROWS_AT_ONCE - 1:
                await asyncio.sleep(0)
    return rows


def _template(keys: Sequence[int | str]) -> bytes:
    return b"{%b}" % b",".join(orjson.dumps(str(k)).replace(b"%", b"%%") + b":%b" for k in keys)


def _by_row(outputs: Tensors, port: Port, feed: RowFeed, signature: Signature) -> Array:
    """The output, with one entry of axis 0 for each of the feed's rows."""
    array = from_graph(outputs[port.name], port)
    has_rows = feed.stacked and port.name not in signature.whole_outputs
    if has_rows and array.shape[:1] == (len(feed.rows),):
        return array
    if len(feed.rows) == 1:
        return array[None]
    raise Invalid(
        f"output {quoted(port.name)} has the shape {shown(array.shape)}, and not one row for each "
        f"of {len(feed.rows)} instances; send them one at a time, or use the /v2 route"
    )


async def _cells(array: Array, port: Port) -> list[bytes]:
    width = array.size // len(array)
    template = None if port.classes is None else _template(port.classes)
    if width > SLICE_VALUES and template is None:
        return [b"".join(await write_long_values(row)) for row in array]
    step = max(1, min(ROWS_AT_ONCE, SLICE_VALUES // max(width, 1)))
    cells: list[bytes] = []
    for start in range(0, len(array), step):
        if start:
            await asyncio.sleep(0)
        rows = array[start : start + step]
        if template:
            cells += [_maps(row, template) for row in rows]
        elif rows.ndim > 1:
            cells += map(write_values, rows)
        elif rows.dtype.hasobject:
            cells += map(orjson.dumps, rows)
        else:
            cells += write_values(rows)[1:-1].split(b",")
    return cells


def _maps(scores: Array, template: bytes) -> bytes:
    if scores.ndim > 1:
        return b"[%b]" % b",".join(_maps(row, template) for row in scores)
    return template % tuple(write_values(scores)[1:-1].split(b","))
