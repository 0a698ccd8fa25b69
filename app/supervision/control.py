"""Answers what the control routes ask of the scheduler process, and takes the tallies."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from time import monotonic

import msgspec

from ortserve.app.errors import RequestError, UserError
from ortserve.app.metrics import exposition, statistics, status
from ortserve.app.metrics.ledger import Ledger, Moment, Queue
from ortserve.app.settings import Settings
from ortserve.app.supervision.dispatch.dispatcher import Dispatcher
from ortserve.app.supervision.lifecycle.ensembles import Ensembles
from ortserve.app.supervision.lifecycle.loaded_models import LoadedModels
from ortserve.app.supervision.lifecycle.records import index, with_the_unloaded
from ortserve.app.supervision.processes.ingress import Ingress
from ortserve.app.supervision.processes.worker import Worker
from ortserve.workers.ipc import messages
from ortserve.workers.ipc.logs import log

# A scrape waits this long for an ingress that is busy, and then goes by its last tally.
FLUSH_SECONDS = 0.5


class ControlHandler:
    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        dispatcher: Dispatcher,
        loaded_models: LoadedModels,
        ingresses: Sequence[Ingress],
        workers: Sequence[Worker],
    ) -> None:
        self._workers = workers
        self._settings = settings
        self._ledger = ledger
        self._core, self._turns = dispatcher.core, dispatcher.turns
        self._loaded_models = loaded_models
        self._without_paths = loaded_models.catalogue.without_paths
        self._ensembles = Ensembles(loaded_models)
        self._ingresses = ingresses
        self._flush_ids = count(1)
        self._flushes: dict[tuple[int, int], asyncio.Future[None]] = {}

    def take_tally(self, ingress: Ingress, tally: messages.Tally) -> None:
        self._ledger.record_tally(ingress.index, tally, monotonic() < self._core.crowded_until)
        for ended in tally.ended:
            record = self._loaded_models.records.get(ended.model)
            for model in record.served if record and ended.unseen else ():
                if model.entry.version == ended.version:
                    self._core.offer_unseen(model.load_id, ended.unseen, monotonic())
        if flushed := self._flushes.pop((tally.flush, ingress.index), None):
            flushed.set_result(None)

    async def answer(self, ingress: Ingress, request: messages.ControlRequest) -> None:
        client = ingress.client
        try:
            code, body = 200, await self._body(request.action, *request.arguments)
        except (UserError, RequestError) as error:
            code = error.status if isinstance(error, RequestError) else 400
            body = self._without_paths(str(error)).encode(errors="replace")
        except Exception:
            log.exception("answering a request for %s failed", request.action)
            code, body = 500, b"internal error; the server's log has the cause"
        if client:
            client.pipe.send(messages.ControlReply(request.id, code, body))

    async def moment(self) -> Moment:
        """The counts, with every request that has been answered so far."""
        await self._flush()
        now, models = monotonic(), self._loaded_models.models()
        queues = {model.load_id: self._queue(model.load_id, now) for model in models}
        for account, worker in zip(self._ledger.workers, self._workers, strict=True):
            account.models, account.model_bytes = len(worker.loads), sum(worker.loads.values())
        load, rows = self._core.offered_load(now), self._loaded_models.rows()
        return Moment(self._ledger.copy(), self._settings, models, rows, queues, load, now)

    def _queue(self, load_id: int, now: float) -> Queue:
        core, (sequences, wait) = self._core, self._turns.queue(load_id)
        wait = max(wait, core.predicted_wait(load_id, now))
        return Queue(core.queue_depth(load_id) + sequences, wait, bool(core.pending(load_id)))

    async def _body(
        self, action: messages.ControlAction, name: str = "", detail: str = ""
    ) -> bytes:
        match action:
            case "metrics" | "status" | "statistics":
                moment = await self.moment()
                return await asyncio.to_thread(self._render, action, moment, name, detail)
            case "index":
                known, catalogue = self._loaded_models.rows(), self._loaded_models.catalogue
                rows = await asyncio.to_thread(index, known, catalogue)
                for row in rows:
                    if "reason" in row:
                        row["reason"] = self._without_paths(row["reason"])
                return msgspec.json.encode(rows)
            case "load":
                await self._ensembles.load(name, detail or None)
            case "unload":
                await self._ensembles.unload(name, with_steps=bool(detail))
            case "await":
                await self._loaded_models.wait_for(name)
        return b""

    def _render(self, action: str, moment: Moment, name: str, version: str) -> bytes:
        if action == "metrics":
            return exposition.scrape(moment)
        if action == "status":
            moment = replace(
                moment, rows=with_the_unloaded(moment.rows, self._loaded_models.catalogue)
            )
            return msgspec.json.encode(status.describe(moment, self._without_paths))
        return msgspec.json.encode(statistics.describe(moment, name, version))

    async def _flush(self) -> None:
        id, loop = next(self._flush_ids), asyncio.get_running_loop()
        awaited = {
            (id, each.index): loop.create_future() for each in self._ingresses if each.client
        }
        self._flushes |= awaited
        for ingress in self._ingresses:
            ingress.send(messages.Flush(id))
        if awaited:
            await asyncio.wait(awaited.values(), timeout=FLUSH_SECONDS)
        for key in awaited:
            self._flushes.pop(key, None)
