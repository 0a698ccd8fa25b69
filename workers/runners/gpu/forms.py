"""Which rewrites suit a graph that answers in one run, and how each form of it is opened."""

from typing import Any

from ortserve.workers.forms import graph
from ortserve.workers.forms.table import Form, offered
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.traits import ModelTraits
from ortserve.workers.runner import Device
from ortserve.workers.runners import gpu
from ortserve.workers.runners.gpu import tensorrt
from ortserve.workers.sessions import open_session


def candidates(path: str, load_spec: LoadSpec, traits: ModelTraits, device: Device) -> list[Form]:
    steps = graph.suited_rewrites(path, load_spec, device)
    # TensorRT has no switch for TF32, which it always may use.
    may_build = device.kind == "cuda" and load_spec.tf32 and tensorrt.version()
    if may_build and tensorrt.suits(traits) and graph.is_worth_rewriting(path, load_spec, device):
        steps.append("tensorrt")
    return offered(steps, load_spec, device)


def hardware(device: Device) -> tuple[object, ...]:
    """What a trial's verdict depends on, beyond the CPU."""
    if device.kind == "cuda":
        from ortserve.workers.runners.gpu.cuda import device_name

        return device_name(), tensorrt.version()
    return (gpu.binds(device),)


def open_file(
    file: str, load_spec: LoadSpec, traits: ModelTraits, device: Device, options: dict[str, str]
) -> Any:
    """A session on what `graph.file_of` gave. The options are the device's provider's."""
    form = Form.named(traits.form)
    if "tensorrt" in form.rewrites:
        stream, half = options.get("user_compute_stream"), form.precision == "fp16"
        return tensorrt.open_engine(file, load_spec, traits, device, stream, half)
    if "channels-last" in form.rewrites:
        options = options | {"prefer_nhwc": "1"}
    return open_session(file, graph.session_spec(load_spec, form), device, provider_options=options)


def open_form(path: str, load_spec: LoadSpec, traits: ModelTraits, device: Device) -> Any:
    return open_file(graph.file_of(path, load_spec, traits), load_spec, traits, device, {})
