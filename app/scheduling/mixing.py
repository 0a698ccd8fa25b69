"""Batches that hold several priorities, so that urgent requests cost the others little."""

from collections.abc import Iterable
from math import inf
from operator import attrgetter

from ortserve.app.scheduling.fleet import Placement
from ortserve.app.scheduling.lanes import Lane
from ortserve.app.scheduling.selection import row_limit, select
from ortserve.app.scheduling.work import Job

# While more urgent work is queued, a batch takes only one of this many parts of its slack.
_URGENT_BATCHES_TO_COME = 4
# An urgent request waits for a ride for at most this many launches, and this share of its time.
_RIDE_LAUNCHES, _RIDE_SHARE = 100, 0.45
# A lane joins a batch of another priority if its padding costs one part in this many of a launch.
_NEAR = 8

_deadline, _weight, _length = attrgetter("deadline"), attrgetter("weight"), attrgetter("length")
_length_class = attrgetter("length_class")


def in_order(placement: Placement, now: float) -> tuple[Iterable[Lane], float]:
    """The lanes in the order to try them, and how long a batch may keep urgent requests waiting.

    Where launches are dear, a stream of urgent requests in many lengths would fill the device with
    small, padded batches. They ride in the other lanes' batches instead, unless none comes soon.
    """
    model = placement.model
    order = list(model.lanes.in_order())
    top = [lane for lane in order if lane.key[2] == order[0].key[2]]
    if len(top) == len(order) or not model.policy.padded:
        return order, inf
    oldest = min(top, key=lambda lane: lane.jobs[0].deadline)
    first, (_, launch, row_seconds) = oldest.jobs[0], placement.rate(oldest.longest)
    patience = min(_RIDE_LAUNCHES * launch, (first.deadline - first.arrival) * _RIDE_SHARE)
    is_stream, model.urgent_at = first.arrival < model.urgent_at + patience, now
    left = first.arrival + patience - max(now, placement.worker.free_at)
    if not is_stream or left < 0 or row_seconds >= launch:
        return [oldest, *order], inf
    return order[len(top) :] + top, left + patience / 3


def riders_for(group: list[Lane], placement: Placement, limit: int, start: float) -> list[Job]:
    """The more urgent jobs that a batch of these lanes takes first."""
    key, bulk, priority = group[0].key
    lanes = placement.model.lanes
    for level in (each for each in lanes.priorities() if each < priority):
        near = _near(lanes.family((key, bulk, level)), group[-1].longest, limit, placement)
        if near and (riders := select(near, placement, limit, start)):
            return riders
    return []


def company_for(batch: list[Job], placement: Placement, seconds: float, now: float) -> list[Job]:
    """Less urgent jobs to fill a batch, as far as all the urgent ones stay on time.

    Without them, urgent requests would keep a GPU busy launching batches of a few rows.
    """
    lanes, costs = placement.model.lanes, placement.costs
    key, bulk, priority = batch[0].place.key
    start, rows = max(now, placement.worker.free_at), sum(map(_weight, batch))
    length = max(job.place.longest for job in batch)
    count, backlog = lanes.ahead_of(priority)
    # The next urgent request may arrive just after this batch has left.
    seconds = min(seconds, (batch[0].deadline - batch[0].arrival) / 2)
    seconds = min(seconds, (batch[0].deadline - start) / costs.margin)
    if count > len(batch):
        waiting = [lane for lane in lanes.by_wait if lane.key[2] <= priority]
        slack = (min(lane.jobs[0].deadline for lane in waiting) - start) / costs.margin - backlog
        seconds = min(seconds, slack / _URGENT_BATCHES_TO_COME)
    _, launch, row_seconds = placement.rate(length)
    # Where a row costs more than a launch, company saves little and only holds them up.
    spare = row_limit(placement, length, seconds) - rows if row_seconds < launch else 0
    for level in (each for each in lanes.priorities() if each > priority and spare > 0):
        near = _near(lanes.family((key, bulk, level)), length, spare, placement)
        company = select(near, placement, spare, start + rows * row_seconds) if near else []
        if company and fits(batch + company, placement, rows + spare, start):
            return company
    return []


def _near(lanes: list[Lane], length: int, most: int, placement: Placement) -> list[Lane]:
    """Those whose padding to this length costs little, the shortest first."""
    _, launch, row_seconds = placement.rate(length)
    return [
        lane
        for lane in sorted(lanes, key=_length_class)
        if lane.longest <= length
        and min(most, lane.rows) * (1 - lane.longest / length) * row_seconds <= launch / _NEAR
    ]


def fits(batch: list[Job], placement: Placement, limit: int, start: float) -> bool:
    rows, length = sum(map(_weight, batch)), max(map(_length, batch)) or 1
    end = start + placement.upper_estimate(rows, length, len(batch))
    return rows <= limit and end <= min(map(_deadline, batch))
