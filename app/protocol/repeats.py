"""Recognises a small /v2 request that differs from an earlier one only in its numbers.

Its *skeleton* is its JSON without the arrays of values. The full handler has accepted a body with
the same skeleton, so only the values are left to check, and the reply is a template.
"""

import re
import struct
from collections.abc import Hashable
from typing import NamedTuple

from app.inference.model import Model
from app.inference.repeats import Berth, Layout
from app.protocol.envelope import ENVELOPE, Envelope, Input
from app.protocol.exchange import BINARY, JSON, Reply
from app.protocol.reading import FLAT, FORMATS
from app.protocol.writing import write_values
from workers.arena import aligned
from workers.tensors import DATATYPES, DTYPES, Array, Tensors

# Beyond these, the values cost more than the bookkeeping that a repeat saves.
MOST_BODY_BYTES = 8 * 1024
MOST_OUTPUT_BYTES = 16 * 1024
_MOST_SKELETONS = 1024
# Requiring the closing bracket would take quadratic time on a body that has none.
_cut_out_values = re.compile(rb'"data" ?: ?(\[[^\]]*\]?)').split


def dissect(body: bytes, json_length: bytes | None) -> tuple[Hashable, list[bytes], bytes]:
    """The skeleton, the arrays of values, and the binary section. No skeleton if raw."""
    tail = b""
    if json_length is not None:
        end = int(json_length) if json_length.isdigit() and len(json_length) < 9 else 0
        if not 0 < end <= len(body):
            return None, [], b""
        body, tail = body[:end], body[end:]
    pieces = _cut_out_values(body)
    return (json_length is None, len(tail), *pieces[::2]), pieces[1::2], tail


class Repeat:
    def __init__(
        self, envelope: Envelope, layout: Layout, template: bytes, binary: bool, rows: int
    ) -> None:
        self.layout = layout
        self.rows = rows
        self.timeout = (envelope.parameters.timeout or 0) / 1e6 if envelope.parameters else 0
        self._template = template
        self._binary = binary
        self.header_lines = b"content-type: %s\r\n" % (BINARY if binary else JSON)
        if binary:
            self.header_lines += b"inference-header-content-length: %d\r\n" % len(template)
        self._arrays, self._blobs = [], []
        start = 0
        for tensor, placed in zip(envelope.inputs, layout.inputs, strict=True):
            if _in_binary(tensor):
                end = start + placed.size
                self._blobs.append(
                    (slice(placed.offset, placed.offset + placed.size), slice(start, end))
                )
                start = end
            else:
                count = placed.size // DTYPES[placed.datatype].itemsize
                packer = struct.Struct(f"<{count}{FORMATS[placed.datatype]}")
                self._arrays.append((FLAT[placed.datatype].decode, packer.pack_into, placed.offset))

    def fill(self, berth: Berth, arrays: list[bytes], tail: bytes) -> bool:
        """False for values that are unusual, wrong or miscounted: the full handler says which."""
        memory = berth.memory
        try:
            for (decode, pack_into, offset), text in zip(self._arrays, arrays, strict=False):
                pack_into(memory, offset, *decode(text))
        except (ValueError, OverflowError, struct.error):
            return False
        for place, source in self._blobs:
            memory[place] = tail[source]
        return True

    def reply(self, outputs: list[Array]) -> bytes:
        if self._binary:
            return b"".join([self._template, *[array.tobytes() for array in outputs]])
        return self._template % tuple(map(write_values, outputs))


class Answered(NamedTuple):
    """A small request, and what the full handler made of it."""

    body: bytes
    json_length: bytes | None
    inputs: Tensors
    # In the order of the reply.
    outputs: Tensors
    reply: Reply
    rows: int


def remember(model: Model, answered: Answered) -> None:
    skeleton = dissect(answered.body, answered.json_length)[0]
    known = model.repeats
    if skeleton is None:
        return
    if skeleton not in known:
        # Only a second sight is worth the work: a body with its own `id` never has one.
        if len(known) >= _MOST_SKELETONS:
            known.clear()
        known[skeleton] = None
    elif known[skeleton] is None:
        known[skeleton] = _learn(model, answered) or False


def _learn(model: Model, answered: Answered) -> Repeat | None:
    body, json_length, inputs, outputs, reply, rows = answered
    plan = model.plan(inputs, tuple(outputs))
    if len(plan.cuts) > 1 or plan.key is None or plan.room > MOST_OUTPUT_BYTES:
        return None
    arrays = [*inputs.values(), *outputs.values()]
    if not all(array.size and DATATYPES[array.dtype] in FORMATS for array in arrays):
        return None
    layout = Layout(model, plan, inputs, outputs)
    envelope = _numbered(body if json_length is None else body[: int(json_length)])
    if envelope is None or layout.room != aligned(plan.room):
        return None
    # The template is right if it gives this very reply, which rules out mixed forms.
    whole, binary = b"".join(reply.chunks), reply.content_type == BINARY
    if binary:
        template = bytes(reply.chunks[0])
    else:
        template = b'"data":%b'.join(_cut_out_values(whole.replace(b"%", b"%%"))[::2])
    repeat = Repeat(envelope, layout, template, binary, rows)
    gaps = len(_cut_out_values(bytes(reply.chunks[0]))) // 2
    if gaps != (0 if binary else len(outputs)):
        return None
    return repeat if repeat.reply([array.ravel() for array in outputs.values()]) == whole else None


def _numbered(head: bytes) -> Envelope | None:
    """The envelope, if the arrays that were cut out are exactly its inputs' values, in order."""
    first, *rest = _cut_out_values(head)[::2]
    # Strings, so that no array of numbers that was left in place can pass for a mark.
    numbered = first + b"".join(b'"data":["%d"]%s' % pair for pair in enumerate(rest))
    try:
        envelope = ENVELOPE.decode(numbered)
    except (ValueError, RecursionError):
        return None
    found = [bytes(tensor.data) for tensor in envelope.inputs if not _in_binary(tensor)]
    classes = any(o.parameters and o.parameters.classification for o in envelope.outputs or ())
    return envelope if found == [b'["%d"]' % n for n in range(len(rest))] and not classes else None


def _in_binary(tensor: Input) -> bool:
    return tensor.parameters is not None and tensor.parameters.binary_data_size is not None
