"""The default deadline limits a request's wait for others, and never its own size."""

import numpy as np
import pytest

from tests import rpc
from tests.graphs import build, constant, node, save, tensor
from tests.serving import infer_body, outputs_of, serving

# 384 times each row, by way of about a millisecond of products.
HEAVY = build(
    [
        node("Unsqueeze", ["x", "last"], ["cube"]),
        node("Mul", ["cube", "ones"], ["square"]),
        node("MatMul", ["square", "ones"], ["product"]),
        node("ReduceMax", ["product"], ["most"], axes=[2], keepdims=0),
        node("ReduceMax", ["most"], ["y"], axes=[1]),
    ],
    [tensor("x", "FP32", ["n", 1])],
    [tensor("y", "FP32", ["n", 1])],
    [constant("last", [2], np.int64), constant("ones", np.ones((384, 384)))],
)
STEPS = """
import asyncio
import numpy as np

async def predict(models, steps: int) -> float:
    for _ in range(steps):
        await asyncio.sleep(0.02)
        outputs = await models["heavy"](x=np.ones((1, 1), "f4"))
    return float(outputs["y"][0, 0])
"""
X = np.arange(1500, dtype="f4").reshape(-1, 1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("lengthy")
    save(HEAVY, root / "steps/heavy.onnx")
    (root / "steps/pipeline.py").write_text(STEPS)
    heavy = save(HEAVY, root / "heavy.onnx")
    with serving(heavy, root / "steps", "--deadline-ms", 400, grpc=True) as server:
        yield server


def test_a_batch_that_takes_longer_than_the_default_is_answered_on_every_route(server):
    assert (server.infer("heavy", x=X)["y"] == 384 * X).all()
    rows = server.http.post("/v1/models/heavy:predict", json={"instances": X.tolist()})
    assert rows.json() == {"predictions": (384 * X).tolist()}
    with rpc.channel(server) as channel:
        reply = rpc.stub(channel).ModelInfer(rpc.request("heavy", x=X))
    assert (rpc.arrays(reply)["y"] == 384 * X).all()


def test_the_same_batch_is_refused_if_it_states_that_deadline(server):
    body, path = infer_body(x=np.tile(X, (10, 1))), "/v2/models/heavy/infer"
    assert server.http.post(path, json=body, headers={"X-Deadline-Ms": "400"}).status_code == 429
    assert outputs_of(server.http.post(path, json=infer_body(x=X[:2])))["y"][1] == 384


def test_each_answer_renews_the_default_but_not_a_stated_deadline(server):
    path, body = "/v1/models/steps:predict", {"instances": [{"steps": 40}]}
    assert server.http.post(path, json=body).json() == {"predictions": [384]}
    assert server.http.post(path, json=body, headers={"X-Deadline-Ms": "400"}).status_code == 504


def test_a_pipeline_that_calls_models_for_ever_is_ended(server):
    reply = server.http.post("/v1/models/steps:predict", json={"instances": [{"steps": 10**9}]})
    assert reply.status_code == 504
