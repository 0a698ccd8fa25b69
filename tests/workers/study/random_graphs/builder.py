"""Writes the nodes of a random graph over [rows, length, 4] tensors."""

import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper

WIDTH = 4
END = 2**63 - 1
FLOAT_MIN = float(np.finfo(np.float32).min)
FLOAT, INT, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL


class Builder:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self._rng = np.random.default_rng(seed)
        self.nodes, self.constants = [], []
        self._count = 0
        # Tensors whose nodes stay in the graph though no output needs them.
        self.unread = []
        # Which of rows, length and width each axis of the current tensor is.
        self.order = (0, 1, 2)
        # Cleared by a layer whose result has some other shape, and so must be the last.
        self.keeps_shape = True

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def axis(self):
        """Seldom the rows, since little that reads along them may merge."""
        return self.order.index(self.pick(0, 1, 1, 1, 2, 2))

    def name(self):
        self._count += 1
        return f"t{self._count}"

    def op(self, operator, /, *inputs, outputs=1, **attributes):
        """An input is a tensor's name, or a constant: whole numbers are int64, others float32."""
        domain, _, operator = operator.rpartition(".")
        names = [self.name() for _ in range(outputs)]
        given = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(operator, given, names, domain=domain, **attributes))
        return names[0] if outputs == 1 else names

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, name := self.name()))
        return name

    def weights(self, *shape):
        return self._rng.standard_normal(shape).astype(np.float32) * np.float32(0.7)

    def cast(self, x, to=FLOAT):
        return self.op("Cast", x, to=to)

    def size(self, x, axis):
        """As a vector of one."""
        return self.op("Shape", x, start=axis, end=axis + 1)

    def count(self, x, axis):
        return self.op("Range", 0, self.op("Squeeze", self.size(x, axis)), 1)

    def along(self, vector, axis, rank=3):
        return self.op("Unsqueeze", vector, [n for n in range(rank) if n != axis])

    def shape(self, *sizes):
        return self.op("Concat", *([n] if isinstance(n, int) else n for n in sizes), axis=0)

    def mask(self, to=FLOAT):
        """It broadcasts against the current tensor."""
        mask = self.op("Unsqueeze", self.cast("mask", to), [2])
        return self.op("Transpose", mask, perm=self.order)

    def masked(self, x, *fills):
        """With its padding hidden, usually by one of the values that would do."""
        fill = self.pick(*fills) if self.chance(0.75) else self.pick(0.0, 1.0, -3.0, -np.inf, None)
        if fill is None:
            return x
        if fill == 0 and self.chance(0.5):
            return self.op("Mul", x, self.mask())
        if -np.inf < fill < -100 and self.chance(0.5):
            return self.op("Add", x, self.op("Mul", self.op("Sub", 1.0, self.mask()), fill))
        return self.op("Where", self.mask(BOOL), x, fill)

    def combined(self, x, other):
        """`other` broadcasts against x. Bounded, a value such as -1e9 swamps no other."""
        return self.op(self.pick("Add", "Add", "Sub", "Mul"), x, self.op("Atan", other))

    def last(self, x):
        self.keeps_shape = False
        return x

    def body(self, inputs, write):
        """A branch or a loop's body. `write` makes its typed outputs from its inputs."""
        outer, self.nodes = self.nodes, []
        given = [helper.make_tensor_value_info(self.name(), *kind) for kind in inputs]
        results = write(*(value.name for value in given))
        outputs = [
            helper.make_tensor_value_info(self.op("Identity", n), t, None) for n, t in results
        ]
        graph = helper.make_graph(self.nodes, self.name(), given, outputs)
        self.nodes = outer
        return graph
