"""Every count, kept in one process so that each is exact."""

import pickle
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import process_time, time
from typing import Literal, TypeAlias, cast

from ortserve.app.formats.entry import ModelEntry, ServedModel
from ortserve.app.metrics.histogram import PADDING, PREDICTION, ROWS, SECONDS, Histogram
from ortserve.app.scheduling.work import Batch
from ortserve.app.settings import Settings
from ortserve.workers.ipc.messages import Tally
from ortserve.workers.ipc.traits import DROPPED, Finding

OUTCOMES = ("ok", "invalid", "refused", "expired", "cancelled", "failed")
STAGES = ("decode", "queue", "run", "encode")
RESTART_REASONS = ("crash", "hang", "device", "start")
# The status page speaks of about this long a past.
RECENT_SECONDS = 5


def shed(outcomes: Mapping[str, int]) -> int:
    return outcomes.get("refused", 0) + outcomes.get("expired", 0)


@dataclass
class Activity:
    """What all models together did in one second."""

    started: float = 0.0
    outcomes: Counter[str] = field(default_factory=Counter)
    # Of those that were refused or late, how many for the amount of other work.
    crowded_out: int = 0
    # By `fine_steps`.
    latency: Counter[int] = field(default_factory=Counter)
    # By model and status.
    errors: Counter[tuple[str, int]] = field(default_factory=Counter)
    stage_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STAGES, 0.0))
    # Running totals at its start.
    totals: "Totals | None" = None


@dataclass(frozen=True)
class Totals:
    batch_rows: Histogram
    padding_seconds: float
    worker_seconds: list[float]
    device_seconds: list[float]
    device_timed_seconds: float
    ingress_seconds: dict[int, float]
    scheduler_seconds: float
    grpc_calls: int
    tokens: int
    # Each a count and its seconds.
    first_tokens: tuple[int, float]
    later_tokens: tuple[int, float]


class ModelLedger:
    """One version of one model, through all of its reloads."""

    def __init__(self, all_rows: Histogram) -> None:
        self.outcomes = Counter(dict.fromkeys(OUTCOMES, 0))
        self.rows = 0
        self.seconds = {stage: Histogram(SECONDS) for stage in ("request", *STAGES)}
        self.failed_seconds = 0.0
        self.last_request = 0.0
        self.batch_rows = Histogram(ROWS)
        self.padding = Histogram(PADDING)
        self.padding_seconds = 0.0
        self.prediction = Histogram(PREDICTION)
        # By number of rows: how many batches, and their seconds.
        self.batches: dict[int, tuple[int, float]] = {}
        self.tokens = 0
        self.first_token = Histogram(SECONDS)
        self.between_tokens = Histogram(SECONDS)
        self._all_rows = all_rows

    def record_tokens(self, before: int, after: int, seconds: float) -> None:
        """A sequence went from so many tokens to so many, in that time."""
        self.tokens += after - before
        if not before:
            self.first_token.observe(seconds)
        else:
            self.between_tokens.observe(seconds / (after - before), after - before)

    def record_batch(self, batch: Batch, seconds: float, padded: bool) -> None:
        rows, padding = batch.rows, 0.0
        if padded and rows * batch.length:
            used = sum(job.rows * job.length * job.filled for job in batch.jobs)
            padding = 1 - used / (rows * batch.length)
            self.padding_seconds += padding * seconds
        self.padding.observe(padding)
        self.batch_rows.observe(rows)
        self._all_rows.observe(rows)
        if batch.timed and batch.predicted:
            self.prediction.observe(seconds / batch.predicted)
        # Large sizes are rounded down to a power of two, so that this table stays small.
        size = rows if rows <= 256 else 1 << (rows.bit_length() - 1)
        count, total = self.batches.get(size, (0, 0.0))
        self.batches[size] = (count + 1, total + seconds)


@dataclass
class LoadLedger:
    """One name, through all of its versions."""

    # Of each load onto a worker.
    seconds: Histogram = field(default_factory=lambda: Histogram(SECONDS))
    failures: int = 0
    evictions: int = 0


@dataclass
class WorkerLedger:
    device: str
    pid: int = 0
    ready: bool = False
    # What it holds. The bytes are measured only under --model-memory.
    models: int = 0
    model_bytes: int = 0
    busy_seconds: float = 0.0
    # Of the batches whose device time is known: that time, and their whole time.
    device_seconds: float = 0.0
    device_timed_seconds: float = 0.0
    restarts: Counter[str] = field(default_factory=Counter)
    # By load id: the tuned paths that failed their checks in the present process.
    dropped: dict[int, list[Finding]] = field(default_factory=dict)

    def record_batch(self, seconds: float, device_seconds: float | None) -> None:
        self.busy_seconds += seconds
        if device_seconds is not None:
            self.device_seconds += device_seconds
            self.device_timed_seconds += seconds


@dataclass
class IngressLedger:
    cpu_seconds: float = 0.0
    connections: int = 0
    bytes_held: int = 0
    grpc_calls: int = 0
    grpc_open: int = 0


class Ledger:
    def __init__(self, devices: Sequence[str]) -> None:
        self.started = time()
        self.problem: str | None = "the server is starting"
        self.workers = [WorkerLedger(device) for device in devices]
        self.ingresses: dict[int, IngressLedger] = {}
        self.models: dict[tuple[str, str], ModelLedger] = {}
        self.loads_by_name: dict[str, LoadLedger] = {}
        # Of the requests that are more and less urgent than their model's default.
        self.by_priority = {kind: Counter[str]() for kind in ("urgent", "low")}
        self.recent: deque[Activity] = deque([Activity()], maxlen=RECENT_SECONDS)
        self._batch_rows = Histogram(ROWS)

    def model(self, name: str, version: str) -> ModelLedger:
        if (name, version) not in self.models:
            self.models[name, version] = ModelLedger(self._batch_rows)
        return self.models[name, version]

    def loads(self, name: str) -> LoadLedger:
        return self.loads_by_name.get(name) or self.loads_by_name.setdefault(name, LoadLedger())

    def dropped(self, served: ServedModel) -> list[Finding]:
        """The paths that the model's study, or any worker since, has dropped."""
        lines = [line for line in served.traits.report if line.question == DROPPED]
        for worker in self.workers:
            lines += worker.dropped.get(served.load_id, ())
        return list(dict.fromkeys(lines))

    def record_tally(self, ingress: int, tally: Tally, crowded: bool) -> None:
        self.ingresses[ingress] = IngressLedger(
            tally.cpu_seconds, tally.connections, tally.bytes_held, *tally.grpc
        )
        activity = self.recent[-1]
        for errors in tally.errors:
            activity.errors[errors.model, errors.status] += errors.count
            if not errors.model:
                activity.outcomes[errors.outcome] += errors.count
        for ended in tally.ended:
            model = self.model(ended.model, ended.version)
            model.outcomes.update(ended.outcomes)
            for kind, outcomes in ended.by_priority.items():
                self.by_priority[kind].update(outcomes)
            model.rows += ended.rows
            model.failed_seconds += ended.failed_seconds
            model.last_request = time()
            for stage, (counts, seconds) in ended.seconds.items():
                model.seconds[stage].add(counts, seconds)
            activity.outcomes.update(ended.outcomes)
            activity.crowded_out += shed(ended.outcomes) if crowded else 0
            activity.latency.update(ended.latency)
            for stage in STAGES:
                activity.stage_seconds[stage] += ended.seconds[stage][1]

    def copy(self) -> "Ledger":
        """For another thread to read. `deepcopy` would do the same in Python, and slowly."""
        return cast(Ledger, pickle.loads(pickle.dumps(self)))

    def sample(self, now: float) -> None:
        if now - self.recent[-1].started >= 1:
            self.recent.append(Activity(now, totals=self.totals()))

    def totals(self) -> Totals:
        writers = [model for model in self.models.values() if model.tokens]
        return Totals(
            Histogram.merged([self._batch_rows]),
            sum(model.padding_seconds for model in self.models.values()),
            [worker.busy_seconds for worker in self.workers],
            [worker.device_seconds for worker in self.workers],
            sum(worker.device_timed_seconds for worker in self.workers),
            {index: ingress.cpu_seconds for index, ingress in self.ingresses.items()},
            process_time(),
            sum(ingress.grpc_calls for ingress in self.ingresses.values()),
            sum(model.tokens for model in writers),
            _count_and_sum([model.first_token for model in writers]),
            _count_and_sum([model.between_tokens for model in writers]),
        )


def _count_and_sum(parts: Sequence[Histogram]) -> tuple[int, float]:
    return sum(part.count() for part in parts), sum(part.sum for part in parts)


@dataclass(frozen=True)
class Queue:
    depth: int
    predicted_wait: float
    # Whether any of its requests is queued or running.
    pending: bool = False


# "standby": no worker holds it, and a request would have it loaded.
State: TypeAlias = Literal["ready", "standby", "loading", "failed", "unloaded"]


@dataclass
class ModelRow:
    """One version of a model, or a model of which none is known."""

    name: str
    # None where it takes no requests.
    entry: ModelEntry | None
    state: State
    # Why it takes none, or why its last reload failed.
    reason: str = ""
    workers: int = 0
    pinned: bool = False
    served: ServedModel | None = None
    version: str = ""

    def __post_init__(self) -> None:
        if self.entry:
            self.name, self.version = self.entry.name, self.entry.version


@dataclass(frozen=True)
class Moment:
    """A copy of the counts, beside what only holds now. It is rendered off the scheduler's loop."""

    ledger: Ledger
    settings: Settings
    models: Sequence[ServedModel]
    rows: list[ModelRow]
    # By load id.
    queues: dict[int, Queue]
    load: float
    now: float
