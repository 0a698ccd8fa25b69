"""How files arrive: as the parts of a multipart form, or in base64."""

import base64
import io
import math
from typing import Any, cast

from ortserve.app.errors import Invalid
from ortserve.app.protocol.exchange import Request
from ortserve.app.protocol.footprint import COUNTED_BYTES, JSON_START
from ortserve.app.protocol.reading import read_plain
from ortserve.app.protocol.schemas import Json
from ortserve.app.protocol.wording import quoted

_MAX_PARTS = 1024
_SLICE_BYTES = 1 << 18
# The most bytes of Python objects that a byte of JSON becomes, as in `[[]],`.
_GROWTH = 40
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")


def from_base64(text: str) -> bytes:
    """Either alphabet, wrapped or not, padded or not. Raises ValueError."""
    decoded, bare = io.BytesIO(), ""
    # In slices, so that from a thread it does not keep the GIL.
    for start in range(0, len(text), _SLICE_BYTES):
        bare += text[start : start + _SLICE_BYTES].translate(_URL_SAFE)
        whole = len(bare) & -4
        decoded.write(base64.b64decode(bare[:whole], validate=True))
        bare = bare[whole:]
    decoded.write(base64.b64decode(bare + "=" * (-len(bare) % 4), validate=True))
    return decoded.getvalue()


def is_multipart(content_type: bytes) -> bool:
    return content_type[:19].lower() == b"multipart/form-data"


def read_row(request: Request, schema: Json) -> tuple[Json, Json]:
    """A form as the row of this JSON Schema, and as the fields that the schema lacks."""
    properties = schema.get("properties", {})
    files = [name for name, each in properties.items() if _allows(each, "format", "byte")]
    fields: dict[str, list[bytes]] = {}
    for name, value in read_parts(request.headers[b"content-type"], request.body, _MAX_PARTS):
        # The name that most clients give an upload.
        is_the_file = name == "file" and name not in properties and len(files) == 1
        name = files[0] if is_the_file else name.removesuffix("[]")
        fields.setdefault(name, []).append(value)
        is_text = _allows(properties.get(name, {}), "type", "string")
        if len(value) > COUNTED_BYTES and not is_text and JSON_START.match(value):
            request.call.hold(_GROWTH * len(value))
    row: Json = {}
    others: Json = {}
    for name, values in fields.items():
        # A form in a browser sends the fields that were left blank.
        if any(values) or name in schema.get("required", ()):
            (row if name in properties else others)[name] = _field(
                name, values, properties.get(name, {})
            )
    return row, others


def _field(name: str, values: list[bytes], schema: Json) -> Any:
    options = schema.get("anyOf", [schema])
    if lists := [option for option in options if option.get("type") == "array"]:
        items = lists[0].get("items") or {}
        if len(values) > 1 or _allows(items, "format", "byte") or values[0].lstrip()[:1] != b"[":
            return [_field(name, [value], items) for value in values]
    if len(values) > 1:
        raise Invalid(f"the form gives {quoted(name)} twice")
    if _allows(schema, "format", "byte"):
        return values[0]
    try:
        text = values[0].decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Invalid(f"the form's {quoted(name)} is not UTF-8 text, and takes no file") from None
    try:
        return text if _allows(schema, "type", "string") else read_plain(text.encode())
    except (ValueError, RecursionError):
        return text


def _allows(schema: Json, key: str, value: str) -> bool:
    return any(option.get(key) == value for option in schema.get("anyOf", [schema]))


def read_parts(content_type: bytes, body: bytes | memoryview, most: int) -> list[tuple[str, bytes]]:
    from python_multipart.multipart import (
        Field,
        File,
        FormParser,
        MultipartParser,
        parse_options_header,
    )

    parts: list[tuple[str, bytes]] = []
    closed = False

    def keep(name: bytes | None, value: bytes) -> None:
        parts.append(((name or b"").decode(errors="replace"), value))
        if len(parts) > most:
            raise Invalid(f"the form has more than {most} parts")

    def on_field(field: Field) -> None:
        keep(field.field_name, field.value or b"")

    def on_file(file: File) -> None:
        keep(file.field_name, cast(io.BytesIO, file.file_object).getvalue())
        file.close()

    def on_end() -> None:
        nonlocal closed
        closed = True

    try:
        parser = FormParser(
            "multipart/form-data",
            on_field,
            on_file,
            on_end=on_end,
            boundary=parse_options_header(content_type)[1].get(b"boundary"),
            # The body is in memory already, and the file system may be read-only.
            config={"MAX_MEMORY_FILE_SIZE": math.inf},
        )
        try:
            for start in range(0, len(body), _SLICE_BYTES):
                parser.write(bytes(body[start : start + _SLICE_BYTES]))
        finally:
            # They refer back to the parser, and the cycle would hold every part.
            cast(MultipartParser, parser.parser).callbacks = {}
    except ValueError:
        raise Invalid("the body is not a multipart form with the boundary that it names") from None
    if not closed:
        raise Invalid("the multipart form ends before its closing boundary")
    return parts
