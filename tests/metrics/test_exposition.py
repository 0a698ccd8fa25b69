import asyncio
import re

import numpy as np
import pytest

from tests import traps
from tests.graphs import save, scale
from tests.serving import infer_body, serving
from tests.traps import metric

BODY = infer_body(x=np.ones((2, 4), "f4"))
PATH = "/v2/models/triple/infer"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("metrics")
    models = save(scale(3), root / "triple.onnx"), traps.write_trap(root, merged=False)
    with serving(*models, "--http-workers", 3, "--triton-metrics") as server:
        yield server


async def test_every_scrape_counts_every_request_of_every_ingress(server):
    async def send_some():
        async with server.async_client() as client:
            for _ in range(25):
                assert (await client.post(PATH, json=BODY)).status_code == 200
            await counted.wait()
            await checked.wait()

    counted, checked = asyncio.Barrier(41), asyncio.Event()
    async with asyncio.TaskGroup() as group:
        for _ in range(40):
            group.create_task(send_some())
        await counted.wait()
        ingresses = server.http.get("/status").json()["ingresses"]
        checked.set()
    assert [ingress["connections"] > 0 for ingress in ingresses] == [True] * 3

    server.http.headers["Connection"] = "close"
    for _ in range(12):
        assert metric(server, "ortserve_requests_total", model="triple") == 1000
    for name, labels, value in [
        ("ortserve_request_seconds_count", {}, 1000),
        ("ortserve_stage_seconds_count", {"stage": "queue"}, 1000),
        ("ortserve_batch_rows_sum", {}, 2000),
        ("nv_inference_request_success", {"version": "1"}, 1000),
        ("nv_inference_count", {}, 2000),
    ]:
        assert metric(server, name, model="triple", **labels) == value
    whole = metric(server, "ortserve_request_seconds_sum", model="triple")
    assert metric(server, "ortserve_stage_seconds_sum", model="triple") == pytest.approx(whole)


def test_every_public_metric_is_there(server):
    declared = set(re.findall(r"^# TYPE ortserve_(\w+)", server.http.get("/metrics").text, re.M))
    assert declared == {
        *("requests_total", "request_seconds", "stage_seconds", "batch_rows", "padding_ratio"),
        *("queue_depth", "predicted_wait_seconds", "prediction_ratio", "load", "workers_ready"),
        *("worker_busy_seconds_total", "worker_restarts_total"),
        *("version_requests_total", "version_request_seconds", "version_traffic_ratio"),
        *("version_workers", "model_load_seconds", "model_load_failures_total", "model_failed"),
        *("model_evictions_total", "worker_model_bytes", "model_memory_bytes"),
        "priority_requests_total",
        *("generated_tokens_total", "first_token_seconds", "between_tokens_seconds"),
        *("gpu_utilization_ratio", "gpu_memory_used_bytes", "dropped_paths"),
    }


async def test_a_hopeless_request_is_refused_with_the_prediction_and_counted(server):
    async with server.async_client() as client:
        # The model learns what these cost, and then has a backlog of them.
        for _ in range(12):
            await traps.post(client, 0, 50_000)
        patient = {"X-Deadline-Ms": "600000"}
        (worker,) = server.children("workers")
        worker.suspend()
        backlog = asyncio.gather(*(traps.post(client, n, headers=patient) for n in range(40)))
        await traps.until(lambda: metric(server, "ortserve_queue_depth", model="trap") == 39)
        assert metric(server, "ortserve_predicted_wait_seconds", model="trap") > 0.1
        response = await traps.post(client, 0, headers={"X-Deadline-Ms": "100"})
        worker.resume()
        await backlog
    assert response.status_code == 429
    assert int(response.headers["retry-after"]) >= 1
    assert re.fullmatch(
        r"the deadline is 100 ms, and the answer would take [\d.]+ ms", response.json()["error"]
    )
    assert metric(server, "ortserve_requests_total", model="trap", outcome="refused") == 1
