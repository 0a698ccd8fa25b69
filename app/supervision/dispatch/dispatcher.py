"""Carries requests between the pipes and the scheduler core, and settles failed batches.

Every id that an ingress submits is answered or rejected exactly once, and never while a worker
could still touch its slot. A group stays whole only while nothing goes wrong with it.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

from ortserve.app.formats.entry import ServedModel
from ortserve.app.metrics.ledger import Ledger, ModelLedger, WorkerLedger
from ortserve.app.scheduling.core import Scheduler
from ortserve.app.scheduling.work import Batch, Job, Policy
from ortserve.app.supervision.dispatch.tickets import (
    Client,
    Payload,
    Ticket,
    forget,
    is_abandoned,
    make_job,
    rejoined,
    singly,
)
from ortserve.app.supervision.dispatch.turns import Turn, Turns
from ortserve.app.supervision.dispatch.watchdog import Watchdog
from ortserve.workers.ipc.logs import log
from ortserve.workers.ipc.messages import (
    Answers,
    Generate,
    JobSummary,
    Raised,
    Ran,
    Rejection,
    RejectionKind,
    Run,
    Submit,
)
from ortserve.workers.ipc.pipe import Pipe

# A batch that has run for less is likely to end by itself as soon as it could be stopped.
STOP_AFTER_SECONDS = 0.1


class Dispatcher:
    def __init__(self, ledger: Ledger) -> None:
        self.core = Scheduler()
        self.watchdog = Watchdog(self.core)
        self.worker_pipes: dict[int, Pipe[Any]] = {}
        self.turns = Turns(self.core, self.worker_pipes)
        # While set, requests are rejected with this text instead of waiting for a worker.
        self.outage: str | None = None
        # Called when a request is queued for a model that no worker holds.
        self.on_unplaced: Callable[[], None] = lambda: None
        self._ledger = ledger
        self._loop = asyncio.get_running_loop()
        self._models: dict[int, tuple[ServedModel, ModelLedger]] = {}
        self._alarm: asyncio.TimerHandle | None = None

    def add_model(self, served: ServedModel) -> None:
        entry, traits = served.entry, served.traits
        policy = Policy(
            mergeable=traits.independent_rows,
            padded=traits.padding is not None,
            max_units=traits.max_units,
            max_rows=entry.load_spec.declared.max_rows if entry.load_spec else None,
            delay=entry.queue.delay,
            max_requests=entry.queue.max_requests,
        )
        self.core.add_model(served.load_id, policy)
        self._models[served.load_id] = (served, self._ledger.model(entry.name, entry.version))
        if traits.generation:
            ledger = self._models[served.load_id][1]
            self.turns.add_model(served.load_id, traits.generation, ledger, policy.max_requests)

    def has_model(self, load_id: int) -> bool:
        return load_id in self._models

    def remove_model(self, load_id: int) -> None:
        if self._models.pop(load_id, None):
            self.turns.remove_model(load_id)
            self._reject(self.core.remove_model(load_id), "reloading")

    def submit(self, client: Client, submit: Submit, now: float) -> None:
        load_id, summaries = submit.load_id, submit.jobs
        if self.outage or load_id not in self._models:
            ids = [id for summary in summaries for id in _ids(summary)]
            kind: RejectionKind = "unavailable" if self.outage else "reloading"
            client.pipe.send(Rejection(ids, kind, self.outage or ""))
            return
        is_first_in_line = self.core.is_dormant(load_id)
        if len(summaries[0].deadlines) > 1:
            self._admit_group(client, load_id, summaries[0], now, submit)
        else:
            jobs = [make_job(client, load_id, summary, _ids(summary)) for summary in summaries]
            self._admit(jobs, now, submit)
        if is_first_in_line:
            self.on_unplaced()

    def generate(self, client: Client, message: Generate, now: float) -> None:
        self.turns.submit(client, message, self.outage, now)
        if message.id in client.sequences and not self.core.workers_of(message.load_id):
            self.on_unplaced()

    def waiting_since(self, load_id: int) -> float:
        """When the oldest request came that is queued, or is being written."""
        return min(self.core.waiting_since(load_id), self.turns.waiting_since(load_id))

    def _admit_group(
        self, client: Client, load_id: int, group: JobSummary, now: float, submit: Submit
    ) -> None:
        ids = _ids(group)
        most = self.core.largest_group(load_id, group.rows // len(ids), group.length)
        for start in range(0, len(ids), most):
            job = make_job(client, load_id, group, ids[start : start + most])
            if job.members == 1 or self.core.admit([job], now, submit.may_refuse):
                for member in singly(job):
                    self._admit([member], now, submit)

    def _admit(self, jobs: list[Job], now: float, submit: Submit) -> None:
        if refusal := self.core.admit(jobs, now, submit.may_refuse, submit.open_ended):
            text = "the model's queue is full" if refusal.queue_full else ""
            times = refusal.retry_after, now + refusal.wait, refusal.earliest_finish
            self._reject(jobs, "lengthy" if refusal.lengthy else "refused", text, *times)

    def cancel(self, client: Client, ids: Iterable[int]) -> None:
        dropped = []
        for id in ids:
            job = client.jobs.get(id)
            if job and job.members > 1 and self.core.cancel(job):
                self.core.requeue(singly(job), monotonic())
                job = client.jobs[id]
            if job and self.core.cancel(job):
                dropped.append(job)
            elif job:
                client.abandoned.add(id)
        self._reject(dropped, "cancelled")

    def reject_queued(self, client: Client, text: str) -> None:
        queued = [job for job in client.jobs.values() if self.core.cancel(job)]
        self._reject(queued, "unavailable", text)
        self.turns.reject_queued(client, text)

    def decide(self) -> None:
        """Call after any event."""
        now = monotonic()
        batches, expired = self.core.schedule(now)
        for batch in batches:
            jobs = []
            for ticket in rejoined(batch.jobs):
                summary = ticket.summary
                jobs.append((summary.descriptor, ticket.ids.start - summary.id, len(ticket.ids)))
            self.worker_pipes[batch.worker].send_now(Run(batch.id, batch.model, jobs))
        if self.turns.active:
            self.turns.decide(now)
        if expired:
            self._expire(expired, now)
        if (wake_at := self.core.wake_at()) is not None:
            if self._alarm:
                self._alarm.cancel()
            self._alarm = self._loop.call_later(max(0.001, wake_at - now), self.decide)

    def _expire(self, jobs: list[Job], now: float) -> None:
        self._reject([job for job in jobs if job.members == 1], "expired")
        # A group is late for its most urgent request. The others may still be on time.
        if members := [member for job in jobs if job.members > 1 for member in singly(job)]:
            self.core.requeue(members, now)
            self.decide()

    def ran(self, account: WorkerLedger, ran: Ran) -> int:
        """Returns the batch's load id."""
        now = monotonic()
        batch = self.core.flights.batch(ran.batch_id)
        by_client: dict[Client, Answers] = {}
        tickets = rejoined(batch.jobs)
        for ticket, result in zip(tickets, ran.results, strict=True):
            answers = by_client.get(ticket.client)
            if answers is None:
                answers = by_client[ticket.client] = Answers([], ran.seconds)
            answers.results.append((ticket.ids.start, len(ticket.ids), result))
        for client, answers in by_client.items():
            client.pipe.send_now(answers)
        # Only now, so that no answer waits for the bookkeeping.
        for ticket in tickets:
            forget(ticket)
        self.core.finish(batch.id, None if ran.cold else ran.seconds, now, ran.finished_at)
        account.record_batch(ran.seconds, ran.device_seconds)
        if known := self._models.get(batch.model):
            known[1].record_batch(batch, ran.seconds, padded=known[0].traits.padding is not None)
        return batch.model

    def raised(self, batch_id: int, raised: Raised) -> None:
        """Halve the batch until the culprit stands alone."""
        batch, now = self.core.flights.batch(batch_id), monotonic()
        running, seconds = self.core.flights.oldest(batch.worker), None
        if raised.fault == "stopped" and running and now - running[1] > batch.predicted:
            # Or a model whose batches are all given up would never be found slower than predicted.
            seconds = now - running[1]
        self.core.finish(batch_id, seconds, now)
        if isinstance(batch.jobs[0].payload, Turn):
            self.turns.raised(batch, raised)
            return
        jobs = [member for job in batch.jobs for member in singly(job)]
        if raised.fault == "stopped":
            self._retry([jobs])
            return
        if raised.fault == "memory" and len(jobs) > 1:
            log.warning("a batch of %d rows ran out of memory; the limit is lowered", batch.rows)
            self.core.shrink(batch)
        if len(jobs) > 1:
            half = len(jobs) // 2
            self._retry([jobs[:half], jobs[half:]])
        elif raised.fault == "memory":
            self._reject(jobs, "memory", "the request alone ran the device out of memory")
        elif raised.fault == "internal":
            self._reject(jobs, "failed", "internal error; the server's log has the cause")
        else:
            self._reject(jobs, "invalid", f"the model rejected the request: {raised.text}")

    def worker_lost(self, worker: int, last_begun: int, hung: bool) -> None:
        """Call only once the process is reaped: until then it could still write to slots."""
        self.worker_pipes.pop(worker, None)
        held, untouched, in_turn = [], [], False
        for batch in self.core.remove_worker(worker):
            members = [member for job in batch.jobs for member in singly(job)]
            if isinstance(members[0].payload, Turn):
                in_turn = batch.id <= last_begun
            elif batch.id <= last_begun:
                held += members
            else:
                untouched.append(members)
        self.turns.worker_lost(worker, in_turn, hung)
        self._retry(untouched)
        if len(held) != 1:
            # Each further loss costs a restart, so halving would take too long.
            self._retry([[job] for job in held])
        elif held[0].payload.is_suspect():
            verb = "hung" if hung else "crashed"
            self._reject(held, "failed", f"this request alone {verb} a worker twice")
        else:
            ticket: Ticket = held[0].payload
            ticket.client.suspects.update(ticket.ids)
            self._retry([held], last=True)
        self.decide()

    def abandoned_batch(self, worker: int, now: float) -> int | None:
        """The batch that it is running, if that is worth stopping and nobody waits for it."""
        if (oldest := self.core.flights.oldest(worker)) and now - oldest[1] > STOP_AFTER_SECONDS:
            return oldest[0].id if all(map(is_abandoned, oldest[0].jobs)) else None
        return None

    def is_overdue(self, worker: int, now: float) -> bool:
        def allowance(batch: Batch) -> tuple[float, bool, float]:
            known = self._models.get(batch.model)
            overrun = known[0].traits.overrun_seconds if known else 0.0
            first: Payload = batch.jobs[0].payload
            awaited = (job.payload.awaited_until(job.deadline) for job in batch.jobs)
            return first.overrun(overrun), first.is_suspect(), max(awaited)

        return self.watchdog.is_overdue(worker, now, allowance)

    def _retry(self, batches: list[list[Job]], last: bool = False) -> None:
        wanted = []
        for jobs in batches:
            unwanted = list(filter(is_abandoned, jobs))
            wanted.append([job for job in jobs if job not in unwanted])
            self._reject(unwanted, "cancelled")
        self.core.retry(wanted, last)

    def _reject(self, jobs: list[Job], kind: RejectionKind, text: str = "", *times: float) -> None:
        by_client: defaultdict[Client, list[int]] = defaultdict(list)
        for job in jobs:
            ticket: Ticket = job.payload
            forget(ticket)
            by_client[ticket.client] += ticket.ids
        for client, ids in by_client.items():
            client.pipe.send(Rejection(ids, kind, text, *times))


def _ids(summary: JobSummary) -> range:
    return range(summary.id, summary.id + len(summary.deadlines))
