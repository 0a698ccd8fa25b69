"""Tells the user how a run is going, on standard error: a bar on a terminal, else plain lines."""

import contextlib
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

_SECONDS_BETWEEN_LINES = 5.0


def say(line: str) -> None:
    """Column names come from the file, so none may carry a terminal's control codes."""
    print("".join(c if c.isprintable() else repr(c)[1:-1] for c in line), file=sys.stderr)


class Report:
    def __init__(self, done: int, total: int) -> None:
        self.done = self._resumed = done
        self._total = total
        self._started = self._said = time.monotonic()

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        if not sys.stderr.isatty():
            yield
            return
        from rich.console import Console
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        def bar() -> Table:
            row = Table.grid(padding=(0, 1))
            row.add_row(ProgressBar(self._total, self.done, width=24), self._line())
            return row

        with Live(console=Console(stderr=True), get_renderable=bar, transient=True):
            yield

    def advance(self, rows: int) -> None:
        self.done += rows
        if time.monotonic() - self._said >= _SECONDS_BETWEEN_LINES and not sys.stderr.isatty():
            self._said = time.monotonic()
            say(self._line())

    def summary(self, output: Path, errors: int) -> str:
        seconds = time.monotonic() - self._started
        line = f"Wrote {output}: {self.done:,} rows in {seconds:.2f} s, {self._rate():,.1f} rows/s"
        if self._resumed:
            line += f"; {self._resumed:,} were done before"
        return line + (f"; errors recorded: {errors:,}" if errors else "")

    def _rate(self) -> float:
        return (self.done - self._resumed) / max(time.monotonic() - self._started, 1e-6)

    def _line(self) -> str:
        rate = self._rate()
        left = timedelta(seconds=round((self._total - self.done) / rate)) if rate else "?"
        return f"{self.done:,}/{self._total:,} rows, {rate:,.1f} rows/s, {left} left"
