"""The plain data that goes in and out of the scheduler. Times are seconds on one clock."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct


# Structs, because these are made for every request, at a tenth of a dataclass's cost.
class Job(Struct, eq=False):
    """Rows that run together: one request, one part of a large request, or a group."""

    model: int
    # Only jobs with equal keys share a batch.
    key: int
    rows: int
    length: int
    deadline: float
    payload: Any
    # How many requests' rows it holds. A group runs whole, or is cut up by whoever queued it.
    members: int = 1
    # The share of its rows x length that is not padding.
    filled: float = 1.0
    # Lower is more urgent, and 0 is its model's default.
    priority: int = 0
    # The rest belongs to the scheduler. While queued: the lane or the retry group that holds it.
    place: Any = None
    # Its rows, but at least one: an empty job still takes a place in a batch.
    weight: int = 1
    # Its share of an efficient batch's time, which is what it adds to the backlog.
    work: float = 0.0
    arrival: float = 0.0
    order: int = 0
    # Let through against the prediction, to find out whether the prediction still holds.
    probe: bool = False


class Batch(Struct, eq=False):
    worker: int
    model: int
    jobs: list[Job]
    rows: int
    length: int
    # The typical service time. Deadlines are checked against a higher quantile.
    predicted: float
    # False when there was no timing at all to predict from.
    timed: bool
    # Never reused. The worker's reply carries it.
    id: int = 0


@dataclass(slots=True)
class Policy:
    """What a model allows."""

    mergeable: bool
    padded: bool
    # The most rows x longest length in a batch.
    max_units: int
    max_rows: int | None = None
    # How long a batch that is not full may wait for company.
    delay: float = 0.0
    # The most requests that may be queued.
    max_requests: int | None = None


@dataclass(slots=True)
class Refusal:
    # How long the request would have taken to finish.
    wait: float
    # How long the present backlog will take to drain.
    retry_after: float
    # A request of this model with an earlier deadline would be refused too, however small. On an
    # idle server it is the present, so refusing by it never shuts out a probe.
    earliest_finish: float
    queue_full: bool
    # Only its own size is in the way. It is welcome as work with no deadline.
    lengthy: bool = False
