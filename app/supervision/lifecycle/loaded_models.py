"""What is served under each name, and the steps that change it while requests keep coming.

A new load is brought up and prepared, the ingresses are switched to it, and the old one is freed
once its own requests have ended. If any step fails, the old one goes on serving. Whatever happens
under one name, no other waits for it or fails with it.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from itertools import count
from math import inf
from time import monotonic
from typing import Any

from msgspec.structs import replace

from ortserve.app.catalogue import Catalogue
from ortserve.app.catalogue.identity import is_stale_for_ingress
from ortserve.app.catalogue.repository import pins_version
from ortserve.app.errors import NotFound, Unavailable, UserError
from ortserve.app.formats.entry import Listing, ModelEntry, ServedModel
from ortserve.app.formats.signature import served_model
from ortserve.app.formats.stamps import FilesChanged, changed
from ortserve.app.formats.text_report import task_report
from ortserve.app.metrics.ledger import Ledger, ModelRow
from ortserve.app.supervision.lifecycle.publisher import Publisher
from ortserve.app.supervision.lifecycle.records import Record
from ortserve.app.supervision.lifecycle.residents import Resident, Residents
from ortserve.app.supervision.processes.worker import LoadFailed
from ortserve.workers.ipc.logs import log
from ortserve.workers.ipc.traits import ModelTraits

# How often one load starts afresh, where the files change under it.
TRIES_PER_LOAD = 3
# When a model that lacked memory or a worker is tried again.
RETRY_SECONDS = 30.0


class LoadedModels:
    def __init__(
        self,
        catalogue: Catalogue,
        residents: Residents,
        publisher: Publisher,
        ledger: Ledger,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self.catalogue = catalogue
        self.records: dict[str, Record] = {}
        # False until the first models are published.
        self.serving = False
        self.on_demand = residents.limit is not None
        # Makes an operator's message fit for a client, and is told when a listing has changed.
        self.for_clients: Callable[[str], str] = str
        self.on_change: Callable[[], None] = lambda: None
        self._residents = residents
        self._publisher = publisher
        self._ledger = ledger
        self._spawn = spawn
        self._load_ids = count(1)
        residents.on_problem = self._on_problem

    def record(self, name: str) -> Record:
        return self.records.get(name) or self.records.setdefault(name, Record(name))

    def models(self) -> list[ServedModel]:
        return [model for record in self.records.values() for model in record.served]

    def listings(self) -> list[Listing]:
        return [record.listing for record in self.records.values()]

    def rows(self) -> list[ModelRow]:
        copies = self._residents.copies
        return [row for record in self.records.values() for row in record.rows(copies)]

    def total_failure(self) -> str | None:
        """Why the server is of no use, if some models have failed and no other takes requests."""
        listings = self.listings()
        if any(each.served or each.on_demand for each in listings):
            return None
        problems = [each.problem for each in listings if each.problem]
        return f"no model can be served: {'; '.join(problems[:3])}" if problems else None

    async def load(self, name: str, config: str | None = None) -> None:
        """As a load request asks. Raises UserError or NotFound."""
        await asyncio.to_thread(self.catalogue.fetch, name)
        fingerprint = await asyncio.to_thread(self.catalogue.fingerprint, name)
        if fingerprint is None:
            raise NotFound(f"there is no model named {name[:200]!r}")
        record = self.record(name)
        async with record.lock:
            # As in Triton, an overriding config lasts until a load finds other files.
            if config is None and fingerprint == record.config_fingerprint:
                config = record.config
            await self.reload(record, config)
            record.config_fingerprint = record.fingerprint
            await self._settle(record)

    async def follow(self, record: Record, may_unload: bool) -> None:
        """Take up whatever its files now say."""
        async with record.lock:
            fingerprint = await asyncio.to_thread(self.catalogue.fingerprint, record.name)
            if fingerprint is None and may_unload:
                # A folder that is being replaced is gone for a while.
                pin = record.config if pins_version(record.config) else None
                await self._unload(record)
                record.fingerprint, record.config = None, pin
            elif fingerprint != record.fingerprint or monotonic() > record.retry_at:
                if pins_version(record.config):
                    log.warning("%s has changed, and stays pinned to its version", record.name)
                await self._try_reload(record, lazily=self.on_demand and not record.served)
                await self._settle(record)

    async def wait_for(self, name: str) -> None:
        """Returns once the ingresses can take its requests. Raises Unavailable or NotFound."""
        if (record := self.records.get(name)) is None:
            return
        async with record.lock:
            if record.listing.on_demand or self._has_lost(record):
                await self._try_reload(record)
            if record.listing.problem:
                raise Unavailable(record.listing.problem)

    async def unload(self, name: str) -> None:
        if record := self.records.get(name):
            async with record.lock:
                await self._unload(record)

    async def refresh_ingresses(self) -> None:
        """Reload each model of which a new ingress would read other files than its peers did."""

        async def refresh(record: Record) -> None:
            async with record.lock:
                log.warning("the files of %s have changed since it was loaded", record.name)
                old = record.served
                await self._try_reload(record)
                if record.served == old:
                    await self.withdraw(record)

        stale = [record for record in list(self.records.values()) if await _is_stale(record)]
        await asyncio.gather(*map(refresh, stale))

    async def withdraw(self, record: Record) -> None:
        """Serve it no more, for its `problem`, until its files are mended."""
        record.recovering = True
        problem = self.for_clients(f"model {record.name!r} is unavailable: {record.problem}")
        await self._commit(record, Listing(record.name, record.listing.task, problem=problem))

    async def withdraw_all(self, errors: dict[str, str]) -> None:
        """Of the models that an ingress could not prepare as it started."""
        for name, error in errors.items():
            async with (record := self.record(name)).lock:
                self.note_failure(record, UserError(error))
                await self.withdraw(record)

    async def read(self, record: Record, config: str | None) -> list[ModelEntry]:
        """Its entries, with any code among them imported: that error should come first."""
        record.fingerprint = await asyncio.to_thread(self.catalogue.fingerprint, record.name)
        entries = await asyncio.to_thread(self._read, record.name, config)
        # Each instance of a Triton model's code is a process, too dear to start unasked.
        code = [e for e in entries if not e.load_spec and not (self.on_demand and e.triton)]
        if code and code != [model.entry for model in record.imported]:
            imported = list(map(self._of_code, code))
            await self._publisher.prepare(Listing(record.name, code[-1].task, imported))
            record.imported = imported
        return entries

    async def reload(
        self,
        record: Record,
        config: str | None,
        lazily: bool = False,
        entries: list[ModelEntry] | None = None,
    ) -> None:
        """Hold the record's lock. `lazily` leaves all but the reading to its first request."""
        record.loading, record.retry_at = True, inf
        try:
            entries = entries or await self.read(record, config)
            if lazily:
                listing = Listing(record.name, entries[-1].task, on_demand=True)
            else:
                listing = await self._bring_up_afresh(record, config, entries)
                entries, record.imported = [model.entry for model in listing.served], []
        except (UserError, NotFound) as error:
            self.note_failure(record, error)
            if entries and not record.served:
                await self._serve_sound_versions(record, config, entries)
            raise
        finally:
            record.loading = False
        record.entries, record.config = entries, config
        record.problem = record.problem_version = ""
        record.unloaded = record.recovering = False
        await self._commit(record, listing)

    def note_failure(self, record: Record, error: Exception) -> None:
        record.problem = "its files are gone" if isinstance(error, NotFound) else str(error)
        record.problem_version, record.imported = "", []
        if isinstance(error, LoadFailed):
            record.problem_version = "" if error.entry.owner else error.entry.version
            record.retry_at = monotonic() + RETRY_SECONDS if error.passing else inf
        self._ledger.loads(record.name).failures += 1
        log.error("%s was not loaded: %s", record.name, record.problem)

    async def _try_reload(self, record: Record, lazily: bool = False) -> None:
        """A pin outlasts a change of files, since it is there to keep a bad version out."""
        now = await asyncio.to_thread(self.catalogue.fingerprint, record.name)
        lasts = pins_version(record.config) or now == record.config_fingerprint
        try:
            await self.reload(record, record.config if lasts else None, lazily)
        except (UserError, NotFound):
            if record.listing.on_demand or record.listing.problem:
                await self.withdraw(record)
            elif self._has_lost(record):
                await self._drop_lost(record)

    async def _serve_sound_versions(
        self, record: Record, config: str | None, entries: list[ModelEntry]
    ) -> None:
        """With no older load to go on serving, a broken canary must not take the rest with it."""
        left, broken = entries, record.problem_version
        while any(each.traffic is not None and each.version == broken for each in left):
            left = [each for each in left if each.version != broken]
            if not _keeps_main_version(left, entries):
                return
            try:
                listing = await self._bring_up(record, _with_whole_traffic(left))
            except UserError as error:
                broken = error.entry.version if isinstance(error, LoadFailed) else ""
            else:
                record.entries = [model.entry for model in listing.served]
                record.config, record.unloaded, record.recovering = config, False, True
                await self._commit(record, listing)
                return

    async def _settle(self, record: Record) -> None:
        """A pipeline's data changed as the ingresses read it. Once only: it may be the writer."""
        if not record.problem and await _is_stale(record):
            await self._try_reload(record)

    def _has_lost(self, record: Record) -> bool:
        return any(m.entry.load_spec and self._residents.is_lost(m.load_id) for m in record.served)

    async def _drop_lost(self, record: Record) -> None:
        """Its other versions go on. A pipeline cannot, without one of its own models."""
        left = [model for model in record.served if not self._residents.is_lost(model.load_id)]
        entries = [model.entry for model in left]
        before = [model.entry for model in record.served]
        if left and not left[-1].entry.owner and _keeps_main_version(entries, before):
            await self._commit(record, Listing(record.name, record.listing.task, left))
        else:
            await self.withdraw(record)

    def _on_problem(self, resident: Resident) -> None:
        record = self.records[resident.entry.owner or resident.entry.name]

        async def recover() -> None:
            async with record.lock:
                if any(model.load_id == resident.id for model in record.served):
                    log.warning("%s; loading it again", resident.problem)
                    record.recovering = True
                    await self._try_reload(record)

        self._spawn(recover())

    async def _unload(self, record: Record) -> None:
        if record.listing != Listing(record.name):
            await self._commit(record, Listing(record.name))
            log.info("%s is unloaded", record.name)
        record.problem = record.problem_version = ""
        record.config, record.unloaded, record.recovering, record.retry_at = None, True, False, inf

    async def _commit(self, record: Record, listing: Listing) -> None:
        retired = _ids(record.served) - _ids(listing.served)
        record.listing = listing
        self.on_change()
        error = await self._publisher.commit(listing) if self.serving else None
        for load_id in retired:
            self._residents.free(load_id)
        if error and listing.served:
            # An ingress has started since it was prepared, and found other files.
            self.note_failure(record, UserError(error))
            await self.withdraw(record)

    def _of_code(self, entry: ModelEntry) -> ServedModel:
        """No worker loads it."""
        return served_model(next(self._load_ids), entry, ModelTraits(inputs=(), outputs=()), [], 1)

    def _read(self, name: str, config: str | None) -> list[ModelEntry]:
        for _ in range(TRIES_PER_LOAD - 1):
            with contextlib.suppress(FilesChanged):
                return self.catalogue.read(name, config)
        return self.catalogue.read(name, config)

    async def _bring_up_afresh(
        self, record: Record, config: str | None, entries: list[ModelEntry]
    ) -> Listing:
        """Starts again if a file changed meanwhile, since workers may then have read two."""
        for _ in range(TRIES_PER_LOAD - 1):
            try:
                return await self._bring_up(record, entries)
            except FilesChanged as error:
                log.warning("%s; loading it again", error)
                entries = await self.read(record, config)
        return await self._bring_up(record, entries)

    async def _bring_up(self, record: Record, entries: list[ModelEntry]) -> Listing:
        # Where nothing at all has changed, whoever asks for a load wants new sessions.
        reusable = [] if entries == record.entries and not record.recovering else record.served
        outcomes = await asyncio.gather(
            *(self._bring_up_one(record, entry, reusable) for entry in entries),
            return_exceptions=True,
        )
        models = [outcome for outcome in outcomes if isinstance(outcome, ServedModel)]
        listing = Listing(record.name, entries[-1].task, models)
        try:
            for path in (p for e in entries for p in changed(e.files.worker | e.files.ingress)):
                raise FilesChanged(record.name, path.name)
            for error in (outcome for outcome in outcomes if isinstance(outcome, BaseException)):
                raise error
            await self._publisher.prepare(listing)
        except BaseException:
            for load_id in _ids(models) - _ids(record.served):
                self._residents.free(load_id)
            raise
        for model in models:
            _announce(model)
        return listing

    async def _bring_up_one(
        self, record: Record, entry: ModelEntry, reusable: list[ServedModel]
    ) -> ServedModel:
        for warning in entry.warnings:
            log.warning("%s: %s", entry.name, warning)
        if not entry.load_spec:
            self._ledger.model(entry.name, entry.version)
            return next((m for m in record.imported if m.entry == entry), None) or self._of_code(
                entry
            )
        for old in reusable:
            if kept := self._residents.keep(old.load_id, entry):
                return kept
        return await self._residents.bring_up(next(self._load_ids), entry, self.serving)


def _ids(models: list[ServedModel]) -> set[int]:
    return {model.load_id for model in models}


def _keeps_main_version(left: list[ModelEntry], entries: list[ModelEntry]) -> bool:
    """Without it, a canary or a version with no share would get all the traffic."""
    largest = max(each.traffic or 0 for each in entries)
    return any((each.traffic or 0) == largest for each in left)


def _with_whole_traffic(entries: list[ModelEntry]) -> list[ModelEntry]:
    total = sum(each.traffic or 0 for each in entries)
    return [replace(each, traffic=(each.traffic or 0) / total) for each in entries]


async def _is_stale(record: Record) -> bool:
    entries = [model.entry for model in record.served]
    return bool(entries) and await asyncio.to_thread(
        lambda: any(map(is_stale_for_ingress, entries))
    )


def _announce(model: ServedModel) -> None:
    entry = model.entry
    if not entry.load_spec:
        return
    settings = task_report(entry, model.traits)
    for line in model.traits.report:
        if line.warning:
            log.warning("%s: %s %s: %s", entry.name, line.question, line.answer, line.reason)
    for line in settings:
        log.info("%s: %s %s (%s)", entry.name, line.question, line.answer, line.reason)
    share = "" if entry.traffic is None else f", for {entry.traffic:.0%} of the traffic"
    log.info("%s version %s is loaded%s", entry.name, entry.version, share)
