"""Triton's `nv_*` series, for dashboards and autoscalers that already exist."""

from collections.abc import Callable, Iterator, Sequence

import psutil
from prometheus_client.core import GaugeMetricFamily, Metric

from ortserve.app.machine.gpus import GpuUsage
from ortserve.app.metrics.families import gauge, untyped
from ortserve.app.metrics.ledger import ModelLedger, Moment

_LABELS = ["model", "version"]
_REASONS = {
    "REJECTED": ("refused", "expired"),
    "CANCELED": ("cancelled",),
    "BACKEND": ("failed",),
    "OTHER": ("invalid",),
}


def _microseconds(stage: str) -> Callable[[ModelLedger], float]:
    return lambda model: round(model.seconds[stage].sum * 1e6)


_COUNTERS: dict[str, tuple[str, Callable[[ModelLedger], float]]] = {
    "request_success": ("Requests answered.", lambda model: model.outcomes["ok"]),
    "count": ("Rows answered.", lambda model: model.rows),
    "exec_count": ("Batches run.", lambda model: model.batch_rows.count()),
    "request_duration_us": ("Time of answered requests.", _microseconds("request")),
    "queue_duration_us": ("Time spent waiting.", _microseconds("queue")),
    "compute_input_duration_us": ("Time spent decoding.", _microseconds("decode")),
    "compute_infer_duration_us": ("Time spent running.", _microseconds("run")),
    "compute_output_duration_us": ("Time spent encoding.", _microseconds("encode")),
}


def families(moment: Moment, usage: Sequence[GpuUsage]) -> Iterator[Metric]:
    models = moment.ledger.models.items()
    for name, (meaning, read) in _COUNTERS.items():
        yield untyped(f"nv_inference_{name}", meaning, _LABELS, {k: read(m) for k, m in models})
    failures = {
        (*key, reason): sum(model.outcomes[each] for each in outcomes)
        for key, model in models
        for reason, outcomes in _REASONS.items()
    }
    meaning = "Requests not answered."
    yield untyped("nv_inference_request_failure", meaning, [*_LABELS, "reason"], failures)
    pending = {
        (m.entry.name, m.entry.version): moment.queues[m.load_id].depth for m in moment.models
    }
    yield gauge("nv_inference_pending_request_count", "Requests waiting.", _LABELS, pending)
    yield from _machine(usage)


def _machine(usage: Sequence[GpuUsage]) -> Iterator[Metric]:
    memory = psutil.virtual_memory()
    busy = psutil.cpu_percent() / 100
    yield GaugeMetricFamily("nv_cpu_utilization", "The machine's CPU use, 0 to 1.", value=busy)
    yield GaugeMetricFamily("nv_cpu_memory_total_bytes", "The machine's memory.", memory.total)
    used = memory.total - memory.available
    yield GaugeMetricFamily("nv_cpu_memory_used_bytes", "The machine's memory in use.", used)
    for name, meaning, field in (
        ("utilization", "GPU use, 0 to 1.", "utilization"),
        ("power_usage", "Power in watts.", "power_watts"),
        ("memory_used_bytes", "Device memory in use.", "memory_used"),
        ("memory_total_bytes", "Device memory.", "memory_total"),
    ):
        values = {gpu.uuid: getattr(gpu, field) for gpu in usage}
        yield gauge(f"nv_gpu_{name}", meaning, ["gpu_uuid"], values)
