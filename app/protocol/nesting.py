"""Reads a nested JSON array as a tensor, taking the shape from its brackets and commas."""

import asyncio
import functools
import math
import re

from app.models.entry import Port
from app.protocol.documents import STRING, Text
from app.protocol.ports import MAX_RANK
from app.protocol.reading import SHORT_BYTES, SLICE_BYTES, read_flat, read_long_values, read_values
from workers.tensors import Array, Shape

_STRINGS = re.compile(STRING, re.DOTALL)
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))
_BLANK_BRACKETS = bytes.maketrans(b"[]", b"  ")


async def read_nested(text: Text, port: Port) -> Array | None:
    """None where lists at one depth differ in length. A bare value is a scalar."""
    view = memoryview(text)
    if view[0] != ord("["):
        return read_values(b"[%b]" % bytes(view), port.name, port.datatype).reshape(())
    if len(view) < SHORT_BYTES and port.datatype != "BYTES":
        short = bytes(view)
        structure = short.translate(None, _ALL_BUT_STRUCTURE)
        if shape := _short_shape(structure, structure.count(b",") + 1):
            flat = b"[%b]" % short.translate(_BLANK_BRACKETS)
            # An empty list or a wrong value is left for the general way to find.
            if (values := read_flat(flat, port.datatype)) is not None and len(values):
                return values.reshape(shape)
    values = await read_long_values(view, port.name, port.datatype)
    if port.datatype == "BYTES":
        view = memoryview(_STRINGS.sub(b"", view))
    pieces = []
    for start in range(0, len(view), SLICE_BYTES):
        if start:
            await asyncio.sleep(0)
        pieces.append(bytes(view[start : start + SLICE_BYTES]).translate(None, _ALL_BUT_STRUCTURE))
    shape = _shape(b"".join(pieces), len(values))
    return None if shape is None else values.reshape(shape)


def _shape(structure: bytes, count: int) -> Shape | None:
    """Sizes each axis by its first list, then checks that the whole is what those sizes spell."""
    rank = len(structure[: MAX_RANK + 1]) - len(structure[: MAX_RANK + 1].lstrip(b"["))
    if rank > MAX_RANK:
        return None
    sizes: list[int] = []
    spelt = b""
    for closing in range(1, rank + 1):
        end = structure.find(b"]" * closing) + closing
        size = (end - (rank - closing) - 1) // (len(spelt) + 1)
        spelt = b"[" + (spelt + b",") * (size - 1) + spelt + b"]"
        sizes.insert(0, size)
    if not count:
        sizes[-1] = 0
    return tuple(sizes) if spelt == structure and math.prod(sizes) == count else None


_short_shape = functools.lru_cache(256)(_shape)
