"""Looks through long JSON a slice at a time, with a pause for other requests after each.

A parser holds the event loop until it is done, also from a thread, since it keeps the GIL. So
whatever it would turn into many objects is first counted or cut up here.
"""

import asyncio
import contextlib
import re
from array import array
from collections.abc import AsyncIterator
from typing import TypeAlias

import msgspec
import numpy as np

from ortserve.workers.ipc.tensors import Array

Text: TypeAlias = bytes | memoryview | msgspec.Raw

# About a third of a millisecond of parsing, after which other requests may run.
SLICE_BYTES = 1 << 17
_COUNTING_BYTES = 1 << 19
_STEPS = bytes((byte in b"[{") + 255 * (byte in b"]}") for byte in range(256))
_BLANKS = bytes(byte if byte == ord("\n") else ord(" ") for byte in range(256))
_CONTINUATIONS = bytes(range(0x80, 0xC0))
_DIGIT = re.compile(rb"\d")
_OPENING = re.compile(rb'"|//|/\*|NaN|Infinity')
_MASKS = {b"NaN": b"0e0", b"Infinity": b"0e000000"}
# What may follow an opening, and the length of what then closes it.
_INSIDES = {
    b'"': (re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL), 1),
    b"//": (re.compile(rb"[^\n]*+"), 0),
    b"/*": (re.compile(rb"(?:[^*]++|\*(?=[^/]))*+"), 2),
}


async def count_bytes(text: Text, wanted: bytes) -> list[int]:
    """How often each occurs, within strings too."""
    whole, counts = np.frombuffer(text, np.uint8), [0] * len(wanted)
    for start in range(0, len(whole), _COUNTING_BYTES):
        if start:
            await asyncio.sleep(0)
        piece = whole[start : start + _COUNTING_BYTES]
        for index, byte in enumerate(wanted):
            counts[index] += int(np.count_nonzero(piece == byte))
    return counts


def without_strings(text: bytes | memoryview) -> bytes:
    """As long as it was, with zeros for all that lies between quotes."""
    return _emptied(bytes(text))[0]


def _emptied(text: bytes) -> tuple[bytes, bytes]:
    """Also what must go before the text that follows, where this ends within a string."""
    parts = text.replace(b"\\\\", b"__").replace(b'\\"', b"__").split(b'"')
    opened = b"" if len(parts) % 2 else b'"\\' if parts[-1].endswith(b"\\") else b'"'
    parts[1::2] = map(bytes, map(len, parts[1::2]))
    return b'"'.join(parts), opened


async def bare_slices(text: Text) -> AsyncIterator[bytes]:
    """As `without_strings`."""
    view, opened = memoryview(text), b""
    for start in range(0, len(view), SLICE_BYTES):
        if start:
            await asyncio.sleep(0)
        piece, added = opened + view[start : start + SLICE_BYTES], len(opened)
        if b'"' in piece:
            piece, opened = _emptied(piece)
        yield piece[added:]


async def has_more_characters(text: Text, most: int) -> bool:
    """Whether its strings have over `most` characters for certain."""
    view, start, least = memoryview(text), 0, 0.0
    if len(view) > most:
        async for piece in bare_slices(view):
            saved = bytes(view[start : (start := start + len(piece))])
            later_bytes = len(saved) - len(saved.translate(None, _CONTINUATIONS))
            # At worst, two escapes of six bytes are one character.
            if (least := least + piece.count(0) - later_bytes - 5.5 * saved.count(b"\\")) > most:
                return True
    return False


def has_numbers_throughout(text: Text) -> bool:
    view, opened = memoryview(text), b""
    for start in range(0, len(view) - SLICE_BYTES, SLICE_BYTES):
        piece, opened = _emptied(opened + view[start : start + SLICE_BYTES])
        if not _DIGIT.search(piece):
            return False
    return True


async def separators(text: Text) -> AsyncIterator[Array]:
    """The offsets of the commas between an array's own entries, for each slice that has any."""
    start = depth = 0
    async for piece in bare_slices(text):
        if any(mark in piece for mark in b"[]{},"):
            depths = depth + np.frombuffer(piece.translate(_STEPS), np.int8).cumsum(dtype=np.int32)
            commas = np.flatnonzero((np.frombuffer(piece, np.uint8) == ord(",")) & (depths == 1))
            depth = int(depths[-1])
            if len(commas):
                yield start + commas
        start += len(piece)


@contextlib.asynccontextmanager
async def made_strict(text: memoryview) -> AsyncIterator[None]:
    """Blanks the comments for good. Within the block, NaN and Infinity are numbers as long."""
    words = array("q")
    at = work = 0
    opening = None
    while at < len(text):
        # Room for the longest word, however short a slice is.
        start, end = at, at + SLICE_BYTES + 8
        if opening:
            inside, closing = _INSIDES[opening]
            at = found.end() if (found := inside.match(text, at, end)) else at
            ended = at == start or at < end - 1
            at = min(at + closing * ended, len(text))
            if opening != b'"':
                text[start:at] = bytes(text[start:at]).translate(_BLANKS)
            opening = None if ended else opening
        elif found := _OPENING.search(text, at, end):
            mark, at = bytes(found[0]), found.end()
            if mark in _MASKS:
                words.append(at - len(mark) if mark == b"NaN" else ~(at - len(mark)))
            else:
                opening = mark
            if mark != b'"':
                text[found.start() : at] = _MASKS.get(mark, b"  ")
        else:
            at = end - 7
        # A step of this loop takes as long as a search through some hundred bytes.
        if (work := work + 256 + at - start) > SLICE_BYTES:
            work = 0
            await asyncio.sleep(0)
    yield
    for number, offset in enumerate(words, 1):
        word, at = (b"NaN", offset) if offset >= 0 else (b"Infinity", ~offset)
        text[at : at + len(word)] = word
        if number % 4096 == 0:
            await asyncio.sleep(0)
