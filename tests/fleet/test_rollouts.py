"""Shares of traffic, pins, and the state of a model whose reload failed."""

import asyncio
import json
from collections import Counter

import numpy as np
import pytest

from ortserve.app.errors import UserError
from tests.graphs import scale
from tests.models.layouts import entries, triton_model, write
from tests.models.test_reloading import (
    ONES,
    add_version,
    control,
    factor,
    is_served,
    load,
    put,
    under_load,
)
from tests.serving import infer_body, ortserve, outputs_of, serving, wait_until
from tests.traps import metric, until

CALLER = """
import asyncio
from pathlib import Path

import numpy as np

async def predict(models, version: int, until: str = "") -> float:
    model = models["split", version]
    while until and not Path(until).exists():
        Path(f"{until}.waiting").touch()
        await asyncio.sleep(0.01)
    return float((await model(x=np.ones((1, 4), "f4")))["y"][0, 0])
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rollouts")
    write(
        triton_model(folder / "split", versions=(1, 2, 3)),
        {"model.yaml": "traffic: {1: 80, 2: 20}"},
    )
    triton_model(folder / "pinned", versions=(1, 2))
    triton_model(folder / "fragile", versions=(3,))
    write(folder, {"caller/pipeline.py": CALLER})
    return folder


@pytest.fixture(scope="module")
def server(root):
    with serving(root, "--watch", "--allow-model-control", "--http-workers", 2) as started:
        yield started


def rows(server, name):
    models = server.http.get("/status").json()["models"]
    return {model["version"]: model for model in models if model["name"] == name}


async def test_requests_that_name_no_version_are_shared_as_stated(server):
    async def ask(client):
        for _ in range(250):
            reply = await client.post("/v2/models/split/infer", json=infer_body(x=ONES))
            version = reply.headers["x-model-version"]
            assert (
                outputs_of(reply)["y"][0, 0] == int(version) == int(reply.json()["model_version"])
            )
            seen[version] += 1

    seen = Counter()
    async with server.async_client() as client:
        await asyncio.gather(*(ask(client) for _ in range(8)))
    assert seen.keys() == {"1", "2"} and abs(seen["2"] - 400) <= 6
    for version, share in (("1", 0.8), ("2", 0.2)):
        labels = {"model": "split", "version": version}
        assert metric(server, "ortserve_version_requests_total", **labels) == seen[version]
        assert metric(server, "ortserve_version_traffic_ratio", **labels) == share
        assert rows(server, "split")[version]["traffic"] == share


def test_a_header_or_a_pipeline_names_a_version(server):
    def ask(version):
        options = {"json": {"instances": [[1] * 4]}, "headers": {"X-Model-Version": version}}
        return server.http.post("/v1/models/split:predict", **options)

    def call(version):
        body = {"instances": [{"version": version}] * 6}
        return server.http.post("/v1/models/caller:predict", json=body).json()

    assert {ask("2").json()["predictions"][0][0] for _ in range(6)} == {2}
    assert ask("3").json() == {"error": "model 'split' has no version '3': it has 1, 2"}
    for header, status in (("1", 200), ("2", 400)):
        options = {"json": infer_body(x=ONES), "headers": {"X-Model-Version": header}}
        reply = server.http.post("/v2/models/split/versions/1/infer", **options)
        assert reply.status_code == status
    assert reply.json()["error"] == "the request names version '1', and X-Model-Version names '2'"
    assert [call(1), call(2)] == [{"predictions": [1] * 6}, {"predictions": [2] * 6}]
    assert "has no version '3': it has 1, 2" in call(3)["error"]


def test_a_bulk_run_takes_all_its_answers_from_one_version(server, tmp_path):
    np.save(tmp_path / "in.npy", np.ones((200, 4), "f4"))
    before = metric(server, "ortserve_version_requests_total", model="split", version="2")
    done = ortserve(
        "predict",
        "split",
        "--input",
        tmp_path / "in.npy",
        "--output",
        tmp_path / "out.npy",
        "--url",
        server.url,
    )
    assert done.returncode == 0, done.stderr
    assert np.unique(np.load(tmp_path / "out.npy")).tolist() == [1]
    assert metric(server, "ortserve_version_requests_total", model="split", version="2") == before


def test_changing_the_shares_under_load_fails_no_request_and_reloads_no_version(server, root):
    loads = metric(server, "ortserve_model_load_seconds_count", model="split")
    with under_load(server, "split") as seen:
        for shares in ("{1: 20, 2: 80}", "{1: 100, 2: 0}", "{1: 0, 2: 100}"):
            put(root / "split/model.yaml", f"traffic: {shares}")
            load(server, "split")
        assert {factor(server, "split") for _ in range(10)} == {2}
        assert metric(server, "ortserve_model_load_seconds_count", model="split") == loads
        put(root / "split/model.yaml", "traffic: {1: 0, 3: 1}")
        wait_until(lambda: rows(server, "split").keys() == {"1", "3"})
        wait_until(lambda: factor(server, "split") == 3)
    assert all(version == value for answers in seen for version, value in answers)


async def test_a_reload_waits_for_the_requests_that_use_its_model_and_for_no_others(
    server, root, tmp_path
):
    async with server.async_client() as client:
        body = {"instances": [{"version": 1, "until": str(tmp_path / "go")}]}
        long = asyncio.ensure_future(client.post("/v1/models/caller:predict", json=body))
        await until((tmp_path / "go.waiting").exists)
        assert (await client.post("/v2/repository/models/fragile/load")).status_code == 200
        put(root / "split/model.yaml", "traffic: {3: 1}")
        retiring = asyncio.ensure_future(client.post("/v2/repository/models/split/load"))
        await until(lambda: rows(server, "split").keys() == {"3"})
        assert not retiring.done()
        (tmp_path / "go").touch()
        assert (await long).json() == {"predictions": [1]}
        assert (await retiring).status_code == 200


def test_a_pinned_version_outlasts_watching(server, root, tmp_path):
    load(server, "pinned", config=json.dumps({"version_policy": {"specific": {"versions": [1]}}}))
    add_version(root / "pinned", 3, scale(3))
    wait_until(lambda: "pinned has changed, and stays pinned" in server.log())
    wait_until(lambda: server.log().count("pinned version 1 is loaded") == 2)
    assert (factor(server, "pinned"), rows(server, "pinned")["1"]["pinned"]) == (1, True)
    (root / "pinned").rename(tmp_path / "away")
    wait_until(lambda: not is_served(server, "pinned"))
    (tmp_path / "away").rename(root / "pinned")
    wait_until(lambda: is_served(server, "pinned"))
    assert factor(server, "pinned") == 1
    load(server, "pinned")
    assert (factor(server, "pinned"), rows(server, "pinned")["3"]["pinned"]) == (3, False)


def test_a_version_that_cannot_load_is_listed_with_its_reason(server, root):
    add_version(root / "fragile", 4, b"not a model")
    assert control(server, "fragile").status_code == 400
    index = server.http.post("/v2/repository/index").json()
    three, four = (row for row in index if row["name"] == "fragile")
    assert three == {"name": "fragile", "version": "3", "state": "READY"}
    assert (four["version"], four["state"]) == ("4", "UNAVAILABLE")
    assert "not an ONNX model" in four["reason"] and str(root) not in four["reason"]
    assert {v: row["state"] for v, row in rows(server, "fragile").items()} == {
        "3": "ready",
        "4": "failed",
    }
    assert (factor(server, "fragile"), metric(server, "ortserve_model_failed")) == (3, 1)


@pytest.mark.parametrize(
    "text", ["traffic: {1: 3, 2: 1}", "traffic:\r\n  '1': 0.75\r\n  \"2\": 0.25\r\n  # 3: 1\r\n"]
)
def test_shares_are_weights_however_they_are_written(tmp_path, text):
    folder = triton_model(tmp_path / "net", "version_policy { latest {} }", versions=(1, 2, 3))
    found = entries(write(folder, {"model.yaml": text}))
    assert [(each.version, each.traffic) for each in found] == [("1", 0.75), ("2", 0.25)]


@pytest.mark.parametrize(
    ("traffic", "words"),
    [
        ("{1: 80, 7: 20}", "names version 7, and the folder has 1, 2"),
        ("{1: 0}", "a share above 0"),
        ("{v1: 80}", "each version's number and its share"),
        ("{1: 80%, 2: 20%}", "should be a valid number, but is '80%'"),
        ("{1: -1, 2: 2}", "greater than or equal to 0"),
        ("{1: .nan}", "traffic.1 should be"),
        ("[80, 20]", "should hold keys and values"),
    ],
)
def test_bad_shares_are_refused_with_the_cause(tmp_path, traffic, words):
    folder = triton_model(tmp_path / "net", versions=(1, 2))
    with pytest.raises(UserError, match=words):
        entries(write(folder, {"model.yaml": f"traffic: {traffic}"}))


def test_a_folder_without_versions_has_no_traffic_to_share(tmp_path):
    with pytest.raises(UserError, match="this folder has none"):
        entries(write(tmp_path, {"model.onnx": scale(1), "model.yaml": "traffic: {1: 100}"}))
