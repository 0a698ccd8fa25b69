"""Has models studied by helper processes, while the workers go on serving.

A helper starts when it is needed and leaves when it is idle, so it costs no memory at rest. A model
that crashes it harms nothing else.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from ortserve.app.formats.entry import ModelEntry
from ortserve.app.machine.placement import Seat
from ortserve.app.settings import MIB, Settings
from ortserve.app.supervision.processes.children import Child
from ortserve.app.supervision.processes.waiting import first_of
from ortserve.app.supervision.processes.worker import LoadFailed, boot_for, suits
from ortserve.workers.ipc import messages

IDLE_SECONDS = 10.0
# A study that has run this long may be joined by a second.
SLOW_SECONDS = 2.0
SMALL_BYTES = 16 * MIB
# A helper that is found stopped this many seconds in a row is killed.
FROZEN_SECONDS = 5


@dataclass(eq=False)
class _Booking:
    entry: ModelEntry
    # Of its files.
    size: int
    has_come: asyncio.Event = field(default_factory=asyncio.Event)
    is_slow: bool = False


class _Killed(LoadFailed):
    """From outside, as for want of memory. That is no fault of the model's files."""


class _Helper:
    def __init__(self, seat: Seat, settings: Settings, cores: tuple[int, ...]) -> None:
        self.seat = seat
        self.booking: _Booking | None = None
        self.child: Child[messages.FromWorker] | None = None
        self._boot = boot_for("study", seat, settings)
        # Not the worker's own, if there are others.
        self._boot.cores = cores
        self._replies: asyncio.Queue[messages.FromWorker] = asyncio.Queue()
        self._leaving: asyncio.Task[None] | None = None

    async def study(self, entry: ModelEntry) -> messages.Studied:
        if self._leaving:
            self._leaving.cancel()
        try:
            with contextlib.suppress(_Killed):
                return await self._study(entry)
            return await self._study(entry)
        finally:
            self._leaving = asyncio.create_task(self._leave_when_idle())

    async def _study(self, entry: ModelEntry) -> messages.Studied:
        assert entry.load_spec
        child = await self._running(entry)
        child.pipe.send(messages.Load(0, entry.load_spec, None))
        reply = await self._reply(child, entry)
        if isinstance(reply, messages.Studied):
            return reply
        assert isinstance(reply, messages.LoadProblem)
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
            await child.start(
                "ortserve.workers.process.study_helper", self._boot, [], self.seat.environment
            )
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
        await first_of(reply, child.pipe.closed.wait(), _until_frozen(child))
        if not reply.cancelled():
            return reply.result()
        problem = f"the process that studied it {await child.reap()}"
        raise _Killed(entry, problem, True) if child.was_killed() else LoadFailed(entry, problem)

    async def _leave_when_idle(self) -> None:
        await asyncio.sleep(IDLE_SECONDS)
        if self.child:
            self.child.pipe.closed.set()
        await self.stop()


async def _until_frozen(child: Child[messages.FromWorker]) -> None:
    seconds = 0
    while seconds < FROZEN_SECONDS:
        await asyncio.sleep(1)
        seconds = seconds + 1 if child.is_frozen() else 0


class Studies:
    """One study runs at a time on a device, since each needs much memory and spoils timings.

    A second may join a slow one, if one of the two is so small that it adds little to either.
    """

    def __init__(self, seats: Sequence[Seat], settings: Settings, cores: tuple[int, ...]) -> None:
        by_device = {seat.device: seat for seat in seats}
        self._pairs = [
            (_Helper(seat, settings, cores), _Helper(seat, settings, cores))
            for seat in by_device.values()
        ]
        self.helpers = [helper for pair in self._pairs for helper in pair]
        self._waiting: list[_Booking] = []

    async def study(self, entry: ModelEntry) -> messages.Studied:
        """Raises LoadFailed."""
        self._waiting.append(booking := _Booking(entry, entry.files.worker_bytes))
        try:
            self._assign()
            await booking.has_come.wait()
            helper = next(helper for helper in self.helpers if helper.booking is booking)
            return await helper.study(entry)
        finally:
            self._waiting = [other for other in self._waiting if other is not booking]
            for helper in self.helpers:
                if helper.booking is booking:
                    helper.booking = None
            self._assign()

    async def stop(self) -> None:
        await asyncio.gather(*(helper.stop() for helper in self.helpers))

    def _assign(self) -> None:
        for booking in list(self._waiting):
            if helper := self._helper_for(booking):
                self._waiting.remove(booking)
                helper.booking = booking
                booking.has_come.set()
                asyncio.get_running_loop().call_later(SLOW_SECONDS, self._note_slow, booking)

    def _note_slow(self, booking: _Booking) -> None:
        booking.is_slow = True
        self._assign()

    def _helper_for(self, booking: _Booking) -> _Helper | None:
        pairs = [pair for pair in self._pairs if suits(pair[0].seat, booking.entry)]
        for first, second in pairs:
            if not first.booking and not second.booking:
                return first
        for pair in pairs:
            for helper, other in (pair, pair[::-1]):
                if not helper.booking and other.booking and other.booking.is_slow:
                    smaller, larger = sorted((booking.size, other.booking.size))
                    if smaller <= max(SMALL_BYTES, larger / 4):
                        return helper
        return None
