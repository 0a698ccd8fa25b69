"""Reads the `input` of a request for embeddings: texts, or rows of token ids."""

import asyncio
import re
from typing import Any

import msgspec

from ortserve.app.errors import Invalid, TooLarge
from ortserve.app.protocol.documents import explain
from ortserve.app.protocol.scanning import SLICE_BYTES
from ortserve.app.task_api import routes

_TEXTS = msgspec.json.Decoder(str | list[str])
_TEXTS_OR_IDS = msgspec.json.Decoder(str | list[str | int | list[int]])
_ROWS, _IDS = msgspec.json.Decoder(list[msgspec.Raw]), msgspec.json.Decoder(list[int])
_MIXED = "input must hold only strings, only token ids, or only lists of token ids"
_STRAY = re.compile(rb"\]\s*,\s*[^\[\s]")
_NESTED = re.compile(rb"\[\s*\[")
# Decoded, token ids take up to twenty times the bytes of their JSON.
_MAX_ID_BYTES = 16_000_000
# This many are decoded at once, which holds the event loop for a few milliseconds.
_MAX_ROW_BYTES = 1_000_000


async def read_items(given: msgspec.Raw) -> list[Any]:
    """One or more strings, or one or more lists of ids."""
    if _MAX_ROW_BYTES < len(given) <= _MAX_ID_BYTES and _NESTED.match(given):
        return await _rows(given)
    large = len(given) > _MAX_ROW_BYTES
    try:
        items = (_TEXTS if large else _TEXTS_OR_IDS).decode(given)
    except (ValueError, RecursionError) as error:
        if large and isinstance(error, msgspec.ValidationError):
            raise _too_many_ids() from None
        raise _fault(error, given, "input") from None
    kinds = {str} if isinstance(items, str) else set(map(type, items))
    if len(kinds) != 1:
        raise Invalid(_MIXED if kinds else "input is an empty list")
    return [items] if isinstance(items, str) or kinds == {int} else list(items)


async def _rows(given: msgspec.Raw) -> list[list[int]]:
    # Counted before any is made. A number between two rows would hide from a count of brackets.
    text = bytes(given)
    routes.check_size("input", text.count(b"[") - 1, 0)
    if _STRAY.search(text):
        raise Invalid(_MIXED)
    rows, unbroken = [], 0
    for index, row in enumerate(_ROWS.decode(given)):
        if len(row) > _MAX_ROW_BYTES:
            raise _too_many_ids()
        try:
            rows.append(_IDS.decode(row))
        except ValueError as error:
            raise _fault(error, row, f"input[{index}]") from None
        if (unbroken := unbroken + len(row)) > SLICE_BYTES:
            unbroken = 0
            await asyncio.sleep(0)
    return rows


def _too_many_ids() -> TooLarge:
    return TooLarge(
        f"an input this large may hold only strings: token ids may take {_MAX_ROW_BYTES} bytes "
        f"for one text, and {_MAX_ID_BYTES} in all"
    )


def _fault(error: Exception, text: msgspec.Raw, field: str) -> Invalid:
    return Invalid(f"{field}: {explain(error, text).replace('`$', f'`{field}')}")
