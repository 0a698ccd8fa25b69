"""`ortserve cache`."""

from collections import defaultdict
from collections.abc import Container
from pathlib import PurePath
from typing import Annotated

import typer
from typer import Argument, Option

from ortserve.app.errors import UserError
from ortserve.app.settings import size_text
from ortserve.workers.ipc import cache

commands = typer.Typer(help="See or clean the cache on disk.", no_args_is_help=True)


@commands.command("list")
def list_models() -> None:
    """Show what the cache holds for each model: its export, rewritten graphs or bucket's copy."""
    by_model = _by_model()
    sizes = {name: sum(entry.size for entry in entries) for name, entries in by_model.items()}
    width = max(map(len, by_model), default=0)
    for name in sorted(by_model, key=lambda name: -sizes[name]):
        use = "  in use" if any(cache.is_in_use(entry.path) for entry in by_model[name]) else ""
        typer.echo(f"{name:{width}}  {size_text(sizes[name]):>10}{use}")
    typer.echo(f"{size_text(sum(sizes.values()))} in {cache.folder()}")


@commands.command()
def clean(
    models: Annotated[
        list[str] | None,
        Argument(metavar="[MODEL]...", help="As `cache list` names them. By default, every one."),
    ] = None,
    everything: Annotated[
        bool,
        Option("--all", help="Also what a running server uses. It may then fail until restarted."),
    ] = False,
) -> None:
    """Delete what no running server uses. It is made again when it is next needed."""
    by_model, freed = _by_model(), 0
    names = [_listed_name(given, by_model) for given in models or ()]
    for name in dict.fromkeys(names or by_model):
        try:
            gone = [e for e in by_model[name] if cache.delete(e.path, even_in_use=everything)]
        except OSError as error:
            raise UserError(f"{error.filename} cannot be deleted: {error.strerror}") from None
        freed += sum(entry.size for entry in gone)
        if len(gone) < len(by_model[name]):
            typer.echo(f"Kept what a running server uses for {name}.")
    typer.echo(f"Freed {size_text(freed)}.")


def _listed_name(given: str, listed: Container[str]) -> str:
    """Users also know a model by the address or folder that they serve."""
    for name in (given, PurePath(given).name):
        if name in listed:
            return name
    raise UserError(f"the cache holds nothing for {given!r}: see `ortserve cache list`")


def _by_model() -> dict[str, list[cache.CacheEntry]]:
    found = defaultdict(list)
    for entry in cache.entries():
        # A model's parts, such as a pipeline's own graphs, are named MODEL/PART. A bucket is not.
        owner = entry.model if "://" in entry.model else entry.model.partition("/")[0]
        found[owner or "(unnamed)"].append(entry)
    return dict(found)
