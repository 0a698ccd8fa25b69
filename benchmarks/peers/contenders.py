"""Installs, starts, freezes and stops the servers."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import httpx
import onnxruntime
import psutil

from benchmarks.workloads import CACHE, INFER
from tests.serving import ORTSERVE, free_port

SERVERS = Path(__file__).parent / "servers"
PACKAGES = {
    "fastapi": [f"fastapi=={version('fastapi')}", "uvicorn[standard]"],
    "litserve": ["litserve==0.2.19", "python-multipart"],
    "mosec": ["mosec==0.9.8"],
    "triton": ["nvidia-pytriton==0.7.0"],
}


@dataclass(frozen=True)
class Contender:
    name: str
    # None for this project's own. With no script, the contender is ortserve.
    environment: str | None = None
    script: str = ""
    batch: int = 1
    workers: int = 1
    arguments: tuple[str, ...] = ()

    def wrap(self, body, headers):
        """LitServe reads nothing but JSON and forms."""
        if self.environment != "litserve" or "json" in headers["Content-Type"]:
            return body, headers
        request = httpx.Request("POST", "http://127.0.0.1", files={"body": body})
        return request.read(), {"Content-Type": request.headers["Content-Type"]}


OURS = Contender("ortserve")
FASTAPI = Contender("Plain FastAPI", "fastapi", "with_fastapi.py")
ASYNC_FASTAPI = Contender("FastAPI, async def", "fastapi", "with_fastapi.py", arguments=("async",))
ECHO = Contender("uvicorn echo, no model", "fastapi", "with_echo.py")


def batching_peers(*batches, workers=1):
    titles = {"litserve": "LitServe", "mosec": "mosec", "triton": "Triton (Python backend)"}
    more = f", {workers} workers" if workers > 1 else ""
    return [
        Contender(f"{title}, batch {batch}{more}", name, f"with_{name}.py", batch, workers)
        for name, title in titles.items()
        for batch in batches
    ]


def install(environment):
    folder = CACHE / "peers" / environment
    if not (folder / "installed").exists():
        uv = Path(sys.executable).with_name("uv")
        packages = [*PACKAGES[environment], f"onnxruntime=={onnxruntime.__version__}"]
        subprocess.run(
            [uv, "venv", "-q", "--clear", "--python", sys.executable, folder], check=True
        )
        subprocess.run([uv, "pip", "install", "-q", "--python", folder, *packages], check=True)
        (folder / "installed").touch()
    return folder / "bin" / "python"


class Running:
    def __init__(self, contender, process, port, log):
        self.contender = contender
        self.log = log
        self.url = f"http://127.0.0.1:{port}{INFER}"
        self.process = process

    def tree(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def cpu_seconds(self):
        """Of each process, the one that was started first."""
        return [sum(process.cpu_times()[:2]) for process in self.tree()]

    def signal(self, number):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in self.tree():
                process.send_signal(number)

    @contextlib.contextmanager
    def turn(self):
        """Some peers poll when idle, so each is frozen while the others are measured."""
        self.signal(signal.SIGCONT)
        try:
            yield
        finally:
            self.signal(signal.SIGSTOP)


@contextlib.contextmanager
def start(contender, workload, cores):
    """A server whose answers have been checked, frozen until its turn."""
    port = free_port()
    command = [ORTSERVE, "serve", workload.path, "--port", str(port)]
    if contender.script:
        python = install(contender.environment) if contender.environment else sys.executable
        command = [python, SERVERS / contender.script]
    environment = os.environ | {
        "PEER_MODEL": str(workload.path),
        "PEER_PORT": str(port),
        "PEER_BATCH": str(contender.batch),
        "PEER_WORKERS": str(contender.workers),
        "PEER_BINARY": str(int(workload.binary)),
    }
    pinned = ["taskset", "--cpu-list", ",".join(map(str, cores))]
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        process = subprocess.Popen(
            [*pinned, *command, *contender.arguments],
            cwd=folder,
            env=environment,
            stdout=log,
            stderr=log,
        )
        running = Running(contender, process, port, Path(log.name))
        try:
            with running.turn():
                _await_answers(running, workload)
            yield running
        finally:
            _stop(running)


def _await_answers(running, workload):
    give_up = time.monotonic() + 300
    while True:
        try:
            if running.contender == ECHO:
                assert httpx.post(running.url, content=b"ready", trust_env=False).text == "ready"
            else:
                workload.check(running.url, running.contender.wrap)
            return
        except (httpx.TransportError, RuntimeError) as error:
            starting = isinstance(error, httpx.ConnectError) or "answered 503" in str(error)
            if not starting or running.process.poll() is not None or time.monotonic() > give_up:
                raise RuntimeError(f"{error} {running.log.read_text()[-300:]}".strip()) from None
            time.sleep(0.3)


def _stop(running):
    with contextlib.suppress(psutil.NoSuchProcess):
        tree = running.tree()
        running.signal(signal.SIGCONT)
        # Gently first, so that Triton removes its shared memory.
        running.process.terminate()
        for process in psutil.wait_procs(tree, timeout=3)[1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    running.process.wait()
