"""Runs at the start of every Python process on a dry GPU, and patches some modules as they load."""

import ctypes
import importlib.abc
import importlib.machinery
import os
import sys
import types

# The calls that give a result, by whether C takes its address first or last.
RESULT_FIRST = {
    *("cudaMalloc", "cudaMallocHost", "cudaHostAlloc", "cudaEventCreate"),
    *("cudaEventCreateWithFlags", "cudaStreamCreate", "cudaStreamCreateWithFlags"),
}
RESULT_LAST = {"cudaStreamIsCapturing", "cudaStreamEndCapture"}


def redirect(runtime):
    """cuda.bindings links the real runtime statically, so no library path can replace it."""
    library = ctypes.CDLL("libcudart.so.13")

    def stand_in(name):
        function = getattr(library, name)
        first, last = name in RESULT_FIRST, name in RESULT_LAST
        kind = runtime.cudaStreamCaptureStatus if name == "cudaStreamIsCapturing" else int

        def call(*values):
            result = ctypes.c_size_t()
            address = [ctypes.byref(result)]
            arguments = [ctypes.c_size_t(int(value)) for value in values]
            status = runtime.cudaError_t(function(*address * first, *arguments, *address * last))
            return (status, kind(result.value)) if first or last else (status,)

        return call

    def memory():
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        status = library.cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total))
        return runtime.cudaError_t(status), free.value, total.value

    for name in dir(runtime):
        if name.startswith("cuda") and hasattr(library, name):
            setattr(runtime, name, stand_in(name))
    runtime.cudaMemGetInfo = memory
    properties = types.SimpleNamespace(name=b"Dry GPU")
    runtime.cudaGetDeviceProperties = lambda device: (runtime.cudaError_t(0), properties)


def skip_the_proof(readiness):
    """It checks a sum, which no kernel here computes."""
    readiness._run_once = lambda: None


def agree_in_shape(agreement):
    """Zeros would fail every comparison with the CPU, and no tuned path would be left to watch."""
    error = agreement._error

    def agreeing(actual, expected):
        error(actual, expected)  # For the time that it takes.
        return 0.0 if actual.shape == expected.shape else float("inf")

    if os.environ.get("DRY_AGREES") != "0":
        agreement._error = agreeing


def favour_every_form(trial):
    """No kernel takes any time here, so noise would decide which form a test gets to watch."""
    if os.environ.get("DRY_FORMS_WIN") == "1":
        trial._speedup = lambda *_: 2.0


PATCHES = {
    "ortserve.workers.forms.trial": favour_every_form,
    "ortserve.workers.forms.agreement": agree_in_shape,
    "cuda.bindings.runtime": redirect,
    "ortserve.workers.runners.gpu.readiness": skip_the_proof,
}


class Patcher(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in PATCHES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            PATCHES[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, Patcher())
