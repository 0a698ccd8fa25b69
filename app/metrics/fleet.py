"""Metrics of versions, loads, evictions and priorities."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from ortserve.app.metrics.families import add_histogram
from ortserve.app.metrics.ledger import OUTCOMES, Moment


def families(moment: Moment) -> list[Metric]:
    return [
        *_versions(moment),
        *_loads(moment),
        *_memory(moment),
        _priorities(moment),
        _dropped(moment),
    ]


def _dropped(moment: Moment) -> Metric:
    family = GaugeMetricFamily(
        "ortserve_dropped_paths",
        "Checks that a tuned path has failed, so that a plainer one serves in its place.",
        labels=["model", "version", "path"],
    )
    for served in filter(None, (row.served for row in moment.rows)):
        for path, count in Counter(line.answer for line in moment.ledger.dropped(served)).items():
            family.add_metric([served.entry.name, served.entry.version, path], count)
    return family


def _versions(moment: Moment) -> Iterator[Metric]:
    labels = ["model", "version"]
    requests = CounterMetricFamily(
        "ortserve_version_requests",
        "Requests that have ended, by version and outcome.",
        labels=[*labels, "outcome"],
    )
    seconds = HistogramMetricFamily(
        "ortserve_version_request_seconds",
        "Time from a request's last byte to its answer, by version.",
        labels=labels,
    )
    for key, ledger in moment.ledger.models.items():
        add_histogram(seconds, [*key], [ledger.seconds["request"]])
        for outcome in OUTCOMES:
            requests.add_metric([*key, outcome], ledger.outcomes[outcome])
    traffic = GaugeMetricFamily(
        "ortserve_version_traffic_ratio",
        "The version's share of the requests that name none, where model.yaml gives one.",
        labels=labels,
    )
    workers = GaugeMetricFamily(
        "ortserve_version_workers", "Workers that hold the version.", labels=labels
    )
    for row in moment.rows:
        if row.entry and row.entry.traffic is not None:
            traffic.add_metric([row.name, row.version], row.entry.traffic)
        if row.served and row.served.entry.load_spec:
            workers.add_metric([row.name, row.version], row.workers)
    yield from (requests, seconds, traffic, workers)


def _loads(moment: Moment) -> Iterator[Metric]:
    seconds = HistogramMetricFamily(
        "ortserve_model_load_seconds", "Time of each load onto a worker.", labels=["model"]
    )
    failures = CounterMetricFamily(
        "ortserve_model_load_failures", "Loads and reloads that failed.", labels=["model"]
    )
    evictions = CounterMetricFamily(
        "ortserve_model_evictions", "Copies evicted to make room.", labels=["model"]
    )
    for name, loads in moment.ledger.loads_by_name.items():
        add_histogram(seconds, [name], [loads.seconds])
        failures.add_metric([name], loads.failures)
        evictions.add_metric([name], loads.evictions)
    failed = GaugeMetricFamily(
        "ortserve_model_failed", "1 if its last load or reload failed.", labels=["model"]
    )
    broken = {row.name for row in moment.rows if row.reason and row.state != "unloaded"}
    for name in dict.fromkeys(row.name for row in moment.rows):
        failed.add_metric([name], name in broken)
    yield from (seconds, failures, evictions, failed)


def _memory(moment: Moment) -> Iterator[Metric]:
    held = GaugeMetricFamily(
        "ortserve_worker_model_bytes",
        "Memory that the worker's models take, under --model-memory.",
        labels=["worker", "device"],
    )
    limit = GaugeMetricFamily("ortserve_model_memory_bytes", "--model-memory, if it is given.")
    if moment.settings.model_memory:
        limit.add_metric([], moment.settings.model_memory)
        for index, worker in enumerate(moment.ledger.workers):
            held.add_metric([str(index), worker.device], worker.model_bytes)
    yield from (held, limit)


def _priorities(moment: Moment) -> Metric:
    family = CounterMetricFamily(
        "ortserve_priority_requests",
        "Requests that have ended, by whether they were more or less urgent than the default.",
        labels=["priority", "outcome"],
    )
    ledger, rest = moment.ledger, Counter[str]()
    for model in ledger.models.values():
        rest.update(model.outcomes)
    for outcomes in ledger.by_priority.values():
        rest.subtract(outcomes)
    for kind, outcomes in (*ledger.by_priority.items(), ("default", rest)):
        for outcome in OUTCOMES:
            family.add_metric([kind, outcome], outcomes[outcome])
    return family
