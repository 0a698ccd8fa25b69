"""Texts a second from /v1/embeddings, against sentence-transformers behind FastAPI.

python -m benchmarks.embeddings [--reference-python PATH]

Both servers and the load share this machine's cores, and the servers take turns.
"""

import argparse
import base64
import contextlib
import http.client
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.hardware import describe
from tests.serving import MINILM, free_port, serving, wait_until

ROOT = Path(__file__).parent.parent
TARGET = 1.5
# Texts in a request, and clients.
WORKLOADS = ((1, 32), (32, 4))
WORDS = (
    "the a of and to in river engine winter market letter garden quickly measured before under "
    "bright harbour music cheap answer children island carried between stone light train"
)


def make_texts(count: int, seed: int) -> list[str]:
    """Lognormal lengths with a median of 25 tokens, two of which the tokenizer adds."""
    random = np.random.default_rng(seed)
    lengths = random.lognormal(np.log(25), 0.7, count).clip(3, 256).astype(int) - 2
    return [" ".join(random.choice(WORDS.split(), length)) for length in lengths]


def embed_all(
    port: int, path: str, texts: list[str], size: int, clients: int
) -> tuple[np.ndarray, float]:
    """The vectors, and the texts a second."""
    requests = iter(range(0, len(texts), size))
    vectors = np.zeros((len(texts), 384), np.float32)

    def client(_: int) -> None:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 60)) as connection:
            for start in requests:
                body = {"input": texts[start : start + size], "encoding_format": "base64"}
                headers = {"Content-Type": "application/json"}
                connection.request("POST", path, json.dumps(body).encode(), headers)
                response = connection.getresponse()
                reply = response.read()
                assert response.status == 200, reply
                for item in json.loads(reply)["data"]:
                    vector = np.frombuffer(base64.b64decode(item["embedding"]), "<f4")
                    vectors[start + item["index"]] = vector

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    return vectors, len(texts) / (time.perf_counter() - began)


def reference_environment() -> Path:
    folder = ROOT / ".cache" / "sentence-transformers"
    python = folder / "bin" / "python"
    if not (folder / "installed").exists():
        print(f"Installing sentence-transformers into {folder}; this happens once")
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        packages = ["sentence-transformers", "fastapi", "uvicorn[standard]"]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        (folder / "installed").touch()
    return python


@contextlib.contextmanager
def reference(python: Path) -> Iterator[int]:
    port = free_port()
    command = [python, "-m", "uvicorn", "benchmarks.embeddings_reference:app", "--port", str(port)]
    process = subprocess.Popen([*command, "--log-level", "warning"], cwd=ROOT)

    def answers() -> bool:
        assert process.poll() is None, "the reference server exited"
        with contextlib.suppress(ConnectionError):
            return bool(embed_all(port, "/threads", ["ready"], 1, 1))
        return False

    try:
        wait_until(answers, 300)
        yield port
    finally:
        process.kill()
        process.wait()


def compare(ours: int, theirs: int, texts: int, rounds: int) -> bool:
    routes = {
        "ortserve": (ours, "/v1/embeddings"),
        "FastAPI def": (theirs, "/threads"),
        "FastAPI async def": (theirs, "/blocking"),
    }
    sample = make_texts(32, 0)
    first, *others = (embed_all(*route, sample, 4, 8)[0] for route in routes.values())
    cosine = min(float((first * other).sum(1).min()) for other in others)
    assert cosine > 0.9999, f"the answers differ: cosine {cosine}"
    print(f"Lowest cosine between the servers' answers: {cosine:.7f}")
    met = True
    for size, clients in WORKLOADS:
        rates: dict[str, list[float]] = {name: [] for name in routes}
        for seed in range(1, rounds + 1):
            for name, route in routes.items():
                rates[name].append(embed_all(*route, make_texts(texts, seed), size, clients)[1])
        medians = {name: statistics.median(values) for name, values in rates.items()}
        served, *references = medians.values()
        ratio = served / max(references)
        met &= ratio >= TARGET
        figures = ", ".join(f"{name} {rate:.0f}" for name, rate in medians.items())
        print(f"{size} a request, {clients} clients, texts/s: {figures}")
        print(f"  {ratio:.2f}x the better reference (target {TARGET}x)")
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference-python", type=Path, help="has sentence-transformers, FastAPI")
    parser.add_argument("--texts", type=int, default=256, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    python = options.reference_python or reference_environment()
    print(describe())
    cores = len(os.sched_getaffinity(0))
    with reference(python.absolute()) as theirs, serving(MINILM, "--workers", cores) as ours:
        met = compare(ours.port, theirs, options.texts, options.rounds)
    sys.exit(0 if met else "A target was missed.")


if __name__ == "__main__":
    main()
