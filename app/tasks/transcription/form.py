"""The multipart form of a transcription request. Every field is honoured or refused by name."""

import re
from dataclasses import dataclass
from typing import Any

from app.errors import Invalid, Unsupported
from app.protocol.multipart import is_multipart, read_parts

_MAX_PARTS = 32
_MAX_TEXT_BYTES = 16384
_NO_TIMESTAMPS = "this server gives no timestamps"
_REASONS = {
    "timestamp_granularities": _NO_TIMESTAMPS,
    "chunking_strategy": "long recordings are always cut at quiet points, as with 'auto'",
    "stream": "the text is sent whole",
    "temperature": "decoding is greedy, so it can only be 0",
}

SCHEMA: dict[str, Any] = {
    "file": {"type": "string", "format": "binary", "description": "The recording."},
    "model": {"type": "string"},
    "language": {"type": "string", "description": "An ISO 639-1 code. Detected if left out."},
    "prompt": {"type": "string", "description": "Text whose spelling and style to follow."},
    "response_format": {"type": "string", "enum": ["json", "text"], "default": "json"},
    "temperature": {"type": "number", "enum": [0], "default": 0},
}


@dataclass(frozen=True)
class Form:
    file: bytes
    model: str
    language: str
    prompt: str
    response_format: str


def read_form(content_type: bytes, body: bytes | memoryview) -> Form:
    parts = _parts(content_type, body)
    file = parts.pop("file", None)
    if file is None:
        raise Invalid("the form has no 'file'")
    # A form in a browser sends the fields that were left blank.
    fields = {name: text for name, value in parts.items() if (text := _text(name, value))}
    form = Form(
        file=file,
        model=fields.pop("model", ""),
        language=fields.pop("language", ""),
        prompt=fields.pop("prompt", ""),
        response_format=fields.pop("response_format", "json"),
    )
    if form.response_format not in ("json", "text"):
        raise Invalid(
            f"'response_format' must be json or text, not {form.response_format[:40]!r}: "
            + _NO_TIMESTAMPS
        )
    for name, value in fields.items():
        if not _asks_for_the_default(name, value):
            reason = _REASONS.get(name.partition("[")[0], "the fields are " + ", ".join(SCHEMA))
            raise Invalid(f"{name[:40]!r} = {value[:40]!r} is not supported: {reason}")
    return form


def _asks_for_the_default(name: str, value: str) -> bool:
    if name == "temperature":
        return re.fullmatch(r"0*\.?0+|0\.", value) is not None
    return (name, value.lower()) in {("stream", "false"), ("chunking_strategy", "auto")}


def _text(name: str, value: bytes) -> str:
    if len(value) > _MAX_TEXT_BYTES:
        raise Invalid(f"{name[:40]!r} is longer than {_MAX_TEXT_BYTES} bytes")
    try:
        return value.decode().strip()
    except UnicodeDecodeError:
        raise Invalid(f"{name[:40]!r} is not UTF-8 text") from None


def _parts(content_type: bytes, body: bytes | memoryview) -> dict[str, bytes]:
    if not is_multipart(content_type):
        raise Unsupported("Content-Type must be multipart/form-data, with the recording as 'file'")
    parts: dict[str, bytes] = {}
    for name, value in read_parts(content_type, body, _MAX_PARTS):
        if name in parts and not name.endswith("[]"):
            raise Invalid(f"the form gives {name[:40]!r} twice")
        parts[name] = value
    return parts
