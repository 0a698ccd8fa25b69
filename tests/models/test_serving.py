"""Models that trip other servers, through the real command with no configuration."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.graphs import build, constant, node, save, scale, tensor
from tests.models.layouts import save_with_external_weights, triton_model, write
from tests.serving import free_port, infer_body, ortserve, outputs_of, serving

FEATURES = np.random.default_rng(0).normal(size=(90, 4)).astype(np.float32)
CLASSES = FEATURES[:, :3].argmax(axis=1)
NAMES = np.array(["café", "tea", "茶"])


def f32(values):
    return np.array(values, np.float32)


def with_scalar():
    return build(
        [node("Mul", ["x", "gain"], ["y"]), node("ReduceSum", ["y"], ["total"], keepdims=0)],
        [tensor("x", "FP32", ["batch"]), tensor("gain", "FP32", [])],
        [tensor("y", "FP32", ["batch"]), tensor("total", "FP32", [])],
    )


def with_optional():
    """y = x + offset, where an offset is given."""

    def branch(name, *nodes):
        return helper.make_graph(nodes, name, [], [tensor(name, "FP32", ["batch", 2])])

    given = branch(
        "added", node("OptionalGetElement", ["offset"], ["o"]), node("Add", ["x", "o"], ["added"])
    )
    absent = branch("same", node("Identity", ["x"], ["same"]))
    pair = helper.make_tensor_type_proto(TensorProto.FLOAT, [2])
    offset = helper.make_value_info("offset", helper.make_optional_type_proto(pair))
    return build(
        [
            node("OptionalHasElement", ["offset"], ["has"]),
            node("If", ["has"], ["y"], then_branch=given, else_branch=absent),
        ],
        [tensor("x", "FP32", ["batch", 2]), offset],
        [tensor("y", "FP32", ["batch", 2])],
    )


def with_overridable_weights():
    return build(
        [node("Mul", ["x", "weights"], ["y"])],
        [tensor("x", "FP32", ["batch", 2]), tensor("weights", "FP32", [2])],
        [tensor("y", "FP32", ["batch", 2])],
        [constant("weights", [10, 100])],
    )


def positives():
    return build(
        [node("Greater", ["x", "zero"], ["keep"]), node("Compress", ["x", "keep"], ["y"], axis=0)],
        [tensor("x", "FP32", ["n"])],
        [tensor("y", "FP32", ["kept"])],
        [constant("zero", 0)],
    )


def greeting():
    return build(
        [node("StringConcat", ["hello", "name"], ["text"])],
        [tensor("name", "BYTES", ["batch"])],
        [tensor("text", "BYTES", ["batch"])],
        [helper.make_tensor("hello", TensorProto.STRING, [], ["¡hola ".encode()])],
        opset=20,
    )


def as_in_the_hub_cache(root):
    """Every file of a snapshot is a link to a blob that is named by its hash."""
    made = save_with_external_weights(root / "blobs/model.onnx", location="model.onnx_data").parent
    (snapshot := root / "snapshots/abc/onnx").mkdir(parents=True)
    for blob, name in enumerate(["model.onnx", "model.onnx_data"]):
        (made / name).rename(made / f"{blob:064x}")
        (snapshot / name).symlink_to(f"../../../blobs/{blob:064x}")
    return snapshot.parent


@pytest.fixture(scope="module")
def trained():
    from sklearn.linear_model import LogisticRegression
    from xgboost import XGBClassifier

    return {
        "sklearn": LogisticRegression().fit(FEATURES, NAMES[CLASSES]),
        "xgboost": XGBClassifier(n_estimators=5, n_jobs=1).fit(FEATURES, CLASSES),
    }


@pytest.fixture(scope="module")
def server(tmp_path_factory, trained):
    from onnxmltools import convert_xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from skl2onnx import to_onnx

    root = tmp_path_factory.mktemp("models")
    models = {
        "sklearn": to_onnx(trained["sklearn"], FEATURES[:1]),
        "xgboost": convert_xgboost(trained["xgboost"], None, [("X", FloatTensorType([None, 4]))]),
        "scalar": with_scalar(),
        "optional": with_optional(),
        "overridable": with_overridable_weights(),
        "positives": positives(),
        "greeting": greeting(),
    }
    files = [save(model, root / f"{name}.onnx") for name, model in models.items()]
    external = save_with_external_weights(root / "external/external.onnx")
    linked = as_in_the_hub_cache(root / "cache")
    repository = root / "repository"
    write(repository / "triton_sklearn", {"1/model.onnx": models["sklearn"]})
    write(repository / "triton_scalar", {"1/model.onnx": models["scalar"]})
    save_with_external_weights(repository / "triton_external/1/model.onnx/model.onnx")
    manifest = (
        "labels: {y: names.txt}\nreductions: [{name: top, source: y, kind: max, keep_source: true}]"
    )
    labelled = {"model.onnx": scale(2), "model.yaml": manifest, "names.txt": "a\r\nb\r\né\r\nd\r\n"}
    write(repository / "labelled", labelled)
    with serving(*files, external, f"linked={linked}", repository) as running:
        yield running


def predict(server, model, instances):
    response = server.http.post(f"/v1/models/{model}:predict", json={"instances": instances})
    assert response.status_code == 200, response.text
    return response.json()["predictions"]


def test_scikit_learns_default_export(server, trained):
    labels, chances = (
        trained["sklearn"].predict(FEATURES),
        trained["sklearn"].predict_proba(FEATURES),
    )
    answer = server.infer("sklearn", X=FEATURES)
    assert answer["output_label"].tolist() == labels.tolist()
    np.testing.assert_allclose(answer["output_probability"], chances, atol=1e-5)
    (row,) = predict(server, "sklearn", FEATURES[:1].tolist())
    assert row["output_label"] == labels[0]
    assert row["output_probability"] == pytest.approx(
        dict(zip(NAMES, chances[0], strict=True)), abs=1e-5
    )
    answer = server.infer("triton_sklearn", X=FEATURES)
    assert answer["output_label"].tolist() == labels[:, None].tolist()
    np.testing.assert_allclose(answer["output_probability"], chances, atol=1e-5)


def test_xgboosts_default_export(server, trained):
    answer = server.infer("xgboost", X=FEATURES)
    assert answer["label"].tolist() == trained["xgboost"].predict(FEATURES).tolist()
    chances = trained["xgboost"].predict_proba(FEATURES)
    np.testing.assert_allclose(answer["probabilities"], chances, atol=1e-5)


def test_scalars_stay_scalars_except_in_a_triton_repository(server):
    answer = server.infer("scalar", x=f32([1, 2]), gain=f32(3))
    assert (answer["y"].tolist(), answer["total"].tolist()) == ([3, 6], 9)
    answer = server.infer("triton_scalar", x=f32([1, 2]), gain=f32([3]))
    assert (answer["y"].tolist(), answer["total"].tolist()) == ([3, 6], [9])


def test_an_optional_input_may_be_left_out(server):
    assert server.infer("optional", x=f32([[1, 2]]))["y"].tolist() == [[1, 2]]
    assert server.infer("optional", x=f32([[1, 2]]), offset=f32([5, 7]))["y"].tolist() == [[6, 9]]


def test_an_overridden_initializer_holds_for_one_request(server):
    x = f32([[1, 2]])
    assert server.infer("overridable", x=x, weights=f32([2, 3]))["y"].tolist() == [[2, 6]]
    assert server.infer("overridable", x=x)["y"].tolist() == [[10, 200]]


@pytest.mark.parametrize("values", [[1, -2, 3], [-1, -2], [], list(range(-9, 50_000))], ids=len)
def test_an_outputs_size_may_follow_the_data(server, values):
    assert server.infer("positives", x=f32(values))["y"].tolist() == [v for v in values if v > 0]


def test_string_tensors(server):
    names = ["Zoë", "", "茶" * 3000]
    answer = server.infer("greeting", name=np.array(names, object))
    assert answer["text"].tolist() == [f"¡hola {name}" for name in names]


@pytest.mark.parametrize("model", ["external", "linked", "triton_external"])
def test_external_weights(server, model):
    assert server.infer(model, x=f32([[1, 2, 3, 4]]))["y"].tolist() == [[3, 6, 9, 12]]


def test_model_yaml_adds_labels_and_reductions(server):
    outputs = [{"name": "top"}, {"name": "y", "parameters": {"classification": 1}}]
    body = infer_body(x=f32([[1, 2, 4, 3]])) | {"outputs": outputs}
    answer = outputs_of(server.http.post("/v2/models/labelled/infer", json=body))
    assert (answer["top"].tolist(), answer["y"].tolist()) == ([8], [["8.000000:2:é"]])


def without_weights(folder):
    save_with_external_weights(folder / "net.onnx")
    (folder / "weights.bin").unlink()


def with_short_weights(folder):
    save_with_external_weights(folder / "net.onnx")
    (folder / "weights.bin").write_bytes(b"1234")


BROKEN = {
    "missing": (lambda folder: None, "net.onnx", "net.onnx does not exist"),
    "corrupt": (
        lambda folder: write(folder, {"net.onnx": scale(1).SerializeToString()[:40]}),
        "net.onnx",
        "net",
    ),
    "no weights": (without_weights, "net.onnx", "weights.bin"),
    "short weights": (with_short_weights, "net.onnx", "weights.bin"),
    "wrong config": (
        lambda folder: triton_model(folder / "net", 'input { name: "z" }'),
        "net",
        "'z' is not in the graph",
    ),
    "no gpu": (
        lambda folder: triton_model(folder / "net", "instance_group { kind: KIND_GPU }"),
        "net",
        "cuda",
    ),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_model_ends_the_command_with_one_message(tmp_path, fault):
    make, argument, cause = BROKEN[fault]
    make(tmp_path)
    flags = ["--port", free_port(), "--workers", 1, "--device", "cpu"]
    result = ortserve("serve", argument, *flags, cwd=tmp_path)
    said = result.stdout + result.stderr
    assert result.returncode != 0
    assert "Traceback" not in said
    last = said.strip().splitlines()[-1]
    assert cause in last
    assert said.count(last) == 1
