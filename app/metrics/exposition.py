"""The counts as Prometheus metrics."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest, make_wsgi_app, start_http_server
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ortserve.app.machine import gpus
from ortserve.app.metrics import fleet, triton
from ortserve.app.metrics.families import counter, gauge, histogram
from ortserve.app.metrics.ledger import OUTCOMES, RESTART_REASONS, STAGES, ModelLedger, Moment

_LOAD = "Work offered, refusals included, over what the workers can do. Above 1, add replicas."


class _Families(Collector):
    def __init__(self, moment: Callable[[], Moment]) -> None:
        self._moment = moment

    def collect(self) -> Iterator[Metric]:
        moment = self._moment()
        yield from (*_requests(moment), *_queues(moment), *_workers(moment))
        yield from fleet.families(moment)
        on_gpus = any(worker.device != "cpu" for worker in moment.ledger.workers)
        usage = gpus.usage() if on_gpus else []
        yield from _gpus(usage)
        if moment.settings.triton_metrics:
            yield from triton.families(moment, usage)


def scrape(moment: Moment) -> bytes:
    return generate_latest(_Families(lambda: moment))


def serve_metrics(host: str, port: int, take: Callable[[], Coroutine[Any, Any, Moment]]) -> None:
    """Serve scrapes from a thread, on a port of their own and with no key.

    Health is there too, for probes that have no client certificate.
    """
    loop = asyncio.get_running_loop()

    def moment() -> Moment:
        return asyncio.run_coroutine_threadsafe(take(), loop).result(timeout=10)

    def answer(request: dict[str, Any], start: Any) -> Any:
        if not request["PATH_INFO"].startswith("/v2/health/"):
            return metrics(request, start)
        waiting = request["PATH_INFO"].endswith("/ready") and moment().ledger.problem
        start("503 Service Unavailable" if waiting else "200 OK", [])
        return [b""]

    registry = CollectorRegistry()
    registry.register(_Families(moment))
    metrics = make_wsgi_app(registry)
    server, _ = start_http_server(port, host, registry)
    server.set_app(answer)


_HISTOGRAMS: dict[str, tuple[str, Callable[[ModelLedger], object]]] = {
    "request_seconds": (
        "Time from a request's last byte to its answer.",
        lambda m: m.seconds["request"],
    ),
    "batch_rows": ("Rows in each batch.", lambda m: m.batch_rows),
    "padding_ratio": ("The share of each batch that is padding.", lambda m: m.padding),
    "prediction_ratio": (
        "Each batch's actual time over its predicted time.",
        lambda m: m.prediction,
    ),
}


def _requests(moment: Moment) -> Iterator[Metric]:
    by_name: defaultdict[str, list[ModelLedger]] = defaultdict(list)
    for (name, _), ledger in moment.ledger.models.items():
        by_name[name].append(ledger)
    models = by_name.items()
    ended = {
        (n, o): sum(v.outcomes[o] for v in versions) for n, versions in models for o in OUTCOMES
    }
    meaning = "Requests that have ended, by outcome."
    yield counter("ortserve_requests", meaning, ["model", "outcome"], ended)
    stages = {(n, s): [v.seconds[s] for v in versions] for n, versions in models for s in STAGES}
    meaning = "Time that answered requests spent in each stage."
    yield histogram("ortserve_stage_seconds", meaning, ["model", "stage"], stages)
    for metric, (meaning, select) in _HISTOGRAMS.items():
        parts = {name: list(map(select, versions)) for name, versions in models}
        yield histogram(f"ortserve_{metric}", meaning, ["model"], parts)
    yield from _tokens({n: versions for n, versions in models if any(v.tokens for v in versions)})


def _tokens(by_name: dict[str, list[ModelLedger]]) -> Iterator[Metric]:
    tokens = {name: sum(v.tokens for v in versions) for name, versions in by_name.items()}
    yield counter("ortserve_generated_tokens", "Tokens written.", ["model"], tokens)
    first = {name: [v.first_token for v in versions] for name, versions in by_name.items()}
    meaning = "Time from a sequence's arrival to its first token."
    yield histogram("ortserve_first_token_seconds", meaning, ["model"], first)
    between = {name: [v.between_tokens for v in versions] for name, versions in by_name.items()}
    meaning = "Time between a sequence's tokens."
    yield histogram("ortserve_between_tokens_seconds", meaning, ["model"], between)


def _queues(moment: Moment) -> Iterator[Metric]:
    by_name = defaultdict(list)
    for model in moment.models:
        by_name[model.entry.name].append(moment.queues[model.load_id])
    depths = {name: sum(q.depth for q in queues) for name, queues in by_name.items()}
    yield gauge("ortserve_queue_depth", "Requests waiting.", ["model"], depths)
    waits = {name: max(q.predicted_wait for q in queues) for name, queues in by_name.items()}
    meaning = "How long a request that arrives now would wait before it runs."
    yield gauge("ortserve_predicted_wait_seconds", meaning, ["model"], waits)
    yield gauge("ortserve_load", _LOAD, [], {(): moment.load})


def _workers(moment: Moment) -> Iterator[Metric]:
    labels = ["worker", "device"]
    workers = [((index, each.device), each) for index, each in enumerate(moment.ledger.workers)]
    ready = {key: worker.ready for key, worker in workers}
    yield gauge("ortserve_workers_ready", "1 for each worker that takes batches.", labels, ready)
    busy = {key: worker.busy_seconds for key, worker in workers}
    yield counter("ortserve_worker_busy_seconds", "Time spent running batches.", labels, busy)
    restarts = {(*key, why): w.restarts[why] for key, w in workers for why in RESTART_REASONS}
    meaning = "Worker processes replaced."
    yield counter("ortserve_worker_restarts", meaning, [*labels, "reason"], restarts)


def _gpus(usage: Sequence[gpus.GpuUsage]) -> Iterator[Metric]:
    shares = {gpu.index: gpu.utilization for gpu in usage}
    meaning = "The share of time in which a kernel ran."
    yield gauge("ortserve_gpu_utilization_ratio", meaning, ["gpu"], shares)
    used = {gpu.index: gpu.memory_used for gpu in usage}
    yield gauge("ortserve_gpu_memory_used_bytes", "Device memory in use.", ["gpu"], used)
