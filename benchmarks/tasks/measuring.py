"""Loads a server on loopback, and reads its CPU time."""

import contextlib
import http.client
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tests.serving import wait_until

ROOT = Path(__file__).parents[2]


class Target(NamedTuple):
    pid: int
    port: int
    path: str


class Round(NamedTuple):
    replies: list[bytes]
    per_second: float
    cpu_ms: float


def cpu_seconds(pid: int) -> float:
    process = psutil.Process(pid)
    return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children(recursive=True)))


def send_all(target: Target, bodies: Sequence[bytes], clients: int) -> Round:
    replies, waiting = [b""] * len(bodies), enumerate(bodies)

    def client(_: int) -> None:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", target.port, 120)) as line:
            for index, body in waiting:
                line.request("POST", target.path, body, {"Content-Type": "application/json"})
                response = line.getresponse()
                replies[index] = response.read()
                assert response.status == 200, replies[index]

    used, began = cpu_seconds(target.pid), time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    seconds, used = time.perf_counter() - began, cpu_seconds(target.pid) - used
    return Round(replies, len(bodies) / seconds, 1e3 * used / len(bodies))


@contextlib.contextmanager
def peer(command: list[Any], port: int, path: str, body: bytes, **options: Any) -> Iterator[Target]:
    """Another server, from when it answers `body`."""
    process = subprocess.Popen(list(map(str, command)), **{"cwd": ROOT} | options)
    target = Target(process.pid, port, path)

    def answers() -> bool:
        assert process.poll() is None, "the other server exited"
        time.sleep(0.2)
        with contextlib.suppress(ConnectionError):
            return bool(send_all(target, [body], 1))
        return False

    try:
        wait_until(answers, 600)
        yield target
    finally:
        process.kill()
        process.wait()
