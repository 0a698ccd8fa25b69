"""Proves that ONNX Runtime can compute on this process's GPU, or says what it lacks."""

import contextlib
import ctypes
import io
import os
import re

from ortserve.workers.faults import DeviceError
from ortserve.workers.ipc.wheels import install_command, installed_wheels, wheel_problem

# What the locked ONNX Runtime is built on, and the first driver that runs it.
CUDA_MAJOR = 13
OLDEST_DRIVER = 580
LIBRARIES = (
    "libcudart.so.13",
    "libcublasLt.so.13",
    "libcublas.so.13",
    "libcurand.so.10",
    "libcudnn.so.9",
)


def prove_cuda() -> None:
    if problem := wheel_problem():
        raise DeviceError(problem)
    if "onnxruntime-gpu" not in installed_wheels():
        raise DeviceError(
            "The installed ONNX Runtime has no CUDA support; its GPU wheel is for Linux on x86-64. "
            "Pass --device cpu."
        )
    _check_driver()
    if missing := missing_libraries():
        raise DeviceError(
            f"NVIDIA's CUDA libraries are missing ({', '.join(missing)}). Add them with: "
            f"{install_command()}"
        )
    _run_once()


def missing_libraries() -> list[str]:
    """Loads NVIDIA's libraries, from their wheels or from the system, and names those not found."""
    import onnxruntime

    with contextlib.redirect_stdout(io.StringIO()):
        onnxruntime.preload_dlls()
    missing = []
    for name in LIBRARIES:
        try:
            ctypes.CDLL(name)
        except OSError:
            missing.append(name)
    return missing


def _check_driver() -> None:
    from cuda.bindings import driver

    try:
        _, version = driver.cuDriverGetVersion()
        (status,) = driver.cuInit(0)
    except RuntimeError:
        raise DeviceError(
            "CUDA lacks its driver: libcuda.so.1 was not found. Install NVIDIA's driver "
            f"{OLDEST_DRIVER} or later; a container needs --gpus all."
        ) from None
    if status != driver.CUresult.CUDA_SUCCESS:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        raise DeviceError(f"CUDA cannot start ({status.name}; CUDA_VISIBLE_DEVICES is {visible}).")
    if version // 1000 < CUDA_MAJOR:
        raise DeviceError(
            f"The NVIDIA driver runs CUDA {version // 1000}.{version % 1000 // 10}, and ONNX "
            f"Runtime needs CUDA {CUDA_MAJOR}. Install driver {OLDEST_DRIVER} or later."
        )


def _run_once() -> None:
    """A convolution and a product, since cuDNN and cuBLAS start only when first needed."""
    import numpy as np
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17]>
        probe (float[1, 1, 2, 2] x) => (float[1, 1, 1, 1] y) {
            sum = Conv(x, x)
            y = MatMul(sum, sum)
        }"""
    )
    provider, options = "CUDAExecutionProvider", onnxruntime.SessionOptions()
    # The default pool would pin a thread to every core of the host.
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, [provider], enable_fallback=0
        )
        if session.get_providers()[0] != provider:
            raise RuntimeError("its CUDA provider did not load")
        (result,) = session.run(None, {"x": np.ones((1, 1, 2, 2), np.float32)})
    except Exception as error:
        text = re.sub(r"\s+", " ", str(error))
        raise DeviceError(f"ONNX Runtime cannot compute on the GPU: {text}") from None
    if result.item() != 16:
        raise DeviceError(f"The GPU computes wrongly: 4 x 4 gave {result.item()}.")
