"""python -m benchmarks.host_cost [--beside CHECKOUT] [--peer] [--gpu]

The CPU that each process spends on a small request, under wrk. The servers take turns, so ratios
hold on a machine whose speed drifts. --gpu adds MiniLM, and is meant for the dry GPU, where the
model costs the host nothing.
"""

import argparse
import contextlib
import ctypes
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, replace

import psutil

from benchmarks import workloads
from benchmarks.hardware import describe
from benchmarks.peers import contenders
from benchmarks.workloads import INFER
from tests.serving import MINILM, serving

TEXT = (
    "The ferry left the harbour an hour late, and nobody on board seemed to mind the delay at all."
)
# Every request gets its own number in the place of this mark.
FRESH = "@"
_SCRIPT = """
wrk.method, wrk.headers["Content-Type"], wrk.body = "POST", "application/json", [==[%s]==]
if wrk.body:find("@") then
  local count, before, after = 1e9
  function request()
    if not before then
      local body = wrk.body:gsub("@", "@@@@@@@@@@")
      before, after = wrk.format(nil, nil, nil, body):match("(.-)@+(.*)")
    end
    count = count + 1
    return before .. count .. after
  end
end
function done(_, latency) print("median", latency:percentile(50)) end
"""


@dataclass(frozen=True)
class Case:
    name: str
    path: str
    body: dict
    connections: int = 64


def tiny_cases():
    row = workloads.tiny().feeds[0]["x"]
    body = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 16], "data": row[0].tolist()}]
    }
    return [
        Case("tiny, the same JSON", INFER, body),
        Case("tiny, a fresh id", INFER, {"id": FRESH, **body}),
        Case("tiny, :predict", "/v1/models/model:predict", {"instances": row.tolist()}),
        Case("tiny, alone", INFER, body, connections=1),
        Case("tiny, alone, a fresh id", INFER, {"id": FRESH, **body}, connections=1),
    ]


def minilm_cases():
    def embed(name, texts, **more):
        return Case(name, "/v1/embeddings", {"model": "model", "input": texts, **more}, 128)

    values = {"input_ids": 2000, "attention_mask": 1, "token_type_ids": 0}
    inputs = [
        {"name": name, "shape": [1, 32], "datatype": "INT64", "data": [value] * 32}
        for name, value in values.items()
    ]
    row = {"id": FRESH, "parameters": {"binary_data_output": True}, "inputs": inputs}
    return [
        embed("one text, base64", TEXT, encoding_format="base64"),
        embed("one text, floats", TEXT),
        Case("one row of tensors, a fresh id", INFER, row, 128),
    ]


def cpu_by_role(pid):
    """Seconds, to the nanosecond: `cpu_times` counts hundredths."""
    parent, spent = psutil.Process(pid), defaultdict(float)
    for process in (parent, *parent.children(recursive=True)):
        module = process.cmdline()[-1]
        role = {"ortserve.workers": "worker", "ortserve.app.ingress": "ingress"}.get(
            module, "scheduler"
        )
        clock = ctypes.c_int()
        if error := ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)):
            raise OSError(error, os.strerror(error))
        spent[role] += time.clock_gettime(clock.value)
    return spent


def measure(pid, origin, case, seconds):
    """Microseconds for each request: of CPU by role, and of latency."""
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(_SCRIPT % json.dumps(case.body))
        script.flush()
        before = cpu_by_role(pid)
        options = ["-t1", f"-c{case.connections}", f"-d{seconds}s", "-s", script.name]
        report = subprocess.check_output(["wrk", *options, origin + case.path], text=True)
    if "Non-2xx" in report:
        raise RuntimeError(f"{case.name}: some requests failed\n{report}")
    count = int(re.search(r"(\d+) requests in", report)[1])
    spent = {role: (now - before[role]) / count * 1e6 for role, now in cpu_by_role(pid).items()}
    median = float(re.search(r"median\s+(\d+)", report)[1])
    return {"CPU": sum(spent.values()), **(spent if len(spent) > 1 else {}), "latency": median}


@contextlib.contextmanager
def code_from(checkout):
    """Servers started meanwhile import ortserve from there."""
    if checkout and not os.path.isdir(checkout := os.path.join(checkout, "src")):
        raise SystemExit(f"{checkout} does not exist")
    earlier = os.environ.get("PYTHONPATH", "")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [checkout, earlier]))
    try:
        yield
    finally:
        os.environ["PYTHONPATH"] = earlier


def start_all(stack, arguments):
    """For each server: its name, process id, address, cases, and a context for its turn."""
    tiny, cores, cases = workloads.tiny(), sorted(os.sched_getaffinity(0)), tiny_cases()
    ours = replace(contenders.OURS, arguments=("--device", "cpu"))
    entrants = [(ours, "", cases), (replace(contenders.FASTAPI, environment=None), "", cases[:1])]
    if arguments.beside:
        entrants.append((replace(ours, name=arguments.beside), arguments.beside, cases))
    if arguments.peer:
        peers = [peer for peer in contenders.batching_peers(32) if peer.environment == "mosec"]
        entrants += [(peer, "", cases[:2]) for peer in peers]
    for contender, checkout, own in entrants:
        with code_from(checkout):
            server = stack.enter_context(contenders.start(contender, tiny, cores))
        yield contender.name, server.process.pid, server.url.removesuffix(INFER), own, server.turn
    for checkout in dict.fromkeys(["", arguments.beside or ""]) if arguments.gpu else ():
        with code_from(checkout):
            server = stack.enter_context(serving(f"model={MINILM}", "--device", "cuda"))
        name = checkout or ours.name
        yield name, server.process.pid, server.url, minilm_cases(), contextlib.nullcontext


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", metavar="CHECKOUT", help="another commit's working tree")
    parser.add_argument("--peer", action="store_true", help="mosec, the peer that costs least")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2)
    arguments = parser.parse_args()
    samples = defaultdict(list)
    with contextlib.ExitStack() as stack:
        servers = list(start_all(stack, arguments))
        for _ in range(arguments.rounds):
            for name, pid, origin, cases, turn in servers:
                with turn():
                    for case in cases:
                        samples[name, case.name].append(
                            measure(pid, origin, case, arguments.seconds)
                        )
    medians = {
        key: {figure: statistics.median(run[figure] for run in runs) for figure in runs[0]}
        for key, runs in samples.items()
    }
    plain = medians[contenders.FASTAPI.name, tiny_cases()[0].name]["CPU"]
    print(f"{describe()}. Microseconds for each request, medians of {arguments.rounds} rounds.")
    for (name, case), figures in medians.items():
        listed = ", ".join(f"{figure} {value:.1f}" for figure, value in figures.items())
        print(f"{name:16} {case:31} {figures['CPU'] / plain:.3f} of FastAPI's CPU: {listed}")


if __name__ == "__main__":
    main()
