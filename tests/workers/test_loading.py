import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression

from ortserve.workers.faults import LoadError
from ortserve.workers.ipc.load_spec import Reduction
from ortserve.workers.process.loading import load
from ortserve.workers.runner import run
from tests.graphs import build, constant, node, save, scale, tensor
from tests.workers.models import CPU, Loaded, floats, loaded, x_to_y


def product(weights):
    rows, columns = weights.shape
    return build(
        [node("MatMul", ["x", "w"], ["y"])],
        [tensor("x", "FP32", ["n", rows])],
        [tensor("y", "FP32", ["n", columns])],
        [constant("w", weights)],
    )


def save_apart(model, path):
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not an ONNX model"),
        (b"hello, world", "not an ONNX model"),
        (scale(2).SerializeToString()[:60], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (None, "No such file"),
    ],
)
def test_a_file_that_is_no_model_is_named(tmp_path, content, words):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(LoadError, match=f"m.onnx.*{words}"):
        Loaded(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (x_to_y("y = local.Mystery(x)"), "Mystery"),
        ("(seq(float[2]) s) => (int64 y) { y = SequenceLength(s) }", "input 's' is a seq"),
        (x_to_y("y = SequenceConstruct(x)", output="seq(float[n,4])"), "no output.*'y' is a seq"),
    ],
)
def test_what_cannot_be_served_is_named(tmp_path, text, words):
    with pytest.raises(LoadError, match=words):
        loaded(tmp_path, text)


def test_an_output_that_is_no_tensor_is_left_out_with_a_warning(tmp_path):
    text = "(float[n] x) => (seq(float[n]) s, float[n] y) { s = SequenceConstruct(x) y = Neg(x) }"
    model = loaded(tmp_path, text)
    assert [spec.name for spec in model.traits.outputs] == ["y"]
    assert model.finding("every output").warning
    assert model.traits.independent_rows


def test_missing_or_short_weights_are_named(tmp_path):
    path = save_apart(product(floats(4, 4)), tmp_path / "model.onnx")
    (tmp_path / "weights.bin").write_bytes(b"123")
    with pytest.raises(LoadError, match=r"'weights.bin' is cut short"):
        Loaded(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(LoadError, match=r"'weights.bin' is missing"):
        Loaded(path)


@pytest.mark.parametrize("width", [4, 600])
@pytest.mark.parametrize("reduced", [False, True])
def test_external_weights_load_through_links_as_in_the_hub_cache(tmp_path, width, reduced):
    weights = floats(4, width)
    save_apart(product(weights), tmp_path / "blobs" / "model.onnx")
    (tmp_path / "snapshot").mkdir()
    for blob, name in enumerate(["model.onnx", "weights.bin"]):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / str(blob))
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    reductions = (Reduction(name="top", source="y", kind="max", keep_source=True),) * reduced
    model = Loaded(tmp_path / "snapshot" / "model.onnx", reductions=reductions)
    assert model.traits.independent_rows
    x = floats(2, 4)
    np.testing.assert_allclose(model.run({"x": x})[0]["y"], x @ weights, atol=1e-5)


@pytest.mark.parametrize("labels", [["thé", "coffee", "milk"], [5, 7, 9]])
def test_zipmap_becomes_a_tensor_with_its_classes_on_every_worker(tmp_path, labels):
    x = floats(30, 4)
    estimator = LogisticRegression().fit(x, labels * 10)
    model = loaded(tmp_path, to_onnx(estimator, x[:1], target_opset=17))
    _, probabilities = model.traits.outputs
    assert probabilities.classes == tuple(estimator.classes_)
    assert (probabilities.datatype, probabilities.shape) == ("FP32", (None, 3))
    runner, _, _ = load(model.load_spec, model.traits, CPU)
    _, answer = run(runner, [{"X": x[:1]}, {"X": x[1:4]}], ["output_label", "output_probability"])
    assert answer["output_label"].tolist() == estimator.predict(x[1:4]).tolist()
    expected = estimator.predict_proba(x[1:4])
    np.testing.assert_allclose(answer["output_probability"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("string", np.array([["é", ""], ["a\0b", "茶"]], object)),
        ("bfloat16", np.array([[1.5, -2], [3e20, 0]], ml_dtypes.bfloat16)),
        ("bool", np.array([[True, False], [False, False]])),
        ("uint64", np.array([[2**64 - 1, 0], [1, 2]], np.uint64)),
    ],
)
def test_every_kind_of_value_comes_back_alone_and_merged(tmp_path, kind, values):
    model = loaded(tmp_path, f"({kind}[n,2] x) => ({kind}[n,2] y) {{ y = Identity(x) }}")
    assert model.traits.independent_rows, model.finding("rows independent").reason
    answers = model.run({"x": values}) + model.run({"x": values[:1]}, {"x": values})[1:]
    for answer in answers:
        assert answer["y"].dtype == values.dtype
        assert answer["y"].tolist() == values.tolist()


def test_a_scalar_and_an_unknown_rank_are_told_apart(tmp_path):
    model = loaded(tmp_path, "(float a, float[] b) => (float[] y) { y = Mul(a, b) }")
    assert [spec.shape for spec in model.traits.inputs] == [(), None]
    for b in (np.array(3, np.float32), floats(2, 1, 3)):
        [answer] = model.run({"a": np.array(2, np.float32), "b": b})
        np.testing.assert_array_equal(answer["y"], 2 * b, strict=True)


def test_an_optional_input_may_be_left_out(tmp_path):
    model = loaded(
        tmp_path,
        "(float[n] x, optional(float[n]) extra) => (float[n] y) { c = OptionalHasElement(extra) "
        "y = If(c) <then_branch = a () => (float[n] p) { e = OptionalGetElement(extra) "
        "p = Add(x, e) }, else_branch = b () => (float[n] q) { q = Identity(x) }> }",
    )
    assert [spec.optional for spec in model.traits.inputs] == [False, True]
    assert model.traits.independent_rows, model.finding("rows independent").reason
    x = np.float32([1, 2])
    assert model.run({"x": x}, {"x": x})[1]["y"].tolist() == [1, 2]
    assert model.run({"x": x, "extra": x}, {"x": x, "extra": -x})[1]["y"].tolist() == [0, 0]


def test_a_model_with_no_inputs_runs(tmp_path):
    model = loaded(tmp_path, "() => (float y) { y = Constant<value=float {3}>() }")
    assert model.run({})[0]["y"] == 3


def test_memory_is_level_over_repeated_loads(tmp_path):
    path = save(product(np.ones((2000, 2000))), tmp_path / "model.onnx")
    sizes = []
    for _ in range(6):
        Loaded(path).runner.close()
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[1] < path.stat().st_size
