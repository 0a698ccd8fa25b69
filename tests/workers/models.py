"""Tiny models in ONNX's text syntax, and a way to load them as a worker does."""

import numpy as np
import onnx.parser
from huggingface_hub import hf_hub_download

from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.process.loading import _study, load
from ortserve.workers.runner import Device, run
from tests.graphs import save

CPU = Device("cpu", 1)


def parse(text, opset=17):
    opsets = f'"" : {opset}, "ai.onnx.ml" : 2, "com.microsoft" : 1, "local" : 1'
    return onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{opsets}]> g {text}")


def x_to_y(body, constants="", output="float[n,4]", after=""):
    """The text of a model from float[n,4] x to y."""
    constants = f"<{constants}>" if constants else ""
    return f"(float[n,4] x) => ({output} y) {constants} {{ {body} }} {after}"


def minilm(file="model.onnx"):
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")


class Loaded:
    def __init__(self, path, **settings):
        self.load_spec = LoadSpec(name="model", path=str(path), **settings)
        self.runner, self.traits, self.timings = load(self.load_spec, None, CPU)

    def run(self, *feeds):
        return run(self.runner, feeds, [spec.name for spec in self.traits.outputs])

    def finding(self, word):
        [line] = [line for line in self.traits.report if word in line.question]
        return line


def loaded(folder, model, **settings):
    model = parse(model) if isinstance(model, str) else model
    return Loaded(save(model, folder / "model.onnx"), **settings)


def studied(folder, model, device=CPU, **settings):
    """The file that is served and its traits, without the time that a warm-up takes."""
    path = save(parse(model) if isinstance(model, str) else model, folder / "model.onnx")
    return _study(LoadSpec(name="model", path=str(path), **settings), device)[:2]


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


_ROW_COUNT = "s = Shape(x) b = Gather(s, zero)"
_SUBTRACT_MAX = "m = ReduceMax<axes=[0]>(x) y = Sub(x, m)"
_FUNCTION = '<domain: "local", opset_import: ["" : 17]> f (x) => (y) {{ {} }}'
# No random input passes the threshold, so that only the graph gives these away.
_PAST_THRESHOLD = "over = Sub(m, big) r = Relu(over) y = Add(x, r)"
_BIG = "float big = {1000000}"

# Each way for rows to depend on each other: the model, and a word that the reason must hold.
DEPENDENT = {
    "softmax": (x_to_y("y = Softmax<axis=0>(x)"), "Softmax"),
    "mean": (x_to_y("m = ReduceMean<axes=[0]>(x) y = Sub(x, m)"), "ReduceMean"),
    "threshold": (x_to_y(f"m = ReduceMax(x) {_PAST_THRESHOLD}", _BIG), "ReduceMax"),
    "scan": (x_to_y("y = CumSum(x, zero)", "int64 zero = {0}"), "CumSum"),
    "sort": (x_to_y("k = Shape<end=1>(x) y, i = TopK<axis=0>(x, k)"), "TopK"),
    "reversed": (
        x_to_y(
            "y = Slice(x, back, far, zero, back)",
            "int64[1] back = {-1}, int64[1] far = {-9999999}, int64[1] zero = {0}",
        ),
        "Slice",
    ),
    "transposed": (
        x_to_y(
            f"t = Transpose(x) u = ReduceMax<axes=[1]>(t) m = Transpose(u) {_PAST_THRESHOLD}", _BIG
        ),
        "ReduceMax",
    ),
    "flattened": (
        x_to_y(
            f"f = Reshape(x, one_row) m = ReduceMax<axes=[1]>(f) {_PAST_THRESHOLD}",
            f"{_BIG}, int64[2] one_row = {{1, -1}}",
        ),
        "ReduceMax",
    ),
    "scrambled": (
        x_to_y("t = Transpose(x) y = Reshape(t, rows)", "int64[2] rows = {-1, 4}"),
        "Reshape",
    ),
    "attention": (x_to_y("t = Transpose(x) g = MatMul(x, t) y = MatMul(g, x)"), "MatMul"),
    "fused_product": (
        x_to_y(
            f"g = com.microsoft.FusedMatMul<transA=1>(x, x) m = ReduceMax(g) {_PAST_THRESHOLD}",
            _BIG,
        ),
        "FusedMatMul",
    ),
    "layer_norm": (
        x_to_y("y = LayerNormalization<axis=0>(x, w)", "float[4] w = {1, 1, 1, 1}"),
        "LayerNormalization",
    ),
    "batch_norm": (
        x_to_y(
            "y, m, v = BatchNormalization<training_mode=1>(x, c0, c1, c2, c3)",
            # Unequal, or ONNX Runtime would share them, and update the scale with the statistics.
            ", ".join(f"float[4] c{n} = {{1, 1, 1, {n}}}" for n in range(4)),
        ),
        "training mode",
    ),
    "quantised": (
        x_to_y("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)"),
        "dynamically quantised",
    ),
    "fused_quantised": (
        x_to_y(
            "y = com.microsoft.DynamicQuantizeMatMul(x, w, s)",
            "uint8[4,1] w = {1, 2, 3, 4}, float s = {0.5}",
            output="float[n,1]",
        ),
        "dynamically quantised",
    ),
    "batch_size": (
        x_to_y(f"{_ROW_COUNT} f = Cast<to=1>(b) y = Div(x, f)", "int64 zero = {0}"),
        "number of rows",
    ),
    "large_batch_size": (
        x_to_y(
            f"{_ROW_COUNT} d = Div(b, fifty) f = Cast<to=1>(d) y = Add(x, f)",
            "int64 zero = {0}, int64 fifty = {50}",
        ),
        "number of rows",
    ),
    "one_batch_size": (
        x_to_y(
            f"{_ROW_COUNT} e = Equal(b, seven) f = Cast<to=1>(e) y = Add(x, f)",
            "int64 zero = {0}, int64 seven = {7}",
        ),
        "number of rows",
    ),
    "position": (
        x_to_y(
            f"{_ROW_COUNT} r = Range(zero, b, one) c = Unsqueeze(r, axes) "
            "f = Cast<to=1>(c) y = Add(x, f)",
            "int64 zero = {0}, int64 one = {1}, int64[1] axes = {1}",
        ),
        "position in the batch",
    ),
    "branch_on_data": (
        x_to_y(
            "m = ReduceMax<keepdims=0>(x) c = Greater(m, big) y = If(c) <"
            "then_branch = a () => (float[n,4] p) { p = Neg(x) },"
            "else_branch = b () => (float[n,4] q) { q = Identity(x) }>",
            _BIG,
        ),
        "ReduceMax",
    ),
    "in_branch": (
        x_to_y(
            "y = If(c) <then_branch = a () => (float[n,4] p) { p = Softmax<axis=0>(x) },"
            "else_branch = b () => (float[n,4] q) { q = Identity(x) }>",
            "bool c = {1}",
        ),
        "Softmax",
    ),
    "in_loop": (
        x_to_y(
            "y = Loop(turns, go, x) <body = a (int64 i, bool c, float[n,4] v) => "
            "(bool d, float[n,4] w) { d = Identity(c) m = ReduceMax(v) over = Sub(m, big) "
            "r = Relu(over) w = Add(v, r) }>",
            f"{_BIG}, int64 turns = {{2}}, bool go = {{1}}",
        ),
        "ReduceMax",
    ),
    "scanned_rows": (
        x_to_y(
            "total, y = Scan(start, x) <num_scan_inputs = 1, body = a (float[4] s, float[4] r) => "
            "(float[4] t, float[4] o) { t = Add(s, r) o = Identity(t) }>",
            "float[4] start = {0, 0, 0, 0}",
        ),
        "Scan",
    ),
    "in_function": (
        x_to_y("y = local.f(x)", after=_FUNCTION.format(_SUBTRACT_MAX)),
        "ReduceMax",
    ),
}
