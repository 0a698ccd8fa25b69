"""Many models on one server, and none in another's way.

python -m benchmarks.fleet [on_demand | reloading | priorities | beside]... [--seconds 30]

Each prints its figures beside their targets. `on_demand` writes 6.4 GB of models to a temporary
folder. For a GPU's memory with no GPU: python -m tests.dry_gpu python -m benchmarks.fleet
on_demand --device cuda
"""

import argparse
import contextlib
import os
import random
import shutil
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import onnxruntime as ort
import psutil
import uvloop

from benchmarks import workloads
from benchmarks.hardware import describe
from benchmarks.workloads import INFER
from ortserve.app.bench.generator import LoadPattern, http_request
from tests import dry_gpu, speech
from tests.graphs import build, constant, node, save, tensor
from tests.serving import MINILM, infer_body, outputs_of, serving
from tests.traps import metric

MIB = 1 << 20
CORES = sorted(os.sched_getaffinity(0))[:2]


def write_fleet(root, count, megabytes):
    """Model n is a two-layer network plus n, so another model's answer cannot pass for its own."""
    rng, hidden = np.random.default_rng(0), megabytes * 10**6 // (2 * 4 * 256)
    model = build(
        [
            node("MatMul", ["x", "wide"], ["h"]),
            node("Relu", ["h"], ["a"]),
            node("MatMul", ["a", "narrow"], ["b"]),
            node("Add", ["b", "number"], ["y"]),
        ],
        [tensor("x", "FP32", ["batch", 256])],
        [tensor("y", "FP32", ["batch", 256])],
        [
            constant("number", 0),
            constant("wide", rng.standard_normal((256, hidden)) / 16),
            constant("narrow", rng.standard_normal((hidden, 256)) / hidden**0.5),
        ],
    )
    for number in range(count):
        model.graph.initializer[0].CopyFrom(constant("number", number))
        save(model, root / f"m{number}" / "model.onnx")


class Peak(threading.Thread):
    """The most memory that a server's processes held together."""

    def __init__(self, server):
        super().__init__(daemon=True)
        self.parent, self.done = psutil.Process(server.process.pid), threading.Event()
        self.resident = 0
        self.start()

    def run(self):
        while not self.done.wait(0.05):
            try:
                family = [self.parent, *self.parent.children(recursive=True)]
                self.resident = max(self.resident, sum(p.memory_info().rss for p in family))
            except psutil.Error:
                continue


def on_demand(arguments):
    count, on_cpu = arguments.models, arguments.device == "cpu"
    dry = "DRY_COUNTS" in os.environ
    x = np.random.default_rng(1).random((1, 256), "f4")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_fleet(root, count, 32)
        (base,) = workloads.open_session(root / "m0/model.onnx").run(None, {"x": x})
        flags = "--model-memory", "300MiB", "--device", arguments.device
        started = time.monotonic()
        with serving(root, *flags, "--workers", arguments.workers) as server:
            ready, parent = time.monotonic() - started, psutil.Process(server.process.pid)
            cpu = sum(sum(each.cpu_times()[:2]) for each in (parent, *parent.children()))
            print(f"{count} models of 32 MB: ready in {ready:.1f} s (target: 20), CPU {cpu:.1f} s")
            peak, outcomes, seen = Peak(server), Counter(), set()

            def ask(number):
                began = time.monotonic()
                reply = server.http.post(f"/v2/models/m{number}/infer", json=infer_body(x=x))
                took = time.monotonic() - began
                if reply.status_code != 200:
                    outcomes[reply.text] += 1
                elif dry or np.allclose(outputs_of(reply)["y"], base + number, atol=1e-2):
                    outcomes["answered, with a dry GPU's zeros" if dry else "right"] += 1
                else:
                    outcomes["WRONG"] += 1
                seen.add(number)
                return took

            def client(seed):
                draw, weights = random.Random(seed), [1 / (n + 1) for n in range(count)]
                while time.monotonic() < until:
                    ask(*draw.choices(range(count), weights))

            until = time.monotonic() + arguments.seconds
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(client, range(8)))
            returns, opens = [], []
            for number in sorted(seen)[::-1] * 3:
                if len(returns) < 30 and not is_held(server, f"m{number}"):
                    returns.append(ask(number))
                    opens.append(open_seconds(root / f"m{number}/model.onnx", on_cpu))
            peak.done.set()
            evictions = metric(server, "ortserve_model_evictions_total")
            print(f"  Zipf traffic to {len(seen)}: {dict(outcomes)}, {evictions:.0f} evictions")
            print(
                f"  all processes held {peak.resident / MIB:.0f} MiB at most (target on a CPU: 900)"
            )
            if dry:
                most = [dry_gpu.counts(pid=w.pid)["peak_bytes"] for w in server.children("workers")]
                print(
                    f"  a worker held {max(most) / MIB:.0f} MiB of its device at most (limit: 300)"
                )
    back, plain = statistics.median(returns), statistics.median(opens)
    print(
        f"  an evicted model answers in {back * 1e3:.0f} ms, {back / plain:.1f}x the "
        f"{plain * 1e3:.0f} ms that ONNX Runtime takes to open it (target: 3)"
    )


def is_held(server, name):
    models = server.http.get("/status").json()["models"]
    return any(model["workers"] for model in models if model["name"] == name)


def open_seconds(path, on_cpu):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = len(CORES), 4
    started = time.monotonic()
    session = ort.InferenceSession(
        path, options, providers=["CPUExecutionProvider" if on_cpu else "CUDAExecutionProvider"]
    )
    seconds = time.monotonic() - started
    del session
    return seconds


def reloading(arguments):
    small, deadline = workloads.tiny(), 0.25
    with tempfile.TemporaryDirectory() as folder:
        minilm = Path(shutil.copy(workloads.minilm(pooled=False).path, Path(folder, "minilm.onnx")))
        flags = "--workers", 1, "--allow-model-control", "--device", arguments.device
        with serving(small.path, minilm, *flags) as server:
            done, reloads = threading.Event(), []

            def keep_reloading():
                while not done.is_set():
                    minilm.touch()
                    started = time.monotonic()
                    server.http.post("/v2/repository/models/minilm/load").raise_for_status()
                    reloads.append(time.monotonic() - started)

            requests = small.requests(server.url + INFER, **{"X-Deadline-Ms": f"{deadline * 1e3}"})
            with ThreadPoolExecutor(1) as pool:
                reloader = pool.submit(keep_reloading)
                load = LoadPattern(server.url + INFER, requests)
                measured = uvloop.run(load.open_loop(200, arguments.seconds))
                done.set()
                reloader.result()
    missed = measured.statuses.total() - sum(took <= deadline for *_, took in measured.answers)
    print(
        f"One worker reloads MiniLM {len(reloads)}x, {statistics.median(reloads):.1f} s each:\n"
        f"  {missed} of {measured.statuses.total()} small requests miss 250 ms (target: 0)"
    )
    print(
        f"  p99 {measured.latency(99) * 1e3:.0f} ms, slowest {measured.latency(100) * 1e3:.0f} ms"
    )


def priorities(arguments, deadline=0.5, rounds=4):
    """The whole server has one core, and the load generator the other."""
    minilm, seconds = workloads.minilm(pooled=True), arguments.seconds / rounds
    tokens = np.array([feed["input_ids"].size for feed in minilm.feeds] * 5)
    flags = "--deadline-ms", deadline * 1e3, "--device", arguments.device
    with serving(minilm.path, *flags, prefix=["taskset", "--cpu-list", str(CORES[0])]) as server:
        url = server.url + INFER
        plain, urgent = minilm.requests(url) * 5, minilm.requests(url, **{"X-Priority": "1"}) * 5
        mixed = [urgent[n] if n % 5 == 0 else plain[n] for n in range(len(plain))]
        os.sched_setaffinity(0, CORES[1:] or CORES)
        patient = minilm.requests(url, **{"X-Deadline-Ms": "30000"})
        capacity = uvloop.run(LoadPattern(url, patient).closed_loop(16, 4)).rate
        goodput, urgent_sent, urgent_on_time = Counter(), 0, 0
        # A shared machine's speed drifts, so short rounds alternate.
        for seed in range(rounds):
            for name, requests in (("plain", plain), ("mixed", mixed)):
                measured = uvloop.run(
                    LoadPattern(url, requests).open_loop(2 * capacity, seconds, seed)
                )
                on_time = [index for index, _, took in measured.answers if took <= deadline]
                goodput[name] += tokens[on_time].sum()
                if name == "mixed":
                    urgent_sent += -(-measured.statuses.total() // 5)
                    urgent_on_time += sum(index % 5 == 0 for index in on_time)
        os.sched_setaffinity(0, CORES)
    print(
        f"MiniLM at twice its {capacity:.0f} requests a second, a fifth of them urgent, in 500 ms:"
    )
    print(f"  {urgent_on_time / urgent_sent:.1%} of {urgent_sent} urgent are on time (target: 99%)")
    ratio = goodput["mixed"] / goodput["plain"]
    print(f"  goodput in tokens is {ratio:.2f}x that with no priorities (target: 0.9)")


def beside(arguments, deadline=1.0):
    """Embeddings on the one worker that transcribes twenty minutes, until its client hangs up."""
    clip = speech.samples_of("austen-880")
    audio = speech.encode(np.resize(clip, 1200 * speech.RATE))
    with serving(MINILM, speech.WHISPER, "--device", arguments.device) as server:

        def transcribe():
            options = {"headers": {"X-Deadline-Ms": "3600000"}, "timeout": arguments.seconds + 1}
            with contextlib.suppress(httpx.TimeoutException):
                reply = server.http.post(
                    "/v1/audio/transcriptions", files={"file": audio}, **options
                )
                print(f"  the transcription ended early, with {reply.status_code}")

        url, body = f"{server.url}/v1/embeddings", b'{"input": "A short question to look up."}'
        headers = {"Content-Type": "application/json", "X-Deadline-Ms": f"{deadline * 1e3}"}
        with ThreadPoolExecutor(1) as pool:
            long = pool.submit(transcribe)
            load = LoadPattern(url, [http_request(url, body, headers)])
            measured = uvloop.run(load.open_loop(20, arguments.seconds))
            long.result()
        (worker,) = server.children("workers")
        time.sleep(1)
        busy = worker.cpu_percent(1)
    statuses = measured.statuses
    print(f"Beside a 20-minute transcription, {statuses.total()} embeddings with 1 s each:")
    print(f"  {statuses[200]} answered, {statuses[429]} refused, {statuses[504]} late (target: 0)")
    print(f"  p99 {measured.latency(99) * 1e3:.0f} ms; after a hang-up, {busy:.0f}% of a core")


def main():
    checks = {check.__name__: check for check in (on_demand, reloading, priorities, beside)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(checks))
    parser.add_argument("--seconds", type=float, default=30, help="of traffic")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", type=int, default=200, help="for on_demand")
    parser.add_argument("--workers", type=int, default=1, help="for on_demand")
    arguments = parser.parse_args()
    print(describe())
    for name in arguments.checks or checks:
        checks[name](arguments)


if __name__ == "__main__":
    main()
