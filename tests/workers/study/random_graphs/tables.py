"""Layers that encode whole numbers, or whose weights are packed."""

import numpy as np
from onnx import TensorProto

from tests.workers.study.random_graphs.builder import INT, WIDTH


def _numbers(g, x):
    """Ids, positions or a size, as a tensor that broadcasts against x."""
    axis = g.order.index(g.pick(0, 0, 1, 2))
    ids = g.op("Transpose", g.op("Unsqueeze", "ids", [2]), perm=g.order)
    return g.pick(ids, g.along(g.count(x, axis), axis), g.along(g.size(x, axis), 0))


def encoding(g, x):
    numbers, keys = _numbers(g, x), list(range(1, 14))
    match g.pick("label", "category", "one_hot", "clip", "sequence"):
        case "label":
            values = g.weights(len(keys)).tolist()
            coded = g.op("ai.onnx.ml.LabelEncoder", numbers, keys_int64s=keys, values_floats=values)
        case "category":
            hot = g.op("ai.onnx.ml.OneHotEncoder", numbers, cats_int64s=keys, zeros=g.pick(0, 1))
            coded = g.op("MatMul", hot, g.weights(len(keys)))
        case "one_hot":
            hot = g.op("OneHot", numbers, g.pick([5], g.size(x, g.axis())), [0.0, 1.0])
            coded = g.op("ReduceSum", g.op("CumSum", hot, 3), [3], keepdims=0)
        case "clip":
            coded = g.op("Clip", numbers, 1, g.pick(5, g.op("Squeeze", g.size(x, g.axis()))))
        case _:
            coded = g.op("SequenceAt", g.op("SequenceConstruct", numbers, numbers), 1)
    return g.combined(x, g.cast(coded))


def words(g, x):
    text = g.cast(g.op("Gather", "ids", 0, axis=1), TensorProto.STRING)
    dropped = g.pick({}, {"stopwords": ["3"]})
    kept = g.op("StringNormalizer", text, is_case_sensitive=1, locale="C", **dropped)
    return g.last(g.cast(g.op("Equal", g.cast(kept, INT), 5)))


def packed(g, x):
    # Longer than any request: past its table this lookup gives zeros, and the server a 400.
    codes = (np.abs(g.weights(20, 16)) * 100).astype(np.uint8)
    if g.chance(0.5):
        weights = codes[:WIDTH, None, :8], g.weights(WIDTH)
        sizes = {"N": WIDTH, "block_size": 16, "bits": 4}
        if g.chance(0.5):
            return g.op("com.microsoft.MatMulNBits", x, *weights, K=WIDTH, **sizes)
        # It runs at one length only, to which a shorter row could be padded.
        return g.last(g.op("com.microsoft.MatMulNBits", g.cast("mask"), *weights, K=8, **sizes))
    index = g.pick(_numbers(g, x), g.op("Sub", g.op("Mul", g.mask(INT), 30), 29))
    rows = g.op("com.microsoft.GatherBlockQuantized", codes, index, g.weights(20, 1), block_size=32)
    return g.combined(x, g.op("ReduceMean", rows, [3], keepdims=0))


LAYERS = [encoding, encoding, words, packed]
