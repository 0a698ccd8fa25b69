"""Label files, in which line n names class n."""

import math
from pathlib import Path

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import LabelFile, Port
from ortserve.app.formats.files import existing, read_text


def read_labels(folder: Path, relative: str, setting: str) -> LabelFile:
    text = read_text(existing(folder, relative, setting)).removesuffix("\n")
    if not text.strip():
        raise UserError(f"{setting} names {relative!r}, which is empty")
    return LabelFile(relative, tuple(line.strip() for line in text.split("\n")))


def labels_for(port: Port, file: LabelFile, *, exact: bool) -> tuple[str, ...]:
    """The label of each class. `exact` refuses a file that is too long or too short.

    A blank line may be layout or a class with no name, and a label may begin with `#`. The number
    of classes decides; where it cannot, a guess would shift every later label.
    """
    lines = tuple("\n".join(file.lines).rstrip().split("\n"))
    counts = _class_counts(port)
    filled = tuple(line for line in lines if line)
    plain = tuple(line for line in filled if not line.startswith("#"))
    uncommented = tuple(line for line in filled if not _is_comment(line))
    for reading in (lines, filled, uncommented, plain, file.lines):
        if len(reading) in counts:
            return reading
    classes = f"{counts[0]} classes" if counts else "no fixed number of classes"
    for number, line in enumerate(lines, 1):
        if not line or _is_comment(line):
            raise UserError(
                f"{file.name}, line {number}, may or may not stand for a class, since output "
                f"{port.name!r} has {classes} and the file has {len(lines)} lines. "
                "Remove the line, or give the class a name"
            )
    if exact and counts:
        raise UserError(f"{file.name} has {len(lines)} labels, but {port.name!r} has {classes}")
    return lines


def _is_comment(line: str) -> bool:
    return line.startswith("#") and " " in line


def _class_counts(port: Port) -> list[int]:
    """Classes lie along the last axis or the second, or fill a row or the whole tensor."""
    shape = port.shape
    if not shape or "INT" in port.datatype:
        return []
    spans = (shape[-1:], shape[1:2], shape[1:], shape)
    return [math.prod(span) for span in spans if span and min(span) > 0 and max(span) > 1]
