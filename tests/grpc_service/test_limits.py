"""Messages that are too large or stall, deadlines, hang-ups and shutdown."""

import asyncio
import itertools
import signal
import threading
import time
from collections import Counter

import grpc
import numpy as np
import pytest

from tests import rpc, traps
from tests.graphs import save, scale
from tests.serving import ortserve, serving, wait_until

X = np.ones((1, 4), "f4")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return traps.write_trap(root), save(scale(3, ("batch", "length")), root / "triple.onnx")


@pytest.fixture(scope="module")
def server(models):
    with serving(*models, "--max-body", "1MiB", grpc=True) as started:
        yield started


@pytest.fixture
def channel(server):
    with rpc.channel(server) as opened:
        yield opened


def slow_request():
    return rpc.request("trap", x=X, code=np.full((1, 1), traps.SLOW, "i4"))


def count(server, outcome):
    start = f'ortserve_requests_total{{model="trap",outcome="{outcome}"}} '
    return float(server.http.get("/metrics").text.partition(start)[2].split()[0])


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_a_message_over_the_limit_is_refused(channel, method, compression):
    message = rpc.request("triple", x=np.zeros((1, 1 << 20), "f4"))
    code, text = rpc.status_of(channel, method, message, compression=compression)
    assert code == "RESOURCE_EXHAUSTED", text
    assert rpc.status_of(channel, "ModelInfer", rpc.request("triple", x=X))[0] == "OK"


def test_a_stream_that_fills_every_buffer_loses_nothing(channel):
    arrays = [np.full((1, 50_000 if n % 7 else 1), n, "f4") for n in range(400)]
    replies = rpc.stub(channel).ModelStreamInfer(rpc.request("triple", x=x) for x in arrays)
    time.sleep(0.5)
    for x, reply in zip(arrays, replies, strict=True):
        assert np.array_equal(rpc.arrays(reply.infer_response)["y"], 3 * x)


def test_an_unknown_method_is_unimplemented(channel):
    assert rpc.status_of(channel, "NoSuchMethod", b"")[0] == "UNIMPLEMENTED"


def test_a_call_whose_message_never_comes_is_ended(channel):
    over = threading.Event()
    code, text = rpc.status_of(channel, "ModelInfer", iter(over.wait, True))
    over.set()
    assert (code, "not complete after 10 s" in text) == ("DEADLINE_EXCEEDED", True)


def test_deadlines_and_hang_ups_end_the_work_and_are_counted(server, channel):
    def held():
        return server.http.get("/status").json()["ingresses"][0]["bytes_held"]

    def queued():
        return traps.metric(server, "ortserve_queue_depth")

    stub = rpc.stub(channel)
    (worker,), (ingress,) = server.children("workers"), server.children("app.ingress")
    message = rpc.request("trap", x=X, code=np.full((1, 1), traps.FINE, "i4"))
    wait_until(lambda: not held())
    worker.suspend()
    try:
        running = stub.ModelInfer.future(message)
        wait_until(held)
        waiting = stub.ModelInfer.future(message)
        wait_until(queued)
        assert stub.ServerLive(rpc.pb.ServerLiveRequest()).live
        assert waiting.cancel()
        wait_until(lambda: count(server, "cancelled") == 1)
        wait_until(lambda: not queued())
        hurried = stub.ModelInfer.future(message, timeout=2)
        wait_until(lambda: queued() or hurried.done())
        # The server's deadline began later. Before it, the client's giving up is a hang-up.
        ingress.suspend()
        time.sleep(2.1)
        ingress.resume()
        wait_until(lambda: count(server, "expired") + count(server, "refused") == 1)
    finally:
        ingress.resume()
        worker.resume()
    running.result()
    assert hurried.code().name in ("DEADLINE_EXCEEDED", "UNAVAILABLE")
    wait_until(lambda: not held())


def test_a_port_in_use_stops_the_start(server, models):
    port = server.grpc_address.partition(":")[2]
    result = ortserve("serve", models[1], "--port", 0, "--grpc-port", port)
    assert "Choose another with --grpc-port" in " ".join(result.stderr.split())


def test_a_new_ingress_takes_the_port_over(server):
    server.children("app.ingress")[0].kill()

    def answers():
        with rpc.channel(server) as channel:
            return rpc.status_of(channel, "ModelInfer", rpc.request("triple", x=X))[0] == "OK"

    wait_until(answers)


async def test_sigterm_under_load_loses_no_request(server, models):
    """The clients, which never retry, move to a second replica as a balancer would move them."""
    answered, over = Counter(), asyncio.Event()

    async def unary(stub):
        for number in itertools.takewhile(lambda _: not over.is_set(), itertools.count()):
            reply = await stub.ModelInfer(rpc.request("triple", x=X * number))
            assert np.array_equal(rpc.arrays(reply)["y"], X * number * 3)
            answered[stub] += 1

    async def until_answered(count):
        answered.clear()
        while answered.total() < count and not any(client.done() for client in clients):
            await asyncio.sleep(0.01)

    with serving(*models, "--http-workers", 2, grpc=True) as leaving:
        both = f"ipv4:{leaving.grpc_address},{server.grpc_address}"
        channels = [grpc.aio.insecure_channel(both, rpc.OWN_CONNECTION) for _ in range(4)]
        stubs = list(map(rpc.stub, channels))
        clients = [asyncio.create_task(unary(stub)) for stub in stubs * 8]
        await until_answered(200)
        stream = stubs[0].ModelStreamInfer()
        await stream.write(slow_request())
        slow = stubs[1].ModelInfer(slow_request())
        await asyncio.sleep(0.1)
        leaving.process.send_signal(signal.SIGTERM)
        assert rpc.arrays(await slow)
        assert rpc.arrays((await stream.read()).infer_response)
        assert await stream.code() == grpc.StatusCode.UNAVAILABLE
        assert await asyncio.to_thread(leaving.process.wait, 60) == 0
        await until_answered(200)
        over.set()
        await asyncio.gather(*clients)
        for channel in channels:
            await channel.close()
        assert "Traceback" not in leaving.log()
