"""Binary tensors over HTTP: ortserve beside the bare ceiling, plain FastAPI and PyTorch."""

import contextlib
import functools
import itertools
import os
import re
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from importlib import util
from pathlib import Path

import httpx
import numpy as np

from benchmarks.gpu.bare import Bare
from benchmarks.gpu.crowd import Crowd
from benchmarks.peers.contenders import FASTAPI, OURS, start
from benchmarks.workloads import INFER, Workload
from ortserve.workers.forms.rewrites import halved
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.runners.gpu import tensorrt

COLUMNS = (
    *("Rows a second", "Rows a request", "Bare", "ortserve", "Plain FastAPI", "PyTorch"),
    *("Over bare", "Over FastAPI", "Over PyTorch", "Bare's batch", "ortserve's batch"),
)
# More would only queue for its 40 threads.
FASTAPI_CONNECTIONS = 32
# The CPU is the reference, and a GPU's float32 products are TF32.
TOLERANCE = {"fp32": 1e-2, "fp16": 5e-2}


@dataclass(frozen=True)
class Traffic:
    title: str
    # In tokens, or an image's side.
    size: int
    connections: int
    # The batches that bare ONNX Runtime and PyTorch may choose from.
    batches: tuple[int, ...]
    images: bool = False


def compare(models, device, effort):
    images = Traffic("ResNet-50", models.side, 128, (64, 128, 256), images=True)
    texts = [
        Traffic("MiniLM, 128 tokens", 128, 256, (64, 128, 256, 512, 1024)),
        Traffic("MiniLM, 32 tokens", 32, 512, (256, 512, 1024, 2048, 4096)),
    ]
    contests = [
        (models.resnet, [images]),
        (models.fixed_resnet, [replace(images, title="ResNet-50, shapes fixed")]),
        (models.pooled, texts),
    ]
    if device.kind == "cpu":
        contests = [(p, [replace(t[-1], connections=2, batches=(2, 4))]) for p, t in contests[::2]]
    lines = [COLUMNS, ("---", *["--:"] * (len(COLUMNS) - 1))]
    failures = []
    with contextlib.closing(Crowd()) as crowd:
        for (path, traffics), precision in itertools.product(contests, effort.precisions):
            load_spec = LoadSpec(name="model", path=str(path), precision=precision)
            try:
                lines += _contest(load_spec, traffics, device, crowd, effort)
            except RuntimeError as error:
                failures.append(f"{traffics[0].title}, {precision}: {error}")
    print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")
    if tensorrt.version():
        print("TensorRT is installed: ortserve may have used it, and bare has not.")
    if failures:
        raise SystemExit("\n".join(failures))


def _contest(load_spec, traffics, device, crowd, effort):
    fp16, cores = load_spec.precision == "fp16", sorted(os.sched_getaffinity(0))
    first = make_workload(load_spec, traffics[0], 8)
    flagged = replace(OURS, arguments=("--precision", "fp16") * fp16)
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(start(flagged, first, cores))
        print(f"\nReady and checked after {time.monotonic() - started:.0f} s")
        fastapi = bare = None
        if effort.thorough:
            # FastAPI gets the same precision, as a file that its user has converted.
            converted = replace(first, path=halved(load_spec.path) if fp16 else load_spec.path)
            plain = replace(FASTAPI, environment=None, arguments=(device.kind,))
            fastapi = stack.enter_context(start(plain, converted, cores))
        for traffic in traffics:
            counts = (8, 1) if effort.thorough else (8,)
            workloads = {rows: make_workload(load_spec, traffic, rows) for rows in counts}
            pytorch = _pytorch_rate(
                device.kind, load_spec.precision, traffic.images, traffic.size, traffic.batches
            )
            if effort.thorough:
                bare = Bare(load_spec, device, workloads[8], traffic.batches, effort.seconds / 8)
                stack.callback(bare.close)
                print(f"{traffic.title}, bare, {bare.form}:", bare.rates)
            for rows, workload in workloads.items():
                rates, batch = _rounds(workload, traffic, bare, ours, fastapi, crowd, effort)
                cells = _cells(*rates, pytorch), str(bare.rows) if bare else "-", f"{batch:.0f}"
                print(f"{traffic.title}, {rows} a request:", *cells[0], *cells[1:], flush=True)
                yield f"{traffic.title}, {load_spec.precision}", str(rows), *cells[0], *cells[1:]
        print(ours.log.read_text(), end="")


def _cells(ceiling, served, baseline, pytorch):
    rates = (f"{rate:,.0f}" if rate else "-" for rate in (ceiling, served, baseline, pytorch))
    return *rates, *(
        f"{served / rate:.2f}" if rate else "-" for rate in (ceiling, baseline, pytorch)
    )


@functools.cache
def _pytorch_rate(device, precision, images, size, batches):
    """0 where neither this interpreter nor the one that TORCH_PYTHON names has PyTorch."""
    python = os.environ.get("TORCH_PYTHON") or (util.find_spec("torch") and sys.executable)
    if not python:
        return 0
    script, sizes = Path(__file__).with_name("pytorch.py"), (0 if images else size, *batches)
    command = [python, script, device, precision, *map(str, sizes)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        print("PyTorch failed:", result.stderr.strip().splitlines()[-1])
    return 0 if result.returncode else float(result.stdout)


def _rounds(workload, traffic, bare, ours, fastapi, crowd, effort):
    """The median rates of bare, ortserve and FastAPI, and ortserve's mean batch."""
    rows = len(next(iter(workload.feeds[0].values())))

    def rate(server, seconds=effort.seconds, check=False):
        if server is None:
            return 0
        connections = traffic.connections if server is ours else FASTAPI_CONNECTIONS
        with server.turn():
            requests = workload.requests(server.url)
            ending = crowd.start(
                server.url, requests, min(connections, traffic.connections), seconds
            )
            if check:
                # Under load, so that these answers come out of full, overlapped batches.
                time.sleep(seconds / 4)
                workload.check(server.url)
            return rows * ending()

    if traffic.images and effort.settling:
        rate(ours, effort.settling)
    for server in (ours, fastapi):
        rate(server, check=True)
    before = batched(ours)
    rounds = [
        (bare.rate(effort.seconds / 2) if bare else 0, rate(ours), rate(fastapi))
        for _ in range(effort.rounds)
    ]
    total, batches = np.subtract(batched(ours), before)
    return map(statistics.median, zip(*rounds, strict=True)), total / batches


def batched(server):
    """The rows and the batches that ortserve has run."""
    with server.turn():
        text = httpx.get(server.url.replace(INFER, "/metrics"), trust_env=False).text
    pattern = r"^ortserve_batch_rows_%s\{.*\} (\S+)"
    return [float(re.search(pattern % part, text, re.M)[1]) for part in ("sum", "count")]


def make_workload(load_spec, traffic, rows):
    """Rows differ enough that one which got its neighbour's answer would fail the check."""
    rng = np.random.default_rng(0)
    if traffic.images:
        shape = 4, rows, 3, traffic.size, traffic.size
        pictures = rng.random(shape, "f4") * rng.random((4, rows, 3, 1, 1), "f4")
        feeds = [{"pixel_values": picture} for picture in pictures]
    else:
        ones = np.ones((rows, traffic.size), "i8")
        feeds = [
            {"input_ids": ids, "attention_mask": ones, "token_type_ids": 0 * ones}
            for ids in rng.integers(0, 99, (16, *ones.shape))
        ]
    return Workload(traffic.title, load_spec.path, feeds, True, TOLERANCE[load_spec.precision])
