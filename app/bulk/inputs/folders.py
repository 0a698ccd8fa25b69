"""What the two kinds of input folder share."""

import os
from collections.abc import Iterator
from pathlib import Path

from ortserve.app.errors import UserError


def walk(folder: Path) -> Iterator[str]:
    """Less what is hidden, such as the companions that macOS gives each file."""

    def fail(error: OSError) -> None:
        raise UserError(f"cannot read {error.filename}: {error.strerror}")

    for root, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        if Path(root).resolve() in (parent.resolve() for parent in Path(root).parents):
            raise UserError(f"{root} is a link to a folder that holds it")
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in files:
            if not name.startswith("."):
                yield Path(root, name).relative_to(folder).as_posix()


def stamp(path: Path) -> tuple[int, ...]:
    if not path.is_file():
        return ()
    status = path.stat()
    return status.st_size, status.st_mtime_ns
