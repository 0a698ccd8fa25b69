"""The fields of Triton's ModelConfig, as a protobuf message built at run time.

Triton's own compiled form ships only with its gRPC client. Text and JSON go by field name, so
field numbers are arbitrary here. Blocks that are refused whole are left `Opaque`.
"""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import FieldDescriptor

from workers.ipc.tensors import DTYPES

CONFIG_TYPES = {name: "TYPE_STRING" if name == "BYTES" else f"TYPE_{name}" for name in DTYPES}

# The first value is the default.
_ENUMS = {
    "DataType": ["TYPE_INVALID", *CONFIG_TYPES.values()],
    "Format": ["FORMAT_NONE", "FORMAT_NHWC", "FORMAT_NCHW"],
    "Kind": ["KIND_AUTO", "KIND_GPU", "KIND_CPU", "KIND_MODEL"],
    "SecondaryKind": ["KIND_NVDLA"],
    "Priority": ["PRIORITY_DEFAULT", "PRIORITY_MAX", "PRIORITY_MIN"],
    "TimeoutAction": ["REJECT", "DELAY"],
}
# Each field is name:type, name:type[] for a list, or name:key>value for a map.
_MESSAGES = {
    "ModelConfig": """name:string platform:string backend:string runtime:string
        version_policy:VersionPolicy max_batch_size:int32 input:Input[] output:Output[]
        batch_input:Opaque[] batch_output:Opaque[] optimization:Optimization
        dynamic_batching:DynamicBatching sequence_batching:Opaque ensemble_scheduling:Opaque
        instance_group:InstanceGroup[] default_model_filename:string
        cc_model_filenames:string>string metric_tags:string>string parameters:string>Parameter
        model_warmup:Warmup[] model_operations:Operations model_transaction_policy:Transactions
        model_repository_agents:Agents response_cache:Switch model_metrics:Metrics""",
    "Opaque": "",
    "Switch": "enable:bool",
    "Parameter": "string_value:string",
    "VersionPolicy": "latest:Latest all:Opaque specific:Specific",
    "Latest": "num_versions:uint32",
    "Specific": "versions:int64[]",
    "Input": """name:string data_type:DataType format:Format dims:int64[] reshape:Reshape
        is_shape_tensor:bool allow_ragged_batch:bool optional:bool is_non_linear_format_io:bool""",
    "Output": """name:string data_type:DataType dims:int64[] reshape:Reshape label_filename:string
        is_shape_tensor:bool is_non_linear_format_io:bool""",
    "Reshape": "shape:int64[]",
    "DynamicBatching": """preferred_batch_size:int32[] max_queue_delay_microseconds:uint64
        preserve_ordering:bool priority_levels:uint64 default_priority_level:uint64
        default_queue_policy:QueuePolicy priority_queue_policy:uint64>QueuePolicy""",
    "QueuePolicy": """timeout_action:TimeoutAction default_timeout_microseconds:uint64
        allow_timeout_override:bool max_queue_size:uint32""",
    "InstanceGroup": """name:string kind:Kind count:int32 rate_limiter:RateLimiter gpus:int32[]
        secondary_devices:SecondaryDevice[] profile:string[] passive:bool host_policy:string""",
    "RateLimiter": "resources:Resource[] priority:uint32",
    "Resource": "name:string global:bool count:uint32",
    "SecondaryDevice": "kind:SecondaryKind device_id:int64",
    "Optimization": """graph:Graph priority:Priority cuda:Cuda execution_accelerators:Accelerators
        input_pinned_memory:Switch output_pinned_memory:Switch
        gather_kernel_buffer_threshold:uint32 eager_batching:bool""",
    "Graph": "level:int32",
    "Cuda": "graphs:bool busy_wait_events:bool graph_spec:GraphSpec[] output_copy_stream:bool",
    "GraphSpec": "batch_size:int32 input:string>GraphShape graph_lower_bound:LowerBound",
    "LowerBound": "batch_size:int32 input:string>GraphShape",
    "GraphShape": "dim:int64[]",
    "Accelerators": "gpu_execution_accelerator:Plugin[] cpu_execution_accelerator:Plugin[]",
    "Plugin": "name:string parameters:string>string",
    "Warmup": "name:string batch_size:uint32 inputs:string>WarmupInput count:uint32",
    "WarmupInput": """data_type:DataType dims:int64[] zero_data:bool random_data:bool
        input_data_file:string""",
    "Operations": "op_library_filename:string[]",
    "Transactions": "decoupled:bool",
    "Agents": "agents:Plugin[]",
    "Metrics": "metric_control:MetricControl[]",
    "MetricControl": "metric_identifier:MetricIdentifier histogram_options:HistogramOptions",
    "MetricIdentifier": "family:string",
    "HistogramOptions": "buckets:double[]",
}

_Field = descriptor_pb2.FieldDescriptorProto


def new_config() -> Any:
    return _config_class()()


def field_names(message: str) -> list[str]:
    return [field.partition(":")[0] for field in _MESSAGES.get(message, "").split()]


def as_json(message: Any) -> dict[str, Any]:
    """As Triton prints it: defaults filled in, and 64-bit values as numbers, unlike protobuf."""
    result: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            item = field.message_type.fields_by_name["value"]
            result[field.name] = {str(key): _plain(item, value[key]) for key in sorted(value)}
        elif field.has_presence:
            if message.HasField(field.name):
                result[field.name] = as_json(value)
        elif isinstance(value, str | int | float):
            result[field.name] = _plain(field, value)
        else:
            result[field.name] = [_plain(field, item) for item in value]
    return result


def _plain(field: FieldDescriptor, value: Any) -> Any:
    if field.enum_type:
        known = field.enum_type.values_by_number.get(value)
        return known.name if known else value
    return as_json(value) if field.message_type else value


@functools.cache
def _config_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="model_config.proto", syntax="proto3")
    for name, values in _ENUMS.items():
        enum = file.enum_type.add(name=name)
        for number, value in enumerate(values):
            enum.value.add(name=value, number=number)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field in fields.split():
            _add_field(message, *field.split(":"))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("ModelConfig"))


def _add_field(message: descriptor_pb2.DescriptorProto, name: str, kind: str) -> None:
    field = message.field.add(name=name, number=len(message.field) + 1)
    field.label = _Field.LABEL_REPEATED if "[]" in kind or ">" in kind else _Field.LABEL_OPTIONAL
    kind = kind.removesuffix("[]")
    if ">" in kind:
        entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
        entry.options.map_entry = True
        for part, part_kind in zip(("key", "value"), kind.split(">"), strict=True):
            _add_field(entry, part, part_kind)
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".{message.name}.{entry.name}"
    elif kind[0].isupper():
        field.type = _Field.TYPE_ENUM if kind in _ENUMS else _Field.TYPE_MESSAGE
        field.type_name = f".{kind}"
    else:
        field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
