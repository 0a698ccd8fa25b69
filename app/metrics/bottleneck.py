"""Names what limits the server now, and what to do about it."""

from dataclasses import dataclass

SATURATED = 0.85
# A GPU that computes for less of its workers' busy time than this is waiting for them.
_FED = 0.75
_MANY_ERRORS = 0.05
# The load covers three seconds and the shares five, so they outlast it after a burst.
_NO_LOAD = 0.05


@dataclass(frozen=True)
class RecentErrors:
    # None where they named no model that is served.
    model: str | None
    status: int
    count: int
    # What the status means. It never quotes a request.
    text: str


@dataclass(frozen=True)
class Signs:
    """Shares are of the last few seconds, from 0 to 1."""

    requests_per_second: float
    load: float
    # Refused or expired.
    shed_share: float
    worker_busy: float
    padding_share: float
    # Of the busiest ingress.
    ingress_cpu: float
    scheduler_cpu: float
    # Whether requests spend longer waiting than running.
    queueing: bool
    on_gpus: bool = False
    # The share of the time in which they computed; None where that cannot be told.
    gpu_busy: float | None = None
    # The workers' busiest second, and whether requests were refused or late in the last two.
    peak_busy: float = 0.0
    shedding: bool = True
    # Whether most of those would have been in time but for the amount of other work.
    crowded: bool = False
    # Requests in the queues now.
    waiting: int = 0
    # Whether any is queued or running now.
    pending: bool = False
    # Any that were not answered, overload and hang-ups apart; and the most frequent kind.
    error_share: float = 0.0
    chief_errors: RecentErrors | None = None


@dataclass(frozen=True)
class Bottleneck:
    name: str
    explanation: str
    advice: str


def diagnose(signs: Signs) -> Bottleneck:
    busy = f"the workers are busy {signs.worker_busy:.0%} of the time"
    if signs.chief_errors and signs.error_share >= _MANY_ERRORS:
        return _errors(signs.chief_errors, signs.error_share)
    if signs.load < _NO_LOAD and (after := _after_a_burst(signs, busy)):
        return after
    if not (signs.requests_per_second or signs.worker_busy or signs.load):
        if signs.pending:
            text = "A long request is running, and no others are arriving."
            return Bottleneck("backlog", text, "The figures will show it once it ends.")
        return Bottleneck(
            "idle", "No requests are arriving.", "Send some, or try `ortserve bench`."
        )
    if signs.scheduler_cpu > SATURATED:
        return Bottleneck(
            "scheduler CPU",
            f"The scheduler uses {signs.scheduler_cpu:.0%} of its one core, and {busy}.",
            "Send more rows in each request, or add replicas.",
        )
    # On shared cores an ingress is the limit well before it has a whole core to itself.
    if signs.worker_busy < SATURATED and signs.ingress_cpu > max(0.5, signs.worker_busy):
        return Bottleneck(
            "ingress CPU",
            f"Decoding and encoding take {signs.ingress_cpu:.0%} of a core in the busiest "
            f"ingress, while {busy}.",
            "Send binary tensors instead of JSON, or add cores and raise --http-workers.",
        )
    # Workers that idle while requests are turned away are short of time, not of speed.
    strained = (signs.load > SATURATED and signs.worker_busy > 0.5) or (
        signs.worker_busy > SATURATED and (signs.queueing or signs.shed_share > 0.01)
    )
    if strained and signs.on_gpus and (starved := _waiting_gpu(signs, busy)):
        return starved
    if strained and signs.padding_share > 0.3:
        return Bottleneck(
            "padding",
            f"{signs.padding_share:.0%} of the device's time goes to padding short rows.",
            "Allow a longer deadline or send more at once, so that like lengths can be grouped.",
        )
    if strained:
        evidence = (
            f"the load is {signs.load:.2f}" if signs.load > SATURATED else "requests wait for it"
        )
        return Bottleneck(
            "device",
            f"The device is the limit: {evidence}, and {busy}.",
            "Add GPUs or replicas, or try --precision: int8 on a CPU, fp16 on a GPU.",
        )
    # As an overload begins or ends, the workers' share of the last seconds still says little.
    crowded = signs.shed_share > 0.01 and (signs.crowded or signs.peak_busy > SATURATED)
    if crowded and signs.load <= 1:
        return _overload_begins(signs) if signs.shedding else _burst_over(signs)
    overloaded = signs.load > 1 and (crowded or signs.waiting > 0)
    if signs.shed_share > (0.01 if signs.load > 1 else 0.1) and not overloaded:
        return Bottleneck(
            "deadline",
            f"{signs.shed_share:.0%} of requests are refused or late, though {busy}.",
            "Allow a longer deadline, or send smaller requests. A 429 says if --memory or the "
            "model's queue was full instead.",
        )
    # The workers' time is counted as each batch ends, so it lags at the start of a burst.
    if signs.load > 1:
        return Bottleneck(
            "backlog",
            f"Work arrives faster than it can be done: the load is {signs.load:.2f}.",
            "If that lasts, add GPUs or replicas.",
        )
    return Bottleneck(
        "too few clients",
        f"The server has room: the load is {signs.load:.2f}, and {busy}.",
        "For more throughput, send more requests at once, or more rows in each.",
    )


def _errors(chief: RecentErrors, share: float) -> Bottleneck:
    whose = f" from {chief.model}" if chief.model else ""
    return Bottleneck(
        "errors",
        f"{min(1, share):.0%} of requests get an error, most often {chief.status}{whose}.",
        chief.text,
    )


def _after_a_burst(signs: Signs, busy: str) -> Bottleneck | None:
    was_full = signs.worker_busy > SATURATED and signs.queueing
    if signs.waiting and (was_full or not signs.requests_per_second):
        return Bottleneck(
            "backlog",
            f"Little new work arrives, but the queue still holds {signs.waiting}, and {busy}.",
            "If such bursts must be answered sooner, add GPUs or replicas.",
        )
    if not signs.waiting and (was_full or (signs.shed_share > 0.01 and signs.worker_busy > 0.1)):
        return _burst_over(signs)
    return None


def _overload_begins(signs: Signs) -> Bottleneck:
    return Bottleneck(
        "backlog",
        f"Work has come faster than it could be done: {signs.shed_share:.0%} of requests are "
        "refused or late.",
        "If that lasts, add GPUs or replicas. The load is a mean over three seconds.",
    )


def _burst_over(signs: Signs) -> Bottleneck:
    return Bottleneck(
        "burst over",
        f"A burst has just ended: the load is down to {signs.load:.2f}.",
        "The other figures cover the last five seconds, and still show it.",
    )


def _waiting_gpu(signs: Signs, busy: str) -> Bottleneck | None:
    if signs.gpu_busy is None:
        return Bottleneck(
            "workers",
            f"The load is {signs.load:.2f}, and {busy}. The GPU does not report how much of that "
            "it computes.",
            "Try a second worker on each GPU with --workers. If that serves no more, the GPU is "
            "the limit.",
        )
    if signs.gpu_busy < _FED * signs.worker_busy:
        return Bottleneck(
            "worker CPU",
            f"The GPU computes only {signs.gpu_busy:.0%} of the time, though {busy}: it waits "
            "for their own CPU.",
            "Send more rows in each request, or put several workers on each GPU with --workers. "
            "`ortserve inspect` says whether the model has CUDA graphs.",
        )
    return None
