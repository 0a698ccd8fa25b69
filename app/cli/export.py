"""`ortserve export`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option


def export(
    source: Annotated[
        str,
        Argument(help="owner/name[@revision] on the Hub, or a folder that transformers saved."),
    ],
    folder: Annotated[Path, Argument(help="The folder to make. It must be new or empty.")],
    task: Annotated[
        str | None, Option(help="As in model.yaml. By default the model's architecture tells.")
    ] = None,
) -> None:
    """Turn a transformers or sentence-transformers model into a folder that serves."""
    from ortserve.app.export import export_model

    export_model(source, folder, task, lambda line: typer.echo(line, err=True))
    typer.echo(f"Done. To serve it: ortserve serve {folder}", err=True)
