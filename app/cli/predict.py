"""`ortserve predict` and `ortserve merge`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from ortserve.app.bulk.job import BulkJob, Shard
from ortserve.app.cli.options import Device, PrecisionOption


def _names(options: list[str] | None) -> tuple[str, ...]:
    names = (name.strip() for option in options or () for name in option.split(","))
    return tuple(dict.fromkeys(name for name in names if name))


def predict(
    model: Annotated[
        str, Argument(help="An .onnx file, a model folder or hf://...; with --url, a model's name.")
    ],
    input: Annotated[
        Path,
        Option(
            help="A .npy, .npz, .jsonl, .csv, .tsv or .parquet file (text may be .gz), "
            "or a folder of images, recordings or Parquet files."
        ),
    ],
    output: Annotated[Path, Option(help="A .jsonl, .csv, .parquet or .npy file.")],
    keep: Annotated[
        list[str] | None, Option(help="Columns to copy to the output, comma-separated.")
    ] = None,
    columns: Annotated[
        list[str] | None,
        Option(help="The columns that feed a model with one input, comma-separated, in order."),
    ] = None,
    outputs: Annotated[
        list[str] | None, Option(help="The model's outputs to write, comma-separated; else all.")
    ] = None,
    prompt_name: Annotated[
        str | None, Option(help="Embeddings: which of the model's prompts goes before each text.")
    ] = None,
    parameters: Annotated[
        str | None, Option(metavar="JSON", help="A task's parameters, such as '{\"top_k\": 3}'.")
    ] = None,
    empty_as_nan: Annotated[
        bool, Option("--empty-as-nan", help="Give the model NaN for a missing number.")
    ] = False,
    on_error: Annotated[
        Literal["stop", "record"],
        Option(help="Stop at a bad row, or record its error in its place."),
    ] = "stop",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a finished output, or another run's progress.")
    ] = False,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Do part I of N, counted from 0; see `merge`.")
    ] = None,
    device: Device = "auto",
    workers: Annotated[int | None, Option(min=1, help="Worker processes in total.")] = None,
    precision: PrecisionOption = "fp32",
    url: Annotated[str | None, Option(help="A running server to use, not local workers.")] = None,
    api_key: Annotated[
        str | None, Option(envvar="ORTSERVE_API_KEY", help="With --url: the server's key.")
    ] = None,
    concurrency: Annotated[
        int, Option(min=1, max=256, help="With --url: the most requests in flight.")
    ] = 8,
    delimiter: Annotated[
        str | None, Option(help="CSV: the character between cells, or 'tab'.")
    ] = None,
    decimal: Annotated[str | None, Option(help="CSV: the decimal mark, '.' or ','.")] = None,
    header_line: Annotated[
        int | None, Option(min=0, help="CSV: the line that names the columns; 0 for none.")
    ] = None,
    encoding: Annotated[
        str, Option(help="CSV and JSON Lines: such as cp1252 or utf-16.")
    ] = "utf-8",
) -> None:
    """Run a model over every row of a file, in order. Run it again to resume after a kill."""
    from ortserve.app.bulk.inputs import file_kind
    from ortserve.app.bulk.inputs.files import PATH
    from ortserve.app.bulk.run import run

    job = BulkJob(
        model=model,
        input=input,
        output=output,
        device=device,
        workers=workers,
        precision=precision,
        url=url,
        api_key=api_key,
        concurrency=concurrency,
        shard=None if shard is None else Shard.parse(shard),
        keep=_names(keep),
        columns=_names(columns),
        outputs=_names(outputs),
        prompt_name=prompt_name,
        parameters=parameters,
        empty_as_nan=empty_as_nan,
        record_errors=on_error == "record",
        overwrite=overwrite,
        delimiter=delimiter,
        decimal=decimal,
        header_line=header_line,
        encoding=encoding,
    )
    run(replace(job, keep=(PATH,)) if not job.keep and file_kind(job) else job)


def merge(
    output: Annotated[Path, Option(help="The --output that the shards were given.")],
    shards: Annotated[
        list[Path] | None, Argument(help="The shards, in any order; else those beside --output.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a finished output.")] = False,
) -> None:
    """Join the outputs of `predict --shard` into one file, in order."""
    from ortserve.app.bulk.merge import merge_shards

    typer.echo(merge_shards(shards or [], output, overwrite=overwrite), err=True)
