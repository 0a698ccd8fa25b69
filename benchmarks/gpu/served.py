"""Binary tensors over HTTP: ortserve beside the bare ceiling and plain FastAPI, in turns."""

import contextlib
import os
import re
import statistics
import time
from dataclasses import dataclass, replace

import httpx
import numpy as np
import onnx

from benchmarks.gpu.bare import Bare
from benchmarks.gpu.crowd import Crowd
from benchmarks.peers.contenders import FASTAPI, OURS, start
from benchmarks.workloads import INFER, Workload
from workers.gpu import tensorrt
from workers.recipe import Recipe
from workers.rewrites import rewritten

COLUMNS = (
    *("Rows a second", "Rows a request", "Bare", "ortserve", "Plain FastAPI"),
    *("Over bare", "Over FastAPI", "Bare's batch", "ortserve's batch"),
)
# More would only queue for its 40 threads.
FASTAPI_CONNECTIONS = 32
# The CPU is the reference, and a GPU's float32 products are TF32.
TOLERANCE = {"fp32": 1e-2, "fp16": 5e-2}


@dataclass(frozen=True)
class Traffic:
    title: str
    # In tokens; None for images.
    length: int | None
    connections: int
    # The batches that bare ONNX Runtime may choose from.
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class Effort:
    rounds: int
    seconds: float


IMAGES = [Traffic("ResNet-50", None, 128, (64, 128, 256))]
TEXTS = [
    Traffic("MiniLM, 128 tokens", 128, 256, (64, 128, 256, 512, 1024)),
    Traffic("MiniLM, 32 tokens", 32, 512, (256, 512, 1024, 2048, 4096)),
]


def compare(images, text, device):
    effort, models = Effort(3, 2), [(images, IMAGES), (text, TEXTS)]
    precisions = "fp32", "fp16"
    if device.kind == "cpu":
        effort, precisions = Effort(1, 1), ("fp32",)
        models = [(p, [replace(t[-1], connections=2, sizes=(2, 4))]) for p, t in models]
    lines = [COLUMNS, ("---", *["--:"] * (len(COLUMNS) - 1))]
    failures = []
    with contextlib.closing(Crowd()) as crowd:
        for path, traffics in models:
            for precision in precisions:
                recipe = Recipe(name="model", path=str(path), precision=precision)
                try:
                    lines += _contest(recipe, traffics, device, crowd, effort)
                except RuntimeError as error:
                    failures.append(f"{traffics[0].title}, {precision}: {error}")
    print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")
    if tensorrt.version():
        print("TensorRT is installed: ortserve may have used it, and bare has not.")
    if failures:
        raise SystemExit("\n".join(failures))


def _contest(recipe, traffics, device, crowd, effort):
    fp16, cores = recipe.precision == "fp16", sorted(os.sched_getaffinity(0))
    first = make_workload(recipe, traffics[0], 8)
    # FastAPI gets the same precision, as a file that its user has converted.
    converted = replace(first, path=rewritten(recipe.path, fused=False, fp16=fp16))
    plain = replace(FASTAPI, environment=None, arguments=(device.kind,))
    flagged = replace(OURS, arguments=("--precision", "fp16") * fp16)
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(start(flagged, first, cores))
        print(f"\nReady and checked after {time.monotonic() - started:.0f} s")
        print(ours.log.read_text(), end="")
        fastapi = stack.enter_context(start(plain, converted, cores))
        for traffic in traffics:
            workloads = {rows: make_workload(recipe, traffic, rows) for rows in (8, 1)}
            bare = Bare(recipe, device, workloads[8], traffic.sizes, effort.seconds / 8)
            print(
                f"{traffic.title}, bare, {bare.form}:", {n: int(r) for n, r in bare.rates.items()}
            )
            with contextlib.closing(bare):
                for rows, workload in workloads.items():
                    cells = _rounds(workload, traffic, bare, ours, fastapi, crowd, effort)
                    print(f"{traffic.title}, {rows} a request:", *cells, flush=True)
                    yield f"{traffic.title}, {recipe.precision}", str(rows), *cells


def _rounds(workload, traffic, bare, ours, fastapi, crowd, effort):
    rows = len(next(iter(workload.feeds[0].values())))
    connections = {
        ours: traffic.connections,
        fastapi: min(traffic.connections, FASTAPI_CONNECTIONS),
    }

    def rate(server, check=False):
        with server.turn():
            requests = workload.requests(server.url)
            ending = crowd.start(server.url, requests, connections[server], effort.seconds)
            if check:
                # Under load, so that these answers come out of full, overlapped batches.
                time.sleep(effort.seconds / 4)
                workload.check(server.url)
            return rows * ending()

    for server in connections:
        rate(server, check=True)
    before = batched(ours)
    rounds = [
        (bare.rate(effort.seconds / 2), rate(ours), rate(fastapi)) for _ in range(effort.rounds)
    ]
    total, batches = np.subtract(batched(ours), before)
    ceiling, served, baseline = map(statistics.median, zip(*rounds, strict=True))
    rates = (f"{rate:,.0f}" for rate in (ceiling, served, baseline))
    ratios = f"{served / ceiling:.2f}", f"{served / baseline:.1f}"
    return *rates, *ratios, str(bare.rows), f"{total / batches:.0f}"


def batched(server):
    """The rows and the batches that ortserve has run."""
    with server.turn():
        text = httpx.get(server.url.replace(INFER, "/metrics"), trust_env=False).text
    pattern = r"^ortserve_batch_rows_%s\{.*\} (\S+)"
    return [float(re.search(pattern % part, text, re.M)[1]) for part in ("sum", "count")]


def make_workload(recipe, traffic, rows):
    """Rows differ enough that one which got its neighbour's answer would fail the check."""
    rng = np.random.default_rng(0)
    if traffic.length is None:
        shape = onnx.load(recipe.path).graph.input[0].type.tensor_type.shape
        sides = [dimension.dim_value for dimension in shape.dim[1:]]
        pictures = rng.random((4, rows, *sides), "f4") * rng.random((4, rows, 3, 1, 1), "f4")
        feeds = [{"pixel_values": picture} for picture in pictures]
    else:
        ones = np.ones((rows, traffic.length), "i8")
        feeds = [
            {"input_ids": ids, "attention_mask": ones, "token_type_ids": 0 * ones}
            for ids in rng.integers(0, 99, (16, *ones.shape))
        ]
    return Workload(traffic.title, recipe.path, feeds, True, TOLERANCE[recipe.precision])
