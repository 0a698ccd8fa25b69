"""The command line as a Markdown page."""

from collections.abc import Iterator
from typing import Any

import typer

from app.cli import cli

_OPENING = """# Reference

Generated from the code by `scripts/reference`. The routes are in the [API](api.md) and at a server's
`/docs`, the metrics in [monitoring](monitoring.md), and the keys of `model.yaml` in its
[schema](model.schema.json).

Every flag of `serve` is also an environment variable: `--max-body` is `ORTSERVE_MAX_BODY`. A size
is written like `512MiB` or `2GB`. `ORTSERVE_CACHE` is where rewritten models are kept."""


def page() -> str:
    group: Any = typer.main.get_command(cli)
    sections = ("\n".join(_section(name, command)) for name, command in group.commands.items())
    return "\n\n".join([_OPENING, *sections]) + "\n"


def _section(name: str, command: Any) -> Iterator[str]:
    yield from (f"## ortserve {name}", "", command.help)
    if command.params:
        yield from ("", "| Argument | Default | Meaning |", "|---|---|---|")
    for parameter in command.params:
        cells = f"`{_spelling(parameter)}`", _default(parameter), parameter.help or ""
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _spelling(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return str(parameter.metavar or parameter.name.upper())
    if parameter.is_flag:
        return str(parameter.opts[0])
    choices = "|".join(getattr(parameter.type, "choices", ()))
    return f"{parameter.opts[0]} {parameter.metavar or choices or parameter.name.upper()}"


def _default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    shown = parameter.show_default if isinstance(parameter.show_default, str) else parameter.default
    return "" if shown is None or shown is False else f"`{shown}`".replace(".0`", "`")


if __name__ == "__main__":
    print(page(), end="")
