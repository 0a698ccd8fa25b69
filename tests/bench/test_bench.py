import asyncio
import json
import re
import time

import numpy as np
import pytest

from ortserve.app.bench.generator import NO_REPLY, LoadPattern, Measurement, http_request
from ortserve.app.bench.inputs import from_signature, read_bodies
from ortserve.app.bench.run import bottleneck, percentiles
from ortserve.app.errors import UserError
from tests.graphs import save, scale
from tests.serving import infer_body, ortserve, serving, wait_until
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


@pytest.mark.parametrize("path", ["", "/v1/models/triple/versions/1:predict"])
def test_a_running_server_gets_the_bodies_of_a_file(server, tmp_path, path):
    (tmp_path / "rows.jsonl").write_text('{"instances": [[1, 2, 3, 4]]}\n' * 2)
    before = metric(server, "ortserve_requests_total", outcome="ok")
    result = ortserve("bench", server.url + path, "--input", tmp_path / "rows.jsonl", *QUICK)
    assert result.returncode == 0, result.stderr
    assert metric(server, "ortserve_requests_total", outcome="ok") > before + 4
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
    running = asyncio.create_task(LoadPattern(url, [request]).open_loop(rate=100, seconds=0.5))
    try:
        await asyncio.to_thread(wait_until, lambda: metric(server, "ortserve_queue_depth") >= 20)
        resumed = time.monotonic()
    finally:
        worker.resume()
    measured = await running
    assert measured.statuses[200] == len(measured.delays) > 30
    assert not measured.statuses[NO_REPLY]
    assert sum(due < resumed for _, due, _ in measured.answers) >= 20
    assert all(due + took > resumed for _, due, took in measured.answers)


@pytest.mark.parametrize(
    ("path", "arguments", "complaint"),
    [
        ("/v2/models/triple", ("--rows", 10**11), "Lower --rows"),
        ("", ("--route", "/v1/embeddings"), "Give a file of JSON bodies"),
        ("", ("--rate", "inf"), "must be finite"),
        ("", ("--api-key", "clé"), "ASCII"),
    ],
)
def test_mistakes_are_named(server, path, arguments, complaint):
    result = ortserve("bench", server.url + path, *arguments)
    assert complaint in result.stderr and "Traceback" not in result.stderr


def test_an_optional_input_keeps_the_value_that_the_model_has():
    x = {"name": "x", "datatype": "FP32", "shape": [-1, 2]}
    assert list(from_signature([x, x | {"name": "weights", "optional": True}], 1, 1)) == ["x"]


def test_the_timed_request_has_the_query_and_the_escapes_of_the_checked_one():
    assert http_request("http://a:1/b c?d=1", b"", {}).startswith(b"POST /b%20c?d=1 HTTP/1.1\r\n")


def test_percentiles_need_enough_answers():
    assert percentiles(Measurement()) == "no answers"
    few = Measurement(answers=[(0, 0.0, ms / 1e3) for ms in range(11)])
    assert percentiles(few) == "p50 5.00, p90 9.00 ms over 11 answers"


def test_a_machine_with_no_idle_core_is_not_said_to_need_more_clients():
    full = Measurement(answers=[(0, 0.0, 0.002)], cpu_share=0.3)
    status = {"bottleneck": {"name": "too few clients", "explanation": "Room.", "advice": "More."}}
    assert bottleneck(full, status, crowded=False) == "Room. More."
    assert "cores are all busy, and the generator takes 30%" in bottleneck(full, status, True)
    status["bottleneck"]["name"] = "device"
    assert bottleneck(full, status, crowded=True) == "Room. More."


def test_the_generator_knows_when_it_is_the_limit():
    answers = [(0, 0.0, 0.002)]
    assert not Measurement(answers=answers, delays=[0.0], cpu_share=0.4).generator_is_the_limit()
    assert Measurement(answers=answers, cpu_share=0.95).generator_is_the_limit()
    assert Measurement(answers=answers, delays=[0.05]).generator_is_the_limit()
