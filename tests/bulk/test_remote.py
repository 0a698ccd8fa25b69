"""`--url`, against a real server."""

import numpy as np
import pytest

from ortserve.app.bulk.job import BulkJob
from ortserve.app.bulk.run import run
from ortserve.app.errors import UserError
from tests.bulk.files import WEIGHTS, features, linear, read_array, read_rows, write_features
from tests.graphs import build, constant, node, save, tensor
from tests.serving import MINILM, ortserve, serving

KEY = "sesame"
PIPELINE = """
async def predict(models, word: str, times: int = 2) -> str:
    if not word.isalpha():
        raise ValueError("letters only")
    return word * times
"""
RESHAPED = """
backend: "onnxruntime"
max_batch_size: 8
input [{name: "i", data_type: TYPE_INT64, dims: [1], reshape: {shape: []}}]
output [{name: "y", data_type: TYPE_FP32, dims: [1], reshape: {shape: []}}]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    centre = build(
        [node("ReduceMean", ["x"], ["mean"], axes=[0]), node("Sub", ["x", "mean"], ["y"])],
        [tensor("x", "FP32", ["batch", 4])],
        [tensor("y", "FP32", ["batch", 4])],
    )
    lookup = build(
        [node("Gather", ["table", "i"], ["y"])],
        [tensor("i", "INT64", ["batch"])],
        [tensor("y", "FP32", ["batch"])],
        [constant("table", np.arange(100))],
    )
    for name, graph in {
        "linear": linear(),
        "stale": linear(),
        "centre": centre,
        "lookup": lookup,
    }.items():
        save(graph, folder / f"{name}.onnx")
    (folder / "repository/reshaped/1").mkdir(parents=True)
    save(lookup, folder / "repository/reshaped/1/model.onnx")
    (folder / "repository/reshaped/config.pbtxt").write_text(RESHAPED)
    (folder / "repeat").mkdir()
    (folder / "repeat/pipeline.py").write_text(PIPELINE)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    options = ["--api-key", KEY, "--allow-model-control", "--max-body", "16KB"]
    with serving(*sorted(folder.iterdir()), f"text={MINILM}", *options) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server


def predict(server, model, source, output, api_key=KEY, **options):
    run(
        BulkJob(
            model=model, input=source, output=output, url=server.url, api_key=api_key, **options
        )
    )
    return output


def test_rows_go_in_batches_that_fit_the_servers_limit(server, tmp_path):
    x = features(30_001)
    output = predict(server, "linear", write_features(tmp_path / "in.npy", x), tmp_path / "o.npy")
    np.testing.assert_allclose(np.load(output), x @ WEIGHTS, atol=1e-3)
    [statistics] = server.http.get("/v2/models/linear/stats").json()["model_stats"]
    assert statistics["inference_stats"]["success"]["count"] < 1000


def test_rows_that_affect_each_other_go_alone(server, tmp_path):
    source = write_features(tmp_path / "in.npy", features(40))
    output = predict(server, "centre", source, tmp_path / "out.jsonl")
    np.testing.assert_array_equal(read_array(output), np.zeros((40, 4)))


def test_text_gets_the_servers_embeddings(server, tmp_path):
    texts = ["a cat", "rain, and more rain", "Größe"]
    (tmp_path / "in.csv").write_text("text\n" + "\n".join(texts))
    output = predict(server, "text", tmp_path / "in.csv", tmp_path / "out.npy")
    data = server.http.post("/v1/embeddings", json={"input": texts}).json()["data"]
    np.testing.assert_allclose(np.load(output), [item["embedding"] for item in data], atol=1e-4)


def test_a_pipeline_takes_rows_and_its_errors_are_recorded(server, tmp_path):
    (tmp_path / "in.csv").write_text("Times,word,other\n3,ab,x\n,c,x\n1,4,x\n")
    output = predict(
        server, "repeat", tmp_path / "in.csv", tmp_path / "o.jsonl", record_errors=True
    )
    expected = [{"prediction": "ababab"}, {"prediction": "cc"}, {"error": "letters only"}]
    assert read_rows(output) == expected


def test_progress_is_tied_to_the_servers_weights(server, folder, tmp_path):
    np.save(tmp_path / "in.npy", np.arange(101))
    with pytest.raises(UserError, match=r"row 100: .*Finished rows \(100\)"):
        predict(server, "lookup", tmp_path / "in.npy", tmp_path / "out.jsonl")
    changed = build(
        [node("Gather", ["table", "i"], ["y"])],
        [tensor("i", "INT64", ["batch"])],
        [tensor("y", "FP32", ["batch"])],
        [constant("table", -np.arange(200))],
    )
    save(changed, folder / "lookup.onnx")
    assert server.http.post("/v2/repository/models/lookup/load").status_code == 200
    with pytest.raises(UserError, match="another model"):
        predict(server, "lookup", tmp_path / "in.npy", tmp_path / "out.jsonl")


def test_old_weights_do_not_pass_for_the_files_that_replaced_them(server, folder, tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text("[1,2,3,4]\n[1]\n")
    save(linear(-WEIGHTS), folder / "stale.onnx")
    with pytest.raises(UserError, match=r"Finished rows \(1\)"):
        predict(server, "stale", source, tmp_path / "out.jsonl")
    assert server.http.post("/v2/repository/models/stale/load").status_code == 200
    with pytest.raises(UserError, match="another model"):
        predict(server, "stale", source, tmp_path / "out.jsonl", record_errors=True)


@pytest.mark.parametrize(("path", "alike"), [("linear.onnx", True), ("repository", False)])
def test_a_local_run_goes_on_from_a_servers_only_if_it_writes_the_same_shapes(
    server, folder, tmp_path, path, alike
):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("[1,2,3,4]\n[1,2]\n" if alike else "7\n[1,2]\n")
    with pytest.raises(UserError, match=r"Finished rows \(1\)"):
        predict(server, "linear" if alike else "reshaped", source, output)
    options = ["--input", source, "--output", output, "--workers", 1, "--on-error", "record"]
    said = ortserve("predict", folder / path, "--device", "cpu", *options).stderr
    assert ("1 were done before" if alike else "another model") in said


@pytest.mark.parametrize(
    ("model", "key", "cause"), [("linear", "no", "--api-key"), ("x", KEY, "404")]
)
def test_a_wrong_key_or_name_is_named(server, tmp_path, model, key, cause):
    source = write_features(tmp_path / "in.npy", features(2))
    with pytest.raises(UserError, match=cause):
        predict(server, model, source, tmp_path / "out.npy", api_key=key)
