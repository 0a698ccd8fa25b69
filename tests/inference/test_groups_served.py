"""Requests that one turn reads travel as one job, and none of them must be able to tell."""

import asyncio
import contextlib
import http.client
import json
import socket

import httpx
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortserve.app.bench.inputs import encode
from tests import traps
from tests.graphs import build, constant, node, save, tensor
from tests.serving import infer_body, outputs_of, serving, wait_until
from tests.traps import assert_right, metric, post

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
SPARSE = build(
    [node("NonZero", ["x"], ["y"])], [tensor("x", "FP32", ["n"])], [tensor("y", "INT64", [1, None])]
)
MASKED = build(
    [
        node("Cast", ["attention_mask"], ["weights"], to=1),
        node("Gather", ["table", "input_ids"], ["values"]),
        node("Mul", ["values", "weights"], ["tokens"]),
        node("ReduceSum", ["tokens", "along"], ["total"]),
    ],
    [tensor(name, "INT64", ["n", "length"]) for name in ("input_ids", "attention_mask")],
    [tensor("tokens", "FP32", ["n", "length"]), tensor("total", "FP32", ["n", 1])],
    [constant("table", np.arange(1, 101)), constant("along", [1], "i8")],
)
LOOKUP = build(
    [node("Gather", ["table", "ids"], ["100%"]), node("Neg", ["x"], ["y"])],
    [tensor("ids", "INT64", ["n", 2]), tensor("x", "FP32", ["n", 2])],
    [tensor("100%", "FP32", ["n", 2]), tensor("y", "FP32", ["n", 2])],
    [constant("table", [10, 20, 30])],
)
LOOKUP_BODY = (
    '{"id": "%d", "inputs": [{"name": "ids", "datatype": "INT64", "shape": [1, 2], "data": [%s]}, '
    '{"data":[%s], "name": "x", "datatype": "FP32", "shape": [1, 2]}]}'
)
TRAP = "/v2/models/trap/infer"
BODY = (
    '{"inputs": [{"name": "ids", "datatype": "INT64", "shape": [1, 2], "data": [%s]}, '
    '{"data":[%s], "name": "x", "datatype": "FP32", "shape": [1, 2]}, '
    '{"name": "gain", "datatype": "FP32", "shape": [], "data": [%s]}, '
    '{"name": "small", "datatype": "INT8", "shape": [1], "data": [%s]}]}'
)
PATH = "/v2/models/mixed/infer"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("groups")
    models = save(MIXED, root / "mixed.onnx"), save(SHRINKING, root / "shrinking.onnx")
    others = save(LOOKUP, root / "lookup.onnx"), save(DIVIDING, root / "dividing.onnx")
    others += save(SPARSE, root / "sparse.onnx"), save(MASKED, root / "masked.onnx")
    with serving(*models, *others, traps.write_trap(root), "--http-workers", 1) as server:
        yield server


def bytes_held(server):
    return server.http.get("/status").json()["ingresses"][0]["bytes_held"]


def counts(server, model):
    outcomes = ("ok", "invalid", "expired", "cancelled")
    return [metric(server, "ortserve_requests_total", model=model, outcome=o) for o in outcomes]


@contextlib.contextmanager
def in_one_turn(server, path, bodies, headers=None):
    """A connection for each body, sent while the ingress is frozen. `headers` go by position."""
    with contextlib.ExitStack() as stack:
        clients = [http.client.HTTPConnection("127.0.0.1", server.port, 60) for _ in bodies]
        for client in clients:
            stack.callback(client.close)
            client.request("GET", "/v2/health/live")
            client.getresponse().read()
        (ingress,) = server.children("app.ingress")
        ingress.suspend()
        try:
            wait_until(lambda: ingress.status() == "stopped")
            for index, (client, body) in enumerate(zip(clients, bodies, strict=True)):
                body = body if isinstance(body, str | bytes) else json.dumps(body)
                client.request("POST", path, body, (headers or {}).get(index, {}))
        finally:
            ingress.resume()
        yield clients


def reply_of(client):
    response = client.getresponse()
    return response.status, response.read()


def first_output(reply):
    status, body = reply
    assert status == 200, body
    return json.loads(body)["outputs"][0]["data"]


def assert_same_both_ways(server, path, bodies, headers=None):
    """Each body gets the same reply in company as alone. Returns their statuses."""
    with in_one_turn(server, path, bodies, headers) as clients:
        together = list(map(reply_of, clients))
    alone = [
        server.http.post(path, content=body, headers=(headers or {}).get(index))
        for index, body in enumerate(bodies)
    ]
    assert together == [(reply.status_code, reply.content) for reply in alone]
    return [status for status, _ in together]


@contextlib.contextmanager
def busy_worker(server):
    """The worker is frozen with a request in hand, so that all others queue."""
    (worker,) = server.children("workers")
    worker.suspend()
    with in_one_turn(server, TRAP, [traps.trap_body(-1)]) as (held,):
        try:
            wait_until(lambda: bytes_held(server))
            yield
        finally:
            worker.resume()
        assert first_output(reply_of(held)) == [-3] * 4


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


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.tuples(VALUE, VALUE, NUMBER, NUMBER), min_size=4, max_size=4))
def test_any_values_get_the_same_reply_in_a_group_as_alone(server, rows):
    bodies = [LOOKUP_BODY % (n, ",".join(r[:2]), ",".join(r[2:])) for n, r in enumerate(rows)]
    assert_same_both_ways(server, "/v2/models/lookup/infer", bodies)


def test_binary_requests_get_the_same_reply_in_a_group_as_alone(server):
    feeds = [{"ids": np.array([[0, n]]), "x": np.array([[n, np.nan]], "f4")} for n in range(6)]
    bodies, headers = zip(*(encode(feed, binary=True) for feed in feeds), strict=True)
    path, headers = "/v2/models/lookup/infer", dict(enumerate(headers))
    assert assert_same_both_ways(server, path, bodies, headers) == [200] * 3 + [400] * 3
    longer = [body + b"\0" for body in bodies]
    assert assert_same_both_ways(server, path, longer, headers) == [400] * 6


@pytest.mark.parametrize("first_of_one_mask", [1, 0])
def test_members_of_unlike_lengths_get_their_own_answers(server, first_of_one_mask):
    """A row that starts masked must not be padded, so then each member runs by itself."""
    ids = [np.arange(n, 2 * n)[None] for n in (19, 17, 24, 20, 17)]
    masks = [np.ones_like(row) for row in ids]
    masks[1][0, 0] = first_of_one_mask
    pairs = list(zip(ids, masks, strict=True))
    bodies = [infer_body(input_ids=row, attention_mask=mask) for row, mask in pairs]
    before = metric(server, "ortserve_padding_ratio_sum", model="masked")
    with in_one_turn(server, "/v2/models/masked/infer", bodies) as clients:
        replies = [json.loads(reply_of(client)[1])["outputs"] for client in clients]
    for (row, mask), (tokens, total) in zip(pairs, replies, strict=True):
        expected = ((row + 1) * mask)[0].tolist()
        assert (tokens["shape"], tokens["data"]) == ([1, len(expected)], expected)
        assert total["data"] == [sum(expected)]
    if first_of_one_mask:
        padding = metric(server, "ortserve_padding_ratio_sum", model="masked") - before
        assert padding == pytest.approx(1 - 97 / 120)


def test_a_group_takes_one_slot_and_counts_as_its_requests(server):
    with contextlib.ExitStack() as stack:
        with busy_worker(server):
            one = bytes_held(server)
            bodies = [traps.trap_body(n) for n in range(4)]
            clients = stack.enter_context(in_one_turn(server, TRAP, bodies))
            wait_until(lambda: metric(server, "ortserve_queue_depth") == 4)
            # Each tensor of four rows still fits the 64 bytes that one row is given.
            assert bytes_held(server) == 2 * one
        assert [first_output(reply_of(c)) for c in clients] == [[3 * n] * 4 for n in range(4)]


def test_a_bad_value_a_deadline_and_a_hang_up_touch_no_other_member(server):
    before = counts(server, "trap")
    # The two that leave would hang the worker, if their rows still ran.
    codes = [traps.FINE, traps.RAISE, traps.HANG, traps.FINE, traps.HANG, traps.FINE]
    bodies = [traps.trap_body(n, code) for n, code in enumerate(codes)]
    headers = {n: {"X-Deadline-Ms": "4000" if n == 2 else "7500"} for n in range(6)}
    with contextlib.ExitStack() as stack:
        with busy_worker(server):
            clients = stack.enter_context(in_one_turn(server, TRAP, bodies, headers))
            wait_until(lambda: metric(server, "ortserve_queue_depth") == 6)
            clients[4].close()
            assert reply_of(clients[2])[0] == 504
            wait_until(lambda: metric(server, "ortserve_queue_depth") == 4)
        assert reply_of(clients[1])[0] == 400
        for n in (0, 3, 5):
            assert first_output(reply_of(clients[n])) == [3 * n] * 4
    assert np.subtract(counts(server, "trap"), before).tolist() == [4, 1, 1, 1]
    assert bytes_held(server) == 0


def test_a_member_that_hangs_up_while_its_group_runs_leaves_the_others_their_answers(server):
    (worker,) = server.children("workers")
    cancelled = counts(server, "trap")[3]
    worker.suspend()
    with in_one_turn(server, TRAP, [traps.trap_body(n) for n in range(3)]) as clients:
        try:
            wait_until(lambda: bytes_held(server))
            clients[0].close()
            wait_until(lambda: counts(server, "trap")[3] == cancelled + 1)
        finally:
            worker.resume()
        assert [first_output(reply_of(c)) for c in clients[1:]] == [[3] * 4, [6] * 4]
    assert bytes_held(server) == 0


async def test_shared_inputs_still_keep_batches_apart(server):
    async with server.async_client() as client:
        bodies = [BODY % ("0, 1", f"{n}, 1", n % 3, 0) for n in range(40)]
        replies = await asyncio.gather(*(client.post(PATH, content=body) for body in bodies))
    assert [r.json()["outputs"][1]["data"] for r in replies] == [
        [n * (n % 3), n % 3] for n in range(40)
    ]


def test_many_pipelined_requests_are_answered_in_order(server):
    def request(n):
        # Every hundredth has an index out of range.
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
    before = counts(server, "trap")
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
    assert np.subtract(counts(server, "trap"), before).tolist() == [1, 1, 1, 1]
    assert bytes_held(server) == 0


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


def test_a_request_that_outlives_its_deadline_gets_504_once(server):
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
def test_a_member_that_the_model_rejects_or_dies_of_fails_alone(server, bad, status):
    pairs = [(3 * n, 3) for n in range(3)] + [bad] + [(3 * n, 3) for n in range(3, 6)]
    bodies = [infer_body(x=np.array([x], "i8"), divisor=np.array([by], "i8")) for x, by in pairs]
    before = metric(server, "ortserve_requests_total", model="dividing")
    with in_one_turn(server, "/v2/models/dividing/infer", bodies) as clients:
        replies = list(map(reply_of, clients))
    assert replies.pop(3)[0] == status
    assert list(map(first_output, replies)) == [[n] for n in range(6)]
    assert metric(server, "ortserve_requests_total", model="dividing") == before + 7
    assert bytes_held(server) == 0
    wait_until(server.is_ready)


def test_a_failure_of_the_workers_own_is_a_500_with_its_cause_in_the_log(server):
    # This output has no room set aside, and needs a file descriptor.
    body = infer_body(x=np.ones(20_000, "f4"))
    (worker,) = server.children("workers")
    limits = worker.rlimit(psutil.RLIMIT_NOFILE)
    worker.rlimit(psutil.RLIMIT_NOFILE, (0, limits[1]))
    try:
        response = server.http.post("/v2/models/sparse/infer", json=body)
    finally:
        worker.rlimit(psutil.RLIMIT_NOFILE, limits)
    assert response.status_code == 500
    assert response.json() == {"error": "internal error; the server's log has the cause"}
    assert "Too many open files" in server.log()
    assert outputs_of(server.http.post("/v2/models/sparse/infer", json=body))["y"].size == 20_000
