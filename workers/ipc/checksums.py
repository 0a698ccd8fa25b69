"""The record that a cache entry keeps of its own files, by which damage to them is found out.

A file is read again only if its stamp has changed since it reached the disk, so that checking an
entry that nobody has touched costs one `stat` for each file.
"""

import contextlib
import os
import zlib
from pathlib import Path

import msgspec

from ortserve.workers.ipc.weights import stamp

_FILE = ".entry.json"


class _Record(msgspec.Struct):
    model: str
    # By path within the entry: each file's CRC-32, and its stamp when that was last checked.
    files: dict[str, tuple[int, tuple[int, ...]]]


def seal(folder: Path, model: str) -> None:
    """Records the folder's files as that model's, and returns once all is on the disk."""
    record = _Record(model, {})
    for path in folder.rglob("*"):
        flush(path)
        if path.is_file() and path.name != _FILE:
            record.files[str(path.relative_to(folder))] = _checksum(path), stamp(path)
    _write(folder, record)


def is_whole(folder: Path) -> bool:
    try:
        record = _read(folder)
        touched = [name for name, (_, then) in record.files.items() if stamp(folder / name) != then]
        for name in touched:
            now, checksum = stamp(folder / name), record.files[name][0]
            if _checksum(folder / name) != checksum:
                return False
            record.files[name] = checksum, now
    except (OSError, msgspec.DecodeError):
        return False
    if touched:
        # As after a copy of the whole cache. On a full disk, the next start reads them again.
        with contextlib.suppress(OSError):
            _write(folder, record)
    return True


def name(folder: Path, model: str) -> None:
    """For a folder that is listed with the entries, and whose owner checks its files."""
    _write(folder, _Record(model, {}))


def model_of(folder: Path) -> str:
    """Empty where the entry has no record."""
    try:
        return _read(folder).model
    except (OSError, msgspec.DecodeError):
        return ""


def flush(path: Path) -> None:
    """Returns once a file's content, or a folder's names, would outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _read(folder: Path) -> _Record:
    return msgspec.json.decode((folder / _FILE).read_bytes(), type=_Record)


def _write(folder: Path, record: _Record) -> None:
    draft = folder / f"{_FILE}.draft"
    draft.write_bytes(msgspec.json.encode(record))
    flush(draft)
    draft.replace(folder / _FILE)
    flush(folder)
