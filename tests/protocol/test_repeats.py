"""A request of a known form takes a shorter way, and must not be able to tell."""

import asyncio
import http.client
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.bench.inputs import encode
from app.inference.model import Model
from app.models.entry import ModelEntry, ServedModel, Signature
from app.protocol.exchange import Reply
from app.protocol.repeats import Answered, remember
from tests import traps
from tests.graphs import build, constant, node, save, tensor
from tests.serving import infer_body, outputs_of, serving, wait_until
from tests.traps import assert_right, metric, post
from workers.findings import Findings, TensorSpec
from workers.recipe import Recipe

MIXED = build(
    [
        node("Gather", ["table", "ids"], ["100%"]),
        node("Mul", ["x", "gain"], ["y"]),
        node("Neg", ["small"], ["z"]),
    ],
    [
        tensor("ids", "INT64", ["n", 2]),
        tensor("x", "FP32", ["n", 2]),
        tensor("gain", "FP32", []),
        tensor("small", "INT8", ["n"]),
    ],
    [tensor("100%", "FP32", ["n", 2]), tensor("y", "FP32", ["n", 2]), tensor("z", "INT8", ["n"])],
    [constant("table", [10, 20, 30])],
)
# As wide as its input, as it declares, until a value passes 1000.
SHRINKING = build(
    [node("Less", ["x", "limit"], ["keep"]), node("Compress", ["x", "keep"], ["y"])],
    [tensor("x", "FP32", [2])],
    [tensor("y", "FP32", [2])],
    [constant("limit", 1000)],
)
# ONNX Runtime raises for a divisor of 0, and the lowest integer over -1 is a hardware fault.
DIVIDING = build(
    [node("Div", ["x", "divisor"], ["y"])],
    [tensor("x", "INT64", ["n"]), tensor("divisor", "INT64", ["n"])],
    [tensor("y", "INT64", ["n"])],
)
BODY = (
    '{"inputs": [{"name": "ids", "datatype": "INT64", "shape": [1, 2], "data": [%s]}, '
    '{"data":[%s], "name": "x", "datatype": "FP32", "shape": [1, 2]}, '
    '{"name": "gain", "datatype": "FP32", "shape": [], "data": [%s]}, '
    '{"name": "small", "datatype": "INT8", "shape": [1], "data": [%s]}]}'
)
PATH = "/v2/models/mixed/infer"
# Such a header, which changes nothing, sends a request the full way.
FULL_WAY = {"Content-Encoding": "identity"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("repeats")
    models = save(MIXED, root / "mixed.onnx"), save(SHRINKING, root / "shrinking.onnx")
    with serving(*models, traps.write_trap(root)) as server:
        for _ in range(3):
            assert server.http.post(PATH, content=BODY % ("0, 1", "1, 2", 3, 4)).status_code == 200
            assert_right(post(server.http, 1), 1)
        yield server


def bytes_held(server):
    return server.http.get("/status").json()["ingresses"][0]["bytes_held"]


def assert_same_both_ways(server, body, headers=(), path=PATH):
    short = server.http.post(path, content=body, headers=dict(headers))
    full = server.http.post(path, content=body, headers=dict(headers) | FULL_WAY)
    assert (short.status_code, short.content) == (full.status_code, full.content)
    del short.headers["x-request-id"], full.headers["x-request-id"]
    assert short.headers == full.headers
    return short


ODD = [
    "NaN",
    "1e39",
    "300",
    "1.5",
    "true",
    "null",
    '"1"',
    "[1]",
    "",
    "1,",
    "-0",
    "3",
    "/**/1",
    "1]",
]
VALUE = st.one_of(*[st.integers(-3, 2).map(str)] * 9, st.sampled_from(ODD))
NUMBER = st.one_of(VALUE, st.floats(-1e38, 1e38).map(repr))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(ids=st.tuples(VALUE, VALUE), x=st.tuples(NUMBER, NUMBER), gain=NUMBER, small=VALUE)
def test_any_values_get_the_same_reply_both_ways(server, ids, x, gain, small):
    assert_same_both_ways(server, BODY % (",".join(ids), ",".join(x), gain, small))


def test_binary_requests_get_the_same_reply_both_ways(server):
    for n in range(6):
        inputs = {
            "ids": np.array([[0, n]]),
            "x": np.array([[n, np.nan]], "f4"),
            "gain": np.array(n, "f4"),
            "small": np.array([n], "i1"),
        }
        body, headers = encode(inputs, binary=True)
        assert assert_same_both_ways(server, body, headers).status_code == (200 if n < 3 else 400)
        assert assert_same_both_ways(server, body + b"\0", headers).status_code == 400


async def test_shared_inputs_still_keep_batches_apart(server):
    async with server.async_client() as client:
        bodies = [BODY % ("0, 1", f"{n}, 1", n % 3, 0) for n in range(40)]
        replies = await asyncio.gather(*(client.post(PATH, content=body) for body in bodies))
    assert [r.json()["outputs"][1]["data"] for r in replies] == [
        [n * (n % 3), n % 3] for n in range(40)
    ]


def test_many_pipelined_requests_are_answered_in_order(server):
    def request(n):
        # Every hundredth has an index out of range, and so takes the full way.
        body = (BODY % ("0, 1" if n % 100 else "0, 9", f"{n}, 1", 2, 0)).encode()
        return b"POST %s HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (
            PATH.encode(),
            len(body),
            body,
        )

    with (
        socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection,
        connection.makefile("rb") as stream,
    ):
        connection.sendall(b"".join(map(request, range(300))))
        for n in range(300):
            status = int(stream.readline().split()[1])
            body = stream.read(int(http.client.parse_headers(stream)["content-length"]))
            assert status == (200 if n % 100 else 400)
            assert status == 400 or json.loads(body)["outputs"][1]["data"] == [2 * n, 2]


def test_outputs_whose_shape_turns_out_to_follow_the_data_are_right(server):
    for second in (1, 2, 3, 4, 5000, 6):
        answer = server.infer("shrinking", x=np.array([7, second], "f4"))["y"]
        assert answer.tolist() == ([7, second] if second < 1000 else [7])


def test_a_rejection_a_deadline_and_a_hang_up_are_each_counted_once(server):
    def counts():
        outcomes = ("ok", "invalid", "expired", "cancelled")
        return [
            metric(server, "ortserve_requests_total", model="trap", outcome=o) for o in outcomes
        ]

    before = counts()
    assert post(server.http, 1, traps.RAISE).status_code == 400
    (worker,) = server.children("workers")
    worker.suspend()
    assert post(server.http, 2, headers={"X-Deadline-Ms": "500"}).status_code == 504
    body = json.dumps(traps.trap_body(3), separators=(",", ":")).encode()
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = b"POST /v2/models/trap/infer HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(body)
        connection.sendall(head + body)
        wait_until(lambda: metric(server, "ortserve_queue_depth") == 1)
    wait_until(lambda: metric(server, "ortserve_queue_depth") == 0)
    worker.resume()
    assert_right(post(server.http, 4), 4)
    assert np.subtract(counts(), before).tolist() == [1, 1, 1, 1]
    assert bytes_held(server) == 0


@pytest.mark.parametrize(
    ("body", "learned"),
    [
        (b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]}', True),
        (b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [[1]]}]}', False),
        (
            b'{"parameters": {"data": [1]}, "inputs": '
            b'[{"name": "x", "datatype": "FP32", "shape": [1], "d\\u0061ta": [7]}]}',
            False,
        ),
        (
            b'{"parameters": {"data": [1]}, "inputs": '
            b'[{"name": "x", "datatype": "FP32", "shape": [1], "data":  [0]}]}',
            False,
        ),
    ],
)
def test_a_form_is_learned_only_where_its_arrays_are_the_inputs(body, learned):
    x, y = TensorSpec("x", "FP32", (1,)), TensorSpec("y", "FP32", (1,))
    findings = Findings(inputs=(x,), outputs=(y,), output_shapes={"y": (1,)})
    entry = ModelEntry(name="m", folder="", recipe=Recipe(name="m", path=""))
    model = Model(ServedModel(load=1, entry=entry, findings=findings, signature=Signature()))
    one = np.ones(1, "f4")
    answered = Answered(body, None, {"x": one}, {"y": one}, Reply([b'{"data":[1.0]}']), 1)
    for _ in range(2):
        remember(model, answered)
    assert [bool(repeat) for repeat in model.repeats.values()] == [learned]


def test_the_last_connection_to_hang_up_keeps_no_slot(tmp_path):
    body = BODY % ("0, 1", "1, 2", 3, 4)
    with serving(save(MIXED, tmp_path / "mixed.onnx")) as server:
        # No other connection stays open, so the sweep for slow peers sees the next one last.
        server.http.headers["Connection"] = "close"
        for _ in range(3):
            assert server.http.post(PATH, content=body).status_code == 200
        (worker,) = server.children("workers")
        worker.suspend()
        with pytest.raises(httpx.ReadTimeout):
            server.http.post(PATH, content=body, timeout=1.5)
        wait_until(lambda: metric(server, "ortserve_requests_total", outcome="cancelled"))
        worker.resume()
        wait_until(lambda: metric(server, "ortserve_batch_rows_count") == 4)
        assert bytes_held(server) == 0


def test_a_repeat_that_outlives_its_deadline_gets_504_once(server):
    body = BODY % ("0, 1", "1, 2", 3, 4)
    before = metric(server, "ortserve_requests_total", model="mixed")
    (worker,) = server.children("workers")
    worker.suspend()
    response = server.http.post(PATH, content=body, headers={"X-Deadline-Ms": "500"})
    worker.resume()
    assert response.status_code == 504
    assert server.http.post(PATH, content=body).json()["outputs"][1]["data"] == [3, 6]
    assert metric(server, "ortserve_requests_total", model="mixed") == before + 2


@pytest.mark.parametrize(("bad", "status"), [((1, 0), 400), ((-(2**63), -1), 500)])
async def test_a_repeat_that_the_model_rejects_or_dies_of_fails_alone(tmp_path, bad, status):
    def divide(client, x, divisor):
        body = infer_body(x=np.array([x], "i8"), divisor=np.array([divisor], "i8"))
        return client.post("/v2/models/dividing/infer", json=body)

    with serving(save(DIVIDING, tmp_path / "dividing.onnx")) as server:
        for _ in range(3):
            assert divide(server.http, 6, 3).status_code == 200
        (worker,) = server.children("workers")
        worker.suspend()
        async with server.async_client() as client:
            good = [asyncio.ensure_future(divide(client, 0, 3))]
            await traps.until(lambda: bytes_held(server))
            culprit = asyncio.ensure_future(divide(client, *bad))
            good += [asyncio.ensure_future(divide(client, 3 * n, 3)) for n in range(1, 6)]
            await traps.until(lambda: metric(server, "ortserve_queue_depth") == 6)
            worker.resume()
            assert (await culprit).status_code == status
            answers = [outputs_of(reply)["y"].item() for reply in await asyncio.gather(*good)]
        assert answers == list(range(6))
        assert metric(server, "ortserve_requests_total") == 10
        assert bytes_held(server) == 0


def test_a_repeat_that_must_go_the_full_way_after_all_keeps_its_first_clock(tmp_path):
    with serving(save(SHRINKING, tmp_path / "m.onnx")) as server, ThreadPoolExecutor() as pool:
        for _ in range(3):
            server.infer("m", x=np.array([1, 2], "f4"))
        (worker,) = server.children("workers")
        worker.suspend()
        answer = pool.submit(server.infer, "m", x=np.array([1, 2000], "f4"))
        wait_until(lambda: bytes_held(server))
        time.sleep(1)
        worker.resume()
        assert answer.result()["y"].tolist() == [1]
        assert metric(server, "ortserve_request_seconds_sum") >= 1
