"""Has models studied by helper processes, while the workers go on serving.

A helper starts when it is needed and leaves when it is idle, so it costs no memory at rest. A model
that crashes it harms nothing else.
"""

import asyncio
from collections.abc import Sequence

from app.machine.placement import Seat
from app.models.entry import ModelEntry
from app.settings import Settings
from app.supervision.children import Child
from app.supervision.waiting import first_of
from app.supervision.worker import LoadFailed, boot_for, suits
from workers.ipc import messages

IDLE_SECONDS = 10.0


class _Helper:
    def __init__(self, seat: Seat, settings: Settings, cores: tuple[int, ...]) -> None:
        self.seat = seat
        self.queued = 0
        self.child: Child[messages.FromWorker] | None = None
        self._boot = boot_for("study", seat, settings)
        # Not the worker's own, if there are others.
        self._boot.cores = cores
        self._turn = asyncio.Lock()
        self._replies: asyncio.Queue[messages.FromWorker] = asyncio.Queue()
        self._leaving: asyncio.Task[None] | None = None

    async def study(self, entry: ModelEntry) -> messages.Studied:
        assert entry.load_spec
        async with self._turn:
            if self._leaving:
                self._leaving.cancel()
            try:
                child = await self._running(entry)
                child.pipe.send(messages.Load(0, entry.load_spec, None))
                reply = await self._reply(child, entry)
            finally:
                self._leaving = asyncio.create_task(self._leave_when_idle())
        if isinstance(reply, messages.Studied):
            return reply
        assert isinstance(reply, messages.NotLoaded)
        # It may be about to exit, since the model may have broken its device.
        child.kill()
        child.pipe.closed.set()
        raise LoadFailed(entry, reply.problem, passing=reply.out_of_memory)

    async def stop(self) -> None:
        if self._leaving and self._leaving is not asyncio.current_task():
            self._leaving.cancel()
        if self.child:
            self.child.kill()
            await self.child.reap()

    async def _running(self, entry: ModelEntry) -> Child[messages.FromWorker]:
        if self.child and not self.child.pipe.closed.is_set():
            return self.child
        await self.stop()
        replies = self._replies = asyncio.Queue()

        def receive(received: list[messages.FromWorker]) -> None:
            for message in received:
                replies.put_nowait(message)

        child = Child[messages.FromWorker](messages.FromWorker, receive)
        try:
            await child.start("workers.study_process", self._boot, [], self.seat.environment)
        except OSError as error:
            raise LoadFailed(entry, f"no process can study it: {error}", passing=True) from None
        self.child = child
        started = await self._reply(child, entry)
        if isinstance(started, messages.Started) and started.problem:
            await self.stop()
            raise LoadFailed(entry, started.problem, passing=True)
        return child

    async def _reply(
        self, child: Child[messages.FromWorker], entry: ModelEntry
    ) -> messages.FromWorker:
        reply = asyncio.ensure_future(self._replies.get())
        await first_of(reply, child.pipe.closed.wait())
        if reply.cancelled():
            raise LoadFailed(entry, f"the process that studied it {await child.reap()}")
        return reply.result()

    async def _leave_when_idle(self) -> None:
        await asyncio.sleep(IDLE_SECONDS)
        if self.child:
            self.child.pipe.closed.set()
        await self.stop()


class Studies:
    def __init__(self, seats: Sequence[Seat], settings: Settings, cores: tuple[int, ...]) -> None:
        # One for each device: two on one would spoil each other's timings and sizes.
        by_device = {seat.device: seat for seat in seats}
        self.helpers = [_Helper(seat, settings, cores) for seat in by_device.values()]

    async def study(self, entry: ModelEntry) -> messages.Studied:
        """Raises LoadFailed."""
        helper = min((h for h in self.helpers if suits(h.seat, entry)), key=lambda h: h.queued)
        helper.queued += 1
        try:
            return await helper.study(entry)
        finally:
            helper.queued -= 1

    async def stop(self) -> None:
        await asyncio.gather(*(helper.stop() for helper in self.helpers))
