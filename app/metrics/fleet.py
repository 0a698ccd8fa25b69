"""Metrics of versions, loads, evictions and priorities."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import Metric

from ortserve.app.metrics.families import counter, gauge, histogram
from ortserve.app.metrics.ledger import OUTCOMES, Moment

_VERSION = ["model", "version"]


def families(moment: Moment) -> Iterator[Metric]:
    for some in (_versions, _loads, _memory, _priorities, _dropped):
        yield from some(moment)


def _dropped(moment: Moment) -> Iterator[Metric]:
    counts = Counter(
        (served.entry.name, served.entry.version, line.answer)
        for served in filter(None, (row.served for row in moment.rows))
        for line in moment.ledger.dropped(served)
    )
    meaning = "Checks that a tuned path has failed, so that a plainer one serves in its place."
    yield gauge("ortserve_dropped_paths", meaning, [*_VERSION, "path"], counts)


def _versions(moment: Moment) -> Iterator[Metric]:
    models, rows = moment.ledger.models.items(), moment.rows
    ended = {(*key, each): model.outcomes[each] for key, model in models for each in OUTCOMES}
    meaning = "Requests that have ended, by version and outcome."
    yield counter("ortserve_version_requests", meaning, [*_VERSION, "outcome"], ended)
    seconds = {key: [model.seconds["request"]] for key, model in models}
    meaning = "Time from a request's last byte to its answer, by version."
    yield histogram("ortserve_version_request_seconds", meaning, _VERSION, seconds)
    shares = {(row.name, row.version): row.entry.traffic for row in rows if row.entry}
    meaning = "The version's share of the requests that name none, where model.yaml gives one."
    yield gauge("ortserve_version_traffic_ratio", meaning, _VERSION, shares)
    held = {(r.name, r.version): r.workers for r in rows if r.served and r.served.entry.load_spec}
    yield gauge("ortserve_version_workers", "Workers that hold the version.", _VERSION, held)


def _loads(moment: Moment) -> Iterator[Metric]:
    loads, labels = moment.ledger.loads_by_name.items(), ["model"]
    seconds = {name: [each.seconds] for name, each in loads}
    meaning = "Time of each load onto a worker."
    yield histogram("ortserve_model_load_seconds", meaning, labels, seconds)
    failures = {name: each.failures for name, each in loads}
    meaning = "Loads and reloads that failed."
    yield counter("ortserve_model_load_failures", meaning, labels, failures)
    evictions = {name: each.evictions for name, each in loads}
    yield counter("ortserve_model_evictions", "Copies evicted to make room.", labels, evictions)
    broken = {row.name for row in moment.rows if row.reason and row.state != "unloaded"}
    failed = {row.name: row.name in broken for row in moment.rows}
    yield gauge("ortserve_model_failed", "1 if its last load or reload failed.", labels, failed)


def _memory(moment: Moment) -> Iterator[Metric]:
    limit = moment.settings.model_memory
    held = {(n, w.device): w.model_bytes for n, w in enumerate(moment.ledger.workers) if limit}
    meaning = "Memory that the worker's models take, under --model-memory."
    yield gauge("ortserve_worker_model_bytes", meaning, ["worker", "device"], held)
    yield gauge("ortserve_model_memory_bytes", "--model-memory, if it is given.", [], {(): limit})


def _priorities(moment: Moment) -> Iterator[Metric]:
    ledger, rest = moment.ledger, Counter[str]()
    for model in ledger.models.values():
        rest.update(model.outcomes)
    for outcomes in ledger.by_priority.values():
        rest.subtract(outcomes)
    kinds = (*ledger.by_priority.items(), ("default", rest))
    ended = {(kind, each): outcomes[each] for kind, outcomes in kinds for each in OUTCOMES}
    meaning = "Requests that have ended, by whether they were more or less urgent than the default."
    yield counter("ortserve_priority_requests", meaning, ["priority", "outcome"], ended)
