"""Layers that move values, or read sizes and positions."""

import numpy as np

from tests.workers.study.random_graphs import arithmetic
from tests.workers.study.random_graphs.builder import END, INT, WIDTH


def _mixed(g, x, rank):
    """Something that shows how a tensor was laid out."""
    name = g.pick("Softmax", "CumSum", "Tanh")
    axis = g.pick(rank - 1, rank - 1, g.random.randrange(rank))
    if name == "Tanh":
        return g.op(name, x)
    return g.op(name, x, axis=axis) if name == "Softmax" else g.op(name, x, axis)


def reshape(g, x):
    a, b, c = (g.size(x, axis) for axis in range(3))
    target = g.pick(
        *([-1, n] for n in (2, WIDTH, WIDTH, 3, 8, b, c)),
        *([n, -1] for n in (2, a, a, b, 0)),
        [g.op("Mul", a, b), c],
        [b, a, c],
        [a, c, b],
        [0, 0, 2, -1],
        [-1, b, 2, 2],
        [a, -1, 8],
        [g.op("Mul", a, [2]), -1],
        [0, 2, WIDTH],
        [2, b, c],
        [g.op("Add", g.cast(g.op("Unsqueeze", "flag", [0]), INT), [-1]), b, c],
    )
    laid = _mixed(g, g.op("Reshape", x, g.shape(*target)), len(target))
    return g.op("Reshape", laid, g.op("Shape", x)) if g.chance(0.85) else g.last(laid)


def squeeze(g, x):
    axis = g.axis()
    match g.pick("all", "one", "flatten"):
        case "all":
            return g.last(g.op("Squeeze", g.op("Unsqueeze", x, [3])))
        case "one":
            return g.combined(x, g.op("Unsqueeze", g.op("Squeeze", x, [axis]), [axis]))
    flat = g.op("Flatten", g.masked(x, 0.0), axis=g.pick(0, 1, 2))
    if g.chance(0.3):
        return g.last(g.op("ArgMax", g.op("Abs", flat), axis=1))
    return g.op("Reshape", _mixed(g, flat, 2), g.op("Shape", x))


def _part(g, x, axis, start, end, step=1):
    return g.op("Slice", x, *([n] if isinstance(n, int) else n for n in (start, end, axis, step)))


def cut(g, x):
    axis, size = g.axis(), g.size(x, g.axis())
    span = g.pick(
        *((0, 1), (0, 1), (-1, END), (1, 2), (0, 2), (1, END), (1, END), (0, -1), (2, END)),
        *((0, END, 2), (-1, -END, -1), (0, size), (g.op("Sub", size, [1]), END)),
    )
    part = _part(g, g.masked(x, 0.0), axis, *span)
    if g.chance(0.2):
        return g.last(part)
    return g.combined(x, g.op(g.pick("ReduceSum", "ReduceSum", "ReduceMax"), part, [axis]))


def shift(g, x):
    axis = g.axis()
    head, tail = _part(g, x, axis, 0, 1), _part(g, x, axis, 1, END)
    pads = [0] * 6
    pads[axis + g.pick(0, 3)] = 1
    match g.pick("rolled", "delayed", "padded", "doubled", "split"):
        case "rolled":
            return g.op("Concat", tail, head, axis=axis)
        case "delayed":
            return g.op("Concat", head, _part(g, x, axis, 0, -1), axis=axis)
        case "padded":
            padded = g.op("Pad", x, pads, mode=g.pick("constant", "edge"))
            return _part(g, padded, axis, *g.pick((1, END), (0, -1)))
        case "doubled":
            joined = g.op("Concat", *g.pick((x, head), (head, x), (x, x)), axis=axis)
            return _part(
                g, g.op("CumSum", joined, axis), axis, 1, g.op("Add", g.size(x, axis), [1])
            )
    if g.chance(0.5):
        pieces = g.op("SplitToSequence", x, axis=axis)
        return g.combined(x, g.op("SequenceAt", pieces, g.pick(0, 1, -1)))
    sizes = g.pick([], [g.shape(g.op("Sub", g.size(x, axis), [1]), 1)], [[1, 1]])
    pieces = g.op("Split", x, *sizes, axis=axis, outputs=2, **({} if sizes else {"num_outputs": 2}))
    return g.combined(x, g.op("ReduceSum", g.pick(*pieces), [axis]))


def lookup(g, x):
    axis = g.axis()
    match g.pick("fixed", "fixed", "elements", "counted", "features"):
        case "fixed":
            return g.combined(x, g.op("Gather", x, [g.pick(0, 0, 1, -1)], axis=axis))
        case "elements":
            source = g.pick(x, g.op("Gather", x, [0], axis=g.axis()))
            index = g.cast(g.op("Greater", source, 0.0), INT)
            return g.combined(x, g.op("GatherElements", x, index, axis=axis))
        case "counted":
            places = g.count(x, axis)
            places = g.pick(
                places, g.op("Sub", places, 1), g.op("Mul", places, 0), g.op("Neg", places)
            )
            return g.op("Gather", x, places, axis=axis)
    return g.combined(x, g.op("ai.onnx.ml.ArrayFeatureExtractor", x, [g.pick(0, 1)]))


def own_row(g, x):
    """`x[arange(rows), index]`, as each exporter writes it, and near misses."""
    rows, length = g.along(g.count(x, 0), 0, 2), g.size(x, 1)
    best = g.op("ArgMax", g.op("ReduceMax", g.masked(x, -np.inf), [2], keepdims=0), axis=1)
    count = g.op("ReduceSum", "mask", [1])
    index = g.pick(
        best,
        g.op("Add", best, 1),
        g.op("Mod", g.op("Sub", best, 1), length),
        g.op("Sub", count, 1),
        count,
        g.along(g.count(x, 1), 1, 2),
        g.along(g.count("ids", 1), 1, 2),
    )
    rows = g.pick(rows, rows, rows, g.op("Mul", rows, 0), g.op("Sub", rows, 1))
    if g.chance(0.5):
        flat = g.op("Add", g.op("Mul", rows, g.pick(length, length, length, [1], [2])), index)
        return g.combined(x, g.op("Gather", g.op("Flatten", x, axis=2), flat))
    shape = g.op("Shape", g.op("Max", rows, index))
    pairs = [g.op("Unsqueeze", g.op("Expand", part, shape), [2]) for part in (rows, index)]
    pairs = g.op("Concat", *pairs, axis=2)
    if g.chance(0.3):
        updates = g.op(
            "Expand", g.op("Tanh", g.op("Gather", x, [0], axis=1)), g.shape(shape, WIDTH)
        )
        return g.op("ScatterND", x, pairs, g.pick(updates, g.op("Tanh", x)))
    return g.combined(x, g.op("GatherND", x, pairs))


def sizes(g, x):
    axis = g.axis()
    size = g.size(x, axis)
    match g.pick("value", "value", "filled", "tiled", "paired"):
        case "value":
            name = g.pick("Add", "Div", "Mod", "Min", "Max", "Equal", "Greater")
            return g.combined(x, g.cast(g.op(name, size, [g.pick(2, 3, 6, 8)])))
        case "filled":
            count = g.pick(size, g.op("Add", size, [1]), g.op("Mul", size, size))
            ones = g.op("Expand", [0.3], count)
            return (
                g.combined(x, g.op("ReduceSum", ones))
                if g.chance(0.5)
                else g.last(
                    g.op(
                        "Expand", g.op("Gather", g.op("Flatten", x), [0], axis=1), g.shape(1, count)
                    )
                )
            )
        case "tiled":
            repeats = g.shape(*(g.pick(2, size) if n == axis else 1 for n in range(3)))
            tiled = g.op("Tile", g.masked(x, 0.0), repeats)
            return (
                g.combined(x, g.op("ReduceSum", tiled, [axis])) if g.chance(0.5) else g.last(tiled)
            )
    other = g.pick(
        g.op("Transpose", x, perm=[1, 0, 2]),
        g.weights(*(g.pick(2, 3) if n == axis else 1 for n in range(3))),
    )
    return g.op("Add", x, other)


def positions(g, x):
    axis, entries = g.axis(), g.pick(5, 16, 40)
    places, size, table = g.count(x, axis), g.size(x, axis), g.weights(entries)
    scalar = g.op("Squeeze", size)
    match g.pick("cast", "gather", "slice", "slice", "backwards", "counted"):
        case "cast":
            vector = g.cast(g.pick(places, g.op("Less", places, 2), g.op("Sub", size, places)))
        case "gather":
            vector = g.op(
                "Gather", table, g.pick(places, g.op("Add", places, 2), g.op("Min", places, 3))
            )
        case "slice":
            start = g.pick([0], [0], g.op("Sub", [entries], size), size)
            vector = _part(g, table, 0, start, g.op("Add", start, size))
        case "backwards":
            vector = g.cast(g.op("Range", scalar, 0, -1))
        case _:
            counts = g.op("CumSum", g.cast(g.op("Greater", g.pick("ids", "mask"), 0), INT), 1)
            looked = g.op("Unsqueeze", g.op("Gather", table, counts), [2])
            return g.combined(x, g.op("Transpose", looked, perm=g.order))
    return g.combined(x, g.along(vector, axis))


def unread(g, x):
    """A node whose result nothing reads can still fail."""
    g.unread.append(g.pick(reshape, lookup, arithmetic.reduction)(g, x))
    g.keeps_shape = True
    return x


LAYERS = [reshape, reshape, squeeze, cut, cut, shift, shift, lookup, own_row, sizes, positions]
LAYERS += [unread]
