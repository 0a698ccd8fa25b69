"""The JSON of an inference request. Unknown fields are ignored, and null means absent."""

from collections.abc import Awaitable
from typing import Annotated

from msgspec import Meta, Raw, Struct
from msgspec.json import Decoder

from ortserve.app.errors import Invalid
from ortserve.app.protocol.documents import Lifted, Misshapen, explain, read_document, resolve

_MAX_SHAPE_BYTES = 1 << 18
_INT64 = (1 << 63) - 1
Count = Annotated[int, Meta(ge=0, le=_INT64)]
# A negative size is refused later, where the tensor can be named.
Size = Annotated[int, Meta(ge=-_INT64, le=_INT64)]


class InputParameters(Struct, gc=False):
    binary_data_size: Count | None = None
    shared_memory_region: str | None = None


class Input(Struct, gc=False):
    name: str
    datatype: str
    shape: tuple[Size, ...]
    data: Raw = Raw()
    parameters: InputParameters | None = None


class OutputParameters(Struct, gc=False):
    binary_data: bool | None = None
    classification: Count | None = None
    shared_memory_region: str | None = None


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


class _LongInput(Input, gc=False):
    shape: Raw  # type: ignore[assignment]


class _LongEnvelope(Envelope, gc=False):
    inputs: list[_LongInput]  # type: ignore[assignment]


_ENVELOPE, _LONG_ENVELOPE = Decoder(Envelope), Decoder(_LongEnvelope)
_SHAPE = Decoder(tuple[Size, ...])
ALL_PARAMETERS = Decoder(AllParameters)


def read_envelope(head: bytes | memoryview) -> Awaitable[tuple[Envelope, Lifted]]:
    return read_document(head, _ENVELOPE) if len(head) <= _MAX_SHAPE_BYTES else _read_long(head)


async def _read_long(head: bytes | memoryview) -> tuple[Envelope, Lifted]:
    """Its shapes are measured first, since each of their numbers becomes an object."""
    envelope, lifted = await read_document(head, _LONG_ENVELOPE)
    size = 0
    for index, tensor in enumerate(envelope.inputs):
        text = resolve(tensor.shape, lifted)
        if (size := size + len(text)) > _MAX_SHAPE_BYTES:
            raise Invalid(f"the inputs' shapes may take at most {_MAX_SHAPE_BYTES} bytes")
        try:
            tensor.shape = _SHAPE.decode(text)  # type: ignore[assignment]
        except ValueError as error:
            raise Misshapen(f"inputs[{index}].shape: {explain(error, text)}") from None
    return envelope, lifted
