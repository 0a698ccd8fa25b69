"""Carries out the steps that `rules` decides on, while requests keep coming.

A new load is brought up and prepared, the ingresses are switched to it, and the old one is freed
once its own requests have ended. Whatever happens under one name, no other waits for it.
"""

import asyncio
from collections.abc import Callable
from itertools import count
from time import monotonic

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
from ortserve.app.supervision.lifecycle import rules
from ortserve.app.supervision.lifecycle.publisher import Publisher
from ortserve.app.supervision.lifecycle.records import ModelRecord
from ortserve.app.supervision.lifecycle.residents import Residents
from ortserve.app.supervision.lifecycle.rules import Failure, Trigger
from ortserve.app.supervision.processes.worker import LoadFailed
from ortserve.workers.ipc.logs import log
from ortserve.workers.ipc.traits import ModelTraits


class LoadedModels:
    def __init__(
        self,
        catalogue: Catalogue,
        residents: Residents,
        publisher: Publisher,
        ledger: Ledger,
        on_change: Callable[[], None],
    ) -> None:
        self.catalogue = catalogue
        self.records: dict[str, ModelRecord] = {}
        # False until the first models are published.
        self.serving = False
        self.on_demand = residents.limit is not None
        self._residents = residents
        self._publisher = publisher
        self._ledger = ledger
        self._on_change = on_change
        self._load_ids = count(1)

    def record(self, name: str) -> ModelRecord:
        if name not in self.records:
            self.records[name] = ModelRecord(name, rules.Life(Listing(name)))
        return self.records[name]

    def models(self) -> list[ServedModel]:
        return [model for record in self.records.values() for model in record.served]

    def listings(self) -> list[Listing]:
        return [record.life.listing for record in self.records.values()]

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

    async def tell(self, name: str, event: rules.Event) -> rules.Life:
        """Returns the state that the event led to, once every step has been taken."""
        async with (record := self.record(name)).lock:
            await self._follow(record, event)
            outcome = record.life
            by_files = isinstance(event, Trigger) and event.cause in ("load", "watch", "mend")
            # Once only, since the pipeline itself may be the writer.
            if by_files and not outcome.problem and await _is_stale(record):
                await self._follow(record, Trigger("rewritten"))
            return outcome

    async def load(self, name: str, config: str | None = None) -> None:
        """As a load request asks. Raises UserError or NotFound."""
        await asyncio.to_thread(self.catalogue.fetch, name)
        if await asyncio.to_thread(self.catalogue.fingerprint, name) is None:
            raise NotFound(f"there is no model named {name[:200]!r}")
        if problem := (await self.tell(name, Trigger("load", config))).problem:
            raise UserError(problem)

    async def unload(self, name: str) -> None:
        if name in self.records:
            await self.tell(name, Trigger("unload"))

    async def wait_for(self, name: str) -> None:
        """Returns once the ingresses can take its requests. Raises Unavailable."""
        if name in self.records and (await self.tell(name, Trigger("demand"))).listing.problem:
            raise Unavailable(self.records[name].life.listing.problem)

    async def refresh_ingresses(self) -> None:
        """Reload each model of which a new ingress would read other files than its peers did."""
        stale = [name for name, record in list(self.records.items()) if await _is_stale(record)]
        for name in stale:
            log.warning("the files of %s have changed since it was loaded", name)
        await asyncio.gather(*(self.tell(name, Trigger("stale")) for name in stale))

    async def withdraw_all(self, errors: dict[str, str]) -> None:
        """Of the models that an ingress could not prepare as it started."""
        for name, error in errors.items():
            await self.tell(name, Failure(None, error))

    async def _follow(self, record: ModelRecord, event: rules.Event | None) -> None:
        files = None
        while event:
            if not isinstance(event, rules.BroughtUp):
                files = await asyncio.to_thread(self.catalogue.fingerprint, record.name)
            graphs = (model.load_id for model in record.served if model.entry.load_spec)
            lost = frozenset(filter(self._residents.is_lost, graphs))
            facts, before = rules.Facts(monotonic(), files, lost, self.on_demand), record.life
            record.life, step = rules.advance(before, event, facts)
            if record.life.failures > before.failures:
                self._ledger.loads(record.name).failures += 1
                log.error("%s was not loaded: %s", record.name, record.life.problem)
            if isinstance(step, rules.BringUp):
                event = await self._load(record, step)
            else:
                event = await self._publish(record, step) if step else None

    async def _load(self, record: ModelRecord, step: rules.BringUp) -> rules.Event:
        if step.cause in ("watch", "mend") and pins_version(step.config):
            log.warning("%s has changed, and stays pinned to its version", record.name)
        record.loading, entries = True, step.entries or []
        try:
            entries = entries or await self._read(record, step.config)
            if step.lazily:
                listing = Listing(record.name, entries[-1].task, on_demand=True)
                return rules.BroughtUp(step, listing, entries)
            listing = await self._bring_up(record, entries)
            record.imported = []
            return rules.BroughtUp(step, listing, [model.entry for model in listing.served])
        except (UserError, NotFound) as error:
            record.imported = []
            return _failure(step, entries, error)
        finally:
            record.loading = False

    async def _publish(self, record: ModelRecord, step: rules.Switch) -> Failure | None:
        listing = record.life.listing
        if listing.problem:
            listing = replace(listing, problem=self.catalogue.without_paths(listing.problem))
            record.life = replace(record.life, listing=listing)
        self._on_change()
        error = await self._publisher.commit(listing) if self.serving else None
        for load_id in step.retired:
            self._residents.free(load_id)
        if listing == Listing(record.name):
            log.info("%s is unloaded", record.name)
        # An ingress has started since it was prepared, and found other files.
        return Failure(None, error) if error and listing.served else None

    async def _read(self, record: ModelRecord, config: str | None) -> list[ModelEntry]:
        """Its entries, with any code among them imported: that error should come first."""
        entries = await asyncio.to_thread(self.catalogue.read, record.name, config)
        # Each instance of a Triton model's code is a process, too dear to start unasked.
        code = [e for e in entries if not e.load_spec and not (self.on_demand and e.triton)]
        if code and code != [model.entry for model in record.imported]:
            imported = list(map(self._of_code, code))
            await self._publisher.prepare(Listing(record.name, code[-1].task, imported))
            record.imported = imported
        return entries

    def _of_code(self, entry: ModelEntry) -> ServedModel:
        """No worker loads it."""
        return served_model(next(self._load_ids), entry, ModelTraits(inputs=(), outputs=()), [], 1)

    async def _bring_up(self, record: ModelRecord, entries: list[ModelEntry]) -> Listing:
        life = record.life
        # Where nothing at all has changed, whoever asks for a load wants new sessions.
        reusable = [] if entries == life.entries and not life.recovering else record.served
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
            for load_id in rules.load_ids(listing) - rules.load_ids(life.listing):
                self._residents.free(load_id)
            raise
        for model in models:
            _announce(model)
        return listing

    async def _bring_up_one(
        self, record: ModelRecord, entry: ModelEntry, reusable: list[ServedModel]
    ) -> ServedModel:
        for warning in entry.warnings:
            log.warning("%s: %s", entry.name, warning)
        if not entry.load_spec:
            self._ledger.model(entry.name, entry.version)
            imported = (model for model in record.imported if model.entry == entry)
            return next(imported, None) or self._of_code(entry)
        for old in reusable:
            if kept := self._residents.keep(old.load_id, entry):
                return kept
        return await self._residents.bring_up(next(self._load_ids), entry, self.serving)


def _failure(step: rules.BringUp, entries: list[ModelEntry], error: Exception) -> Failure:
    problem = "its files are gone" if isinstance(error, NotFound) else str(error)
    failed = Failure(step, problem, tuple(entries), files_changed=isinstance(error, FilesChanged))
    if failed.files_changed:
        log.warning("%s", error)
    if not isinstance(error, LoadFailed):
        return failed
    version = "" if error.entry.owner else error.entry.version
    return failed._replace(version=version, may_pass=error.passing)


async def _is_stale(record: ModelRecord) -> bool:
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
