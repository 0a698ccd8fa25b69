"""A column of text in, an embedding a row out."""

from typing import Any

import numpy as np

from ortserve.app.bulk.backend import Backend, Description
from ortserve.app.bulk.columns import TEXT_NAMES, Columns
from ortserve.app.bulk.inputs.window import Window, values_of
from ortserve.app.bulk.job import BulkJob
from ortserve.app.bulk.scoring import Part
from ortserve.app.errors import UserError
from ortserve.app.protocol.wording import listed
from ortserve.workers.ipc.tensors import Array

_OUTPUT = "embedding"
# A file of requests for /v1/embeddings may have these, and each would change its row's vector.
_REQUEST_FIELDS = ("prompt_name", "input_type", "normalize")


class TextQuestion:
    def __init__(self, backend: Backend, columns: Columns, job: BulkJob) -> None:
        if job.outputs not in ((), (_OUTPUT,)):
            raise UserError(f"for text, the only output is {_OUTPUT!r}")
        _check_prompt(backend.description, job.prompt_name)
        self._backend, self._prompt_name = backend, job.prompt_name
        self._column = columns.for_text(TEXT_NAMES)
        for name in () if columns.chosen else _REQUEST_FIELDS:
            if (column := columns.find(name)) and column not in columns.kept.values():
                raise UserError(
                    f"column {column!r} cannot be applied row by row; --prompt-name holds for all "
                    f"rows. To embed the texts without it, pass --columns {self._column}"
                )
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
        texts = [prepared[place] for place in places.tolist()]
        return [Part(places, {_OUTPUT: await self._backend.embed(texts, self._prompt_name)})]


def _check_prompt(model: Description, name: str | None) -> None:
    if name is not None and name not in model.prompts:
        known = f"the prompts {listed(model.prompts)}" if model.prompts else "no prompts"
        raise UserError(f"--prompt-name is {name!r}, but {model.name!r} has {known}")
