"""Counts against `--memory` what a request's text will become, before it is made.

`0,` is two bytes of JSON and eight of a tensor, and a string of two letters is a Python object of
sixty. The figures are those of CPython on 64 bits.
"""

import re

from ortserve.app.formats.entry import Signature
from ortserve.app.inference.call import Call
from ortserve.app.protocol.scanning import Text, count_bytes
from ortserve.app.protocol.writing import write_values
from ortserve.workers.ipc.tensors import DTYPES, Tensors

# Less than this is not worth the counting, as with bodies that stay out of the arena.
COUNTED_BYTES = 32 * 1024
# An object and its place in a list.
_NUMBER, _STRING, _LIST, _DICT = 40, 64, 72, 200
# An element of a BYTES tensor is also encoded again, for the worker.
_ELEMENT = 160
_SAMPLE_VALUES = 512
JSON_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*+[{\[]")


async def hold_objects(call: Call, text: Text) -> None:
    """For JSON that becomes Python objects. Any other text is left uncounted."""
    if len(text) > COUNTED_BYTES and JSON_START.match(text):
        commas, quotes, lists, dicts, *wide = await count_bytes(text, b',"[{\\\xf0')
        objects = _NUMBER * commas + _STRING * quotes // 2 + _LIST * lists + _DICT * dicts
        # A string is made by way of a copy. One emoji gives each of its characters four bytes,
        # and an escape may be one.
        call.hold((5 if any(wide) else 2) * len(text) + objects)


async def hold_tensors(call: Call, text: Text, signature: Signature, copies: int = 0) -> None:
    """For JSON that becomes these inputs, and of which the reader makes `copies` on the way."""
    commas, quotes, dicts = await count_bytes(text, b',"{')
    dtypes = [DTYPES[port.datatype] for port in signature.inputs.values()]
    widest = max((dtype.itemsize for dtype in dtypes), default=0)
    copies += 2 * any(dtype.hasobject for dtype in dtypes)
    call.hold(copies * len(text) + widest * commas + _ELEMENT * quotes // 2 + _DICT * dicts)


def hold_strings(call: Call, size: int, count: int) -> None:
    """For `size` bytes that are said to hold `count` strings, each after its length."""
    if size > COUNTED_BYTES:
        call.hold(2 * size + _ELEMENT * min(count, size // 4))


def hold_json_of(call: Call, outputs: Tensors) -> None:
    """For a reply's text, judged by a sample of its values."""
    for array in outputs.values():
        if array.nbytes > COUNTED_BYTES:
            sample = array.flat[:: max(1, array.size // _SAMPLE_VALUES) | 1]
            call.hold(len(write_values(sample)) * array.size // len(sample))
