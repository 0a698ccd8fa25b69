"""A folder of images, at any depth, in the order of their paths."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ortserve.app.bulk.inputs.folders import stamp
from ortserve.app.bulk.inputs.window import Column, Limit, Window
from ortserve.app.errors import UserError
from ortserve.app.protocol.wording import listed

PATH, IMAGE = "path", "image"
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")


class ImageFolder:
    def __init__(self, folder: Path, files: Sequence[str]) -> None:
        self._folder = folder
        self._stamps = {n: stamp(folder / n) for n in files if n.lower().endswith(SUFFIXES)}
        self._files = list(self._stamps)
        self.names, self.rows, self.notes = [PATH, IMAGE], len(self._files), []
        if others := [name for name in files if name not in self._stamps]:
            self.notes.append(
                f"{len(others)} files are left out, as no images: {listed(others[:3])}"
            )

    def digest(self) -> str:
        whole = hashlib.sha256()
        for name in self._files:
            content = self._content(name, {}, 0)
            whole.update(os.fsencode(name) + b"\0" + hashlib.sha256(content).digest())
        return whole.hexdigest()

    def read(self, span: range, names: Sequence[str], limit: Limit) -> Iterator[Window]:
        first = span.start
        while first < span.stop:
            images: list[bytes] = []
            faults: dict[int, str] = {}
            size = 0
            for name in self._files[first : min(span.stop, first + limit.rows)]:
                images.append(self._content(name, faults, len(images)))
                if (size := size + len(images[-1])) >= limit.bytes:
                    break
            files = self._files[first : first + len(images)]
            paths = [os.fsencode(name).decode(errors="backslashreplace") for name in files]
            columns: dict[str, Column] = {PATH: paths, IMAGE: images}
            yield Window(first, len(images), {n: columns[n] for n in names}, faults, files=paths)
            first += len(images)

    def _content(self, name: str, faults: dict[int, str], place: int) -> bytes:
        try:
            content = (self._folder / name).read_bytes() if self._stamps[name] else b""
        except OSError as error:
            content, faults[place] = b"", f"it cannot be read: {error.strerror}"
        if stamp(self._folder / name) != self._stamps[name]:
            raise UserError(f"{self._folder / name} changed while the folder was being read")
        return content
