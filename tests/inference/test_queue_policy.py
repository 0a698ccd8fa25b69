"""A config.pbtxt's `default_queue_policy`, end to end."""

import asyncio

import numpy as np
import pytest

from tests import traps
from tests.graphs import build, constant, node, save, scale, tensor
from tests.serving import infer_body, serving, wait_until
from tests.traps import assert_right, post, queue_behind_a_frozen_worker

BODY = infer_body(x=np.ones((1, 4), "f4"))
# Tens of milliseconds for any input.
HEAVY = build(
    [
        node("ReduceSum", ["x"], ["total"]),
        node("Expand", ["total", "size"], ["square"]),
        node("MatMul", ["square", "square"], ["product"]),
        node("ReduceMax", ["product"], ["y"]),
    ],
    [tensor("x", "FP32", [1, 4])],
    [tensor("y", "FP32", [1, 1])],
    [constant("size", [1000, 1000], np.int64)],
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("policy")
    second = "default_timeout_microseconds: 1000000"
    for name, model, rows, policy in [
        ("trap", traps._trap(), 8, "max_queue_size: 3"),
        ("fixed", scale(3), 8, second),
        ("flexible", scale(3), 8, f"{second} allow_timeout_override: true"),
        ("heavy", HEAVY, 0, "default_timeout_microseconds: 1000"),
    ]:
        save(model, root / name / "1" / "model.onnx")
        (root / name / "config.pbtxt").write_text(
            f"max_batch_size: {rows}\ndynamic_batching {{ default_queue_policy {{ {policy} }} }}"
        )
    with serving(root) as server:
        yield server


async def test_a_full_queue_refuses_and_loses_nothing(server):
    async with server.async_client() as client:
        worker, held, tasks = await queue_behind_a_frozen_worker(server, client, [traps.FINE] * 3)
        refused = await post(client, 3)
        worker.resume()
        for number, response in enumerate(await asyncio.gather(held, *tasks), start=-1):
            assert_right(response, number)
        assert_right(await post(client, 4), 4)
    assert (refused.status_code, refused.json()) == (429, {"error": "the model's queue is full"})
    assert int(refused.headers["retry-after"]) >= 1


async def test_a_request_may_only_shorten_the_timeout_and_only_if_allowed(server):
    async def error(client, model, microseconds):
        body = BODY | {"parameters": {"timeout": microseconds}}
        response = await client.post(f"/v2/models/{model}/infer", json=body)
        assert response.status_code == 504, response.text
        return response.json()["error"]

    (worker,) = server.children("workers")
    worker.suspend()
    cases = [(model, time) for model in ("fixed", "flexible") for time in (0, 10**8, 600_000)]
    try:
        async with server.async_client() as client:
            *configured, shortened = await asyncio.gather(*(error(client, *c) for c in cases))
    finally:
        worker.resume()
    assert configured == ["the model's queue timeout of 1000 ms passed"] * 5
    assert shortened.startswith("the deadline of 600 ms passed")


def test_the_timeout_is_for_waiting_so_a_slower_model_still_answers(server):
    def answered():
        return server.http.post("/v2/models/heavy/infer", json=BODY).status_code == 200

    wait_until(answered, 20)
