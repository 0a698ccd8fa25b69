"""The requests of one Python model that no instance has taken yet."""

import asyncio
import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from time import monotonic

from app.errors import Refused, RequestError
from app.inference.call import Call
from app.models.entry import ServedModel
from app.tasks.shared.task import Response
from workers.ipc.tensors import Tensors


@dataclass(eq=False)
class Job:
    call: Call
    inputs: Tensors
    wanted: tuple[str, ...]
    rows: int
    # Equal for requests that may share a batch.
    key: Hashable
    queued: float = field(default_factory=monotonic)
    started: float = 0.0
    responses: asyncio.Queue[Response | RequestError] = field(default_factory=asyncio.Queue)
    # Set by the instance that takes it.
    cancel: Callable[[], None] | None = None


class Waiting:
    def __init__(self, served: ServedModel) -> None:
        config = served.entry.triton or {}
        self._policy = served.entry.queue
        self._most_rows = config["max_batch_size"] if "dynamic_batching" in config else 0
        self._jobs: dict[Job, None] = {}
        self._arrived = asyncio.Event()
        # One instance gathers at a time, or several would share out a batch between them.
        self._gathering = asyncio.Lock()

    def add(self, job: Job) -> None:
        if (most := self._policy.max_requests) and len(self._jobs) >= most:
            raise Refused(f"the model's queue is full: its max_queue_size is {most}", 1)
        self._jobs[job] = None
        self._arrived.set()

    def discard(self, job: Job) -> None:
        self._jobs.pop(job, None)

    def take_all(self) -> list[Job]:
        jobs, self._jobs = list(self._jobs), {}
        return jobs

    async def take_batch(self) -> list[Job]:
        async with self._gathering:
            while True:
                batch, full = self._batch()
                delay = batch[0].queued + self._policy.delay - monotonic() if batch else None
                if delay is not None and (full or delay <= 0):
                    for job in batch:
                        del self._jobs[job]
                    return batch
                self._arrived.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(delay):
                        await self._arrived.wait()

    def _batch(self) -> tuple[list[Job], bool]:
        """The oldest request and those like it, and whether there is no room for more."""
        batch: list[Job] = []
        rows = 0
        for job in self._jobs:
            if not batch or job.key == batch[0].key:
                if batch and rows + job.rows > self._most_rows:
                    return batch, True
                batch.append(job)
                if (rows := rows + job.rows) >= self._most_rows:
                    return batch, True
        return batch, False
