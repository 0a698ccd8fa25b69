"""A table that Spark, Dask, DuckDB or Arrow has written as a folder of Parquet files."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import pyarrow as pa

from ortserve.app.bulk.inputs.folders import stamp
from ortserve.app.bulk.inputs.parquet import ParquetFile
from ortserve.app.bulk.inputs.window import Column, Window, WindowLimit
from ortserve.app.bulk.stored import digest
from ortserve.app.errors import UserError
from ortserve.app.protocol.wording import listed

SUFFIXES = (".parquet", ".parq", ".pq")
_NULL = "__HIVE_DEFAULT_PARTITION__"


class ParquetFolder:
    def __init__(self, folder: Path, files: Sequence[str]) -> None:
        logged = any(re.search(r"(^|/)_delta_log/|\.metadata\.json", name) for name in files)
        if logged or (folder / ".hoodie").is_dir():
            raise UserError(
                f"{folder} holds a Delta, Iceberg or Hudi table, whose files also hold rows that "
                "were deleted. Export it as plain Parquet"
            )
        self._folder = folder
        # Such as _SUCCESS, and the unfinished files under _temporary.
        files = [name for name in files if not re.search(r"(^|/)_[^/=]*(/|$)", name)]
        parts = sorted((name for name in files if name.lower().endswith(SUFFIXES)), key=_natural)
        if not parts:
            raise UserError(f"{folder} holds no finished Parquet file")
        self._stamps = {name: stamp(folder / name) for name in parts}
        self._parts = {name: self._open(name) for name in parts}
        # A part with no rows may have no columns either.
        filled = [name for name in parts if self._parts[name].rows] or parts[:1]
        self.names = self._names_in(filled[0])
        for name in filled:
            if odd := set(self.names).symmetric_difference(self._names_in(name)):
                raise UserError(
                    f"{folder / name} and {folder / filled[0]} are not parts of one table: "
                    f"only one has {listed(sorted(odd))}"
                )
        self.rows = sum(part.rows for part in self._parts.values())
        self.notes = [f"{len(parts)} Parquet files, from {parts[0]!r} to {parts[-1]!r}"]
        if others := sorted(set(files) - set(parts)):
            self.notes.append(f"{len(others)} other files are left out: {listed(others[:3])}")

    def _open(self, name: str) -> ParquetFile:
        try:
            return ParquetFile(self._folder / name)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read {self._folder / name}: {error}") from None

    def _names_in(self, name: str) -> list[str]:
        return list(dict.fromkeys([*self._parts[name].names, *_partitions(name)]))

    def digest(self) -> str:
        whole = hashlib.sha256()
        for name in self._parts:
            whole.update(os.fsencode(name) + b"\0" + digest(self._folder / name).encode())
        return whole.hexdigest()

    def read(self, span: range, names: Sequence[str], limit: WindowLimit) -> Iterator[Window]:
        start = 0
        for name, part in self._parts.items():
            own = range(max(0, span.start - start), min(part.rows, span.stop - start))
            stored = [column for column in names if column in part.names]
            for window in part.read(own, stored, limit):
                if stamp(self._folder / name) != self._stamps[name]:
                    raise UserError(f"{self._folder / name} changed while it was being read")
                columns: dict[str, Column] = {
                    key: pa.repeat(pa.scalar(value, pa.string()), window.count)
                    for key, value in _partitions(name).items()
                    if key in names
                }
                yield Window(start + window.first, window.count, columns | window.columns)
            start += part.rows


def _natural(name: str) -> tuple[list[str | int], str]:
    """part.2 comes before part.10."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def _partitions(name: str) -> dict[str, str | None]:
    """Folders such as year=2024 hold columns that the files leave out."""
    pairs = (folder.split("=", 1) for folder in PurePosixPath(name).parts[:-1] if "=" in folder)
    return {unquote(key): None if value == _NULL else unquote(value) for key, value in pairs}
