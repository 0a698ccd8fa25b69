"""The default deadline limits a request's wait for others, and never its own size."""

import numpy as np
import pytest

from tests import rpc
from tests.graphs import save, scale
from tests.serving import infer_body, outputs_of, serving

# A row takes at least a millisecond, and hardly more on a slow or busy machine.
SLOW_ROWS = """
import sys, time

if "ortserve.workers" in sys.orig_argv:
    from ortserve.workers.plain import PlainRunner

    run = PlainRunner._run
    PlainRunner._run = lambda self, feed, *rest: (
        time.sleep(len(feed["x"]) / 1000) or run(self, feed, *rest)
    )
"""
STEPS = """
import asyncio
import numpy as np
from ortserve.app.tasks.pipeline import models

# So that an endless one is ended sooner.
models._MOST_DEADLINES = 7

async def predict(models, steps: int) -> float:
    for _ in range(steps):
        await asyncio.sleep(0.02)
        outputs = await models["heavy"](x=np.ones((1, 1), "f4"))
    return float(outputs["y"][0, 0])
"""
HEAVY = scale(384, ("n", 1))
STATED = {"X-Deadline-Ms": "1000"}
X = np.arange(1500, dtype="f4").reshape(-1, 1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("lengthy")
    save(HEAVY, root / "steps/heavy.onnx")
    (root / "steps/pipeline.py").write_text(STEPS)
    heavy = save(HEAVY, root / "heavy.onnx")
    (root / "sitecustomize.py").write_text(SLOW_ROWS)
    env = {"PYTHONPATH": str(root)}
    with serving(heavy, root / "steps", "--deadline-ms", 1000, grpc=True, env=env) as server:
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
    assert server.http.post(path, json=body, headers=STATED).status_code == 429
    assert outputs_of(server.http.post(path, json=infer_body(x=X[:2])))["y"][1] == 384


def test_each_answer_renews_the_default_but_not_a_stated_deadline(server):
    path, body = "/v1/models/steps:predict", {"instances": [{"steps": 60}]}
    assert server.http.post(path, json=body).json() == {"predictions": [384]}
    assert server.http.post(path, json=body, headers=STATED).status_code == 504


def test_a_pipeline_that_calls_models_for_ever_is_ended(server):
    reply = server.http.post("/v1/models/steps:predict", json={"instances": [{"steps": 10**9}]})
    assert reply.status_code == 504
