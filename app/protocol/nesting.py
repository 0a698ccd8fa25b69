"""Reads a nested JSON array as a tensor, taking the shape from its brackets and commas."""

import functools
import math

from ortserve.app.formats.entry import Port
from ortserve.app.protocol.ports import MAX_RANK
from ortserve.app.protocol.reading import SHORT_BYTES, read_flat, read_long_values, read_values
from ortserve.app.protocol.scanning import Text, bare_slices, separators
from ortserve.workers.ipc.tensors import Array, Shape

ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b"[]{},"))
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
    pieces = [piece.translate(None, ALL_BUT_STRUCTURE) async for piece in bare_slices(view)]
    shape = _shape(b"".join(pieces), len(values))
    return None if shape is None else values.reshape(shape)


async def has_more_entries(text: Text, most: int) -> bool:
    """Whether a JSON array is longer than `most`, found with no object for each entry."""
    if len(text) <= 2 * most:
        return False
    async for commas in separators(text):
        if (most := most - len(commas)) <= 0:
            break
    return most <= 0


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
