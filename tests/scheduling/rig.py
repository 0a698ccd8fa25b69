"""A scheduler with a hand-turned clock, and models whose true costs are known."""

from math import inf

from ortserve.app.scheduling.core import Scheduler
from ortserve.app.scheduling.work import Job, Policy


def resnet(rows, length=1):
    return 1e-3 + 6e-5 * rows


def gpu_text(rows, length):
    return 4e-4 + 6e-7 * rows * length


def cpu_text(rows, length):
    return 1e-3 + 3e-4 * rows * length * (1 + length / 1000)


def tiny(rows, length=1):
    return 15e-6 + 2e-8 * rows


def timings(cost, lengths=(1,)):
    return [(rows, length, cost(rows, length)) for length in lengths for rows in (1, 4, 16, 64)]


class Rig:
    def __init__(self, cost=resnet, workers=1, request_seconds=0.0, **model):
        self.scheduler = Scheduler(request_seconds)
        self.now = 100.0
        self.workers = range(workers)
        self.costs = {}
        self.expired = []
        for worker in self.workers:
            self.scheduler.add_worker(worker)
            self.scheduler.resume(worker, self.now)
        self.add_model(0, cost, **model)

    def add_model(self, model, cost, depth=1, buckets=(), timed=True, **policy):
        padded = cost in (gpu_text, cpu_text)
        policy = {"mergeable": True, "padded": padded, "max_units": 1 << 20} | policy
        self.costs[model] = cost
        self.scheduler.add_model(model, Policy(**policy))
        known = timings(cost, (16, 128, 512) if padded else (1,)) if timed else []
        for worker in self.workers:
            self.scheduler.place(model, worker, known, depth, buckets)

    def job(self, timeout=inf, rows=1, length=1, key=0, model=0):
        return Job(model, key, rows, length, self.now + timeout, None)

    def offer(self, **job):
        return self.scheduler.admit([self.job(**job)], self.now, may_refuse=True)

    def queue(self, count=1, **job):
        jobs = [self.job(**job) for _ in range(count)]
        for each in jobs:
            assert self.scheduler.admit([each], self.now, may_refuse=False) is None
        return jobs

    def schedule(self):
        batches, expired = self.scheduler.schedule(self.now)
        self.expired += expired
        return batches

    def finish(self, batch, slowness=1.0, trip=0.0):
        seconds = self.costs[batch.model](batch.rows, batch.length) * slowness
        self.now += seconds + trip
        assert self.scheduler.finish(batch.id, seconds, self.now) is batch

    def drain(self, **finish):
        done = []
        while batches := self.schedule():
            for batch in batches:
                self.finish(batch, **finish)
            done += batches
        return done
