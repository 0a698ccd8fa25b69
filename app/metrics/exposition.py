"""The counts as Prometheus metrics."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest, make_wsgi_app, start_http_server
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from ortserve.app.machine import gpus
from ortserve.app.metrics import fleet, triton
from ortserve.app.metrics.families import add_histogram
from ortserve.app.metrics.histogram import Histogram
from ortserve.app.metrics.ledger import OUTCOMES, RESTART_REASONS, STAGES, ModelLedger, Moment


class Scrape(Collector):
    def __init__(self, families: Sequence[Metric]) -> None:
        self._families = families

    def collect(self) -> Sequence[Metric]:
        return self._families

    def text(self) -> bytes:
        return generate_latest(self)


def scrape(moment: Moment) -> Scrape:
    families = [*_requests(moment), *_queues(moment), *_workers(moment), *fleet.families(moment)]
    on_gpus = any(worker.device != "cpu" for worker in moment.ledger.workers)
    usage = gpus.usage() if on_gpus else []
    families += _gpus(usage)
    if moment.settings.triton_metrics:
        families += triton.families(moment, usage)
    return Scrape(families)


def serve_metrics(host: str, port: int, take: Callable[[], Coroutine[Any, Any, Moment]]) -> None:
    """Serve scrapes from a thread, on a port of their own and with no key.

    Health is there too, for probes that have no client certificate.
    """
    loop = asyncio.get_running_loop()

    class Live(Collector):
        def collect(self) -> Sequence[Metric]:
            return scrape(moment()).collect()

    def moment() -> Moment:
        return asyncio.run_coroutine_threadsafe(take(), loop).result(timeout=10)

    def answer(request: dict[str, Any], start: Any) -> Any:
        if not request["PATH_INFO"].startswith("/v2/health/"):
            return metrics(request, start)
        waiting = request["PATH_INFO"].endswith("/ready") and moment().ledger.problem
        start("503 Service Unavailable" if waiting else "200 OK", [])
        return [b""]

    registry = CollectorRegistry()
    registry.register(Live())
    metrics = make_wsgi_app(registry)
    server, _ = start_http_server(port, host, registry)
    server.set_app(answer)


def _requests(moment: Moment) -> Iterator[Metric]:
    by_name: defaultdict[str, list[ModelLedger]] = defaultdict(list)
    for (name, _), ledger in moment.ledger.models.items():
        by_name[name].append(ledger)

    requests = CounterMetricFamily(
        "ortserve_requests", "Requests that have ended, by outcome.", labels=["model", "outcome"]
    )
    stages = HistogramMetricFamily(
        "ortserve_stage_seconds",
        "Time that answered requests spent in each stage.",
        labels=["model", "stage"],
    )
    for name, versions in by_name.items():
        for outcome in OUTCOMES:
            requests.add_metric([name, outcome], sum(v.outcomes[outcome] for v in versions))
        for stage in STAGES:
            add_histogram(stages, [name, stage], [v.seconds[stage] for v in versions])
    yield from (requests, stages)

    histograms: list[tuple[str, str, Callable[[ModelLedger], Histogram]]] = [
        (
            "request_seconds",
            "Time from a request's last byte to its answer.",
            lambda m: m.seconds["request"],
        ),
        ("batch_rows", "Rows in each batch.", lambda m: m.batch_rows),
        ("padding_ratio", "The share of each batch that is padding.", lambda m: m.padding),
        (
            "prediction_ratio",
            "Each batch's actual time over its predicted time.",
            lambda m: m.prediction,
        ),
    ]
    for metric, meaning, select in histograms:
        family = HistogramMetricFamily(f"ortserve_{metric}", meaning, labels=["model"])
        for name, versions in by_name.items():
            add_histogram(family, [name], [select(version) for version in versions])
        yield family
    yield from _tokens({n: some for n, some in by_name.items() if any(v.tokens for v in some)})


def _tokens(by_name: dict[str, list[ModelLedger]]) -> Iterator[Metric]:
    tokens = CounterMetricFamily("ortserve_generated_tokens", "Tokens written.", labels=["model"])
    first = HistogramMetricFamily(
        "ortserve_first_token_seconds",
        "Time from a sequence's arrival to its first token.",
        labels=["model"],
    )
    between = HistogramMetricFamily(
        "ortserve_between_tokens_seconds", "Time between a sequence's tokens.", labels=["model"]
    )
    for name, versions in by_name.items():
        tokens.add_metric([name], sum(version.tokens for version in versions))
        add_histogram(first, [name], [version.first_token for version in versions])
        add_histogram(between, [name], [version.between_tokens for version in versions])
    yield from (tokens, first, between)


def _queues(moment: Moment) -> Iterator[Metric]:
    depth = GaugeMetricFamily("ortserve_queue_depth", "Requests waiting.", labels=["model"])
    wait = GaugeMetricFamily(
        "ortserve_predicted_wait_seconds",
        "How long a request that arrives now would wait before it runs.",
        labels=["model"],
    )
    by_name = defaultdict(list)
    for model in moment.models:
        by_name[model.entry.name].append(moment.queues[model.load_id])
    for name, queues in by_name.items():
        depth.add_metric([name], sum(queue.depth for queue in queues))
        wait.add_metric([name], max(queue.predicted_wait for queue in queues))
    yield from (depth, wait)
    yield GaugeMetricFamily(
        "ortserve_load",
        "Work offered, refusals included, over what the workers can do. Above 1, add replicas.",
        value=moment.load,
    )


def _workers(moment: Moment) -> Iterator[Metric]:
    labels = ["worker", "device"]
    ready = GaugeMetricFamily(
        "ortserve_workers_ready", "1 for each worker that takes batches.", labels=labels
    )
    busy = CounterMetricFamily(
        "ortserve_worker_busy_seconds", "Time spent running batches.", labels=labels
    )
    restarts = CounterMetricFamily(
        "ortserve_worker_restarts", "Worker processes replaced.", labels=[*labels, "reason"]
    )
    for index, worker in enumerate(moment.ledger.workers):
        which = [str(index), worker.device]
        ready.add_metric(which, worker.ready)
        busy.add_metric(which, worker.busy_seconds)
        for reason in RESTART_REASONS:
            restarts.add_metric([*which, reason], worker.restarts[reason])
    yield from (ready, busy, restarts)


def _gpus(usage: Sequence[gpus.GpuUsage]) -> Iterator[Metric]:
    utilization = GaugeMetricFamily(
        "ortserve_gpu_utilization_ratio", "The share of time in which a kernel ran.", labels=["gpu"]
    )
    memory = GaugeMetricFamily(
        "ortserve_gpu_memory_used_bytes", "Device memory in use.", labels=["gpu"]
    )
    for gpu in usage:
        if gpu.utilization is not None:
            utilization.add_metric([str(gpu.index)], gpu.utilization)
        if gpu.memory_used is not None:
            memory.add_metric([str(gpu.index)], gpu.memory_used)
    yield from (utilization, memory)
