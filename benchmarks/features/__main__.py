"""python -m benchmarks.features [FEATURE...] [--ways WAY...] [--precision int8] [--models FOLDER]

Times every feature through its own route, /v2, gRPC and `ortserve predict`, with one client and a
small and a large request, beside the same work in bare ONNX Runtime in fp32. "Front" is the CPU
time outside the workers. `predict` gets a file of the request's rows, repeated, and its start is
left out. A model that is not in the folder yet is exported first, which needs the extra `export`.
"""

import argparse
import contextlib
import itertools
import json
import math
import re
import socket
import statistics
import tempfile
import time
from functools import partial
from http.client import HTTPResponse
from pathlib import Path

from benchmarks import workloads
from benchmarks.features.table import FEATURES, FRESH
from benchmarks.hardware import describe
from benchmarks.host_cost import cpu_by_role
from ortserve.app.bench.generator import http_request
from ortserve.app.bench.inputs import encode
from ortserve.app.formats import hub
from ortserve.workers.ipc.tensors import DTYPES
from tests import rpc
from tests.serving import ortserve, serving

WAYS = ("route", "v2", "grpc", "predict")
SIZES = ("small", "large")
LONG_SECONDS = 0.25


def run_command(*arguments):
    result = ortserve(*arguments)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return result.stderr


def folder_of(feature, models):
    if feature.source == "tiny":
        return workloads.tiny().path.parent
    if feature.source.startswith("hf://"):
        return hub.download(hub.Address.parse(feature.source)).folder
    if not (folder := models / feature.source.partition("/")[2]).exists():
        run_command("export", feature.source, folder)
    return folder


def timed(work, seconds, pid=None, warm=False):
    """The median seconds of `work` after a first use, and the mean CPU of the server's front."""

    def front():
        return sum(s for role, s in cpu_by_role(pid).items() if role != "worker") if pid else 0.0

    if not warm:
        work()
    before, times = front(), []
    while not times or sum(times) < seconds:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times), (front() - before) / len(times)


def poster(server, line, path, **request):
    """Sends bytes that are encoded already, so that the client's own time is small."""
    built = server.http.build_request("POST", path, **request)
    kept = {k: v for k, v in built.headers.items() if k.startswith(("content-type", "inference"))}
    data = http_request(server.url + path, built.read(), kept)

    numbers = itertools.count(10**7) if FRESH.encode() in data else None

    def post():
        line.sendall(data.replace(FRESH.encode(), b"%d" % next(numbers)) if numbers else data)
        with contextlib.closing(HTTPResponse(line)) as response:
            response.begin()
            body = response.read()
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}: {body[:300]}")
        return body

    return post


def served_ways(feature, folder, rows, server, line, channel):
    ways = {"route": poster(server, line, feature.path, **feature.request(rows))}
    if feature.feed:
        ports = server.http.get("/v2/models/model").json()["inputs"]
        inputs = {
            p["name"]: (DTYPES[p["datatype"]], p["shape"]) for p in ports if "optional" not in p
        }
        feed = feature.feed(folder, rows, inputs)
        body, headers = encode(feed, binary=True)
        ways["v2"] = poster(server, line, workloads.INFER, content=body, headers=headers)
        message = rpc.request("model", **feed).SerializeToString()
        ways["grpc"] = partial(channel.unary_unary(rpc.SERVICE + "ModelInfer"), message)
    return ways


def predict_seconds(feature, model, rows, repeats, flags):
    """For as many rows as one request has."""
    lines = [feature.line(row) for row in rows] * repeats
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(lines[0], bytes):
            (source := Path(scratch, "in")).mkdir()
            for number, file in enumerate(lines):
                (source / f"{number}.{'wav' if file[:4] == b'RIFF' else 'jpg'}").write_bytes(file)
        else:
            (source := Path(scratch, "in.jsonl")).write_text("\n".join(map(json.dumps, lines)))
        files = "--input", source, "--output", Path(scratch, "out.jsonl")
        said = run_command("predict", model, *files, *flags)
    return float(re.findall(r" rows in ([\d.]+) s", said)[-1]) / repeats


def show(feature, size, way, bare, seconds, front=None):
    cpu = "" if front is None else f"{front * 1e3:10.3f}"
    figures = f"{bare * 1e3:10.3f}{seconds * 1e3:11.3f}{seconds / bare:9.2f}{cpu}"
    print(f"{feature.name:15}{size:7}{way:8}{figures}", flush=True)


def measure(feature, options):
    folder = folder_of(feature, options.models)
    model = feature.source if feature.source.startswith("hf://") else folder
    flags = "--device", "cpu", "--precision", options.precision
    requests, bares = {size: getattr(feature, size)() for size in options.sizes}, {}
    with (
        serving(f"model={model}", *flags, env={"ORTSERVE_WORKERS": ""}, grpc=True) as server,
        socket.create_connection(("127.0.0.1", server.port)) as line,
        rpc.channel(server) as channel,
    ):
        for size, rows in requests.items():
            ways = served_ways(feature, folder, rows, server, line, channel)
            reply = ways["route"]()
            work = feature.bare(feature, folder, rows, reply[:1] == b"{" and json.loads(reply))
            bare = bares[size] = timed(work, options.seconds)[0]
            # The model has had its first use, and beside a long run a way's own is nothing.
            timing = options.seconds, server.process.pid, bare > LONG_SECONDS
            for way in (way for way in options.ways if way in ways):
                show(feature, size, way, bare, *timed(ways[way], *timing))
    for size, rows in requests.items() if feature.line and "predict" in options.ways else ():
        repeats = max(2, min(math.ceil(2 * options.seconds / bares[size]), 200_000 // len(rows)))
        seconds = predict_seconds(feature, model, rows, repeats, flags)
        show(feature, size, "predict", bares[size], seconds)


def main():
    names = [feature.name for feature in FEATURES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", help=f"of {', '.join(names)}; all by default")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--models", type=Path, default=workloads.CACHE / "exports")
    parser.add_argument("--seconds", type=float, default=0.5, help="at least, for each figure")
    options = parser.parse_args()
    if unknown := set(options.features) - set(names):
        parser.error(f"no such feature: {', '.join(unknown)}")
    print(f"{describe()}, {options.precision}. Milliseconds for each request.")
    print(f"{'feature':15}{'size':7}{'way':8}{'bare':>10}{'ours':>11}{'ratio':>9}{'front':>10}")
    for feature in FEATURES:
        if feature.name in (options.features or names):
            measure(feature, options)


if __name__ == "__main__":
    main()
