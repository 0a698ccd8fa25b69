"""One worker's seat, which outlives the processes that fill it."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import ModelEntry
from ortserve.app.machine.placement import Seat
from ortserve.app.metrics.ledger import WorkerLedger
from ortserve.app.settings import Settings
from ortserve.app.supervision.dispatch.dispatcher import Dispatcher
from ortserve.app.supervision.dispatch.watchdog import LEAST_SECONDS
from ortserve.app.supervision.processes.children import Child, backoff
from ortserve.app.supervision.processes.waiting import first_of
from ortserve.workers.ipc import messages
from ortserve.workers.ipc.boot import WorkerBoot
from ortserve.workers.ipc.cgroups import memory_limit
from ortserve.workers.ipc.logs import log
from ortserve.workers.ipc.side_channel import SideChannel
from ortserve.workers.ipc.traits import ModelTraits, Timing

Reply = messages.Started | messages.Loaded | messages.Studied | messages.LoadProblem


class LoadFailed(UserError):
    def __init__(self, entry: ModelEntry, problem: str, passing: bool = False) -> None:
        super().__init__(f"{entry.name} version {entry.version}: {problem}")
        self.entry = entry
        # The same files might load later.
        self.passing = passing


class WorkerLost(LoadFailed):
    # False where it was running a batch, or had ended before.
    is_the_loads = False


def suits(seat: Seat, entry: ModelEntry) -> bool:
    names = {seat.device, seat.device.partition(":")[0]}
    return not entry.devices or not names.isdisjoint(entry.devices)


def boot_for(name: str, seat: Seat, settings: Settings) -> WorkerBoot:
    return WorkerBoot(
        name=name,
        parent=os.getpid(),
        cores=seat.cores,
        logs=settings.logs,
        cuda=seat.device != "cpu",
        threads=seat.threads,
        arenas=[],
        fd_sockets=[],
        model_memory=settings.model_memory,
        cache_size=settings.cache_size,
        memory=settings.worker_memory or memory_limit(),
    )


def _huge_pages() -> dict[str, str]:
    """Small pages make an evicted model slow to return. The operator's own setting wins."""
    tunables = "glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")
    return {"GLIBC_TUNABLES": ":".join(filter(None, tunables))}


class Worker:
    def __init__(
        self, index: int, seat: Seat, dispatcher: Dispatcher, account: WorkerLedger
    ) -> None:
        self.index = index
        self.seat = seat
        self.account = account
        self.name = f"worker {index} ({seat.device})"
        # The loads that the present process holds, with the bytes of each.
        self.loads: dict[int, int] = {}
        # The bytes that a language model's first batch of tensors adds, by opening its export.
        self._unopened: dict[int, int] = {}
        # Starts that have failed in a row, and why the last one did.
        self.failures = 0
        self.problem = ""
        # How the last process ended that was asked for a load.
        self.last_loss = ""
        self.side_channel = SideChannel()
        self._dispatcher = dispatcher
        self.child: Child[messages.FromWorker] | None = None
        self._reply: asyncio.Future[Reply] | None = None
        self._on_traits: Callable[[ModelTraits], None] = lambda _: None
        self._frozen_since: float | None = None
        self._reason = "crash"
        self._running = False
        self._lost_in_batch = False

    def is_alive(self) -> bool:
        return self._running and self.child is not None and not self.child.pipe.closed.is_set()

    async def start(
        self, arenas: Sequence[int], fd_sockets: Sequence[int], settings: Settings
    ) -> None:
        """Returns once the process has said that its device works."""
        boot = boot_for(f"worker {self.index}", self.seat, settings)
        boot.arenas, boot.fd_sockets = list(arenas), list(fd_sockets)
        boot.side_channel = self.side_channel.descriptors
        child = Child[messages.FromWorker](messages.FromWorker, self._receive)
        self._reason, self._lost_in_batch = "crash", False
        self._reply = asyncio.get_running_loop().create_future()
        shared = [*arenas, *fd_sockets, *boot.side_channel]
        tunables = _huge_pages() if settings.model_memory else {}
        await child.start("ortserve.workers", boot, shared, self.seat.environment | tunables)
        self.child = child
        self.account.pid = child.pid
        if (started := await self._await_reply()) is None:
            raise UserError(f"{self.name} {await child.reap()} while starting")
        if isinstance(started, messages.Started) and started.problem:
            raise UserError(started.problem)
        self._dispatcher.core.add_worker(self.index)
        self._dispatcher.worker_pipes[self.index] = child.pipe
        self._running = True

    def open(self) -> None:
        """Take batches, now that it holds the models that it should."""
        if self.is_alive():
            self.account.ready = True
            self.failures = 0
            self._dispatcher.core.resume(self.index, monotonic())
            self._dispatcher.decide()

    async def load(
        self,
        load_id: int,
        entry: ModelEntry,
        traits: ModelTraits | None,
        timings: list[Timing] | None,
        size: int,
        on_traits: Callable[[ModelTraits], None],
        accept: Callable[[messages.Loaded], bool],
    ) -> None:
        """One at a time, while it serves. `accept` says whether the dispatcher knows the model."""
        assert entry.load_spec and self.child
        child, loaded, self._on_traits = self.child, None, on_traits
        if was_alive := self.is_alive():
            self._reply = asyncio.get_running_loop().create_future()
            child.pipe.send(messages.Load(load_id, entry.load_spec, traits, timings))
            loaded = await self._await_reply()
        if loaded is None:
            in_batch = self._lost_in_batch or self._dispatcher.core.flights.oldest(self.index)
            self.last_loss = f"{self.name} {await child.reap()} while loading {entry.name}"
            lost = WorkerLost(entry, self.last_loss)
            lost.is_the_loads = was_alive and not in_batch
            raise lost
        if isinstance(loaded, messages.LoadProblem):
            raise LoadFailed(entry, loaded.problem, passing=loaded.out_of_memory)
        assert isinstance(loaded, messages.Loaded)
        self.loads[load_id], accepted = size, False
        if size and loaded.traits.generation:
            self._unopened[load_id] = entry.files.worker_bytes
        try:
            accepted = accept(loaded) and self.is_alive()
        finally:
            if not accepted:
                self.unload(load_id)
        if accepted:
            measured = [(t.rows, t.length, t.seconds) for t in loaded.timings]
            self._dispatcher.core.place(load_id, self.index, measured, loaded.depth, loaded.buckets)
            self._dispatcher.decide()

    def unload(self, load_id: int) -> None:
        """The batches that it already has are run first."""
        self._unopened.pop(load_id, None)
        self.account.dropped.pop(load_id, None)
        if self.child and self.loads.pop(load_id, None) is not None:
            self._dispatcher.core.displace(load_id, self.index)
            self.child.pipe.send(messages.Unload(load_id))

    async def supervise(
        self, restart: Callable[["Worker"], Awaitable[None]], changed: Callable[[], None]
    ) -> None:
        """Replace the process whenever it ends."""
        while self.child:
            await self.child.pipe.closed.wait()
            ending = await self.stop()
            log.error("%s %s; starting another", self.name, ending)
            self.account.restarts[self._reason] += 1
            while not self.account.ready:
                changed()
                await asyncio.sleep(backoff(self.failures))
                try:
                    await restart(self)
                except (UserError, OSError) as error:
                    await self.stop()
                    self.failures += 1
                    self.problem = str(error)
                    self.account.restarts["start"] += 1
                    log.error(
                        "%s failed to start (%d in a row): %s", self.name, self.failures, error
                    )
            log.info("%s is ready again", self.name)
            changed()

    async def stop(self) -> str:
        self._running = self.account.ready = False
        self.loads.clear()
        self.account.dropped.clear()
        if self._dispatcher.worker_pipes.get(self.index):
            self._dispatcher.core.pause(self.index)
        if not self.child:
            return "never started"
        ending = await self.child.reap()
        self._lost_in_batch |= self._dispatcher.core.flights.oldest(self.index) is not None
        self._dispatcher.worker_lost(
            self.index, self.side_channel.last_begun(), self._reason == "hang"
        )
        return ending

    def check(self, now: float) -> None:
        """Kill the process if it hangs. Loading may take any time, as long as it is not frozen."""
        if not self.child or self.child.pipe.closed.is_set():
            return
        if (batch_id := self._dispatcher.abandoned_batch(self.index, now)) is not None:
            self.side_channel.stop(batch_id)
        frozen = self._reply is not None and self.child.is_frozen()
        self._frozen_since = (self._frozen_since or now) if frozen else None
        stuck = self._frozen_since and now - self._frozen_since > LEAST_SECONDS
        if (stuck or self._dispatcher.is_overdue(self.index, now)) and self._reason != "hang":
            log.error("%s has hung, and is being killed", self.name)
            self._reason = "hang"
            self.child.kill()

    async def _await_reply(self) -> Reply | None:
        """None if the process ends instead."""
        child, reply = self.child, self._reply
        assert child and reply
        try:
            await first_of(reply, child.pipe.closed.wait())
        finally:
            if self._reply is reply:
                self._reply = None
        return None if reply.cancelled() else reply.result()

    def _receive(self, received: list[messages.FromWorker]) -> None:
        for message in received:
            if isinstance(message, messages.Ran):
                load_id = self._dispatcher.ran(self.account, message)
                if load_id in self._unopened and load_id in self.loads:
                    self.loads[load_id] += self._unopened.pop(load_id)
            elif isinstance(message, messages.Stepped):
                self._dispatcher.turns.stepped(self.account, message)
            elif isinstance(message, messages.BucketsAdded):
                timings = [(t.rows, t.length, t.seconds) for t in message.timings]
                self._dispatcher.core.add_buckets(message.load_id, self.index, timings)
                if message.load_id in self.loads:
                    self.loads[message.load_id] += message.size
            elif isinstance(message, messages.PathsDropped):
                self.account.dropped.setdefault(message.load_id, []).extend(message.findings)
            elif isinstance(message, messages.TraitsFound):
                self._on_traits(message.traits)
            elif not isinstance(message, messages.Raised):
                if self._reply and not self._reply.done():
                    self._reply.set_result(message)
            elif message.fault == "device" or message.batch_id is None:
                # The process exits next, and its batches are then settled like any crash's.
                log.error("%s can no longer use its device: %s", self.name, message.text)
                self._reason = "device"
                self._dispatcher.core.pause(self.index)
            else:
                self._dispatcher.raised(message.batch_id, message)
        self._dispatcher.decide()
