"""Whether files are still as they were when a model's entry was read."""

from pathlib import Path

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import Stamps
from ortserve.workers.ipc.weights import stamp


class FilesChanged(UserError):
    def __init__(self, name: str, what: str = "its files") -> None:
        super().__init__(f"{name}: {what} changed while the model was being loaded")


def changed(stamps: Stamps) -> list[Path]:
    return [Path(path) for path, then in stamps.items() if stamp(Path(path)) != then]


def check_unchanged(name: str, stamps: Stamps) -> None:
    for path in changed(stamps):
        raise FilesChanged(name, path.name)
