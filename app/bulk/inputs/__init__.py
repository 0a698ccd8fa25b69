"""Reads each input format as a stream of windows."""

import contextlib
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

import pyarrow as pa

from app.bulk.inputs.arrays import NpyFile, NpzFile
from app.bulk.inputs.csv_file import CsvFile
from app.bulk.inputs.images import ImageFolder
from app.bulk.inputs.json_lines import JsonLinesFile
from app.bulk.inputs.parquet import ParquetFile
from app.bulk.inputs.window import Source
from app.bulk.job import Job
from app.errors import UserError

_SUFFIXES = (".npy", ".npz", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")


def check_input(path: Path) -> None:
    if not path.exists():
        raise UserError(f"the input {path} does not exist")
    if path.is_dir():
        return
    if not path.is_file():
        raise UserError(f"the input {path} must be a regular file, so that a run can resume")
    if path.suffix.lower() not in _SUFFIXES:
        raise UserError(f"the name of the input {path} must end in one of {', '.join(_SUFFIXES)}")


def open_source(job: Job, expected: Collection[str] = ()) -> Source:
    """`expected` are column names that help to tell a CSV file's header from a title."""
    with reading(job):
        if job.input.is_dir():
            return ImageFolder(job.input)
        match job.input.suffix.lower():
            case ".npy":
                return NpyFile(job.input)
            case ".npz":
                return NpzFile(job.input)
            case ".parquet":
                return ParquetFile(job.input)
            case ".csv" | ".tsv":
                return CsvFile(job, expected)
            case _:
                return JsonLinesFile(job)


@contextlib.contextmanager
def reading(job: Job) -> Iterator[None]:
    """Turns what the libraries raise for an unreadable file into a message."""
    try:
        yield
    except UnicodeError as error:
        raise UserError(
            f"{job.input} is not {job.encoding} text ({getattr(error, 'reason', error)}). Save it"
            " as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16"
        ) from None
    except (
        OSError,
        ValueError,
        EOFError,
        zipfile.BadZipFile,
        zlib.error,
        pa.ArrowException,
    ) as error:
        raise UserError(f"cannot read {job.input}: {error}") from None
