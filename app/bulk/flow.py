"""Moves windows from the input, through the model, to the output: several at once, in order."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ortserve.app.bulk.inputs.window import Cells, Column, Window
from ortserve.app.bulk.outputs.format import ERROR, Chunk, Format, WindowAnswers
from ortserve.app.bulk.pace import Pace
from ortserve.app.bulk.scoring import Part, Question, gather, score
from ortserve.app.errors import UserError


@dataclass
class _Flight:
    window: Window
    chunk: asyncio.Task[Chunk]
    started: float
    rows_in_flight: int


@dataclass(kw_only=True)
class Flow:
    question: Question
    form: Format
    # The file's column for each name that is copied to the output.
    kept: dict[str, str]
    record_errors: bool
    pace: Pace
    windows_in_flight: int

    async def run(self, windows: Iterator[Window], append: Callable[[Chunk], None]) -> None:
        """`windows` and `append` may block. Stops at a bad row, after the rows before it."""
        flights: deque[_Flight] = deque()
        try:
            while window := await asyncio.to_thread(next, windows, None):
                rows = window.count + sum(flight.window.count for flight in flights)
                task = asyncio.create_task(self._answer(window))
                flights.append(_Flight(window, task, time.monotonic(), rows))
                if len(flights) == self.windows_in_flight:
                    await self._land(flights.popleft(), append)
            while flights:
                await self._land(flights.popleft(), append)
        finally:
            for flight in flights:
                flight.chunk.cancel()
            await asyncio.gather(*(flight.chunk for flight in flights), return_exceptions=True)

    def no_rows(self) -> Chunk:
        return self.form.encode(
            WindowAnswers(0, {name: [] for name in self.kept}, self.question.nothing)
        )

    async def _land(self, flight: _Flight, append: Callable[[Chunk], None]) -> None:
        chunk, window = await flight.chunk, flight.window
        if chunk.rows:
            await asyncio.to_thread(append, chunk)
        if chunk.rows < window.count:
            raise UserError(
                f"{window.locate(chunk.rows)}: {window.faults[chunk.rows].rstrip()}."
                " To go on past bad rows, add --on-error record"
            )
        seconds = time.monotonic() - flight.started
        self.pace.observe(window.count, flight.rows_in_flight, seconds, len(chunk.data))

    async def _answer(self, window: Window) -> Chunk:
        parts = await score(self.question, window, past_faults=self.record_errors)
        return await asyncio.to_thread(self._encode, window, parts)

    def _encode(self, window: Window, parts: list[Part]) -> Chunk:
        count = window.count if self.record_errors else min(window.faults, default=window.count)
        if not count:
            return Chunk(0, 0, b"")
        kept = {name: _head(window.columns[column], count) for name, column in self.kept.items()}
        outputs = gather(parts, count)
        check_names([*kept, *outputs, *[ERROR] * self.record_errors])
        errors = window.faults if self.record_errors else {}
        return self.form.encode(WindowAnswers(count, kept, outputs, errors))


def check_names(names: list[str]) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(
            f"the output would hold {repeated[0]!r} twice, as a kept column, an output or the"
            " recorded error. Leave one out of --keep or --outputs, or give --keep another"
            f" letter case ({repeated[0].swapcase()!r})"
        )


def _head(column: Column, count: int) -> Column:
    if isinstance(column, Cells):
        return Cells(column.texts[:count], column.decimal)
    return column[:count]
