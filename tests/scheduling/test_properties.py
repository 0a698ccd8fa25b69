from math import inf

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from tests.scheduling.rig import Rig, cpu_text, gpu_text, resnet, timings

QUICK = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=100,
    stateful_step_count=50,
    suppress_health_check=list(HealthCheck),
)
BUCKETS = [(rows, length) for rows in (1, 2, 4, 16) for length in (16, 128)]
MAX_UNITS = 2048
workers = st.integers(0, 1)


class Server(RuleBasedStateMachine):
    """Keeps its own account of where each request is, and holds the scheduler to it."""

    def __init__(self):
        super().__init__()
        self.rig = Rig(
            gpu_text, workers=2, request_seconds=4e-6, depth=2, buckets=BUCKETS, max_units=MAX_UNITS
        )
        self.rig.add_model(1, resnet, timed=False, mergeable=False)
        self.rig.add_model(2, cpu_text, delay=0.01, max_units=MAX_UNITS, max_requests=20)
        self.scheduler = self.rig.scheduler
        self.seen, self.queued, self.paused = [], set(), set()
        self.flights = {0: [], 1: []}

    @rule(
        model=st.integers(0, 2),
        key=st.integers(0, 1),
        shapes=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 300)), min_size=1, max_size=8),
        timeout=st.sampled_from([-1, 0.001, 0.005, 0.05, 2, inf]),
        may_refuse=st.booleans(),
        priority=st.sampled_from([0, 0, 0, -2, -1, 3]),
    )
    def arrive(self, model, key, shapes, timeout, may_refuse, priority):
        parts = [self.rig.job(timeout, r, 1 if model == 1 else n, key, model) for r, n in shapes]
        for part in parts:
            part.priority = priority
        self.seen += parts
        if self.scheduler.admit(parts, self.rig.now, may_refuse) is None:
            self.queued.update(parts)
        else:
            assert may_refuse

    @rule(seconds=st.sampled_from([0, 0, 0.001, 0.02, 3]))
    def schedule(self, seconds):
        self.rig.now += seconds
        batches, expired = self.scheduler.schedule(self.rig.now)
        for job in expired:
            assert job.deadline < inf
            self.queued.remove(job)
        for batch in batches:
            jobs = batch.jobs
            for job in jobs:
                assert job.deadline >= self.rig.now
                self.queued.remove(job)
            assert len({(job.model, job.key) for job in jobs}) == 1
            assert batch.rows == sum(job.rows for job in jobs)
            assert batch.length == max(job.length for job in jobs)
            assert len(jobs) == 1 or (batch.model != 1 and batch.rows * batch.length <= MAX_UNITS)
            assert batch.worker not in self.paused
            self.flights[batch.worker].append(batch)
            assert len(self.flights[batch.worker]) <= (2 if batch.model == 0 else 1)

    @rule(worker=workers, seconds=st.sampled_from([None, 0.0, 0.001, 0.002, 5]), last=st.booleans())
    def finish(self, worker, seconds, last):
        if not self.flights[worker]:
            return
        self.rig.now += seconds or 0
        batch = self.flights[worker].pop(0)
        assert self.scheduler.finish(batch.id, seconds, self.rig.now) is batch
        if seconds is None:
            self.scheduler.shrink(batch)
            self.scheduler.retry([batch.jobs[::2], batch.jobs[1::2]], last)
            self.queued.update(batch.jobs)

    @rule(back=st.integers(1, 12))
    def cancel(self, back):
        for job in self.seen[-back:][:2]:
            assert self.scheduler.cancel(job) == (job in self.queued)
            self.queued.discard(job)

    @rule(worker=workers)
    def lose_worker(self, worker):
        lost, self.flights[worker] = self.flights[worker], []
        assert self.scheduler.remove_worker(worker) == lost
        self.scheduler.retry([batch.jobs for batch in lost])
        self.queued.update(job for batch in lost for job in batch.jobs)
        self.scheduler.add_worker(worker)
        for model, cost in self.rig.costs.items():
            self.scheduler.place(model, worker, timings(cost, (16, 128)), 2 if model == 0 else 1)
        self.paused.add(worker)

    @rule(worker=workers, pause=st.sampled_from([False, False, True]))
    def pause_or_resume(self, worker, pause):
        if pause:
            self.scheduler.pause(worker)
            self.paused.add(worker)
        else:
            self.scheduler.resume(worker, self.rig.now)
            self.paused.discard(worker)

    @invariant()
    def counts_agree(self):
        batches = self.flights[0] + self.flights[1]
        for model in range(3):
            queued = sum(job.model == model for job in self.queued)
            running = sum(len(batch.jobs) for batch in batches if batch.model == model)
            assert self.scheduler.queue_depth(model) == queued
            assert self.scheduler.pending(model) == queued + running

    def teardown(self):
        """With no event but those that the scheduler asks for, every request ends."""
        for worker in list(self.paused):
            self.pause_or_resume(worker, pause=False)
        for _ in range(len(self.seen) * 2 + 2):
            self.schedule(0)
            if self.flights[0] or self.flights[1]:
                self.finish(0, 0.001, False)
                self.finish(1, 0.001, False)
            elif (wake_at := self.scheduler.wake_at()) is not None:
                assert wake_at > self.rig.now
                self.rig.now = wake_at
        assert not self.queued


class TestNoRequestIsLostOrAnsweredTwice(Server.TestCase):
    settings = QUICK


lanes = st.tuples(st.integers(0, 1), st.integers(0, 1), st.sampled_from([8, 12, 16, 90, 128, 512]))


@settings(QUICK, max_examples=40)
@given(st.lists(lanes, min_size=2, max_size=6, unique=True), st.sampled_from([60, inf]))
def test_no_lane_starves_while_the_others_are_flooded(lanes, timeout):
    rig = Rig(gpu_text, max_rows=8)
    rig.add_model(1, gpu_text, max_rows=8)
    (model, key, length), *flooded = lanes

    def flood():
        for other, other_key, other_length in flooded:
            rig.queue(8, model=other, key=other_key, length=other_length, timeout=timeout)

    flood()
    [quiet] = rig.queue(model=model, key=key, length=length, timeout=timeout)
    # Every round has a turn for each lane, and at most one batch of each lane is ahead.
    for _ in range(len(lanes) ** 2):
        flood()
        [batch] = rig.schedule()
        if quiet in batch.jobs:
            return
        rig.finish(batch)
    raise AssertionError("the quiet lane was never served")
