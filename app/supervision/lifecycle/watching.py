"""Follows models' files, and the buckets that they come from."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from time import monotonic
from typing import Any

from ortserve.app.catalogue.buckets import Mirror
from ortserve.app.errors import UserError
from ortserve.app.supervision.lifecycle.loaded_models import LoadedModels
from ortserve.app.supervision.lifecycle.rules import Trigger
from ortserve.workers.ipc.logs import log

WATCH_SECONDS = 1.0
# Each listing of a bucket is charged for.
BUCKET_SECONDS = 3.0
LONGEST_RETRY_SECONDS = 600.0
# However many models there are, looking at them takes one part in this many of a core.
_RESTRAINT = 20

Spawn = Callable[[Coroutine[Any, Any, object]], object]


async def watch_files(models: LoadedModels, every_model: bool, spawn: Spawn) -> None:
    """A model is loaded once its files have stopped changing.

    Without --watch only those that have failed are followed, so that mending them is enough.
    """
    catalogue, seen, pause = models.catalogue, dict[str, Hashable](), WATCH_SECONDS

    def scan(names: list[str]) -> dict[str, Hashable]:
        found = catalogue.names() if every_model else []
        return {name: catalogue.fingerprint(name) for name in {*names, *found}}

    while True:
        await asyncio.sleep(pause)
        names = [
            name for name, each in models.records.items() if every_model or each.life.recovering
        ]
        earlier, started = seen, monotonic()
        seen = await asyncio.to_thread(scan, names) if every_model or names else {}
        pause = min(max(WATCH_SECONDS, _RESTRAINT * (monotonic() - started)), 10.0)
        for name, fingerprint in seen.items():
            record = models.record(name)
            settled = name in earlier and earlier[name] == fingerprint != record.life.files
            if (settled or monotonic() > record.life.retry_at) and not record.lock.locked():
                spawn(models.tell(name, Trigger("watch" if every_model else "mend")))


async def retry_argument(models: LoadedModels, argument: str, watch: bool, spawn: Spawn) -> None:
    """Under --keep-going, for a path that was missing or a download that failed at the start."""
    catalogue, pause = models.catalogue, WATCH_SECONDS
    stand_in = catalogue.unusable[argument]
    while True:
        await asyncio.sleep(pause)
        try:
            names, mirrors = await asyncio.to_thread(catalogue.try_again, argument)
            break
        except UserError:
            if "://" in argument:
                pause = min(2 * pause, LONGEST_RETRY_SECONDS)
    if stand_in not in catalogue.names():
        await models.unload(stand_in)
    for name in names:
        await models.tell(name, Trigger("awaited"))
    for mirror in mirrors if watch else ():
        spawn(watch_bucket(mirror, spawn))


async def watch_bucket(mirror: Mirror, spawn: Spawn) -> None:
    """Keeps the copy up to date. While the bucket cannot be reached, the copy stays as it is."""
    fetching: set[str] = set()
    last_error = ""

    def report(error: UserError) -> None:
        nonlocal last_error
        if str(error) != last_error:
            log.warning("%s", error)
        last_error = str(error)

    async def fetch(part: str) -> None:
        try:
            await asyncio.to_thread(mirror.fetch, part)
        except UserError as error:
            report(error)
        finally:
            fetching.remove(part)

    while True:
        try:
            parts = await asyncio.to_thread(mirror.poll)
        except UserError as error:
            report(error)
        else:
            last_error = last_error if parts else ""
            # Two at a time, which leaves threads for other work.
            for part in [part for part in parts if part not in fetching][: 2 - len(fetching)]:
                fetching.add(part)
                spawn(fetch(part))
        await asyncio.sleep(BUCKET_SECONDS)
