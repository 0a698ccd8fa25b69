"""Which models are loaded, and the steps that change that while requests keep coming.

A new load goes onto one worker at a time, every ingress is switched to it, and only then is the
old one freed. If any step fails, the old one goes on serving.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Hashable, Sequence
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from app.catalogue import Catalogue
from app.catalogue.identity import is_stale_for_ingress
from app.errors import NotFound, UserError
from app.metrics.ledger import Ledger
from app.models.entry import ModelEntry, ServedModel
from app.models.files import stamp
from app.models.signature import describe
from app.models.stamps import FilesChanged, changed, check_unchanged
from app.models.text_report import task_report
from app.supervision.dispatcher import Dispatcher
from app.supervision.waiting import all_or_none
from app.supervision.worker import Worker, WorkerLost
from workers.ipc.logs import log
from workers.ipc.messages import Loaded
from workers.ipc.traits import ModelTraits

WATCH_SECONDS = 1.0
# How long a load waits for a worker that is being replaced.
RESTART_SECONDS = 60.0
# Loading a changed file may be what kills workers, so their restarts try it only this often.
TRIES_PER_FILE = 2
# How often one load starts afresh, where the files change under it.
TRIES_PER_LOAD = 3


class LoadedModels:
    def __init__(
        self,
        catalogue: Catalogue,
        workers: Sequence[Worker],
        dispatcher: Dispatcher,
        ledger: Ledger,
        publish: Callable[[list[ServedModel]], Awaitable[None]],
    ) -> None:
        self.catalogue = catalogue
        # What the ingresses serve, by the name that it was loaded under.
        self.served: dict[str, list[ServedModel]] = {}
        # Held while what is served changes.
        self.changing = asyncio.Lock()
        # Held only while ingresses are told of it, so that a new one need not wait out a load.
        self.publishing = asyncio.Lock()
        self._workers = workers
        self._dispatcher = dispatcher
        self._ledger = ledger
        self._publish = publish
        self._load_ids = count(1)
        # What workers should hold.
        self._resident: dict[int, ServedModel] = {}
        self._fingerprints: dict[str, Hashable] = {}
        self._configs: dict[str, str] = {}
        # Why a model is not served, or that it is being loaded.
        self._states: dict[str, tuple[str, str]] = {}
        self._reloads: set[asyncio.Task[None]] = set()
        # For a load whose file has changed: that file's state, and how often it has been tried.
        self._tried: dict[int, tuple[Hashable, int]] = {}

    def models(self) -> list[ServedModel]:
        return [model for models in self.served.values() for model in models]

    async def load_all(self) -> None:
        """The first load. Workers study different models, and warm up side by side."""
        names = self.catalogue.names()
        self._fingerprints = await asyncio.to_thread(self._scan)
        # Every mistake in the files is found before the first model is studied.
        read = await asyncio.to_thread(lambda: [self._read(name, None) for name in names])
        tasks = [
            asyncio.ensure_future(self._bring_up_all(name, None, entries, together=True))
            for name, entries in zip(names, read, strict=True)
        ]
        await all_or_none(tasks)
        self.served = {name: task.result() for name, task in zip(names, tasks, strict=True)}

    async def load(self, name: str, config: str | None = None) -> None:
        await self._load(name, config)
        # A pipeline's data changed as the ingresses read it. Once only, as it may be the writer.
        if await self._is_stale_for_ingress(name):
            await self._try_load(name)

    async def _load(self, name: str, config: str | None) -> None:
        async with self.changing:
            fingerprint = await asyncio.to_thread(self.catalogue.fingerprint, name)
            # As in Triton, an overriding config lasts until the files change.
            if config is None and fingerprint == self._fingerprints.get(name):
                config = self._configs.get(name)
            if fingerprint is not None:
                self._fingerprints[name] = fingerprint
                self._states[name] = ("LOADING", "")
            before = set(self._resident)
            try:
                entries = await asyncio.to_thread(self._read, name, config)
                models = await self._bring_up_all(name, config, entries, together=False)
                await self._switch({**self.served, name: models})
            except UserError as error:
                self._free(set(self._resident) - before)
                self._states[name] = ("UNAVAILABLE", str(error))
                log.error("%s was not loaded: %s", name, error)
                raise
            self._states.pop(name, None)
            self._configs.pop(name, None)
            if config is not None:
                self._configs[name] = config

    async def refresh_ingresses(self) -> None:
        """Reload each model of which a new ingress would read other files than its peers did."""
        for name in list(self.served):
            if await self._is_stale_for_ingress(name):
                log.warning("the files of %s have changed since it was loaded; reloading it", name)
                old = self.served.get(name)
                await self._try_load(name)
                # No new ingress can serve it, and one that cannot start holds up every model.
                if self.served.get(name) is old:
                    await self.unload(name)

    async def _is_stale_for_ingress(self, name: str) -> bool:
        entries = [model.entry for model in self.served.get(name, ())]
        return await asyncio.to_thread(lambda: any(map(is_stale_for_ingress, entries)))

    async def unload(self, name: str) -> None:
        async with self.changing:
            if name in self.served:
                await self._switch({n: models for n, models in self.served.items() if n != name})
                self._states[name] = ("UNAVAILABLE", "unloaded")
                self._configs.pop(name, None)
                log.info("%s is unloaded", name)

    async def restore(self, worker: Worker) -> None:
        """Give a new process everything that its predecessor held."""
        tried: set[int] = set()
        while missing := [load_id for load_id in self._resident if load_id not in tried]:
            tried.add(load_id := missing[0])
            served = self._resident[load_id]
            if not worker.suits(served.entry) or await _restore_unchanged(worker, served):
                continue
            # Loading the new files under the old id would let two workers disagree.
            name = served.entry.owner or served.entry.name
            stamps = tuple(stamp(Path(path)) for path in served.entry.files.worker)
            if not any(load_id in other.loads for other in self._workers):
                if () in stamps:
                    raise UserError(f"the file of {name} is gone")
                self._dispatcher.remove_model(load_id)
            self._reload_changed(load_id, name, stamps)

    def _reload_changed(self, load_id: int, name: str, stamps: Hashable) -> None:
        tried, times = self._tried.get(load_id, (stamps, 0))
        times = times + 1 if tried == stamps else 1
        self._tried[load_id] = (stamps, times)
        if times > TRIES_PER_FILE:
            log.error("the changed file of %s is not tried again until it is replaced", name)
            return
        log.warning("the file of %s has changed since it was loaded; reloading it", name)
        task = asyncio.create_task(self._try_load(name))
        self._reloads.add(task)
        task.add_done_callback(self._reloads.discard)

    def stranded(self) -> list[str]:
        """Models that are served, but that no worker can load any more."""
        return [
            model.entry.name
            for model in self.models()
            if model.entry.load_spec and not self._dispatcher.has_model(model.load_id)
        ]

    async def watch(self) -> None:
        """Follow the files: a model is loaded once they have stopped changing."""
        seen = dict(self._fingerprints)
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            earlier, seen = seen, await asyncio.to_thread(self._scan)
            for name, fingerprint in seen.items():
                if fingerprint == earlier.get(name) != self._fingerprints.get(name):
                    if fingerprint is None:
                        del self._fingerprints[name]
                        await self.unload(name)
                    else:
                        with contextlib.suppress(UserError, NotFound):
                            await self.load(name)

    def index(self) -> list[dict[str, str]]:
        rows = []
        for name in sorted({*self.catalogue.names(), *self.served}):
            if name not in self.served:
                state, reason = self._states.get(name, ("UNAVAILABLE", "not loaded"))
                rows.append({"name": name, "state": state, "reason": reason})
                continue
            rows += [
                {"name": name, "version": model.entry.version, "state": "READY"}
                for model in self.served[name]
                if not model.entry.owner
            ]
            rows += [
                {"name": name, "version": version, "state": "UNAVAILABLE", "reason": "not loaded"}
                for version in self.catalogue.unselected_versions(name)
            ]
        return rows

    def _scan(self) -> dict[str, Hashable]:
        names = {*self.catalogue.names(), *list(self._fingerprints)}
        return {name: self.catalogue.fingerprint(name) for name in names}

    async def _try_load(self, name: str) -> None:
        with contextlib.suppress(UserError, NotFound):  # `_load` has logged it.
            await self._load(name, None)

    async def _switch(self, served: dict[str, list[ServedModel]]) -> None:
        async with self.publishing:
            before = self.served
            self.served = served
            try:
                await self._publish(self.models())
            except UserError:
                self.served = before
                await self._switch_back(served)
                raise
        self._free(set(self._resident) - {model.load_id for model in self.models()})

    async def _switch_back(self, failed: dict[str, list[ServedModel]]) -> None:
        try:
            await self._publish(self.models())
        except UserError:
            # An ingress had let the old model go, and its files are no longer there to read.
            self.served = {n: old for n, old in self.served.items() if failed.get(n) is old}
            with contextlib.suppress(UserError):
                await self._publish(self.models())
            self._free(set(self._resident) - {model.load_id for model in self.models()})

    def _free(self, loads: set[int]) -> None:
        for load_id in loads:
            del self._resident[load_id]
            self._tried.pop(load_id, None)
            self._dispatcher.remove_model(load_id)
            for worker in self._workers:
                worker.unload(load_id)

    def _read(self, name: str, config: str | None) -> list[ModelEntry]:
        for _ in range(TRIES_PER_LOAD - 1):
            with contextlib.suppress(FilesChanged):
                return self.catalogue.read(name, config)
        return self.catalogue.read(name, config)

    async def _bring_up_all(
        self, name: str, config: str | None, entries: list[ModelEntry], *, together: bool
    ) -> list[ServedModel]:
        """Starts afresh if a file changed meanwhile, since workers may then have read two."""
        for tries in range(1, TRIES_PER_LOAD + 1):
            if together:
                tasks = [asyncio.ensure_future(self._bring_up(e, together)) for e in entries]
                await all_or_none(tasks)
                models = [task.result() for task in tasks]
            else:
                models = [await self._bring_up(entry, together) for entry in entries]
            stale = [path for e in entries for path in changed(e.files.worker | e.files.ingress)]
            if not stale:
                return models
            self._free({model.load_id for model in models} & self._resident.keys())
            if tries < TRIES_PER_LOAD:
                log.warning("%s; loading it again", FilesChanged(name, stale[0].name))
                entries = await asyncio.to_thread(self._read, name, config)
        raise FilesChanged(name, stale[0].name)

    async def _bring_up(self, entry: ModelEntry, together: bool) -> ServedModel:
        load_id = next(self._load_ids)
        for warning in entry.warnings:
            log.warning("%s: %s", entry.name, warning)
        if not entry.load_spec:
            empty = ModelTraits(inputs=(), outputs=())
            self._ledger.model(entry.name, entry.version)
            return ServedModel(
                load_id=load_id, entry=entry, traits=empty, signature=describe(entry, empty)
            )
        hosts = [worker for worker in self._workers if worker.suits(entry)]
        if not hosts:
            raise UserError(
                f"{entry.name} asks for {', '.join(entry.devices)}, and no worker has it"
            )
        student = await _one_running(hosts[load_id % len(hosts) :] + hosts)

        def register(loaded: Loaded) -> None:
            try:
                signature = describe(entry, loaded.traits)
            except UserError:
                student.unload(load_id)
                raise
            settings = task_report(entry, loaded.traits)
            served = ServedModel(
                load_id=load_id,
                entry=entry,
                traits=replace(loaded.traits, report=(*settings, *loaded.traits.report)),
                signature=signature,
                timings=tuple(loaded.timings),
                workers=len(hosts),
            )
            self._resident[load_id] = served
            self._dispatcher.add_model(served)

        await student.load(load_id, entry, None, register)
        served = self._resident[load_id]
        if together:
            await all_or_none([asyncio.ensure_future(host.restore(served)) for host in hosts])
        else:
            for host in hosts:
                with contextlib.suppress(WorkerLost):  # Its successor loads what is resident.
                    await host.restore(served)
        for finding in served.traits.report:
            if finding.warning:
                log.warning(
                    "%s: %s %s: %s", entry.name, finding.question, finding.answer, finding.reason
                )
        for line in task_report(entry, served.traits):
            log.info("%s: %s %s (%s)", entry.name, line.question, line.answer, line.reason)
        log.info("%s version %s is loaded", entry.name, entry.version)
        return served


async def _one_running(workers: Sequence[Worker]) -> Worker:
    for _ in range(int(RESTART_SECONDS / 0.05)):
        for worker in workers:
            if worker.running:
                return worker
        await asyncio.sleep(0.05)
    raise UserError("no worker is running")


async def _restore_unchanged(worker: Worker, served: ServedModel) -> bool:
    """False, with nothing loaded, if the files have changed by the time that the worker is done."""
    entry = served.entry

    def check(_: Loaded) -> None:
        check_unchanged(entry.name, entry.files.worker)

    if changed(entry.files.worker):
        return False
    try:
        await worker.load(served.load_id, entry, served.traits, check)
    except UserError as error:
        if isinstance(error, WorkerLost) or not changed(entry.files.worker):
            raise
        worker.unload(served.load_id)
        return False
    return True
