"""A column of text in, an embedding a row out."""

from typing import Any

import numpy as np

from app.bulk.backend import Backend
from app.bulk.columns import TEXT_NAMES, Columns
from app.bulk.inputs.window import Window, values_of
from app.bulk.job import Job
from app.bulk.scoring import Part
from app.errors import UserError
from workers.tensors import Array

_OUTPUT = "embedding"


class TextQuestion:
    def __init__(self, backend: Backend, columns: Columns, job: Job) -> None:
        if job.outputs not in ((), (_OUTPUT,)):
            raise UserError(f"for text, the only output is {_OUTPUT!r}")
        self._backend = backend
        self._column = columns.for_text(TEXT_NAMES)
        self.mapping = {"text": [self._column]}
        self.nothing: dict[str, Array | list[Any]] = {_OUTPUT: np.empty((0, 0), np.float32)}

    def prepare(self, window: Window) -> list[Any]:
        texts = values_of(window.columns[self._column])
        for place, text in enumerate(texts):
            if not isinstance(text, str):
                found = "has a missing value" if text is None else f"holds {text!r:.40}, not text"
                window.faults.setdefault(place, f"column {self._column!r} {found}")
        return texts

    async def ask(self, prepared: list[Any], places: Array) -> list[Part]:
        # The embedder groups a whole window's texts by their length in tokens.
        vectors = await self._backend.embed([prepared[place] for place in places.tolist()])
        return [Part(places, {_OUTPUT: vectors})]
