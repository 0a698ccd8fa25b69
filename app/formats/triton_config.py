"""config.pbtxt: every field is honoured, ignored with a warning, or refused."""

import difflib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeAlias

from google.protobuf import json_format, text_format

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import QueuePolicy
from ortserve.app.formats.files import read_text
from ortserve.app.formats.triton_schema import as_json, field_names, new_config

Config: TypeAlias = dict[str, Any]

FILENAME = "config.pbtxt"
PLATFORM, BACKEND = "onnxruntime_onnx", "onnxruntime"

_TENSORRT_ONLY = "it has a meaning only for TensorRT plans"
_SERVER_BUILT = "the graph would expect tensors that only Triton builds"
_REFUSED = {
    "sequence_batching": "no state is kept between requests",
    "batch_input": _SERVER_BUILT,
    "batch_output": _SERVER_BUILT,
    "input.is_shape_tensor": _TENSORRT_ONLY,
    "output.is_shape_tensor": _TENSORRT_ONLY,
    "input.is_non_linear_format_io": _TENSORRT_ONLY,
    "output.is_non_linear_format_io": _TENSORRT_ONLY,
    "model_operations.op_library_filename": "native operator libraries are not loaded",
    "model_repository_agents.agents": "its checks or decryption would be skipped",
    "instance_group.passive": "every worker takes traffic",
}
_REFUSED_BY_BACKEND = {
    BACKEND: {
        "model_transaction_policy.decoupled": "a graph gives every request exactly one reply",
        "input.allow_ragged_batch": _SERVER_BUILT,
    },
    "python": {
        "parameters.EXECUTION_ENV_PATH": "install its packages beside ortserve, and remove this",
    },
    "ensemble": {},
}
# A Python model honours these.
_OF_INSTANCES = ("instance_group.count", "instance_group.name")
_IGNORED = {
    "workers and their threads follow --device and --workers": """instance_group.count
        instance_group.name instance_group.rate_limiter instance_group.profile
        instance_group.host_policy instance_group.secondary_devices""",
    "batches are sized by measurement, and ordered by priority and deadline": """
        dynamic_batching.preferred_batch_size dynamic_batching.preserve_ordering
        dynamic_batching.priority_queue_policy
        dynamic_batching.default_queue_policy.timeout_action""",
    "every graph is warmed up at load": "model_warmup",
    "every request is computed": "response_cache.enable",
    "the GPU path is tuned by measurement": """optimization.priority optimization.cuda
        optimization.input_pinned_memory optimization.output_pinned_memory
        optimization.gather_kernel_buffer_threshold optimization.eager_batching""",
    "faster forms of a model are tried at load, and FP16 takes --precision fp16": """
        optimization.execution_accelerators""",
    "this has no effect on results": "metric_tags model_metrics cc_model_filenames runtime",
}
_DEFAULT_VALUES: tuple[object, ...] = (0, "", [], "REJECT", "PRIORITY_DEFAULT")
_MAPS = ("metric_tags", "cc_model_filenames", "priority_queue_policy")

_COUNT = (r"[0-9]{1,4}", "a number of threads")
_SWITCH = (r"(?i)0|1|true|false|on|off", "0 or 1")
# ONNX Runtime settings: the pattern of each one's value, and that in words.
_PARAMETERS = {
    "intra_op_thread_count": _COUNT,
    "inter_op_thread_count": _COUNT,
    "execution_mode": (r"0|1", "0 or 1"),
    "enable_mem_arena": _SWITCH,
    "enable_mem_pattern": _SWITCH,
    "memory.enable_memory_arena_shrinkage": (r"(cpu|gpu):\d+(;(cpu|gpu):\d+)*", "such as cpu:0"),
    "session.use_device_allocator_for_initializers": _SWITCH,
    "cudnn_conv_algo_search": (r"0|1|2", "0, 1 or 2"),
    "gpu_mem_limit": (r"[0-9]{1,20}", "a number of bytes"),
    "arena_extend_strategy": (r"0|1", "0 or 1"),
    "do_copy_in_default_stream": _SWITCH,
}
_WORDS = {"true": "1", "on": "1", "false": "0", "off": "0"}
GraphLevel = Literal["all", "extended", "basic", "none"]
_GRAPH_LEVELS: dict[int, GraphLevel] = {-1: "basic", 1: "extended", 2: "none"}


def read_config(folder: Path, override: str | None) -> tuple[Config, str]:
    """The configuration as JSON, and what messages should call it."""
    path = folder / FILENAME
    where = str(path) if override is None else f"the config given for {folder.name!r}"
    message = new_config()
    try:
        if override is None:
            text_format.Parse(read_text(path) if path.exists() else "", message)
        elif isinstance(document := json.loads(override), dict):
            json_format.ParseDict(document, message)
        else:
            raise ValueError("it should be a JSON object")
    except (text_format.Error, json_format.Error, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{where}{_explain(error)}") from None
    config = as_json(message)
    if not (config["backend"] or config["platform"]) and _holds_python(folder, config):
        config["backend"] = "python"
    _refuse_unsupported(config, where)
    _check_values(config, folder.name, where)
    return config, where


def _holds_python(folder: Path, config: Config) -> bool:
    if config["default_model_filename"]:
        return bool(config["default_model_filename"].endswith(".py"))
    return any(folder.glob("[0-9]*/model.py")) and not any(folder.glob("[0-9]*/model.onnx"))


def runs_python(config: Config) -> bool:
    return backend(config) == "python"


def is_ensemble(config: Config) -> bool:
    return backend(config) == "ensemble"


def backend(config: Config) -> str:
    """BACKEND, "python" or "ensemble"."""
    if config["platform"] == "ensemble":
        return "ensemble"
    return "python" if config["backend"] == "python" else BACKEND


def step_names(config: Config | None) -> tuple[str, ...]:
    """The models that an ensemble's steps name."""
    steps = (config or {}).get("ensemble_scheduling", {}).get("step", ())
    return tuple(dict.fromkeys(step["model_name"] for step in steps))


def instance_group() -> Config:
    return as_json(new_config().instance_group.add())


def is_complete(config: Config) -> bool:
    """Triton completes a configuration from the graph only if it lacks inputs or outputs."""
    return bool(config["input"] and config["output"])


def asks_to_merge(config: Config) -> bool:
    return config["max_batch_size"] > 0 and "dynamic_batching" in config


def queue_policy(config: Config) -> QueuePolicy:
    batching = config.get("dynamic_batching", {})
    policy = batching.get("default_queue_policy", {})
    # A request that DELAY would keep and run late must not be dropped.
    rejects = policy.get("timeout_action") == "REJECT"
    timeout = policy["default_timeout_microseconds"] / 1e6 if rejects else 0
    return QueuePolicy(
        delay=batching.get("max_queue_delay_microseconds", 0) / 1e6,
        max_requests=policy.get("max_queue_size") or None,
        timeout=timeout or None,
        allow_timeout_override=not timeout or policy["allow_timeout_override"],
        priority_levels=batching.get("priority_levels", 0),
        default_priority=batching.get("default_priority_level") or QueuePolicy().default_priority,
    )


def devices(config: Config) -> tuple[str, ...]:
    named: list[str] = []
    for group in config["instance_group"]:
        if group["kind"] == "KIND_CPU":
            named.append("cpu")
        elif group["kind"] == "KIND_GPU":
            named += [f"cuda:{gpu}" for gpu in group["gpus"]] or ["cuda"]
        elif group["gpus"]:
            # KIND_AUTO takes these GPUs where they exist, and otherwise the CPU.
            named += [*(f"cuda:{gpu}" for gpu in group["gpus"]), "cpu"]
        else:
            return ()
    return tuple(dict.fromkeys(named))


def graph_level(config: Config) -> GraphLevel:
    return _GRAPH_LEVELS.get(config.get("optimization", {}).get("graph", {}).get("level"), "all")


def parameters(config: Config, where: str) -> dict[str, str]:
    settings = {}
    for key, (pattern, expected) in _PARAMETERS.items():
        if key in config["parameters"]:
            value = config["parameters"][key]["string_value"].strip()
            if not re.fullmatch(pattern, value):
                raise UserError(f"{where}: the parameter {key} should be {expected}, not {value!r}")
            settings[key] = _WORDS.get(value.lower(), value)
    return settings


def ignored(config: Config) -> Iterator[str]:
    honoured = _OF_INSTANCES if runs_python(config) else ()
    for reason, fields in _IGNORED.items():
        if given := [f for f in fields.split() if f not in honoured and _is_set(config, f)]:
            yield f"{FILENAME}: ignoring {', '.join(given)}: {reason}"
    unknown = [repr(key) for key in config["parameters"] if key not in _PARAMETERS]
    if unknown and not runs_python(config):
        yield f"{FILENAME}: ignoring the unknown parameters {', '.join(unknown)}"


def _explain(error: Exception) -> str:
    text = str(error).partition("\n")[0]
    line = ""
    if isinstance(error, text_format.ParseError) and error.GetLine():
        line, text = f", line {error.GetLine()}", text.partition(" : ")[2]
        # Some messages begin by quoting the whole line.
        text = re.sub(r"^'.*': ", "", text)
    if match := re.search(r'type "([\w.]+)" has no field named "([^"]*)"', text):
        nearest = difflib.get_close_matches(match[2], field_names(match[1]), n=1, cutoff=0)
        text = f"unknown field {match[2]!r}"
        text += f"; the nearest valid one is {nearest[0]!r}" if nearest else ""
    return f"{line}: {text[:300]}"


def _is_set(value: Any, field: str) -> bool:
    """Whether the dotted field has anything but its default, in any item of a list on the way."""
    if isinstance(value, list):
        return any(_is_set(item, field) for item in value)
    first, _, rest = field.partition(".")
    if first not in value:
        return False
    if rest:
        return _is_set(value[first], rest)
    # An empty block is present, while an empty map is merely the default.
    return bool(value[first]) if first in _MAPS else value[first] not in _DEFAULT_VALUES


def _refuse_unsupported(config: Config, where: str) -> None:
    for field, reason in (_REFUSED | _REFUSED_BY_BACKEND[backend(config)]).items():
        if _is_set(config, field):
            raise UserError(f"{where}: {field} is not supported: {reason}")
    if ("ensemble_scheduling" in config) != is_ensemble(config):
        raise UserError(f'{where}: ensemble_scheduling and platform: "ensemble" go together')
    own = {"python": ("python", "python"), "ensemble": ("ensemble", "ensemble")}
    for field, only in zip(
        ("platform", "backend"), own.get(backend(config), (PLATFORM, BACKEND)), strict=True
    ):
        if config[field] not in ("", only):
            raise UserError(
                f"{where}: the {field} is {config[field]!r}; "
                "only ONNX models, Python models and ensembles are served"
            )


def _check_values(config: Config, directory: str, where: str) -> None:
    if config["name"] not in ("", directory):
        raise UserError(f"{where}: the name {config['name']!r} is not the folder's, {directory!r}")
    if config["max_batch_size"] < 0:
        raise UserError(f"{where}: max_batch_size may not be negative")
    batching = config.get("dynamic_batching", {})
    if (levels := batching.get("priority_levels")) and not (
        1 <= batching["default_priority_level"] <= levels
    ):
        raise UserError(f"{where}: default_priority_level must be from 1 to {levels}")
    for group in config["instance_group"]:
        if group["gpus"] and (group["kind"] == "KIND_CPU" or min(group["gpus"]) < 0):
            raise UserError(f"{where}: a {group['kind']} group cannot have gpus {group['gpus']}")
    for side in ("input", "output"):
        seen = set()
        for tensor in config[side]:
            if not tensor["name"]:
                raise UserError(f"{where}: an {side} has no name")
            if tensor["name"] in seen:
                raise UserError(f"{where}: the {side} {tensor['name']!r} is listed twice")
            seen.add(tensor["name"])
