"""Writes each output format as a stream of chunks."""

from pathlib import Path

from ortserve.app.bulk.outputs.csv_file import Csv
from ortserve.app.bulk.outputs.format import Format
from ortserve.app.bulk.outputs.json_lines import JsonLines
from ortserve.app.bulk.outputs.npy import Npy
from ortserve.app.bulk.outputs.parquet import Parquet
from ortserve.app.errors import UserError


def format_of(path: Path, *, record_errors: bool = False) -> Format:
    match path.suffix.lower():
        case ".jsonl" | ".ndjson":
            return JsonLines()
        case ".parquet":
            return Parquet(record_errors)
        case ".csv":
            return Csv(record_errors)
        case ".npy":
            return Npy()
    raise UserError(f"the name of the output {path} must end in .jsonl, .csv, .parquet or .npy")
