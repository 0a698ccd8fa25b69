"""What the two text formats share: decoding, and cutting numbered records into windows."""

import codecs
import gzip
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple, TextIO

from ortserve.app.bulk.inputs.window import WindowLimit
from ortserve.app.bulk.job import BulkJob
from ortserve.app.errors import UserError


class TextRecord(NamedTuple):
    line: int
    text: str
    fault: str | None = None


def open_text(job: BulkJob) -> TextIO:
    try:
        encoding = "utf-8-sig" if codecs.lookup(job.encoding).name == "utf-8" else job.encoding
        if job.input.suffix.lower() == ".gz":
            return gzip.open(job.input, "rt", encoding=encoding, newline="")
        return job.input.open(encoding=encoding, newline="")
    except LookupError:
        raise UserError(f"--encoding {job.encoding!r} is not a known text encoding") from None


def runs_of(
    records: Iterable[TextRecord], span: range, limit: WindowLimit
) -> Iterator[tuple[int, list[TextRecord]]]:
    """The records of each window in `span`, after the number of its first row."""
    first, size = span.start, 0
    run: list[TextRecord] = []
    for record in islice(records, span.start, span.stop):
        run.append(record)
        # Parsed, text takes several times its room.
        size += 4 * len(record.text)
        if len(run) >= limit.rows or size >= limit.bytes:
            yield first, run
            first, size, run = first + len(run), 0, []
    if run:
        yield first, run
