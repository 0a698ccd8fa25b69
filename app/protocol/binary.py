"""Reads tensors from the binary section of a request, and from a raw request."""

import asyncio
import math

import numpy as np

from ortserve.app.errors import Invalid
from ortserve.app.formats.entry import Port, Signature
from ortserve.app.inference.call import Call
from ortserve.app.protocol.footprint import hold_strings
from ortserve.app.protocol.wording import listed, quoted, shown
from ortserve.workers.ipc.tensors import DTYPES, Array, Tensors, unpack_strings


async def read_strings(call: Call, packed: memoryview, port: Port, count: int) -> Array:
    hold_strings(call, len(packed), count)
    try:
        if len(packed) < 1 << 14:
            return unpack_strings(packed, any_bytes=port.any_bytes)
        return await asyncio.to_thread(unpack_strings, packed, any_bytes=port.any_bytes, most=count)
    except ValueError as error:
        raise Invalid(f"input {quoted(port.name)}: {error}") from None


def read_numbers(packed: bytes | memoryview, port: Port, count: int) -> Array:
    """A view of `packed`, which must hold `count` values."""
    dtype = DTYPES[port.datatype]
    if len(packed) != count * dtype.itemsize:
        raise Invalid(
            f"input {quoted(port.name)} expects {count * dtype.itemsize} bytes for the {count} "
            f"{port.datatype} values of its shape, got {len(packed)}"
        )
    if port.datatype == "BOOL" and count and (most := np.frombuffer(packed, np.uint8).max()) > 1:
        raise Invalid(f"input {quoted(port.name)} expects bytes of 0 or 1 (BOOL), got {most}")
    return np.frombuffer(packed, dtype)


def read_raw(body: bytes | memoryview, signature: Signature) -> Tensors:
    """The body is the bytes of the model's only input, whose shape follows from their number."""
    ports = [port for port in signature.inputs.values() if not port.optional]
    if len(ports) != 1:
        names = listed(port.name for port in ports)
        raise Invalid(f"a raw request needs a model with one input; this one takes {names}")
    (port,) = ports
    shape = list((-1,) if port.shape is None else port.shape)
    if signature.batched and shape and (signature.max_rows or -1 in shape[1:]):
        shape[0] = 1
    fixed = math.prod(size for size in shape if size != -1)
    if shape.count(-1) > 1 or not fixed or (port.datatype == "BYTES" and fixed != 1):
        raise Invalid(
            f"a raw request cannot fill input {quoted(port.name)} of shape {shown(shape)}; "
            "send a JSON header that gives the shape"
        )
    if port.datatype == "BYTES":
        try:
            return {port.name: np.array(str(body, "utf-8"), object).reshape(shape)}
        except UnicodeDecodeError:
            if port.any_bytes:
                return {port.name: np.array([bytes(body)], object).reshape(shape)}
            raise Invalid(f"input {quoted(port.name)} is not UTF-8") from None
    step = fixed * DTYPES[port.datatype].itemsize
    steps = len(body) // step if -1 in shape else 1
    if len(body) != steps * step or not steps:
        expected = f"a multiple of {step}" if -1 in shape else step
        raise Invalid(
            f"input {quoted(port.name)} ({port.datatype}, shape {shown(shape)}) expects "
            f"{expected} bytes, got {len(body)}"
        )
    return {port.name: read_numbers(body, port, steps * fixed).reshape(shape)}
