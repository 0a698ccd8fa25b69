"""HTTP as it is on the wire: limits, slow peers, keys and request ids."""

import gzip
import http.client
import json
import socket
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.graphs import save, scale
from tests.serving import free_port, infer_body, outputs_of, serving, wait_until
from tests.traps import metric

PATH = "/v2/models/triple/infer"
BODY = json.dumps(infer_body(x=np.ones((1, 4), "f4"))).encode()
MIB = 1 << 20


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(scale(3), tmp_path_factory.mktemp("http") / "triple.onnx")


@pytest.fixture(scope="module")
def server(model):
    with serving(
        model, "--max-body", "32MiB", "--memory", "128Mi", "--log-format", "json"
    ) as server:
        yield server


def head(length, *lines, path=PATH):
    sized = [] if length is None else [f"Content-Length: {length}"]
    return "\r\n".join([f"POST {path} HTTP/1.1", "Host: test", *sized, *lines, "", ""]).encode()


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def read_reply(stream):
    status = int(stream.readline().split()[1])
    headers = http.client.parse_headers(stream)
    return status, headers, stream.read(int(headers.get("content-length", 0)))


def exchange(server, *pieces):
    with connect(server) as connection:
        for piece in pieces:
            connection.sendall(piece)
        status, _, body = read_reply(connection.makefile("rb"))
    return status, json.loads(body)


def bytes_held(server):
    return server.http.get("/status").json()["ingresses"][0]["bytes_held"]


def raw_request(rows, value=1):
    data = np.full((rows, 4), value, "f4").tobytes()
    return head(len(data), "Inference-Header-Content-Length: 0") + data


def test_pipelined_requests_of_any_size_are_answered_in_order(server):
    sizes = [1, 30_000, 2, 2_100, 2_100, 1]
    with connect(server) as connection:
        connection.sendall(b"".join(raw_request(rows, n) for n, rows in enumerate(sizes)))
        stream = connection.makefile("rb")
        for number, rows in enumerate(sizes):
            _, headers, body = read_reply(stream)
            values = np.frombuffer(body[int(headers["inference-header-content-length"]) :], "f4")
            assert values.tolist() == [3 * number] * (4 * rows)


@pytest.mark.parametrize("padding", [0, 100_000])
@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("upgrade", [False, True])
def test_every_framing_gives_the_same_answer(server, padding, chunked, upgrade):
    body = BODY + b" " * padding
    lines = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c"] if upgrade else []
    if chunked:
        pieces = [body[start : start + 50] for start in range(0, len(body), 50)]
        framed = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in [*pieces, b""])
        request = head(None, "Transfer-Encoding: chunked", *lines) + framed
    else:
        request = head(len(body), *lines) + body
    status, reply = exchange(server, request[:7], request[7:])
    assert (status, reply["outputs"][0]["data"]) == (200, [3] * 4)
    assert bytes_held(server) == 0


def test_a_client_that_waits_for_100_continue_gets_it(server):
    with connect(server) as connection:
        connection.sendall(head(len(BODY), "Expect: 100-continue"))
        stream = connection.makefile("rb")
        assert read_reply(stream)[0] == 100
        connection.sendall(BODY)
        assert read_reply(stream)[0] == 200


@pytest.mark.parametrize(
    ("request_bytes", "status", "words"),
    [
        (head(10**12), 413, "is over --max-body, 32 MiB"),
        (head(2 * MIB, path="/v2/repository/index"), 413, "this route's limit, 1 MiB"),
        (head(0, "X-Long: " + "a" * 200_000), 431, "head is over 64 KiB"),
        (head(0, "X-Long: " + "a" * 120_000), 431, "head is over 64 KiB"),
        (head(0, *["X-Same: " + "a" * 990] * 66), 431, "head is over 64 KiB"),
        (head(0, path="/" + "a" * 66_000), 431, "head is over 64 KiB"),
        (head(0, "X-Long: " + "a" * 65_000), 400, "the body is empty"),
        (b"\x16\x03\x01 hello", 400, "not valid HTTP/1.1"),
        (head(5, "Transfer-Encoding: chunked"), 400, "not valid HTTP/1.1"),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 400, "tunnel"),
        (head(0, "X-Deadline-Ms: soon"), 400, "X-Deadline-Ms: expected a positive number"),
        (head(0, "Content-Encoding: br"), 415, "expected gzip or deflate, got 'br'"),
        (head(3, "Content-Encoding: gzip") + b"abc", 400, "not valid gzip"),
        (head(20, "Content-Encoding: gzip") + gzip.compress(BODY)[:20], 400, "ends too early"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_need_no_more_of_the_request(server, request_bytes, status, words):
    got, reply = exchange(server, request_bytes)
    assert got == status
    assert words in reply["error"]


@pytest.mark.parametrize("wrap", [bytes, lambda body: iter([body])], ids=["sized", "chunked"])
def test_a_client_that_sends_too_much_can_still_read_why(server, wrap):
    response = server.http.post(PATH, content=wrap(bytes(40 * MIB)))
    assert response.status_code == 413
    assert bytes_held(server) == 0


@pytest.mark.parametrize("place", [b'{"parameters": {"any": %s}, ', b'{"any": %s, '])
def test_deep_nesting_is_refused_even_where_it_would_be_ignored(server, place):
    body = place % (b"[" * 100_000 + b"]" * 100_000) + BODY[1:]
    response = server.http.post(PATH, content=body)
    assert (response.status_code, response.json()["error"]) == (
        400,
        "the JSON is nested too deeply",
    )


def test_a_gzip_bomb_costs_no_memory(server):
    bomb = gzip.compress(bytes(16 * MIB)) * 64
    (ingress,) = server.children("app.ingress")
    before = ingress.memory_info().rss
    response = server.http.post(PATH, content=bomb, headers={"Content-Encoding": "gzip"})
    assert (response.status_code, response.json()["error"]) == (
        413,
        "the body decompresses to more than --max-body, 32 MiB",
    )
    assert ingress.memory_info().rss - before < 16 * MIB


def test_a_control_route_has_its_own_limit_after_decompression_too(server):
    packed, headers = gzip.compress(bytes(2 * MIB)), {"Content-Encoding": "gzip"}
    response = server.http.post("/v2/repository/index", content=packed, headers=headers)
    assert response.json()["error"].endswith("more than this route's limit, 1 MiB")


@pytest.mark.parametrize(("name", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_compression_works_both_ways(server, name, pack):
    headers = {"Content-Encoding": name, "Accept-Encoding": name}
    response = server.http.post(PATH, content=pack(BODY + b" " * MIB), headers=headers)
    assert response.headers["content-encoding"] == name
    assert outputs_of(response)["y"].tolist() == [[3] * 4]


def read_slowly(server, rows):
    """At 100 kB/s for more than a period, which frees too little to wake the server's writer."""
    with connect(server) as connection:
        connection.sendall(raw_request(rows))
        stream = connection.makefile("rb")
        stream.readline()
        length, got = int(http.client.parse_headers(stream)["content-length"]), 0
        for _ in range(120):
            got += len(stream.read(10_000))
            time.sleep(0.1)
        return got + len(stream.read(length - got))


def test_stalled_peers_are_dropped_and_slow_ones_are_not(server):
    with connect(server) as reader, connect(server) as half_head, ThreadPoolExecutor() as pool:
        slow = pool.submit(read_slowly, server, 500_000)
        reader.sendall(raw_request(1_000_000))
        wait_until(lambda: reader.recv(1, socket.MSG_PEEK))
        half_head.sendall(b"POST /v2/mod")
        uploads = [connect(server) for _ in range(2)]
        for upload in uploads:
            upload.sendall(head(32 * MIB) + b"{")
        wait_until(lambda: bytes_held(server) > 90 * MIB)

        status, reply = exchange(server, head(32 * MIB))
        assert (status, reply["error"]) == (
            429,
            "the memory for requests in flight (128 MiB) is full",
        )
        assert server.http.post(PATH, content=BODY).status_code == 200

        for connection in [half_head, *uploads]:
            with connection:
                assert read_reply(connection.makefile("rb"))[0] == 408
        assert slow.result() > 16 * 500_000
        wait_until(lambda: bytes_held(server) == 0)


def test_a_request_that_can_never_fit_is_not_told_to_retry(model):
    with serving(model, "--memory", "8MiB") as server:
        status, reply = exchange(server, raw_request(5 * MIB // 16))
    assert status == 413
    assert reply["error"].startswith("the request needs 10 MiB")


def test_a_request_id_is_echoed_and_logged_and_text_stays_text(server):
    response = server.http.post("/v2/models/a%0Ab%1B/infer", headers={"X-Request-Id": "trace-7"})
    assert (response.status_code, response.headers["x-request-id"]) == (404, "trace-7")
    events = [json.loads(line) for line in server.log().splitlines()]
    (event,) = [event for event in events if event.get("request_id") == "trace-7"]
    assert "404: unknown model 'a\nb\x1b'" in event["message"]
    made = {server.http.get("/v2").headers["x-request-id"] for _ in range(3)}
    assert len(made) == 3


def test_unknown_models_create_no_series(server):
    assert server.http.post("/v2/models/nosuch/infer", content=BODY).status_code == 404
    assert "nosuch" not in server.http.get("/metrics").text
    assert metric(server, "ortserve_workers_ready") == 1


def test_model_control_is_off_by_default(server):
    assert server.http.post("/v2/repository/models/triple/unload").status_code == 403


def test_the_key_guards_every_route_but_health(model):
    metrics_port = free_port()
    with serving(
        model, "--metrics-port", metrics_port, env={"ORTSERVE_API_KEY": "sésame\n"}
    ) as server:
        right = {"Authorization": "Bearer sésame".encode()}
        assert server.http.get("/v2/health/live").status_code == 200
        for path in ("/v2", "/metrics", "/status", "/openapi.json", "/docs", "/v2/models/triple"):
            assert server.http.get(path).status_code == 401
            assert server.http.get(path, headers={"Authorization": "Bearer s"}).status_code == 401
            assert server.http.get(path, headers=right).status_code == 200
            assert server.http.get(path, auth=("anyone", "sésame")).status_code == 200
        assert server.http.post(PATH, content=BODY).status_code == 401
        assert server.http.post(PATH, content=BODY, auth=("anyone", "sésame")).status_code == 401
        assert server.http.post(PATH, content=BODY, headers=right).status_code == 200
        scraped = server.http.get(f"http://127.0.0.1:{metrics_port}/metrics").text
        assert 'ortserve_requests_total{model="triple",outcome="ok"} 1.0' in scraped
        for child in psutil.Process(server.process.pid).children():
            assert "sésame" not in " ".join(child.cmdline())
