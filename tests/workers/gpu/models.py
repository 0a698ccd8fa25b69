"""Small models with their traits, and requests that lie in an arena as a worker's do."""

from dataclasses import dataclass

import numpy as np

from ortserve.workers.ipc.arena import aligned
from ortserve.workers.ipc.tensors import DTYPES
from ortserve.workers.ipc.traits import ModelTraits, Padding, TensorSpec
from ortserve.workers.runner import BatchItem
from tests.graphs import build, constant, node, save, tensor


def rows_model(path, width=4):
    """Two outputs for independent rows. A row of zeros divides by zero, and fails its batch."""
    shape = ("batch", width)
    nodes = [node("Mul", ["x", "x"], ["square"]), node("Div", ["large", "x"], ["quotient"])]
    outputs = ["square", "quotient"]
    values = [tensor(name, "INT32", shape) for name in ("x", *outputs)]
    save(build(nodes, values[:1], values[1:], [constant("large", 10**6, np.int32)]), path)
    return ModelTraits(
        inputs=(TensorSpec("x", "INT32", shape),),
        outputs=tuple(TensorSpec(name, "INT32", shape) for name in outputs),
        independent_rows=True,
        output_shapes=dict.fromkeys(outputs, (("x", 0), width)),
        max_units=40,
    )


def padded_model(path):
    """`total` ignores the mask, so it shows any byte of the padding that is not zero."""
    shapes = {
        "x": ("batch", 3, "length", 5),
        "mask": ("batch", "length"),
        "y": ("batch", "length", 5),
        "total": ("batch",),
    }
    nodes = [
        node("ReduceSum", ["x", "one"], ["sum"], keepdims=0),
        node("Unsqueeze", ["mask", "two"], ["weights"]),
        node("Mul", ["sum", "weights"], ["y"]),
        node("ReduceSum", ["sum", "both"], ["total"], keepdims=0),
    ]
    axes = {"one": [1], "two": [2], "both": [1, 2]}
    values = [tensor(name, "FP32", shape) for name, shape in shapes.items()]
    save(build(nodes, values[:2], values[2:], [constant(*a, np.int64) for a in axes.items()]), path)
    specs = tuple(TensorSpec(name, "FP32", shape) for name, shape in shapes.items())
    return ModelTraits(
        inputs=specs[:2],
        outputs=specs[2:],
        independent_rows=True,
        padding=Padding("mask", {"x": 2, "mask": 1}, {"y": (1,)}),
        output_shapes={"y": (("x", 0), ("x", 2), 5), "total": (("x", 0),)},
        max_length=40,
        max_units=300,
    )


class Slots:
    """Hands out an arena from start to end, with a gap of 0xAA bytes after every tensor."""

    def __init__(self, arena):
        self._arena = arena
        self._bytes = np.frombuffer(arena.memory, np.uint8)
        self._bytes[:] = 0xAA
        self._end = 0
        self._used = np.zeros(arena.size, bool)

    def take(self, shape, dtype):
        array = np.ndarray(shape, dtype, self._arena.memory, self._end)
        self._used[self._end : self._end + array.nbytes] = True
        self._end += aligned(array.nbytes + 1)
        return array

    def item(self, inputs, wanted):
        placed = {name: self.take(array.shape, array.dtype) for name, array in inputs.items()}
        for name, array in inputs.items():
            placed[name][...] = array
        return SlotItem(placed, wanted, slots=self)

    def gaps_are_untouched(self):
        return bool((self._bytes[~self._used] == 0xAA).all())


@dataclass
class SlotItem(BatchItem):
    slots: Slots | None = None

    def reserve(self, layout):
        assert not self.outputs
        self.outputs = {name: self.slots.take(shape, DTYPES[kind]) for name, kind, shape in layout}
        return self.outputs
