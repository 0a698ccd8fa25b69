"""The `ortserve` command. Each command imports what it needs only once it runs."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from ortserve.app.cli import cache
from ortserve.app.cli.bench import bench
from ortserve.app.cli.doctor import doctor
from ortserve.app.cli.examine import inspect, openapi
from ortserve.app.cli.export import export
from ortserve.app.cli.predict import merge, predict
from ortserve.app.cli.serve import serve
from ortserve.app.errors import RequestError, UserError

cli = typer.Typer(
    help="Serve an ONNX model over HTTP, micro-batched onto GPU-pinned workers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (serve, export, inspect, predict, merge, bench, doctor, openapi):
    cli.command()(command)
cli.add_typer(cache.commands, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"ortserve {version('ortserve')}")
        raise typer.Exit


@cli.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    # Kubernetes describes a Service named ortserve as ORTSERVE_PORT=tcp://..., and so on.
    for name, value in list(os.environ.items()):
        if name.startswith("ORTSERVE_") and value.startswith("tcp://"):
            del os.environ[name]
    try:
        cli()
    except (UserError, RequestError) as error:
        sys.exit(f"Error: {error}")
