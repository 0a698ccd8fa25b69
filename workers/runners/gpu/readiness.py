"""Proves that ONNX Runtime can compute on this process's GPU, or says what it lacks."""

import contextlib
import ctypes
import io
import os
import re
import shlex
import sys
from importlib import metadata, util
from pathlib import Path

from ortserve.workers.faults import DeviceError

# What the locked ONNX Runtime is built on, and the first driver that runs it.
CUDA_MAJOR = 13
OLDEST_DRIVER = 580
TENSORRT = "tensorrt-cu13-libs>=10.14,<11"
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


def installed_wheels() -> dict[str, str]:
    """The version of each ONNX Runtime distribution that is installed."""
    versions = {}
    for name in ("onnxruntime", "onnxruntime-gpu"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def wheel_problem() -> str | None:
    wheels = installed_wheels()
    if len(wheels) < 2:
        return None
    again = shlex.quote(f"onnxruntime-gpu=={wheels['onnxruntime-gpu']}")
    return (
        "Both onnxruntime and onnxruntime-gpu are installed, and they overwrite each other's "
        f"files. Keep one: {_pip('uninstall')} onnxruntime onnxruntime-gpu && "
        f"{_pip('install')} {again}"
    )


def missing_libraries() -> list[str]:
    """Loads NVIDIA's libraries, from their wheels or from the system, and names those not found."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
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


def install_command() -> str:
    """The command that adds the `cuda` extra to the environment that is running."""
    checkout = Path(__file__).resolve().parents[3]
    setup = checkout / "scripts" / "setup"
    if setup.exists() and Path(sys.prefix).resolve() == (checkout / ".venv").resolve():
        return f"{shlex.quote('scripts/setup' if Path.cwd() == checkout else str(setup))} cuda"
    version = installed_wheels()["onnxruntime-gpu"]
    return f"{_pip('install')} {shlex.quote(f'onnxruntime-gpu[cuda,cudnn]=={version}')}"


def tensorrt_command() -> str:
    """A plain install takes a later release than the one that ONNX Runtime links."""
    return f"{_pip('install')} {shlex.quote(TENSORRT)}"


def _pip(verb: str) -> str:
    python = shlex.quote(sys.executable)
    if util.find_spec("pip"):
        return f"{python} -m pip {verb}"
    return f"uv pip {verb} --python {python}"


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
    provider = "CUDAExecutionProvider"
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), _one_thread(), [provider], enable_fallback=0
        )
        if session.get_providers()[0] != provider:
            raise RuntimeError("its CUDA provider did not load")
        (result,) = session.run(None, {"x": np.ones((1, 1, 2, 2), np.float32)})
    except Exception as error:
        text = re.sub(r"\s+", " ", str(error))
        raise DeviceError(f"ONNX Runtime cannot compute on the GPU: {text}") from None
    if result.item() != 16:
        raise DeviceError(f"The GPU computes wrongly: 4 x 4 gave {result.item()}.")


def _one_thread() -> object:
    import onnxruntime

    # The default pool would pin a thread to every core of the host.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return options
