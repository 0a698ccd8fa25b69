"""Reads the small files beside a model, and keeps the paths that they name inside its folder."""

import json
import os
from pathlib import Path, PurePosixPath
from typing import Any
from unicodedata import normalize

from ortserve.app.errors import UserError

# Far above any real configuration or label file, and far below weights named by mistake.
MAX_TEXT_BYTES = 16 << 20


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}") from None
    if len(content) > MAX_TEXT_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MB")
    return content


def read_text(path: Path) -> str:
    """With no byte-order mark, and every line ending a plain newline."""
    content = read_bytes(path)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: the text is not UTF-8; save it as UTF-8") from None
    if "\0" in text:
        raise UserError(f"{path}: the text is not UTF-8; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, kind: type = dict) -> Any:
    """The file's object (or list), which is empty where there is no such file."""
    if not path.is_file():
        return kind()
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        raise UserError(f"{path} must hold a JSON {'object' if kind is dict else 'list'}")
    return value


def inside(folder: Path, relative: str, setting: str) -> Path:
    """`folder / relative`, which may not lead out of the folder.

    Links are followed: only the operator can make one, and caches and volumes are full of them.
    """
    path = PurePosixPath(relative)
    if not path.parts or path.is_absolute() or ".." in path.parts or not relative.isprintable():
        raise UserError(f"{setting} must name a file inside the model's folder, not {relative!r}")
    # macOS stores an accent apart from its letter, and a keyboard types the two as one.
    spellings = (folder / normalize(form, relative) for form in ("NFC", "NFD"))
    return next(filter(os.path.exists, (folder / path, *spellings)), folder / path)


def existing(folder: Path, relative: str, setting: str) -> Path:
    path = inside(folder, relative, setting)
    if not os.path.isfile(path):
        raise UserError(f"{setting} names {relative!r}, which is not a file in {folder}")
    return path


def visible(folder: Path, pattern: str) -> list[Path]:
    """What matches, less the hidden files that editors, rsync and macOS leave about."""
    matches = folder.glob(pattern)
    return sorted(
        path
        for path in matches
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
