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

import numpy as np
import onnxruntime

from ortserve.workers.ipc.cache import cached
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.samples import free_axes, make_inputs, make_shapes
from ortserve.workers.ipc.traits import ModelTraits
from ortserve.workers.runner import Device
from ortserve.workers.runners.gpu.shapes import Shapes, Unbindable
from ortserve.workers.sessions import open_session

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


def suits(traits: ModelTraits) -> bool:
    try:
        specs = Shapes(traits).specs
    except Unbindable:
        return False
    varying = [0] * traits.independent_rows
    return all(spec.shape is not None and free_axes(spec) == varying for spec in specs)


def profile(traits: ModelTraits) -> dict[str, str]:
    """Empty where a name such as `input:0` cannot be written in ONNX Runtime's syntax."""
    names = [spec.name for spec in traits.inputs if not spec.optional]
    if not traits.independent_rows or any(":" in name or "," in name for name in names):
        return {}
    most, options = _most_rows(traits), {}
    for bound, rows in (("min", 1), ("opt", min(_USUAL_ROWS, most)), ("max", most)):
        shapes = make_shapes(traits, rows, None)
        listed = (f"{name}:{'x'.join(map(str, shapes[name]))}" for name in names)
        options[f"trt_profile_{bound}_shapes"] = ",".join(listed)
    return options


def _most_rows(traits: ModelTraits) -> int:
    return min(traits.max_units, MOST_ROWS)


def open_engine(
    path: str,
    load_spec: LoadSpec,
    traits: ModelTraits,
    device: Device,
    stream: str | None,
    fp16: bool,
) -> Any:
    from ortserve.workers.runners.gpu.cuda import device_name

    options = {"trt_fp16_enable": str(fp16), **profile(traits)}
    # The provider's own cache does not notice a change in any of these.
    key = options, _most_rows(traits), version(), onnxruntime.__version__, device_name()

    def open_in(folder: Path) -> Any:
        engines = {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(folder)}
        on_stream = {"user_compute_stream": stream} if stream else {}
        chosen = options | engines | on_stream
        return open_session(path, load_spec, device, provider=PROVIDER, provider_options=chosen)

    def build(marker: Path) -> None:
        session = open_in(marker.parent)
        if traits.independent_rows and not profile(traits):
            # With no profile stated, the engine grows to cover the shapes that it has seen.
            for rows in (_most_rows(traits), 1):
                session.run(None, make_inputs(traits, rows, None, np.random.default_rng(0)))
        marker.touch()

    return open_in(cached(path, "tensorrt", key, build=build, name="built").parent)
