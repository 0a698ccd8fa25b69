"""An answer never depends on its neighbours, through a real server under load."""

import asyncio
import re

import numpy as np
import onnxruntime as ort
import pytest

from tests.graphs import build, constant, node, save, tensor
from tests.serving import infer_body, ortserve, outputs_of, serving
from tests.workers.models import DEPENDENT, floats, minilm, parse


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dependent")
    return {k: save(parse(text), folder / f"{k}.onnx") for k, (text, _) in DEPENDENT.items()}


@pytest.fixture(scope="module")
def server(paths):
    with serving(f"minilm={minilm()}", *paths.values()) as running:
        yield running


async def infer_at_once(server, model, feeds):
    async with server.async_client() as client:
        posts = (client.post(f"/v2/models/{model}/infer", json=infer_body(**f)) for f in feeds)
        return [outputs_of(response) for response in await asyncio.gather(*posts)]


def batch_rows(server, model, part):
    pattern = rf'^ortserve_batch_rows_{part}{{[^}}]*model="{model}"[^}}]*}} (\S+)'
    return float(re.search(pattern, server.http.get("/metrics").text, re.MULTILINE)[1])


@pytest.mark.parametrize("kind", DEPENDENT)
async def test_dependent_rows_get_the_answer_that_they_get_alone(server, paths, kind):
    # Some rows pass the thresholds that the study's random inputs never reach.
    feeds = [{"x": floats(1 + n % 3, 4, seed=n) * (1e7 if n % 5 == 0 else 1)} for n in range(16)]
    answers = await infer_at_once(server, kind, feeds)
    session = ort.InferenceSession(paths[kind])
    for feed, answer in zip(feeds, answers, strict=True):
        np.testing.assert_allclose(answer["y"], session.run(None, feed)[0], rtol=1e-5)
    assert batch_rows(server, kind, "count") == len(feeds)


async def test_minilm_requests_of_mixed_lengths_merge_and_equal_plain_onnx_runtime(server):
    rng = np.random.default_rng(0)
    feeds = []
    for length in rng.integers(1, 24, 200):
        ids = rng.integers(0, 30522, (1, length))
        ones = np.ones_like(ids)
        feeds.append({"input_ids": ids, "attention_mask": ones, "token_type_ids": 0 * ones})
    answers = await infer_at_once(server, "minilm", feeds)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(minilm(), options)
    for feed, answer in zip(feeds, answers, strict=True):
        [expected] = session.run(None, feed)
        np.testing.assert_allclose(answer["last_hidden_state"], expected, atol=1e-3, strict=True)
    assert batch_rows(server, "minilm", "count") < batch_rows(server, "minilm", "sum") == 200


def test_a_declared_reduction_equals_numpys_and_its_source_never_enters_an_arena(tmp_path):
    weights = floats(4, 20_000, seed=1)
    inputs, outputs = (
        [tensor("x", "FP32", ["n", "t", 4])],
        [tensor("y", "FP32", ["n", "t", 20_000])],
    )
    model = build([node("MatMul", ["x", "w"], ["y"])], inputs, outputs, [constant("w", weights)])
    for name in ("whole", "reduced"):
        save(model, tmp_path / name / "model.onnx")
    (tmp_path / "reduced/model.yaml").write_text(
        "reductions:\n"
        "  - {name: most, source: y, kind: max, axes: [1, 2]}\n"
        "  - {name: best, source: y, kind: argmax}\n"
        "  - {name: mean, source: y, kind: mean}\n"
        "  - {name: top, source: y, kind: top_k, k: 3}\n"
        "  - {name: last, source: y, kind: last_token}\n"
    )
    x = floats(2, 64, 4)
    y = x @ weights
    # One row of y alone is five times all of the server's shared memory.
    with serving(tmp_path / "whole", tmp_path / "reduced", "--memory", "1MiB") as server:
        answer = server.infer("reduced", x=x)
        refusal = server.http.post("/v2/models/whole/infer", json=infer_body(x=x))
    assert refusal.status_code == 413, refusal.text
    order = np.argsort(-y)[..., :3]
    expected = {
        "most": y.max((1, 2)),
        "best": y.argmax(-1),
        "mean": y.mean(-1),
        "last": y[:, -1],
        "top": np.take_along_axis(y, order, -1),
        "top_indices": order,
    }
    assert answer.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(answer[name], array, atol=1e-5, strict=True, err_msg=name)


def test_inspect_says_why_rows_are_not_merged(paths):
    result = ortserve("inspect", paths["threshold"])
    assert result.returncode == 0, result.stderr
    assert re.search(r"independent\? +no +ReduceMax node 'm' works across the batch", result.stdout)
