"""How many rows a batch may have, and which jobs of some lanes are on time in it."""

from bisect import bisect_left, bisect_right
from itertools import accumulate
from operator import attrgetter

from ortserve.app.scheduling.fleet import LAUNCHES_PER_BATCH, Placement
from ortserve.app.scheduling.lanes import Lane, urgency
from ortserve.app.scheduling.work import Job

# Sharing work among workers makes no piece shorter than this: its messages would cost more.
SMALLEST_SHARE_SECONDS = 3e-4

_deadline, _weight, _length = attrgetter("deadline"), attrgetter("weight"), attrgetter("length")


def is_hopeless(job: Job, placement: Placement, now: float) -> bool:
    """Late even if it ran alone, on this worker or on any other, as soon as that is free."""
    if job.probe:
        return job.deadline <= now
    if on_time_alone(job, placement, now):
        return False
    return not any(on_time_alone(job, other, now) for other in placement.model.serving())


def on_time_alone(job: Job, placement: Placement, now: float) -> bool:
    start = max(now, placement.worker.free_at)
    return start + placement.upper_estimate(job.weight, job.length or 1) <= job.deadline


def row_limit(placement: Placement, length: int, seconds: float) -> int:
    """The least of a full batch, an even share of the model's work, and what runs in `seconds`."""
    model = placement.model
    rows, launch, row_seconds = placement.rate(length)
    if row_seconds and launch + rows * row_seconds > seconds:
        rows = int((seconds - launch) / row_seconds)
    if len(model.placements) > 1 and not model.policy.delay:
        lanes = model.lanes
        share = -(-(lanes.rows + model.running_rows) // len(model.serving()))
        row_seconds += placement.costs.request_seconds * lanes.count / lanes.rows
        if row_seconds and placement.costs.curve:
            share = max(share, int(SMALLEST_SHARE_SECONDS / row_seconds))
        rows = min(rows, share)
    return max(1, rows)


def select(group: list[Lane], placement: Placement, limit: int, start: float) -> list[Job]:
    """The largest batch that is on time: pass over the fewest urgent requests that make it so.

    Shrinking a batch to save its oldest request would spiral: smaller batches serve fewer, so the
    next request is older still. The result is empty if nothing here is on time on this worker.
    """
    costs = placement.costs
    most = limit
    if costs.request_seconds and costs.curve:
        budget = LAUNCHES_PER_BATCH * placement.rate(group[-1].longest).launch
        most = min(limit, max(1, int(budget / costs.request_seconds)))
    queue = _candidates(group, placement, limit, most, start)
    ends = [0, *accumulate(map(_weight, queue))]

    def on_time(first: int) -> list[Job]:
        last = min(bisect_right(ends, ends[first] + limit) - 1, first + most)
        batch = queue[first : max(last, first + 1)]
        rows, length = ends[first + len(batch)] - ends[first], max(map(_length, batch)) or 1
        fits = start + placement.upper_estimate(rows, length, len(batch)) <= batch[0].deadline
        return batch if fits or batch[0].probe else []

    batch = on_time(0)
    if batch:
        return batch
    low, high = 1, len(queue)
    while low < high:
        middle = (low + high) // 2
        if found := on_time(middle):
            batch, high = found, middle
        else:
            low = middle + 1
    # Requests of very unequal size can hide every fit from the bisection.
    return batch or next(([r] for r in queue if on_time_alone(r, placement, start)), [])


def _candidates(
    group: list[Lane], placement: Placement, limit: int, most: int, start: float
) -> list[Job]:
    """In deadline order: all that a full batch might make late, and one batch beyond them."""
    queue: list[Job] = []
    for lane in group:
        jobs = lane.jobs
        if len(jobs) > most:
            safe = start + placement.upper_estimate(limit, group[-1].longest, most)
            jobs = jobs[: bisect_left(jobs, safe, key=_deadline) + most]
        queue += jobs
    if len(group) > 1:
        queue.sort(key=urgency)
    return queue
