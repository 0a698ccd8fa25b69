import asyncio
import time
from email.utils import formatdate

import httpx
import pytest

from ortserve.app.bulk.retries import Retrying
from ortserve.app.errors import Failed, Invalid, UserError


def server(answer, concurrency=2):
    client = httpx.AsyncClient(base_url="http://127.0.0.1", transport=httpx.MockTransport(answer))
    return Retrying(client, concurrency)


def scripted(*replies):
    times, waiting = [], list(replies)

    def answer(request):
        times.append(time.monotonic())
        if isinstance(reply := waiting.pop(0), Exception):
            raise reply
        return reply

    return server(answer), times


async def test_retry_after_holds_back_every_request():
    retrying, times = scripted(
        httpx.Response(429, headers={"Retry-After": "1"}), httpx.Response(200), httpx.Response(200)
    )
    await asyncio.gather(retrying.send("POST", "/"), retrying.send("POST", "/"))
    assert min(times[1:]) - times[0] >= 1


async def test_a_restart_is_waited_out():
    retrying, times = scripted(
        httpx.Response(503), httpx.ConnectError("refused"), httpx.Response(500), httpx.Response(200)
    )
    assert (await retrying.send("POST", "/")).status_code == 200
    assert len(times) == 4


@pytest.mark.parametrize(
    ("replies", "kind", "text"),
    [
        ([httpx.Response(400, json={"error": "bad x"})], Invalid, "bad x"),
        ([httpx.Response(400, json={"error": {"message": "bad text"}})], Invalid, "bad text"),
        ([httpx.Response(500, text="<html>")] * 2, Failed, "Internal Server Error"),
        ([httpx.Response(401)], UserError, "--api-key"),
        ([httpx.ConnectError("refused")], UserError, "cannot reach"),
        (
            [
                httpx.Response(
                    503, headers={"Retry-After": formatdate(time.time() + 1e6, usegmt=True)}
                )
            ],
            UserError,
            "gave no answer",
        ),
    ],
)
async def test_what_a_retry_cannot_cure_is_raised(replies, kind, text):
    retrying, _ = scripted(*replies)
    with pytest.raises(kind, match=text):
        await retrying.send("POST", "/")


async def test_concurrency_is_bounded():
    open_now, most = 0, 0

    async def answer(request):
        nonlocal open_now, most
        open_now += 1
        most = max(most, open_now)
        await asyncio.sleep(0)
        open_now -= 1
        return httpx.Response(200)

    retrying = server(answer, concurrency=3)
    await asyncio.gather(*(retrying.send("GET", "/") for _ in range(20)))
    assert most == 3
