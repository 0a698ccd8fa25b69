"""Answers one window: asks the model, finds the rows that it rejects, and restores the order."""

import asyncio
from typing import Any, NamedTuple, Protocol

import numpy as np

from ortserve.app.bulk.backend import ROW_FAULTS
from ortserve.app.bulk.inputs.window import Window
from ortserve.workers.ipc.tensors import Array


class Part(NamedTuple):
    """The answers of some rows: their places in the window, and a value for each by output."""

    places: Array
    outputs: dict[str, Array | list[Any]]


class Question(Protocol):
    """How rows are put to one kind of model."""

    # The file's columns, by the input that they feed.
    mapping: dict[str, list[str]]
    # Each output, with no rows.
    nothing: dict[str, Array | list[Any]]

    def prepare(self, window: Window) -> Any:
        """Blocks. Adds the rows that it cannot prepare to the window's faults."""

    async def ask(self, prepared: Any, places: Array) -> list[Part]: ...


async def score(question: Question, window: Window, *, past_faults: bool) -> list[Part]:
    """Adds to the window's faults. Unless `past_faults`, rows after the first are left out."""
    prepared = await asyncio.to_thread(question.prepare, window)
    end = window.count if past_faults else min(window.faults, default=window.count)
    good = np.delete(np.arange(end), [place for place in window.faults if place < end])
    waiting = [good] if len(good) else []
    parts = []
    while waiting:
        places = waiting.pop()
        try:
            parts += await question.ask(prepared, places)
        except ROW_FAULTS as error:
            if len(places) > 1:
                waiting += reversed(np.array_split(places, 2))
                continue
            window.faults[int(places[0])] = str(error)
            if not past_faults:
                break
    return parts


def gather(parts: list[Part], count: int) -> dict[str, Array | list[Any]]:
    """Each output's `count` rows in order, with None for a row that has no answer."""
    outputs: dict[str, Array | list[Any]] = {}
    for name in dict.fromkeys(name for part in parts for name in part.outputs):
        pieces = [(part.places, part.outputs[name]) for part in parts if name in part.outputs]
        arrays = [values for _, values in pieces if isinstance(values, np.ndarray)]
        if sum(map(len, arrays)) == count and len({array.shape[1:] for array in arrays}) == 1:
            order = np.argsort(np.concatenate([places for places, _ in pieces]), kind="stable")
            outputs[name] = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)[order]
            continue
        rows: list[Any] = [None] * count
        for places, values in pieces:
            for place, value in zip(places.tolist(), values, strict=True):
                rows[place] = value
        outputs[name] = rows
    return outputs
