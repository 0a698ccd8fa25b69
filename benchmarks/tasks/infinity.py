"""Texts a second from /v1/embeddings, against Infinity with each of its two engines.

python -m benchmarks.tasks.infinity

It installs Infinity under .cache/ the first time. The servers take turns on the same cores.
"""

import argparse
import base64
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.embeddings import WORKLOADS, make_texts
from benchmarks.hardware import describe
from benchmarks.tasks.measuring import ROOT, Target, peer, send_all
from tests.serving import MINILM, free_port, serving

ORIGINAL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ["infinity-emb[server,torch,optimum,logging]==0.0.78", "torch==2.13.0"]


def environment() -> Path:
    folder = ROOT / ".cache" / "infinity"
    if not (folder / "installed").exists():
        print(f"Installing Infinity into {folder}; this happens once")
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [folder / "bin/pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, PACKAGES[-1]], check=True)
        uv = [ROOT / ".venv/bin/uv", "pip", "install", "--quiet", "--python", folder]
        subprocess.run([*uv, *PACKAGES], check=True)
        (folder / "installed").touch()
    return folder


def body(texts: list[str]) -> bytes:
    return json.dumps({"model": "minilm", "input": texts, "encoding_format": "base64"}).encode()


def copy_export(folder: str) -> None:
    """What ortserve serves. With optimum 2, Infinity finds a graph only in its working folder."""
    for name in ("onnx/model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(MINILM.removeprefix("hf://"), name), folder)


def infinity(engine: str, folder: str) -> contextlib.AbstractContextManager[Target]:
    port, model = free_port(), ORIGINAL if engine == "torch" else "."
    command = [environment() / "bin/infinity_emb", "v2", "--model-id", model]
    command += ["--engine", engine, "--served-model-name", "minilm", "--no-model-warmup"]
    command += ["--host", "127.0.0.1", "--port", port, "--log-level", "warning", "--device", "cpu"]
    command += ["--no-bettertransformer", "--pooling-method", "mean"]
    variables = os.environ | {"DO_NOT_TRACK": "1", "INFINITY_HOME": str(environment() / "home")}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    if engine == "optimum":
        # It keeps its optimised graph there.
        variables["HF_HUB_CACHE"] = f"{folder}/cache"
    return peer(command, port, "/embeddings", body(["ready"]), env=variables, cwd=folder)


def vectors_of(replies: list[bytes]) -> np.ndarray:
    items = (item for reply in replies for item in json.loads(reply)["data"])
    return np.array([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in items])


def measure(name: str, target: Target, texts: list[str]) -> np.ndarray:
    send_all(target, [body(texts[:8])], 1)
    for size, clients in WORKLOADS:
        bodies = [body(texts[start : start + size]) for start in range(0, len(texts), size)]
        result = send_all(target, bodies, clients)
        figures = (
            f"{result.per_second * size:.0f} texts/s, {result.cpu_ms / size:.1f} CPU ms a text"
        )
        print(f"{name}, {size} a request: {figures}")
    return vectors_of(result.replies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=256, help="a multiple of 32")
    texts = make_texts(parser.parse_args().texts, 1)
    print(describe())
    with serving(f"minilm={MINILM}", "--workers", len(os.sched_getaffinity(0))) as server:
        ours = measure("ortserve", Target(server.process.pid, server.port, "/v1/embeddings"), texts)
    with tempfile.TemporaryDirectory() as folder:
        copy_export(folder)
        for engine in ("optimum", "torch"):
            with infinity(engine, folder) as target:
                theirs = measure(f"Infinity ({engine})", target, texts)
            print(f"  lowest cosine to ortserve's vectors: {(ours * theirs).sum(1).min():.5f}")


if __name__ == "__main__":
    main()
