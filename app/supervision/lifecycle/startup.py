"""The first load of every model, which names all the broken ones at once."""

import asyncio
from pathlib import Path

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import ModelEntry
from ortserve.app.formats.outline import outline
from ortserve.app.supervision.lifecycle.loaded_models import LoadedModels
from ortserve.app.supervision.lifecycle.rules import Trigger


async def load_all(models: LoadedModels, keep_going: bool) -> None:
    """Raises UserError if any model fails, unless the server is to `keep_going`."""
    names = await asyncio.to_thread(models.catalogue.names)
    # Every mistake in the settings or the code is found before the first model is studied.
    lives = [await models.tell(name, Trigger("found")) for name in names]
    if keep_going or not any(life.problem for life in lives):
        lives = await asyncio.gather(*(models.tell(name, Trigger("start")) for name in names))
        problems = [life.problem for life in lives]
    elif models.on_demand:
        problems = [life.problem for life in lives]
    else:
        # The start will fail anyway, so it does not wait for studies to find damaged graphs.
        problems = await asyncio.to_thread(lambda: [e.problem or _damage(e.entries) for e in lives])
    failed = {name: problem for name, problem in zip(names, problems, strict=True) if problem}
    if failed and not keep_going:
        raise UserError(_summary(failed))


def _summary(failed: dict[str, str]) -> str:
    if len(failed) == 1:
        return "".join(failed.values())
    lines = (f"  {name}: {text.removeprefix(f'{name}: ')}" for name, text in failed.items())
    return "\n".join([f"{len(failed)} models cannot be loaded:", *lines])


def _damage(entries: list[ModelEntry]) -> str:
    try:
        for load_spec in filter(None, (entry.load_spec for entry in entries)):
            outline(Path(load_spec.path))
    except (UserError, OSError) as error:
        return str(error)
    return ""
