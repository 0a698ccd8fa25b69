"""For each operator known to keep rows apart: the axes of an input along which it does not.

An operator that is not listed here is taken to mix rows.
"""

from collections.abc import Callable, Iterable

import numpy as np

from workers.study.outline import Node

# The value of a node's input that is the same for every request; None where it is left out.
Argument = Callable[[int], list[int] | None]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


KNOWN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
RESHAPES = _names("Reshape Flatten Squeeze Unsqueeze")
# Operators whose listed inputs give the shape of the result, and so may count the rows.
SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "Tile": 1, "ConstantOfShape": 0, "Resize": 3}
DYNAMIC_QUANTISERS = _names("DynamicQuantizeLinear DynamicQuantizeMatMul DynamicQuantizeLSTM")

_ELEMENTWISE = _names("""
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BiasGelu Binarizer BitShift BitwiseAnd BitwiseNot
    BitwiseOr BitwiseXor Cast CastLike CategoryMapper Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp
    FastGelu Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN
    LabelEncoder LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not OneHotEncoder
    OptionalGetElement Or PRelu Pow QLinearAdd QLinearLeakyRelu QLinearMul QLinearSigmoid QuickGelu
    Reciprocal RegexFullMatch Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    StringConcat Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
""")
# Element by element in their first input; the others are parameters.
_FIRST_ELEMENTWISE = _names("Dropout Expand OneHot Resize SequenceAt Tile Transpose Upsample")
# One sample at a time, where samples lie along axis 0 of the first input.
_SAMPLEWISE = _names("""
    AveragePool BatchNormalization Conv ConvInteger ConvTranspose DepthToSpace FusedConv
    GlobalAveragePool GlobalLpPool GlobalMaxPool GroupNorm GroupNormalization Imputer
    InstanceNormalization LRN LinearClassifier LinearRegressor LpPool MaxPool NhwcConv Normalizer
    QLinearAveragePool QLinearConv QLinearGlobalAveragePool SVMClassifier SVMRegressor Scaler
    SpaceToDepth TfIdfVectorizer TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor
""")
# The same, for each of these inputs.
_SAMPLEWISE_INPUTS = {
    "Attention": (0, 1, 2, 3, 5),
    "EmbedLayerNormalization": (0, 1, 7, 8),
    "FeatureVectorizer": range(1 << 16),
    "GridSample": (0, 1),
    "MultiHeadAttention": (0, 1, 2, 4, 5, 6, 7),
    "RotaryEmbedding": (0, 1, 2, 3),
    "SkipLayerNormalization": (0, 1),
    "SkipSimplifiedLayerNormalization": (0, 1),
}
# The default of the `axis` attribute, for those that work along it.
_ALONG_AXIS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Concat", "Split", "SplitToSequence"), 0),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "LpNormalization", "Softmax", "TopK"), -1),
}
_FROM_AXIS_ON = _names("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
_PRODUCTS = {
    **dict.fromkeys(("MatMul", "MatMulInteger", "MatMulIntegerToFloat"), 1),
    "MatMulNBits": None,
    "QLinearMatMul": 3,
}
_WHOLE = 2**31 - 1


def mixed_axes(
    node: Node, index: int, rank: int, opset: int, argument: Argument
) -> Iterable[int] | None:
    """The axes of input `index` across which the node combines or moves values. None: unknown."""
    operator, every = node.operator, range(rank)
    if operator in _ELEMENTWISE:
        return ()
    if operator in _PRODUCTS:
        return [-1] if index == 0 else [max(0, rank - 2)] if index == _PRODUCTS[operator] else every
    if operator in _SAMPLEWISE or operator in _SAMPLEWISE_INPUTS:
        # Given one axis, these read it as the features of a single sample.
        return every[1:] if rank > 1 and index in _SAMPLEWISE_INPUTS.get(operator, [0]) else every
    if rule := _RULES_FOR_ANY_INPUT.get(operator):
        return rule(node, index, rank)
    axes = _mixed_axes_of_first(node, rank, opset, argument)
    return axes if axes is None or index == 0 or operator == "Concat" else every


def _mixed_axes_of_first(
    node: Node, rank: int, opset: int, argument: Argument
) -> Iterable[int] | None:
    operator, every = node.operator, range(rank)
    if operator in _FIRST_ELEMENTWISE:
        return ()
    if operator.startswith("Reduce"):
        axes: list[int] | None = node.attribute("axes") or argument(1)
        return axes or (() if node.attribute("noop_with_empty_axes") else every)
    if operator in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13:
        return every[node.attribute("axis", 1) :]
    if operator in _ALONG_AXIS:
        return [node.attribute("axis", _ALONG_AXIS[operator])]
    if operator in _FROM_AXIS_ON:
        return every[node.attribute("axis", -1) :]
    match operator:
        case "QuantizeLinear" | "DequantizeLinear":
            return ()
        case "CumSum" | "CumProd":
            return argument(1)
        case "MeanVarianceNormalization":
            return list(node.attribute("axes", [0, 2, 3]))
        case "Trilu" | "Det":
            return every[-2:]
        case "QLinearSoftmax":
            axis = node.attribute("axis", -1)
            return [axis] if node.attribute("opset", 0) >= 13 else every[axis:]
        case "DFT" | "STFT":
            chosen = operator == "DFT" and (argument(2) or [node.attribute("axis", 1)])
            return [*every[1:], *(chosen or ())]
        case "StringNormalizer":
            return every if node.attribute("stopwords") else ()
        case "Pad":
            pads = np.reshape(node.attribute("pads") or argument(1) or [], (2, -1))
            return [a for a, pad in zip(argument(3) or every, pads.T, strict=False) if pad.any()]
        case "Slice":
            return _sliced_axes(node, argument)
    return None


def _sliced_axes(node: Node, argument: Argument) -> list[int]:
    axes = node.attribute("axes") or argument(3)
    try:
        starts = node.attribute("starts") or argument(1) or []
        ends = node.attribute("ends") or argument(2) or []
        steps = argument(4) or [1] * len(starts)
    except LookupError:
        # Bounds that follow a loop's turn or a request's flag do no harm on other axes.
        if axes is None:
            raise
        return list(axes)
    bounds = zip(axes or range(len(starts)), starts, ends, steps, strict=False)
    return [axis for axis, start, end, step in bounds if start or end < _WHOLE or step != 1]


def _gemm(node: Node, index: int, rank: int) -> Iterable[int]:
    contracted = [[1 - node.attribute("transA", 0)], [node.attribute("transB", 0)], []]
    return contracted[index]


def _quantised_gemm(node: Node, index: int, rank: int) -> Iterable[int]:
    return _gemm(node, index // 3, rank) if index in (0, 3, 6) else range(rank)


def _fused_product(node: Node, index: int, rank: int) -> Iterable[int]:
    if rank < 2 or node.attribute("transBatchA") or node.attribute("transBatchB"):
        return range(rank)
    return [axis - 2 for axis in _gemm(node, index, rank)]


def _quantised_concat(node: Node, index: int, rank: int) -> Iterable[int]:
    # The result's scale and zero point, then each tensor with its own.
    return [node.attribute("axis")] if index % 3 == 2 else range(rank)


def _einsum(node: Node, index: int, rank: int) -> Iterable[int]:
    terms, arrow, result = node.attribute("equation").decode().replace(" ", "").partition("->")
    term = terms.split(",")[index]
    letters = term.replace("...", "." * (rank - len(term) + 3))
    if not arrow:
        result = "." + "".join(letter for letter in terms if terms.count(letter) == 1)
    return [axis for axis, letter in enumerate(letters) if letter not in result]


def _recurrent(node: Node, index: int, rank: int) -> Iterable[int]:
    batch_axis = 0 if node.attribute("layout") or index == 4 else 1
    return [axis for axis in range(rank) if axis != batch_axis or index in (1, 2, 3, 7)]


def _gather(node: Node, index: int, rank: int) -> Iterable[int]:
    return [node.attribute("axis", 0)] if index == 0 else ()


_RULES_FOR_ANY_INPUT: dict[str, Callable[[Node, int, int], Iterable[int]]] = {
    "ArrayFeatureExtractor": lambda node, index, rank: () if index else [-1],
    "Einsum": _einsum,
    "FusedGemm": _gemm,
    "FusedMatMul": _fused_product,
    "Gather": _gather,
    "GatherBlockQuantized": lambda node, index, rank: () if index == 1 else range(rank),
    "GatherElements": _gather,
    "Gemm": _gemm,
    "QGemm": _quantised_gemm,
    "QLinearConcat": _quantised_concat,
    "ReverseSequence": lambda node, index, rank: () if index else [node.attribute("time_axis", 0)],
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
}
