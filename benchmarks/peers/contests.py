"""One workload on every server in turn, a few rounds, and the medians."""

import contextlib
import gc
import itertools
import os
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import uvloop

from benchmarks import workloads
from benchmarks.bare import Bare
from benchmarks.peers.contenders import ASYNC_FASTAPI, ECHO, FASTAPI, OURS, batching_peers, start
from ortserve.app.bench.generator import LoadPattern

BARE = "Bare ONNX Runtime, one core, best batch"
BARE_SINGLY = "Bare ONNX Runtime, one core, one at a time"
# After this many rounds, a peer's setting that trails the best peer by this factor in every figure
# is measured no further. The time goes to the close ones, whose ratios are the noisiest.
SCREENING_ROUNDS, TRAILING = 2, 1.2
OPEN_LOOP_ROUNDS = 3


@dataclass(frozen=True)
class Contest:
    workload: Callable[[], workloads.Workload]
    contenders: list
    connections: int
    # Requests in a turn, so that every server does the same work; None for a fixed time.
    requests: int | None
    # The server gets one core, and the load generator the others.
    one_core: bool
    # Further closed loops, by their number of connections.
    also: tuple[int, ...] = ()
    # Open loops, as shares of ortserve's closed-loop rate.
    arrivals: tuple[float, ...] = ()


_CORES = len(os.sched_getaffinity(0))
_TEXT = [OURS, FASTAPI, ASYNC_FASTAPI]
CONTESTS = {
    "tiny": Contest(
        workloads.tiny,
        _TEXT + batching_peers(1, 32) + batching_peers(32, workers=_CORES),
        64,
        None,
        False,
        (1, 640),
        (0.02, 0.05, 0.15, 0.3, 0.6),
    ),
    "pooled": Contest(
        lambda: workloads.minilm(pooled=True),
        _TEXT + batching_peers(1, 4, 32),
        *(32, 256, True, (), (0.3, 0.6, 0.75, 0.9)),
    ),
    "json": Contest(
        lambda: workloads.minilm(pooled=False), _TEXT + batching_peers(1, 4), 32, 128, True
    ),
    "resnet": Contest(workloads.resnet, [OURS, FASTAPI, *batching_peers(1, 8)], 8, 16, True),
    "large": Contest(
        workloads.identity, [OURS, ECHO, FASTAPI, *batching_peers(1, workers=_CORES)], 2, 10, False
    ),
}


@dataclass
class Outcome:
    title: str
    # By server: the median of each figure.
    figures: dict[str, dict[str, float]]
    # By server: (answers a second, p99 in ms) under open-loop arrivals.
    curves: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    # Open-loop points at which a request failed.
    unplotted: list[str] = field(default_factory=list)


def hold(contest, rounds, seconds, only=None):
    workload, allowed = contest.workload(), sorted(os.sched_getaffinity(0))
    cores = allowed[:1] if contest.one_core else allowed
    samples, servers, skipped = defaultdict(lambda: defaultdict(list)), [], {}
    with contextlib.ExitStack() as stack:
        for contender in contest.contenders:
            if only and contender != OURS and not any(word in contender.name for word in only):
                continue
            try:
                servers.append(stack.enter_context(start(contender, workload, cores)))
            except (RuntimeError, subprocess.CalledProcessError) as error:
                if contender == OURS:
                    raise
                skipped[contender.name] = " ".join(str(error).split())
        bare = Bare(workload, cores[:1])
        best_size = bare.best_size()
        stack.callback(os.sched_setaffinity, 0, allowed)
        os.sched_setaffinity(0, allowed[1:] if contest.one_core and allowed[1:] else allowed)
        # A collection in the load generator would pass for a server's stall.
        gc.freeze()
        racing = servers
        for round in range(rounds):
            if round == SCREENING_ROUNDS:
                racing = _still_racing(servers, _medians(samples))
            for name, size in ((BARE, best_size), (BARE_SINGLY, 1)):
                rate, cpu = bare.measure(size, seconds)
                samples[name]["rate"].append(rate)
                samples[name]["cpu"].append(cpu)
            for server in racing:
                with server.turn():
                    for figure, value in _turn(contest, workload, server, seconds).items():
                        samples[server.contender.name][figure].append(value)
        figures = _medians(samples)
        # The search for the best batch is brief, and so may have been misled.
        figures[BARE] = max(figures[BARE], figures[BARE_SINGLY], key=lambda own: own["rate"])
        curves, unplotted = _curves(contest, workload, servers, figures, seconds)
    return Outcome(workload.title, figures, curves, skipped, unplotted)


def _medians(samples):
    return {
        name: {figure: statistics.median(values) for figure, values in own.items()}
        for name, own in samples.items()
    }


def _still_racing(servers, figures):
    def costs(server):
        own = figures[server.contender.name]
        return np.array([1 / own["rate"], own["cpu"], own.get("p50 alone", np.inf)])

    peers = [server for server in servers if server.contender not in (OURS, ECHO)]
    best = np.min([costs(peer) for peer in peers] or [np.inf], axis=0)
    return [
        server
        for server in servers
        if server.contender in (OURS, ECHO, FASTAPI) or any(costs(server) < TRAILING * best)
    ]


def _turn(contest, workload, server, seconds):
    requests = workload.requests(server.url, server.contender.wrap)

    def measure(connections, *limits):
        before = server.cpu_seconds()
        measured = uvloop.run(LoadPattern(server.url, requests).closed_loop(connections, *limits))
        count = len(measured.answers)
        if count != measured.statuses.total():
            raise RuntimeError(f"{server.contender.name} failed requests: {measured.statuses}")
        after = server.cpu_seconds()
        return measured, (sum(after) - sum(before)) / count, (after[0] - before[0]) / count

    limits = (120, contest.requests) if contest.requests else (seconds,)
    measured, cpu, parent_cpu = measure(contest.connections, *limits)
    figures = {
        "rate": measured.rate,
        "cpu": cpu,
        "parent cpu": parent_cpu,
        "p50": measured.latency(50),
    }
    if 1 in contest.also:
        figures["p50 alone"] = measure(1, seconds / 2)[0].latency(50)
    if 640 in contest.also and server.contender == OURS:
        figures["cpu at 640"] = measure(640, seconds)[1]
    return figures


def _curves(contest, workload, servers, figures, seconds):
    """Each kind of server at its best setting, up to the rate that it can keep."""
    best = {}
    for server in sorted(servers, key=lambda server: figures[server.contender.name]["rate"]):
        best[server.contender.environment] = server
    runs = defaultdict(list)
    for share, seed in itertools.product(contest.arrivals, range(OPEN_LOOP_ROUNDS)):
        rate = share * figures[OURS.name]["rate"]
        for server in best.values():
            if rate < figures[server.contender.name]["rate"]:
                load = LoadPattern(server.url, workload.requests(server.url, server.contender.wrap))
                # A slow model needs longer to show a tail.
                duration = seconds * (1.5 if contest.requests else 0.5)
                with server.turn():
                    measured = uvloop.run(load.open_loop(rate, duration, seed))
                runs[server.contender.name, rate].append(measured)
    curves, unplotted = defaultdict(list), []
    for (name, offered), measured in runs.items():
        if all(len(each.answers) == each.statuses.total() for each in measured):
            latencies = [took for each in measured for _, _, took in each.answers]
            rate = len(latencies) / sum(each.seconds for each in measured)
            curves[name].append((rate, np.percentile(latencies, 99) * 1e3))
        else:
            unplotted.append(f"{name} at {offered:.0f} a second")
    return dict(curves), unplotted
