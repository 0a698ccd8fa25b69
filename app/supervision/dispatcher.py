"""Carries requests between the pipes and the scheduler core, and settles failed batches.

Every part that an ingress submits is answered or rejected exactly once, and never while a worker
could still touch its slot.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from time import monotonic
from typing import Any

from app.metrics.ledger import Ledger, ModelLedger, WorkerLedger
from app.models.entry import ServedModel
from app.scheduling.core import Batch, Policy, Request, Scheduler
from app.supervision.watchdog import Watchdog
from workers.logs import log
from workers.messages import Answers, Raised, Ran, Rejection, RejectionKind, Run, Submit
from workers.pipe import Pipe


class Client:
    """One ingress process. A request's payload is (its client, its part)."""

    def __init__(self, pipe: Pipe[Any]) -> None:
        self.pipe = pipe
        self.requests: dict[int, Request] = {}
        # Running, and wanted no more: these are not retried.
        self.abandoned: set[int] = set()
        # Those that have crashed or hung a worker once, alone.
        self.suspects: set[int] = set()

    def forget(self, id: int) -> None:
        del self.requests[id]
        if self.abandoned or self.suspects:
            self.abandoned.discard(id)
            self.suspects.discard(id)


class Dispatcher:
    def __init__(self, ledger: Ledger) -> None:
        self.core = Scheduler()
        self.watchdog = Watchdog()
        self.worker_pipes: dict[int, Pipe[Any]] = {}
        # While set, requests are rejected with this text instead of waiting for a worker.
        self.outage: str | None = None
        self._ledger = ledger
        self._loop = asyncio.get_running_loop()
        self._models: dict[int, tuple[ServedModel, ModelLedger]] = {}
        self._alarm: asyncio.TimerHandle | None = None

    def add_model(self, served: ServedModel) -> None:
        entry, findings = served.entry, served.findings
        policy = Policy(
            mergeable=findings.independent_rows,
            padded=findings.padding is not None,
            max_units=findings.max_units,
            max_rows=entry.recipe.declared.max_rows if entry.recipe else None,
            delay=entry.queue.delay,
            max_requests=entry.queue.max_requests,
        )
        self.core.add_model(served.load, policy)
        self._models[served.load] = (served, self._ledger.model(entry.name, entry.version))

    def has_model(self, load: int) -> bool:
        return load in self._models

    def remove_model(self, load: int) -> None:
        if self._models.pop(load, None):
            self._reject(self.core.remove_model(load), "unavailable", "the model was unloaded")

    def submit(self, client: Client, submit: Submit, now: float) -> None:
        load, deadline, parts = submit.load, submit.deadline, submit.parts
        if self.outage or load not in self._models:
            text = self.outage or "no worker has the model loaded"
            client.pipe.send(Rejection([part.id for part in parts], "unavailable", text))
            return
        requests = []
        for part in parts:  # Before Python 3.12, a comprehension costs a call.
            requests.append(
                Request(load, part.key, part.rows, part.length, deadline, (client, part))
            )
        refusal = self.core.admit(requests, now, submit.may_refuse)
        if refusal is None:
            for request in requests:
                client.requests[request.payload[1].id] = request
            return
        text = "the model's queue is full" if refusal.queue_full else ""
        times = refusal.retry_after, now + refusal.wait, refusal.earliest_finish
        client.pipe.send(Rejection([part.id for part in parts], "refused", text, *times))

    def cancel(self, client: Client, ids: Iterable[int]) -> None:
        dropped = []
        for id in ids:
            if request := client.requests.get(id):
                if self.core.cancel(request):
                    dropped.append(request)
                else:
                    client.abandoned.add(id)
        self._reject(dropped, "cancelled")

    def reject_queued(self, client: Client, text: str) -> None:
        queued = [request for request in client.requests.values() if self.core.cancel(request)]
        self._reject(queued, "unavailable", text)

    def decide(self) -> None:
        """Call after any event."""
        now = monotonic()
        batches, expired = self.core.schedule(now)
        for batch in batches:
            jobs = [request.payload[1].job for request in batch.requests]
            self.worker_pipes[batch.worker].send_now(Run(batch.model, jobs))
            self.watchdog.sent(batch, now)
        if expired:
            self._reject(expired, "expired")
        if (wake_at := self.core.wake_at()) is not None:
            if self._alarm:
                self._alarm.cancel()
            self._alarm = self._loop.call_later(max(0.001, wake_at - now), self.decide)

    def ran(self, worker: int, account: WorkerLedger, ran: Ran) -> None:
        now = monotonic()
        batch = self.watchdog.returned(worker, now)
        by_client: dict[Client, Answers] = {}
        for request, result in zip(batch.requests, ran.results, strict=True):
            client, part = request.payload
            client.forget(part.id)
            answers = by_client.get(client)
            if answers is None:
                answers = by_client[client] = Answers([], [], ran.seconds)
            answers.ids.append(part.id)
            answers.results.append(result)
        for client, answers in by_client.items():
            client.pipe.send_now(answers)
        # Only now, so that no answer waits for the bookkeeping.
        self.core.finish(worker, None if ran.cold else ran.seconds, now)
        account.record_batch(ran.seconds, ran.device_seconds)
        if known := self._models.get(batch.model):
            known[1].record_batch(batch, ran.seconds, padded=known[0].findings.padding is not None)

    def raised(self, worker: int, raised: Raised) -> None:
        """Halve the batch until the culprit stands alone."""
        now = monotonic()
        batch = self.core.finish(worker, None, now)
        self.watchdog.returned(worker, now)
        requests = batch.requests
        if raised.fault == "memory" and len(requests) > 1:
            log.warning("a batch of %d rows ran out of memory; the limit is lowered", batch.rows)
            self.core.shrink(batch)
        if len(requests) > 1:
            half = len(requests) // 2
            self._retry([requests[:half], requests[half:]])
        elif raised.fault == "memory":
            self._reject(requests, "memory", "the request alone ran the device out of memory")
        else:
            self._reject(requests, "invalid", f"the model rejected the request: {raised.text}")

    def worker_lost(self, worker: int, hung: bool) -> None:
        """Call only once the process is reaped: until then it could still write to slots."""
        self.worker_pipes.pop(worker, None)
        self.watchdog.forget(worker)
        held = [r for batch in self.core.remove_worker(worker) for r in batch.requests]
        if len(held) != 1:
            # Each further loss costs a restart, so halving would take too long.
            self._retry([[request] for request in held])
        elif self.is_suspect(held[0]):
            verb = "hung" if hung else "crashed"
            self._reject(held, "failed", f"this request alone {verb} a worker twice")
        else:
            client, part = held[0].payload
            client.suspects.add(part.id)
            self._retry([held], last=True)
        self.decide()

    def is_overdue(self, worker: int, now: float) -> bool:
        def allowance(batch: Batch) -> tuple[float, bool]:
            known = self._models.get(batch.model)
            overrun = known[0].findings.overrun_seconds if known else 0.0
            return overrun, self.is_suspect(batch.requests[0])

        return self.watchdog.is_overdue(worker, now, allowance)

    @staticmethod
    def is_suspect(request: Request) -> bool:
        client, part = request.payload
        return part.id in client.suspects

    def _retry(self, groups: list[list[Request]], last: bool = False) -> None:
        wanted = []
        for group in groups:
            unwanted = [r for r in group if r.payload[1].id in r.payload[0].abandoned]
            wanted.append([request for request in group if request not in unwanted])
            self._reject(unwanted, "cancelled")
        self.core.retry(wanted, last)

    def _reject(self, requests: list[Request], kind: RejectionKind, text: str = "") -> None:
        by_client: defaultdict[Client, list[int]] = defaultdict(list)
        for request in requests:
            client, part = request.payload
            client.forget(part.id)
            by_client[client].append(part.id)
        for client, ids in by_client.items():
            client.pipe.send(Rejection(ids, kind, text))
