"""One worker's seat, which outlives the processes that fill it."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic

from app.errors import UserError
from app.machine.placement import Seat
from app.metrics.ledger import WorkerLedger
from app.models.entry import ModelEntry, ServedModel
from app.supervision.children import Child, backoff
from app.supervision.dispatcher import Dispatcher
from app.supervision.waiting import first_of
from app.supervision.watchdog import LEAST_SECONDS
from workers.ipc import messages
from workers.ipc.boot import WorkerBoot
from workers.ipc.logs import LogStyle, log
from workers.ipc.traits import ModelTraits

Reply = messages.Started | messages.Loaded | messages.NotLoaded


class WorkerLost(UserError):
    pass


class Worker:
    def __init__(
        self, index: int, seat: Seat, dispatcher: Dispatcher, account: WorkerLedger
    ) -> None:
        self.index = index
        self.seat = seat
        self.account = account
        self.name = f"worker {index} ({seat.device})"
        # The loads that the present process holds.
        self.loads: set[int] = set()
        # Starts that have failed in a row, and why the last one did.
        self.failures = 0
        self.problem = ""
        self._dispatcher = dispatcher
        self.child: Child[messages.FromWorker] | None = None
        self._reply: asyncio.Future[Reply] | None = None
        self._one_at_a_time = asyncio.Lock()
        self._frozen_since: float | None = None
        self._reason = "crash"
        self.running = False

    def suits(self, entry: ModelEntry) -> bool:
        names = {self.seat.device, self.seat.device.partition(":")[0]}
        return not entry.devices or not names.isdisjoint(entry.devices)

    async def start(self, arenas: Sequence[int], fd_sockets: Sequence[int], logs: LogStyle) -> None:
        """Returns once the process has said that its device works."""
        boot = WorkerBoot(
            name=f"worker {self.index}",
            parent=os.getpid(),
            cores=self.seat.cores,
            logs=logs,
            cuda=self.seat.device != "cpu",
            threads=self.seat.threads,
            arenas=list(arenas),
            fd_sockets=list(fd_sockets),
        )
        child = Child[messages.FromWorker](messages.FromWorker, self._receive)
        self._reason = "crash"
        self._reply = asyncio.get_running_loop().create_future()
        await child.start("workers", boot, [*arenas, *fd_sockets], self.seat.environment)
        self.child = child
        self.account.pid = child.pid
        started = await self._await_reply("starting")
        if isinstance(started, messages.Started) and started.problem:
            raise UserError(started.problem)
        self._dispatcher.core.add_worker(self.index)
        self._dispatcher.worker_pipes[self.index] = child.pipe
        self.running = True

    def open(self) -> None:
        """Take batches, now that every model is loaded and warm."""
        self.account.ready = True
        self.failures = 0
        self._resume()

    async def load(
        self,
        load_id: int,
        entry: ModelEntry,
        traits: ModelTraits | None,
        register: Callable[[messages.Loaded], None] = lambda _: None,
    ) -> None:
        """`register` must make the model known to the dispatcher, if it is not yet."""
        async with self._one_at_a_time:
            if load_id in self.loads or not entry.load_spec:
                return
            if not (self.child and self.running):
                raise WorkerLost(f"{self.name} ended before it could load {entry.name}")
            self._dispatcher.core.pause(self.index)
            self._reply = asyncio.get_running_loop().create_future()
            self.child.pipe.send(messages.Load(load_id, entry.load_spec, traits))
            try:
                loaded = await self._await_reply(f"loading {entry.name}")
                if not isinstance(loaded, messages.Loaded):
                    raise UserError(f"{entry.name} version {entry.version}: {loaded.problem}")
                self.loads.add(load_id)
                register(loaded)
                timings = [(t.rows, t.length, t.seconds) for t in loaded.timings]
                if self._dispatcher.has_model(load_id):
                    self._dispatcher.core.place(
                        load_id, self.index, timings, loaded.depth, loaded.buckets
                    )
                else:
                    self.unload(load_id)
            finally:
                if self.account.ready:
                    self._resume()

    async def restore(self, served: ServedModel) -> None:
        await self.load(served.load_id, served.entry, served.traits)

    def unload(self, load_id: int) -> None:
        if self.child and load_id in self.loads:
            self.loads.remove(load_id)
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
        self.running = self.account.ready = False
        self.loads.clear()
        if self._dispatcher.worker_pipes.get(self.index):
            self._dispatcher.core.pause(self.index)
        if not self.child:
            return "never started"
        ending = await self.child.reap()
        self._dispatcher.worker_lost(self.index, hung=self._reason == "hang")
        return ending

    def check(self, now: float) -> None:
        """Kill the process if it hangs. Loading may take any time, as long as it is not frozen."""
        if not self.child or self.child.pipe.closed.is_set():
            return
        frozen = self._reply is not None and self.child.is_frozen()
        self._frozen_since = (self._frozen_since or now) if frozen else None
        stuck = self._frozen_since and now - self._frozen_since > LEAST_SECONDS
        if (stuck or self._dispatcher.is_overdue(self.index, now)) and self._reason != "hang":
            log.error("%s has hung, and is being killed", self.name)
            self._reason = "hang"
            self.child.kill()

    def _resume(self) -> None:
        if self.child and not self.child.pipe.closed.is_set():
            self._dispatcher.core.resume(self.index, monotonic())
            self._dispatcher.decide()

    async def _await_reply(self, doing: str) -> Reply:
        child, reply = self.child, self._reply
        assert child and reply
        try:
            await first_of(reply, child.pipe.closed.wait())
        finally:
            if self._reply is reply:
                self._reply = None
        if reply.cancelled():
            raise WorkerLost(f"{self.name} {await child.reap()} while {doing}")
        return reply.result()

    def _receive(self, received: list[messages.FromWorker]) -> None:
        for message in received:
            if isinstance(message, messages.Ran):
                self._dispatcher.ran(self.account, message)
            elif isinstance(message, messages.BucketsAdded):
                timings = [(t.rows, t.length, t.seconds) for t in message.timings]
                self._dispatcher.core.add_buckets(message.load_id, self.index, timings)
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
