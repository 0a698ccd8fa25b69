"""Starts the servers that generation is compared with."""

import contextlib
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx

from tests.serving import free_port, wait_until

HERE = Path(__file__).parent


def on_cores(cores: Sequence[int]) -> tuple[str, ...]:
    return "taskset", "--cpu-list", ",".join(map(str, cores))


@contextlib.contextmanager
def reference(python: Path, original: str, model: Path, prefix: Sequence[str]) -> Iterator[str]:
    command = [*prefix, python, "-m", "uvicorn", "benchmarks.generation.references:app"]
    env = os.environ | {"MODEL": str(model), "ORIGINAL": original}
    with _running(command, "POST", "/ready", env=env) as url:
        yield url


@contextlib.contextmanager
def llama_cpp(
    programs: Path, gguf: Path, streams: int, context: int, cores: Sequence[int]
) -> Iterator[str]:
    """At its own defaults, but for the threads and the room for these streams."""
    command = [
        *on_cores(cores),
        programs / "llama-server",
        "--model",
        gguf,
        "--threads",
        len(cores),
    ]
    command += ["--parallel", streams, "--ctx-size", context * streams]
    with _running([*command, "--threads-http", streams + 2], "GET", "/health") as url:
        yield url


def llama_cpp_perplexity(programs: Path, gguf: Path, text: str, length: int, chunks: int) -> float:
    """Of the second half of each of the text's first chunks of this many tokens."""
    command = [programs / "llama-perplexity", "--model", gguf, "--prompt", text, "--no-escape"]
    command += ["--ctx-size", length, "--chunks", chunks]
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)
    return float(re.findall(r"PPL = ([0-9.]+)", done.stdout + done.stderr)[-1])


@contextlib.contextmanager
def _running(command: list[Any], method: str, path: str, **options: Any) -> Iterator[str]:
    url = f"http://127.0.0.1:{(port := free_port())}"
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.NamedTemporaryFile("w+") as log:
        process = subprocess.Popen(
            arguments, cwd=HERE.parents[1], stdout=log, stderr=log, **options
        )

        def answers() -> bool:
            assert process.poll() is None, Path(log.name).read_text()
            time.sleep(0.2)
            with contextlib.suppress(httpx.TransportError):
                return httpx.request(method, url + path, trust_env=False).is_success
            return False

        try:
            wait_until(answers, 600)
            yield url
        except httpx.HTTPStatusError:
            print(Path(log.name).read_text()[-3000:])
            raise
        finally:
            process.kill()
            process.wait()
