"""Which rewrites suit a graph that answers in one run, and how each form of it is opened."""

import os
from typing import Any

from ortserve.workers.forms import rewrites
from ortserve.workers.forms.table import Form, offered
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.traits import ModelTraits
from ortserve.workers.runner import Device
from ortserve.workers.runners import gpu
from ortserve.workers.runners.gpu import tensorrt
from ortserve.workers.sessions import open_session
from ortserve.workers.study.model_file import read_model

# A GPU spends longer on launching a model this small than any form could save.
_TINY_BYTES = 1 << 20


def candidates(path: str, load_spec: LoadSpec, traits: ModelTraits, device: Device) -> list[Form]:
    """On a CPU, fusing costs seconds for little gain, so there it must be asked for."""
    on_gpu, steps = device.kind == "cuda", []
    unasked = load_spec.forms == "auto" and on_gpu and load_spec.graph_level == "all"
    if load_spec.forms == "all" or unasked:
        graph = read_model(path).graph
        operators = {node.op_type for node in graph.node}
        external = any(tensor.external_data for tensor in graph.initializer)
        if load_spec.forms == "all" or external or os.path.getsize(path) > _TINY_BYTES:
            steps += ["fused"] * ({"Softmax", "MatMul", "Transpose"} <= operators)
            steps += ["channels-last"] * (on_gpu and "Conv" in operators)
            # TensorRT has no switch for TF32, which it always may use.
            if on_gpu and load_spec.tf32 and tensorrt.version() and tensorrt.suits(traits):
                steps.append("tensorrt")
    return offered(steps, load_spec, device)


def hardware(device: Device) -> tuple[object, ...]:
    """What a trial's verdict depends on, beyond the CPU."""
    if device.kind == "cuda":
        from ortserve.workers.runners.gpu.cuda import device_name

        return device_name(), tensorrt.version()
    return (gpu.binds(device),)


def file_of(path: str, traits: ModelTraits) -> str:
    """The file of the form that the traits name."""
    steps = traits.form.split("+")
    if "fused" in steps:
        path = rewrites.fused(path, traits)
    return rewrites.halved(path) if "fp16" in steps and "tensorrt" not in steps else path


def open_file(
    file: str, load_spec: LoadSpec, traits: ModelTraits, device: Device, options: dict[str, str]
) -> Any:
    """A session on what `file_of` gave. The options are the device's provider's."""
    steps = traits.form.split("+")
    if "tensorrt" in steps:
        stream = options.get("user_compute_stream")
        return tensorrt.open_engine(file, load_spec, traits, device, stream, "fp16" in steps)
    if "channels-last" in steps:
        options = options | {"prefer_nhwc": "1"}
    return open_session(file, load_spec, device, provider_options=options)


def open_form(path: str, load_spec: LoadSpec, traits: ModelTraits, device: Device) -> Any:
    return open_file(file_of(path, traits), load_spec, traits, device, {})
