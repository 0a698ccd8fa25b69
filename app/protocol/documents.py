"""Reads a JSON body into typed structs, leaving each tensor's values as unparsed text.

Beyond strict JSON, a body may have a byte-order mark, comments, and the bare words NaN and
Infinity. Those cost nothing until the strict parser has failed.
"""

import asyncio
import codecs
import contextlib
import re
from typing import NamedTuple, TypeAlias, TypeVar

import msgspec
from msgspec.json import Decoder

from ortserve.app.errors import Invalid, TooLarge
from ortserve.app.protocol.scanning import Text, bare_slices, count_bytes, made_strict
from ortserve.app.protocol.wording import clip, near

T = TypeVar("T")
# The long arrays of numbers that were lifted out of a body, by the text that stands in for each.
Lifted: TypeAlias = dict[bytes, memoryview]

TOO_DEEP = "the JSON is nested too deeply"
# Each becomes a Python object, of many times the bytes that it takes in the body.
MAX_OBJECTS = 4_000_000

_BLOCK = 1 << 14
_BLOCKS_AT_ONCE = 32
_STOPS = (b'"', b"{", b"}", b"/")
# The quote can only close a key, since nothing else may stand before one that opens a string.
_ARRAY_START = re.compile(rb'[^\\\s,:\[{]"\s*:\s*(\[)')
_ARRAY_END = re.compile(rb'\]\s*(?:,\s*"|\})')
_LONE_SURROGATE = re.compile(
    rb"\\ud[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..)\\ud[c-f]", re.IGNORECASE
)
_BLANK = re.compile(rb"\s*+")
_OFFSET = re.compile(r" \(byte (\d+)\)$")
# What Python's `str`, word processors and shells make of JSON.
_HABITS = {
    re.compile("'|“|”".encode()): "strings take straight double quotes",
    re.compile(rb"None|True|False|nan|inf"): "the words are null, true, false, NaN and Infinity",
}


class Misshapen(Invalid):
    """Valid JSON, but not the document that the route takes."""


class Counted(NamedTuple):
    """A limit on what is decoded in one piece, and the characters that mark one such thing."""

    most: int
    name: str
    marks: bytes


KEYS = Counted(150_000, "keys", b":")
# For a document whose texts are all decoded at once.
STRINGS = Counted(100_000, "strings, lists and objects", b'"[{')
# For one whose large parts stay Raw, to be cut up later.
NOTHING = Counted(0, "", b"")


async def read_document(
    body: bytes | memoryview, decoder: Decoder[T], counted: Counted = KEYS, *, lift: bool = True
) -> tuple[T, Lifted]:
    """Pass each `Raw` field of the result through `resolve`, unless `lift` is off.

    The comments in a writable body are overwritten with blanks.
    """
    lifted: Lifted = {}
    short, checked = body, True
    if len(body) > 2 * _BLOCK:
        stretches = await _stretches(memoryview(body))
        if lift:
            short = _lift_arrays(memoryview(body), stretches, lifted)
        checked = await _check_count(short, counted)
    if checked:
        try:
            return decoder.decode(short), lifted
        except (ValueError, RecursionError):
            pass
    if lifted:
        # A fault is left for the whole body to show, so that its line and column are right.
        with contextlib.suppress(Invalid):
            return await _read_leniently(short, decoder, counted), lifted
    return await _read_leniently(body, decoder, counted), {}


async def _check_count(text: bytes | memoryview, counted: Counted) -> bool:
    """False where it met a comment, whose quotes could hide the rest."""
    if not 0 < counted.most < len(text):
        return True
    if sum(await count_bytes(text, counted.marks)) <= counted.most:
        return True
    halves = 0
    async for piece in bare_slices(text):
        before, comment, _ = piece.partition(b"/")
        # A string has two quotes.
        halves += sum(before.count(mark) * (1 if mark == ord('"') else 2) for mark in counted.marks)
        if halves > 2 * counted.most:
            raise TooLarge(f"the JSON holds over {counted.most} {counted.name}")
        if comment:
            return False
    return True


def resolve(text: Text, lifted: Lifted) -> Text:
    return lifted.get(bytes(text), text) if lifted and len(text) < 32 else text


def explain(error: Exception, text: Text) -> str:
    """Why a parser failed on `text`."""
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, UnicodeError):
        return "the JSON is not UTF-8"
    if isinstance(error, msgspec.ValidationError):
        return clip(str(error), 300)
    found = _OFFSET.search(str(error))
    stop = int(found[1]) if found else len(text)
    if (half := _LONE_SURROGATE.search(text, max(stop - 24, 0), stop + 24)) and half.start() < stop:
        return "the JSON escapes half of a surrogate pair, which is no character"
    if str(error) == "Input data was truncated":
        return "not valid JSON: it ends early; a closing bracket or quote is missing"
    reason = "not valid JSON: " + str(error).removeprefix("JSON is malformed: ")
    if not found:
        return reason
    # For this fault alone, the parser has already stepped over the character.
    offset = stop - ("trailing characters" in reason)
    return reason.removesuffix(found[0]) + _place(bytes(memoryview(text)[: stop + 24]), offset)


def _place(text: bytes, offset: int) -> str:
    line, column = text.count(b"\n", 0, offset) + 1, offset - text.rfind(b"\n", 0, offset)
    place = f" {near(text, offset)} (line {line}, column {column})"
    # The parser has taken the first letter of "nan" for that of "null".
    starts = (offset, offset - 1) if text[offset - 1 : offset] == b"n" else (offset,)
    for habit, advice in _HABITS.items():
        if any(habit.match(text, start) for start in starts):
            return f"{place}; {advice}"
    return place


async def _read_leniently(body: bytes | memoryview, decoder: Decoder[T], counted: Counted) -> T:
    saved = memoryview(body)[3 if body[:3] == codecs.BOM_UTF8 else 0 :]
    if _BLANK.fullmatch(saved):
        raise Invalid("the body is empty, where JSON was expected")
    if 0 in saved[:4]:
        raise Invalid("the body is not JSON in UTF-8; it may be UTF-16 or binary data")
    text = memoryview(bytearray(saved)) if saved.readonly else saved
    # Raw fields view this buffer, so they get the words back.
    async with made_strict(text):
        await _check_count(text, counted)
        try:
            return decoder.decode(text)
        except (ValueError, RecursionError) as error:
            fault = error.with_traceback(None)
    kind = Misshapen if isinstance(fault, msgspec.ValidationError) else Invalid
    raise kind(explain(fault, saved))


def _lift_arrays(
    body: memoryview, stretches: list[tuple[int, int]], lifted: Lifted
) -> bytes | memoryview:
    """The body with its long arrays of numbers replaced by short ones.

    Merely skipping an array holds the parser, and so the event loop, for over a millisecond a
    megabyte. Finding where it ends is thirty times faster, and can pause.
    """
    kept: list[bytes | memoryview] = []
    done = 0
    for start, end in stretches:
        opening = _ARRAY_START.match(body, max(start - 2, 0), start + 256)
        tail = max(start, end - _BLOCK)
        last = tail + bytes(body[tail:end]).rfind(b"]")
        # Nobody reads an array under an unknown key, so the parser must see one that is too deep.
        beginning = bytes(body[start : start + 2048])
        shallow = beginning.count(b"[") - beginning.count(b"]") < 100
        if opening and shallow and _ARRAY_END.match(body, last, end + 1):
            stand_in = b"[-0.0e-0%d]" % len(lifted)
            lifted[stand_in] = body[opening.start(1) : last + 1]
            kept += (body[done : opening.start(1)], stand_in)
            done = last + 1
    return b"".join([*kept, body[done:]]) if lifted else body


async def _stretches(body: memoryview) -> list[tuple[int, int]]:
    """The long spans that hold no string, object or comment."""
    found = []
    start = quotes = braces = 0
    for number, offset in enumerate(range(0, len(body), _BLOCK), 1):
        block = bytes(body[offset : offset + _BLOCK])
        stops = [stop for stop in _STOPS if stop in block]
        if stops:
            end = offset + min(map(block.find, stops))
            if end - start >= _BLOCK:
                found.append((start, end))
            start = offset + max(map(block.rfind, stops)) + 1
            quotes += block.count(b'"')
            braces += block.count(b"{")
            if quotes // 2 + braces > MAX_OBJECTS:
                raise TooLarge(f"the JSON holds over {MAX_OBJECTS} strings, keys and objects")
        if number % _BLOCKS_AT_ONCE == 0:
            await asyncio.sleep(0)
    return found
