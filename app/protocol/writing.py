"""From arrays to JSON, with the bare words NaN and Infinity, and to the binary form."""

import asyncio
import math

import numpy as np
import orjson

from ortserve.app.errors import Invalid
from ortserve.workers.ipc.tensors import DTYPES, Array, pack_strings

# About half a millisecond of printing, after which other requests may run.
SLICE_VALUES = 1 << 14

_N = ord("n")
_BF16 = DTYPES["BF16"].type


def write_values(array: Array) -> bytes:
    """Nested as the array is."""
    if array.dtype.hasobject:
        try:
            return orjson.dumps(array.tolist())
        except TypeError:
            raise Invalid("an output is not UTF-8, so ask for it as binary data") from None
    if not array.ndim:
        return write_values(array.reshape(1))[1:-1]
    if array.dtype.type is _BF16:
        array = array.astype(np.float32)
    elif not ((flags := array.flags).c_contiguous and flags.aligned):
        array = array.copy()
    text = orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)
    if _N not in text:
        return text
    # orjson has written null for each value that is not finite.
    words = tuple(map(_word, array[~np.isfinite(array)].tolist()))
    return text.replace(b"null", b"%b") % words


def _word(value: float) -> bytes:
    if math.isnan(value):
        return b"NaN"
    return b"Infinity" if value > 0 else b"-Infinity"


async def write_long_values(array: Array) -> list[bytes | memoryview]:
    """As `write_values`, in pieces, letting other requests run after each."""
    if array.size <= SLICE_VALUES:
        return [write_values(array)]
    step = SLICE_VALUES // (array.size // len(array))
    pieces: list[bytes | memoryview] = []
    for start in range(0, len(array), step or 1):
        pieces.append(b"," if start else b"[")
        if step:
            pieces.append(memoryview(write_values(array[start : start + step]))[1:-1])
            await asyncio.sleep(0)
        else:
            pieces += await write_long_values(array[start])
    return [*pieces, b"]"]


async def write_binary(array: Array) -> bytes | memoryview:
    """A view of the array's own memory, unless it holds strings."""
    if not array.dtype.hasobject:
        return array.ravel().view(np.uint8).data
    if array.size <= SLICE_VALUES // 8:
        return pack_strings(array)
    return await asyncio.to_thread(pack_strings, array)
