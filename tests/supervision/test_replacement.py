"""What happens while a process is being replaced, and when its replacement cannot work."""

import asyncio

import httpx
import numpy as np
import psutil
import pytest

from tests.generation import REFERENCES, unpack
from tests.graphs import build, constant, node, save, scale, tensor
from tests.serving import serving, wait_until
from tests.supervision.test_faults import has_ended
from tests.traps import metric, until

SLOW_TO_IMPORT = """
import time

time.sleep(1)

async def predict(models, x: int) -> int:
    return 2 * x
"""
BLOCKING = """
import time

async def predict(models, x: int) -> int:
    time.sleep(x)
    return x
"""
WITH_A_PROCESS_POOL = """
import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))

async def predict(models, x: int) -> int:
    return await asyncio.get_running_loop().run_in_executor(pool, pow, x, 2)
"""


def write_pipeline(root, source):
    (root / "sums").mkdir()
    (root / "sums" / "pipeline.py").write_text(source)
    return root / "sums"


def predict(server, x):
    """On a connection of its own, which no ingress has seen."""
    body, headers = {"instances": [{"x": x}]}, {"Connection": "close"}
    return server.http.post("/v1/models/sums:predict", json=body, headers=headers).json()


def kill(process):
    process.kill()
    wait_until(lambda: has_ended(process))


def test_requests_wait_until_a_new_ingress_has_its_models(tmp_path):
    with serving(write_pipeline(tmp_path, SLOW_TO_IMPORT)) as server:
        assert predict(server, 1) == {"predictions": [2]}
        kill(*server.children("app.ingress"))
        assert predict(server, 2) == {"predictions": [4]}


def test_a_pipelines_forked_processes_end_with_their_ingress(tmp_path):
    with serving(write_pipeline(tmp_path, WITH_A_PROCESS_POOL)) as server:
        assert predict(server, 3) == {"predictions": [9]}
        (ingress,) = server.children("app.ingress")
        (forked,) = ingress.children()
        try:
            kill(ingress)
            wait_until(lambda: has_ended(forked), 20)
        finally:
            if not has_ended(forked):
                forked.kill()
        assert predict(server, 4) == {"predictions": [16]}
        family = psutil.Process(server.process.pid).children(recursive=True)
        server.process.terminate()
        assert server.process.wait(30) == 0
        wait_until(lambda: all(map(has_ended, family)))


async def test_an_ingress_is_replaced_while_a_model_is_loading(tmp_path):
    save(scale(3), tmp_path / "scale" / "1" / "model.onnx")
    with serving(tmp_path, "--allow-model-control", "--workers", 2) as server:
        (ingress,) = server.children("app.ingress")
        async with server.async_client() as client:
            # The load cannot end until the watchdog has killed both, one after the other.
            for worker in server.children("workers"):
                worker.suspend()
            loading = asyncio.ensure_future(client.post("/v2/repository/models/scale/load"))
            await asyncio.sleep(0.5)
            ingress.kill()
            await asyncio.gather(loading, return_exceptions=True)
        await until(lambda: [p for p in server.children("app.ingress") if p != ingress])
        assert "has hung" not in server.log()


def test_a_new_file_that_crashes_workers_does_not_take_other_models_down(tmp_path):
    fatal = build(
        [node("Div", ["lowest", "minus_one"], ["fault"]), node("Add", ["x", "fault"], ["y"])],
        [tensor("x", "INT32", ["n"])],
        [tensor("y", "INT32", ["n"])],
        [constant("lowest", [-(2**31)], np.int32), constant("minus_one", [-1], np.int32)],
    )
    sound, changed = (save(scale(3), tmp_path / f"{name}.onnx") for name in ("sound", "changed"))
    with serving(sound, changed) as server:
        save(fatal, changed)
        server.children("workers")[0].kill()
        wait_until(lambda: "changed was not loaded" in server.log())
        wait_until(server.is_ready)
        assert server.infer("sound", x=np.ones((1, 4), "f4"))["y"].tolist() == [[3] * 4]
        assert metric(server, "ortserve_worker_restarts_total") == 1
        response = server.http.get("/v2/models/changed/ready")
        assert response.status_code == 503
        assert "the process that studied it was ended by signal 8" in response.json()["error"]


def test_an_ingress_that_a_pipeline_has_blocked_is_replaced(tmp_path):
    with serving(write_pipeline(tmp_path, BLOCKING), "--deadline-ms", 5000) as server:
        with pytest.raises(httpx.TransportError):
            predict(server, 600)
        assert predict(server, 0) == {"predictions": [0]}
        assert server.log().count("ingress 0 has hung for") == 1


def test_a_worker_that_hangs_in_a_turn_is_replaced_within_the_deadline(tmp_path):
    case = REFERENCES["llama"][0]
    with serving(unpack("llama", tmp_path)) as server:
        server.children("workers")[0].suspend()
        body = {"prompt": case["prompt"], "max_tokens": 40, "temperature": 0}
        reply = server.http.post("/v1/completions", json=body, headers={"X-Deadline-Ms": "45000"})
        assert reply.json()["choices"][0]["text"] == case["text"]
