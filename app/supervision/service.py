"""The scheduler process as a whole: its workers, its ingresses and its models."""

import asyncio
import socket
from collections.abc import Coroutine, Sequence
from time import monotonic
from typing import Any

import msgspec

from app.catalogue import Catalogue
from app.errors import UserError
from app.machine.placement import ProcessPlan
from app.metrics.ledger import Ledger
from app.models.entry import ServedModel
from app.settings import Settings
from app.supervision.control import ControlHandler
from app.supervision.dispatcher import Dispatcher
from app.supervision.ingress import Ingress
from app.supervision.loaded_models import LoadedModels
from app.supervision.waiting import all_or_none
from app.supervision.worker import Worker
from workers.ipc import messages
from workers.ipc.logs import log

CHECK_SECONDS = 0.25
# After this many failed starts of every worker, requests stop waiting for one.
HOPELESS_FAILURES = 3


class Service:
    def __init__(self, catalogue: Catalogue, settings: Settings, placement: ProcessPlan) -> None:
        self._settings = settings
        self._placement = placement
        self._listeners: Sequence[socket.socket] = ()
        self._tasks: set[asyncio.Task[None]] = set()
        self._readiness = messages.Readiness("the server is starting", True)
        self._supervising: list[asyncio.Task[None]] = []
        self.started = False
        # Set if one of the tasks below fails, which leaves nothing that can be relied on.
        self.broken = asyncio.Event()

        ledger = self._ledger = Ledger([seat.device for seat in placement.workers])
        dispatcher = self._dispatcher = Dispatcher(ledger)
        self.workers = [
            Worker(index, seat, dispatcher, ledger.workers[index])
            for index, seat in enumerate(placement.workers)
        ]
        arena_size = settings.arena_size(placement.ingresses)
        self.ingresses = [
            Ingress(index, arena_size, dispatcher, self._consult)
            for index in range(placement.ingresses)
        ]
        self.loaded_models = LoadedModels(
            catalogue, self.workers, dispatcher, ledger, self._publish
        )
        self.control = ControlHandler(
            settings, ledger, dispatcher.core, self.loaded_models, self.ingresses
        )

    async def start(self, listeners: Sequence[socket.socket] = ()) -> None:
        """Returns once every model is loaded, warm and served. One listener for each ingress."""
        self._listeners = listeners
        self._spawn(self._check())
        starts = [asyncio.ensure_future(self._start_worker(worker)) for worker in self.workers]
        for ingress, listener in zip(self.ingresses, listeners, strict=False):
            await ingress.start(self._settings, listener, self._placement.front_cores)
        await all_or_none(starts)
        async with self.loaded_models.changing:
            await self.loaded_models.load_all()
            for worker in self.workers:
                worker.open()
                self._spawn(worker.supervise(self._restart_worker, self._announce))
            if not all(await self._publish_each(self.loaded_models.models())):
                raise UserError("an ingress process ended while it was starting")
        if len(self.ingresses) > 1:
            await self.loaded_models.refresh_ingresses()
        self.started = True
        self._announce()
        self._supervising = [
            self._spawn(i.supervise(self._restart_ingress)) for i in self.ingresses
        ]
        if self._settings.watch:
            self._spawn(self.loaded_models.watch())

    async def drain(self) -> None:
        """Returns once every ingress has answered all that it received, and has left."""
        for task in self._supervising:
            task.cancel()
        # Connections must not gather at the socket of an ingress that has left before the others.
        for listener in self._listeners:
            listener.close()
        clients = [ingress.client for ingress in self.ingresses if ingress.client]
        for client in clients:
            client.pipe.send(messages.Drain())
        for client in clients:
            await client.pipe.closed.wait()

    async def stop(self) -> None:
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(
            *(worker.stop() for worker in self.workers),
            *(ingress.child.reap() for ingress in self.ingresses if ingress.child),
        )
        for ingress in self.ingresses:
            ingress.close()

    def kill(self) -> None:
        for child in [w.child for w in self.workers] + [i.child for i in self.ingresses]:
            if child:
                child.kill()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            log.critical("the scheduler failed", exc_info=task.exception())
            self.broken.set()

    async def _start_worker(self, worker: Worker) -> None:
        arenas = [ingress.arena for ingress in self.ingresses]
        fd_sockets = [ingress.fd_sender.fileno() for ingress in self.ingresses]
        await worker.start(arenas, fd_sockets, self._settings.logs)

    async def _restart_worker(self, worker: Worker) -> None:
        await self._start_worker(worker)
        await self.loaded_models.restore(worker)
        worker.open()

    async def _restart_ingress(self, ingress: Ingress) -> None:
        await self.loaded_models.refresh_ingresses()
        async with self.loaded_models.publishing:
            listener = self._listeners[ingress.index]
            await ingress.start(self._settings, listener, self._placement.front_cores)
            ingress.send(self._readiness)
            try:
                await ingress.publish(_publication(self.loaded_models.models()))
            except UserError as error:
                log.error("ingress %d cannot serve: %s", ingress.index, error)
                await ingress.stop()

    async def _publish_each(self, models: list[ServedModel]) -> list[bool]:
        message = _publication(models)
        outcomes = await asyncio.gather(
            *(ingress.publish(message) for ingress in self.ingresses), return_exceptions=True
        )
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return [outcome is True for outcome in outcomes]

    async def _publish(self, models: list[ServedModel]) -> None:
        await self._publish_each(models)
        self._announce()

    def _announce(self) -> None:
        """Tell the ingresses whether the server is ready, if that has changed."""
        if not self.started:
            return
        readiness = messages.Readiness(None, False)
        if all(worker.failures >= HOPELESS_FAILURES for worker in self.workers):
            cause = self.control.without_paths(self.workers[0].problem)
            readiness = messages.Readiness(f"the workers keep failing to start: {cause}", True)
        elif not any(worker.account.ready for worker in self.workers):
            readiness = messages.Readiness("the workers are restarting", False)
        elif stranded := self.loaded_models.stranded():
            readiness = messages.Readiness(f"no worker can load {', '.join(stranded)}", False)
        if readiness == self._readiness:
            return
        self._readiness = readiness
        self._ledger.problem = readiness.problem
        self._dispatcher.outage = readiness.problem if readiness.refuse else None
        for ingress in self.ingresses:
            ingress.send(readiness)
            if ingress.client and self._dispatcher.outage:
                self._dispatcher.reject_queued(ingress.client, self._dispatcher.outage)

    def _consult(self, ingress: Ingress, message: messages.Tally | messages.ControlRequest) -> None:
        if isinstance(message, messages.Tally):
            self.control.take_tally(ingress, message)
        else:
            self._spawn(self.control.answer(ingress, message))

    async def _check(self) -> None:
        while True:
            before = monotonic()
            await asyncio.sleep(CHECK_SECONDS)
            now = monotonic()
            self._ledger.sample(now)
            if now - before > 1 + CHECK_SECONDS:
                # This process was stopped, and its workers probably with it: they have not hung.
                self._dispatcher.watchdog.excuse(now)
            for worker in self.workers:
                worker.check(now)


def _publication(models: list[ServedModel]) -> messages.Publish:
    return messages.Publish(msgspec.Raw(msgspec.msgpack.encode(models)))
