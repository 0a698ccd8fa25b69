"""What one run of `ortserve predict` was asked to do."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ortserve.app.errors import UserError
from ortserve.workers.ipc.load_spec import Precision

_SHARD_NAME = re.compile(r"(?P<stem>.+)\.shard-(?P<index>\d+)-of-(?P<count>\d+)(?P<suffix>\.\w+)")


@dataclass(frozen=True)
class Shard:
    """One of `count` runs of consecutive rows, which differ in size by one row at most."""

    index: int
    count: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())
        if not match or int(match[1]) >= int(match[2]):
            raise UserError(f"--shard takes I/N with I from 0 to N-1, such as 0/4; got {text!r}")
        return cls(int(match[1]), int(match[2]))

    def span(self, rows: int) -> range:
        return range(rows * self.index // self.count, rows * (self.index + 1) // self.count)

    def path(self, whole: Path) -> Path:
        """Where this shard of the output `whole` is written."""
        name = f"{whole.stem}.shard-{self.index:05}-of-{self.count:05}{whole.suffix}"
        return whole.with_name(name)


def shards_beside(whole: Path) -> list[Path]:
    """The finished shards of the output `whole`."""
    matches = (_SHARD_NAME.fullmatch(path.name) for path in whole.parent.iterdir())
    names = [m[0] for m in matches if m and m["stem"] + m["suffix"] == whole.name]
    return [whole.with_name(name) for name in sorted(names)]


# The options that change what is written for a row that succeeds.
_DECISIVE = (
    "precision",
    "keep",
    "columns",
    "outputs",
    "prompt_name",
    "parameters",
    "empty_as_nan",
    "delimiter",
    "decimal",
    "header_line",
    "encoding",
)


@dataclass(frozen=True, kw_only=True)
class BulkJob:
    # A MODEL argument or, with `url`, the name of a model on that server.
    model: str
    input: Path
    output: Path
    device: str = "auto"
    workers: int | None = None
    precision: Precision = "fp32"
    url: str | None = None
    api_key: str | None = None
    concurrency: int = 8
    shard: Shard | None = None
    keep: tuple[str, ...] = ()
    # The columns that feed the model, where their names do not say.
    columns: tuple[str, ...] = ()
    # The outputs to write; empty means all.
    outputs: tuple[str, ...] = ()
    prompt_name: str | None = None
    # A JSON object, for a task that takes parameters.
    parameters: str | None = None
    empty_as_nan: bool = False
    record_errors: bool = False
    overwrite: bool = False
    # How a CSV file is laid out, where the file does not show it.
    delimiter: str | None = None
    decimal: str | None = None
    header_line: int | None = None
    encoding: str = "utf-8"

    @property
    def input_format(self) -> str:
        """The input's extension, less any .gz."""
        return Path(self.input.name.lower().removesuffix(".gz")).suffix

    @property
    def destination(self) -> Path:
        return self.shard.path(self.output) if self.shard else self.output

    def decisive_options(self) -> dict[str, str]:
        """By flag, and only where they are not at their default."""
        values = {name: getattr(self, name) for name in _DECISIVE}
        return {
            "--" + name.replace("_", "-"): ",".join(v) if isinstance(v, tuple) else str(v)
            for name, v in values.items()
            if v != getattr(BulkJob, name)
        }
