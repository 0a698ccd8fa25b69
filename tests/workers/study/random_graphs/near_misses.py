"""Layers that one rule alone keeps from harm, and that chance would seldom put together."""

import numpy as np

from tests.workers.study.random_graphs.builder import FLOAT, WIDTH


def hidden_by_zero(g, x):
    """Zero hides a padded position only if that is finite."""
    image = g.op(g.pick("Log", "Log", "Reciprocal", "Sqrt", "Cos"), g.op("Abs", x))
    if g.order == (0, 1, 2) and g.chance(0.5):
        return g.combined(x, g.op("MatMul", g.op("Unsqueeze", g.cast("mask"), [1]), image))
    hidden = g.op("Mul", image, g.mask())
    return g.combined(x, g.op("ReduceSum", hidden, [g.order.index(1)]))


def looking_ahead(g, x):
    places = g.count(x, 1)
    last_seen = g.op("Add", g.along(places, 1), g.pick(0, 1))
    visible = g.cast(g.op("LessOrEqual", g.along(places, 2), last_seen))
    return g.op("MatMul", visible, g.op("Sigmoid", x))


def whole_row(g, x):
    match g.pick("strided", "volume", "counted", "pieces"):
        case "strided":
            places = g.op("Range", 0, g.op("Squeeze", g.size(x, 1)), g.pick(1, 2))
            return g.last(g.op("Gather", x, places, axis=1))
        case "volume":
            gram = g.op("Einsum", *[g.op("Tanh", x)] * 2, equation="bik,bjk->bij")
            # A singular matrix's determinant would be all rounding.
            diagonal = g.cast(g.op("Equal", *(g.along(g.count(x, 1), axis) for axis in (1, 2))))
            gram = g.op("Add", gram, g.op("Mul", diagonal, 0.5))
            return g.combined(x, g.op("Unsqueeze", g.op("Det", gram), [1, 2]))
        case "counted":
            words = {"pool_int64s": [0, 1, 2], "ngram_indexes": [0, 1, 2], "ngram_counts": [0]}
            single = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0}
            return g.last(g.op("TfIdfVectorizer", "ids", mode="TF", **words, **single))
    lengths = g.shape(g.op("Sub", g.size(x, 1), [1]), 1)
    return g.combined(x, g.op("SequenceAt", g.op("SplitToSequence", x, lengths, axis=1), 1))


def one_row_only(g, x):
    """What runs on a single row, or at some lengths."""
    match g.pick("joined", "expanded", "branch", "filled"):
        case "branch":
            sides = [g.body([], lambda f=f: [(g.op(f, x), FLOAT)]) for f in ("Neg", "Abs")]
            first = g.op("Greater", g.op("Gather", "ids", 0, axis=1), 5)
            return g.op("If", first, then_branch=sides[0], else_branch=sides[1])
        case "joined":
            first = g.op("Gather", x, 0, axis=1)
            return g.last(g.op("Concat", first, g.pick(first, g.weights(1, WIDTH)), axis=1))
        case "expanded":
            return g.last(g.op("Expand", x, g.shape(g.size(x, g.axis()), 1, 1)))
    g.unread.append(g.op("ConstantOfShape", g.op("Sub", g.size(x, g.axis()), [g.pick(1, 2)])))
    return x


def numbered_rows(g, x):
    """A row's number must not be forgotten by an operator that only moves it."""
    shape = g.op("Shape", x)
    numbers = g.op("Expand", g.along(g.count(x, axis := g.pick(0, 0, 1)), axis), shape)
    moved = g.pick(
        g.op("Tile", numbers, np.ones(3, np.int64)),
        g.op("Reshape", g.op("Flatten", numbers, axis=2), shape),
    )
    return g.combined(x, g.cast(moved))


LAYERS = [hidden_by_zero, looking_ahead, whole_row, one_row_only, numbered_rows]
