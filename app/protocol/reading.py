"""From the text of a JSON array to a flat array of one datatype. Nothing is cast or wrapped."""

import asyncio
import json
import json.scanner
import math
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import simdjson

from ortserve.app.errors import Invalid
from ortserve.app.protocol.documents import TOO_DEEP, explain
from ortserve.app.protocol.scanning import (
    SLICE_BYTES,
    Text,
    has_numbers_throughout,
    without_strings,
)
from ortserve.app.protocol.wording import clip, near, quoted
from ortserve.workers.ipc.tensors import DTYPES, Array, Shape

# Below this, a list of Python numbers is cheaper than NumPy's fixed cost for a range check.
SHORT_BYTES = 768
_MAX_DEPTH = 1000
_LONG_BYTES = 1 << 21

_FLOATS = {"FP16", "FP32", "FP64", "BF16"}
_LIMITS = {
    name: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    for name, dtype in DTYPES.items()
    if "INT" in name
}
# NumPy's type codes are also those of `struct`, once the sizes of C's long are pinned.
FORMATS = {
    name: {"l": "q", "L": "Q"}.get(dtype.char, dtype.char)
    for name, dtype in DTYPES.items()
    if name.startswith(("INT", "UINT", "FP"))
}
_KINDS: dict[str, type] = {
    **dict.fromkeys(_LIMITS, int),
    **dict.fromkeys(_FLOATS, float),
    "BOOL": bool,
    "BYTES": str,
}
_EXPECTED = {int: "integers", float: "numbers", bool: "true or false", str: "strings"}
FLAT = {name: msgspec.json.Decoder(list[kind]) for name, kind in _KINDS.items()}  # type: ignore[valid-type]
_PARSER = simdjson.Parser()
MISFITS = (ValueError, OverflowError, struct.error)


def read_flat(text: Text, datatype: str) -> Array | None:
    """The quickest way for a short, flat and faultless array. None for any other."""
    code = FORMATS.get(datatype)
    try:
        if code and len(text) <= SHORT_BYTES:
            values = FLAT[datatype].decode(text)
            return np.frombuffer(struct.pack(f"<{len(values)}{code}", *values), DTYPES[datatype])
        if datatype in ("BOOL", "BYTES"):
            return np.array(FLAT[datatype].decode(text), DTYPES[datatype])
    except MISFITS:
        pass
    return None


class Packer(NamedTuple):
    """As `read_flat` for one shape: `np.ndarray(shape, dtype, pack(*decode(text)))`.

    That raises one of MISFITS for values that are unusual, wrong or miscounted.
    """

    shape: Shape
    dtype: np.dtype[Any]
    pack: Callable[..., bytes]
    decode: Callable[[Text], list[Any]]


def packer(shape: Shape, datatype: str) -> Packer | None:
    count = math.prod(shape)
    if datatype not in FORMATS or not 0 < count < SHORT_BYTES:
        return None
    pack = struct.Struct(f"<{count}{FORMATS[datatype]}").pack
    return Packer(shape, DTYPES[datatype], pack, FLAT[datatype].decode)


def read_values(text: Text, name: str, datatype: str) -> Array:
    """The values of a flat or nested JSON array, in order, for the input `name`."""
    array = read_flat(text, datatype)
    if array is None:
        array = _read_numbers(bytes(text), datatype)
    return _read_one_by_one(text, name, datatype) if array is None else array


async def read_long_values(text: Text, name: str, datatype: str, most: float = math.inf) -> Array:
    """As `read_values`, letting other requests run after each slice. May stop past `most`."""
    if len(text) <= SLICE_BYTES:
        return read_values(text, name, datatype)
    if datatype == "BYTES":
        parts = []
        for piece in _slices(memoryview(text), name, strings=True):
            parts.append(read_values(piece, name, datatype))
            await asyncio.sleep(0)
        return np.concatenate(parts)
    # Room for as many as the text could hold. Pages that stay unwritten cost no memory.
    values, end = np.empty(int(min(len(text) // 2, most + SLICE_BYTES)), DTYPES[datatype]), 0
    for piece in _slices(memoryview(text), name):
        part = read_values(piece, name, datatype)
        if end > most or end + len(part) > len(values):
            raise Invalid(f"input {quoted(name)} has more values than its shape holds")
        values[end : end + len(part)] = part
        end += len(part)
        await asyncio.sleep(0)
    return values[:end]


def _slices(text: memoryview, name: str, strings: bool = False) -> Iterator[bytes]:
    """Cuts at commas, and closes and reopens the brackets, so that each slice is JSON itself."""
    start = depth = 0
    blank = without_strings if strings else bytes
    while start <= len(text):
        size = SLICE_BYTES
        while b"," not in (piece := blank(text[start : start + size])) and len(piece) == size:
            size *= 8
        last = start + size >= len(text)
        if not last:
            piece = piece[: piece.rfind(b",")]
        if b"{" in piece or (not strings and b'"' in piece):
            found = "an object" if strings else "a string or an object"
            raise Invalid(f"input {quoted(name)} has {found} among its values")
        opened = depth
        if b"[" in piece or b"]" in piece:
            depth += piece.count(b"[") - piece.count(b"]")
        if depth > _MAX_DEPTH:
            raise Invalid(f"input {quoted(name)}: {TOO_DEEP}")
        bare = piece.strip()
        if last != (depth == 0) or depth < 0 or bare[:1] in b"]" or bare.endswith(b"["):
            raise Invalid(f"input {quoted(name)}: not valid JSON: a stray comma or bracket")
        yield b"".join((b"[" * opened, text[start : start + len(piece)], b"]" * depth))
        start += len(piece) + 1


def _read_numbers(text: bytes, datatype: str) -> Array | None:
    """With no Python object for each number. None where a value is unusual or wrong."""
    if datatype in _FLOATS:
        code, wide = "d", "<f8"
    elif datatype in _LIMITS:
        code, wide = ("u", "<u8") if datatype == "UINT64" else ("i", "<i8")
    else:
        return None
    # A parser keeps the memory of the largest text that it has seen.
    parser = _PARSER if len(text) <= 2 * SLICE_BYTES else simdjson.Parser()
    try:
        values = np.frombuffer(parser.parse(text).as_buffer(of_type=code), wide)  # type: ignore
    except (ValueError, TypeError, RuntimeError, AttributeError):
        return None
    if values.dtype == DTYPES[datatype] or not values.size:
        return values.astype(DTYPES[datatype], copy=False)
    if datatype in _LIMITS:
        low, high = _LIMITS[datatype]
        fits = low <= values.min() and values.max() <= high
        return values.astype(DTYPES[datatype]) if fits else None
    with np.errstate(over="ignore"):
        narrow = values.astype(DTYPES[datatype])
    return None if np.isinf(narrow).any() else narrow


def _read_one_by_one(text: Text, name: str, datatype: str) -> Array:
    """Reads NaN, Infinity and nested strings or booleans, and names the value that is wrong."""
    try:
        nested = read_plain(text)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"input {quoted(name)}: {explain(error, text)}") from None
    if not isinstance(nested, list):
        raise Invalid(f"input {quoted(name)} expects an array of values, got {_spelt(nested)}")
    values = _flattened(nested)
    kind = _KINDS[datatype]
    for value in values:
        if type(value) is not kind and not (kind is float and type(value) is int):
            expected = f"{_EXPECTED[kind]} ({datatype})"
            raise Invalid(f"input {quoted(name)} expects {expected}, got {_spelt(value)}")
    if kind is int:
        low, high = _LIMITS[datatype]
        for value in values:
            if not low <= value <= high:
                expected = f"{datatype} values from {low} to {high}"
                raise Invalid(f"input {quoted(name)} expects {expected}, got {_spelt(value)}")
    if kind is float:
        return _narrowed(values, name, datatype)
    return np.array(values, DTYPES[datatype])


def read_plain(text: Text) -> Any:
    """As Python objects, NaN and Infinity included. Raises what `explain` can put in words."""
    # In a thread, the scanner in C lets go of the GIL only in the hooks for numbers.
    quick = len(text) < _LONG_BYTES or has_numbers_throughout(text)
    try:
        return (_PLAIN if quick else _INTERRUPTIBLE).decode(str(text, "utf-8"))
    except json.JSONDecodeError as error:
        # Its position would count from the start of `text`, and not of the body.
        raise ValueError(f"{error.msg} {near(bytes(text), error.pos)}") from None


def _whole(number: str) -> int:
    if len(number) > 400:
        raise msgspec.ValidationError(f"{clip(number)} is too large for any datatype")
    return int(number)


def _finite(number: str) -> float:
    if math.isinf(value := float(number)):
        raise msgspec.ValidationError(f"{clip(number)} is too large for any datatype")
    return value


_PLAIN = json.JSONDecoder(parse_float=_finite, parse_int=_whole)
_INTERRUPTIBLE: Any = json.JSONDecoder(parse_float=_finite, parse_int=_whole)
_INTERRUPTIBLE.scan_once = json.scanner.py_make_scanner(_INTERRUPTIBLE)  # type: ignore[attr-defined]


def _flattened(nested: list[Any]) -> list[Any]:
    values = []
    open_lists = [iter(nested)]
    while open_lists:
        for value in open_lists[-1]:
            if type(value) is list:
                open_lists.append(iter(value))
                break
            values.append(value)
        else:
            open_lists.pop()
    return values


def _narrowed(values: list[float], name: str, datatype: str) -> Array:
    try:
        wide = np.array(values, np.float64)
    except OverflowError:
        culprit = max((value for value in values if type(value) is int), key=abs)
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            narrow = wide.astype(DTYPES[datatype])
            overflowed = np.isinf(narrow) & np.isfinite(wide)
        if not overflowed.any():
            return narrow
        culprit = values[overflowed.argmax()]
    raise Invalid(f"input {quoted(name)} got {_spelt(culprit)}, which is too large for {datatype}")


def _spelt(value: object) -> str:
    return "an object" if isinstance(value, dict) else clip(json.dumps(value), 40)
