"""Reads a nested JSON array as a tensor, taking the shape from its brackets and commas."""

import asyncio
import functools
import math
from collections.abc import AsyncIterator

import numpy as np

from ortserve.app.errors import TooLarge
from ortserve.app.formats.entry import Port
from ortserve.app.protocol.documents import Text
from ortserve.app.protocol.ports import MAX_RANK
from ortserve.app.protocol.reading import (
    SHORT_BYTES,
    SLICE_BYTES,
    read_flat,
    read_long_values,
    read_values,
)
from ortserve.workers.ipc.tensors import Array, Shape

MAX_STRINGS = 100_000
ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b"[]{},"))
_STEPS = bytes.maketrans(b"[{]},", b"\1\1\xff\xff\0")
BLANK_BRACKETS = bytes.maketrans(b"[]", b"  ")


async def read_nested(text: Text, port: Port) -> Array | None:
    """None where lists at one depth differ in length. A bare value is a scalar."""
    view = memoryview(text)
    if view[0] != ord("["):
        return read_values(b"[%b]" % bytes(view), port.name, port.datatype).reshape(())
    if len(view) < SHORT_BYTES and port.datatype != "BYTES":
        short = bytes(view)
        structure = short.translate(None, ALL_BUT_STRUCTURE)
        if shape := _short_shape(structure, structure.count(b",") + 1):
            flat = b"[%b]" % short.translate(BLANK_BRACKETS)
            # An empty list or a wrong value is left for the general way to find.
            if (values := read_flat(flat, port.datatype)) is not None and len(values):
                return values.reshape(shape)
    values = await read_long_values(view, port.name, port.datatype)
    shape = _shape(b"".join([piece async for piece in _structure(view)]), len(values))
    return None if shape is None else values.reshape(shape)


async def has_more_entries(text: Text, most: int) -> bool:
    """Whether a JSON array is longer than `most`, found with no object for each entry."""
    if len(text) <= 2 * most:
        return False
    depth = commas = 0
    async for piece in _structure(memoryview(text)):
        if piece:
            depths = depth + np.frombuffer(piece.translate(_STEPS), np.int8).cumsum()
            commas += int(np.count_nonzero(depths[np.frombuffer(piece, np.uint8) == ord(",")] == 1))
            depth = depths[-1]
        if commas >= most:
            return True
    return False


async def check_strings(text: Text) -> None:
    """For the routes that decode their texts in one piece, which holds the event loop."""
    if len(text) <= 3 * MAX_STRINGS:
        return
    count = 0
    async for piece in _structure(memoryview(text), b"{"):
        if (count := count + piece.count(b"{") + piece.count(b"[")) > MAX_STRINGS:
            raise TooLarge(f"the JSON holds over {MAX_STRINGS} strings, lists and objects")


async def _structure(text: memoryview, for_string: bytes = b"") -> AsyncIterator[bytes]:
    """The brackets, braces and commas that lie outside strings, a slice at a time."""
    in_string = False
    escape = b""
    for start in range(0, len(text), SLICE_BYTES):
        if start:
            await asyncio.sleep(0)
        piece = escape + text[start : start + SLICE_BYTES]
        if in_string or b'"' in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            escape = b"\\" if piece.endswith(b"\\") else b""
            parts = piece.split(b'"')
            piece = for_string.join(parts[in_string::2])
            in_string ^= len(parts) % 2 == 0
        yield piece.translate(None, ALL_BUT_STRUCTURE)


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
