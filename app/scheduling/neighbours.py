"""Keeps one kind of work from making another late on the worker that they share.

A batch is cut to fit between its neighbours' deadlines. One that cannot be cut waits for the short
work that was admitted before its time came, and whatever arrives later is admitted behind it.
"""

from collections.abc import Collection
from math import inf

from ortserve.app.scheduling.fleet import ModelState, Placement, WorkerState
from ortserve.app.scheduling.priorities import Priorities
from ortserve.app.scheduling.work import Job

# A model limits its neighbours' batches for this long after its last request.
RECENT_SECONDS = 2.0
# A batch is long to a request if it takes this share of that one's time, and this many times as
# long as it does.
_LONG_SHARE, _LONG_RATIO = 1 / 8, 4


class Neighbours:
    """Of one model on one worker, for one decision."""

    __slots__ = ("_active", "_now", "_patient", "_placement", "_priorities")

    def __init__(
        self,
        placement: Placement,
        active: Collection[ModelState],
        priorities: Priorities,
        now: float,
        patient: bool,
    ) -> None:
        self._placement = placement
        self._active = active
        self._priorities = priorities
        self._now = now
        # False where waiting for short work has left the worker with nothing to do.
        self._patient = patient

    def seconds(self, head: Job) -> float:
        """How long the batch of this job may take: half the time of whoever it may hold up."""
        placement, now, timeout = self._placement, self._now, inf
        for other in self._active:
            if other is placement.model:
                if 2 * other.shortest < head.deadline - head.arrival and now < other.shortest_until:
                    timeout = min(timeout, other.shortest)
            elif self._is_near(other):
                timeout = min(timeout, other.timeout)
        # A neighbour's one impossible deadline must not end batching altogether.
        least = 3 * placement.costs.launch
        if now < self._priorities.mixed_until:
            urgent = self._priorities.timeout_above(head.priority, now)
            return min(max(timeout / 2, least), max(urgent / 2, least / 2))
        return max(timeout / 2, least)

    def allow(self, batch: list[Job]) -> bool:
        """Whether the batch may start now. If it is to be next, the worker is reserved for it."""
        placement, head = self._placement, batch[0]
        if len(self._active) == 1 and head.deadline - head.arrival <= 2 * placement.model.shortest:
            return True
        rows, length = sum(job.weight for job in batch), max(job.length for job in batch) or 1
        seconds, worker = placement.upper_estimate(rows, length, len(batch)), placement.worker
        is_long = False
        for other in self._active:
            if seconds <= _LONG_SHARE * other.shortest or not self._is_near(other):
                continue
            is_long = True
            if self._is_last_worker_for(other, head, seconds):
                return False
            if self._patient and self._would_make_late(other, head, seconds):
                worker.long_batch.hold(max(worker.long_batch.seconds, seconds), self._now)
                return False
        if is_long:
            worker.long_batch.release()
        return True

    def _is_near(self, other: ModelState) -> bool:
        recent = other.lanes.count or self._now < other.stale_at + RECENT_SECONDS
        return bool(recent) and other.number in self._placement.worker.placements

    def _is_last_worker_for(self, other: ModelState, head: Job, seconds: float) -> bool:
        """Long work leaves one worker to short requests, if it can be on time on the others."""
        own, now = self._placement, self._now
        if seconds <= other.shortest or now >= other.shortest_until:
            return False
        rest = [each.worker for each in other.serving() if each.worker is not own.worker]
        if not all(worker.flights and worker.free_at > now + other.shortest / 2 for worker in rest):
            return False
        hosts = [worker for worker in rest if own.model.number in worker.placements]
        if not hosts:
            return False
        queued = own.model.lanes.backlog * own.costs.margin / len(hosts)
        return min(worker.free_at for worker in hosts) + max(seconds, queued) <= head.deadline

    def _would_make_late(self, other: ModelState, head: Job, seconds: float) -> bool:
        worker = self._placement.worker
        beside, start = worker.placements[other.number], max(self._now, worker.free_at)
        own = other is self._placement.model
        rest = [each.worker for each in other.serving() if each.worker is not worker]
        free_at = min([start + seconds, *(max(self._now, each.free_at) for each in rest)])
        backlog = max(0.0, other.lanes.backlog - own * head.work) * beside.costs.margin
        for lane in other.lanes.by_wait:
            for job in lane.jobs:
                alone = beside.upper_estimate(job.weight, job.length or 1)
                if start + alone <= job.deadline:
                    break
            if job.priority > head.priority or job.arrival > worker.long_batch.since:
                continue
            # Among a model's own requests of like deadlines, long rows keep their place.
            if alone * _LONG_RATIO > seconds or (own and head.deadline - seconds < job.deadline):
                continue
            if start + alone <= job.deadline < free_at + max(alone, backlog):
                return True
        return False


def may_stall(
    worker: WorkerState, active: Collection[ModelState], seconds: float, now: float
) -> bool:
    """For work that is not in the lanes. It waits as a batch that cannot be cut does."""
    since, end = min(worker.opening.since, now), max(now, worker.free_at) + seconds
    waits = seconds and any(
        lane.jobs[0].arrival <= since and lane.jobs[0].deadline < end + 2 * model.lanes.backlog
        for model in active
        if model.number in worker.placements
        for lane in model.lanes.by_wait
    )
    if waits:
        worker.opening.hold(seconds, now)
    else:
        worker.opening.release()
    return not waits
