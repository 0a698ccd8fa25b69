"""The multipart form of a transcription request. Every field is honoured or refused by name."""

import re
from dataclasses import dataclass
from typing import Any

from ortserve.app.errors import Invalid, Unsupported
from ortserve.app.protocol.multipart import is_multipart, read_parts

_MAX_PARTS = 32
_MAX_TEXT_BYTES = 16384
FORMATS = ("json", "text", "verbose_json", "srt", "vtt")
_UNTIMED = FORMATS[:2]
_GRANULARITIES = ("timestamp_granularities", "timestamp_granularities[]")
_REASONS = {
    "timestamp_granularities": "it can be 'segment' or 'word', with the format verbose_json",
    "chunking_strategy": "recordings are always cut where nobody speaks, as with 'auto'",
    "stream": "it can be true or false, and true only with the format json or text",
    "temperature": "it must be a number from 0 to 1",
}

SCHEMA: dict[str, Any] = {
    "file": {"type": "string", "format": "binary", "description": "The recording."},
    "model": {"type": "string"},
    "language": {"type": "string", "description": "An ISO 639-1 code. Detected if left out."},
    "prompt": {"type": "string", "description": "Text whose spelling and style to follow."},
    "response_format": {"type": "string", "enum": list(FORMATS), "default": "json"},
    "temperature": {
        "type": "number",
        "minimum": 0,
        "maximum": 1,
        "description": "The first to try. A window that fails is tried hotter.",
    },
    "timestamp_granularities[]": {
        "type": "array",
        "items": {"type": "string", "enum": ["segment", "word"]},
    },
    "stream": {"type": "boolean", "default": False},
}


@dataclass(frozen=True)
class AudioForm:
    file: bytes
    model: str
    language: str
    prompt: str
    response_format: str
    temperature: float | None = None
    stream: bool = False
    words: bool = False

    @property
    def is_timed(self) -> bool:
        return self.response_format not in _UNTIMED


def read_form(content_type: bytes, body: bytes | memoryview) -> AudioForm:
    parts = _parts(content_type, body)
    file = parts.pop("file", None)
    if file is None:
        raise Invalid("the form has no 'file'")
    # A form in a browser sends the fields that were left blank.
    fields = {name: text for name, value in parts.items() if (text := _text(name, value))}
    texts = [fields.pop(name, "") for name in ("model", "language", "prompt")]
    if (format := fields.pop("response_format", "json")) not in FORMATS:
        raise Invalid(f"'response_format' must be one of {', '.join(FORMATS)}, not {format[:40]!r}")
    for name, value in fields.items():
        if not _is_honoured(name, value.lower(), format):
            reason = _REASONS.get(name.partition("[")[0], "the fields are " + ", ".join(SCHEMA))
            raise Invalid(f"{name[:40]!r} = {value[:40]!r} is not supported: {reason}")
    temperature = float(fields["temperature"]) if "temperature" in fields else None
    stream = fields.get("stream", "").lower() == "true"
    words = any("word" in fields.get(name, "").lower() for name in _GRANULARITIES)
    return AudioForm(file, texts[0], texts[1], texts[2], format, temperature, stream, words)


def _is_honoured(name: str, value: str, format: str) -> bool:
    match name:
        case "temperature":
            return (
                bool(re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)(e-[0-9]+)?", value))
                and float(value) <= 1
            )
        case "stream":
            return value == "false" or (value == "true" and format in _UNTIMED)
        case _ if name in _GRANULARITIES:
            allowed = ("segment", "word") if format == "verbose_json" else ("segment",)
            return all(each in allowed for each in value.split(",")) and format not in _UNTIMED
    return (name, value) == ("chunking_strategy", "auto")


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
        parts[name] = value if parts.get(name, value) == value else parts[name] + b"," + value
    return parts
