"""A folder of images or of recordings, at any depth, in the order of their paths."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ortserve.app.bulk.inputs.folders import stamp
from ortserve.app.bulk.inputs.window import Column, Window, WindowLimit
from ortserve.app.errors import UserError
from ortserve.app.protocol.wording import listed

PATH = "path"


class FileKind(NamedTuple):
    # The column that holds each file's content, and what several of them are called.
    column: str
    plural: str
    suffixes: tuple[str, ...]

    def first_in(self, files: Sequence[str]) -> str | None:
        return next((name for name in files if name.lower().endswith(self.suffixes)), None)


IMAGES = FileKind(
    "image",
    "images",
    (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"),
)
RECORDINGS = FileKind(
    "audio",
    "recordings",
    (
        *(".wav", ".wave", ".w64", ".mp3", ".mp2", ".mpga", ".flac", ".ogg", ".oga", ".opus"),
        *(".m4a", ".m4b", ".aac", ".weba", ".mka", ".aif", ".aiff", ".aifc", ".caf", ".au", ".amr"),
        *(".wma", ".mp4", ".m4v", ".mov", ".3gp", ".webm", ".mkv", ".ogv", ".avi", ".wmv", ".asf"),
        *(".spx", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
        # These cannot be decoded, and are rows so that each is reported.
        *(".ape", ".wv", ".ac3", ".flv", ".gsm", ".sph", ".dss"),
    ),
)


class FileFolder:
    def __init__(self, folder: Path, files: Sequence[str], kind: FileKind) -> None:
        self._folder, self._column = folder, kind.column
        self._stamps = {n: stamp(folder / n) for n in files if n.lower().endswith(kind.suffixes)}
        self._files = list(self._stamps)
        self.names, self.rows, self.notes = [PATH, kind.column], len(self._files), []
        if others := [name for name in files if name not in self._stamps]:
            self.notes.append(
                f"{len(others)} files are left out, as no {kind.plural}: {listed(others[:3])}"
            )

    def digest(self) -> str:
        whole = hashlib.sha256()
        for name in self._files:
            content = self._content(name, {}, 0)
            whole.update(os.fsencode(name) + b"\0" + hashlib.sha256(content).digest())
        return whole.hexdigest()

    def read(self, span: range, names: Sequence[str], limit: WindowLimit) -> Iterator[Window]:
        first = span.start
        while first < span.stop:
            contents: list[bytes] = []
            faults: dict[int, str] = {}
            size = 0
            for name in self._files[first : min(span.stop, first + limit.rows)]:
                contents.append(self._content(name, faults, len(contents)))
                if (size := size + len(contents[-1])) >= limit.bytes:
                    break
            files = self._files[first : first + len(contents)]
            paths = [os.fsencode(name).decode(errors="backslashreplace") for name in files]
            columns: dict[str, Column] = {PATH: paths, self._column: contents}
            yield Window(first, len(contents), {n: columns[n] for n in names}, faults, files=paths)
            first += len(contents)

    def _content(self, name: str, faults: dict[int, str], place: int) -> bytes:
        try:
            content = (self._folder / name).read_bytes() if self._stamps[name] else b""
        except OSError as error:
            content, faults[place] = b"", f"it cannot be read: {error.strerror}"
        if stamp(self._folder / name) != self._stamps[name]:
            raise UserError(f"{self._folder / name} changed while the folder was being read")
        return content
