"""Run a scenario through the real scheduler core, with simulated workers and clients."""

import random
from heapq import heappop, heappush
from itertools import cycle
from math import inf

from benchmarks.simulator.scenario import NOISE, Scenario, Score
from ortserve.app.scheduling.core import Scheduler
from ortserve.app.scheduling.costs import length_class
from ortserve.app.scheduling.work import Batch, Job, Policy


def simulate(scenario: Scenario, one_lane_a_batch: bool = False) -> Score:
    table, score = scenario.table, Score(scenario)
    draw, lengths = random.Random(scenario.seed + 2), cycle(scenario.lengths)
    scheduler, choose = _scheduler(scenario), random.Random(scenario.seed + 3)
    arrivals = [*scenario.arrivals, inf]
    running: list[tuple[float, int, float]] = [(inf, -1, 0.0)]
    while (now := min(arrivals[0], running[0][0])) < scenario.duration:
        ended = 0
        if now == arrivals[0]:
            heappop(arrivals)
            length = next(lengths)
            key = length_class(length) if one_lane_a_batch else 0
            job = Job(0, key, 1, length, now + scenario.deadline, now)
            if scenario.urgent and choose.random() < scenario.urgent:
                job.priority = -1
                score.urgent_sent += _is_scored(scenario, now)
            ended += scheduler.admit([job], now, may_refuse=True) is not None
        else:
            _, batch_id, seconds = heappop(running)
            batch = scheduler.finish(batch_id, seconds, now)
            ended += len(batch.jobs)
            if now >= scenario.scored_from:
                _record(score, batch, seconds, now)
        if len(running) <= scenario.workers:
            batches, expired = scheduler.schedule(now)
            ended += len(expired)
            for batch in batches:
                seconds = table.seconds(batch.rows, batch.length) * draw.gauss(1, NOISE)
                heappush(running, (now + seconds + table.trip, batch.id, seconds))
        for _ in range(ended if scenario.clients else 0):
            heappush(arrivals, now + draw.uniform(*scenario.turnaround))
    score.reported_load = scheduler.offered_load(scenario.duration)
    return score


def _scheduler(scenario: Scenario) -> Scheduler:
    # Cost tables hold no time for each request, only for rows.
    scheduler = Scheduler(request_seconds=0.0)
    scheduler.add_model(0, Policy(True, scenario.table.padded, max_units=1 << 20))
    for worker in range(scenario.workers):
        scheduler.add_worker(worker)
        scheduler.place(0, worker, scenario.table.warm_up())
        scheduler.resume(worker, 0.0)
    return scheduler


def _record(score: Score, batch: Batch, seconds: float, now: float) -> None:
    score.ratios.append(seconds / batch.predicted)
    for job in batch.jobs:
        score.latencies.append(now - job.payload)
        if now <= job.deadline:
            score.on_time_work += score.scenario.table.work(job.length)
            score.urgent_on_time += job.priority < 0 and _is_scored(score.scenario, job.payload)
        else:
            score.late += 1


def _is_scored(scenario: Scenario, arrival: float) -> bool:
    return scenario.scored_from <= arrival < scenario.duration - scenario.deadline
