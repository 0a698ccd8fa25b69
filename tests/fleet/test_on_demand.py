"""More models than fit, under --model-memory."""

import asyncio
import shutil

import numpy as np
import pytest

from benchmarks.fleet import write_fleet
from tests.generation import unpack
from tests.graphs import lookup_table, save, scale
from tests.models.layouts import triton_model, write
from tests.models.test_reloading import factor, put
from tests.serving import infer_body, outputs_of, serving, wait_until
from tests.supervision.test_replacement import kill
from tests.traps import metric

MIB = 1 << 20
X = np.ones((1, 1), np.int64)
CALLER = """
import numpy as np

async def predict(models, name: str) -> float:
    return float((await models[name](x=np.ones((1, 1), np.int64)))["y"][0, 0])
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("on_demand")
    for number in range(5):
        save(lookup_table(number), folder / f"m{number}/model.onnx")
    save(lookup_table(0, 30), folder / "huge/model.onnx")
    write(folder, {"corrupt/model.onnx": b"not a model", "caller/pipeline.py": CALLER})
    triton_model(folder / "versions", versions=(1, 2))
    write(folder, {"versions/model.yaml": "traffic: {1: 1, 2: 0}"})
    for name, corrupt in (("canary", 2), ("main", 1)):
        files = {"model.yaml": "traffic: {1: 9, 2: 1}", f"{corrupt}/model.onnx": b"not a model"}
        write(triton_model(folder / name, versions=(1, 2)), files)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def server(root):
    """Two tables fit."""
    with serving(root, "--model-memory", "22MiB", "--deadline-ms", 120_000) as started:
        yield started


def states(server):
    return {model["name"]: model for model in server.http.get("/status").json()["models"]}


def value(server, name):
    return server.infer(name, x=X)["y"].item()


def test_every_model_is_listed_and_ready_and_none_is_loaded(server):
    assert server.http.get("/v2/models/m0/ready").status_code == 200
    assert "m4" in server.http.get("/v1/models").json()["models"]
    assert {row["state"] for row in server.http.post("/v2/repository/index").json()} == {"READY"}
    assert {model["state"] for model in states(server).values()} == {"standby"}


def test_a_request_waits_for_its_model_no_longer_than_its_deadline(server):
    options = {"json": infer_body(x=X), "headers": {"X-Deadline-Ms": "1"}}
    assert server.http.post("/v2/models/m0/infer", **options).status_code == 504
    wait_until(lambda: states(server)["m0"]["state"] == "ready")


def test_metadata_a_pipeline_and_a_version_each_have_their_model_loaded(server):
    assert server.http.get("/v2/models/m1").json()["inputs"][0]["datatype"] == "INT64"
    reply = server.http.post("/v1/models/caller:predict", json={"instances": [{"name": "m2"}]})
    assert reply.json() == {"predictions": [2]}
    body = infer_body(x=np.ones((1, 4), "f4"))
    reply = server.http.post("/v2/models/versions/versions/2/infer", json=body)
    assert outputs_of(reply)["y"][0, 0] == 2


async def test_models_that_take_turns_in_memory_give_their_own_answers(server):
    async def ask(client, number):
        for _ in range(15):
            reply = await client.post(f"/v2/models/m{number}/infer", json=infer_body(x=X))
            assert outputs_of(reply)["y"].item() == number

    async with server.async_client() as client:
        await asyncio.gather(*(ask(client, number % 5) for number in range(10)))
    assert metric(server, "ortserve_model_evictions_total") >= 3
    assert 16 * MIB <= metric(server, "ortserve_worker_model_bytes") <= 22 * MIB
    assert server.log().count("m3 version 1 is loaded") == 1


def test_evictions_give_the_memory_back_and_spare_the_model_that_is_asked_for_most(server):
    (worker,) = server.children("workers")
    for _ in range(200):
        value(server, "m0")
    before, loads = worker.memory_info().rss, None
    for turn in range(24):
        assert (value(server, f"m{1 + turn % 4}"), value(server, "m0")) == (1 + turn % 4, 0)
        if turn == 11:
            loads = metric(server, "ortserve_model_load_seconds_count", model="m0")
    assert metric(server, "ortserve_model_load_seconds_count", model="m0") == loads
    assert worker.memory_info().rss < before + 40 * MIB


def test_a_file_that_changed_while_its_model_was_evicted_is_studied_afresh(server, root):
    assert states(server)["m1"]["state"] == "standby"
    put(root / "m1/model.onnx", lookup_table(11))
    assert value(server, "m1") == 11
    assert server.log().count("m1 version 1 is loaded") == 2


@pytest.mark.parametrize(
    ("name", "reason"), [("corrupt", "not an ONNX model"), ("huge", "--model-memory is 22 MiB")]
)
def test_a_model_that_cannot_load_fails_alone_until_it_is_mended(server, root, name, reason):
    for _ in range(2):
        reply = server.http.post(f"/v2/models/{name}/infer", json=infer_body(x=X))
        assert (reply.status_code, reason in reply.json()["error"]) == (503, True)
    assert metric(server, "ortserve_model_load_failures_total", model=name) == 1
    assert states(server)[name]["state"] == "failed"
    assert (value(server, "m0"), server.is_ready()) == (0, True)
    put(root / name / "model.onnx", scale(7))
    wait_until(lambda: states(server)[name]["state"] == "standby")
    assert server.infer(name, x=np.ones((1, 4), "f4"))["y"][0, 0] == 7


def test_a_broken_canary_fails_alone_and_a_sound_one_never_gets_all_the_traffic(server, root):
    def shares():
        rows = (m for m in server.http.get("/status").json()["models"] if m["name"] == "canary")
        return {row["version"]: (row["state"], row["traffic"]) for row in rows}

    assert {factor(server, "canary") for _ in range(20)} == {1}
    assert shares() == {"1": ("ready", 1), "2": ("failed", None)}
    put(root / "canary/2/model.onnx", scale(2))
    wait_until(lambda: shares() == {"1": ("ready", 0.9), "2": ("ready", 0.1)})
    reply = server.http.post("/v2/models/main/infer", json=infer_body(x=np.ones((1, 4), "f4")))
    assert (reply.status_code, "version 1" in reply.text) == (503, True)


def test_a_version_with_no_share_does_not_stand_in_for_one_that_is_lost(server, root):
    shutil.rmtree(root / "versions/1")
    kill(server.children("workers")[0])
    body = infer_body(x=np.ones((1, 4), "f4"))
    assert server.http.post("/v2/models/versions/versions/2/infer", json=body).status_code == 200
    reply = server.http.post("/v2/models/versions/infer", json=body)
    assert (reply.status_code, "traffic names version 1" in reply.text) == (503, True)


def test_a_new_worker_loads_only_what_is_asked_for(server):
    server.children("workers")[0].kill()
    assert value(server, "m2") == 2
    assert [name for name, model in states(server).items() if model["workers"]] == ["m2"]
    assert "Traceback" not in server.log()


def test_a_worker_that_fills_up_keeps_none_of_the_copies_that_loading_makes(tmp_path):
    def beyond_its_models():
        return worker.memory_info().rss - metric(server, "ortserve_worker_model_bytes")

    write_fleet(tmp_path, 4, megabytes=16)
    with serving(tmp_path, "--model-memory", "1GiB") as server:
        (worker,) = server.children("workers")
        before = beyond_its_models()
        for number in range(4):
            server.infer(f"m{number}", x=np.ones((1, 256), "f4"))
        wait_until(lambda: beyond_its_models() < before + 30 * MIB, 10)


def test_a_kv_cache_and_a_tokenizer_count_and_the_tokenizer_goes_when_it_is_in_the_way(tmp_path):
    for name, padding in (("llama", MIB // 2), ("gpt2", 2 * MIB)):
        with (unpack(name, tmp_path) / "tokenizer.json").open("a") as file:
            file.write(" " * padding)
    save(lookup_table(7, 28), tmp_path / "table/model.onnx")
    with serving(tmp_path, "--model-memory", "32MiB", "--deadline-ms", 120_000) as server:

        def write_with(name):
            body = {"model": name, "prompt": "a", "max_tokens": 4, "temperature": 0}
            return server.http.post("/v1/completions", json=body)

        refusal = write_with("gpt2").json()["error"]["message"]
        assert "for its KV cache" in refusal and "for its tokenizers" in refusal
        text = write_with("llama").json()["choices"][0]["text"]
        assert metric(server, "ortserve_worker_model_bytes") > 10 * MIB
        assert value(server, "table") == 7
        assert write_with("llama").json()["choices"][0]["text"] == text
        # After a mere eviction, no ingress would have read its tokenizer again.
        assert server.log().count("llama version 1 is loaded") == 2
