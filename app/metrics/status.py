"""The body of /status: the last few seconds, each worker and model, and the bottleneck."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import lru_cache
from itertools import pairwise
from statistics import fmean
from time import time
from typing import Any

from ortserve.app.machine import gpus
from ortserve.app.metrics.bottleneck import RecentErrors, Signs, diagnose
from ortserve.app.metrics.histogram import fine_quantile
from ortserve.app.metrics.ledger import (
    OUTCOMES,
    STAGES,
    Activity,
    ModelRow,
    Moment,
    Queue,
    Totals,
    shed,
)
from ortserve.workers.ipc.traits import DROPPED, Finding

# The workers' own account of the device counts if it covers this much of their busy time.
_LEAST_TIMED = 0.8
_WRONG = "The request is wrong"
_MEANINGS = {
    401: "The API key is missing or wrong",
    403: "The server's flags do not allow it",
    404: "No such model or route is served",
    408: "The upload stalled",
    413: "The request is too large",
    500: "The server or the model's own code failed",
    501: "The server does not support it",
    503: "The model or the server is unavailable",
}
_SEE_LOG = ". Each reply names its cause, as does the server's log."


def describe(moment: Moment, without_paths: Callable[[str], str]) -> dict[str, Any]:
    ledger, totals = moment.ledger, moment.ledger.totals()
    window = [a for a in ledger.recent if a.totals] or [Activity(moment.now, totals=totals)]
    before = window[0].totals or totals
    span = max(moment.now - window[0].started, 1e-3)

    def share(now: float, then: float) -> float:
        return min(1.0, max(0.0, now - then) / span)

    outcomes = sum((activity.outcomes for activity in window), Counter[str]())
    answered = max(1, outcomes["ok"])
    stages = {s: sum(a.stage_seconds[s] for a in window) / answered for s in STAGES}
    latency = sum((activity.latency for activity in window), Counter[int]())
    errors = _errors(window)
    busy = list(map(share, totals.worker_seconds, before.worker_seconds))
    ingress_cpu = {
        index: share(seconds, before.ingress_seconds.get(index, seconds))
        for index, seconds in totals.ingress_seconds.items()
    }
    devices = {worker.device for worker in ledger.workers} - {"cpu"}
    cards = [gpu for gpu in (gpus.usage() if devices else ()) if f"cuda:{gpu.index}" in devices]
    signs = Signs(
        requests_per_second=outcomes.total() / span,
        load=moment.load,
        shed_share=shed(outcomes) / max(1, outcomes.total()),
        worker_busy=sum(busy) / len(busy),
        padding_share=(totals.padding_seconds - before.padding_seconds) / (span * sum(busy) or 1),
        ingress_cpu=max(ingress_cpu.values(), default=0.0),
        scheduler_cpu=share(totals.scheduler_seconds, before.scheduler_seconds),
        queueing=stages["queue"] > stages["run"] / 2,
        on_gpus=bool(devices),
        gpu_busy=_gpu_busy(cards, len(devices), before, totals, span) if devices else None,
        peak_busy=_peak_busy(window),
        shedding=any(shed(activity.outcomes) for activity in window[-2:]),
        crowded=2 * sum(activity.crowded_out for activity in window) > shed(outcomes),
        waiting=sum(queue.depth for queue in moment.queues.values()),
        pending=any(queue.pending for queue in moment.queues.values()),
        error_share=sum(each.count for each in errors) / max(1, outcomes.total()),
        chief_errors=errors[0] if errors else None,
    )
    rows = totals.batch_rows
    batches = [now - then for now, then in zip(rows.counts, before.batch_rows.counts, strict=True)]
    return {
        "ready": ledger.problem is None,
        "problem": ledger.problem,
        "uptime_seconds": time() - ledger.started,
        "deadline_seconds": moment.settings.deadline,
        "load": moment.load,
        "bottleneck": diagnose(signs),
        "recent": {
            "seconds": span,
            "per_second": {outcome: outcomes[outcome] / span for outcome in OUTCOMES},
            "latency_seconds": {
                "p50": fine_quantile(latency, 0.5),
                "p99": fine_quantile(latency, 0.99),
            },
            "errors": errors,
            "stage_seconds": stages,
            "batch_rows": {
                "mean": (rows.sum - before.batch_rows.sum) / max(1, sum(batches)),
                "up_to": rows.bounds,
                "counts": batches,
            },
            "padding_ratio": signs.padding_share,
            "scheduler_cpu": signs.scheduler_cpu,
            "gpu_busy": signs.gpu_busy,
        },
        "gpus": [_gpu(card) for card in cards],
        "grpc": _grpc(moment, max(0, totals.grpc_calls - before.grpc_calls) / span),
        "generation": _generation(before, totals, span),
        "residency": _residency(moment),
        "workers": [
            {
                "device": w.device,
                "ready": w.ready,
                "busy": used,
                "restarts": w.restarts.total(),
                "models": w.models,
                "model_bytes": w.model_bytes if moment.settings.model_memory else None,
            }
            for w, used in zip(ledger.workers, busy, strict=True)
        ],
        "ingresses": [
            {"cpu": ingress_cpu[i], "connections": each.connections, "bytes_held": each.bytes_held}
            for i, each in sorted(ledger.ingresses.items())
        ],
        "models": [_model(moment, row, without_paths) for row in moment.rows],
    }


def _peak_busy(window: list[Activity]) -> float:
    marks = [(a.started, fmean(a.totals.worker_seconds)) for a in window if a.totals]
    return max(((b - a) / (end - start) for (start, a), (end, b) in pairwise(marks)), default=0.0)


def _errors(window: list[Activity]) -> list[RecentErrors]:
    """The most frequent first."""
    counts = sum((activity.errors for activity in window), Counter[tuple[str, int]]())
    return [
        RecentErrors(model or None, status, count, _MEANINGS.get(status, _WRONG) + _SEE_LOG)
        for (model, status), count in counts.most_common()
        # Overload, before the request's model was known.
        if status not in (429, 504)
    ]


def _gpu(card: gpus.GpuUsage) -> dict[str, Any]:
    return {key: value for key, value in asdict(card).items() if key != "uuid"}


def _grpc(moment: Moment, rate: float) -> dict[str, Any] | None:
    if not (port := moment.settings.grpc_port):
        return None
    open_requests = sum(each.grpc_open for each in moment.ledger.ingresses.values())
    return {"port": port, "unary_calls_per_second": rate, "open_requests": open_requests}


def _generation(before: Totals, now: Totals, span: float) -> dict[str, Any] | None:
    def mean(old: tuple[int, float], new: tuple[int, float]) -> float | None:
        return (new[1] - old[1]) / (new[0] - old[0]) if new[0] > old[0] else None

    if not now.tokens:
        return None
    return {
        "tokens": now.tokens,
        "tokens_per_second": (now.tokens - before.tokens) / span,
        "first_token_seconds": mean(before.first_tokens, now.first_tokens),
        "between_tokens_seconds": mean(before.later_tokens, now.later_tokens),
    }


def _residency(moment: Moment) -> dict[str, Any] | None:
    if not moment.settings.model_memory:
        return None
    names = moment.ledger.loads_by_name.values()
    return {
        "model_memory": moment.settings.model_memory,
        "loads": sum(each.seconds.count() for each in names),
        "load_seconds": sum(each.seconds.sum for each in names),
        "evictions": sum(each.evictions for each in names),
    }


def _gpu_busy(
    cards: list[gpus.GpuUsage], devices: int, before: Totals, now: Totals, span: float
) -> float | None:
    """By NVML; else, as on a MIG slice, by the times of the CUDA graphs that were replayed."""
    shares = [gpu.utilization for gpu in cards]
    if shares and None not in shares:
        return sum(filter(None, shares)) / len(shares)
    busy = sum(now.worker_seconds) - sum(before.worker_seconds)
    if now.device_timed_seconds - before.device_timed_seconds < _LEAST_TIMED * busy:
        return None
    return min(1.0, (sum(now.device_seconds) - sum(before.device_seconds)) / span / devices)


def _model(moment: Moment, row: ModelRow, clean: Callable[[str], str]) -> dict[str, Any]:
    entry, served = row.entry, row.served
    queue = moment.queues[served.load_id] if served else Queue(0, 0.0)
    ledger = moment.ledger.model(row.name, row.version)
    dropped = moment.ledger.dropped(served) if served else []
    report = tuple(dict.fromkeys((*served.traits.report, *dropped))) if served else ()
    return {
        "name": row.name,
        "version": row.version or None,
        "state": row.state,
        "reason": clean(row.reason) if row.reason else None,
        "load_id": served and served.load_id,
        "workers": row.workers,
        "traffic": entry and entry.traffic,
        "pinned": row.pinned,
        "task": entry and entry.task,
        "pipeline": entry and entry.owner,
        "requests": ledger.outcomes,
        "queue_seconds": ledger.seconds["queue"].sum,
        "queue_depth": queue.depth,
        "predicted_wait_seconds": queue.predicted_wait,
        "dropped_paths": sorted({line.answer for line in dropped}),
        "findings": _findings(report, clean),
    }


# An open page asks every second.
@lru_cache(maxsize=1024)
def _findings(report: tuple[Finding, ...], clean: Callable[[str], str]) -> list[Finding]:
    return [
        Finding(f.question, f.answer, clean(f.reason), f.warning or f.question == DROPPED)
        for f in report
    ]
