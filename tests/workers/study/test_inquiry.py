import numpy as np
import onnxruntime as ort
import pytest

from ortserve.app.errors import Invalid
from ortserve.app.inference.checks import check_inputs
from ortserve.workers.faults import LoadError
from ortserve.workers.ipc.load_spec import Declared
from ortserve.workers.ipc.samples import make_inputs
from ortserve.workers.ipc.traits import Padding
from ortserve.workers.process.loading import load
from ortserve.workers.runner import run
from tests.workers.models import CPU, Loaded, floats, loaded, minilm, x_to_y

# It runs only where a row has 13 values, which its signature does not say.
FUSSY = (
    "(float[n,k] x) => (float[n,13] y) <float[13] w = {1,1,1,1,1,1,1,1,1,1,1,1,2}, "
    "int64[2] shape = {0, 13}> { s = Reshape(x, shape) y = Mul(s, w) }"
)


def masked(body, output="float[n,1]"):
    signature = f"(float[n,t] x, float[n,t] mask) => ({output} y) <int64[1] one = {{1}}>"
    return f"{signature} {{ kept = Mul(x, mask) {body} }}"


@pytest.fixture(scope="module")
def encoder():
    return Loaded(minilm())


def test_minilm_is_known_whole(encoder):
    traits = encoder.traits
    assert traits.independent_rows
    axes = {"input_ids": 1, "attention_mask": 1, "token_type_ids": 1}
    assert traits.padding == Padding("attention_mask", axes, {"last_hidden_state": (1,)})
    assert traits.index_ranges == {"input_ids": (-30522, 30521), "token_type_ids": (-2, 1)}
    assert traits.max_length == 512
    assert traits.output_shapes == {"last_hidden_state": (("input_ids", 0), ("input_ids", 1), 384)}
    assert 8 * 512 <= traits.max_units <= 64 * 512
    assert len(encoder.timings) >= 2


def test_minilm_rows_keep_their_answers_whatever_their_masks(encoder):
    rng = np.random.default_rng(0)
    feeds = [make_inputs(encoder.traits, 2, n, rng, left_padded=n == 9) for n in (4, 9, 30, 6)]
    feeds[3]["attention_mask"][1] = 0
    session = ort.InferenceSession(minilm())
    for feed, answer in zip(feeds, encoder.run(*feeds), strict=True):
        [expected] = session.run(None, feed)
        np.testing.assert_allclose(answer["last_hidden_state"], expected, atol=1e-4)


def test_quantised_minilm_is_not_merged():
    model = Loaded(minilm("model_quantized.onnx"))
    assert not model.traits.independent_rows
    assert "DynamicQuantizeLinear" in model.finding("rows independent").reason


@pytest.mark.parametrize(
    ("text", "output_axes"),
    [
        (masked("y = ReduceSum(kept, one)"), {}),
        (masked("y = Relu(kept)", "float[n,t]"), {"y": (1,)}),
        (masked('y = Einsum<equation="bi,bj->bij">(kept, x)', "float[n,t,t]"), {"y": (1, 2)}),
    ],
)
def test_harmless_padding_is_found_with_the_axes_to_trim(tmp_path, text, output_axes):
    model = loaded(tmp_path, text)
    assert model.traits.padding == Padding("mask", {"x": 1, "mask": 1}, output_axes)


@pytest.mark.parametrize(
    "text",
    [
        masked("y = ReduceMean<axes=[1]>(kept)"),
        masked("y = ReduceMax<axes=[1]>(kept)"),
        masked("y = Softmax(kept)", "float[n,t]"),
        masked("y = Concat<axis=1>(kept, kept)", "float[n,u]"),
        "(float[n,t] x) => (float[n,t] y) { y = Relu(x) }",
    ],
)
def test_harmful_or_unmasked_padding_is_not_used(tmp_path, text):
    traits = loaded(tmp_path, text).traits
    assert traits.independent_rows
    assert traits.padding is None


LENGTH = "total = ReduceSum(kept, one) s = Shape<start=1>(x) length = Cast<to=1>(s)"
# Not one random input reaches it.
OVER = "big = Constant<value_float=1e6>() y = Greater(pooled, big)"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            masked(
                f"{LENGTH} c = Constant<value_float=100.0>() d = Sub(length, c) "
                "r = Relu(d) y = Add(total, r)"
            ),
            "computes with the length",
        ),
        (
            masked(
                f"{LENGTH} c = Constant<value_float=4096.0>() far = Greater(length, c) "
                "other = Neg(total) y = Where(far, other, total)"
            ),
            "computes with the length",
        ),
        (masked(f"pooled = ReduceMean<axes=[1]>(x) {OVER}", "bool[n,1]"), "without the mask"),
        (
            masked(f"last = Neg(one) pooled = Gather<axis=1>(kept, last) {OVER}", "bool[n,1]"),
            "the last position",
        ),
    ],
)
def test_padding_that_harms_only_some_requests_is_not_used(tmp_path, text, words):
    model = loaded(tmp_path, text)
    assert model.traits.independent_rows
    assert model.traits.padding is None
    assert words in model.finding("padding").reason


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceSum(x, one)",
        "unused = ReduceMax<axes=[1]>(x) y = ReduceSum(kept, one)",
        "first = Sub(one, one) y = Gather<axis=1>(x, first)",
    ],
)
def test_the_length_may_be_dropped_where_zeros_change_nothing(tmp_path, body):
    assert loaded(tmp_path, masked(body)).traits.padding


def test_padding_can_be_declared_either_way(tmp_path):
    text = "(float[n,t] x) => (float[n,t] y) { y = Relu(x) }"
    model = loaded(tmp_path, text, declared=Declared(harmless_padding=True))
    assert model.traits.padding == Padding("x", {"x": 1}, {"y": (1,)}, masked=False)
    text = masked("y = ReduceSum(kept, one)")
    model = loaded(tmp_path, text, declared=Declared(harmless_padding=False))
    assert model.traits.padding is None
    assert model.finding("padding").warning


@pytest.mark.parametrize(
    ("body", "ranges"),
    [
        ("y = Gather(table, i)", {"i": (-3, 2)}),
        ("c = Cast<to=6>(i) d = Identity(c) y = Gather(table, d)", {"i": (-3, 2)}),
        ("a = Gather(table, i) b = Gather(short, i) y = Add(a, b)", {"i": (-2, 1)}),
        ("c = Mod(i, three) y = Gather(table, c)", {}),
    ],
)
def test_index_ranges_follow_only_unchanged_values(tmp_path, body, ranges):
    constants = "float[3] table = {1, 2, 3}, float[2] short = {1, 2}, int64 three = {3}"
    text = f"(int64[n] i) => (float[n] y) <{constants}> {{ {body} }}"
    assert loaded(tmp_path, text).traits.index_ranges == ranges


@pytest.mark.parametrize(("step", "limit"), [("Add(p, two)", 28), ("Min(p, last)", None)])
def test_the_position_table_limits_length_unless_positions_are_clamped(tmp_path, step, limit):
    text = (
        f"(float[n,t] x) => (float[n,t] y) <float[30] table = {{{','.join('1' * 30)}}}, "
        "int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 last = {29}> {"
        f"s = Shape(x) t = Gather(s, one) p = Range(zero, t, one) q = {step} "
        "e = Gather(table, q) y = Add(x, e) }"
    )
    assert loaded(tmp_path, text).traits.max_length == limit


def test_the_limit_holds_where_a_padding_token_takes_no_position(tmp_path):
    text = (
        f"(int64[n,t] ids) => (float[n,t] y) <float[60] table = {{{','.join('1' * 60)}}}, "
        "float[4] words = {1, 2, 3, 4}, int64 one = {1}> { w = Gather(words, ids) "
        "pad = Equal(ids, one) real = Not(pad) counted = Cast<to=7>(real) "
        "p = CumSum(counted, one) e = Gather(table, p) y = Add(w, e) }"
    )
    assert loaded(tmp_path, text).traits.max_length == 59


def test_output_shapes_tell_height_from_width(tmp_path):
    text = "(float[n,h,w] x) => (float[n,a,b] y) { y = Transpose<perm=[0,2,1]>(x) }"
    assert loaded(tmp_path, text).traits.output_shapes == {"y": (("x", 0), ("x", 2), ("x", 1))}


def test_an_output_sized_by_values_has_no_predicted_shape(tmp_path):
    model = loaded(tmp_path, x_to_y("y = NonZero(x)", output="int64[2,m]"))
    assert model.traits.output_shapes == {}
    assert model.run({"x": np.zeros((2, 4), np.float32)})[0]["y"].shape == (2, 0)


def test_a_model_that_random_inputs_cannot_run_is_served_unmerged(tmp_path):
    model = loaded(tmp_path, FUSSY)
    line = model.finding("rows independent")
    assert (model.traits.independent_rows, model.timings, line.warning) == (False, [], True)
    assert all(key in line.reason for key in ("`sample`", "`independent_rows`", "model.yaml"))
    assert model.run({"x": np.ones((1, 13), np.float32)})[0]["y"].sum() == 14


def test_a_sample_lets_it_be_studied_and_timed_on_every_worker(tmp_path):
    np.savez(tmp_path / "sample.npz", x=floats(2, 13).astype(np.float64))
    model = loaded(tmp_path, FUSSY, declared=Declared(sample=str(tmp_path / "sample.npz")))
    assert model.traits.independent_rows
    runner, traits, timings = load(model.load_spec, model.traits, CPU)
    assert traits == model.traits
    assert timings[0].length == 13
    assert run(runner, [{"x": np.ones((1, 13), np.float32)}], ["y"])[0]["y"].sum() == 14


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"z": floats(1, 13)}, r"holds \['z'\]"),
        ({"x": floats(1, 5)}, "rejects the sample"),
        ({"x": np.array([["a"]])}, "not FP32"),
        (None, "cannot be read"),
    ],
)
def test_a_bad_sample_is_named(tmp_path, arrays, words):
    path = tmp_path / "sample.npz"
    np.savez(path, **arrays) if arrays else path.write_text("1,2,3")
    with pytest.raises(LoadError, match=words):
        loaded(tmp_path, FUSSY, declared=Declared(sample=str(path)))


def test_a_loop_that_random_inputs_never_end_is_stopped(tmp_path):
    text = (
        '(float x) => (float y) <float zero = {0}, bool go = {1}> { y = Loop("", go, x) <body = '
        "b (int64 i, bool c, float v) => (bool d, float w) "
        "{ w = Abs(v) d = Greater(w, zero) }> }"
    )
    model = loaded(tmp_path, text, precision="fp16")
    assert "still running" in model.finding("rows independent").reason
    assert "name a `sample`" in model.finding("faster form").reason
    assert model.run({"x": np.array(0, np.float32)})[0]["y"] == 0


def test_an_input_that_sets_a_shape_is_tried_only_small(tmp_path):
    model = loaded(tmp_path, "(int64[k] s) => (float[] y) { y = ConstantOfShape(s) }")
    assert [timing.length for timing in model.timings] == [1]
    assert model.traits.output_shapes == {}


@pytest.mark.parametrize("operator", ["Div", "Mod"])
def test_integer_division_by_zero_does_not_end_the_process(tmp_path, operator):
    text = f"(int64[n] a) => (int64[n] y) {{ zero = Sub(a, a) y = {operator}(a, zero) }}"
    assert loaded(tmp_path, text).finding("rows independent").answer == "unknown"


def test_a_mask_of_the_lowest_float_does_not_outweigh_itself(tmp_path):
    # Every score rounds to that float, so padding gets as much weight as the rest.
    text = masked(
        "t = Tanh(x) low = Constant<value_float=-3.4028234e38>() s = Add(t, low) y = Softmax(s)",
        "float[n,t]",
    )
    assert "Softmax node 'y' works along" in loaded(tmp_path, text).finding("padding").reason


def test_a_request_that_holds_infinity_is_not_lengthened(tmp_path):
    # The total reaches the padded positions, where zero times it is NaN.
    body = "t = ReduceSum(kept, one) m = Mul(t, mask) s = ReduceSum(m, one) y = Tanh(s)"
    model = loaded(tmp_path, masked(body))
    assert model.traits.padding
    feeds = [{"x": np.float32([x]), "mask": np.ones((1, len(x)), "f")} for x in ([np.inf], [0, 0])]
    assert [answer["y"].item() for answer in model.run(*feeds)] == [1, 0]


LOWEST = np.finfo(np.float32).min
HIDDEN = "b = Cast<to=9>(mask) low = Constant<value_float={}>() w = Where(b, {}, low)"


@pytest.mark.parametrize(
    ("body", "output", "row", "expected"),
    [
        (f"{HIDDEN.format(LOWEST, 'x')} y = Softmax(w)", "float[n,t]", [LOWEST] * 2, [0.5, 0.5]),
        (
            "t = ReduceSumSquare<axes=[1]>(kept) m = Mul(t, mask) "
            "s = ReduceSum(m, one) y = Tanh(s)",
            "float[n,1]",
            [1e20],
            [1],
        ),
    ],
    ids=["as low as the mask", "overflows"],
)
def test_a_request_with_a_huge_value_is_not_lengthened(tmp_path, body, output, row, expected):
    model = loaded(tmp_path, masked(body, output))
    assert model.traits.padding
    feeds = [{"x": np.float32([x]), "mask": np.ones((1, len(x)), "f")} for x in (row, [0] * 4)]
    assert model.run(*feeds)[0]["y"].tolist() == [expected]


@pytest.mark.parametrize(
    "total",
    [
        't = Einsum<equation="nt,nt->n">(mask, mask) u = Unsqueeze(t, one)',
        "u = ReduceSum(mask, one)",
        "i = Cast<to=7>(mask) c = ReduceSum(i, one) u = Cast<to=1>(c)",
        "m = Cast<to=9>(mask) lo = Constant<value_float=-3e38>() hi = Constant<value_float=1.0>() "
        "h = Where(m, hi, lo) c = ArgMax<axis=1, select_last_index=1>(h) u = Cast<to=1>(c)",
    ],
)
def test_a_finite_mask_does_not_outweigh_a_score_that_grows_with_the_length(tmp_path, total):
    # Past 1,000 positions the score is below the mask's constant.
    score = f"{total} k = Constant<value=float[1,1]{{-10}}>() s = MatMul(u, k)"
    text = masked(f"{score} {HIDDEN.format(-10000.0, 's')} y = ReduceMax<axes=[1]>(w)")
    assert "ReduceMax node 'y' works along" in loaded(tmp_path, text).finding("padding").reason


def test_a_finite_mask_does_not_outweigh_a_score_that_grows_with_another_size(tmp_path):
    text = f"""(float[n,t] x, float[n,t] mask, float[n,3,d] extra) => (float[n,1] y) {{
        width = Shape<start=2>(extra) u = Cast<to=1>(width)
        k = Constant<value=float[1,1]{{-10}}>() s = MatMul(u, k)
        {HIDDEN.format(-10000.0, "s")} y = ReduceMax<axes=[1]>(w) }}"""
    assert "ReduceMax node 'y' works along" in loaded(tmp_path, text).finding("padding").reason


def test_a_finite_mask_does_not_outweigh_a_score_that_grows_with_the_position(tmp_path):
    # Padded to 10,000 positions, the last score is above the first in spite of the mask.
    body = f"""zero = Constant<value_int=0>() step = Constant<value_int=1>()
        sizes = Shape(x) length = Gather(sizes, step) places = Range(zero, length, step)
        f = Cast<to=1>(places) column = Unsqueeze(f, one)
        k = Constant<value=float[1]{{1}}>() s = MatMul(column, k)
        none = Constant<value_float=0.0>() {HIDDEN.format(-10000.0, "none")}
        scores = Add(s, w) y = Softmax(scores)"""
    reason = loaded(tmp_path, masked(body, "float[n,t]")).finding("padding").reason
    assert "Softmax node 'y' works along" in reason


def scored(scores, more=""):
    """Softmax under a mask of -10000, over scores made from the rows `h` of a table."""
    return f"""(int64[n,t] ids, int64[n,t] mask {more}) => (float[n,t] y)
        <float[3,2] table = {{1, -2, 3, 1, -1, 2}}, float[2] k = {{1, -2}}, int64[1] one = {{1}},
         float tiny = {{1e-6}}, float huge = {{1e5}}, float two = {{2}}> {{
        h = Gather(table, ids) {scores} {HIDDEN.format(-10000.0, "s")} y = Softmax(w) }}"""


SPREAD = "e = Sigmoid(q) c = Mul(h, e) "
RMS = "p = Pow(c, two) m = ReduceMean<axes=[2]>(p) a = Add(m, tiny) r = Sqrt(a) "


@pytest.mark.parametrize(
    ("scores", "more"),
    [
        (
            "e = Gather(table, q) v = ReduceSum<keepdims=0>(e, one) "
            's = Einsum<equation="nld,nd->nl">(h, v)',
            ", int64[n,k] q",
        ),
        ('e = Tanh(q) s = Einsum<equation="nld,nk->nl">(h, e)', ", float[n,k] q"),
        ("e = Sigmoid(q) a = Add(e, tiny) c = Div(h, a) s = MatMul(c, k)", ", float[n,1,1] q"),
        (
            "e = Sigmoid(q) a = Add(e, tiny) r = Reciprocal(a) c = Mul(h, r) s = MatMul(c, k)",
            ", float[n,1,1] q",
        ),
        ("p = Mul(h, h) e = Exp(p) c = Mul(e, h) s = MatMul(c, k)", ""),
        (f"{SPREAD} {RMS} d = Div(h, r) s = MatMul(d, k)", ", float[n,1,1] q"),
        ("l = LayerNormalization(h, k) c = Mul(l, huge) s = MatMul(c, k)", ""),
    ],
    ids=["sum", "product", "quotient", "reciprocal", "exponential", "other's norm", "constant"],
)
def test_a_finite_mask_does_not_outweigh_scores_that_have_no_bound(tmp_path, scores, more):
    model = loaded(tmp_path, scored(scores, more))
    assert model.traits.independent_rows and not model.traits.padding
    assert "Softmax node 'y' works along" in model.finding("padding").reason


@pytest.mark.parametrize("norm", [f"{RMS} d = Div(c, r)", "d = LayerNormalization(c, k)"])
def test_a_finite_mask_outweighs_scores_of_normalised_values(tmp_path, norm):
    text = scored(f"c = Mul(h, q) {norm} s = MatMul(d, k)", ", float[n,1,1] q")
    assert loaded(tmp_path, text).traits.padding


def tower(name, rows):
    return f"""P{name} = Constant<value=float[{rows}]{{{",".join("1" * rows)}}}>()
        n{name} = Shape<start=1>({name}) p{name} = Slice(P{name}, zero, n{name}, zero)
        s{name} = Add({name}, p{name}) v{name} = ReduceMean<axes=[1]>(s{name}) """


@pytest.mark.parametrize(
    ("other", "most"),
    [
        (tower("doc", 30), 30),
        ("vdoc = ReduceMean<axes=[1]>(doc)", None),
        (
            "end = Constant<value_ints=[20]>() axis = Constant<value_ints=[1]>() "
            "cut = Slice(doc, zero, end, axis) vdoc = ReduceMean<axes=[1]>(cut)",
            None,
        ),
    ],
    ids=["its own table", "no table", "cut short"],
)
def test_a_table_of_positions_limits_only_its_own_input(tmp_path, other, most):
    text = f"""(float[n,s] query, float[n,t] doc) => (float[n,1] y) <int64[1] zero = {{0}}> {{
        {tower("query", 10)} {other} y = Mul(vquery, vdoc) }}"""
    traits = loaded(tmp_path, text).traits
    check_inputs(traits, {"query": floats(1, 10), "doc": floats(1, most or 5000)})
    with pytest.raises(Invalid, match="'query': expected a length of at most 10, got 11"):
        check_inputs(traits, {"query": floats(1, 11), "doc": floats(1, 5)})
    if most:
        with pytest.raises(Invalid, match="'doc': expected a length of at most 30, got 31"):
            check_inputs(traits, {"query": floats(1, 5), "doc": floats(1, 31)})


def test_the_least_of_one_size_is_that_size(tmp_path):
    body = "s = Shape<end=1>(x) m = Min(s) c = Cast<to=1>(m) o = Sub(c, big) r = Relu(o)"
    model = loaded(tmp_path, x_to_y(f"{body} y = Add(x, r)", "float big = {50}"))
    assert "computes with the number of rows" in model.finding("rows independent").reason
