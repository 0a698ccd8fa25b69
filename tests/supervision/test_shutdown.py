import asyncio
import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import psutil
import pytest

from tests import traps
from tests.graphs import save, scale
from tests.serving import ortserve, serving, wait_until
from tests.traps import assert_right, post, queue_behind_a_frozen_worker, until


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGTERM), (os.killpg, signal.SIGINT)],
)
async def test_every_queued_request_is_answered_before_a_clean_exit(tmp_path, send, number):
    with serving(traps.write_trap(tmp_path)) as server:
        children = psutil.Process(server.process.pid).children()
        async with server.async_client() as client:
            worker, held, tasks = await queue_behind_a_frozen_worker(server, client, [0] * 120)
            send(server.process.pid, number)
            await until(lambda: server.http.get("/v2/health/ready").status_code == 503)
            await asyncio.sleep(1)
            late = await post(client, 0)
            assert (late.status_code, late.json()) == (
                503,
                {"error": "the server is shutting down"},
            )
            worker.resume()
            for index, response in enumerate(await asyncio.gather(held, *tasks), start=-1):
                assert_right(response, index)
        assert server.process.wait(30) == 0
        assert not any(child.is_running() for child in children)
        assert "Traceback" not in server.log()


async def test_a_second_signal_exits_at_once(tmp_path):
    with serving(traps.write_trap(tmp_path)) as server:
        async with server.async_client() as client:
            _, held, _ = await queue_behind_a_frozen_worker(server, client, [])
            server.process.terminate()
            await until(lambda: "shutting down" in server.log())
            await asyncio.sleep(0.5)
            server.process.terminate()
            assert server.process.wait(30) == 128 + signal.SIGTERM
            await asyncio.gather(held, return_exceptions=True)


async def test_one_signal_that_arrives_twice_still_drains(tmp_path):
    """`timeout` signals its child and then the group, and a terminal that closes does the like."""
    with serving(traps.write_trap(tmp_path)) as server:
        async with server.async_client() as client:
            worker, held, _ = await queue_behind_a_frozen_worker(server, client, [])
            server.process.terminate()
            os.killpg(server.process.pid, signal.SIGHUP)
            worker.resume()
            assert_right(await held, -1)
        assert server.process.wait(30) == 0


async def test_no_connection_waits_for_an_ingress_that_has_finished_draining(tmp_path):
    with serving(traps.write_trap(tmp_path), "--http-workers", 2) as server:
        (worker,) = server.children("workers")
        worker.suspend()
        async with server.async_client() as client:
            held = asyncio.ensure_future(post(client, 1, headers={"X-Deadline-Ms": "600000"}))
            await until(
                lambda: any(i["bytes_held"] for i in server.http.get("/status").json()["ingresses"])
            )
            server.http.close()
            server.process.terminate()
            await until(lambda: len(server.children("app.ingress")) == 1)
            await asyncio.sleep(0.5)
            for _ in range(16):
                assert (await client.get("/v2/health/ready", timeout=10)).status_code == 503
            worker.resume()
            assert_right(await held, 1)
        assert server.process.wait(30) == 0


def test_no_connection_that_was_made_is_reset_at_the_end(tmp_path):
    def ask_until_turned_away(pause):
        statuses = set()
        while True:
            try:
                connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
            except ConnectionRefusedError:
                return statuses
            with connection:
                time.sleep(pause)
                connection.sendall(b"GET /v2/health/ready HTTP/1.1\r\nHost: test\r\n\r\n")
                statuses.add(connection.recv(4096)[9:12])

    with serving(save(scale(2), tmp_path / "m.onnx")) as server, ThreadPoolExecutor(8) as pool:
        seen = pool.map(ask_until_turned_away, [0, 0, 0, 0.01, 0.01, 0.05, 0.1, 0.2])
        server.process.terminate()
        assert set().union(*seen) - {b"200"} == {b"503"}
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        ((), {"ORTSERVE_API_KEY": ""}, "ORTSERVE_API_KEY is empty"),
        (("--api-key", "caf\udce9"), {}, "--api-key must be printable text"),
        (("--api-key", "two\nlines"), {}, "--api-key must be printable text"),
        (("--memory", "1e999"), {}, "expected a size"),
        (("--host", "caf\udce9"), {}, "Cannot listen on"),
    ],
)
def test_an_odd_flag_is_one_clear_message(tmp_path, flags, variables, words):
    result = ortserve(
        "serve", tmp_path / "no.onnx", "--port", 0, *flags, env=os.environ | variables
    )
    assert result.returncode
    assert words in result.stderr
    assert "Traceback" not in result.stderr


def test_a_signal_while_starting_leaves_no_process(tmp_path):
    with serving(save(scale(2), tmp_path / "m.onnx"), wait=False) as server:
        children = wait_until(psutil.Process(server.process.pid).children)
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(30) == 0
        assert not any(child.is_running() for child in children)
        assert "Traceback" not in server.log()


@pytest.mark.parametrize("flag", ["--port", "--metrics-port"])
def test_a_busy_port_is_one_clear_message(tmp_path, flag):
    model = save(scale(2), tmp_path / "m.onnx")
    # Another server with several ingresses would let a careless one share its port.
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        result = ortserve("serve", model, "--port", 0, "--http-workers", 2, flag, port)
    assert result.returncode == 1
    assert result.stderr == (
        f"Error: Port {port} on 127.0.0.1 is already in use. Choose another with {flag}.\n"
    )


def test_a_users_own_app_and_kubernetes_service_links_are_harmless(tmp_path, monkeypatch):
    for name in ("app.py", "workers.py"):
        (tmp_path / name).write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(tmp_path)
    links = {"ORTSERVE_PORT": "tcp://10.0.0.1:80", "ORTSERVE_METRICS_PORT": "tcp://10.0.0.1:81"}
    with serving(save(scale(2), tmp_path / "m.onnx"), env=links) as server:
        assert server.http.get("/v2/models/m/ready").status_code == 200
        (listening,) = psutil.Process(server.process.pid).net_connections("tcp")
        assert listening.laddr.ip == "127.0.0.1"


WAITER = """
import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

async def predict(models, until: str) -> AsyncIterator[str]:
    yield "begun"
    while not Path(until).exists():
        await asyncio.sleep(0.01)
"""


def test_clients_that_keep_their_connections_are_moved_and_never_refused(tmp_path):
    (tmp_path / "waiter").mkdir()
    (tmp_path / "waiter/pipeline.py").write_text(WAITER)

    def ask(connection, until="."):
        row = {"until": str(tmp_path / until)}
        connection.request("POST", "/v1/models/waiter:predict", json.dumps({"instances": [row]}))
        reply = connection.getresponse()
        assert reply.status == 200
        return reply

    with serving(tmp_path / "waiter", "--shutdown-delay", 3) as server:
        idle, short, long = (HTTPConnection("127.0.0.1", server.port, timeout=30) for _ in range(3))
        ask(idle).read()
        first, unfinished = ask(short, "soon"), ask(long, "late")
        server.process.terminate()
        wait_until(lambda: not server.is_ready())
        (tmp_path / "soon").touch()
        assert first.read().endswith(b"[DONE]\n\n") and not first.will_close
        second = ask(short)
        assert second.will_close and second.read().endswith(b"[DONE]\n\n")
        assert idle.sock.recv(1) == b"" and server.process.poll() is None
        (tmp_path / "late").touch()
        assert unfinished.read().endswith(b"[DONE]\n\n")
        assert server.process.wait(30) == 0
