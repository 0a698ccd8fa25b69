"""Mixed load, checked against plain ONNX Runtime, while workers are killed and frozen at random.

python -m benchmarks.chaos [--seconds 600] [--seed 1] [--without-minilm] [--all-resident]

Clients use HTTP, gRPC, and streams over both. They also send bad requests and hang up, and some are
urgent. Models are reloaded, one with other shares of its traffic. Unless --all-resident, not all
the models fit in memory, so they are loaded and evicted throughout. It fails on any wrong answer,
hang or failed good request, and if memory, descriptors or free slots have drifted.
"""

import argparse
import asyncio
import contextlib
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import aiohttp
import grpc
import numpy as np
import onnxruntime as ort
import psutil
from huggingface_hub import hf_hub_download

from benchmarks import chaos_streams as streams
from benchmarks.answers import are_right, is_right
from benchmarks.hardware import describe
from ortserve.app.bench.inputs import encode
from tests import rpc, traps
from tests.graphs import build, constant, lookup_table, node, save, scale, tensor
from tests.serving import MINILM, serving, wait_until

# MiniLM counts with its tokenizer, in each of two ingresses.
TABLE_MIB, MINILM_MIB = 16, 120
RELOADED = ("split", "split", "masked", *streams.LANGUAGE_MODELS, streams.COUNTER.name)
# The server's own deadline is 30 s, so a reply that takes longer than this is a hang.
HANG_SECONDS = 40
SETTLING_READINGS = 40
_LEVEL = "{:.1f} MiB, {} descriptors, {} bytes of slots held; {} faults so far"


@dataclass
class Case:
    model: str
    body: bytes
    headers: dict[str, str]
    # None for a request that must get a 400.
    expected: dict[str, np.ndarray] | None
    # Its ModelInferRequest.
    message: object


@dataclass
class Report:
    counts: Counter = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    # For each round: (memory in MiB, descriptors, bytes held in arenas), read while at rest.
    levels: list[tuple[float, int, int]] = field(default_factory=list)
    log: str = ""

    def judge(self, right, kind, model):
        if right:
            self.counts[f"right {kind}"] += 1
        else:
            self.faults.append(f"{model}: one of the {kind} is wrong")


def write_models(root):
    table = np.random.default_rng(0).standard_normal((500, 16))
    masked = build(
        [
            node("Gather", ["table", "input_ids"], ["vectors"]),
            node("Cast", ["attention_mask"], ["flags"], to=1),
            node("Unsqueeze", ["flags", "last"], ["weights"]),
            node("Mul", ["vectors", "weights"], ["tokens"]),
            node("ReduceSum", ["tokens", "middle"], ["total"], keepdims=0),
        ],
        [tensor(name, "INT64", ["rows", "length"]) for name in ("input_ids", "attention_mask")],
        [tensor("tokens", "FP32", ["rows", "length", 16]), tensor("total", "FP32", ["rows", 16])],
        [constant("table", table), constant("last", [2], "i8"), constant("middle", [1], "i8")],
    )
    sparse = build(
        [node("NonZero", ["x"], ["where"])],
        [tensor("x", "FP32", ["size"])],
        [tensor("where", "INT64", [1, None])],
    )
    tables = {
        f"table{n}": save(lookup_table(n, TABLE_MIB), root / f"table{n}.onnx") for n in range(3)
    }
    for version in (1, 2):
        save(scale(2), root / f"split/{version}/model.onnx")
    return tables | {
        "split": root / "split/1/model.onnx",
        "trap": traps.write_trap(root) / "model.onnx",
        "masked": save(masked, root / "masked.onnx"),
        "sparse": save(sparse, root / "sparse.onnx"),
    }


def make_inputs(model, rng, bad):
    if model == "trap":
        rows = int(rng.choice([1, 1, 1, 7, 5000]))
        code = traps.RAISE if bad else rng.choice([traps.FINE, traps.BRIEF])
        return {"x": rng.random((rows, 4), "f4"), "code": np.full((rows, 1), code, "i4")}
    if model.startswith("table"):
        return {"x": np.full((1, 1), 10**9 if bad else rng.integers(1000))}
    if model == "split":
        return {"x": rng.random((1, 5 if bad else 4), "f4")}
    if model == "sparse":
        x = (rng.random(int(rng.choice([3, 400, 60_000]))) < 0.5).astype("f4")
        return {"x": x[None] if bad else x}
    shape = (int(rng.choice([1, 1, 1, 3])), int(np.clip(rng.lognormal(3, 0.7), 2, 128)))
    ids = rng.integers(0, 500, shape)
    if bad:
        ids[0, -1] = 10**6
    inputs = {"input_ids": ids, "attention_mask": np.ones(shape, "i8")}
    return inputs | ({"token_type_ids": np.zeros(shape, "i8")} if model == "minilm" else {})


def make_cases(paths, seed):
    rng, cases = np.random.default_rng(seed), []
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    for model, path in paths.items():
        session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        # A load takes as long as many answers.
        for number in range(10 if model.startswith("table") else 80):
            bad = number % 10 == 0
            inputs = make_inputs(model, rng, bad)
            expected = None if bad else dict(zip(names, session.run(names, inputs), strict=True))
            message = rpc.request(model, number % 3 == 0, **inputs)
            body, headers = encode(inputs, binary=number % 3 > 0)
            urgency = {"X-Priority": "1"} if number % 7 == 0 else {}
            cases.append(Case(model, body, headers | urgency, expected, message))
    return cases


async def ask(session, url, cases, rng, report):
    case = rng.choice(cases)
    path = f"{url}/v2/models/{case.model}/infer"
    try:
        async with session.post(path, data=case.body, headers=case.headers) as response:
            body = await response.read()
    except (TimeoutError, aiohttp.ClientError) as error:
        report.faults.append(f"{case.model}: no reply: {error!r}")
        return
    if response.status != (400 if case.expected is None else 200):
        report.faults.append(f"{case.model}: {response.status} {body[:200]}")
    elif case.expected is None:
        report.counts["bad requests refused"] += 1
    else:
        report.judge(is_right(body, response.headers, case.expected), "answers", case.model)


async def ask_by_grpc(stub, cases, rng, report):
    case = rng.choice(cases)
    try:
        outputs = rpc.arrays(await stub.ModelInfer(case.message, timeout=HANG_SECONDS))
    except grpc.RpcError as error:
        if case.expected is None and error.code() == grpc.StatusCode.INVALID_ARGUMENT:
            report.counts["bad requests refused"] += 1
        else:
            report.faults.append(f"{case.model} by gRPC: {error.code()} {error.details()}")
        return
    right = case.expected is not None and are_right(outputs, case.expected)
    report.judge(right, "answers by gRPC", case.model)


async def client(send, rng, until, report):
    while time.monotonic() < until:
        asking = asyncio.ensure_future(send(rng, report))
        if rng.random() < 0.05:
            await asyncio.sleep(rng.random() * rng.choice([0.01, 0.1]))
            report.counts["hang-ups"] += asking.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await asking


async def strike(server, rng, until, report):
    while (now := time.monotonic()) < until - 1:
        await asyncio.sleep(min(rng.uniform(1, 8), (until - now) / 2))
        workers = server.children("workers")
        blow = ("kill", "suspend")[(report.counts["kill"] + report.counts["suspend"]) % 2]
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            getattr(rng.choice(workers), blow)()
            report.counts[blow] += 1
        # Blows that never let a worker start would test nothing but the back-off.
        await asyncio.sleep(1)
        while time.monotonic() < until and not await asyncio.to_thread(all_well, server):
            await asyncio.sleep(0.5)


async def reload(session, url, manifest, rng, until, report):
    while time.monotonic() < until - 3:
        await asyncio.sleep(rng.uniform(1, 3))
        shares = rng.choice(["{1: 1}", "{2: 1}", "{1: 1, 2: 1}", "{1: 9, 2: 1}"])
        manifest.with_name(".new").write_text(f"traffic: {shares}")
        manifest.with_name(".new").replace(manifest)
        name = rng.choice(RELOADED)
        try:
            async with session.post(f"{url}/v2/repository/models/{name}/load") as response:
                response.raise_for_status()
            report.counts["reloads"] += 1
        except (TimeoutError, aiohttp.ClientError) as error:
            report.faults.append(f"a reload of {name}: {error!r}")


async def watch(server, report):
    """A hang leaves nothing in the log, so what waits where is noted beside it."""
    while True:
        await asyncio.sleep(5)
        status = (await asyncio.to_thread(server.http.get, "/status")).json()
        waiting = {
            model["name"]: [model[key] for key in ("state", "workers", "queue_depth")]
            for model in status["models"]
            if model["queue_depth"]
        }
        report.log += f"{time.strftime('%T', time.gmtime())} {waiting} {status['workers']}\n"


def all_well(server):
    with contextlib.suppress(psutil.NoSuchProcess):
        if all(w.status() != psutil.STATUS_STOPPED for w in server.children("workers")):
            return all(worker["ready"] for worker in server.http.get("/status").json()["workers"])
    return False


async def run_round(server, manifest, cases, rng, seconds, report):
    until = time.monotonic() + seconds
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(HANG_SECONDS)) as session,
        grpc.aio.insecure_channel(server.grpc_address, rpc.OWN_CONNECTION) as channel,
    ):
        stub = rpc.stub(channel)
        ways = [
            *[partial(ask, session, server.url, cases)] * 6,
            *[partial(ask_by_grpc, stub, cases)] * 3,
            *[partial(streams.ask_for_text, session, server.url)] * 3,
            partial(streams.ask_in_a_stream, stub, cases, HANG_SECONDS),
            partial(streams.ask_to_count, stub, HANG_SECONDS),
        ]
        clients = [client(way, random.Random(rng.random()), until, report) for way in ways]
        reloading = reload(session, server.url, manifest, rng, until, report)
        watching = asyncio.ensure_future(watch(server, report))
        await asyncio.gather(strike(server, rng, until, report), reloading, *clients)
        watching.cancel()


def level(server, earlier):
    """Of the processes that live through the whole run; workers are replaced too often to leak."""
    for worker in server.children("workers"):
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.resume()
    wait_until(lambda: all_well(server))
    # The study's helper has a pipe until it leaves.
    for helper in server.children("workers.process.study_helper"):
        with contextlib.suppress(psutil.NoSuchProcess):
            helper.kill()
    # Connections close, and abandoned work ends, some time after the last client has left.
    readings = []
    for _ in range(SETTLING_READINGS):
        time.sleep(0.5)
        readings.append(read_level(server))
        _, descriptors, _ = earlier[0] if earlier else readings[-1]
        if [each[1:] for each in readings[-3:]] == [(descriptors, 0)] * 3:
            break
    return readings[-1]


def read_level(server):
    held = sum(each["bytes_held"] for each in server.http.get("/status").json()["ingresses"])
    lasting = [psutil.Process(server.process.pid), *server.children("app.ingress")]
    memory = sum(process.memory_info().rss for process in lasting) / 2**20
    return memory, sum(process.num_fds() for process in lasting), held


def run(seconds, seed, minilm, all_resident=False):
    report, rng = Report(), random.Random(seed)
    rounds = max(2, round(seconds / 60))
    with tempfile.TemporaryDirectory() as folder:
        paths = write_models(Path(folder))
        arguments = [paths["trap"].parent, paths["masked"], paths["sparse"], Path(folder, "split")]
        arguments += [path for name, path in paths.items() if name.startswith("table")]
        streamed = streams.write_models(Path(folder))
        arguments += [*streamed, "--allow-model-control"]
        if not all_resident:
            # On each worker one table fits beside the other models, and two do not.
            arguments += ["--model-memory", f"{TABLE_MIB * 3 // 2 + MINILM_MIB * minilm}MiB"]
        if minilm:
            paths["minilm"] = hf_hub_download(MINILM.removeprefix("hf://"), "onnx/model.onnx")
            arguments.append(f"minilm={MINILM}")
        cases = make_cases(paths, seed)
        with serving(*arguments, "--workers", 2, "--http-workers", 2, grpc=True) as server:
            # They are studied one by one, so the last would be late for its first request.
            for name in (*paths, *(path.name for path in streamed)):
                server.http.get(f"/v2/models/{name}").raise_for_status()
            manifest = Path(folder, "split/model.yaml")
            for _ in range(rounds):
                asyncio.run(run_round(server, manifest, cases, rng, seconds / rounds, report))
                report.levels.append(level(server, report.levels))
                print(_LEVEL.format(*report.levels[-1], len(report.faults)), flush=True)
            report.counts["evictions"] = int(traps.metric(server, "ortserve_model_evictions_total"))
            if (at := (log := server.log()).find("Traceback")) >= 0:
                report.faults.append(f"a traceback in the log:\n{log[at - 300 : at + 3000]}")
            report.log += log
    memory, descriptors, held = zip(*report.levels, strict=True)
    if memory[-1] > 1.1 * statistics.median(memory[: max(1, rounds // 3)]):
        report.faults.append(f"memory grew: {memory}")
    if len(set(descriptors)) > 1:
        report.faults.append(f"descriptors drifted: {descriptors}")
    if any(held):
        report.faults.append(f"slots were left held: {held}")
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--without-minilm", action="store_true")
    parser.add_argument("--all-resident", action="store_true")
    arguments = parser.parse_args()
    report = run(
        arguments.seconds, arguments.seed, not arguments.without_minilm, arguments.all_resident
    )
    print(f"{describe()}: {dict(report.counts)}")
    print(*report.faults[:20], f"{len(report.faults)} faults", sep="\n")
    if report.faults:
        with tempfile.NamedTemporaryFile("w", prefix="chaos-", suffix=".log", delete=False) as file:
            file.write(report.log)
        print(f"The server's log is in {file.name}")
    sys.exit(bool(report.faults))


if __name__ == "__main__":
    main()
