"""Parquet input, read a page at a time however large its row groups are."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ortserve.app.bulk.inputs.window import Window, WindowLimit

_BATCH_BYTES = 4 << 20


def batches_of(path: Path, names: Sequence[str] | None = None, skip: int = 0) -> Iterator[pa.Table]:
    """The file's rows after the first `skip`, a few megabytes at a time."""
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            if skip >= group.num_rows:
                skip -= group.num_rows
                continue
            # The stored size says little where values repeat, so their count bounds it too.
            values = sum(group.column(i).num_values for i in range(group.num_columns))
            row_bytes = max(group.total_byte_size, 8 * values) // group.num_rows + 1
            size = max(1, min(8192, _BATCH_BYTES // row_bytes))
            for batch in file.iter_batches(size, [index], names, use_threads=False):
                if skip < batch.num_rows:
                    yield pa.Table.from_batches([batch.slice(skip)])
                skip = max(0, skip - batch.num_rows)


class ParquetFile:
    def __init__(self, path: Path) -> None:
        with pq.ParquetFile(path) as file:
            self.names: list[str] = file.schema_arrow.names
            self.rows: int = file.metadata.num_rows
        if repeated := [name for name in self.names if self.names.count(name) > 1]:
            raise ValueError(f"it has more than one column named {repeated[0]!r}")
        self.notes: list[str] = []
        self._path = path

    def read(self, span: range, names: Sequence[str], limit: WindowLimit) -> Iterator[Window]:
        batches = batches_of(self._path, names, span.start)
        first, held = span.start, None
        while first < span.stop:
            count = min(limit.rows, span.stop - first)
            held = held or next(batches)
            while len(held) < count and held.nbytes < limit.bytes:
                held = pa.concat_tables([held, next(batches)])
            count = min(count, len(held))
            yield Window(first, count, {name: _plain(held[name][:count]) for name in names})
            first, held = first + count, held.slice(count)


def _plain(column: pa.ChunkedArray) -> pa.Array:
    array = column.combine_chunks()
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
