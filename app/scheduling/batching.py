"""Which requests a worker gets, once a lane is next in line."""

from bisect import bisect_right
from itertools import accumulate
from math import inf
from operator import attrgetter

from ortserve.app.scheduling import mixing
from ortserve.app.scheduling.fleet import Placement
from ortserve.app.scheduling.lanes import Lane, urgency
from ortserve.app.scheduling.neighbours import Neighbours
from ortserve.app.scheduling.selection import (
    SMALLEST_SHARE_SECONDS,
    is_hopeless,
    on_time_alone,
    row_limit,
    select,
)
from ortserve.app.scheduling.work import Job

_MOST_LANES_PASSED = 16
# A deadline is safe if the whole backlog could run this many times before it.
_AMPLE_BACKLOGS = 4

_weight, _length = attrgetter("weight"), attrgetter("length")
_length_class = attrgetter("length_class")


def take(
    placement: Placement, neighbours: Neighbours, now: float, expired: list[Job]
) -> tuple[list[Job], float]:
    """Take a batch out of a model's lanes, or say when a delay will end."""
    model, wake_at = placement.model, inf
    lanes = model.lanes
    passed: list[Lane] = []
    # Expiry drops lanes, so the order is walked afresh after each.
    while lanes.count:
        order, gathering = mixing.in_order(placement, now) if lanes.levels else (lanes.by_wait, inf)
        for lane in order:
            if lane in passed:
                continue
            if model.policy.delay and (until := _held_until(lane, placement)) > now:
                wake_at = min(wake_at, until)
                continue
            break
        else:
            break
        for relative in list(lane.family.values()):
            _expire(relative, placement, now, expired)
        if not lane.jobs:
            continue
        urgent = _most_urgent(lane, placement, now)
        chosen = urgent or lane
        batch = _form(chosen, placement, min(gathering, neighbours.seconds(chosen.jobs[0])), now)
        if batch and neighbours.allow(batch):
            lanes.serve(lane, batch, as_one=urgent is not None)
            return batch, wake_at
        # What is late on this worker is left to a faster one.
        if placement.worker.flights or len(passed) == _MOST_LANES_PASSED:
            break
        passed.append(lane)
    return [], wake_at


def _most_urgent(lane: Lane, placement: Placement, now: float) -> Lane | None:
    """While no deadline is in danger, the most urgent length takes the place of them all.

    Otherwise the commonest lengths would wait for several rounds and set the tail latency.
    """
    if len(lane.family) == 1:
        return None
    first = min(lane.family.values(), key=lambda relative: urgency(relative.jobs[0]))
    slack = first.jobs[0].deadline - max(now, placement.worker.free_at)
    return first if _AMPLE_BACKLOGS * placement.model.lanes.backlog < slack < inf else None


def _form(lane: Lane, placement: Placement, seconds: float, now: float) -> list[Job]:
    model, worker = placement.model, placement.worker
    if model.lanes.count == 1 and not worker.flights:
        job = lane.jobs[0]
        if len(model.placements) == 1 or job.probe or on_time_alone(job, placement, now):
            return [job]
    has_company = bool(model.lanes.levels) and model.lanes.priorities()[-1] > lane.key[2]
    if not (worker.flights or model.lanes.levels) and _is_small(lane, placement, seconds, now):
        return lane.jobs[:]
    group = _companions(lane, placement) if len(lane.family) > 1 else [lane]
    limit = row_limit(placement, group[-1].longest, seconds)
    # A second batch is formed early, and so misses later arrivals. It must be worth a launch.
    enough = min(limit, worker.flights[-1].weight) if worker.flights else 0
    if enough and placement.depth == 1:
        # It overlaps nothing but the round trip, which is worth no smaller batch.
        enough = limit
    if enough and not has_company and sum(each.rows for each in group) < enough:
        return []
    start = max(now, worker.free_at)
    if model.lanes.levels and (riders := mixing.riders_for(group, placement, limit, start)):
        rows = sum(map(_weight, riders))
        after = start + rows * placement.rate(group[-1].longest).row_seconds
        batch = riders + select(group, placement, max(1, limit - rows), after)
        return batch if mixing.fits(batch, placement, limit, start) else riders
    batch = select(group, placement, limit, start)
    rows = sum(map(_weight, batch)) if enough else 0
    if len(batch) > 1 and model.policy.padded:
        batch = _without_waste(batch, placement)
    if batch and has_company and (company := mixing.company_for(batch, placement, seconds, now)):
        batch, rows = batch + company, rows + sum(map(_weight, company))
    if enough and batch and rows + batch[-1].weight <= enough:
        return []
    if len(batch) > 1 and placement.buckets:
        batch = _without_spare_rows(batch, placement)
    return batch


def _is_small(lane: Lane, placement: Placement, seconds: float, now: float) -> bool:
    """A short cut for tiny models, where deciding would take longer than running."""
    jobs, rate = lane.jobs, placement.rate(lane.longest)
    if len(lane.family) > 1 or lane.rows > rate.rows:
        return False
    variable = lane.rows * rate.row_seconds + len(jobs) * placement.costs.request_seconds
    ample = 4 * (rate.launch + variable)
    return (
        rate.row_seconds > 0
        and variable < SMALLEST_SHARE_SECONDS
        and ample < min(seconds, jobs[0].deadline - now)
    )


def _expire(lane: Lane, placement: Placement, now: float, expired: list[Job]) -> None:
    """Drop the hopeless from the front of a lane. Others are found when they reach it."""
    run = []
    for job in lane.jobs:
        if not is_hopeless(job, placement, now):
            break
        run.append(job)
    if run:
        placement.model.lanes.remove(run)
        expired += run


def _held_until(lane: Lane, placement: Placement) -> float:
    """When a model with a delay stops waiting for a full batch."""
    lanes = lane.family.values()
    length, rows = max(each.longest for each in lanes), sum(each.rows for each in lanes)
    if rows >= placement.rate(length).rows:
        return -inf
    arrival = min(job.arrival for each in lanes for job in each.jobs)
    deadline = min(each.jobs[0].deadline for each in lanes)
    # Timers fire late, so the wait ends well before the deadline forces it to.
    latest = (arrival + deadline) / 2 - placement.upper_estimate(rows, length, rows)
    return min(arrival + placement.model.policy.delay, latest)


def _companions(chosen: Lane, placement: Placement) -> list[Lane]:
    """Cut a family into the adjacent groups of least total time, and give the chosen lane's."""
    lanes = sorted(chosen.family.values(), key=_length_class)
    least, starts = [0.0], []
    for end, top in enumerate(lanes):
        full, launch, row_seconds = placement.rate(top.longest)
        best, best_start, rows = inf, end, 0
        for start in range(end, -1, -1):
            # Once a lane's padding costs more than a launch, it and all shorter ones stay apart.
            shorter = 1 - lanes[start].longest / top.longest
            if lanes[start].rows * shorter * row_seconds > launch:
                break
            rows += lanes[start].rows
            seconds = least[start] + rows * row_seconds + launch * max(1.0, rows / full)
            if seconds <= best:
                best, best_start = seconds, start
        least.append(best)
        starts.append(best_start)
    position, end = lanes.index(chosen), len(lanes)
    while starts[end - 1] > position:
        end = starts[end - 1]
    return lanes[starts[end - 1] : end]


def _without_waste(batch: list[Job], placement: Placement) -> list[Job]:
    """Only the first request, where padding would cost more than the launches that it saves."""
    length = max(map(_length, batch)) or 1
    _, launch, row_seconds = placement.rate(length)
    padding = sum(job.weight * (length - job.length) for job in batch) / length
    return batch[:1] if padding * row_seconds > launch * (len(batch) - 1) else batch


def _without_spare_rows(batch: list[Job], placement: Placement) -> list[Job]:
    """Only as much as fills the bucket below, where that runs more rows a second."""
    ends = list(accumulate(map(_weight, batch)))
    length = max(map(_length, batch)) or 1
    below, above = placement.buckets.around(ends[-1], length)
    count = bisect_right(ends, below)
    if not count:
        return batch
    _, launch, row_seconds = placement.rate(length)
    kept, short, long = ends[count - 1], launch + below * row_seconds, launch + above * row_seconds
    if not placement.worker.flights and placement.model.lanes.count == len(batch):
        # With no other work to join, the rest would pay for a launch of its own.
        return batch[:count] if short + launch + (ends[-1] - kept) * row_seconds < long else batch
    return batch[:count] if kept * long > ends[-1] * short else batch
