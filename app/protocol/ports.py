"""Holds tensors to the signature that clients see, and reshapes them to and from the graph's."""

import math
from collections.abc import Collection, Sequence

from ortserve.app.errors import Invalid
from ortserve.app.formats.entry import Port, Signature
from ortserve.app.protocol.wording import listed, quoted, shown
from ortserve.workers.ipc.tensors import Array, Shape

MAX_RANK = 32
# No data vouches for the other dimensions of an empty tensor, yet outputs are sized by them.
MAX_EMPTY_DIMENSION = 1 << 16
MAX_EMPTY_EXTENT = 1 << 24


def unknown_input(name: str, signature: Signature) -> Invalid:
    return Invalid(f"unknown input {quoted(name)}; the model takes {listed(signature.inputs)}")


def check_complete(given: Collection[str], signature: Signature) -> None:
    missing = [n for n, port in signature.inputs.items() if not port.optional and n not in given]
    if missing:
        raise Invalid(f"missing input {listed(missing)}; got {listed(given)}")


def fits(shape: Sequence[int], pattern: Shape | None) -> bool:
    if pattern is None:
        return len(shape) <= MAX_RANK
    if len(shape) != len(pattern):
        return False
    for axis, size in enumerate(pattern):  # noqa: SIM110 (a generator costs twice as much)
        if size != shape[axis] and size != -1:
            return False
    return True


def count_values(shape: Sequence[int], port: Port) -> int:
    """How many values a declared shape stands for, if the port takes that shape."""
    if not fits(shape, port.shape):
        expected = f"at most {MAX_RANK} dimensions"
        if port.shape is not None:
            expected = f"shape {shown(port.shape)}"
        raise Invalid(f"input {quoted(port.name)} expects {expected}, got {shown(shape)}")
    if shape and min(shape) <= 0:
        if min(shape) < 0:
            raise Invalid(f"input {quoted(port.name)} expects actual sizes, got {shown(shape)}")
        if max(shape) > MAX_EMPTY_DIMENSION or math.prod(filter(None, shape)) > MAX_EMPTY_EXTENT:
            raise Invalid(
                f"input {quoted(port.name)} is empty, yet has the shape {shown(shape)}; its other "
                f"sizes may be {MAX_EMPTY_DIMENSION} each and {MAX_EMPTY_EXTENT} multiplied"
            )
    return math.prod(shape)


def to_graph(array: Array, port: Port) -> Array:
    if port.graph_shape is None or port.shape is None:
        return array
    return _reshaped(array, port.shape, port.graph_shape, port.name)


def from_graph(array: Array, port: Port) -> Array:
    if port.graph_shape is None or port.shape is None:
        return array
    return _reshaped(array, port.graph_shape, port.shape, port.name)


def _reshaped(array: Array, source: Shape, target: Shape, name: str) -> Array:
    """Free dimensions keep their sizes and their order."""
    free = [size for size, fixed in zip(array.shape, source, strict=False) if fixed == -1]
    if len(free) == target.count(-1):
        target = tuple(free.pop(0) if size == -1 else size for size in target)
    try:
        return array.reshape(target)
    except ValueError:
        raise Invalid(
            f"tensor {quoted(name)} of shape {shown(array.shape)} cannot be reshaped to "
            f"{shown(target)}, as the model's configuration asks"
        ) from None
