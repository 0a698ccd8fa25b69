"""Opens ONNX Runtime sessions that run where they were asked to, or not at all."""

import contextlib
import functools
import mmap
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import onnxruntime as ort

from ortserve.workers import meanwhile
from ortserve.workers.faults import DeviceError, LoadError, plain_words
from ortserve.workers.ipc import cache, weights
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.traits import Finding
from ortserve.workers.runner import Device

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"

# A rejected request is the client's news, and ONNX Runtime would log each one as an error.
FATAL_ONLY = 4
_GRAPH_LEVELS = {
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
}
# Triton's parameters number the choices that the CUDA provider names.
_CUDA_CHOICES = {
    "cudnn_conv_algo_search": {"0": "EXHAUSTIVE", "1": "HEURISTIC", "2": "DEFAULT"},
    "arena_extend_strategy": {"0": "kNextPowerOfTwo", "1": "kSameAsRequested"},
    "cudnn_conv_use_max_workspace": {},
    "do_copy_in_default_stream": {},
    "gpu_mem_limit": {},
}
_SHRINKAGE = "memory.enable_memory_arena_shrinkage"
# ONNX Runtime keeps arithmetic on shapes on the CPU on purpose, where it costs nothing.
_SHAPE_ARITHMETIC = {
    *("Shape", "Size", "Gather", "Slice", "Concat", "Squeeze", "Unsqueeze", "Reshape", "Split"),
    *("Cast", "Add", "Sub", "Mul", "Div", "Equal", "Where", "Identity", "Constant", "Sqrt"),
}


def open_session(
    model: str | bytes,
    load_spec: LoadSpec,
    device: Device,
    *,
    provider_options: dict[str, str] | None = None,
    provider: str | None = None,
) -> ort.InferenceSession:
    """A session on `provider`, by default the device's own, to which `provider_options` go.

    Raises LoadError where the model is at fault, and DeviceError where the provider is missing.
    """
    providers = _providers(load_spec, device, provider, provider_options or {})
    wanted = providers[0][0]
    if wanted not in ort.get_available_providers():
        raise DeviceError(f"this build of ONNX Runtime has no {wanted}")
    if wanted != CPU:
        _find_nvidia_libraries()
    options = _session_options(load_spec, device)
    try:
        session = meanwhile.aside(lambda: _open(model, options, providers))
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise LoadError(f"ONNX Runtime cannot load it: {plain_words(error)}") from error
    # A provider whose libraries are missing is dropped with no error, whatever enable_fallback is.
    if session.get_providers()[0] != wanted:
        raise DeviceError(f"{wanted} did not start; `ortserve doctor` says what it lacks")
    return session


def _open(
    model: str | bytes, options: ort.SessionOptions, providers: list[tuple[str, dict[str, str]]]
) -> ort.InferenceSession:
    """ONNX Runtime maps external weights, so writing into their file would change a loaded model.

    Only the cache's files never change. Of any other, the session gets a copy. It does of those
    that one entry shares with another too, since ONNX Runtime follows no link out of a folder.
    """
    with contextlib.ExitStack() as stack:
        if isinstance(model, str) and not all(map(_may_map, weights.files_of(Path(model)))):
            names, nested = weights.external(Path(model))
            if nested:
                # ONNX Runtime takes only the main graph's weights from memory.
                model = str(
                    cache.cached(model, "copy", build=functools.partial(_copy, Path(model)))
                )
            elif names:
                maps = [stack.enter_context(_mapped(Path(model).parent / name)) for name in names]
                options.add_external_initializers_from_files_in_memory(
                    list(names), maps, list(map(len, maps))
                )
        return ort.InferenceSession(model, options, providers=providers, enable_fallback=0)


def _may_map(path: Path) -> bool:
    return cache.is_own(path) and not path.is_symlink()


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _copy(model: Path, target: Path) -> None:
    shutil.copyfile(model, target)
    for name in weights.external(model).files:
        (target.parent / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(model.parent / name, target.parent / name)


def run_options(load_spec: LoadSpec) -> ort.RunOptions | None:
    """What the load spec asks of every run, if anything."""
    if _SHRINKAGE not in load_spec.parameters:
        return None
    options = ort.RunOptions()
    options.log_severity_level = FATAL_ONLY
    options.add_run_config_entry(_SHRINKAGE, load_spec.parameters[_SHRINKAGE])
    return options


def placement(
    session: ort.InferenceSession, device: Device, reads_values: Mapping[str, bool] | None = None
) -> Finding:
    """Where the session's nodes run. Computation left on the CPU of a GPU worker is a warning.

    `reads_values` tells, by a node's name, whether a request's values reach it. Any other node is
    judged by its operator.
    """
    question = "Where do its nodes run?"
    nodes = [
        (part.ep_name, node.op_type, node.name)
        for part in session.get_provider_graph_assignment_info()
        for node in part.get_nodes()
    ]
    if device.kind == "cpu":
        return Finding(question, f"all {len(nodes)} on the CPU", "the device is the CPU")
    on_cpu = [(operator, name) for provider, operator, name in nodes if provider == CPU]
    answer = f"{len(nodes) - len(on_cpu)} on the GPU, {len(on_cpu)} on the CPU"
    known = reads_values or {}
    computing = [f"{op} {n!r}" for op, n in on_cpu if known.get(n, op not in _SHAPE_ARITHMETIC)]
    if computing:
        more = f" and {len(computing) - 10} more" if len(computing) > 10 else ""
        reason = f"CUDA does not run {', '.join(computing[:10])}{more}; each costs two copies"
        return Finding(question, answer, reason, warning=True)
    counts = ", ".join(f"{n} {op}" for op, n in Counter(op for op, _ in on_cpu).most_common())
    reason = f"the CPU has only operators that work out shapes: {counts}"
    return Finding(question, answer, reason if on_cpu else "CUDA has a kernel for every node")


@functools.cache
def _find_nvidia_libraries() -> None:
    ort.preload_dlls()
    # What belongs to no session is printed in colour, which would land among JSON logs.
    ort.set_default_logger_severity(FATAL_ONLY)


def _providers(
    load_spec: LoadSpec, device: Device, provider: str | None, options: dict[str, str]
) -> list[tuple[str, dict[str, str]]]:
    provider = provider or (CUDA if device.kind == "cuda" else CPU)
    # With no `device_id`, which is 0 and would print a warning. cuDNN's quick heuristic builds a
    # shape's plans in a fifth of the time, and they run as fast.
    cuda = {"use_tf32": str(int(load_spec.tf32)), "cudnn_conv_algo_search": "HEURISTIC"}
    for key, choices in _CUDA_CHOICES.items():
        if (value := load_spec.parameters.get(key)) is not None:
            cuda[key] = choices.get(value, value)
    if provider == CUDA:
        return [(CUDA, cuda | options)]
    if provider == CPU or device.kind == "cpu":
        return [(provider, options)]
    # What TensorRT leaves goes to CUDA, on the same stream.
    stream = {key: value for key, value in options.items() if key == "user_compute_stream"}
    return [(provider, options), (CUDA, cuda | stream)]


def _session_options(load_spec: LoadSpec, device: Device) -> ort.SessionOptions:
    def number(key: str, default: int) -> int:
        value = load_spec.parameters.get(key, str(default)).strip()
        if not value.isdecimal():
            raise LoadError(f"the parameter {key} must be a whole number, not {value!r}")
        return int(value)

    def threads(key: str, default: int) -> int:
        # Left at 0, ONNX Runtime would count the host's cores and pin threads outside ours.
        return min(number(key, 0) or default, device.threads)

    options = ort.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    options.graph_optimization_level = _GRAPH_LEVELS[load_spec.graph_level]
    options.intra_op_num_threads = threads("intra_op_thread_count", device.threads)
    options.inter_op_num_threads = threads("inter_op_thread_count", 1)
    if number("execution_mode", 0):
        options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    # An arena keeps the memory of its largest batch, which would pass --model-memory unseen.
    options.enable_cpu_mem_arena = bool(number("enable_mem_arena", int(not device.model_memory)))
    # On a GPU, a block for each shape beside the first run's pieces would double the memory.
    options.enable_mem_pattern = bool(number("enable_mem_pattern", int(device.kind == "cpu")))
    if device.kind == "cuda":
        # In the arena, weights would round up to its next doubling.
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    else:
        # A CPU's SkipLayerNormalization takes five times as long as the nodes that it replaces.
        unwanted = ["SkipLayerNormFusion"]
        # This would round the very layers that int8 has kept in floats.
        unwanted += ["WeightBiasQuantization"] * (load_spec.precision == "int8")
        options.add_session_config_entry(
            "optimization.disable_specified_optimizers", ";".join(unwanted)
        )
    # Threads spin between the nodes of a run, and sleep as soon as it ends.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for key, value in load_spec.parameters.items():
        if key.startswith(("session.", "optimization.")):
            options.add_session_config_entry(key, value)
    return options
