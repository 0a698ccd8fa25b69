"""Layers that compute. Each is harmless for some of its random settings, and harmful for others."""

import numpy as np

from tests.workers.study.random_graphs.builder import BOOL, FLOAT, FLOAT_MIN, INT, WIDTH

LOW = (-np.inf, FLOAT_MIN, -1e9, -1e4)
_UNARY = """Abs Asinh Atan Ceil Celu Cos Elu Erf Exp Floor HardSigmoid HardSwish LeakyRelu Log Mish
    Neg Reciprocal Relu Selu Sigmoid Sign Sin Softplus Softsign Sqrt Tanh ThresholdedRelu
    Acos Acosh Asin Atanh Cosh Dropout Identity Round Shrink Sinh ai.onnx.ml.Binarizer
    com.microsoft.FastGelu com.microsoft.Gelu com.microsoft.QuickGelu"""
_BINARY = "Add Clip Div Greater LessOrEqual Max Min Mul Pow PRelu Sub Sum"
_NEUTRAL = {
    **dict.fromkeys(("Sum", "L1", "L2", "SumSquare", "LogSum", "Mean"), (0.0,)),
    **dict.fromkeys(("Max", "LogSumExp"), LOW),
    "Min": (np.inf, 1e9),
    "Prod": (1.0,),
}


def unary(g, x):
    return g.op(g.pick(*_UNARY.split()), x)


def binary(g, x):
    other = g.pick(g.mask(), g.op("Tanh", x), x, 0.0, 1.0, 2.0, -0.5)
    operands = g.pick((x, other), (other, x))
    name = g.pick(*_BINARY.split())
    if name in ("Pow", "Clip"):
        return g.op(name, x, g.pick(2.0, 3.0, 0.5, -1.0))
    return g.cast(g.op(name, *operands))


def masking(g, x):
    return g.masked(x, 0.0, 0.0, 1.0)


def _spoiled(g, x):
    """Sometimes with a step between the mask and what needs it."""
    return g.pick(unary, binary)(g, x) if g.chance(0.25) else x


def reduction(g, x):
    kind = g.pick("Sum", "Sum", "Max", *_NEUTRAL)
    axes = sorted({g.axis() for _ in range(g.pick(1, 1, 2))})
    source = _spoiled(g, g.masked(_spoiled(g, x), *_NEUTRAL[kind]))
    if g.chance(0.25):
        return g.last(g.op(f"Reduce{kind}", source, axes, keepdims=0))
    return g.combined(x, g.op(f"Reduce{kind}", source, axes))


def softmax(g, x):
    scaled = g.op("Mul", x, g.pick(1.0, 1.0, 1e5))
    name = g.pick("Softmax", "Softmax", "LogSoftmax", "Hardmax")
    return g.op("Atan", g.op(name, g.masked(scaled, *LOW), axis=g.axis()))


def running(g, x):
    settings = {"reverse": g.pick(0, 1), "exclusive": g.pick(0, 1)}
    return g.op("CumSum", g.masked(x, 0.0), g.axis(), **settings)


def extreme(g, x):
    name, axis = g.pick("ArgMax", "ArgMin"), g.axis()
    source = g.masked(g.pick(x, g.op("Relu", x)), *(LOW if name == "ArgMax" else (np.inf,)), 0.0)
    index = g.op(name, source, axis=axis, select_last_index=g.pick(0, 0, 1))
    return g.combined(x, g.pick(g.cast(index), g.op("GatherElements", x, index, axis=axis)))


def top(g, x):
    axis = g.axis()
    count = g.pick([1], [2], g.size(x, axis), g.op("Min", g.size(x, g.axis()), [WIDTH]))
    best, _ = g.op("TopK", g.masked(x, *LOW), count, axis=axis, outputs=2)
    return g.combined(x, g.op("ReduceSum", best, [axis]))


def normalisation(g, x):
    axis = g.axis()
    ones = g.op("ConstantOfShape", g.op("Shape", x, start=axis))
    ones = g.op("Add", ones, 1.0) if g.chance(0.3) else np.ones(1)
    channel = g.op("Unsqueeze", x, [1])
    match g.pick("layer", "layer", "lp", "mvn", "instance", "batch"):
        case "layer":
            return g.op("LayerNormalization", x, ones, axis=axis, epsilon=g.pick(0.01, 0.01, 0.0))
        case "lp":
            return g.op("LpNormalization", x, axis=axis)
        case "mvn":
            return g.op(
                "MeanVarianceNormalization",
                g.op("Tanh", x),
                axes=[axis, g.order.index(2)][: 1 + (g.order[axis] != 2)],
            )
        case "instance":
            return g.op(
                "Squeeze", g.op("InstanceNormalization", channel, [1.0], [0.5], epsilon=0.01), [1]
            )
    trains = g.pick(0, 1)
    statistics = [1.5], [0.5], [0.25], [2.0]
    result = g.op(
        "BatchNormalization", channel, *statistics, training_mode=trains, outputs=1 + 2 * trains
    )
    return g.op("Squeeze", result[0] if trains else result, [1])


def triangle(g, x):
    diagonal = g.pick(0, 1, -1, g.op("Sub", g.op("Squeeze", g.size(x, g.axis())), 3))
    return g.op("Trilu", x, diagonal, upper=g.pick(0, 1))


def product(g, x):
    a, b = g.masked(x, 0.0), _spoiled(g, x)
    match g.pick("einsum", "einsum", "gram", "weights", "gemm"):
        case "einsum":
            axis = g.axis()
            total = g.op("Einsum", a, b, equation="ijk,ijk->" + "ijk".replace("ijk"[axis], ""))
            return g.combined(x, g.op("Unsqueeze", total, [axis]))
        case "gram":
            gram = g.op("Tanh", g.op("MatMul", g.op("Transpose", a, perm=[0, 2, 1]), b))
            return g.op("MatMul", x, gram)
        case "weights":
            size = g.pick(WIDTH, WIDTH, 3)
            return g.op("MatMul", x, g.weights(size, size))
    flat = g.op("Flatten", a, axis=2)
    gram = g.op("Gemm", flat, flat, transA=1) if g.chance(0.5) else g.weights(WIDTH, WIDTH)
    bias = g.pick(g.weights(WIDTH), flat, g.weights(2, WIDTH))
    return g.op(
        "Reshape",
        g.op("Gemm", g.op("Flatten", x, axis=2), g.op("Tanh", gram), bias),
        g.op("Shape", x),
    )


def whole_numbers(g, x):
    """Division and lookups, which padding's zeros can make fail."""
    source = g.pick("ids", "mask", g.op("Add", "ids", 1))
    if g.chance(0.5):
        result = g.cast(g.op(g.pick("Div", "Mod"), 7, source))
    else:
        index = g.pick(source, g.op("Sub", source, 1), g.op("Sub", g.op("Mul", "mask", 30), 29))
        result = g.op("Gather", g.weights(12), index)
    return g.combined(x, g.op("Transpose", g.op("Unsqueeze", result, [2]), perm=g.order))


def quantisation(g, x):
    if g.chance(0.3):
        return g.op("DequantizeLinear", *g.op("DynamicQuantizeLinear", x, outputs=3))
    size, axis = g.pick(WIDTH, 2, 3), g.axis()
    scale = g.pick(np.float32(0.125), 2.0 ** -np.arange(1, size + 1))
    coded = g.op("QuantizeLinear", x, scale, np.full(np.shape(scale), 128, np.uint8), axis=axis)
    if g.chance(0.5):
        return g.op("DequantizeLinear", coded, scale, axis=axis)
    gram = g.op("MatMulInteger", g.op("Transpose", coded, perm=[0, 2, 1]), coded)
    return g.op("MatMul", x, g.op("Mul", g.cast(gram), 1e-5))


def window(g, x):
    """Over the last two axes, as an image of one channel."""
    image = g.op("Unsqueeze", g.masked(x, 0.0), [1])
    same = {"kernel_shape": [3, 3], "pads": [1] * 4}
    name = g.pick("Conv", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "indices")
    if name == "indices":
        result = g.cast(g.op("MaxPool", image, outputs=2, **same)[1])
    elif name == "Conv":
        result = g.op(name, image, g.weights(1, 1, 3, 3), **same)
    else:
        result = g.op(name, image, **({} if name.startswith("Global") else same))
    return g.combined(x, g.op("Squeeze", result, [1]))


def convolution(g, x):
    pads = g.pick([1, 1], [1, 1], [2, 0], [0, 2], [0, 0])
    source = g.op("Transpose", _spoiled(g, g.masked(x, 0.0)), perm=[0, 2, 1])
    result = g.op("Conv", source, g.weights(WIDTH, WIDTH, 3), g.weights(WIDTH), pads=pads)
    result = g.op("Transpose", result, perm=[0, 2, 1])
    return result if sum(pads) else g.combined(x, g.op("Gather", result, [0], axis=1))


def resize(g, x):
    axis, mode = g.axis(), g.pick("nearest", "linear")
    source = g.op("Unsqueeze", x, [3]) if mode == "nearest" else x
    scales = [2.0 if n == axis else 1.0 for n in range(3 + (mode == "nearest"))]
    larger = g.op(
        "Resize",
        source,
        "",
        scales,
        mode=mode,
        nearest_mode="ceil",
        coordinate_transformation_mode=g.pick("align_corners", "asymmetric"),
    )
    larger = g.op("Squeeze", larger, [3]) if mode == "nearest" else larger
    return g.op("Slice", larger, [0], g.size(x, axis), [axis]) if g.chance(0.5) else g.last(larger)


def recurrence(g, x):
    name, gates = g.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction = g.pick("forward", "forward", "reverse")
    weights = [g.weights(1, gates * WIDTH, WIDTH) for _ in range(2)]
    start = g.pick([], [], ["", "", g.weights(1, 1, WIDTH)])
    steps = g.op("Transpose", x, perm=[1, 0, 2])
    settings = {"hidden_size": WIDTH, "direction": direction}
    every, final = g.op(name, steps, *weights, *start, outputs=2, **settings)
    return g.combined(
        x, g.op("Transpose", g.pick(g.op("Squeeze", every, [1]), final), perm=[1, 0, 2])
    )


def estimator(g, x):
    flat = g.op("Flatten", x, axis=g.pick(1, 2))
    if g.chance(0.5):
        return g.op("Reshape", g.op("ai.onnx.ml.Normalizer", flat, norm="L2"), g.op("Shape", x))
    count = g.pick(WIDTH, 2 * WIDTH)
    score = g.op("ai.onnx.ml.LinearRegressor", flat, coefficients=g.weights(count).tolist())
    return g.last(score)


def signal(g, x):
    match g.pick("spectrum", "reversed", "one_hot", "determinant"):
        case "spectrum":
            spectrum = g.op("DFT", g.op("Unsqueeze", x, [3]), axis=g.pick(0, 1, 2))
            return g.op("ReduceSum", spectrum, [3], keepdims=0)
        case "reversed":
            lengths = (
                g.op("Expand", g.size(x, 1), g.size(x, 0))
                if g.chance(0.5)
                else g.op("Expand", [2], g.size(x, 0))
            )
            return g.op("ReverseSequence", x, lengths, batch_axis=0, time_axis=1)
        case "one_hot":
            index = g.op("ArgMax", x, axis=2, keepdims=0)
            return g.op("OneHot", index, g.pick([WIDTH], g.size(x, 2)), [0.0, 1.0])
    return g.combined(x, g.op("Unsqueeze", g.op("Det", x), [1, 2]))


def control(g, x):
    inner = g.pick(unary, softmax, running)
    anything = g.op("Greater", g.op("ReduceMax", x, keepdims=0), g.pick(2.0, 50.0))
    first = g.op("Greater", g.op("Slice", x, [0, 0], [1, 1], [1, 2]), 0.0)
    condition = g.pick(True, "flag", "flag", anything, g.op("Squeeze", first, [1, 2]))
    match g.pick("If", "Loop", "Scan"):
        case "If":
            sides = [g.body([], lambda f=f: [(f(g, x), FLOAT)]) for f in (inner, _swapped)]
            return g.op("If", condition, then_branch=sides[0], else_branch=sides[1])
        case "Loop":
            kinds = [(INT, []), (BOOL, []), (FLOAT, None)]
            step = g.pick(inner, _swapped)
            body = g.body(kinds, lambda _, go, v: [(go, BOOL), (g.op("Tanh", step(g, v)), FLOAT)])
            return g.op(
                "Loop", g.pick(3, g.op("Squeeze", g.size(x, g.axis()))), condition, x, body=body
            )
    axis = g.axis()
    body = g.body([(FLOAT, None)] * 2, lambda total, v: [(g.op("Add", total, v), FLOAT)] * 2)
    start = (
        g.op("Gather", x, 0, axis=axis)
        if g.chance(0.5)
        else g.op("ConstantOfShape", g.shape(*(g.size(x, n) for n in range(3) if n != axis)))
    )
    places = {
        "scan_input_axes": [axis],
        "scan_output_axes": [axis],
        "scan_input_directions": [g.pick(0, 1)],
    }
    return g.op("Scan", start, x, body=body, num_scan_inputs=1, outputs=2, **places)[1]


def _swapped(g, x):
    return g.op("Transpose", x, perm=[1, 0, 2]) if g.chance(0.2) else g.op("Neg", x)


LAYERS = [unary, binary, masking, reduction, reduction, reduction, softmax, running, extreme, top]
LAYERS += [normalisation, triangle, product, whole_numbers, quantisation, window, convolution]
LAYERS += [resize, recurrence, estimator, signal, control]
