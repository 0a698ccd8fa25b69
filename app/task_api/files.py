"""Rows that are files, such as pictures and recordings."""

import re
from typing import Any, TypeAlias

from ortserve.app.errors import Invalid
from ortserve.app.protocol.multipart import from_base64

# Its content, or that in base64.
FileRow: TypeAlias = str | bytes | memoryview

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")


def read_file_row(row: Any, key: str, what: str) -> FileRow:
    if isinstance(row, dict) and row.keys() == {key}:
        row = row[key]
    # As TensorFlow Serving's clients send a file, and as Hugging Face's data sets store one.
    if isinstance(row, dict) and (row.keys() == {"b64"} or row.keys() == {"bytes", "path"}):
        row = row.get("b64") or row.get("bytes")
    if not isinstance(row, str | bytes | memoryview):
        raise Invalid(
            f'{what} must be its file in base64: "...", {{"b64": ...}} or {{"{key}": ...}}'
        )
    return row


def file_content(row: FileRow, kind: str) -> bytes | memoryview:
    if not isinstance(row, str):
        return row
    if row.startswith(("http://", "https://")):
        raise Invalid(f"the server fetches no URL; send the {kind}'s bytes, or them in base64")
    try:
        return from_base64(row[match.end() :] if (match := _DATA_URL.match(row)) else row)
    except ValueError:
        raise Invalid(
            f"the {kind} is not base64; send a file's content, and not its name"
        ) from None
