"""Triton's ModelConfig, as the protobuf message that its client ships and as JSON."""

from typing import Any

from google.protobuf import descriptor_pool
from google.protobuf.descriptor import FieldDescriptor

from ortserve.workers.ipc.tensors import DTYPES

CONFIG_TYPES = {name: "TYPE_STRING" if name == "BYTES" else f"TYPE_{name}" for name in DTYPES}


def new_config() -> Any:
    # It brings gRPC along, which most processes have no use for.
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    return ModelConfig()


def field_names(message: str) -> list[str]:
    return list(descriptor_pool.Default().FindMessageTypeByName(message).fields_by_name)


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
                result[field.name] = _plain(field, value)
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
