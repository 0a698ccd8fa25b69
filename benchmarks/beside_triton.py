"""python -m benchmarks.beside_triton {cpu,fan-out}

Both servers get the same repository, and take turns. Triton is that of the nvidia-pytriton wheel,
which runs ONNX Runtime inside its Python backend.

cpu: each server's CPU for a request to the tiny model over gRPC, with 64 in flight.
fan-out: the time in which a model.py has a model work through a 64 MB volume, with async_exec.
"""

import argparse
import asyncio
import contextlib
import os
import runpy
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import grpc
import numpy as np
import psutil

from benchmarks import volume, workloads
from benchmarks.hardware import describe
from benchmarks.host_cost import cpu_by_role
from benchmarks.triton_server import triton_serving
from tests import rpc
from tests.serving import serving

IN_FLIGHT = 64
CPU_TARGET, SCALING_TARGET, FAN_OUT_TARGET = 2.0, 1.5, 2.0
TILE, HALO = 64, 5
FAN_OUT = f"""
import asyncio, itertools
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    async def execute(self, requests):
        return [await self.answer(request) for request in requests]

    async def answer(self, request):
        volume = pb_utils.get_input_tensor_by_name(request, "volume").as_numpy()
        padded, edges = np.pad(volume, {HALO}, mode="edge"), np.empty_like(volume)

        async def run(corner):
            tile = padded[tuple(slice(n, n + {TILE + 2 * HALO}) for n in corner)]
            inputs = [pb_utils.Tensor("tile", np.ascontiguousarray(tile[None, None]))]
            response = await pb_utils.InferenceRequest(
                model_name="detector", requested_output_names=["edges"], inputs=inputs
            ).async_exec()
            found = pb_utils.get_output_tensor_by_name(response, "edges").as_numpy()
            edges[tuple(slice(n, n + {TILE}) for n in corner)] = found[0, 0]

        corners = itertools.product(*(range(0, size, {TILE}) for size in volume.shape))
        await asyncio.gather(*map(run, corners))
        return pb_utils.InferenceResponse([pb_utils.Tensor("edges", edges)])
"""


def configure(folder, kind, rows, inputs, outputs, more=""):
    (folder / "1").mkdir(parents=True, exist_ok=True)
    tensors = "\n".join(
        f'{side} {{ name: "{name}" data_type: TYPE_FP32 dims: {dims} }}'
        for side, (name, dims) in (("input", inputs), ("output", outputs))
    )
    (folder / "config.pbtxt").write_text(f"{kind}\nmax_batch_size: {rows}\n{tensors}\n{more}\n")


def cpu_of(server):
    return sum(cpu_by_role(server.process.pid).values())


async def send(server, message, count, streamed):
    """With bytes that are already encoded, so that the client leaves the cores to the server."""
    async with grpc.aio.insecure_channel(server.grpc_address, rpc.OWN_CONNECTION) as channel:
        infer = channel.unary_unary(rpc.SERVICE + "ModelInfer")
        first = await infer(message)

        async def unary():
            for _ in range(count // IN_FLIGHT):
                assert len(await infer(message)) == len(first)

        if streamed:
            stream = channel.stream_stream(rpc.SERVICE + "ModelStreamInfer")()
            for number in range(count + IN_FLIGHT):
                if number >= IN_FLIGHT:
                    assert len(await stream.read()) > len(first)
                if number < count:
                    await stream.write(message)
        else:
            await asyncio.gather(*(unary() for _ in range(IN_FLIGHT)))
    return rpc.arrays(rpc.pb.ModelInferResponse.FromString(first))["y"]


def cpu(root, stack, options):
    tiny, count = workloads.tiny(), IN_FLIGHT * 80
    onnx = 'platform: "onnxruntime_onnx"'
    configure(root / "tiny", onnx, 32, ("x", [16]), ("y", [4]), "dynamic_batching { }")
    shutil.copy(tiny.path, root / "tiny" / "1" / "model.onnx")
    servers = {
        "ortserve": stack.enter_context(serving(root, grpc=True)),
        "Triton": stack.enter_context(triton_serving(root)),
    }
    message = rpc.request("tiny", **tiny.feeds[0]).SerializeToString()
    samples, answers = defaultdict(list), []
    for _ in range(options.rounds):
        for streamed in (False, True):
            for name, server in servers.items():
                before = cpu_of(server)
                answers.append(asyncio.run(send(server, message, count, streamed)))
                samples[name, streamed].append((cpu_of(server) - before) / count * 1e6)
    np.testing.assert_allclose(answers, [answers[0]] * len(answers), rtol=1e-5)
    ratios = []
    for streamed, method in enumerate(("ModelInfer", "ModelStreamInfer")):
        ours, theirs = (statistics.median(samples[name, streamed]) for name in servers)
        ratios.append(ours / theirs)
        print(f"{method}: {ours:.0f} µs of CPU a request, Triton {theirs:.0f}: {ratios[-1]:.2f}x")
    return ratios[0] <= CPU_TARGET


def fan_out(root, stack, options):
    cores = sorted(os.sched_getaffinity(0))[:2]
    cube = [-1, -1, -1]
    entry = root / volume.EXAMPLE.name
    configure(entry, 'backend: "python"', 0, ("volume", cube), ("edges", cube))
    (entry / "1" / "model.py").write_text(FAN_OUT)
    detector, tile = root / "detector", [1, *[TILE + 2 * HALO] * 3]
    data = np.random.default_rng(0).random((256,) * 3, np.float32)
    export = runpy.run_path(str(volume.EXAMPLE / "export.py"))["export"]
    (detector / "1").mkdir(parents=True)
    export(detector / "1", options.scales)
    (detector / "1" / "detector.onnx").rename(detector / "1" / "model.onnx")
    servers = {}
    for count in (1, 2):
        group = f"instance_group {{ count: {count} kind: KIND_CPU }}"
        shapes = ("tile", tile), ("edges", [1, *[TILE] * 3])
        configure(detector, 'platform: "onnxruntime_onnx"', 1, *shapes, group)
        servers[f"Triton, {count}"] = stack.enter_context(triton_serving(root))
    for count in (1, 2):
        taskset = ("taskset", "-c", ",".join(map(str, cores[:count])))
        server = stack.enter_context(serving(root, "--workers", count, prefix=taskset))
        servers[f"ortserve, {count}"] = server
        # Each worker has one core, as each of Triton's instances has one thread. The rest has both.
        (ingress,) = server.children("app.ingress")
        volume.pin([psutil.Process(server.process.pid), ingress, *ingress.children()], cores)
    seconds, spent, answers = defaultdict(list), defaultdict(list), {}
    for _ in range(options.rounds + 1):
        for name, server in servers.items():
            edges = answers[name] = np.zeros_like(data)
            before, began = cpu_of(server), time.perf_counter()
            volume.request(server, data, edges)
            seconds[name].append(time.perf_counter() - began)
            spent[name].append(cpu_of(server) - before)
    assert all(np.allclose(edges, answers["Triton, 1"], atol=1e-5) for edges in answers.values())
    # The first round warms up.
    wall = {name: statistics.median(values[1:]) for name, values in seconds.items()}
    for name in servers:
        busy = statistics.median(spent[name][1:])
        print(f"{name} at once: {wall[name]:.2f} s, with {busy:.2f} s of CPU")
    one, two = wall["ortserve, 1"], wall["ortserve, 2"]
    default, tuned = wall["Triton, 1"] / two, wall["Triton, 2"] / two
    print(f"Two workers are {one / two:.2f}x as fast as one (target {SCALING_TARGET}x),")
    print(f"{default:.2f}x as Triton with one instance (target {FAN_OUT_TARGET}x),")
    print(f"and {tuned:.2f}x as Triton with two (the same target)")
    return one / two >= SCALING_TARGET and min(default, tuned) >= FAN_OUT_TARGET


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contest", choices=("cpu", "fan-out"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--scales", type=int, default=1, choices=range(1, 5), help="of the detector"
    )
    options = parser.parse_args()
    print(f"{describe()}. Medians of {options.rounds} rounds.")
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        met = (cpu if options.contest == "cpu" else fan_out)(Path(scratch), stack, options)
    sys.exit(0 if met else "A target was missed.")


if __name__ == "__main__":
    main()
