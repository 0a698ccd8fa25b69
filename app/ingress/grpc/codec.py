"""ModelInferRequest to tensors, and tensors to the bytes of a ModelInferResponse."""

import asyncio
import math
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2 as pb

from ortserve.app.errors import Invalid, TooLarge
from ortserve.app.formats.entry import Port
from ortserve.app.inference.call import Call, Parameters
from ortserve.app.inference.model import Model
from ortserve.app.ingress.grpc.wire import Parted, field_start, part_request, slices_of_contents
from ortserve.app.protocol.binary import read_numbers, read_strings
from ortserve.app.protocol.envelope import Input, Output, OutputParameters
from ortserve.app.protocol.footprint import COUNTED_BYTES, hold_strings
from ortserve.app.protocol.infer import (
    NO_SHARED_MEMORY,
    Wanted,
    check_form,
    shown_output,
    wanted_outputs,
)
from ortserve.app.protocol.ports import check_complete
from ortserve.app.protocol.wording import clip, quoted, shown
from ortserve.app.protocol.writing import write_binary
from ortserve.app.settings import size_text
from ortserve.workers.ipc.tensors import DATATYPES, DTYPES, Array, Shape, Tensors, pack_strings

# The field of InferTensorContents that holds each datatype, and that field's own type.
_CONTENTS = {
    "BOOL": ("bool_contents", "?"),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", "i4")),
    "INT64": ("int64_contents", "i8"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", "u4")),
    "UINT64": ("uint64_contents", "u8"),
    "FP32": ("fp32_contents", "f4"),
    "FP64": ("fp64_contents", "f8"),
    "BYTES": ("bytes_contents", "O"),
}
_PARAMETER_FIELDS = {
    bool: "bool_param",
    int: "int64_param",
    float: "double_param",
    str: "string_param",
}
# A number of one byte on the wire takes eight once it is parsed.
_PARSED_BYTES = 8
_RAW_OUTPUT = pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_STREAMED_RESPONSE = pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER


def parse(kind: Any, data: bytes | memoryview, most: float = math.inf) -> Any:
    if len(data) > most:
        raise TooLarge(f"the message is over this method's limit, {size_text(most)}")
    try:
        return kind.FromString(data)
    except DecodeError:
        raise Invalid(f"the message is not a valid {kind.DESCRIPTOR.name}") from None


def parse_infer(call: Call, data: bytes) -> tuple[Any, Parted | None]:
    """A ModelInferRequest. A large one's values are left where they are, and given beside it."""
    if len(data) <= COUNTED_BYTES:
        return parse(pb.ModelInferRequest, data), None
    parted = part_request(memoryview(data))
    if (size := sum(map(len, parted.rest))) > COUNTED_BYTES:
        call.hold(_PARSED_BYTES * size)
    return parse(pb.ModelInferRequest, b"".join(parted.rest)), parted


def read_parameters(given: Any) -> Parameters:
    """One with no value counts as absent."""
    fields = ((name, given[name].ListFields()) for name in given)
    return {name: chosen[0][1] for name, chosen in fields if chosen}


def whole_number(parameters: Parameters, name: str) -> int:
    value = parameters.get(name, 0)
    if type(value) is not int or value < 0:
        raise Invalid(
            f"the parameter {name} must be a whole number from 0, got {clip(repr(value))}"
        )
    return value


def read_wanted(request: Any, model: Model) -> Wanted:
    outputs = []
    for output in request.outputs:
        asked = None
        if output.parameters:
            given = read_parameters(output.parameters)
            top, region = whole_number(given, "classification"), given.get("shared_memory_region")
            asked = OutputParameters(None, top, None if region is None else str(region))
        outputs.append(Output(output.name, asked))
    return wanted_outputs(outputs, True, model.signature)


async def read_inputs(call: Call, request: Any, parted: Parted | None, model: Model) -> Tensors:
    blobs = parted.raw if parted else request.raw_input_contents
    tensors, raw = request.inputs, len(blobs)
    if raw and raw != len(tensors):
        raise Invalid(f"raw_input_contents has {raw} entries, for {len(tensors)} inputs")
    inputs: Tensors = {}
    for index, tensor in enumerate(tensors):
        form = name, datatype, shape = tensor.name, tensor.datatype, tuple(tensor.shape[:])
        known = model.forms.get(form)
        if known is None or name in inputs:
            known = check_form(Input(*form), model, inputs)
        port, count, _ = known
        if "shared_memory_region" in tensor.parameters:
            raise Invalid(f"input {quoted(name)} {NO_SHARED_MEMORY}")
        if not raw and parted:
            values = await _read_long_typed(call, parted.typed[index], port, count)
        elif not raw:
            values = _read_typed(tensor.contents, port)
            if datatype == "BYTES":
                values = await read_strings(call, memoryview(pack_strings(values)), port, count)
        elif (
            parted.typed[index]
            if parted
            else tensor.HasField("contents") and tensor.contents.ListFields()
        ):
            raise Invalid(f"input {quoted(name)} has contents, and so has raw_input_contents")
        elif datatype == "BYTES":
            values = await read_strings(call, memoryview(blobs[index]), port, count)
        else:
            values = read_numbers(blobs[index], port, count)
        if len(values) != count:
            raise Invalid(
                f"input {quoted(name)} expects {clip(str(count))} values for its shape "
                f"{shown(shape)}, got {len(values)}"
            )
        inputs[name] = values.reshape(shape)
    if len(inputs) < len(model.signature.inputs):
        check_complete(inputs, model.signature)
    return inputs


async def _read_long_typed(call: Call, contents: list[memoryview], port: Port, count: int) -> Array:
    """A slice at a time, after each of which other requests may run."""
    size, strings = sum(map(len, contents)), port.datatype == "BYTES"
    # A value takes at least a byte, and a string two.
    room, dtype = min(count, size // (1 + strings)), DTYPES[port.datatype]
    if strings:
        hold_strings(call, size + 2 * room, room)
    else:
        call.hold(room * dtype.itemsize)
    values, packed, end = np.empty(0 if strings else room, dtype), bytearray(), 0
    for piece in chain.from_iterable(map(slices_of_contents, contents)):
        part = _read_typed(parse(pb.InferTensorContents, piece), port)
        if (end := end + len(part)) > room:
            raise Invalid(f"input {quoted(port.name)} has more values than its shape holds")
        if strings:
            packed += pack_strings(part)
        else:
            values[end - len(part) : end] = part
        await asyncio.sleep(0)
    return await read_strings(call, memoryview(packed), port, count) if strings else values[:end]


def _read_typed(contents: Any, port: Port) -> Array:
    """Strings are left as bytes."""
    field, carrier = _CONTENTS.get(port.datatype, ("raw_input_contents", ""))
    for given, _ in contents.ListFields():
        if given.name != field:
            raise Invalid(
                f"input {quoted(port.name)} is {port.datatype}, which goes in {field}, "
                f"not in {given.name}"
            )
    dtype = DTYPES[port.datatype]
    if not carrier:
        return np.empty(0, dtype)
    if port.datatype == "BYTES":
        return np.array(contents.bytes_contents[:], object)
    carried = np.array(getattr(contents, field), carrier)
    values = carried.astype(dtype, copy=False)
    if values is not carried and (unfit := carried[values != carried]).size:
        raise Invalid(f"input {quoted(port.name)} is {port.datatype}, which cannot hold {unfit[0]}")
    return values


async def write_response(
    model: Model, id: str, outputs: Tensors, wanted: Wanted, parameters: Parameters | None
) -> list[bytes | memoryview]:
    """In pieces. Protobuf merges messages that lie end to end, so the tensors are not copied."""
    signature, forms = model.signature, []
    pieces: list[bytes | memoryview] = []
    for name, (_, top) in wanted.items():
        if (array := outputs.get(name)) is None:
            continue
        if top or signature.outputs[name].graph_shape is not None:
            array = await shown_output(array, name, top, signature)
        forms.append((name, array.dtype, array.shape))
        blob = await write_binary(array)
        pieces += field_start(_RAW_OUTPUT, len(blob)), blob
    head = _about(model.name, model.version, tuple(forms))
    if id or parameters:
        own = pb.ModelInferResponse(id=id)
        for name, value in (parameters or {}).items():
            setattr(own.parameters[name], _PARAMETER_FIELDS[type(value)], value)
        head += own.SerializeToString()
    return [head, *pieces]


def streamed(response: list[bytes | memoryview]) -> bytes:
    return b"".join((field_start(_STREAMED_RESPONSE, sum(map(len, response))), *response))


def streamed_error(text: str, id: str) -> bytes:
    response = pb.ModelInferResponse(id=id)
    message = pb.ModelStreamInferResponse(error_message=text, infer_response=response)
    data: bytes = message.SerializeToString()
    return data


@lru_cache(4096)
def _about(name: str, version: str, forms: tuple[tuple[str, np.dtype[Any], Shape], ...]) -> bytes:
    response = pb.ModelInferResponse(model_name=name, model_version=version)
    for output, dtype, shape in forms:
        response.outputs.add(name=output, datatype=DATATYPES[dtype], shape=shape)
    data: bytes = response.SerializeToString()
    return data
