"""The latency model: when a request that arrives now would finish, and whether to let it in.

Only the model's own backlog counts, and of that only what is as urgent. Counting the others' would
starve the model with the tightest deadline, whose lanes are served whatever else is queued.
"""

from ortserve.app.scheduling.fleet import ModelState, Placement
from ortserve.app.scheduling.work import Job, Refusal

# An idle server refuses for at least this long before it tests its prediction.
_PROBE_SECONDS = 1.0
# One refusal shuts the door on requests like it for at most this long.
_DOOR_SECONDS = 0.25


def predicted_wait(model: ModelState, now: float) -> float:
    """Until a request with no deadline would start."""
    serving = model.serving() or model.placements
    if not serving:
        return 0.0
    backlog = model.lanes.backlog + model.lanes.bulk_backlog
    return _first_free(serving, now) + max(0.0, backlog) / len(serving)


def full_queue(model: ModelState, now: float) -> Refusal:
    wait = predicted_wait(model, now)
    return Refusal(wait, wait, now, queue_full=True)


def judge(
    model: ModelState, parts: list[Job], share: float, now: float, open_ended: bool
) -> Refusal | None:
    """Refuse what would be late, or mark it as a probe.

    `share` is the part of the workers' time that more urgent requests will leave. An
    `open_ended` request has the default deadline, which limits only its wait for others.
    """
    serving = model.serving()
    if not serving or not all(placement.costs.curve for placement in serving):
        return None
    largest = max(parts, key=lambda part: part.weight * part.length)
    rows, length = largest.weight, largest.length or 1
    free = _first_free(serving, now)
    best = min(serving, key=lambda p: p.worker.free_in(now) + p.upper_estimate(rows, length))
    margin, launch = best.costs.margin, best.costs.launch + best.worker.trip
    backlog = max(0.0, model.lanes.ahead_of(largest.priority)[1]) / len(serving) / share
    several = len(parts) > 1 or largest.members > 1
    own = sum(part.work for part in parts) / len(serving) if several else 0.0
    allowed = parts[0].deadline - now
    # The time of many parts is uncertain, and a deadline that passes wastes them all.
    by_itself = max(
        best.upper_estimate(rows, length), 2 * (own + launch) * margin if len(parts) > 1 else 0.0
    )
    if open_ended and by_itself > allowed:
        wait = predicted_wait(model, now)
        return Refusal(wait + by_itself, wait, now, queue_full=False, lengthy=wait <= allowed)
    # Its own length is not added to the backlog, or overload would shut out long rows.
    behind_queue = free + (backlog + own + launch) * margin
    alone = best.worker.free_in(now) + best.upper_estimate(rows, length)
    rate = best.rate(length)
    if free > 2 * (full := rate.launch + rate.rows * rate.row_seconds):
        # Behind another's long batch a full one gathers, which is not cut down to save one request.
        behind_queue += full * margin
    if (wait := max(behind_queue, alone)) <= allowed:
        return None
    # A probe tests the model's own cost, and would only wait in vain behind another's long batch.
    may_probe = 2 * free < allowed and not model.lanes.backlog and largest.members == 1
    if may_probe and _worth_a_try(best, wait / margin, allowed, now):
        for part in parts:
            part.probe = True
        return None
    # The door refuses by this figure without asking, so a doubtful prediction must not be in it.
    doubtful = any(f.batch.jobs[0].probe for p in serving for f in p.worker.flights)
    least = free + (backlog + launch) * margin if backlog else free
    earliest = 0.0 if doubtful else min(least, max(allowed, 0.0) + _DOOR_SECONDS)
    return Refusal(wait, free + backlog, now + earliest, queue_full=False)


def _worth_a_try(best: Placement, typical: float, allowed: float, now: float) -> bool:
    """Only a batch can correct a prediction, so a model with none must not refuse for ever."""
    model, slowness = best.model, best.costs.slowness
    if model.running and best.worker.flights:
        return False
    if typical <= allowed and not model.running and not best.worker.flights:
        return True
    if model.doubted_since is None:
        model.doubted_since = now
    # Requests that were hopeless even at warm-up speed may take half of one worker at most.
    if now - model.doubted_since < max(_PROBE_SECONDS, 2 * typical / max(1.0, slowness)):
        return False
    model.doubted_since = None
    return True


def _first_free(serving: list[Placement], now: float) -> float:
    return min(placement.worker.free_in(now) for placement in serving)
