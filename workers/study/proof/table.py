"""The rule for each operator. One that is not here is not known to keep rows apart."""

from ortserve.workers.study.proof import (
    attention,
    control,
    elementwise,
    layers,
    lookups,
    products,
    reducing,
    shaping,
    slicing,
)
from ortserve.workers.study.proof.step import Rule, Step
from ortserve.workers.study.proof.values import Unproved, Value

# ONNX's own operators and ONNX Runtime's. Where two share a name, one rule serves both.
DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
ONE_SCALE = "is dynamically quantised: it takes one scale from the whole batch"
_REDUCTIONS = """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare"""


def _dynamically_quantised(step: Step) -> Value:
    raise Unproved(ONE_SCALE)


_OPERATORS: dict[Rule, str] = {
    elementwise.elementwise: " ".join(elementwise.BOUNDS),
    elementwise.identity: "Identity OptionalGetElement",
    elementwise.cast: "Cast CastLike",
    elementwise.clip: "Clip",
    elementwise.dropout: "Dropout",
    elementwise.quantise: "QuantizeLinear DequantizeLinear",
    elementwise.mapped: "CategoryMapper LabelEncoder",
    elementwise.string_normalizer: "StringNormalizer",
    elementwise.triangle: "Trilu",
    shaping.shape: "Shape Size",
    shaping.constant_of_shape: "ConstantOfShape",
    shaping.count: "Range",
    shaping.expand: "Expand",
    shaping.tile: "Tile",
    shaping.transpose: "Transpose",
    shaping.unsqueeze: "Unsqueeze",
    shaping.squeeze: "Squeeze",
    shaping.flatten: "Flatten",
    shaping.reshape: "Reshape",
    slicing.cut: "Slice",
    slicing.split: "Split",
    slicing.split_to_sequence: "SplitToSequence",
    slicing.sequence: "SequenceConstruct",
    slicing.sequence_at: "SequenceAt",
    slicing.concat: "Concat QLinearConcat",
    slicing.pad: "Pad",
    slicing.one_hot: "OneHot",
    lookups.gather: "Gather",
    lookups.gather_quantised: "GatherBlockQuantized",
    lookups.gather_nd: "GatherND",
    lookups.gather_elements: "GatherElements",
    lookups.scatter_nd: "ScatterND",
    lookups.array_feature_extractor: "ArrayFeatureExtractor",
    reducing.reduction: _REDUCTIONS,
    reducing.arg_extreme: "ArgMax ArgMin",
    reducing.softmax: "Softmax LogSoftmax Hardmax QLinearSoftmax",
    reducing.running: "CumSum CumProd",
    reducing.top_k: "TopK",
    reducing.layer_norm: """LayerNormalization RMSNormalization SimplifiedLayerNormalization
        SkipLayerNormalization SkipSimplifiedLayerNormalization""",
    reducing.normalisation: "LpNormalization MeanVarianceNormalization",
    products.matmul: "MatMul FusedMatMul",
    products.gemm: "Gemm FusedGemm",
    products.quantised_product: "MatMulInteger MatMulIntegerToFloat QGemm QLinearMatMul",
    products.packed_product: "MatMulBnb4 MatMulNBits",
    products.einsum: "Einsum",
    layers.samplewise: """AveragePool ConvInteger ConvTranspose DepthToSpace FusedConv
        GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample GroupNorm GroupNormalization
        Imputer InstanceNormalization LRN LpPool MaxPool NhwcConv Normalizer QLinearAveragePool
        QLinearConv QLinearGlobalAveragePool Scaler SpaceToDepth""",
    layers.convolution: "Conv",
    layers.batch_norm: "BatchNormalization",
    layers.estimator: """FeatureVectorizer LinearClassifier LinearRegressor SVMClassifier
        SVMRegressor TfIdfVectorizer TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor""",
    layers.one_hot_encoder: "OneHotEncoder",
    layers.fourier: "DFT STFT",
    layers.resize: "Resize Upsample",
    layers.recurrence: "GRU LSTM RNN",
    layers.reverse_sequence: "ReverseSequence",
    layers.determinant: "Det",
    attention.attention: "Attention MultiHeadAttention",
    attention.embedding: "EmbedLayerNormalization",
    attention.rotary: "RotaryEmbedding",
    control.branch: "If",
    control.loop: "Loop",
    control.scan: "Scan",
    control.has_element: "OptionalHasElement",
    _dynamically_quantised: "DynamicQuantizeLinear DynamicQuantizeLSTM DynamicQuantizeMatMul",
}
RULES = {name: rule for rule, names in _OPERATORS.items() for name in names.split()}

# These run on any input, so that one whose result nothing reads does no harm.
NEVER_FAIL = {
    *_REDUCTIONS.split(),
    *(
        "Abs",
        "Identity",
        "LogSoftmax",
        "Neg",
        "Relu",
        "Shape",
        "Sigmoid",
        "Size",
        "Softmax",
        "Tanh",
    ),
}
RANDOM = {
    *("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform"),
    "RandomUniformLike",
}
