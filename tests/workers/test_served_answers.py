"""An answer never depends on its neighbours, through a real server under load."""

import asyncio
import re

import numpy as np
import onnxruntime as ort
import pytest

from tests.graphs import save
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


def test_inspect_says_why_rows_are_not_merged(paths):
    result = ortserve("inspect", paths["threshold"])
    assert result.returncode == 0, result.stderr
    assert re.search(r"independent\? +no +ReduceMax node 'm' works across the batch", result.stdout)
