"""ortserve against bare ONNX Runtime and against itself, on the first two cores.

python -m benchmarks.server [start | scaling | overload | reloads | many | limits | memory]...

Each prints its figures beside their targets. `memory` takes ten minutes, and runs only if named.
"""

import gzip
import os
import statistics
import sys
import tempfile
import threading
import time
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import uvloop

from benchmarks import workloads
from benchmarks.bare import Bare
from benchmarks.hardware import describe
from benchmarks.workloads import INFER
from ortserve.app.bench.generator import LoadPattern
from ortserve.app.machine.limits import raise_descriptor_limit
from tests.conformance import test_operators as operators
from tests.graphs import build, constant, node, save, tensor
from tests.serving import MINILM, serving
from tests.traps import metric

CORES = sorted(os.sched_getaffinity(0))[:2]
DEADLINE = 0.2
PATIENT = {"X-Deadline-Ms": "30000"}


def serve(*arguments, cores=CORES):
    """With no flags but those given."""
    pinned = ["taskset", "--cpu-list", ",".join(map(str, cores))]
    return serving(*arguments, prefix=pinned, env={"ORTSERVE_WORKERS": ""})


def tree(server):
    parent = psutil.Process(server.process.pid)
    return [parent, *parent.children()]


def mebibytes(server):
    return sum(process.memory_info().rss for process in tree(server)) / 2**20


def load_on(server, workload, **headers):
    return LoadPattern(server.url + INFER, workload.requests(server.url + INFER, **headers))


def rate_of(server, workload, seconds=4, connections=16):
    measured = uvloop.run(load_on(server, workload).closed_loop(connections, seconds))
    assert set(+measured.statuses) == {200}, measured.statuses
    return measured.rate


def start():
    workloads.minilm(pooled=False)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ORTSERVE_CACHE"] = cache
        started = time.monotonic()
        with serve(MINILM) as server:
            print(f"Downloaded MiniLM is ready in {time.monotonic() - started:.1f} s (target: 10)")
            before = sum(sum(process.cpu_times()[:2]) for process in tree(server))
            time.sleep(10)
            used = sum(sum(process.cpu_times()[:2]) for process in tree(server)) - before
            print(f"An idle server uses {used / 10:.1%} of a core (target: under 2%)")
        del os.environ["ORTSERVE_CACHE"]


def scaling():
    resnet, idle = workloads.resnet(), workloads.minilm(pooled=True)
    one, both = Bare(resnet, CORES[:1]), Bare(resnet, CORES)
    size = one.best_size()
    with (
        serve(resnet.path) as plain,
        serve(resnet.path, f"idle={idle.path}") as shared,
        serve(resnet.path, "--workers", 4) as crowded,
    ):
        rounds = []
        for server in (plain, shared, crowded):
            resnet.check(server.url + INFER)
        for _ in range(3):
            served = [rate_of(server, resnet) for server in (plain, shared, crowded)]
            rounds.append([one.rate(size, 2), both.rate(size, 2), *served])
    one_core, two_cores, two, beside_idle, four = map(statistics.median, zip(*rounds, strict=True))
    print(f"ResNet-50: two one-core workers answer {two:.1f} a second")
    print(f"  {two / one_core:.2f}x bare on one core (target: 1.6)")
    print(f"  {two / two_cores:.2f}x bare on both cores (target: 0.95)")
    print(f"  {beside_idle / two:.2f}x that with a second, idle model (target: 0.9)")
    print(f"  {four / two:.2f}x that with four workers (target: 0.9)")


def overload(rounds=5):
    """The whole server has one core, and the load generator the other."""
    minilm = workloads.minilm(pooled=True)
    bare = Bare(minilm, CORES[:1])
    size = bare.best_size()
    with serve(minilm.path, "--deadline-ms", DEADLINE * 1e3, cores=CORES[:1]) as server:
        minilm.check(server.url + INFER, lambda body, headers: (body, headers | PATIENT))
        os.sched_setaffinity(0, CORES[1:])
        before = metric(server, "ortserve_stage_seconds_sum", stage="queue")
        alone = uvloop.run(load_on(server, minilm).closed_loop(1, 60, len(minilm.feeds)))
        queued = metric(server, "ortserve_stage_seconds_sum", stage="queue") - before
        print(f"A lone request spends {queued / len(alone.answers) * 1e3:.2f} ms in the pipes")
        for times in (0.3, 1, 2, 3):
            # A shared machine's speed drifts, so short rounds alternate with bare's.
            trials = [arrivals(server, minilm, bare, size, times, seed) for seed in range(rounds)]
            figures = {name: statistics.median(t[name] for t in trials) for name in trials[0]}
            print(", ".join(f"{name} {value:.3g}" for name, value in figures.items()))
        os.sched_setaffinity(0, CORES)
        low, high, every = (
            metric(server, "ortserve_prediction_ratio_bucket", le=bound)
            for bound in ("0.85", "1.15", "+Inf")
        )
        print(f"{(high - low) / every:.0%} of batches took within 15% of their predicted time")


def arrivals(server, workload, bare, size, times, seed, seconds=4):
    tokens = np.array([feed["input_ids"].size for feed in workload.feeds])
    capacity, loads = bare.rate(size, 0.1), []
    threading.Timer(seconds - 0.3, lambda: loads.append(metric(server, "ortserve_load"))).start()
    measured = uvloop.run(load_on(server, workload).open_loop(times * capacity, seconds, seed))
    assert set(+measured.statuses) <= {200, 429, 504}, measured.statuses
    singly, capacity = bare.rate(1, 0.1), (capacity + bare.rate(size, 0.1)) / 2
    on_time = [index for index, _, took in measured.answers if took <= DEADLINE]
    offered = measured.statuses.total() / seconds / capacity
    # By tokens too, so that dropping the long requests cannot flatter it.
    by_tokens = tokens[on_time].sum() / tokens.mean() / measured.seconds
    return {
        "offered": offered,
        "on time over bare at its best batch": len(on_time) / measured.seconds / capacity,
        "the same by tokens": by_tokens / capacity,
        "by tokens over bare one at a time": by_tokens / singly,
        "late": 1 - len(on_time) / len(measured.answers),
        "ortserve_load over the true ratio": loads[0] / offered,
    }


def reloads():
    rng = np.random.default_rng(0)
    model = build(
        [
            node("MatMul", ["x", "wide"], ["h"]),
            node("Relu", ["h"], ["a"]),
            node("MatMul", ["a", "narrow"], ["y"]),
        ],
        [tensor("x", "FP32", ["batch", 256])],
        [tensor("y", "FP32", ["batch", 256])],
        [
            constant("wide", rng.standard_normal((256, 24_500)) / 16),
            constant("narrow", rng.standard_normal((24_500, 256)) / 150),
        ],
    )
    with tempfile.TemporaryDirectory() as folder:
        path = save(model, Path(folder) / "model.onnx")
        workload = workloads.Workload("50 MB", path, [{"x": rng.random((1, 256), "f4")}] * 8, False)
        with serve(path, "--allow-model-control") as server:
            done, memory, checked = threading.Event(), [], []

            def keep_checking():
                while not done.is_set():
                    workload.check(server.url + INFER)
                    checked.append(len(workload.feeds))
                checked.append(0)

            (checker := threading.Thread(target=keep_checking)).start()
            for _ in range(30):
                server.http.post("/v2/repository/models/model/load").raise_for_status()
                time.sleep(0.3)
                memory.append(round(mebibytes(server)))
            done.set()
            checker.join()
    assert checked[-1] == 0, "a request failed"
    print(
        f"30 reloads under {sum(checked)} checked requests: none failed. MiB after each: {memory}"
    )


def many():
    cases = (case for case in operators.collect_cases(every=True) if operators.tensors_of(case))
    passing = (
        case for case in cases if operators.passes_plainly(case, *operators.tensors_of(case))
    )
    with tempfile.TemporaryDirectory() as folder:
        files = [save(c.model, Path(folder) / f"{c.name}.onnx") for c in islice(passing, 150)]
        started = time.monotonic()
        with serve(*files):
            seconds = time.monotonic() - started
    print(f"{len(files)} of ONNX's operator cases load in {seconds:.1f} s (target: 60)")


def limits():
    rows = '{"inputs": [{"name": "x", "datatype": "FP32", "shape": [%d, 16], "data": %s}]}'
    attacks = {
        "A 1 GiB gzip bomb": (gzip.compress(bytes(1 << 24)) * 64, {"Content-Encoding": "gzip"}),
        "100,000 nested brackets": (rows % (1, "[" * 100_000 + "]" * 100_000), {}),
        "A shape of 10^12": (rows % (10**12, "[1]"), {}),
    }
    with serve(workloads.tiny().path) as server:
        for name, (body, headers) in attacks.items():
            before, started = mebibytes(server), time.monotonic()
            status = server.http.post(INFER, content=body, headers=headers).status_code
            took, grown = time.monotonic() - started, mebibytes(server) - before
            print(f"{name}: {status} in {took:.3f} s (target: 1), memory {grown:+.1f} MiB")


def memory():
    tiny = workloads.tiny()
    with serve(tiny.path) as server:
        tiny.check(server.url + INFER)
        for minute in range(1, 11):
            rate = rate_of(server, tiny, seconds=60, connections=640)
            size = mebibytes(server)
            print(f"Minute {minute}: {rate:,.0f} requests/s, {size:.1f} MiB", flush=True)


if __name__ == "__main__":
    raise_descriptor_limit()
    print(describe())
    known = {
        check.__name__: check for check in (start, scaling, overload, reloads, many, limits, memory)
    }
    for name in sys.argv[1:] or list(known)[:-1]:
        known[name]()
