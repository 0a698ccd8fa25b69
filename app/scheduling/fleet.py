"""Workers, models, and each model's placement on a worker, with the figures derived from costs."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from msgspec import Struct

from ortserve.app.scheduling.buckets import Buckets
from ortserve.app.scheduling.costs import Costs, length_class
from ortserve.app.scheduling.lanes import Lanes
from ortserve.app.scheduling.work import Batch, Policy

# A batch this long spends 95% of its time on rows. A longer one would only add waiting.
LAUNCHES_PER_BATCH = 20
# How long figures derived from the costs are reused.
_REFRESH_SECONDS = 0.5
# After running out of memory, the limit grows back by a quarter this often.
_RECOVERY_SECONDS = 30.0
# A worker gets a batch beyond its runner's depth only to save more than this share of its time.
_TOLERATED_IDLING = 0.1
# A job of several requests cannot be cut to fit a batch, so it may take this long at most.
_GROUP_SECONDS = 5e-4


class BatchInFlight(Struct, eq=False):
    batch: Batch
    placement: "Placement"
    sent: float
    weight: int
    # A retry has its worker to itself.
    alone: bool


@dataclass(slots=True)
class Reservation:
    """A long batch, or a sequence's opening, waits for the short work that came before `since`."""

    seconds: float = 0.0
    since: float = inf

    def hold(self, seconds: float, now: float) -> None:
        self.seconds, self.since = seconds, min(self.since, now)

    def release(self) -> None:
        self.seconds, self.since = 0.0, inf


@dataclass(slots=True, eq=False)
class WorkerState:
    number: int
    paused: bool = True
    # Oldest first.
    flights: deque[BatchInFlight] = field(default_factory=deque)
    placements: dict[int, "Placement"] = field(default_factory=dict)
    # When its batches should all be back; in the past if it has none.
    free_at: float = -inf
    finished_at: float = -inf
    # What a batch takes beyond its service time: the pipes, and both ends waking up.
    trip: float = 0.0
    # From a batch's end until another could be there. Batches that wait on the worker hide it.
    round_trip: float = 0.0
    # How much longer a batch that is well past its prediction is taken to need.
    overdue: float = 0.0
    long_batch: Reservation = field(default_factory=Reservation)
    opening: Reservation = field(default_factory=Reservation)

    def free_in(self, now: float) -> float:
        """Until it could start on a request that arrives now."""
        reserved = self.long_batch.seconds + self.opening.seconds
        return max(0.0, self.free_at - now) + self.overdue + reserved

    def learn_round_trip(self, seconds: float) -> None:
        self.round_trip += (min(seconds, 4 * self.round_trip + 5e-4) - self.round_trip) / 10

    def would_idle(self, now: float) -> bool:
        """Whether its batches leave it with nothing to do for a good part of its time."""
        oldest, *behind = [flight.batch.predicted for flight in self.flights]
        idle = self.round_trip - sum(behind)
        # One that is late may have hung, and every batch that it holds would be lost with it.
        return idle > _TOLERATED_IDLING * oldest > 0 and now < self.free_at + self.round_trip

    def learn_trip(self, seconds: float) -> None:
        # Clipped, because a stall of the scheduler itself is no cost of the next batch.
        self.trip += (min(max(seconds, 0.0), 4 * self.trip + 5e-4) - self.trip) / 10


class Rate(NamedTuple):
    """A full batch of one length on one worker, as a straight line."""

    rows: int
    launch: float
    row_seconds: float


@dataclass(slots=True)
class Quote:
    """What a row of one length costs, averaged over the model's workers."""

    # Its share of a full batch.
    work: float
    # Its share of the most efficient batch that meets the deadline.
    price: float
    # A batch of this row alone on the slowest worker, cautiously.
    alone: float


@dataclass(slots=True, eq=False)
class Placement:
    model: "ModelState"
    worker: WorkerState
    costs: Costs
    depth: int
    buckets: Buckets
    rates: dict[int, Rate] = field(default_factory=dict)
    _units_by_class: dict[int, int] = field(default_factory=dict)

    def upper_estimate(self, rows: int, length: int, jobs: int = 1) -> float:
        """From sending a batch to an idle worker until it is back, at a high quantile."""
        costs = self.costs
        return (costs.typical(rows, length, jobs) + self.worker.trip) * costs.margin

    def rate(self, length: int) -> Rate:
        rate = self.rates.get(length)
        if rate is None:
            costs = self.costs
            launch = costs.launch + self.worker.trip
            rows = min(self.model.most_rows(length), max(1, self._units(length, launch) // length))
            row_seconds = max(0.0, costs.typical(rows, length) - costs.launch) / rows
            rate = self.rates[length] = Rate(rows, launch, row_seconds)
        return rate

    def forget(self) -> None:
        self.rates.clear()
        self._units_by_class.clear()

    def _units(self, length: int, launch: float) -> int:
        """The rows x length that run in the time allowed. One search serves a length class."""
        size = length if length <= 8 else length_class(length)
        units = self._units_by_class.get(size)
        if units is None:
            most = self.model.max_units // size + 1
            units = size * self.costs.rows_within(LAUNCHES_PER_BATCH * launch, size, most)
            self._units_by_class[size] = units
        return units


class ModelState:
    def __init__(self, number: int, policy: Policy, orders: Iterator[int]) -> None:
        self.number = number
        self.policy = policy
        self.lanes = Lanes(policy.padded and policy.mergeable, orders)
        self.placements: list[Placement] = []
        self.max_units = policy.max_units
        self.running = self.running_rows = self.retrying = 0
        # The time allowed to its latest request, and the price of a recent one.
        self.timeout = inf
        self.mean_price = 0.0
        # The least time allowed to a request that was admitted lately, and until when that counts.
        self.shortest = inf
        self.shortest_until = -inf
        # When it last had urgent requests queued beside others.
        self.urgent_at = -inf
        # Running totals of the requests offered, and of their seconds of work.
        self.offered_requests = 0
        self.offered_work = 0.0
        self.quotes: dict[int, Quote] = {}
        self.stale_at = -inf
        # When an idle server first turned a request away since the last probe.
        self.doubted_since: float | None = None
        self._recovers_at = -inf

    def most_rows(self, length: int) -> int:
        """What memory and the operator allow."""
        if not self.policy.mergeable:
            return 1
        rows = self.max_units // length
        return max(1, min(rows, self.policy.max_rows or rows))

    def serving(self) -> list[Placement]:
        return [placement for placement in self.placements if not placement.worker.paused]

    def quote(self, length: int) -> Quote:
        """Workers are averaged by their speeds, as that is how work divides among them."""
        timed = [placement for placement in self.placements if placement.costs.curve]
        work_rate = price_rate = alone = 0.0
        for placement in timed:
            rows, launch, row_seconds = placement.rate(length or 1)
            work_rate += 1 / (row_seconds + launch / rows)
            # A request waits for one batch and runs in the next, so each has half of its time.
            spare = self.timeout / 2 - launch
            if row_seconds * rows > spare:
                rows = max(1, int(spare / row_seconds)) if spare > 0 else 1
            price_rate += 1 / (row_seconds + launch / rows)
            alone = max(alone, placement.upper_estimate(1, length or 1))
        count = len(timed)
        quote = Quote(count / work_rate, count / price_rate, alone) if timed else Quote(0, 0, 0)
        self.quotes[length] = quote
        return quote

    def largest_group(self, rows: int, length: int) -> int:
        """How many requests of this shape may stay together as one job."""
        work = (self.quotes.get(length) or self.quote(length)).work
        if not work or self.policy.max_requests is not None or self.policy.delay:
            return 1
        # A quarter of the limit, so that whole groups still fill most of a batch.
        most = min(self.most_rows(length or 1) // 4, int(_GROUP_SECONDS / work))
        return max(1, most // (rows or 1))

    def shrink(self, units: int, now: float) -> None:
        self.max_units = max(1, min(self.max_units, units // 2))
        self._recovers_at = now + _RECOVERY_SECONDS
        self.forget()

    def refresh(self, now: float) -> None:
        self.stale_at = now + _REFRESH_SECONDS
        if self.max_units < self.policy.max_units and now >= self._recovers_at:
            self.max_units = min(self.policy.max_units, self.max_units * 5 // 4 + 1)
            self._recovers_at = now + _RECOVERY_SECONDS
        self.forget()

    def forget(self) -> None:
        self.quotes.clear()
        for placement in self.placements:
            placement.forget()
