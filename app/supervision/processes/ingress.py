"""One ingress's seat: its arena and its listening socket, which outlive its processes."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Awaitable, Callable
from math import inf
from time import monotonic

from ortserve.app.ingress.boot import IngressBoot
from ortserve.app.machine.placement import ProcessPlan
from ortserve.app.settings import Settings
from ortserve.app.supervision.dispatch.dispatcher import Dispatcher
from ortserve.app.supervision.dispatch.tickets import Client
from ortserve.app.supervision.processes.children import Child, backoff
from ortserve.app.supervision.processes.waiting import first_of
from ortserve.workers.ipc import messages
from ortserve.workers.ipc.arena import create_memory
from ortserve.workers.ipc.logs import log
from ortserve.workers.ipc.pipe import Pipe

# An ingress that has said nothing for this long is asked to, and gets at least that long to answer.
QUIET_SECONDS = 1.0
LEAST_PATIENCE = 10.0


class Ingress:
    def __init__(
        self,
        index: int,
        arena_size: int,
        dispatcher: Dispatcher,
        consult: Callable[["Ingress", messages.Tally | messages.ControlRequest], None],
    ) -> None:
        self.index = index
        self.arena = create_memory(arena_size)
        # Workers pass one-off mappings over this socket, as file descriptors.
        self.fd_sender, self.fd_receiver = socket.socketpair(type=socket.SOCK_DGRAM)
        self.client: Client | None = None
        self.child: Child[messages.FromIngress] | None = None
        self._dispatcher = dispatcher
        self._consult = consult
        self._switched: dict[int, asyncio.Future[messages.Switched]] = {}
        # When it last spoke, and when it was asked a question that it has not answered.
        self._heard = self._asked = inf

    def attach(self, pipe: Pipe[messages.FromIngress]) -> None:
        self.client = Client(pipe)
        self._heard = self._asked = inf

    def send(self, message: messages.ToIngress) -> None:
        if self.client:
            self.client.pipe.send(message)

    async def start(
        self, settings: Settings, listener: socket.socket, placement: ProcessPlan
    ) -> None:
        boot = IngressBoot(
            name=f"ingress {self.index}",
            parent=os.getpid(),
            cores=placement.front_cores,
            logs=settings.logs,
            index=self.index,
            arena=self.arena,
            fd_socket=self.fd_receiver.fileno(),
            listener=listener.fileno(),
            settings=settings,
            arena_is_locked=any(seat.device != "cpu" for seat in placement.workers),
            replacement=self.child is not None,
        )
        child = Child[messages.FromIngress](messages.FromIngress, self.receive)
        await child.start(
            "ortserve.app.ingress", boot, [boot.arena, boot.fd_socket, boot.listener], {}
        )
        self.child = child
        self.attach(child.pipe)

    async def publish(self, message: messages.Publish) -> dict[str, str] | None:
        """Returns its errors by name once it has done as told, or None if it ended meanwhile."""
        if not self.is_alive():
            return {}
        assert self.client
        self.send(message)
        switched = self._switched[message.id] = asyncio.get_running_loop().create_future()
        try:
            await first_of(switched, self.client.pipe.closed.wait())
        finally:
            del self._switched[message.id]
        return None if switched.cancelled() else switched.result().errors

    def is_alive(self) -> bool:
        return self.client is not None and not self.client.pipe.closed.is_set()

    def excuse(self, now: float) -> None:
        """The time until now does not count against it."""
        self._asked = max(self._asked, now)

    def check(self, now: float, deadline: float) -> None:
        """Kill a process whose loop has stood for so long that its requests have expired."""
        if not self.child or not self.is_alive():
            return
        if now - self._asked > max(LEAST_PATIENCE, deadline):
            log.error(
                "ingress %d has hung for %.0f s; if a pipeline blocks it, "
                "give that work to asyncio.to_thread",
                self.index,
                now - self._asked,
            )
            self._heard = self._asked = inf
            self.child.kill()
        elif self._asked == inf and now - self._heard > QUIET_SECONDS:
            self._asked = now
            self.send(messages.Flush(0))

    async def supervise(self, restart: Callable[["Ingress"], Awaitable[None]]) -> None:
        """Replace the process whenever it ends."""
        failures = 0
        while self.child:
            started = monotonic()
            await self.child.pipe.closed.wait()
            ending = await self.stop()
            failures = failures + 1 if monotonic() - started < 10 else 0
            log.error("ingress %d %s; starting another", self.index, ending)
            await asyncio.sleep(backoff(max(0, failures - 1)))
            with contextlib.suppress(OSError):
                await restart(self)

    async def stop(self) -> str:
        """End the process, and wait until no worker uses its arena."""
        ending = await self.child.reap() if self.child else "never started"
        client, self.client = self.client, None
        if client:
            self._dispatcher.cancel(client, list(client.jobs))
            self._dispatcher.turns.cancel(client, list(client.sequences))
            while client.jobs or client.sequences:
                self._empty_fd_socket()
                await asyncio.sleep(0.01)
        return ending

    def close(self) -> None:
        os.close(self.arena)
        self.fd_sender.close()
        self.fd_receiver.close()

    def _empty_fd_socket(self) -> None:
        """A worker blocks on a full socket. Reading without room for descriptors closes them."""
        with contextlib.suppress(BlockingIOError):
            while True:
                self.fd_receiver.recv(8, socket.MSG_DONTWAIT)

    def receive(self, received: list[messages.FromIngress]) -> None:
        client, dispatcher, now = self.client, self._dispatcher, monotonic()
        if client is None:
            return
        self._heard, self._asked = now, inf
        for message in received:
            if isinstance(message, messages.Submit):
                dispatcher.submit(client, message, now)
            elif isinstance(message, messages.Cancel):
                dispatcher.cancel(client, message.ids)
            elif isinstance(message, messages.Generate):
                dispatcher.generate(client, message, now)
            elif isinstance(message, messages.Release):
                dispatcher.turns.cancel(client, message.ids)
            elif isinstance(message, messages.Switched):
                if (switched := self._switched.get(message.id)) and not switched.done():
                    switched.set_result(message)
            else:
                self._consult(self, message)
        dispatcher.decide()
