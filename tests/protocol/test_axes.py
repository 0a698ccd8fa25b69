"""Neither a size of 1 nor the name of a dimension decides what an axis means."""

import numpy as np
import onnx.parser
import pytest

from tests.bulk.files import InProcess, plain, predict, read_rows
from tests.graphs import constant, save
from tests.serving import infer_body, ortserve, serving

CONSTANTS = {
    "zero": np.array([0]),
    "one": np.array([1]),
    "two": np.array([2]),
    "flat": np.array([-1, 2]),
    # So low that random inputs are all detections.
    "floor": np.float32(-1e30),
    "table": np.arange(20, dtype="f4").reshape(10, 2),
}
GRAPHS = {
    "detector": """(float[1,3,2] x) => (float[found,2] boxes, float[1] total) {
        r = Squeeze(x, zero)  m = ReduceMax<axes=[1], keepdims=0>(r)  keep = Greater(m, floor)
        boxes = Compress<axis=0>(r, keep)  s = ReduceSum<keepdims=0>(x)  t = Sign(s)
        total = Unsqueeze(t, zero) }""",
    # The exporter gave the detections the name of the rows.
    "misnamed": """(float[n,2] x) => (float[n] found) {
        m = ReduceMax<axes=[1], keepdims=0>(x)  keep = Greater(m, floor)
        found = Compress<axis=0>(m, keep) }""",
    "frames": "(float[1,samples,2] x) => (float[frames,2] y) { y = Reshape(x, flat) }",
    # Not merged, since rows affect each other, yet its first axis does count rows.
    "running": """(float[a,2] x) => (float[b,2] y) {
        axis = Squeeze(zero)  y = CumSum(x, axis) }""",
    "counted": """(float[a,2] x) => (float[b,2] y) {
        found = NonZero(x)  n = Size(found)  f = Cast<to=1>(n)  y = Add(x, f) }""",
    "pair": "(float[n,2] a, float[n,2] b) => (float[n,2] y) { y = Add(a, b) }",
    "translator": """(int64[b,s] input_ids, int64[b,s] attention_mask, int64[b,s] decoder_ids)
        => (float[b,s,2] y) {
        e = Gather(table, input_ids)  m = Cast<to=1>(attention_mask)  u = Unsqueeze(m, two)
        w = Mul(e, u)  context = ReduceSum(w, one)  d = Gather(table, decoder_ids)
        y = Add(d, context) }""",
}
NONE = [-2e30, -2e30]
IMAGES = [[NONE, NONE, NONE], [[1, 2], NONE, NONE], [[1, 2], [3, 4], NONE]]
DETECTIONS = [{"boxes": boxes, "total": -1} for boxes in ([], [[1, 2]], [[1, 2], [3, 4]])]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root, paths = tmp_path_factory.mktemp("axes"), {}
    for name, text in GRAPHS.items():
        model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]> g ' + text)
        used = {name for node in model.graph.node for name in node.input} & CONSTANTS.keys()
        model.graph.initializer.extend(constant(n, CONSTANTS[n], None) for n in used)
        paths[name] = save(model, root / f"{name}.onnx")
    return paths


@pytest.fixture(scope="module")
def server(models):
    with serving(*models.values()) as started:
        yield started


def predictions(server, model, instances):
    reply = server.http.post(f"/v1/models/{model}:predict", json={"instances": instances})
    assert reply.status_code == 200, reply.text
    return reply.json()["predictions"]


@pytest.mark.parametrize(
    ("model", "instances", "expected"),
    [
        ("detector", IMAGES, DETECTIONS),
        ("detector", IMAGES[1:2], DETECTIONS[1:2]),
        ("misnamed", [[1, 2], NONE, [4, 3]], [[2], [], [4]]),
        ("frames", [[[1, 2]], [[1, 2], [3, 4]]], [[[1, 2]], [[1, 2], [3, 4]]]),
    ],
)
def test_an_axis_that_does_not_count_rows_is_kept_at_size_one(server, model, instances, expected):
    assert predictions(server, model, instances) == expected


def test_an_axis_that_counts_rows_is_left_out_whatever_its_name(server):
    assert predictions(server, "running", [[1, 2], [3, 4]]) == [[1, 2], [3, 4]]
    assert predictions(server, "counted", [[1, 2], [3, 0]]) == [[5, 6], [5, 2]]


@pytest.mark.parametrize(("suffix", "remote"), [("parquet", False), ("jsonl", True)])
def test_predict_keeps_the_axis_of_one_detection(server, models, tmp_path, suffix, remote):
    np.save(tmp_path / "in.npy", np.array(IMAGES, "f4"))
    model = ["detector", "--url", server.url] if remote else [models["detector"], "--workers", 1]
    output = tmp_path / f"out.{suffix}"
    done = ortserve("predict", *model, "--input", tmp_path / "in.npy", "--output", output)
    assert done.returncode == 0, done.stderr
    assert read_rows(output) == DETECTIONS


def test_predict_keeps_the_axis_of_a_row_that_holds_one_point(models, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"x": [[1, 2]]}\n{"x": [[1, 2], [3, 4]]}\n')
    backend = InProcess(models["running"], stacks=False)
    predict(backend, tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    assert read_rows(tmp_path / "out.jsonl") == [{"y": [[1, 2]]}, {"y": [[1, 2], [4, 6]]}]


def test_sizes_that_differ_under_one_name_are_left_to_the_model(server, models):
    ids = np.array([[1, 2, 3, 4, 5]])
    feeds = {
        "translator": {"input_ids": ids, "attention_mask": ids * 0 + 1, "decoder_ids": ids[:, :2]},
        "pair": {"a": np.array([[1, 2], [3, 4]], "f4"), "b": np.array([[10, 20]], "f4")},
    }
    for name, feed in feeds.items():
        np.testing.assert_array_equal(server.infer(name, **feed)["y"], *plain(models[name], **feed))
    unfit = infer_body(a=np.ones((2, 2), "f4"), b=np.ones((3, 2), "f4"))
    reply = server.http.post("/v2/models/pair/infer", json=unfit)
    assert (reply.status_code, "broadcast" in reply.text) == (400, True)
