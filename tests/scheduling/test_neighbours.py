"""Priorities, and long work beside short work."""

import random
from heapq import heappop, heappush
from math import inf

import pytest

from tests.scheduling.rig import Rig, cpu_text, gpu_text, resnet


def offer(rig, priority=0, **job):
    job = rig.job(**job)
    job.priority = priority
    return job if rig.scheduler.admit([job], rig.now, may_refuse=True) is None else None


def test_the_more_urgent_run_first_whatever_their_model_or_deadline():
    rig = Rig(mergeable=False)
    rig.add_model(1, resnet, mergeable=False)
    jobs = [offer(rig, 1, timeout=1), offer(rig, timeout=2), offer(rig, -1, timeout=9, model=1)]
    jobs.append(offer(rig, -5))
    assert [batch.jobs[0] for batch in rig.drain()] == jobs[::-1]


def test_less_urgent_requests_fill_an_urgent_batch_where_launches_are_dear():
    def first_batch(cost):
        rig = Rig(cost)
        rig.queue(15, timeout=30, length=16)
        urgent = offer(rig, -1, timeout=30, length=16)
        (batch,) = rig.schedule()
        assert urgent in batch.jobs
        return batch.rows

    assert (first_batch(resnet), first_batch(gpu_text), first_batch(cpu_text)) == (16, 16, 1)


def test_a_backlog_refuses_the_least_urgent_first():
    rig = Rig()
    while offer(rig, timeout=0.05):
        pass
    assert [bool(offer(rig, priority, timeout=0.05)) for priority in (1, 0, -1)] == [0, 0, 1]


def test_a_full_queue_counts_only_requests_that_are_as_urgent():
    rig = Rig(max_requests=2)
    assert [bool(offer(rig, each)) for each in (0, 0, 0, -1, -1, -1)] == [1, 1, 0, 1, 1, 0]


def whisper(rows, length=1):
    return 2.0 * rows


def beside_long_work(workers, timeout, seconds=40):
    """Short requests come 20 a second, while long windows of 2 s are queued throughout."""
    rig, draw = Rig(lambda rows, _: 0.002 + 0.01 * rows, workers=workers), random.Random(1)
    rig.add_model(1, whisper)
    rig.queue(200, model=1, timeout=1200)
    end, arrival, running = rig.now + seconds, rig.now, [(inf, 0, None)]
    on_time = late = refused = windows = 0
    while (now := min(arrival, running[0][0])) < end:
        rig.now = now
        if now == arrival:
            refused += not offer(rig, timeout=timeout)
            arrival += draw.expovariate(20)
        else:
            batch = heappop(running)[2]
            rig.scheduler.finish(batch.id, rig.costs[batch.model](batch.rows, 1), now)
            windows += batch.rows * batch.model
            on_time += sum(now <= job.deadline for job in batch.jobs if not batch.model)
            late += sum(now > job.deadline for job in batch.jobs)
        for batch in rig.schedule():
            heappush(running, (now + rig.costs[batch.model](batch.rows, 1), batch.id, batch))
    return on_time, late + len(rig.expired), refused, windows


@pytest.mark.parametrize("timeout", [0.25, 1, 2.5, 5, 8])
def test_short_work_that_was_admitted_is_on_time_and_long_work_goes_on(timeout):
    on_time, late, _, windows = beside_long_work(1, timeout)
    assert late == 0
    assert on_time > 0 and windows >= 12


def test_long_work_leaves_one_of_several_workers_to_short_requests():
    _, late, refused, windows = beside_long_work(2, 0.25)
    assert (late, refused) == (0, 0)
    assert windows >= 18


def test_bulk_batches_are_cut_to_fit_the_same_models_deadlines():
    def bulk_rows(interactive):
        rig = Rig()
        if interactive:
            offer(rig, timeout=0.01)
            rig.drain()
        rig.queue(1000)
        return rig.schedule()[0].rows

    assert resnet(bulk_rows(True)) <= 0.005 < resnet(bulk_rows(False))


def test_nothing_is_admitted_behind_a_batch_that_is_far_past_its_prediction():
    rig = Rig()
    rig.queue()
    (batch,) = rig.schedule()
    rig.now += 3
    rig.scheduler.flights.note_overdue(rig.now)
    assert (bool(offer(rig, timeout=1)), bool(offer(rig, timeout=10))) == (False, True)
    rig.scheduler.finish(batch.id, None, rig.now)
    assert offer(rig, timeout=1)
