"""POST /v2/models/{name}/infer: the Open Inference Protocol, with Triton's extensions."""

import asyncio
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import orjson

from ortserve.app.errors import Invalid
from ortserve.app.formats.entry import Port, Signature
from ortserve.app.inference.call import Call, Parameters
from ortserve.app.inference.model import Model
from ortserve.app.protocol.binary import read_numbers, read_raw, read_strings
from ortserve.app.protocol.capabilities import StreamsTensors
from ortserve.app.protocol.classification import classify
from ortserve.app.protocol.documents import Lifted, Misshapen, read_document, resolve
from ortserve.app.protocol.envelope import ALL_PARAMETERS, Input, Output, read_envelope
from ortserve.app.protocol.exchange import BINARY, Reply, Request
from ortserve.app.protocol.footprint import COUNTED_BYTES, hold_json_of, hold_tensors
from ortserve.app.protocol.ports import (
    check_complete,
    count_values,
    from_graph,
    to_graph,
    unknown_input,
)
from ortserve.app.protocol.reading import MISFITS, SHORT_BYTES, Packer, packer, read_long_values
from ortserve.app.protocol.wording import clip, listed, quoted, shown
from ortserve.app.protocol.writing import (
    SLICE_VALUES,
    write_binary,
    write_long_values,
    write_values,
)
from ortserve.workers.ipc.tensors import DATATYPES, Array, Shape, Tensors

_HEADER_LENGTH = b"inference-header-content-length"
_NO_BYTES = memoryview(b"")
NO_SHARED_MEMORY = "names a shared memory region, which this server does not support"

# For each output to return: whether in binary, and how many classes (0 for the tensor itself).
Wanted: TypeAlias = dict[str, tuple[bool, int]]


async def infer(request: Request) -> Reply:
    call = request.call
    model = call.model(request.model, request.version)
    signature = model.signature
    check_has_tensors(model)
    head, tail = request.body, _NO_BYTES
    if (length := request.headers.get(_HEADER_LENGTH)) is not None:
        head, tail = _split(request.body, length)
    if length is not None and not head:
        call.refuse_if_hopeless(model)
        request_id, inputs = None, read_raw(tail, signature)
        wanted = dict.fromkeys(signature.outputs, (True, 0))
    else:
        if len(head) > COUNTED_BYTES:
            await hold_tensors(call, head, signature)
        # No value is parsed yet, so a refusal is still cheap, and it knows the timeout.
        try:
            envelope, lifted = await read_envelope(head)
        except Invalid as error:
            raise _advised(error, model, head if length is None else b"") from None
        if parameters := envelope.parameters:
            if parameters.timeout:
                call.set_timeout(parameters.timeout / 1e6)
            if parameters.priority:
                call.priority = parameters.priority
        call.refuse_if_hopeless(model)
        if isinstance(model.task, StreamsTensors):
            call.id = envelope.id or ""
            call.parameters = await _all_parameters(head) if envelope.parameters else None
        binary = bool(envelope.parameters and envelope.parameters.binary_data_output)
        request_id, wanted = envelope.id, wanted_outputs(envelope.outputs, binary, signature)
        inputs = await _read_inputs(call, envelope.inputs, lifted, tail, model)
    rows = prepare_inputs(inputs, model)
    outputs = await model.task.infer(call, model, inputs, tuple(wanted))
    if rows:
        # Triton's statistics count these rows, also where the scheduler sees one indivisible job.
        call.rows = rows
    return await _reply(call, model, request_id, outputs, wanted)


def check_has_tensors(model: Model) -> None:
    if not model.signature.outputs:
        raise Invalid(
            f"model {quoted(model.name)} declares no tensors; "
            f"send its rows to /v1/models/{model.name}:predict"
        )


async def _all_parameters(head: bytes | memoryview) -> Parameters | None:
    document, _ = await read_document(head, ALL_PARAMETERS)
    return document.parameters


def prepare_inputs(inputs: Tensors, model: Model) -> int:
    """Gives them the graph's shapes. Returns their rows, or 0 with no max_batch_size."""
    signature = model.signature
    rows = _count_rows(inputs, model, signature.max_rows) if signature.max_rows else 0
    for name, array in inputs.items():
        if (port := signature.inputs[name]).graph_shape is not None:
            inputs[name] = to_graph(array, port)
    return rows


def _advised(error: Invalid, model: Model, unframed: bytes | memoryview) -> Invalid:
    if isinstance(error, Misshapen):
        return Invalid(
            f'{error}; this route takes {{"inputs": [{{"name", "datatype", "shape", "data"}}]}}, '
            f'and /v1/models/{model.name}:predict takes {{"instances": [ROW, ...]}}'
        )
    if "trailing characters" in str(error) and b'"binary_data_size"' in bytes(unframed[:65536]):
        return Invalid(
            "binary tensors need the length of the JSON in the header "
            "Inference-Header-Content-Length, which is missing"
        )
    return error


def _split(body: bytes | memoryview, length: bytes) -> tuple[memoryview, memoryview]:
    length = length.strip()
    if not length.isdigit() or len(length) > 18 or (size := int(length)) > len(body):
        raise Invalid(
            f"Inference-Header-Content-Length must be from 0 to the body's {len(body)} bytes, "
            f"got {quoted(length.decode('latin-1'))}"
        )
    view = memoryview(body)
    return view[:size], view[size:]


def wanted_outputs(outputs: list[Output] | None, binary: bool, signature: Signature) -> Wanted:
    if not outputs:
        return dict.fromkeys(signature.outputs, (binary, 0))
    wanted: Wanted = {}
    for output in outputs:
        if (port := signature.outputs.get(output.name)) is None:
            raise Invalid(
                f"unknown output {quoted(output.name)}; the model gives {listed(signature.outputs)}"
            )
        wanted.setdefault(output.name, _form(output, port, binary))
    return wanted


def _form(output: Output, port: Port, binary: bool) -> tuple[bool, int]:
    if (asked := output.parameters) is None:
        return binary, 0
    if asked.shared_memory_region is not None:
        raise Invalid(f"output {quoted(port.name)} {NO_SHARED_MEMORY}")
    if asked.classification and port.datatype in ("BYTES", "BOOL"):
        raise Invalid(f"output {quoted(port.name)} is {port.datatype}, and has no scores to rank")
    return binary if asked.binary_data is None else asked.binary_data, asked.classification or 0


async def _read_inputs(
    call: Call, tensors: list[Input], lifted: Lifted, tail: memoryview, model: Model
) -> Tensors:
    inputs: Tensors = {}
    for tensor in tensors:
        name, data = tensor.name, tensor.data
        form = model.forms.get((name, tensor.datatype, tensor.shape))
        if form is None or name in inputs:
            form = check_form(tensor, model, inputs)
        port, count, short = form
        if short and len(data) <= SHORT_BYTES and not (lifted or tensor.parameters):
            shape, dtype, pack, decode = short
            try:
                inputs[name] = np.ndarray(shape, dtype, pack(*decode(data)))
                continue
            except MISFITS:
                pass
        size = _binary_size(tensor, len(tail)) if tensor.parameters or not data else None
        if size is None:
            values = await read_long_values(resolve(data, lifted), name, port.datatype, count)
        elif port.datatype == "BYTES":
            values, tail = await read_strings(call, tail[:size], port, count), tail[size:]
        else:
            values, tail = read_numbers(tail[:size], port, count), tail[size:]
        if len(values) != count:
            raise Invalid(
                f"input {quoted(name)} expects {clip(str(count))} values for its shape "
                f"{shown(tensor.shape)}, got {len(values)}"
            )
        inputs[name] = values.reshape(tensor.shape)
    if len(inputs) < len(model.signature.inputs):
        check_complete(inputs, model.signature)
    if tail:
        raise Invalid(f"the body has {len(tail)} bytes more than its binary_data_size values claim")
    return inputs


def check_form(tensor: Input, model: Model, earlier: Tensors) -> tuple[Port, int, Packer | None]:
    """What follows from an input's name, datatype and shape: its port, and its count of values."""
    port = model.signature.inputs.get(tensor.name)
    if port is None or tensor.datatype != port.datatype or tensor.name in earlier:
        raise _misfit(tensor, model.signature)
    found = port, count_values(tensor.shape, port), packer(tensor.shape, port.datatype)
    return model.forms.keep((tensor.name, tensor.datatype, tensor.shape), found)


def _misfit(tensor: Input, signature: Signature) -> Invalid:
    if (port := signature.inputs.get(tensor.name)) is None:
        return unknown_input(tensor.name, signature)
    if tensor.datatype == port.datatype:
        return Invalid(f"input {quoted(port.name)} is given twice")
    return Invalid(
        f"input {quoted(port.name)} expects datatype {port.datatype}, got {quoted(tensor.datatype)}"
    )


def _binary_size(tensor: Input, available: int) -> int | None:
    """None for a tensor whose values are in the JSON."""
    size = None
    if tensor.parameters:
        if tensor.parameters.shared_memory_region is not None:
            raise Invalid(f"input {quoted(tensor.name)} {NO_SHARED_MEMORY}")
        size = tensor.parameters.binary_data_size
    has_data = len(tensor.data) > 4 or bytes(tensor.data) not in (b"", b"null")
    if has_data == (size is not None):
        raise Invalid(
            f"input {quoted(tensor.name)} expects either data or the parameter binary_data_size, "
            f"got {'both' if has_data else 'neither'}"
        )
    if size is not None and size > available:
        raise Invalid(
            f"input {quoted(tensor.name)} has a binary_data_size of {size}, but {available} "
            "bytes are left after Inference-Header-Content-Length and the inputs before it"
        )
    return size


def _count_rows(inputs: Tensors, model: Model, most: int) -> int:
    first, rows = None, 0
    for name, array in inputs.items():
        if not array.ndim or name in model.traits.shared_inputs:
            continue
        rows = len(array)
        if not 1 <= rows <= most:
            raise Invalid(
                f"input {quoted(name)} expects 1 to {most} rows (max_batch_size), got {rows}"
            )
        first = first or name
        if rows != len(inputs[first]):
            raise Invalid(
                f"input {quoted(name)} expects {len(inputs[first])} rows, as {quoted(first)} has, "
                f"got {rows}"
            )
    return rows


async def _reply(
    call: Call,
    model: Model,
    request_id: str | None,
    outputs: Tensors,
    wanted: Wanted,
) -> Reply:
    signature, parameters = model.signature, call.reply_parameters
    start = b'{"id":%b,' % orjson.dumps(request_id) if request_id else b"{"
    if parameters:
        start += b'"parameters":%b,' % orjson.dumps(parameters)
    text: list[bytes | memoryview] = [start, _about_model(model.name, model.version)]
    blobs: list[bytes | memoryview] = []
    for name, (binary, top) in wanted.items():
        if (array := outputs.get(name)) is None:
            continue  # A Python model may leave one out.
        if top or signature.outputs[name].graph_shape is not None:
            array = await shown_output(array, name, top, signature)
        about = _about_output(name, array.dtype, array.shape)
        if binary:
            blobs.append(await write_binary(array))
            text += about, b'"parameters":{"binary_data_size":%d}' % len(blobs[-1]), b"},"
        elif array.size <= SLICE_VALUES:
            text += about, b'"data":', write_values(array.ravel()), b"},"
        else:
            hold_json_of(call, {name: array})
            text += about, b'"data":', *await write_long_values(array.ravel()), b"},"
    text[-1] = b"}]}" if len(text) > 2 else bytes(text[-1]) + b"]}"
    if not blobs:
        return Reply(text)
    head = b"".join(text)
    return Reply([head, *blobs], BINARY, b"inference-header-content-length: %d\r\n" % len(head))


async def shown_output(array: Array, name: str, top: int, signature: Signature) -> Array:
    """In the shape that clients see, or as its `top` classes."""
    port, batched = signature.outputs[name], signature.batched
    array = from_graph(array, port)
    if not top:
        return array
    if array.size <= SLICE_VALUES // 4:
        return classify(array, port, top, batched)
    return await asyncio.to_thread(classify, array, port, top, batched)


@lru_cache(1024)
def _about_model(name: str, version: str) -> bytes:
    return orjson.dumps({"model_name": name, "model_version": version})[1:-1] + b',"outputs":['


@lru_cache(4096)
def _about_output(name: str, dtype: np.dtype[Any], shape: Shape) -> bytes:
    return orjson.dumps({"name": name, "datatype": DATATYPES[dtype], "shape": shape})[:-1] + b","
