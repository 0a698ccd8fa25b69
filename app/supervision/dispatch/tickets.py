"""Whose each job is, and how a group is cut back into its requests."""

from collections.abc import Iterable
from typing import Any, Protocol

from msgspec import Struct

from ortserve.app.scheduling.sequences import Sequence
from ortserve.app.scheduling.work import Job
from ortserve.workers.ipc.messages import JobSummary
from ortserve.workers.ipc.pipe import Pipe


class Client:
    """One ingress process, with the ids that it has submitted and has had no reply for."""

    def __init__(self, pipe: Pipe[Any]) -> None:
        self.pipe = pipe
        self.jobs: dict[int, Job] = {}
        self.sequences: dict[int, Sequence] = {}
        # Running, and wanted no more: these are not retried.
        self.abandoned: set[int] = set()
        # Those that have crashed or hung a worker once, alone.
        self.suspects: set[int] = set()


class Payload(Protocol):
    """What a job carries: a Ticket, or a turn of generation."""

    def is_abandoned(self) -> bool: ...

    def is_suspect(self) -> bool: ...

    def overrun(self, of_model: float) -> float:
        """How long past its prediction its batch may run, and not have hung."""

    def awaited_until(self, deadline: float) -> float:
        """Until when anyone waits for it, given its job's deadline."""


class Ticket(Struct, gc=False):
    """Some or all of the requests that an ingress submitted as one."""

    client: Client
    summary: JobSummary
    ids: range

    def is_abandoned(self) -> bool:
        return self.client.abandoned.issuperset(self.ids)

    def is_suspect(self) -> bool:
        return self.ids.start in self.client.suspects

    def overrun(self, of_model: float) -> float:
        return of_model

    def awaited_until(self, deadline: float) -> float:
        return 0.0 if self.is_abandoned() else deadline


def make_job(client: Client, load_id: int, summary: JobSummary, ids: range) -> Job:
    """It is as urgent as its most urgent request."""
    deadlines = summary.deadlines
    rows = summary.rows // len(deadlines) * len(ids)
    deadline = min(deadlines[ids.start - summary.id : ids.stop - summary.id])
    ticket = Ticket(client, summary, ids)
    job = Job(
        load_id, summary.key, rows, summary.length, deadline, ticket, len(ids), summary.filled
    )
    job.priority = summary.priority
    jobs = client.jobs
    for id in ids:
        jobs[id] = job
    return job


def singly(job: Job) -> list[Job]:
    """A job for each request in it. Whatever goes wrong is settled on these."""
    if job.members == 1:
        return [job]
    ticket: Ticket = job.payload
    return [make_job(ticket.client, job.model, ticket.summary, range(i, i + 1)) for i in ticket.ids]


def rejoined(jobs: Iterable[Job]) -> list[Ticket]:
    """Their tickets, with the pieces of a group that follow each other in a batch as one again."""
    tickets: list[Ticket] = []
    for job in jobs:
        ticket: Ticket = job.payload
        last = tickets[-1] if tickets else None
        if last and last.summary is ticket.summary and last.ids.stop == ticket.ids.start:
            tickets[-1] = Ticket(last.client, last.summary, range(last.ids.start, ticket.ids.stop))
        else:
            tickets.append(ticket)
    return tickets


def is_abandoned(job: Job) -> bool:
    payload: Payload = job.payload
    return payload.is_abandoned()


def forget(ticket: Ticket) -> None:
    client = ticket.client
    jobs = client.jobs
    for id in ticket.ids:
        del jobs[id]
    if client.abandoned or client.suspects:
        client.abandoned.difference_update(ticket.ids)
        client.suspects.difference_update(ticket.ids)
