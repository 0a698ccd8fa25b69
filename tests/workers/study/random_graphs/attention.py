"""Attention under each kind of mask that exporters write, and under some that hide too little."""

import numpy as np
from onnx import TensorProto

from tests.workers.study.random_graphs.arithmetic import LOW
from tests.workers.study.random_graphs.builder import BOOL, WIDTH


def _visible(g, x):
    """True where a query may see a key, as [rows or 1, queries or 1, keys or 1]."""
    places, length = g.count(x, 1), g.size(x, 1)
    queries, keys = g.along(places, 1), g.along(places, 2)
    real_keys, real_queries = (g.op("Unsqueeze", g.cast("mask", BOOL), [n]) for n in (1, 2))
    match g.pick(
        "keys", "keys", "keys", "both", "queries", "causal", "causal", "triangle", "buffer"
    ):
        case "keys":
            return real_keys
        case "both":
            return g.op("And", real_keys, real_queries)
        case "queries":
            return real_queries
        case "causal":
            name = g.pick("LessOrEqual", "LessOrEqual", "Less", "GreaterOrEqual")
            causal = g.op(name, keys, g.op("Add", queries, g.pick(0, 0, 0, 1, -1)))
        case "triangle":
            ones = g.op("Expand", [1.0], g.shape(1, length, length))
            causal = g.cast(g.op("Trilu", ones, g.pick(0, 0, 1), upper=g.pick(0, 0, 1)), BOOL)
        case _:
            buffer = np.tri(20, k=g.pick(0, 0, 1, -1), dtype=bool)[None]
            causal = g.op("Slice", buffer, [0, 0], g.shape(length, length), [1, 2])
    return g.op("And", causal, real_keys) if g.chance(0.5) else causal


def attention(g, x):
    source = g.op("LayerNormalization", x, np.ones(WIDTH), epsilon=0.01) if g.chance(0.5) else x
    query, key, value = (g.op("MatMul", source, g.weights(WIDTH, WIDTH)) for _ in range(3))
    scores = g.op("MatMul", query, g.op("Transpose", key, perm=[0, 2, 1]))
    scores = g.op("Mul", scores, g.pick(0.5, 0.5, 0.5, 1e5))
    visible, fill = _visible(g, x), g.pick(*LOW, *LOW, -5.0)
    if g.chance(0.5):
        scores = g.op("Where", visible, scores, fill)
    else:
        scores = g.op("Add", scores, g.op("Where", visible, 0.0, fill))
    weights = g.op("Softmax", scores, axis=g.pick(2, 2, 2, 2, 1))
    if g.chance(0.2):
        return g.last(weights)
    return g.op("MatMul", weights, value)


def fused(g, x):
    """As ONNX Runtime's optimiser writes a transformer."""
    mask = g.cast("mask", TensorProto.INT32)
    if embeds := g.chance(0.4):
        tables = [g.weights(rows, WIDTH) for rows in (12, 20)]
        given = g.pick(mask, g.cast(g.op("Less", "ids", 5), TensorProto.INT32))
        inputs = [g.cast("ids", TensorProto.INT32), "", *tables, "", *g.weights(2, WIDTH), given]
        x, count = g.op("com.microsoft.EmbedLayerNormalization", *inputs, outputs=2)
    else:
        count = g.op(
            "ReduceSum", g.pick(mask, mask, g.op("Mul", mask, np.int32(2))), [1], keepdims=0
        )
        if g.chance(0.6):
            x = g.op(
                "com.microsoft.SkipLayerNormalization",
                x,
                g.op("Tanh", x),
                np.ones(WIDTH),
                epsilon=0.01,
            )
    hidden = g.pick([mask], [mask], [count], [], [g.op("Sub", np.int32(1), mask)])
    if embeds and g.chance(0.5):
        hidden = [count]
    match g.pick("packed", "packed", "heads", "rotary"):
        case "packed":
            weights = g.weights(WIDTH, 3 * WIDTH), g.weights(3 * WIDTH)
            return g.op("com.microsoft.Attention", x, *weights, *hidden, num_heads=2)
        case "heads":
            return g.op("com.microsoft.MultiHeadAttention", x, x, x, "", *hidden, num_heads=2)
    one_row = g.along(g.count(x, 1), 1, 2)
    places = g.pick([0], g.op("Abs", "ids"), one_row, g.op("Expand", one_row, g.op("Shape", "ids")))
    angles = g.weights(2, 20, 1)
    return g.op("com.microsoft.RotaryEmbedding", x, places, *angles, num_heads=2)


LAYERS = [attention, attention, attention, fused, fused]
