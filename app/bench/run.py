"""One load test from start to finish, printed as it goes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import uvloop

from app.bench import inputs
from app.bench.ceiling import bare_rate
from app.bench.generator import NO_REPLY, Load, Measurement, http_request
from app.bench.target import Target, started
from app.errors import UserError
from app.machine.placement import plan
from app.metrics.ledger import STAGES
from app.models.catalogue import Catalogue
from app.settings import Settings
from workers.tensors import Tensors

# Latency is measured at this share of the capacity, unless a rate is given.
WORKING_LOAD = 0.7
WARM_UP_SECONDS = 1.0


@dataclass(frozen=True)
class Plan:
    target: str
    model: str | None
    input: Path | None
    route: str | None
    rows: int
    length: int
    binary: bool
    connections: int
    rate: float | None
    seconds: float
    api_key: str | None
    server: Settings

    @property
    def is_remote(self) -> bool:
        return self.target.startswith(("http://", "https://"))


def bench(test: Plan) -> None:
    with _target(test) as target:
        model = test.model or target.only_model()
        path = "/" + (test.route or f"v2/models/{quote(model, safe='')}/infer").lstrip("/")
        tensors, bodies = _bodies(test, target, model)
        try:
            target.request(path, bodies[0][0], headers=bodies[0][1])
        except UserError as error:
            raise UserError(
                f"{error}\nGive a request that the model accepts with --input."
            ) from None
        url = target.url + path
        requests = [http_request(url, body, headers | target.headers) for body, headers in bodies]
        uvloop.run(
            Load(url, requests).closed_loop(test.connections, min(WARM_UP_SECONDS, test.seconds))
        )

        full = uvloop.run(Load(url, requests).closed_loop(test.connections, test.seconds))
        status = target.status()
        _line(
            "Throughput",
            f"{full.rate:,.1f} requests/s on {test.connections} connections{_others(full)}",
        )
        if not full.answers:
            raise UserError("No request was answered.")
        steady = _latency(test, target, model, Load(url, requests), full, status is not None)
    _ceiling(test, model, tensors, full, status)
    if full.generator_is_the_limit():
        _line(
            "Bottleneck", "This load generator is the limit: the server may do more. Run several."
        )
    elif status:
        _line("Bottleneck", "{explanation} {advice}".format_map(status["bottleneck"]))
    if steady.generator_is_the_limit():
        _line("Caution", "The generator could not keep to the rate, so it adds to these latencies.")


@contextlib.contextmanager
def _target(test: Plan) -> Iterator[Target]:
    if test.is_remote:
        yield Target(test.target, test.api_key)
        return
    server = test.server
    arguments = ["--device", server.device, "--precision", server.precision]
    arguments += ["--workers", str(server.workers)] if server.workers else []
    with started([*arguments, "--", test.target]) as target:
        yield target


def _bodies(
    test: Plan, target: Target, model: str
) -> tuple[Tensors | None, list[tuple[bytes, dict[str, str]]]]:
    if test.input and test.input.suffix.lower() != ".npz":
        headers = {"Content-Type": "application/json"}
        return None, [(body, headers) for body in inputs.read_bodies(test.input)]
    if test.input:
        tensors = inputs.read_arrays(test.input)
    else:
        signature = target.json(f"/v2/models/{quote(model, safe='')}")["inputs"]
        tensors = inputs.from_signature(signature, test.rows, test.length)
    shapes = ", ".join(f"{name!r} {list(array.shape)}" for name, array in tensors.items())
    _line("Request", f"{shapes}, as {'binary tensors' if test.binary else 'JSON'}")
    return tensors, [inputs.encode(tensors, test.binary)]


def _latency(
    test: Plan, target: Target, model: str, load: Load, full: Measurement, has_stages: bool
) -> Measurement:
    rate = test.rate or WORKING_LOAD * full.rate
    before = target.stage_totals(model) if has_stages else {}
    steady = uvloop.run(load.open_loop(rate, test.seconds))
    percentiles = ", ".join(f"p{p:g} {steady.latency(p) * 1e3:,.2f}" for p in (50, 90, 99, 99.9))
    _line("Latency", f"{percentiles} ms, at {rate:,.1f} arrivals/s{_others(steady)}")
    if has_stages:
        spent = {key: total - before[key] for key, total in target.stage_totals(model).items()}
        requests = spent["requests"] or 1
        stages = ", ".join(f"{stage} {spent[stage] / requests * 1e3:,.3f}" for stage in STAGES)
        rows = spent["rows"] / (spent["batches"] or 1)
        _line("Time by stage", f"{stages} ms, in batches of {rows:.1f} rows")
    return steady


def _ceiling(
    test: Plan, model: str, tensors: Tensors | None, full: Measurement, status: Any
) -> None:
    if tensors is not None and not test.is_remote:
        server = test.server
        entry = Catalogue([test.target], server.precision).read(model)[-1]
        # A Triton config may reshape what clients send, so only the server can price those.
        if entry.recipe and not entry.triton:
            seats = plan(server.device, server.workers, None).workers
            bare = bare_rate(entry.recipe, seats, tensors, min(3.0, test.seconds))
            _line("Ceiling", f"{full.rate / bare:.1%} of the {bare:,.1f}/s of bare ONNX Runtime")
            return
    if status:
        _line(
            "Ceiling",
            f"{status['load']:.1%} of what the workers could do, by the server's own timings",
        )


def _others(measured: Measurement) -> str:
    others = [
        f"{count:,} got {'no reply' if status == NO_REPLY else status}"
        for status, count in sorted(measured.statuses.items())
        if status != 200 and count
    ]
    return f" ({', '.join(others)})" if others else ""


def _line(label: str, text: str) -> None:
    print(f"{label:<15}{text}", flush=True)
