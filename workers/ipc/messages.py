"""Every message that crosses a process boundary.

    ingress ── Submit, Cancel, Tally, Ask, Switched ──► scheduler ── Load, Unload, Run ──► worker
            ◄─ Answers, Rejection, Publish, ControlReply, ... ─           ◄─ Loaded, Ran, ... ────

Messages describe tensors and never carry them, small outputs of unforeseen size aside. The
scheduler passes descriptors and results on without decoding them. Times are seconds on the
monotonic clock, which all processes of a machine share.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from msgspec import Raw, Struct

from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.sequence import Sampling
from ortserve.workers.ipc.tensors import Shape
from ortserve.workers.ipc.traits import Finding, ModelTraits, Timing


class Record(Struct, array_like=True, gc=False):
    pass


class Message(Struct, array_like=True, tag=True):
    pass


class Placed(Record):
    """Where a tensor lies."""

    name: str
    datatype: str
    shape: Shape
    offset: int
    size: int


class Descriptor(Record):
    """Where a job's tensors lie, as its worker reads it."""

    id: int
    arena: int
    inputs: list[Placed]
    wanted: tuple[str, ...]
    # The part of the slot that is kept for outputs.
    output_offset: int
    output_size: int
    # A group's requests have equal shares of the rows and of that space, and ids from `id` up.
    members: int = 1


class SequenceDescriptor(Record):
    arena: int
    # The fields of SequenceTensors.
    tensors: list[Placed]
    sampling: Sampling


class Result(Record):
    """One job's outputs. Offsets count from the start of the place that holds them."""

    outputs: list[Placed]
    place: Literal["slot", "message", "mapping", "too_large"]
    data: bytes = b""


# From an ingress to the scheduler.


class JobSummary(Record):
    """What the scheduler knows of a job."""

    id: int
    # Only jobs with equal keys may share a batch.
    key: int
    rows: int
    length: int
    descriptor: Raw
    # One for each request in it.
    deadlines: list[float]
    # The share of its rows x length that is not padding.
    filled: float = 1.0
    # Lower is more urgent, and 0 is its model's default.
    priority: int = 0


class Submit(Message):
    """One group, or the parts of one request, which are admitted or refused together."""

    load_id: int
    # False once some of a request's work is done, which a refusal would waste.
    may_refuse: bool
    jobs: list[JobSummary]
    # Its client has stated no deadline, so its size is no reason to refuse it.
    open_ended: bool = False


class Cancel(Message):
    ids: list[int]


class Generate(Message):
    """One sequence. Its ids are counted apart from those of jobs."""

    id: int
    load_id: int
    descriptor: Raw
    # The same for all sequences of one request.
    request: int
    priority: int
    deadline: float
    # It is refused if it would not be open by then.
    open_by: float
    # The tokens that it has already.
    count: int = 0
    # An encoder runs as it opens, in one piece, where a prompt goes in by chunks.
    has_source: bool = False
    # A hash of each longer start of its prompt, by which it finds the worker that has cached one.
    prefixes: list[int] = []


class Release(Message):
    ids: list[int]


class Ended(Record):
    """Requests of one model that have ended since the last tally."""

    model: str
    version: str
    outcomes: dict[str, int]
    rows: int
    # Of those refused, how many never reached the scheduler.
    unseen: int
    # For the whole request and for each stage: the count in each bucket, and the sum.
    seconds: dict[str, tuple[list[int], float]]
    failed_seconds: float
    # Of the outcomes, those of requests that are more and less urgent than the model's default.
    by_priority: dict[str, dict[str, int]] = {}
    # The whole requests' times again, as counts by `histogram.fine_steps`.
    latency: dict[int, int] = {}


class Errors(Record):
    """Requests that ended with one status since the last tally, overload apart."""

    # Empty where they named no model that is served.
    model: str
    status: int
    outcome: str
    count: int


class Tally(Message):
    ended: list[Ended]
    cpu_seconds: float
    connections: int
    # Of the arena.
    bytes_held: int
    # The Flush that asked for this tally, if one did.
    flush: int = 0
    errors: list[Errors] = []
    # Unary inference calls so far, and requests of any kind that are open.
    grpc: tuple[int, int] = (0, 0)


# "await" is answered once a model that loads on demand is published.
ControlAction: TypeAlias = Literal[
    "metrics", "status", "statistics", "index", "load", "unload", "await"
]


class ControlRequest(Message):
    id: int
    action: ControlAction
    arguments: list[str]


class Switched(Message):
    """The reply to Publish. After a commit, no request uses a model that it retired."""

    id: int
    # By name: why the ingress cannot serve a model.
    errors: dict[str, str]


FromIngress: TypeAlias = Submit | Cancel | Generate | Release | Tally | ControlRequest | Switched


# From the scheduler to an ingress. Every id gets exactly one answer or rejection.


class Answers(Message):
    # For each job: its first id, how many requests it holds, and its Result.
    results: list[tuple[int, int, Raw]]
    run_seconds: float


RejectionKind: TypeAlias = Literal[
    "invalid", "too_large", "memory", "refused", "expired", "cancelled", "failed", "unavailable",
    # The load is gone, and the model may be about to get another.
    "reloading",
    # It is too much work for the default deadline, and may be submitted again with none.
    "lengthy",
]  # fmt: skip


class Rejection(Message):
    ids: list[int]
    kind: RejectionKind
    text: str = ""
    retry_after: float = 0.0
    # With a refusal: when this request would have finished, and when the smallest would.
    finish: float = 0.0
    earliest_finish: float = 0.0


class Progress(Message):
    # For each: its id, the tokens now in its slot, and whether those are all.
    sequences: list[tuple[int, int, bool]]
    run_seconds: float


class SequenceRejection(Message):
    rejection: Rejection


class Publish(Message):
    # A later one overrules an earlier one, whichever is prepared first.
    id: int
    # A list of the service's Listing, which workers have no need to know.
    listings: Raw
    # "prepare" changes nothing that requests see. "first" is a commit of every model.
    step: Literal["prepare", "commit", "first"]


class Readiness(Message):
    # Why the server is not ready; None when it is.
    problem: str | None
    # Whether requests get 503, instead of waiting for a worker.
    refuse: bool


class ControlReply(Message):
    id: int
    status: int
    body: bytes


class Flush(Message):
    id: int


class Drain(Message):
    pass


ToIngress: TypeAlias = (
    Answers
    | Rejection
    | Progress
    | SequenceRejection
    | Publish
    | Readiness
    | ControlReply
    | Flush
    | Drain
)


# Between the scheduler and a worker. A batch's reply carries its id.


class Load(Message):
    load_id: int
    load_spec: LoadSpec
    # None asks this worker to study the model.
    traits: ModelTraits | None
    # Given where requests wait for the load, which then times and warms as little as it can.
    timings: list[Timing] | None = None


class Unload(Message):
    load_id: int


class Run(Message):
    batch_id: int
    load_id: int
    # For each job: its Descriptor, the first of that one's members to run, and how many.
    jobs: list[tuple[Raw, int, int]]


class DecodeTurn(Message):
    """A turn of generation."""

    batch_id: int
    load_id: int
    # All that the model's cache is to hold, by key, with their SequenceDescriptors.
    sequences: list[tuple[int, Raw]]
    seconds: float


ToWorker: TypeAlias = Load | Unload | Run | DecodeTurn


class Started(Message):
    # Why the device cannot be used; None when it can.
    problem: str | None


class TraitsFound(Message):
    """The study is over, so other workers need not wait while this one times its batches."""

    traits: ModelTraits


class Loaded(Message):
    traits: ModelTraits
    timings: list[Timing]
    depth: int
    buckets: Sequence[tuple[int, int]]


class Studied(Message):
    """The study's helper answers a Load with this, and keeps nothing."""

    traits: ModelTraits
    timings: list[Timing]
    # The bytes that it takes when it is loaded. 0 without --model-memory.
    size: int


class LoadProblem(Message):
    problem: str
    # The same load might succeed later.
    out_of_memory: bool = False


class Ran(Message):
    batch_id: int
    results: list[Raw]
    seconds: float
    finished_at: float
    # A shape's first run, which is no sample of its cost.
    cold: bool = False
    # The part of `seconds` in which the device computed, where that can be told.
    device_seconds: float | None = None


class Stepped(Message):
    batch_id: int
    # For each sequence of the turn: the tokens now in its slot, and whether those are all.
    counts: list[tuple[int, bool]]
    seconds: float
    # The part of that time which went to encoders and prompts.
    opening: float


class BucketsAdded(Message):
    """Sent unasked, between batches."""

    load_id: int
    timings: list[Timing]
    # What they took of the device.
    size: int


class PathsDropped(Message):
    """Sent unasked, during a load or between batches."""

    load_id: int
    findings: list[Finding]


# "rejected": the model refused some input. "memory": the batch did not fit.
# "device": the process can no longer be trusted, and is about to exit.
# "internal": the server's own code failed, and the worker has logged why.
# "stopped": the scheduler asked for that.
Fault: TypeAlias = Literal["rejected", "memory", "device", "internal", "stopped"]


class Raised(Message):
    # None where the device failed between batches.
    batch_id: int | None
    fault: Fault
    # Safe to show to a client.
    text: str


FromWorker: TypeAlias = (
    Started
    | TraitsFound
    | Loaded
    | Studied
    | LoadProblem
    | Ran
    | Stepped
    | BucketsAdded
    | PathsDropped
    | Raised
)
