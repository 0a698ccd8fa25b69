"""Models change under a running server, and no request fails."""

import contextlib
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.graphs import build, constant, node, save, scale, tensor
from tests.models.layouts import triton_model, write
from tests.serving import infer_body, outputs_of, serving, wait_until

ONES = np.ones((1, 4), np.float32)
MEGABYTE = 1 << 20


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reloading")
    triton_model(folder / "outside", versions=[666])
    for repository in ("controlled", "watched"):
        for name in ("versions", "replaced", "fragile", "configured"):
            triton_model(folder / repository / name)
    save(scale(1), folder / "single.onnx")
    return folder


@pytest.fixture(scope="module")
def controlled(root):
    with serving(root / "controlled", "--allow-model-control", "--workers", 2) as server:
        yield server


@pytest.fixture(scope="module")
def watched(root):
    with serving(root / "watched", root / "single.onnx", "--watch") as server:
        yield server


def control(server, name, action="load", **parameters):
    body = {"parameters": parameters}
    return server.http.post(f"/v2/repository/models/{name}/{action}", json=body)


def load(server, name, **parameters):
    response = control(server, name, **parameters)
    assert response.status_code == 200, response.text


def factor(server, name):
    return server.infer(name, x=ONES)["y"][0, 0]


def is_served(server, name):
    return server.http.get(f"/v2/models/{name}/ready").status_code == 200


def put(path, content):
    """Whole or not at all, as a careful deployment does."""
    write(path.parent, {".new": content})
    os.replace(path.with_name(".new"), path)


def add_version(folder, version, model):
    write(folder, {".new/model.onnx": model})
    (folder / ".new").rename(folder / str(version))


@contextlib.contextmanager
def under_load(server, name, x=ONES):
    """Yields each client's answers, as (version, first value). Any failed request raises."""
    stop = threading.Event()
    seen = [[] for _ in range(3)]

    def client(answers):
        while not stop.wait(0.005):
            response = server.http.post(f"/v2/models/{name}/infer", json=infer_body(x=x))
            value = outputs_of(response)["y"][0, 0]
            answers.append((int(response.json()["model_version"]), value))

    def each_is_answered_again():
        counts = [len(answers) for answers in seen]
        wait_until(
            lambda: (
                any(future.done() for future in clients)
                or all(len(answers) > n + 1 for answers, n in zip(seen, counts, strict=True))
            )
        )

    with ThreadPoolExecutor(len(seen)) as pool:
        clients = [pool.submit(client, answers) for answers in seen]
        try:
            each_is_answered_again()
            yield seen
            each_is_answered_again()
        finally:
            stop.set()
        for future in clients:
            future.result()


def test_new_versions_take_over_with_no_failed_request(controlled, root):
    with under_load(controlled, "versions") as seen:
        for version in range(2, 7):
            add_version(root / "controlled/versions", version, scale(version))
            load(controlled, "versions")
            assert factor(controlled, "versions") == version
    for answers in seen:
        assert answers == sorted(answers)
        assert (answers[0], answers[-1]) == ((1, 1), (6, 6))
        assert all(version == value for version, value in answers)
    index = controlled.http.post("/v2/repository/index").json()
    states = {row["version"]: row["state"] for row in index if row["name"] == "versions"}
    assert states == dict.fromkeys("12345", "UNAVAILABLE") | {"6": "READY"}


def test_a_failed_reload_leaves_the_old_model_serving(controlled, root):
    folder = root / "controlled/fragile"
    faults = [
        ("1/model.onnx", b"not a model", "not an ONNX model"),
        ("config.pbtxt", "max_batch: 4", "max_batch_size"),
        ("config.pbtxt", 'input { name: "z" }', "'z' is not in the graph"),
        ("model.yaml", "max_row: 4", "max_rows"),
    ]
    with under_load(controlled, "fragile") as seen:
        for name, content, cause in faults:
            put(folder / "1/model.onnx", scale(2))
            put(folder / name, content)
            response = control(controlled, "fragile")
            assert response.status_code == 400
            assert cause in response.json()["error"]
            assert str(root) not in response.text
            assert controlled.is_ready()
            (folder / name).unlink()
    assert {answer for answers in seen for answer in answers} == {(1, 1)}
    load(controlled, "fragile")
    assert factor(controlled, "fragile") == 2


def test_a_config_can_come_with_the_load(controlled):
    load(controlled, "configured", config=json.dumps({"max_batch_size": 2}))
    assert controlled.http.get("/v2/models/configured/config").json()["max_batch_size"] == 2
    body = infer_body(x=np.ones((3, 4), np.float32))
    assert controlled.http.post("/v2/models/configured/infer", json=body).status_code == 400


def test_load_cannot_leave_the_repository(controlled, root):
    for name in ("outside", "..%2Foutside", "%2E%2E", str(root / "outside").replace("/", "%2F")):
        assert control(controlled, name).status_code in (400, 404)
    outside = root / "outside/666/model.onnx"
    for path in (str(outside), "../../../outside/666/model.onnx"):
        for config in (
            {"default_model_filename": path},
            {"output": [{"name": "y", "label_filename": path}]},
        ):
            response = control(controlled, "configured", config=json.dumps(config))
            assert response.status_code == 400
            assert "inside the model's folder" in response.json()["error"]
    assert factor(controlled, "configured") == 1


def lookup(size):
    """Large, and quick to run."""
    return build(
        [node("Gather", ["table", "x"], ["y"])],
        [tensor("x", "INT64", ["batch", 1])],
        [tensor("y", "FP32", ["batch", 1])],
        [constant("table", np.ones(size // 4, np.float32))],
    )


def test_memory_is_level_over_reloads_and_freed_by_unloading(controlled, root):
    def held():
        return max(worker.memory_info().rss for worker in controlled.children("workers")) / MEGABYTE

    path = root / "controlled/large/1/model.onnx"
    x = np.ones((1, 1), np.int64)
    sizes = []
    put(path, lookup(50 * MEGABYTE))
    load(controlled, "large")
    with under_load(controlled, "large", x):
        for _ in range(4):
            path.touch()
            load(controlled, "large")
            sizes.append(held())
    weights = path.stat().st_size / MEGABYTE
    wait_until(lambda: held() < sizes[1] + weights / 2, 20)
    loaded = held()
    assert control(controlled, "large", "unload").status_code == 200
    wait_until(lambda: held() < loaded - 0.8 * weights, 20)
    assert controlled.http.post("/v2/models/large/infer", json=infer_body(x=x)).status_code == 404


def test_watching_picks_up_versions_and_replaced_files(watched, root):
    with under_load(watched, "versions") as first, under_load(watched, "single") as second:
        add_version(root / "watched/versions", 2, scale(2))
        put(root / "single.onnx", scale(5))
        wait_until(lambda: (factor(watched, "versions"), factor(watched, "single")) == (2, 5))
    assert all(set(answers) == {(1, 1), (2, 2)} for answers in first)
    assert all(set(answers) == {(1, 1), (1, 5)} for answers in second)


def test_watching_survives_a_broken_file_and_takes_its_repair(watched, root):
    folder = root / "watched/fragile"
    with under_load(watched, "fragile") as seen:
        put(folder / "config.pbtxt", "max_btch_size: 4")
        wait_until(lambda: "max_btch_size" in watched.log())
        assert watched.is_ready()
        put(folder / "1/model.onnx", scale(3))
        put(folder / "config.pbtxt", "max_batch_size: 4")
        wait_until(lambda: factor(watched, "fragile") == 3)
    assert all(set(answers) == {(1, 1), (1, 3)} for answers in seen)


def test_watching_adds_and_removes_models(watched, root):
    triton_model(root / "watched/.arriving", versions=[4]).rename(root / "watched/arrived")
    shutil.rmtree(root / "watched/replaced")
    wait_until(lambda: is_served(watched, "arrived") and not is_served(watched, "replaced"))
    assert factor(watched, "arrived") == 4
