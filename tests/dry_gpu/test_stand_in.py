"""The stand-in refuses what CUDA does, and the server's checks fail on its zeros."""

import os
import re
import subprocess
import sys

import numpy as np

from benchmarks.exports import write_export
from tests.dry_gpu import DryGpu
from tests.graphs import save, scale
from tests.serving import ortserve, serving

LAUNCHES = """
import ctypes
class Dim3(ctypes.Structure):
    _fields_ = [(axis, ctypes.c_uint) for axis in "xyz"]
launch, one = ctypes.CDLL("libcudart.so.13").cudaLaunchKernel, (1, 1, 1)
for grid, block in [
    ((1 << 20, 65535, 1), (32, 32, 1)),
    ((0, 1, 1), one), ((1, 65536, 1), one), ((1, 1, 65536), one), (one, (32, 33, 1)),
]:
    print(launch(None, Dim3(*grid), Dim3(*block), None, ctypes.c_size_t(0), None))
"""
REPLAY = """
import sys, numpy, onnxruntime
from ortserve.workers.runners.gpu.buckets import run_options
from ortserve.workers.runners.gpu.cuda import CudaApi
api = CudaApi()
providers = [("CUDAExecutionProvider", api.provider_options(True))]
session = onnxruntime.InferenceSession(sys.argv[1], providers=providers)
binding, (x, y, other) = session.io_binding(), [api.allocate(16) for _ in range(3)]
binding.bind_input("x", "cuda", 0, numpy.float32, (1, 4), x)
binding.bind_output("y", "cuda", 0, numpy.float32, (1, 4), y)
for freed in (0, other, x):
    api.free(freed)
    api.launch(session, binding, run_options(1, wait=True))
    print("replayed")
"""


def python(folder, *arguments):
    environment = os.environ | DryGpu(folder, slowdown=0).environment
    command = [sys.executable, "-c", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_a_launch_has_cudas_limits(tmp_path):
    assert python(tmp_path, LAUNCHES).stdout.split() == ["0", "9", "9", "9", "9"]


def test_a_graph_whose_kernel_has_lost_its_memory_is_refused(tmp_path):
    result = python(tmp_path, REPLAY, save(scale(2), tmp_path / "m.onnx"))
    assert result.stdout.split() == ["replayed"] * 2, result.stderr
    assert "the graph uses memory that has been freed" in result.stderr


def test_a_device_that_computes_nothing_loses_every_tuned_path(tmp_path):
    environment = os.environ | DryGpu(tmp_path, agrees=0).environment | {"COLUMNS": "500"}
    shown = ortserve("inspect", write_export("vit", tmp_path).parent, env=environment).stdout
    assert re.findall(r"Which path was dropped\? +(.*?)  ", shown)[-2:] == ["TF32", "the GPU"]
    assert re.search(r"faster form agree\? +plain", shown) and "on the CPU instead" in shown


def test_its_clients_still_get_right_answers(tmp_path):
    folder, x = save(scale(2), tmp_path / "m/model.onnx").parent, np.ones((3, 4), np.float32)
    with serving(folder, env=DryGpu(tmp_path, agrees=0).environment) as server:
        assert server.infer("m", x=x)["y"].tolist() == (2 * x).tolist()
        assert "m: dropped the GPU for a plainer path" in server.log()
