"""A model and some requests for it, from a seed."""

import itertools

import numpy as np
from onnx import helper

from tests.workers.study.random_graphs import arithmetic, attention, movement, near_misses, tables
from tests.workers.study.random_graphs.builder import BOOL, FLOAT, INT, WIDTH, Builder

_LAYERS = (
    arithmetic.LAYERS + movement.LAYERS + attention.LAYERS + tables.LAYERS + near_misses.LAYERS
)
_ORDERS = list(itertools.permutations(range(3)))
# Exporters name dimensions well, badly or not at all.
_NAMES = [("rows", "length"), ("rows", "length"), (None, None), ("n", "n")]


def random_model(seed):
    g = Builder(seed)
    x = g.pick("x", "x", g.op("Gather", g.weights(12, WIDTH), "ids"))
    for _ in range(g.pick(1, 1, 1, 2, 2, 3, 4)):
        if g.keeps_shape:
            x = _layer(g, x)
    outputs = [helper.make_empty_tensor_value_info(_head(g, x))]
    # A layer writes the nodes of all its choices, and then picks one.
    read, nodes = {"mask", outputs[0].name, *g.unread}, []
    for node in reversed(g.nodes):
        if not read.isdisjoint(node.output):
            nodes.insert(0, node)
            read.update(name for inner in _nodes_within([node]) for name in inner.input)
    constants = [constant for constant in g.constants if constant.name in read]
    free = g.pick(*_NAMES)
    kinds = {
        "x": (FLOAT, [*free, WIDTH]),
        "ids": (INT, free),
        "mask": (INT, free),
        "flag": (BOOL, []),
    }
    inputs = [helper.make_tensor_value_info(n, *kind) for n, kind in kinds.items() if n in read]
    graph = helper.make_graph(nodes, "random", inputs, outputs, constants)
    versions = {"": 18, "ai.onnx.ml": 2, "com.microsoft": 1}
    opsets = [helper.make_opsetid(*entry) for entry in versions.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def _nodes_within(nodes):
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _nodes_within(attribute.g.node)


def _layer(g, x):
    """Sometimes between two Transposes, so that any operator meets the rows on any axis."""
    layer = g.pick(*_LAYERS)
    if layer in attention.LAYERS or g.chance(0.7):
        return layer(g, x)
    g.order = order = g.pick(*_ORDERS)
    x = layer(g, g.op("Transpose", x, perm=order))
    g.order = (0, 1, 2)
    return g.op("Transpose", x, perm=np.argsort(order).tolist()) if g.keeps_shape else x


def _head(g, x):
    x = g.cast(x)
    if g.keeps_shape and g.chance(0.4):
        total = g.op("ReduceSum", g.op("Mul", g.op("Atan", x), g.mask()), [1], keepdims=0)
        x = g.op("Div", total, g.op("Max", g.op("ReduceSum", g.mask(), [1], keepdims=0), 1.0))
    match g.pick("scores", "scores", "label", "flag", "offset"):
        case "label" if g.keeps_shape:
            return g.op("ArgMax", g.op("MatMul", x, g.weights(WIDTH, 3)), axis=-1, keepdims=0)
        case "flag":
            return g.op("Greater", x, g.pick(0.123, 2.345, 1234.5))
        case "offset" if g.keeps_shape:
            return g.op("Add", x, [0.0, -1e4, 0.0, 1e6])
    return x


def random_requests(seed, names):
    """Some of equal length. The last holds NaN and infinity, which must reach no other."""
    rng = np.random.default_rng(seed)
    usual = int(rng.integers(1, 7))
    lengths = [usual, usual, usual, 1, *rng.integers(2, 9, 3), 13, usual]
    flag = np.array(rng.random() < 0.5)
    requests = [
        _request(rng, int(rng.integers(1, 4)), length) | {"flag": flag} for length in lengths
    ]
    requests[-1]["x"][:, 0, :2] = np.nan, np.inf
    requests[4]["x"][0, -1, 0] = -np.inf if rng.random() < 0.3 else 0
    # Inputs that only broadcast against each other.
    requests[2]["mask"] = requests[2]["mask"][:, : rng.choice([1, usual, usual, usual])]
    return [{name: request[name] for name in names} for request in requests]


def _request(rng, rows, length):
    x = rng.standard_normal((rows, length, WIDTH), np.float32)
    x = [x, x, x, -np.abs(x) - 1, x * 30, x - 3e4][rng.integers(6)]
    mask = np.ones((rows, length), np.int64)
    kind = rng.integers(12)
    if kind < 3:
        mask[0, 1:] = rng.random(length - 1) < 0.5
    elif kind == 3:
        mask[0, : rng.integers(1, length + 1)] = 0
    elif kind == 4:
        mask[0, rng.integers(length)] = rng.choice([-1, 2])
    return {"x": x, "ids": rng.integers(1, 11, (rows, length)), "mask": mask}
