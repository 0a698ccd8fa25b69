"""Cuts up a large ModelInferRequest, which protobuf would parse and copy in one piece."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from typing import Any

from msgspec import Struct
from tritonclient.grpc import service_pb2 as pb

from ortserve.app.errors import Invalid, TooLarge
from ortserve.app.protocol.scanning import SLICE_BYTES
from ortserve.app.settings import MIB, size_text

# Of the request and its inputs, together.
MOST_FIELDS = 1 << 16
# Of the inputs and outputs, less their values. Nearly every byte of them can become an object.
MOST_DESCRIBED_BYTES = MIB
_FIELDS_AT_ONCE = 2048
_REQUEST: Any = pb.ModelInferRequest
_CONTENTS = _REQUEST.InferInputTensor.CONTENTS_FIELD_NUMBER
_FLOATS = (
    pb.InferTensorContents.FP32_CONTENTS_FIELD_NUMBER,
    pb.InferTensorContents.FP64_CONTENTS_FIELD_NUMBER,
)
_STRINGS = pb.InferTensorContents.BYTES_CONTENTS_FIELD_NUMBER
# Protobuf's wire types.
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_BROKEN = "the message is not a valid ModelInferRequest"


class Parted(Struct):
    # End to end, these are the request without its tensors' values.
    rest: list[bytes | memoryview] = []
    raw: list[memoryview] = []
    # For each input, the messages that merge into its InferTensorContents.
    typed: list[list[memoryview]] = []


def part_request(data: memoryview) -> Parted:
    parted, numbers, described = Parted(), count(1), 0

    def counted(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
        for field in _fields(message):
            if next(numbers) > MOST_FIELDS:
                raise TooLarge(f"the message has over {MOST_FIELDS} fields beside its values")
            yield field

    for number, start, value, end in counted(data):
        if number == _REQUEST.RAW_INPUT_CONTENTS_FIELD_NUMBER:
            parted.raw.append(data[value:end])
        elif number == _REQUEST.INPUTS_FIELD_NUMBER:
            tensor, kept, contents = data[value:end], [], []
            for inner, first, inside, last in counted(tensor):
                if inner != _CONTENTS:
                    kept.append(tensor[first:last])
                elif inside < last:
                    contents.append(tensor[inside:last])
            described += (size := sum(map(len, kept)))
            parted.rest += field_start(number, size), *kept
            parted.typed.append(contents)
        else:
            described += (end - start) * (number == _REQUEST.OUTPUTS_FIELD_NUMBER)
            parted.rest.append(data[start:end])
    if described > MOST_DESCRIBED_BYTES:
        raise TooLarge(
            "apart from their values, the inputs and outputs may take at most "
            + size_text(MOST_DESCRIBED_BYTES)
        )
    return parted


def slices_of_contents(data: memoryview) -> Iterator[bytes | memoryview]:
    """Short InferTensorContents, which have the values of this one in their order."""
    done = 0
    for index, (number, start, value, end) in enumerate(_fields(data), 1):
        if number and number != _STRINGS and end - value > SLICE_BYTES:
            yield data[done:start]
            while value < end:
                cut = min(value + SLICE_BYTES, end)
                # An integer has up to ten bytes, and only its last is below 128.
                for _ in range(0 if number in _FLOATS else 10):
                    cut += cut < end and data[cut - 1] > 127
                yield field_start(number, cut - value) + data[value:cut]
                value = cut
            done = end
        elif end - done > SLICE_BYTES or index % _FIELDS_AT_ONCE == 0:
            yield data[done:end]
            done = end
    yield data[done:]


@lru_cache(4096)
def field_start(number: int, length: int) -> bytes:
    """The tag and the length of a field of bytes."""
    return _written(number << 3 | _SIZED) + _written(length)


def _written(number: int) -> bytes:
    return bytes([number & 127 | 128]) + _written(number >> 7) if number > 127 else bytes([number])


def _fields(data: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each one's number, or 0 unless it states a length; its start; its value's start; its end."""
    end = 0
    while (start := end) < len(data):
        tag, value = _read(data, start)
        if (kind := tag & 7) == _SIZED:
            length, value = _read(data, value)
            end = value + length
        elif kind == _VARINT:
            _, end = _read(data, value)
        else:
            end = value + _FIXED_BYTES.get(kind, len(data))
        if end > len(data):
            raise Invalid(_BROKEN)
        yield tag >> 3 if kind == _SIZED else 0, start, value, end


def _read(data: memoryview, at: int) -> tuple[int, int]:
    """A varint, and where it ends."""
    if at < len(data) and data[at] < 128:
        return data[at], at + 1
    number = 0
    for index, byte in enumerate(data[at : at + 10]):
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, at + index + 1
    raise Invalid(_BROKEN)
