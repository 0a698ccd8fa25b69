"""Reads each input format as a stream of windows."""

import contextlib
import zipfile
import zlib
from collections.abc import Collection, Iterator

import pyarrow as pa

from ortserve.app.bulk.inputs import parquet_folder
from ortserve.app.bulk.inputs.arrays import NpyFile, NpzFile
from ortserve.app.bulk.inputs.csv_file import CsvFile
from ortserve.app.bulk.inputs.files import IMAGES, RECORDINGS, FileFolder, FileKind
from ortserve.app.bulk.inputs.folders import walk
from ortserve.app.bulk.inputs.json_lines import JsonLinesFile
from ortserve.app.bulk.inputs.parquet import ParquetFile
from ortserve.app.bulk.inputs.parquet_folder import ParquetFolder
from ortserve.app.bulk.inputs.window import RowSource
from ortserve.app.bulk.job import BulkJob, shards_beside
from ortserve.app.errors import UserError

_TEXT_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv")
_SUFFIXES = (".npy", ".npz", ".parquet", *_TEXT_SUFFIXES, *(f"{s}.gz" for s in _TEXT_SUFFIXES))


def check_input(job: BulkJob) -> None:
    path = job.input
    if not path.exists():
        raise UserError(f"the input {path} does not exist")
    if path.is_dir():
        output = job.output.resolve()
        among = output.is_relative_to(path.resolve()) and output.suffix.lower() == ".parquet"
        if not file_kind(job) and among:
            raise UserError(f"--output lies in {path}, and would become a part of the input")
        return
    if not path.is_file():
        raise UserError(f"the input {path} must be a regular file, so that a run can resume")
    if not path.name.lower().endswith(_SUFFIXES):
        raise UserError(f"the name of the input {path} must end in one of {', '.join(_SUFFIXES)}")


def file_kind(job: BulkJob, hears: bool = False) -> FileKind | None:
    """Of the files that are a folder's rows, or None where those are in tables.

    Recordings often lie beside a cover, so they come first for a model that `hears`.
    """
    if not job.input.is_dir():
        return None
    files, output = sorted(walk(job.input)), job.output.resolve()
    own = {output, *shards_beside(output)} if output.parent.is_dir() else set()
    named = (name for name in files if name.lower().endswith(parquet_folder.SUFFIXES))
    table = next((name for name in named if (job.input / name).resolve() not in own), None)
    kinds = (RECORDINGS, IMAGES) if hears else (IMAGES,) if table else (IMAGES, RECORDINGS)
    kind = next((kind for kind in kinds if kind.first_in(files)), None)
    if kind and table:
        raise UserError(
            f"{job.input} holds both {kind.plural} and Parquet files ({kind.first_in(files)!r}, "
            f"{table!r}), so its rows could be either. Move one kind out, or name a folder that "
            "holds only one"
        )
    return kind


def open_folder(job: BulkJob, hears: bool = False) -> FileFolder | ParquetFolder:
    folder, files = job.input, sorted(walk(job.input))
    if kind := file_kind(job, hears):
        return FileFolder(folder, files, kind)
    if any(name.lower().endswith(parquet_folder.SUFFIXES) for name in files):
        return ParquetFolder(folder, files)
    raise UserError(
        f"{folder} holds no image, recording or Parquet file: no name has an ending of one, "
        "such as .jpg, .wav or .parquet"
    )


def open_source(job: BulkJob, expected: Collection[str] = (), hears: bool = False) -> RowSource:
    """`expected` are column names that help to tell a CSV file's header from a title."""
    with reading(job):
        if job.input.is_dir():
            return open_folder(job, hears)
        match job.input_format:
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
def reading(job: BulkJob) -> Iterator[None]:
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
