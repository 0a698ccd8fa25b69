"""Starts the real Triton of the nvidia-pytriton wheel on model repositories.

That wheel has the Python backend alone, so each ONNX model is wrapped in a `model.py`.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import httpx

from tests.serving import Server, free_port, wait_until

HERE = Path(__file__).parent
ENVIRONMENT = Path(os.environ.get("TRITON_ENVIRONMENT", HERE.parent / ".cache" / "triton"))
REQUIREMENTS = ("nvidia-pytriton==0.7.0", "onnxruntime")


def _installed():
    if not (ENVIRONMENT / "bin").exists():
        uv = Path(sys.executable).with_name("uv")
        subprocess.run([uv, "venv", "-q", "--python", sys.executable, ENVIRONMENT], check=True)
        subprocess.run([uv, "pip", "install", "-q", "-p", ENVIRONMENT, *REQUIREMENTS], check=True)
    (packages,) = ENVIRONMENT.glob("lib/*/site-packages")
    triton = packages / "pytriton" / "tritonserver"
    for stub in (triton / "python_backend_stubs" / sysconfig.get_python_version()).iterdir():
        if not (triton / "backends" / "python" / stub.name).exists():
            shutil.copy(stub, triton / "backends" / "python")
    return triton


def _adapt(repository):
    for config in repository.glob("*/config.pbtxt"):
        text = config.read_text()
        if '"ensemble"' in text:
            (config.parent / "1").mkdir(exist_ok=True)
        config.write_text(text.replace('platform: "onnxruntime_onnx"', 'backend: "python"'))
    for graph in repository.glob("*/*/model.onnx"):
        shutil.copy(HERE / "triton_graph.py", graph.with_suffix(".py"))


@contextlib.contextmanager
def triton_serving(*repositories, flags=()):
    triton = _installed()
    port, grpc_port = free_port(), free_port()
    with tempfile.TemporaryDirectory() as scratch:
        copies = [shutil.copytree(r, Path(scratch, str(n))) for n, r in enumerate(repositories)]
        for copy in copies:
            _adapt(copy)
        command = [
            triton / "bin" / "tritonserver",
            *(f"--model-repository={copy}" for copy in copies),
            f"--backend-directory={triton / 'backends'}",
            f"--backend-config=python,shm-region-prefix-name=judge{port}",
            *("--http-address=127.0.0.1", f"--http-port={port}"),
            *("--grpc-address=127.0.0.1", f"--grpc-port={grpc_port}"),
            *("--allow-metrics=false", "--exit-timeout-secs=5", *flags),
        ]
        variables = os.environ | {
            # Its Python takes the packages of the first python3 there, and needs NumPy 1.
            "PATH": f"{ENVIRONMENT / 'bin'}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
            "ORT_DISABLE_TELEMETRY": "1",
        }
        with Path(scratch, "log").open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env=variables)
        server = Server(process, port, Path(log.name))
        server.grpc_address = f"127.0.0.1:{grpc_port}"

        def is_up():
            assert process.poll() is None, server.log()[-5000:]
            with contextlib.suppress(httpx.TransportError):
                return server.http.get("/v2").is_success

        try:
            wait_until(is_up, 300)
            yield server
        finally:
            # A clean exit removes its shared memory.
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
