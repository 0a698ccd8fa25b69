"""Carries out the residency policy: loads models on workers, and evicts them."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from math import exp, inf
from time import monotonic
from typing import Any

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import ModelEntry, ServedModel
from ortserve.app.formats.stamps import check_unchanged
from ortserve.app.metrics.ledger import Ledger
from ortserve.app.scheduling.residency import (
    Evict,
    Holdings,
    IdleTokenizer,
    ModelDemand,
    crowded_out,
    next_action,
)
from ortserve.app.supervision.dispatch.dispatcher import Dispatcher
from ortserve.app.supervision.lifecycle.resident import Resident
from ortserve.app.supervision.lifecycle.rules import Cause, Trigger
from ortserve.app.supervision.processes.studies import Studies
from ortserve.app.supervision.processes.worker import LoadFailed, Worker, WorkerLost, suits
from ortserve.workers.ipc.logs import log
from ortserve.workers.ipc.messages import Loaded
from ortserve.workers.ipc.traits import ModelTraits, Timing

# A model is given up once this many workers in a row have ended while loading it.
MOST_CRASHES = 3
# How long a new model waits for a worker that is being replaced.
RESTART_SECONDS = 60.0
# How far back the rate of a model's requests looks, and how far its work.
_RATE_SECONDS, _WORK_SECONDS = 120.0, 2.0
_POLL_SECONDS = 0.005
# By then, the request that a model was loaded for has come or never will.
_NEW_SECONDS = 10.0


class Residents:
    def __init__(
        self,
        workers: Sequence[Worker],
        dispatcher: Dispatcher,
        studies: Studies,
        ledger: Ledger,
        limit: int | None,
        ingresses: int,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
        tell: Callable[[str, Trigger], object],
    ) -> None:
        self.limit = limit
        self._ingresses = ingresses
        # On a GPU the limit is of the device's memory, of which tokenizers take none.
        self._on_cpu = any(worker.seat.device == "cpu" for worker in workers)
        self._tell = tell
        self._workers = workers
        self._dispatcher = dispatcher
        self._studies = studies
        self._ledger = ledger
        self._spawn = spawn
        self._all: dict[int, Resident] = {}
        # By worker.
        self._loading: dict[int, Resident] = {}
        self._changed = asyncio.Event()
        self._sampled_at = monotonic()
        self._poll: asyncio.TimerHandle | None = None
        dispatcher.on_unplaced = self.reconcile

    async def bring_up(self, load_id: int, entry: ModelEntry, serving: bool) -> ServedModel:
        """Returns once it is loaded wherever it should be. Raises UserError, with nothing left.

        Until the server is `serving`, the workers have nothing better to do than study it.
        """
        hosts = frozenset(worker.index for worker in self._workers if suits(worker.seat, entry))
        if not hosts:
            raise LoadFailed(entry, f"it asks for {', '.join(entry.devices)}, and no worker has it")
        resident = Resident(load_id, entry, hosts)
        if serving or self.limit:
            studied = await self._studies.study(entry)
            if self.limit:
                resident.weigh(studied, self.limit, self._ingresses, self._on_cpu)
            self._register(resident, studied.traits, studied.timings)
        self._all[load_id] = resident
        resident.new_since = monotonic()
        try:
            await self._until_up(resident)
        except BaseException:
            self.free(load_id)
            raise
        resident.up_since = monotonic()
        return resident.served(entry)

    def keep(self, load_id: int, entry: ModelEntry) -> ServedModel | None:
        """The same load under a new entry, if nothing that a worker knows of it has changed."""
        resident = self._all.get(load_id)
        if not resident or resident.problem or _for_workers(resident.entry) != _for_workers(entry):
            return None
        return resident.served(entry)

    def free(self, load_id: int) -> None:
        self._all.pop(load_id, None)
        self._dispatcher.remove_model(load_id)
        for worker in self._workers:
            worker.unload(load_id)
        self.reconcile()

    def copies(self, load_id: int) -> int:
        return sum(load_id in worker.loads for worker in self._workers)

    def is_lost(self, load_id: int) -> bool:
        """No worker holds it, and none can load it."""
        return not self._dispatcher.has_model(load_id)

    async def restore(self, worker: Worker) -> None:
        """Returns once a new process holds all that it should."""
        self.reconcile()
        while worker.index in self._loading:
            await self._next_change()
        if not worker.is_alive():
            raise UserError(worker.last_loss)

    def sample(self, now: float) -> None:
        """Call now and then, to follow the demand."""
        elapsed, self._sampled_at = max(now - self._sampled_at, 1e-3), now
        if not self.limit:
            return
        rate_kept, work_kept = exp(-elapsed / _RATE_SECONDS), exp(-elapsed / _WORK_SECONDS)
        for each in self._all.values():
            if self._dispatcher.has_model(each.id):
                requests, work, _ = self._dispatcher.core.offered(each.id)
                each.rate = each.rate * rate_kept + (requests - each.counted[0]) / _RATE_SECONDS
                each.work = each.work * work_kept + (work - each.counted[1]) / _WORK_SECONDS
                each.counted = requests, work
        self.reconcile()

    def reconcile(self) -> None:
        """Call after anything that the policy goes by has changed."""
        for each in list(self._all.values()):
            if each.problem and each.is_up and not self.is_lost(each.id):
                self._give_up_if_unheld(each)
        while action := next_action(
            demands := self._demands(), self._holdings(), self._room(demands)
        ):
            worker, resident = self._workers[action.worker], self._all[action.model]
            if isinstance(action, Evict):
                worker.unload(resident.id)
                self._ledger.loads(resident.entry.name).evictions += 1
                log.debug("%s is evicted from %s", resident.entry.name, worker.name)
            else:
                self._loading[worker.index] = resident
                self._spawn(self._load(resident, worker))
        self._changed.set()
        # A model that is in the way gives way once it has answered its older requests.
        blocked = any(d.waiting_since < inf and not self.copies(d.id) for d in demands)
        if self.limit and blocked and not self._poll and not self._loading:
            self._poll = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._polled)

    def _room(self, demands: list[ModelDemand]) -> int | None:
        """What idle models' tokenizers leave of the limit, once those in the way have gone."""
        if not self.limit:
            return None
        # A model's versions, and a pipeline's models, stay or go together.
        busy, idle = {self._all[each.id].name for each in demands}, []
        for each in self._all.values():
            if each.tokenizers and each.name not in busy:
                may_go = each.rate > 0 or monotonic() > each.up_since + _NEW_SECONDS
                share = each.tokenizers // len(self._workers)
                idle.append(IdleTokenizer(each.id, share, each.rate, may_go))
        awaited = (each.size for each in demands if each.waiting_since < inf and self._on_cpu)
        gone = crowded_out(idle, max(awaited, default=0), self.limit)
        for id in gone:
            self._all[id].tokenizers = 0
            self._report(self._all[id], "crowded")
        return self.limit - self._on_cpu * sum(each.size for each in idle if each.id not in gone)

    def _polled(self) -> None:
        self._poll = None
        self.reconcile()

    def _demands(self) -> list[ModelDemand]:
        core, loading = self._dispatcher.core, set(self._loading.values())
        held, demands = {id for worker in self._workers for id in worker.loads}, []
        for each in self._all.values():
            since, work = each.new_since, each.work
            if self.limit and self._dispatcher.has_model(each.id):
                since = min(since, self._dispatcher.waiting_since(each.id))
                if since == inf and each.id not in held and each not in loading:
                    continue
                work = max(work, core.offered(each.id)[2] / _WORK_SECONDS)
            # One worker studies it for all.
            closed = each.problem or (each.traits is None and each in loading)
            hosts = frozenset() if closed else each.hosts
            demands.append(ModelDemand(each.id, each.size, hosts, since, each.rate, work))
        return demands

    def _holdings(self) -> list[Holdings]:
        holdings = []
        for worker in self._workers:
            if worker.is_alive():
                held, loading = worker.loads, self._loading.get(worker.index)
                if loading and loading.id in self._all:
                    held = {**held, loading.id: loading.size}
                holdings.append(Holdings(worker.index, held, loading is not None))
        return holdings

    async def _load(self, resident: Resident, worker: Worker) -> None:
        entry, started, studies = resident.entry, monotonic(), resident.traits is None

        def on_traits(traits: ModelTraits) -> None:
            resident.traits = traits
            self.reconcile()

        def accept(loaded: Loaded) -> bool:
            # Loading new files under an old id would let two workers disagree.
            check_unchanged(entry.name, entry.files.worker)
            if resident.id in self._all and not resident.is_up and self.is_lost(resident.id):
                self._register(resident, loaded.traits, loaded.timings)
            return resident.id in self._all and not self.is_lost(resident.id)

        try:
            if resident.id in self._all:
                check_unchanged(entry.name, entry.files.worker)
                timings = resident.timings if self.limit else None
                await worker.load(
                    resident.id, entry, resident.traits, timings, resident.size, on_traits, accept
                )
                resident.crashes, resident.new_since = 0, inf
                self._ledger.loads(entry.name).seconds.observe(monotonic() - started)
        except WorkerLost as error:
            resident.crashes += error.is_the_loads
            if resident.crashes >= (1 if studies and self.is_lost(resident.id) else MOST_CRASHES):
                self._note_problem(resident, error)
        except UserError as error:
            self._note_problem(resident, error)
        finally:
            del self._loading[worker.index]
        self.reconcile()

    def _register(self, resident: Resident, traits: ModelTraits, timings: list[Timing]) -> None:
        resident.traits, resident.timings = traits, timings
        self._dispatcher.add_model(resident.served(resident.entry))

    def _note_problem(self, resident: Resident, error: UserError) -> None:
        # Files that changed under a worker explain whatever it then said of them.
        try:
            check_unchanged(resident.entry.name, resident.entry.files.worker)
        except UserError as changed:
            error = changed
        resident.problem, resident.new_since = error, inf
        if resident.is_up and resident.id in self._all and not self._give_up_if_unheld(resident):
            self._report(resident, "fault")

    def _give_up_if_unheld(self, resident: Resident) -> bool:
        if self.copies(resident.id):
            return False
        self._dispatcher.remove_model(resident.id)
        self._report(resident, "fault")
        return True

    def _report(self, resident: Resident, cause: Cause) -> None:
        if resident.problem:
            log.warning("%s; loading it again", resident.problem)
        self._tell(resident.name, Trigger(cause, load_id=resident.id))

    async def _until_up(self, resident: Resident) -> None:
        self.reconcile()
        patient_until = monotonic() + RESTART_SECONDS
        while not resident.problem:
            alive = [w for w in self._workers if w.index in resident.hosts and w.is_alive()]
            everywhere = alive and all(resident.id in worker.loads for worker in alive)
            if resident.new_since == inf and (self.limit or everywhere):
                return
            if alive:
                patient_until = monotonic() + RESTART_SECONDS
            elif monotonic() > patient_until:
                raise LoadFailed(resident.entry, "no worker is running", passing=True)
            await self._next_change()
        raise resident.problem

    async def _next_change(self) -> None:
        self._changed.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._changed.wait()


def _for_workers(entry: ModelEntry) -> tuple[object, ...]:
    return entry.load_spec, entry.files.worker, entry.devices, entry.queue
