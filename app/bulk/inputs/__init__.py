"""Reads each input format as a stream of windows."""

import contextlib
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

import pyarrow as pa

from ortserve.app.bulk.inputs import images, parquet_folder
from ortserve.app.bulk.inputs.arrays import NpyFile, NpzFile
from ortserve.app.bulk.inputs.csv_file import CsvFile
from ortserve.app.bulk.inputs.folders import walk
from ortserve.app.bulk.inputs.images import ImageFolder
from ortserve.app.bulk.inputs.json_lines import JsonLinesFile
from ortserve.app.bulk.inputs.parquet import ParquetFile
from ortserve.app.bulk.inputs.parquet_folder import ParquetFolder
from ortserve.app.bulk.inputs.window import Source
from ortserve.app.bulk.job import Job, shards_beside
from ortserve.app.errors import UserError

_TEXT_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv")
_SUFFIXES = (".npy", ".npz", ".parquet", *_TEXT_SUFFIXES, *(f"{s}.gz" for s in _TEXT_SUFFIXES))


def check_input(job: Job) -> None:
    path = job.input
    if not path.exists():
        raise UserError(f"the input {path} does not exist")
    if path.is_dir():
        _check_folder(path, job.output.resolve())
        return
    if not path.is_file():
        raise UserError(f"the input {path} must be a regular file, so that a run can resume")
    if not path.name.lower().endswith(_SUFFIXES):
        raise UserError(f"the name of the input {path} must end in one of {', '.join(_SUFFIXES)}")


def _check_folder(folder: Path, output: Path) -> None:
    files, root = sorted(walk(folder)), folder.resolve()
    image = next((name for name in files if name.lower().endswith(images.SUFFIXES)), None)
    if image is None:
        if output.is_relative_to(root) and output.suffix.lower() == ".parquet":
            raise UserError(f"--output lies in {folder}, and would become a part of the input")
        return
    own = {output, *shards_beside(output)} if output.parent.is_dir() else set()
    for name in files:
        if name.lower().endswith(parquet_folder.SUFFIXES) and (root / name).resolve() not in own:
            raise UserError(
                f"{folder} holds both images and Parquet files ({image!r}, {name!r}), so its rows "
                "could be either. Move one kind out, or name a folder that holds only one"
            )


def holds_images(path: Path) -> bool:
    return path.is_dir() and any(name.lower().endswith(images.SUFFIXES) for name in walk(path))


def open_folder(folder: Path) -> ImageFolder | ParquetFolder:
    files = sorted(walk(folder))
    if holds_images(folder):
        return ImageFolder(folder, files)
    if any(name.lower().endswith(parquet_folder.SUFFIXES) for name in files):
        return ParquetFolder(folder, files)
    endings = ", ".join(images.SUFFIXES + parquet_folder.SUFFIXES)
    raise UserError(f"{folder} holds no image and no Parquet file: no name ends in {endings}")


def open_source(job: Job, expected: Collection[str] = ()) -> Source:
    """`expected` are column names that help to tell a CSV file's header from a title."""
    with reading(job):
        if job.input.is_dir():
            return open_folder(job.input)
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
