"""The requests of one Python model that no instance has taken yet."""

import asyncio
import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from time import monotonic

from ortserve.app.errors import Refused, RequestError, Unavailable
from ortserve.app.formats.entry import ServedModel
from ortserve.app.inference.call import Call
from ortserve.app.protocol.capabilities import Response
from ortserve.workers.ipc.tensors import Tensors


@dataclass(eq=False)
class InstanceJob:
    call: Call
    inputs: Tensors
    wanted: tuple[str, ...]
    rows: int
    # Equal for requests that may share a batch.
    key: Hashable
    # Its priority: the lowest is the most urgent.
    level: int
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
        # By level, the oldest first, each with the timer of the queue's timeout.
        self._levels: dict[int, dict[InstanceJob, asyncio.TimerHandle | None]] = {}
        self._arrived = asyncio.Event()
        # One instance gathers at a time, or several would share out a batch between them.
        self._gathering = asyncio.Lock()

    def add(self, job: InstanceJob) -> None:
        ahead = sum(len(jobs) for level, jobs in self._levels.items() if level <= job.level)
        if (most := self._policy.max_requests) and ahead >= most:
            raise Refused(f"the model's queue is full: its max_queue_size is {most}", 1)
        timer = None
        if timeout := self._policy.timeout:
            timer = asyncio.get_running_loop().call_later(timeout, self._time_out, job, timeout)
        self._levels.setdefault(job.level, {})[job] = timer
        self._arrived.set()

    def discard(self, job: InstanceJob) -> None:
        jobs = self._levels.get(job.level, {})
        if timer := jobs.pop(job, None):
            timer.cancel()
        if not jobs:
            self._levels.pop(job.level, None)

    def take_all(self) -> list[InstanceJob]:
        jobs = list(self._in_order())
        for job in jobs:
            self.discard(job)
        return jobs

    async def take_batch(self) -> list[InstanceJob]:
        async with self._gathering:
            while True:
                batch, full = self._batch()
                oldest = min((job.queued for job in batch), default=None)
                delay = None if oldest is None else oldest + self._policy.delay - monotonic()
                if delay is not None and (full or delay <= 0):
                    for job in batch:
                        self.discard(job)
                    return batch
                self._arrived.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(delay):
                        await self._arrived.wait()

    def _time_out(self, job: InstanceJob, timeout: float) -> None:
        self.discard(job)
        job.responses.put_nowait(
            Unavailable(f"the model's queue timeout of {timeout * 1e3:.10g} ms passed")
        )

    def _in_order(self) -> Iterator[InstanceJob]:
        return chain.from_iterable(map(self._levels.__getitem__, sorted(self._levels)))

    def _batch(self) -> tuple[list[InstanceJob], bool]:
        """The first request and those like it, and whether there is no room for more."""
        batch: list[InstanceJob] = []
        rows = 0
        for job in self._in_order():
            if not batch or job.key == batch[0].key:
                if batch and rows + job.rows > self._most_rows:
                    return batch, True
                batch.append(job)
                if (rows := rows + job.rows) >= self._most_rows:
                    return batch, True
        return batch, False
