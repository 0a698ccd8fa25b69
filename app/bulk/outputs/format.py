"""What every output format is given, and must do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ortserve.app.bulk.inputs.window import Column
from ortserve.workers.ipc.tensors import Array

# The key, or column, that holds a bad row's cause.
ERROR = "error"


@dataclass
class WindowAnswers:
    """The output for one window."""

    count: int
    kept: dict[str, Column]
    # An array with rows along axis 0, or a value for each row, with None for a bad one.
    outputs: dict[str, Array | list[Any]]
    errors: dict[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Chunk:
    """Answers as they are appended to the file of progress."""

    rows: int
    errors: int
    data: bytes
    # What the format must know about the rows in order to finish the file.
    layout: str = ""


class Format(Protocol):
    # Bytes left free at the start of the file of progress, for `finish` to fill.
    reserved: int

    def encode(self, answers: WindowAnswers) -> Chunk: ...

    def widen(self, layout: str, other: str) -> str:
        """The layout that holds rows of both. Raises UserError if there is none."""

    def finish(self, appended: Path, rows: int, layout: str) -> Path:
        """The whole output, in the folder of `appended`. Safe to repeat after a kill."""

    def join(self, parts: Sequence[Path], whole: Path) -> None:
        """Writes the rows of finished outputs, in order, as one."""
