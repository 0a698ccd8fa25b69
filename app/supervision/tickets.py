"""Whose each job is, and how a group is cut back into its requests."""

from typing import Any

from msgspec import Struct

from app.scheduling.core import Job
from workers.ipc.messages import JobSummary
from workers.ipc.pipe import Pipe


class Client:
    """One ingress process, with the ids that it has submitted and has had no reply for."""

    def __init__(self, pipe: Pipe[Any]) -> None:
        self.pipe = pipe
        self.jobs: dict[int, Job] = {}
        # Running, and wanted no more: these are not retried.
        self.abandoned: set[int] = set()
        # Those that have crashed or hung a worker once, alone.
        self.suspects: set[int] = set()


class Ticket(Struct, gc=False):
    """A job's payload: some or all of the requests that an ingress submitted as one."""

    client: Client
    summary: JobSummary
    ids: range


def make_job(client: Client, load_id: int, summary: JobSummary, ids: range) -> Job:
    """It is as urgent as its most urgent request."""
    deadlines = summary.deadlines
    rows = summary.rows // len(deadlines) * len(ids)
    deadline = min(deadlines[ids.start - summary.id : ids.stop - summary.id])
    ticket = Ticket(client, summary, ids)
    job = Job(
        load_id, summary.key, rows, summary.length, deadline, ticket, len(ids), summary.filled
    )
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


def forget(ticket: Ticket) -> None:
    client = ticket.client
    jobs = client.jobs
    for id in ticket.ids:
        del jobs[id]
    if client.abandoned or client.suspects:
        client.abandoned.difference_update(ticket.ids)
        client.suspects.difference_update(ticket.ids)
