"""The JSON of an inference request. Unknown fields are ignored, and null means absent."""

from typing import Annotated, Any

from msgspec import Meta, Raw, Struct
from msgspec.json import Decoder

_INT64 = (1 << 63) - 1
Count = Annotated[int, Meta(ge=0, le=_INT64)]
# A negative size is refused later, where the tensor can be named.
Size = Annotated[int, Meta(ge=-_INT64, le=_INT64)]


class InputParameters(Struct, gc=False):
    binary_data_size: Count | None = None
    shared_memory_region: Any = None


class Input(Struct, gc=False):
    name: str
    datatype: str
    shape: tuple[Size, ...]
    data: Raw = Raw()
    parameters: InputParameters | None = None


class OutputParameters(Struct, gc=False):
    binary_data: bool | None = None
    classification: Count | None = None
    shared_memory_region: Any = None


class Output(Struct, gc=False):
    name: str
    parameters: OutputParameters | None = None


class EnvelopeParameters(Struct, gc=False):
    binary_data_output: bool | None = None
    # In microseconds; 0 leaves the deadline as it is.
    timeout: Count | None = None
    # 1 is the most urgent; 0 leaves it as it is. Triton's is unsigned, and may pass an int64.
    priority: Annotated[int, Meta(ge=0)] | None = None


class Envelope(Struct, gc=False):
    inputs: list[Input]
    id: str | None = None
    outputs: list[Output] | None = None
    parameters: EnvelopeParameters | None = None


class AllParameters(Struct):
    parameters: dict[str, str | bool | Size | float] | None = None


ENVELOPE = Decoder(Envelope)
ALL_PARAMETERS = Decoder(AllParameters)
