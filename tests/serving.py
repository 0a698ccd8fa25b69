"""Starts the real command, as a user would."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
import psutil

from ortserve.workers.ipc.tensors import DATATYPES, DTYPES
from tests import host_gpu

ORTSERVE = str(Path(sys.executable).with_name("ortserve"))
MINILM = "hf://Xenova/all-MiniLM-L6-v2"
# There is no TLS on loopback, and loading certificates takes longer than most tests.
_PLAIN = {"trust_env": False, "verify": False}
# Below those that the kernel hands out by itself.
_PORTS = iter(range(10_000, 16_000))
# Holding a port's number for UDP tells other processes of the tests that it is taken.
_claims = []


def ortserve(*arguments, **options):
    """Run a command to its end."""
    command = [ORTSERVE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=150, **options)


def free_port():
    """One that stays free until a server takes it, whatever other tests do meanwhile."""
    for port in _PORTS:
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            claim = opened.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            claim.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
            _claims.append(opened.pop_all())
            if len(_claims) > 64:
                _claims.pop(0).close()
            return port
    raise AssertionError("no port is left")


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the expected state never came"
        time.sleep(0.02)
    return value


def infer_body(**arrays):
    inputs = [
        {"name": name, "datatype": DATATYPES[a.dtype], "shape": a.shape, "data": a.ravel().tolist()}
        for name, a in arrays.items()
    ]
    return {"inputs": inputs}


def outputs_of(response):
    assert response.status_code == 200, response.text
    return {
        o["name"]: np.array(o["data"], DTYPES[o["datatype"]]).reshape(o["shape"])
        for o in response.json()["outputs"]
    }


class Server:
    def __init__(self, process, port, log_path):
        self.process = process
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=60, **_PLAIN)
        self._log_path = log_path

    def log(self):
        return self._log_path.read_text()

    def is_ready(self):
        assert self.process.poll() is None, self.log()
        try:
            return self.http.get("/v2/health/ready").status_code == 200
        except httpx.TransportError:
            return False

    def infer(self, model, /, **arrays):
        return outputs_of(self.http.post(f"/v2/models/{model}/infer", json=infer_body(**arrays)))

    def children(self, module):
        """The live child processes that run `module`: "workers" or "app.ingress"."""
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error):
                if f"ortserve.{module}" in child.cmdline():
                    found.append(child)
        return found

    def async_client(self, **options):
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=20)
        return httpx.AsyncClient(base_url=self.url, timeout=90, limits=limits, **_PLAIN, **options)


@contextlib.contextmanager
def serving(*arguments, env=None, prefix=(), port=None, wait=True, grpc=False):
    """`ortserve serve ARGUMENTS` on a free port, with one worker unless the arguments say."""
    port = port or free_port()
    command = [*prefix, ORTSERVE, "serve", *map(str, arguments), "--port", str(port)]
    grpc_port = free_port() if grpc else None
    command += ["--grpc-port", str(grpc_port)] if grpc else []
    environment = {**os.environ, "ORTSERVE_WORKERS": "1", "ORTSERVE_DEVICE": "cpu", **(env or {})}
    if environment.get("ORTSERVE_REHEARSE_GPU") == "1":
        environment = environment | host_gpu.environment() | (env or {})
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=environment, start_new_session=True
        )
        server = Server(process, port, Path(log.name))
        server.grpc_address = f"127.0.0.1:{grpc_port}"
        try:
            if wait:
                wait_until(server.is_ready, 150)
            yield server
        finally:
            server.http.close()
            process.kill()
            process.wait()
