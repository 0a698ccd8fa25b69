"""Load and unload requests. As on Triton, an ensemble is in service only with its steps."""

import asyncio
import contextlib

from ortserve.app.errors import NotFound, UserError
from ortserve.app.formats.triton_config import step_names
from ortserve.app.supervision.lifecycle.loaded_models import LoadedModels


class Ensembles:
    def __init__(self, models: LoadedModels) -> None:
        self._models = models
        # Loaded for an ensemble's sake, and by no request of their own.
        self._implied: set[str] = set()
        # Ensembles that went with one of their steps, each with its overriding config.
        self._suspended: dict[str, str | None] = {}

    async def load(self, name: str, config: str | None) -> None:
        await self._load(name, config, ())
        self._implied.discard(name)
        while waiting := next((n for n in self._suspended if self._has_steps(n)), None):
            # Its record keeps a failure, which is none of this request's.
            with contextlib.suppress(UserError, NotFound):
                await self._models.load(waiting, self._suspended.pop(waiting))

    async def unload(self, name: str, *, with_steps: bool) -> None:
        steps = self._steps(name) if with_steps else ()
        await self._suspend_users(name)
        await self._models.unload(name)
        self._suspended.pop(name, None)
        self._implied.discard(name)
        for step in steps:
            if step in self._implied and not self._users(step):
                await self.unload(step, with_steps=True)

    async def _load(self, name: str, config: str | None, chain: tuple[str, ...]) -> None:
        catalogue, chain = self._models.catalogue, (*chain, name)
        await asyncio.to_thread(catalogue.fetch, name)
        # A cycle or a step that does not exist is named by the ensemble's own load.
        for step in step_names(await asyncio.to_thread(catalogue.triton_config, name, config)):
            await asyncio.to_thread(catalogue.fetch, step)
            files = await asyncio.to_thread(catalogue.fingerprint, step)
            if step in chain or files is None:
                continue
            if not self._serves(step):
                await self._load(step, None, chain)
                self._implied.add(step)
            elif files != self._models.record(step).life.files:
                await self._load(step, None, chain)
        await self._models.load(name, config)
        self._suspended.pop(name, None)

    async def _suspend_users(self, name: str) -> None:
        for user in self._users(name):
            await self._suspend_users(user)
            if self._serves(user):
                self._suspended[user] = self._models.record(user).life.config
                await self._models.unload(user)

    def _serves(self, name: str) -> bool:
        record = self._models.records.get(name)
        return record is not None and bool(record.served or record.life.listing.on_demand)

    def _steps(self, name: str) -> tuple[str, ...]:
        record = self._models.records.get(name)
        entries = record.life.entries if record else []
        return step_names(entries[-1].triton if entries else None)

    def _has_steps(self, name: str) -> bool:
        return all(map(self._serves, self._steps(name)))

    def _users(self, step: str) -> list[str]:
        return [n for n in self._models.records if self._serves(n) and step in self._steps(n)]
