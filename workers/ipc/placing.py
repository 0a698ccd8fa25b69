"""How tensors follow each other in a slot: ingresses size slots by it, and workers fill them."""

import math
from collections.abc import Iterable

from ortserve.workers.ipc.arena import aligned
from ortserve.workers.ipc.messages import Placed
from ortserve.workers.ipc.tensors import DTYPES, Shape


def in_a_row(tensors: Iterable[tuple[str, str, Shape, int]]) -> tuple[list[Placed], int]:
    """From each name, datatype, shape and size: their places, and where the last one ends."""
    placed, end = [], 0
    for name, datatype, shape, size in tensors:
        placed.append(Placed(name, datatype, shape, aligned(end), size))
        end = aligned(end) + size
    return placed, end


def numbers_in_a_row(tensors: Iterable[tuple[str, str, Shape]]) -> tuple[list[Placed], int]:
    return in_a_row(
        (name, datatype, shape, math.prod(shape) * DTYPES[datatype].itemsize)
        for name, datatype, shape in tensors
    )
