import asyncio
import json
import re

import numpy as np
import pytest

from app.bench.generator import NO_REPLY, Load, Measurement, http_request
from app.bench.inputs import read_bodies
from app.errors import UserError
from tests.graphs import save, scale
from tests.serving import infer_body, ortserve, serving
from tests.traps import metric

QUICK = ("--seconds", 0.3, "--connections", 4)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(scale(3), tmp_path_factory.mktemp("bench") / "triple.onnx")


@pytest.fixture(scope="module")
def server(model):
    with serving(model) as server:
        yield server


def test_a_model_is_served_measured_and_compared_with_bare(model):
    result = ortserve("bench", model, "--device", "cpu", "--workers", 1, "--rows", 2, *QUICK)
    assert result.returncode == 0, result.stderr
    lines = dict(re.split(r"  +", line, maxsplit=1) for line in result.stdout.splitlines())
    assert lines["Request"] == "'x' [2, 4], as binary tensors"
    assert "got" not in lines["Throughput"] + lines["Latency"]
    assert re.match(r"decode .*, queue .*, run .*, encode ", lines["Time by stage"])
    assert lines["Ceiling"].endswith("/s of bare ONNX Runtime")
    assert lines["Bottleneck"].endswith(".")


def test_a_running_server_gets_the_bodies_of_a_file(server, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"instances": [[1, 2, 3, 4]]}\n' * 2)
    arguments = ("--input", tmp_path / "rows.jsonl", "--route", "/v1/models/triple:predict")
    result = ortserve("bench", server.url, *arguments, *QUICK)
    assert result.returncode == 0, result.stderr
    assert metric(server, "ortserve_requests_total", outcome="ok") > 4
    assert metric(server, "ortserve_requests_total", outcome="invalid") == 0


def test_inputs_that_the_model_refuses_are_not_timed(server, tmp_path):
    np.savez(tmp_path / "in.npz", x=np.ones((1, 5), "f4"))
    result = ortserve("bench", server.url, "--input", tmp_path / "in.npz", *QUICK)
    assert result.returncode == 1
    assert "got 400" in result.stderr and "Throughput" not in result.stdout


def test_bodies_are_read_as_people_save_them(tmp_path):
    path = tmp_path / "bodies.json"
    path.write_bytes('\ufeff{\r\n "a": "é"\r\n}\r\n\r\n{"a": 2}\r\n'.encode())
    assert [json.loads(body) for body in read_bodies(path)] == [{"a": "é"}, {"a": 2}]
    path.write_text('{"a": 1}\n{"a": }')
    with pytest.raises(UserError, match="line 2"):
        read_bodies(path)


async def test_a_stalled_server_holds_no_arrival_back(server):
    url = f"{server.url}/v2/models/triple/infer"
    request = http_request(url, json.dumps(infer_body(x=np.ones((1, 4), "f4"))).encode(), {})
    (worker,) = server.children("workers")
    worker.suspend()
    asyncio.get_running_loop().call_later(1, worker.resume)
    measured = await Load(url, [request]).open_loop(rate=100, seconds=0.5)
    assert measured.statuses[200] == len(measured.delays) > 30
    assert not measured.statuses[NO_REPLY]
    first_due = min(due for _, due, _ in measured.answers)
    assert all(due + took - first_due > 0.5 for _, due, took in measured.answers)


def test_the_generator_knows_when_it_is_the_limit():
    answers = [(0, 0.0, 0.002)]
    assert not Measurement(answers=answers, delays=[0.0], cpu_share=0.4).generator_is_the_limit()
    assert Measurement(answers=answers, cpu_share=0.95).generator_is_the_limit()
    assert Measurement(answers=answers, delays=[0.05]).generator_is_the_limit()
