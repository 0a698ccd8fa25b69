"""ONNX Runtime's TensorRT provider, for models in which nothing but the number of rows varies.

An engine is built for a range of shapes and fails outside it. A cap on rows keeps every batch
within that range; no cap could do so for rows and length together without vast buffers.
"""

import contextlib
import ctypes
import functools
import importlib
from pathlib import Path
from typing import Any

import onnxruntime

from workers.cache import cached
from workers.findings import Findings
from workers.gpu.layout import Layout, Unbindable
from workers.recipe import Recipe
from workers.runner import Device
from workers.sessions import open_session

PROVIDER = "TensorrtExecutionProvider"
MOST_ROWS = 256
_USUAL_ROWS = 32


@functools.cache
def version() -> int | None:
    """None where TensorRT is not installed."""
    if PROVIDER not in onnxruntime.get_available_providers():
        return None
    # NVIDIA's wheel loads its libraries when it is imported.
    with contextlib.suppress(ImportError):
        importlib.import_module("tensorrt_libs")
    try:
        ctypes.CDLL("libnvonnxparser.so.10")
        return int(ctypes.CDLL("libnvinfer.so.10").getInferLibVersion())
    except OSError:
        return None


def suits(findings: Findings) -> bool:
    try:
        return Layout(findings).padding is None
    except Unbindable:
        return False


def profile(findings: Findings) -> dict[str, str]:
    if not findings.independent_rows:
        return {}
    most = min(findings.max_units, MOST_ROWS)
    inputs = Layout(findings).inputs.values()
    return {
        f"trt_profile_{bound}_shapes": ",".join(
            f"{tensor.name}:{'x'.join(map(str, tensor.shape(rows, 1)))}" for tensor in inputs
        )
        for bound, rows in (("min", 1), ("opt", min(_USUAL_ROWS, most)), ("max", most))
    }


def open_engine(
    path: str, recipe: Recipe, findings: Findings, device: Device, stream: str | None, fp16: bool
) -> Any:
    from workers.gpu.cuda import device_name

    options = {"device_id": "0", "trt_fp16_enable": str(fp16), **profile(findings)}
    # The provider's own cache does not notice a change in any of these.
    key = sorted(options.items()), version(), onnxruntime.__version__, device_name()

    def open_in(folder: Path) -> Any:
        engines = {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(folder)}
        on_stream = {"user_compute_stream": stream} if stream else {}
        chosen = options | engines | on_stream
        return open_session(path, recipe, device, provider=PROVIDER, provider_options=chosen)

    def build(marker: Path) -> None:
        open_in(marker.parent)
        marker.touch()

    return open_in(cached(path, "tensorrt", key, build=build, name="built").parent)
