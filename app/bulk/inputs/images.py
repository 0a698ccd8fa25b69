"""A folder of images, at any depth, in the order of their paths."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from app.bulk.inputs.window import Column, Limit, Window
from app.errors import UserError
from app.protocol.wording import listed

PATH, IMAGE = "path", "image"
_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")


class ImageFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        files = sorted(_walk(folder))
        self._stamps = {n: _stamp(folder / n) for n in files if n.lower().endswith(_SUFFIXES)}
        self._files = list(self._stamps)
        if not self._files:
            raise UserError(f"{folder} holds no image: no name ends in {', '.join(_SUFFIXES)}")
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
        if _stamp(self._folder / name) != self._stamps[name]:
            raise UserError(f"{self._folder / name} changed while the folder was being read")
        return content


def _walk(folder: Path) -> Iterator[str]:
    """Less what is hidden, such as the companions that macOS gives each file."""

    def fail(error: OSError) -> None:
        raise error

    for root, folders, files in os.walk(folder, onerror=fail):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in files:
            if not name.startswith("."):
                yield Path(root, name).relative_to(folder).as_posix()


def _stamp(path: Path) -> tuple[int, ...]:
    if not path.is_file():
        return ()
    status = path.stat()
    return status.st_size, status.st_mtime_ns
