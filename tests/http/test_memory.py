"""`--memory` holds whatever form the values come in, and gives way to the process's limits."""

import json
import re
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from ortserve.app.errors import UserError
from ortserve.app.machine.limits import arena_size
from ortserve.app.settings import GIB, MIB, Settings
from ortserve.workers.ipc.cgroups import memory_limit
from tests.graphs import build, node, save, scale, tensor
from tests.serving import serving, wait_until

SHARE = 32 * MIB


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    for name, datatype in (("numbers", "INT64"), ("strings", "BYTES"), ("flags", "BOOL")):
        x, y = (tensor(port, datatype, ["rows"]) for port in "xy")
        save(build([node("Identity", ["x"], ["y"])], [x], [y]), folder / f"{name}.onnx")
    with serving(*folder.iterdir(), "--memory", "32MiB") as server:
        yield server


def in_json(datatype, count, value):
    head = b'{"inputs":[{"name":"x","datatype":"%s","shape":[%d],"data":[' % (datatype, count)
    return {"content": head + b",".join([value] * count) + b"]}]}"}


def in_binary(datatype, count, data):
    x = {"name": "x", "datatype": datatype, "shape": [count]}
    head = json.dumps({"inputs": [x | {"parameters": {"binary_data_size": len(data)}}]}).encode()
    return {"content": head + data, "headers": {"Inference-Header-Content-Length": str(len(head))}}


def listed(key, count, value):
    return {"content": b'{"%s":[%s]}' % (key, b",".join([value] * count))}


def watch_growth(server):
    process = Path("/proc", str(server.children("app.ingress")[0].pid))

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) * 1024

    (process / "clear_refs").write_text("5")
    before = peak()
    return lambda: peak() - before


@pytest.mark.parametrize(
    ("path", "make", "status"),
    [
        ("/v2/models/numbers/infer", lambda: in_json(b"INT64", 8_000_000, b"0"), 413),
        ("/v1/models/numbers:predict", lambda: listed(b"instances", 8_000_000, b"0"), 413),
        ("/v2/models/strings/infer", lambda: in_json(b"BYTES", 2_000_000, b'"ab"'), 413),
        ("/v2/models/strings/infer", lambda: in_binary("BYTES", 10**6, bytes(4 * 10**6)), 413),
        ("/v2/models/strings/infer", lambda: in_binary("BYTES", 1, b"\2\0\0\0ab" * 10**6), 400),
        ("/v2/models/flags/infer", lambda: in_binary("BOOL", 8 * MIB, bytes(8 * MIB)), 413),
        ("/v1/embeddings", lambda: listed(b"input", 3_000_000, b"[]"), 413),
    ],
    ids=["numbers", "rows", "strings", "binary strings", "miscounted", "reply", "objects"],
)
def test_what_would_outgrow_the_share_is_refused_before_it_is_made(server, path, make, status):
    growth = watch_growth(server)
    response = server.http.post(path, **make())
    assert response.status_code == status, response.text[:200]
    assert ("--memory" if status == 413 else "more elements than its shape") in response.text
    assert growth() < SHARE
    assert server.http.get("/status").json()["ingresses"][0]["bytes_held"] == 0


def test_requests_that_each_fit_are_not_all_read_at_once(server):
    growth, request = watch_growth(server), in_json(b"INT64", 800_000, b"7")
    with ThreadPoolExecutor(12) as pool:
        post = server.http.post
        replies = list(pool.map(lambda _: post("/v2/models/numbers/infer", **request), range(12)))
    assert {reply.status_code for reply in replies} <= {200, 429}
    assert growth() < 2 * SHARE
    alone = server.http.post("/v2/models/numbers/infer", **request)
    assert alone.json()["outputs"][0]["data"] == [7] * 800_000


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/app", {"pod/memory.max": GIB, "pod/app/memory.max": "max"}),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": GIB}),
    ],
)
def test_the_default_is_a_quarter_of_a_small_container(monkeypatch, tmp_path, membership, files):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **named}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr("ortserve.app.machine.limits.memory_limit", lambda: memory_limit(tmp_path))
    assert arena_size(Settings(), 2) == GIB // 8
    assert arena_size(Settings(memory=GIB), 2) == GIB // 2


def test_the_default_gives_way_to_ulimit(tmp_path):
    limited = ["bash", "-c", 'ulimit -v 3145728 -f 262144; exec "$@"', "-"]
    with serving(save(scale(2), tmp_path / "m.onnx"), prefix=limited) as server:
        assert server.infer("m", x=np.ones((1, 4), "f4"))["y"].tolist() == [[2] * 4]
        assert "ulimit -f (256 MiB) lowers the memory" in server.log()


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (resource.RLIMIT_AS, "ulimit -v (2 GiB) leaves room for 1 GiB"),
        (resource.RLIMIT_FSIZE, "ulimit -f (2 GiB) leaves room for 4 GiB"),
    ],
)
def test_a_stated_memory_that_ulimit_forbids_is_one_message(monkeypatch, kind, words):
    limits = {kind: 2 * GIB}
    monkeypatch.setattr(resource, "getrlimit", lambda k: (limits.get(k, -1), -1))
    assert arena_size(Settings(memory=GIB), 2) == GIB // 2
    with pytest.raises(UserError, match=re.escape(f"--memory is 8 GiB, and {words}")):
        arena_size(Settings(memory=8 * GIB), 2)


def test_an_idle_server_gives_back_the_pages_of_a_large_request(server):
    status = Path("/proc", str(server.children("app.ingress")[0].pid), "status")
    request = in_binary("INT64", MIB, bytes(8 * MIB))
    assert server.http.post("/v2/models/numbers/infer", **request).status_code == 200
    wait_until(lambda: int(re.search(r"RssShmem:\s*(\d+)", status.read_text())[1]) <= 4096)
