"""The scheduler: what runs where and when, what is refused, and what has expired.

It has no I/O and no clock: time is an argument and decisions are return values. An admitted job
leaves exactly once: in a batch, as expired, by `cancel` or by `remove_model`. Only `retry` brings
it back. docs/design/scheduling.md gives the policy and its reasons.
"""

from collections import deque
from collections.abc import Iterable
from itertools import count
from math import inf

from ortserve.app.scheduling import admission, batching
from ortserve.app.scheduling.buckets import Buckets
from ortserve.app.scheduling.costs import Costs
from ortserve.app.scheduling.fleet import ModelState, Placement, WorkerState
from ortserve.app.scheduling.flights import Flights
from ortserve.app.scheduling.lanes import Lane
from ortserve.app.scheduling.load import OfferedWork
from ortserve.app.scheduling.neighbours import RECENT_SECONDS, Neighbours, may_stall
from ortserve.app.scheduling.priorities import Priorities
from ortserve.app.scheduling.selection import is_hopeless
from ortserve.app.scheduling.work import Batch, Job, Policy, Refusal

# However long the round trip, a worker holds no more batches than this.
MOST_IN_FLIGHT = 4
# The ingresses report their refusals later than they happen.
_CAUSE_SECONDS = 10.0


class Scheduler:
    def __init__(self, request_seconds: float = 4e-6) -> None:
        """`request_seconds` is what a worker spends on each further job in a batch."""
        self._request_seconds = request_seconds
        self._models: dict[int, ModelState] = {}
        self._workers: dict[int, WorkerState] = {}
        self.flights = Flights(self._workers)
        # Models with queued work or recent traffic. The others cost a decision nothing.
        self._active: dict[int, ModelState] = {}
        self._retries: deque[list[Job]] = deque()
        self._expired: list[Job] = []
        self._offered = OfferedWork()
        # Until then, requests that are refused or late are put down to the amount of other work.
        self.crowded_until = -inf
        self._priorities = Priorities()
        self._orders = count()
        self._changed = False
        self._wake_at = inf

    def add_model(self, model: int, policy: Policy) -> None:
        self._models[model] = ModelState(model, policy, self._orders)

    def remove_model(self, model: int) -> list[Job]:
        """Forget a model and give back its queued jobs. Its running batches still finish."""
        state = self._models.get(model)
        if state is None:
            return []
        retried = [r for group in self._retries for r in group if r.model == model]
        for job in retried:
            self.cancel(job)
        while state.placements:
            del state.placements.pop().worker.placements[model]
        del self._models[model]
        self._active.pop(model, None)
        return retried + state.lanes.drain()

    def place(
        self,
        model: int,
        worker: int,
        timings: Iterable[tuple[int, int, float]],
        depth: int = 1,
        buckets: Iterable[tuple[int, int]] = (),
    ) -> None:
        """The model is loaded on the worker, which works on `depth` of its batches at once.

        `buckets` are the (rows, length) shapes that the worker rounds a batch up to.
        """
        state, host = self._models[model], self._workers[worker]
        if model in host.placements:
            state.placements.remove(host.placements[model])
        costs = Costs(timings, self._request_seconds)
        placement = Placement(state, host, costs, depth, Buckets(buckets))
        if placement.buckets:
            # The worker rounds lengths up to these classes, so finer ones would save nothing.
            state.lanes.halvings = 1
        host.placements[model] = placement
        state.placements.append(placement)
        state.forget()
        self._changed = True

    def displace(self, model: int, worker: int) -> None:
        """The worker gets no more of the model's batches. Its requests stay queued."""
        host = self._workers.get(worker)
        if host and (placement := host.placements.pop(model, None)):
            placement.model.placements.remove(placement)
            placement.model.forget()
            self._changed = True

    def add_buckets(self, model: int, worker: int, timings: list[tuple[int, int, float]]) -> None:
        """The worker has further buckets for the model, and has timed them warm."""
        host = self._workers.get(worker)
        if placement := host and host.placements.get(model):
            placement.buckets.add((rows, length) for rows, length, _ in timings)
            for timing in timings:
                placement.costs.add_timing(*timing)
            placement.model.forget()

    def add_worker(self, worker: int) -> None:
        """It starts paused."""
        self._workers[worker] = WorkerState(worker)

    def pause(self, worker: int) -> None:
        self._workers[worker].paused = True
        self._changed = True

    def resume(self, worker: int, now: float) -> None:
        host = self._workers[worker]
        host.paused, host.finished_at = False, now
        self._changed = True

    def remove_worker(self, worker: int) -> list[Batch]:
        """Forget a worker and give back its batches, oldest first."""
        host = self._workers.pop(worker, None)
        if host is None:
            return []
        for placement in host.placements.values():
            placement.model.placements.remove(placement)
        # Or whoever still holds the worker would hold its models, their later workers, and so on.
        host.placements.clear()
        self._changed = True
        return [self.flights.remove(flight.batch.id).batch for flight in list(host.flights)]

    def largest_group(self, model: int, rows: int, length: int) -> int:
        """How many requests of this shape may be queued as one job."""
        return self._models[model].largest_group(rows, length)

    def admit(
        self, jobs: list[Job], now: float, may_refuse: bool, open_ended: bool = False
    ) -> Refusal | None:
        """Queue the parts of one request, all or none. They share a model and a deadline.

        A group that is refused has not counted as offered: offer its members one by one.
        Nor has a lengthy request, which comes again.
        """
        deadline, members, priority = jobs[0].deadline, jobs[0].members, jobs[0].priority
        model = self._models[jobs[0].model]
        model.timeout = timeout = deadline - now
        if now >= model.stale_at:
            self._refresh(model, now)
        price, alone = self._price(model, jobs, now)
        lanes, most, refusal = model.lanes, model.policy.max_requests, None
        # Most requests are so far from their deadline that a crude bound settles it.
        mixed, share = priority or now < self._priorities.mixed_until, 1.0
        if mixed:
            share = self._priorities.share_left(priority, len(self._workers), now)
        bound = 2.0 * (lanes.backlog / share + alone)
        if may_refuse and most is not None and lanes.ahead_of(priority)[0] >= most:
            refusal = admission.full_queue(model, now)
        elif now + bound > deadline or self.flights.all_free_at + bound > deadline:
            refusal = admission.judge(model, jobs, share, now, open_ended)
        if refusal and (members > 1 or refusal.lengthy):
            return refusal
        self._offered.add(price, now)
        model.offered_requests += members
        model.offered_work += price
        price /= members
        model.mean_price += (price - model.mean_price) / 32.0 if model.mean_price else price
        if refusal and may_refuse:
            self._note_cause(lanes.backlog, alone, timeout, now)
            return refusal
        if mixed:
            self._priorities.record(priority, sum(job.work for job in jobs), timeout, now)
        if (timeout < 1.5 * model.shortest or now > model.shortest_until) and not refusal:
            model.shortest, model.shortest_until = timeout, now + RECENT_SECONDS
        for job in jobs:
            lanes.add(job)
        self._changed = True
        return None

    def requeue(self, jobs: list[Job], now: float) -> None:
        """Queue members of a group that was admitted, and has been taken out and cut up."""
        for job in jobs:
            if model := self._models.get(job.model):
                self._price(model, [job], now)
                model.lanes.add(job)
            else:
                self._expired.append(job)
        self._changed = True

    def _price(self, model: ModelState, jobs: list[Job], now: float) -> tuple[float, float]:
        """Sets each one's work. Returns their price, and their time if each row ran alone."""
        price = alone = 0.0
        for job in jobs:
            job.weight = rows = job.rows or 1
            job.arrival = now
            quote = model.quotes.get(job.length) or model.quote(job.length)
            job.work = rows * quote.work + self._request_seconds
            price += rows * quote.price + self._request_seconds
            alone += rows * quote.alone
        return price, alone

    def _note_cause(self, backlog: float, alone: float, timeout: float, now: float) -> None:
        """Of a refusal: the amount of other work, or a deadline that leaves no time to wait."""
        crowded = alone <= timeout and (
            backlog > 1.5 * alone or self._offered.per_second(now, 1.0) > len(self._workers)
        )
        self.crowded_until = now + _CAUSE_SECONDS if crowded else -inf

    def offer_unseen(self, model: int, count: int, now: float) -> None:
        """Count requests that were refused undecoded, at the price of a recent one."""
        if state := self._models.get(model):
            self._offered.add(count * state.mean_price, now)
            state.offered_requests += count
            state.offered_work += count * state.mean_price
            if now >= state.stale_at:
                self._refresh(state, now)

    def cancel(self, job: Job) -> bool:
        """True if the job was still queued, and is now dropped."""
        place = job.place
        if place is None:
            return False
        model = self._models[job.model]
        if isinstance(place, Lane):
            model.lanes.remove([job])
        else:
            place.remove(job)
            job.place = None
            model.retrying -= 1
        self._changed = True
        return True

    def retry(self, groups: list[list[Job]], last: bool = False) -> None:
        """Run each group as it is, alone on its worker, ahead of the lanes."""
        queued = []
        for group in filter(None, map(list, groups)):
            model = self._models.get(group[0].model)
            if model is None:
                self._expired += group
                continue
            for job in group:
                job.place, job.weight = group, job.rows or 1
            model.retrying += len(group)
            queued.append(group)
        if last:
            self._retries.extend(queued)
        else:
            self._retries.extendleft(reversed(queued))
        self._changed = True

    def schedule(self, now: float) -> tuple[list[Batch], list[Job]]:
        """The batches to send now, and the jobs that can no longer be on time."""
        if not self._changed and now < self._wake_at:
            return [], []
        self._changed, self._wake_at = False, inf
        batches = []
        # Every idle worker is served before any gets a second batch.
        workers = self._workers.values()
        for held in range(MOST_IN_FLIGHT):
            if not self._retries and not self._has_queued():
                for worker in () if held else workers:
                    worker.long_batch.release()
                break
            for worker in workers:
                flights = worker.flights
                if len(flights) != held or worker.paused or (held and flights[-1].alone):
                    continue
                if batch := self._next_batch(worker, now):
                    batches.append(batch)
        expired, self._expired = self._expired, []
        return batches, expired

    def workers_of(self, model: int) -> list[int]:
        """Those that have the model, and take batches."""
        state = self._models.get(model)
        return [placement.worker.number for placement in state.serving()] if state else []

    def models_on(self, worker: int) -> int:
        return len(self._workers[worker].placements)

    def may_reserve(self, worker: int) -> bool:
        """Not beside a job that must run alone, or while one waits to."""
        host = self._workers[worker]
        return not (host.flights and host.flights[-1].alone) and not self._first_retry(host)

    def reserve(self, worker: int, job: Job, seconds: float, now: float) -> Batch:
        """A batch for work that is not in the lanes, and is expected to take that long."""
        job.weight = job.rows
        placement = self._workers[worker].placements[job.model]
        return self.flights.send(placement, [job], now, False, seconds)

    def may_stall(self, worker: int, seconds: float, now: float) -> bool:
        """Whether such work may start, or must first let shorter work by. 0 withdraws it."""
        host = self._workers[worker]
        allowed = may_stall(host, self._active.values(), seconds, now)
        if not allowed:
            self.flights.expect_busy(now + host.free_in(now) + seconds)
        return allowed

    def offer_seconds(self, model: int, requests: int, seconds: float, now: float) -> None:
        """Count such work as offered."""
        self._offered.add(seconds, now)
        if state := self._models.get(model):
            state.offered_requests += requests
            state.offered_work += seconds

    def wake_at(self) -> float | None:
        """When `schedule` is due though nothing happens. Only a model's delay asks for that."""
        return None if self._wake_at == inf else self._wake_at

    def finish(
        self, batch_id: int, seconds: float | None, now: float, ended: float | None = None
    ) -> Batch:
        """A batch is back, which the worker `ended` a moment ago.

        `seconds` is None where it shows no typical cost.
        """
        self._changed = True
        return self.flights.finish(batch_id, seconds, now, ended)

    def shrink(self, batch: Batch) -> None:
        """The batch ran out of device memory: halve the model's limit, to recover slowly."""
        if model := self._models.get(batch.model):
            # The end of the present refresh period stands in for the time.
            model.shrink((batch.rows or 1) * (batch.length or 1), model.stale_at)

    def pending(self, model: int) -> int:
        """Jobs queued or running."""
        state = self._models.get(model)
        return state.lanes.count + state.retrying + state.running if state else 0

    def is_dormant(self, model: int) -> bool:
        """No worker holds it, and nothing is queued for it."""
        state = self._models[model]
        return not (state.placements or state.lanes.count)

    def waiting_since(self, model: int) -> float:
        """When the oldest job at the front of any of its lanes came; inf if none is queued."""
        state = self._models[model]
        if state.retrying:
            return -inf
        return min((lane.jobs[0].arrival for lane in state.lanes.by_wait), default=inf)

    def offered(self, model: int) -> tuple[int, float, float]:
        """All its requests so far, their seconds of work, and the seconds that are queued."""
        state = self._models[model]
        queued = state.lanes.backlog + state.lanes.bulk_backlog
        return state.offered_requests, state.offered_work, max(0.0, queued)

    def queue_depth(self, model: int) -> int:
        """Requests queued, each member of a group included."""
        state = self._models.get(model)
        if state is None:
            return 0
        return state.retrying + sum(r.members for lane in state.lanes.by_wait for r in lane.jobs)

    def predicted_wait(self, model: int, now: float) -> float:
        """How long a request that arrives now would wait before it runs."""
        state = self._models.get(model)
        return admission.predicted_wait(state, now) if state else 0.0

    def offered_load(self, now: float) -> float:
        """Work offered per second and worker, refusals included. Above 1 is overload."""
        return self._offered.per_second(now) / max(1, len(self._workers))

    def _refresh(self, model: ModelState, now: float) -> None:
        model.refresh(now)
        self._active = {
            number: other
            for number, other in self._active.items()
            if other.lanes.count or now < other.stale_at + RECENT_SECONDS
        }
        self._active[model.number] = model

    def _has_queued(self) -> bool:
        return any(model.lanes.count for model in self._active.values())

    def _next_batch(self, worker: WorkerState, now: float) -> Batch | None:
        while self._retries and (group := self._first_retry(worker)):
            if worker.flights:
                return None
            placement = worker.placements[group[0].model]
            self._retries.remove(group)
            placement.model.retrying -= len(group)
            jobs: list[Job] = []
            for job in group:
                job.place = None
                hopeless = is_hopeless(job, placement, now)
                (self._expired if hopeless else jobs).append(job)
            if jobs:
                return self.flights.send(placement, jobs, now, alone=True)
        return self._from_lanes(worker, now)

    def _first_retry(self, worker: WorkerState) -> list[Job] | None:
        while self._retries and not self._retries[0]:
            self._retries.popleft()
        return next((g for g in self._retries if g and g[0].model in worker.placements), None)

    def _from_lanes(self, worker: WorkerState, now: float) -> Batch | None:
        held = len(worker.flights)
        placements = []
        for number, model in self._active.items():
            placement = worker.placements.get(number) if model.lanes.count else None
            if placement and (_overlaps(placement, held) or worker.would_idle(now)):
                placements.append(placement)
        if len(placements) > 1:
            placements.sort(key=_order)
        reserved = worker.long_batch
        if not held:
            reserved.seconds = 0.0
        jobs = self._take(placements, now, patient=True)
        if not jobs and reserved.seconds and not held:
            jobs = self._take(placements, now, patient=False)
        if reserved.seconds:
            self.flights.expect_busy(max(now, worker.free_at) + 2 * reserved.seconds)
        else:
            reserved.release()
        if not jobs:
            return None
        return self.flights.send(worker.placements[jobs[0].model], jobs, now, alone=False)

    def _take(self, placements: list[Placement], now: float, patient: bool) -> list[Job]:
        for placement in placements:
            neighbours = Neighbours(
                placement, self._active.values(), self._priorities, now, patient
            )
            jobs, wake_at = batching.take(placement, neighbours, now, self._expired)
            self._wake_at = min(self._wake_at, wake_at)
            if jobs:
                return jobs
        return []


def _order(placement: Placement) -> tuple[int, int]:
    lane = next(iter(placement.model.lanes.in_order()))
    return lane.key[2], lane.order


def _overlaps(placement: Placement, held: int) -> bool:
    """Whether the worker could start on a further batch at once."""
    flights = placement.worker.flights
    return not held or held < min(placement.depth, flights[-1].placement.depth)
