"""One load test from start to finish, printed as it goes."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import psutil
import uvloop

from ortserve.app.bench import inputs
from ortserve.app.bench.generator import NO_REPLY, LoadPattern, Measurement, http_request
from ortserve.app.bench.target import Target
from ortserve.app.catalogue import Catalogue
from ortserve.app.errors import UserError
from ortserve.app.machine.placement import Seat, plan
from ortserve.app.metrics.ledger import RECENT_SECONDS, STAGES
from ortserve.app.settings import Settings
from ortserve.launch import StartError, serve
from ortserve.workers.ipc import errands
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.tensors import Tensors

# Latency is measured at this share of the capacity, unless a rate is given.
WORKING_LOAD = 0.7
WARM_UP_SECONDS = 1.0

_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
_ROUTE = re.compile(
    r"(?P<server>https?://.+?)(?P<route>"
    r"/v2/models/(?P<name>[^/]+)(?:/versions/[^/]+)?(?P<verb>/infer)?"
    r"|/v1/models/(?P<row_name>[^/]+)(?:/versions/[^/]+)?:predict"
    r"|/v1/(?:embeddings|rerank))/?"
)


@dataclass(frozen=True, kw_only=True)
class BenchPlan:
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


def bench(test: BenchPlan) -> None:
    test = _with_route_from_url(test)
    with _target(test) as target:
        model = test.model or target.only_model()
        tensors, bodies = _bodies(test, target, model)
        path = _path(test, model, bodies[0][0])
        try:
            target.request(path, bodies[0][0], headers=bodies[0][1])
        except UserError as error:
            raise UserError(
                f"{error}\nGive a request that the model accepts with --input."
            ) from None
        url = target.url + path
        requests = [http_request(url, body, headers | target.headers) for body, headers in bodies]
        warm_up = uvloop.run(
            LoadPattern(url, requests).closed_loop(
                test.connections, min(WARM_UP_SECONDS, test.seconds)
            )
        )

        # Starts the span that the next call measures.
        _idle_cores()
        full = uvloop.run(LoadPattern(url, requests).closed_loop(test.connections, test.seconds))
        crowded = urlsplit(url).hostname in _THIS_MACHINE and _idle_cores() < 0.2
        status = target.status()
        _line(
            "Throughput",
            f"{full.rate:,.1f} requests/s on {test.connections} connections{_others(full)}",
        )
        if not full.answers:
            raise UserError("No request was answered.")
        steady = _latency(test, target, model, LoadPattern(url, requests), full, status is not None)
    _ceiling(test, model, tensors, full, status)
    if verdict := bottleneck(full, status, crowded):
        _line("Bottleneck", verdict)
    if status and warm_up.seconds + full.seconds < 0.8 * status["recent"]["seconds"]:
        _line(
            "Caution", f"The server's view of its load spans {RECENT_SECONDS} s. Test for longer."
        )
    if steady.generator_is_the_limit():
        _line("Caution", "The generator could not keep to the rate, so it adds to these latencies.")


def bottleneck(full: Measurement, status: Any, crowded: bool) -> str | None:
    """`crowded` says that the server is on this machine, and that no core was idle."""
    if full.generator_is_the_limit():
        return "This load generator is the limit: the server may do more. Run several."
    if not status:
        return None
    # The server sees only its own processes wait, and would ask for more clients.
    if crowded and status["bottleneck"]["name"] in ("idle", "too few clients"):
        return (
            f"This machine's cores are all busy, and the generator takes {full.cpu_share:.0%} of "
            "one. Stop other programs, or run the generator on another machine."
        )
    return "{explanation} {advice}".format_map(status["bottleneck"])


def _idle_cores() -> float:
    """How many of the cores that this process may use were idle, since the last call."""
    busy = psutil.cpu_percent(percpu=True)
    allowed = os.sched_getaffinity(0) if sys.platform == "linux" else range(len(busy))
    return sum(1 - share / 100 for core, share in enumerate(busy) if core in allowed)


def _with_route_from_url(test: BenchPlan) -> BenchPlan:
    """A URL may be the one that clients post to, or a model's."""
    if not (parts := _ROUTE.fullmatch(test.target)):
        return test
    route = parts["route"] + ("/infer" if parts["name"] and not parts["verb"] else "")
    named = parts["name"] or parts["row_name"]
    model = test.model or (unquote(named) if named else None)
    return replace(test, target=parts["server"], model=model, route=test.route or route)


def _path(test: BenchPlan, model: str, body: bytes) -> str:
    if test.route:
        return "/" + test.route.lstrip("/")
    name = quote(model, safe="")
    if test.input and test.input.suffix.lower() != ".npz":
        document = json.loads(body)
        if isinstance(document, dict) and "instances" in document:
            return f"/v1/models/{name}:predict"
    return f"/v2/models/{name}/infer"


@contextlib.contextmanager
def _target(test: BenchPlan) -> Iterator[Target]:
    if test.is_remote:
        yield Target(test.target, test.api_key)
        return
    if re.fullmatch(r"[\w.-]+:\d+(/.*)?", test.target) and not Path(test.target).exists():
        raise UserError(f"For a running server, write http://{test.target}")
    server = test.server
    flags: Any = {"device": server.device, "precision": server.precision, "workers": server.workers}
    try:
        with serve(test.target, **flags) as running:
            yield Target(running.url, None)
    except StartError:
        raise UserError("The server did not start.") from None


def _bodies(
    test: BenchPlan, target: Target, model: str
) -> tuple[Tensors | None, list[tuple[bytes, dict[str, str]]]]:
    if test.input and test.input.suffix.lower() != ".npz":
        headers = {"Content-Type": "application/json"}
        return None, [(body, headers) for body in inputs.read_bodies(test.input)]
    if test.route and not test.route.endswith("/infer"):
        raise UserError(f"{test.route} takes no tensors. Give a file of JSON bodies with --input.")
    if test.input:
        tensors = inputs.read_arrays(test.input)
    else:
        signature = target.json(f"/v2/models/{quote(model, safe='')}")["inputs"]
        tensors = inputs.from_signature(signature, test.rows, test.length)
    shapes = ", ".join(f"{name!r} {list(array.shape)}" for name, array in tensors.items())
    _line("Request", f"{shapes}, as {'binary tensors' if test.binary else 'JSON'}")
    return tensors, [inputs.encode(tensors, test.binary)]


def _latency(
    test: BenchPlan,
    target: Target,
    model: str,
    load: LoadPattern,
    full: Measurement,
    has_stages: bool,
) -> Measurement:
    rate = test.rate or WORKING_LOAD * full.rate
    before = target.stage_totals(model) if has_stages else {}
    steady = uvloop.run(load.open_loop(rate, test.seconds))
    _line("Latency", f"{percentiles(steady)}, at {rate:,.1f} arrivals/s{_others(steady)}")
    if has_stages and steady.answers:
        spent = {key: total - before[key] for key, total in target.stage_totals(model).items()}
        requests = spent["requests"] or 1
        stages = ", ".join(f"{stage} {spent[stage] / requests * 1e3:,.3f}" for stage in STAGES)
        rows = spent["rows"] / (spent["batches"] or 1)
        _line("Time by stage", f"{stages} ms, in batches of {rows:.1f} rows")
    return steady


def percentiles(steady: Measurement) -> str:
    """Only those that the number of answers can tell."""
    if not (count := len(steady.answers)):
        return "no answers"
    known = [50, *(p for p, least in ((90, 10), (99, 100), (99.9, 1000)) if count >= least)]
    figures = ", ".join(f"p{p:g} {steady.latency(p) * 1e3:,.2f}" for p in known)
    return f"{figures} ms over {count:,} answers"


def _ceiling(
    test: BenchPlan, model: str, tensors: Tensors | None, full: Measurement, status: Any
) -> None:
    if tensors is not None and not test.is_remote:
        server = test.server
        catalogue = Catalogue([test.target], server.precision)
        entry = catalogue.read(model)[-1]
        # A Triton config may reshape what clients send, so only the server can price those.
        if entry.load_spec and not entry.triton:
            generates = catalogue.has_language_models()
            seats = plan(server.device, server.workers, None, generates=generates).workers
            bare = _bare_rate(entry.load_spec, seats, tensors, min(3.0, test.seconds))
            share = f"{full.rate / bare:.1%}" if full.rate > bare / 1000 else "Under 0.1%"
            _line("Ceiling", f"{share} of the {bare:,.1f}/s of bare ONNX Runtime")
            return
    if status:
        _line(
            "Ceiling",
            f"{status['load']:.1%} of what the workers could do, by the server's own timings",
        )


def _bare_rate(
    load_spec: LoadSpec, seats: Sequence[Seat], request: Tensors, seconds: float
) -> float:
    """With no server, on the devices and cores that its workers get, all running at once."""
    with contextlib.ExitStack() as stack:
        pipes = []
        for seat in seats:
            task = load_spec, seat.device != "cpu", seat.cores, seat.threads, request, seconds
            errand = errands.begin("bare_rate", *task, environment=seat.environment)
            pipes.append(stack.enter_context(errand))
        for pipe in pipes:
            errands.answer(pipe)
        for pipe in pipes:
            pipe.send("go")
        return float(sum(map(errands.answer, pipes)))


def _others(measured: Measurement) -> str:
    others = [
        f"{count:,} got {'no reply' if status == NO_REPLY else status}"
        for status, count in sorted(measured.statuses.items())
        if status != 200 and count
    ]
    return f" ({', '.join(others)})" if others else ""


def _line(label: str, text: str) -> None:
    print(f"{label:<15}{text}", flush=True)
