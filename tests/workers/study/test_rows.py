import numpy as np
import onnxruntime as ort
import pytest
from onnxmltools import convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from xgboost import XGBClassifier, XGBRegressor

from ortserve.workers.ipc.load_spec import Declared
from tests.workers.models import DEPENDENT, floats, loaded, parse, x_to_y

INDEPENDENT = {
    "softmax": x_to_y("y = Softmax<axis=1>(x)"),
    "transposed": x_to_y("t = Transpose(x) s = Softmax<axis=0>(t) y = Transpose(s)"),
    "heads_folded_into_rows": x_to_y(
        "h = Reshape(x, pairs) s = Softmax(h) shape = Shape(x) y = Reshape(s, shape)",
        "int64[2] pairs = {-1, 2}",
    ),
    "ones_like": x_to_y("s = Shape(x) o = ConstantOfShape<value=float[1] {1}>(s) y = Add(x, o)"),
    "width": x_to_y("s = Shape<start=1>(x) f = Cast<to=1>(s) y = Div(x, f)"),
    "einsum": x_to_y('y = Einsum<equation="bi,bi->b">(x, x)', output="float[n]"),
    "fused_product": x_to_y(
        "y = com.microsoft.FusedMatMul<transB=1>(x, w)", "float[1,4] w = {1,2,3,4}", "float[n,1]"
    ),
    "statically_quantised": x_to_y(
        "q = QuantizeLinear(x, s, z)"
        " c = com.microsoft.QLinearConcat<axis=1>(s, z, q, s, z, q, s, z)"
        " p = com.microsoft.QLinearSoftmax<axis=1, opset=13>(c, s, z, s, z)"
        " y = com.microsoft.QGemm(p, s, z, w, s, z)",
        "float s = {0.01}, uint8 z = {128}, uint8[8,1] w = {1,2,3,4,5,6,7,8}",
        "float[n,1]",
    ),
    "spectrum": x_to_y("u = Unsqueeze(x, two) y = DFT(u)", "int64[1] two = {2}", "float[n,4,2]"),
    "unused_mixing": x_to_y("m = ReduceMax(x) y = Relu(x)"),
    "branch": x_to_y(
        "y = If(c) <then_branch = a () => (float[n,4] p) { p = Softmax(x) },"
        "else_branch = b () => (float[n,4] p) { p = Neg(x) }>",
        "bool c = {1}",
    ),
    "loop": x_to_y(
        "y = Loop(turns, go, x) <body = a (int64 i, bool c, float[n,4] v) => "
        "(bool d, float[n,4] w) { d = Identity(c) w = Tanh(v) }>",
        "int64 turns = {3}, bool go = {1}",
    ),
    # How exporters write `x[arange(rows), x.argmax(1)]`, as GPT-2's classifier and CLIP do.
    "own_row_by_number": x_to_y(
        "s = Shape(x) b = Gather(s, zero) r = Range(zero, b, one) starts = Mul(r, four) "
        "best = ArgMax<axis=1, keepdims=0>(x) i = Add(best, starts) f = Reshape(x, flat) "
        "y = Gather(f, i)",
        "int64 zero = {0}, int64 one = {1}, int64 four = {4}, int64[1] flat = {-1}",
        output="float[n]",
    ),
}


@pytest.mark.parametrize("kind", DEPENDENT)
def test_rows_that_depend_on_each_other_are_not_merged(tmp_path, kind):
    text, word = DEPENDENT[kind]
    model = loaded(tmp_path, text)
    assert not model.traits.independent_rows
    assert word in model.finding("rows independent").reason


@pytest.mark.parametrize("kind", INDEPENDENT)
def test_independent_rows_merge_and_keep_their_answers(tmp_path, kind):
    model = loaded(tmp_path, INDEPENDENT[kind])
    assert model.traits.independent_rows, model.finding("rows independent").reason
    feeds = [{"x": floats(rows, 4, seed=rows)} for rows in (1, 3, 2)]
    session = ort.InferenceSession(model.load_spec.path)
    for feed, answer in zip(feeds, model.run(*feeds), strict=True):
        np.testing.assert_allclose(answer["y"], session.run(None, feed)[0], rtol=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(StandardScaler(), LogisticRegression()),
        RandomForestClassifier(3, random_state=0),
        GradientBoostingRegressor(n_estimators=3),
        MLPClassifier((4,), max_iter=5, random_state=0),
        SVC(),
        KNeighborsRegressor(2),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_scikit_learn_exports_merge(tmp_path, estimator):
    x = floats(30, 4)
    estimator.fit(x, np.arange(30) % 3)
    model = loaded(tmp_path, to_onnx(estimator, x[:1], target_opset=17))
    assert model.traits.independent_rows, model.finding("rows independent").reason
    _, answer = model.run({"X": x[:2]}, {"X": x[2:7]})
    first = answer[model.traits.outputs[0].name]
    np.testing.assert_allclose(first.ravel(), estimator.predict(x[2:7]), atol=1e-4)


@pytest.mark.parametrize("kind", [XGBClassifier, XGBRegressor])
def test_xgboost_exports_merge(tmp_path, kind):
    x = floats(30, 4)
    estimator = kind(n_estimators=3, n_jobs=1).fit(x, np.arange(30) % 3)
    types = [("X", FloatTensorType([None, 4]))]
    model = loaded(tmp_path, convert_xgboost(estimator, initial_types=types))
    assert model.traits.independent_rows, model.finding("rows independent").reason
    _, answer = model.run({"X": x[:2]}, {"X": x[2:7]})
    first = answer[model.traits.outputs[0].name]
    np.testing.assert_allclose(first.ravel(), estimator.predict(x[2:7]), atol=1e-4)


def test_a_squeeze_of_every_axis_is_not_merged(tmp_path):
    # With no axes given, Squeeze also drops the batch axis, but only of a lone row.
    model = loaded(tmp_path, "(float[n,4,1] x) => (float[] y) { y = Squeeze(x) }")
    assert not model.traits.independent_rows


def test_an_axis_that_the_request_chooses_may_be_the_batch_axis(tmp_path):
    text = "(float[n,2,2,2] x, int64 axis) => (float[n,2,2,2] y) { y = CumSum(x, axis) }"
    assert "choose the axes" in loaded(tmp_path, text).finding("rows independent").reason


def test_old_softmax_works_on_every_axis_from_its_own(tmp_path):
    text = x_to_y("t = Transpose(x) s = Softmax<axis=0>(t) y = Transpose(s)")
    assert "Softmax" in loaded(tmp_path, parse(text, opset=11)).finding("rows indep").reason


def test_an_output_with_no_batch_axis_cannot_be_split(tmp_path):
    model = loaded(tmp_path, x_to_y("y = Transpose(x)", output="float[4,n]"))
    assert "output 'y'" in model.finding("rows independent").reason


def test_inputs_with_no_batch_axis_are_shared(tmp_path):
    model = loaded(
        tmp_path,
        "(float[n,k] x, float gain, float[k] weights, float[1] bias) => (float[n,k] y) "
        "<float[1] bias = {5}> { g = Mul(x, gain) w = Mul(g, weights) y = Add(w, bias) }",
    )
    assert model.traits.independent_rows
    assert set(model.traits.shared_inputs) == {"gain", "weights", "bias"}
    shared = {"gain": np.array(2, np.float32), "weights": np.float32([1, 3])}
    _, second = model.run(*({"x": np.float32([[n, n]])} | shared for n in (1, 2)))
    assert second["y"].tolist() == [[9, 17]]


@pytest.mark.parametrize(
    "text",
    [
        "(float[n,4] x, float[m,4] w) => (float[n,4] y) { s = Softmax<axis=0>(w) y = Add(x, s) }",
        "(float[n,8] x, float[] w) => (float[n,8] y) { y = Add(x, w) }",
        "(float[n] x, float[m] w) => (float[n] y) <float[1] w = {1}> { y = Add(x, w) }",
    ],
)
def test_an_input_that_may_pair_up_with_the_rows_is_not_taken_as_shared(tmp_path, text):
    assert not loaded(tmp_path, text).traits.independent_rows


def test_a_second_set_of_rows_that_every_row_is_compared_with_is_shared(tmp_path):
    text = "(float[n,4] x, float[m,4] keys) => (float[n,m] y) { y = Gemm<transB=1>(x, keys) }"
    traits = loaded(tmp_path, text).traits
    assert (traits.independent_rows, traits.shared_inputs) == (True, ("keys",))


@pytest.mark.parametrize(("kind", "declared"), [("softmax", True), (None, False)])
def test_a_declaration_wins_with_a_warning(tmp_path, kind, declared):
    text = DEPENDENT[kind][0] if kind else INDEPENDENT["softmax"]
    model = loaded(tmp_path, text, declared=Declared(independent_rows=declared))
    assert model.traits.independent_rows == declared
    assert model.finding("rows independent").warning


@pytest.mark.parametrize("kind", ["softmax", "threshold", "batch_size", "position", "quantised"])
def test_dynamic_batching_does_not_merge_rows_that_affect_each_other(tmp_path, kind):
    model = loaded(tmp_path, DEPENDENT[kind][0], asks_to_merge=True)
    line = model.finding("rows independent")
    assert not model.traits.independent_rows
    assert line.warning and "`independent_rows: true`" in line.reason


@pytest.mark.parametrize(
    ("other", "asks", "merges"),
    [
        ("Identity(x)", True, True),
        ("Identity(x)", False, False),
        ("Softmax<axis=0>(x)", True, False),
    ],
)
def test_dynamic_batching_lets_an_output_tell_the_size_of_the_batch(tmp_path, other, asks, merges):
    text = f"""(float[n,4] x) => (float[n,4] y, int64[n,4] rows) {{
        y = {other} size = Shape<end=1>(x) shape = Shape(x) rows = Expand(size, shape) }}"""
    model = loaded(tmp_path, text, asks_to_merge=asks)
    assert model.traits.independent_rows == merges


def test_a_cautious_declaration_is_told_how_to_allow_merging(tmp_path):
    model = loaded(tmp_path, INDEPENDENT["softmax"], declared=Declared(independent_rows=False))
    reason = model.finding("rows independent").reason
    assert "`dynamic_batching`" in reason and "`independent_rows: false`" in reason


def test_a_declaration_that_agrees_gives_no_warning(tmp_path):
    model = loaded(tmp_path, INDEPENDENT["softmax"], declared=Declared(independent_rows=True))
    assert not any(line.warning for line in model.traits.report)


@pytest.mark.parametrize("trains", [0, 1])
def test_dropout_merges_unless_it_drops(tmp_path, trains):
    text = x_to_y("y = Dropout(x, rate, on)", f"float rate = {{0.5}}, bool on = {{{trains}}}")
    line = loaded(tmp_path, text).finding("rows independent")
    assert (line.answer, "at random" in line.reason) == (("no", True) if trains else ("yes", False))
