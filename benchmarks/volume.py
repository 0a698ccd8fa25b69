"""What a pipeline pays for moving a 64 MB volume, and what it gains from a second worker.

python -m benchmarks.volume

Moving: the client and the whole server share one core, and all the time beyond that of bare ONNX
Runtime on tiles that are already cut is counted, the trips over HTTP, cutting and joining included.
Scaling: each worker is held to one core, while the client and the ingress may use both.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import runpy
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import psutil

from benchmarks.hardware import describe
from tests.serving import Server, serving

EXAMPLE = Path(__file__).parent.parent / "examples" / "volume_edges"
MOVING_TARGET = 0.15
SCALING_TARGET = 1.6


def pin(processes: Iterable[psutil.Process], cores: list[int]) -> None:
    for process in processes:
        for thread in process.threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)


def request(server: Server, volume: np.ndarray, edges: np.ndarray) -> None:
    tensor = {"name": "volume", "datatype": "FP32", "shape": volume.shape}
    tensor["parameters"] = {"binary_data_size": volume.nbytes}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    headers = {
        "Inference-Header-Content-Length": len(head),
        "Content-Length": len(head) + volume.nbytes,
    }
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, 60)) as connection:
        body = [head, volume.data.cast("B")]
        connection.request("POST", f"/v2/models/{EXAMPLE.name}/infer", body, headers)
        response = connection.getresponse()
        assert response.status == 200, response.read()
        response.read(int(response.headers["Inference-Header-Content-Length"]))
        assert response.readinto(edges.data.cast("B")) == edges.nbytes


def bare_run(folder: Path, volume: np.ndarray) -> tuple[Callable[[], object], np.ndarray]:
    """The model's own work on one thread, and the edges that it finds."""
    # After `workers`, whose import switches ONNX Runtime's telemetry off.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    path = folder / "detector.onnx"
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    pipeline = runpy.run_path(str(folder / "pipeline.py"))
    side = pipeline["TILE"]
    corners = list(itertools.product(range(0, len(volume), side), repeat=3))
    feeds = [{"tile": pipeline["cut"](volume, corner)[None, None].copy()} for corner in corners]
    edges = np.empty_like(volume)
    for corner, feed in zip(corners, feeds, strict=True):
        edges[tuple(slice(n, n + side) for n in corner)] = session.run(None, feed)[0][0, 0]

    def run() -> None:
        for feed in feeds:
            session.run(None, feed)

    return run, edges


def measure(folder: Path, one: Server, two: Server, side: int, rounds: int) -> dict[str, float]:
    cores = sorted(os.sched_getaffinity(0))[:2]
    volume = np.random.default_rng(0).random((side,) * 3, np.float32)
    bare, expected = bare_run(folder, volume)
    for server in (one, two):
        edges = np.zeros_like(volume)
        request(server, volume, edges)
        np.testing.assert_allclose(edges, expected, atol=1e-5)
        assert all(len(worker.cpu_affinity()) == 1 for worker in server.children("workers"))
    front = [psutil.Process(), psutil.Process(one.process.pid), *one.children("app.ingress")]
    trials = {
        "bare ONNX Runtime, one core": (cores[:1], bare),
        "everything on one core": (cores[:1], lambda: request(one, volume, edges)),
        "one worker": (cores, lambda: request(one, volume, edges)),
        "two workers": (cores, lambda: request(two, volume, edges)),
    }
    seconds: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(rounds):
        for name, (allowed, work) in trials.items():
            pin(front, allowed)
            began = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(values) for name, values in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=256, choices=range(64, 257, 64))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scales", type=int, default=4, choices=range(1, 5), help="of the model")
    options = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        sys.exit("This needs two cores.")
    print(describe())
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as servers:
        folder = Path(shutil.copytree(EXAMPLE, Path(scratch, EXAMPLE.name)))
        runpy.run_path(str(folder / "export.py"))["export"](folder, options.scales)

        def start(workers: int) -> Server:
            taskset = ("taskset", "-c", ",".join(map(str, cores[:workers])))
            return servers.enter_context(serving(folder, "--workers", workers, prefix=taskset))

        seconds = measure(folder, start(1), start(2), options.side, options.rounds)
    print(f"A volume of {options.side**3 * 4 >> 20} MiB each way; medians of {options.rounds}")
    for name, value in seconds.items():
        print(f"  {name}: {value:.3f} s")
    bare, shared, one, two = seconds.values()
    moving, scaling = 1 - bare / shared, one / two
    print(f"Time outside the model, moving data: {moving:.1%} (target under {MOVING_TARGET:.0%})")
    # That time hardly depends on the model, so it tells which models meet the target.
    least = (shared - bare) * (1 / MOVING_TARGET - 1)
    print(
        f"  {shared - bare:.2f} s a volume: within the target for a model of {least:.1f} s or more"
    )
    print(f"Two one-core workers against one: {scaling:.2f}x (target {SCALING_TARGET}x)")
    sys.exit(0 if moving < MOVING_TARGET and scaling >= SCALING_TARGET else "A target was missed.")


if __name__ == "__main__":
    main()
