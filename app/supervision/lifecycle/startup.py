"""The first load of every model, which names all the broken ones at once."""

import asyncio
import contextlib
from pathlib import Path

from ortserve.app.errors import NotFound, UserError
from ortserve.app.formats.entry import ModelEntry
from ortserve.app.formats.outline import outline
from ortserve.app.supervision.lifecycle.loaded_models import LoadedModels
from ortserve.app.supervision.lifecycle.records import Record


async def load_all(models: LoadedModels, keep_going: bool) -> None:
    """Raises UserError if any model fails, unless the server is to `keep_going`."""
    records = [models.record(name) for name in await asyncio.to_thread(models.catalogue.names)]
    read: dict[Record, list[ModelEntry]] = {}
    # Every mistake in the settings or the code is found before the first model is studied.
    for record in records:
        try:
            read[record] = await models.read(record, None)
        except (UserError, NotFound) as error:
            models.note_failure(record, error)
    if len(read) < len(records) and not keep_going:
        if not models.on_demand:
            await asyncio.to_thread(_find_damaged_graphs, read)
    else:
        await asyncio.gather(*(_load(models, *pair) for pair in read.items()))
    failed = [record for record in records if record.problem]
    if failed and not keep_going:
        raise UserError(summary(failed))
    for record in failed:
        if not record.served:
            await models.withdraw(record)


def summary(failed: list[Record]) -> str:
    if len(failed) == 1:
        return failed[0].problem
    lines = (f"  {r.name}: {r.problem.removeprefix(f'{r.name}: ')}" for r in failed)
    return "\n".join([f"{len(failed)} models cannot be loaded:", *lines])


async def _load(models: LoadedModels, record: Record, entries: list[ModelEntry]) -> None:
    with contextlib.suppress(UserError, NotFound):  # The record keeps it.
        async with record.lock:
            await models.reload(record, None, models.on_demand, entries)


def _find_damaged_graphs(read: dict[Record, list[ModelEntry]]) -> None:
    """The start will fail anyway, so it does not wait for studies to find these."""
    for record, entries in read.items():
        try:
            for load_spec in filter(None, (entry.load_spec for entry in entries)):
                outline(Path(load_spec.path))
        except (UserError, OSError) as error:
            record.problem = str(error)
