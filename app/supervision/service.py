"""The scheduler process as a whole: its workers, its ingresses and its models."""

import asyncio
import socket
from collections.abc import Coroutine, Sequence
from time import monotonic
from typing import Any

from msgspec.structs import replace

from ortserve.app.catalogue import Catalogue
from ortserve.app.errors import UserError
from ortserve.app.machine import limits
from ortserve.app.machine.placement import ProcessPlan
from ortserve.app.metrics.ledger import Ledger
from ortserve.app.settings import Settings
from ortserve.app.supervision.control import ControlHandler
from ortserve.app.supervision.dispatch.dispatcher import Dispatcher
from ortserve.app.supervision.lifecycle.loaded_models import LoadedModels
from ortserve.app.supervision.lifecycle.publisher import Publisher
from ortserve.app.supervision.lifecycle.residents import Residents
from ortserve.app.supervision.lifecycle.rules import Trigger
from ortserve.app.supervision.lifecycle.startup import load_all
from ortserve.app.supervision.lifecycle.watching import retry_argument, watch_bucket, watch_files
from ortserve.app.supervision.processes.ingress import Ingress
from ortserve.app.supervision.processes.studies import Studies
from ortserve.app.supervision.processes.waiting import all_or_none
from ortserve.app.supervision.processes.worker import Worker
from ortserve.workers.ipc import messages
from ortserve.workers.ipc.logs import log

CHECK_SECONDS = 0.25
# After this many failed starts of every worker, requests stop waiting for one.
HOPELESS_FAILURES = 3


class Service:
    def __init__(self, catalogue: Catalogue, settings: Settings, placement: ProcessPlan) -> None:
        arena_size = limits.arena_size(settings, placement.ingresses)
        share = limits.worker_memory(arena_size * placement.ingresses, len(placement.workers))
        self._settings = settings = replace(settings, worker_memory=share)
        self._placement = placement
        self._listeners: Sequence[socket.socket] = ()
        self._tasks: set[asyncio.Task[object]] = set()
        self._readiness = messages.Readiness("the server is starting", True)
        self._supervising: list[asyncio.Task[object]] = []
        self.started = False
        # Set if one of the tasks below fails, which leaves nothing that can be relied on.
        self.broken = asyncio.Event()

        ledger = self._ledger = Ledger([seat.device for seat in placement.workers])
        dispatcher = self._dispatcher = Dispatcher(ledger)
        self.workers = [
            Worker(index, seat, dispatcher, ledger.workers[index])
            for index, seat in enumerate(placement.workers)
        ]
        self.ingresses = [
            Ingress(index, arena_size, dispatcher, self._consult)
            for index in range(placement.ingresses)
        ]
        self._studies = Studies(placement.workers, settings, placement.front_cores)
        self._residents = Residents(
            self.workers,
            dispatcher,
            self._studies,
            ledger,
            settings.model_memory,
            placement.ingresses,
            self._spawn,
            self._tell,
        )
        self._publisher = Publisher(self.ingresses)
        self.loaded_models = LoadedModels(
            catalogue, self._residents, self._publisher, ledger, self._announce
        )
        self.control = ControlHandler(
            settings, ledger, dispatcher, self.loaded_models, self.ingresses, self.workers
        )

    async def start(self, listeners: Sequence[socket.socket] = ()) -> None:
        """Returns once the models are served. One listener for each ingress."""
        self._listeners = listeners
        self._spawn(self._check())
        starts = [asyncio.ensure_future(self._start_worker(worker)) for worker in self.workers]
        for ingress, listener in zip(self.ingresses, listeners, strict=False):
            await ingress.start(self._settings, listener, self._placement)
        await all_or_none(starts)
        for worker in self.workers:
            self._spawn(worker.supervise(self._restart_worker, self._worker_changed))
        models, settings = self.loaded_models, self._settings
        await load_all(models, settings.keep_going)
        if (problem := models.total_failure()) and not (
            settings.watch or settings.allow_model_control
        ):
            raise UserError(problem)
        for worker in self.workers:
            worker.open()
        models.serving = True
        errors = await self._publisher.first(self.ingresses, models.listings())
        if not all(ingress.is_alive() for ingress in self.ingresses):
            raise UserError("an ingress process ended while it was starting")
        await models.withdraw_all(errors)
        if len(self.ingresses) > 1:
            await models.refresh_ingresses()
        self.started = True
        self._announce()
        self._supervising = [
            self._spawn(i.supervise(self._restart_ingress)) for i in self.ingresses
        ]
        self._spawn(watch_files(models, settings.watch, self._spawn))
        for mirror in models.catalogue.mirrors if settings.watch else ():
            self._spawn(watch_bucket(mirror, self._spawn))
        for argument in models.catalogue.unusable:
            self._spawn(retry_argument(models, argument, settings.watch, self._spawn))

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
            self._studies.stop(),
            *(ingress.child.reap() for ingress in self.ingresses if ingress.child),
        )
        for ingress in self.ingresses:
            ingress.close()
        for worker in self.workers:
            worker.side_channel.close()

    def kill(self) -> None:
        seats: list[Any] = [*self.workers, *self.ingresses, *self._studies.helpers]
        for child in (seat.child for seat in seats):
            if child:
                child.kill()

    def _spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            log.critical("the scheduler failed", exc_info=task.exception())
            self.broken.set()

    def _tell(self, name: str, trigger: Trigger) -> None:
        self._spawn(self.loaded_models.tell(name, trigger))

    async def _start_worker(self, worker: Worker) -> None:
        arenas = [ingress.arena for ingress in self.ingresses]
        fd_sockets = [ingress.fd_sender.fileno() for ingress in self.ingresses]
        await worker.start(arenas, fd_sockets, self._settings)

    async def _restart_worker(self, worker: Worker) -> None:
        await self._start_worker(worker)
        await self._residents.restore(worker)
        worker.open()

    async def _restart_ingress(self, ingress: Ingress) -> None:
        await self.loaded_models.refresh_ingresses()
        listener = self._listeners[ingress.index]
        await ingress.start(self._settings, listener, self._placement)
        ingress.send(self._readiness)
        errors = await self._publisher.first([ingress], self.loaded_models.listings())
        self._spawn(self.loaded_models.withdraw_all(errors))

    def _worker_changed(self) -> None:
        self._residents.reconcile()
        self._announce()

    def _announce(self) -> None:
        """Tell the ingresses whether the server is ready, if that has changed."""
        if not self.started:
            return
        readiness = messages.Readiness(None, False)
        if all(worker.failures >= HOPELESS_FAILURES for worker in self.workers):
            cause = self.loaded_models.catalogue.without_paths(self.workers[0].problem)
            readiness = messages.Readiness(f"the workers keep failing to start: {cause}", True)
        elif not any(worker.account.ready for worker in self.workers):
            readiness = messages.Readiness("the workers are restarting", False)
        elif problem := self.loaded_models.total_failure():
            readiness = messages.Readiness(problem, False)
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
                for ingress in self.ingresses:
                    ingress.excuse(now)
            else:
                self._dispatcher.core.flights.note_overdue(now)
            for worker in self.workers:
                worker.check(now)
            for ingress in self.ingresses:
                ingress.check(now, self._settings.deadline)
            self._residents.sample(now)
