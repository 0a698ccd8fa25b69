"""One JPEG a request from 32 clients, against transformers' pipeline behind FastAPI.

.cache/export/bin/python -m benchmarks.tasks.pictures dinov2|timm|siglip [--precision int8]

Both servers and the load share this machine's cores, and the servers take turns.
"""

import argparse
import base64
import json
import os
import sys
from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

import ortserve
from benchmarks.hardware import describe
from benchmarks.tasks.measuring import Target, peer, send_all
from tests.images.files import saved
from tests.serving import free_port

LABELS = {"candidate_labels": ["a temple", "a flower", "a lake", "a tree", "a cat"]}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "dinov2": ("facebook/dinov2-small", {}),
    "timm": ("timm/resnet18.a1_in1k", {}),
    "siglip": ("google/siglip-base-patch16-224", LABELS),
}
TARGET, CLIENTS = 2.0, 32


def make_bodies(count: int, parameters: dict[str, Any]) -> list[bytes]:
    photos = list(map(Image.fromarray, load_sample_images().images))
    crops = (photos[n % 2].crop((n % 200, 0, n % 200 + 427, 427)) for n in range(count))
    files = (base64.b64encode(saved(crop, "JPEG")).decode() for crop in crops)
    return [json.dumps({"inputs": file, "parameters": parameters}).encode() for file in files]


def agreement(ours: list[bytes], theirs: list[bytes]) -> str:
    pairs = [(json.loads(a), json.loads(b)) for a, b in zip(ours, theirs, strict=True)]
    if isinstance(pairs[0][0][0], dict):
        same = sum(a[0]["label"] == b[0]["label"] for a, b in pairs)
        worst = max(abs(a[0]["score"] - b[0]["score"]) for a, b in pairs)
        return f"the same best label for {same} of {len(pairs)}, its score within {worst:.1e}"
    lowest = min(np.dot(a, b) / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs)
    return f"lowest cosine {lowest:.5f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--pictures", type=int, default=64)
    parser.add_argument("--precision", default="fp32")
    options = parser.parse_args()
    name, parameters = MODELS[options.model]
    bodies, port = make_bodies(options.pictures, parameters), free_port()
    print(describe())
    command = [sys.executable, "-m", "uvicorn", "benchmarks.tasks.pictures_reference:app"]
    command += ["--port", str(port), "--log-level", "warning"]
    flags: Any = {"precision": options.precision, "deadline_ms": 120_000, "port": free_port()}
    with (
        peer(command, port, "/threads", bodies[0], env=os.environ | {"MODEL": name}) as theirs,
        ortserve.serve(f"it=hf://{name}", **flags) as server,
    ):
        targets = {
            "ortserve": Target(server.pid, flags["port"], "/models/it"),
            "FastAPI def": theirs,
            "FastAPI async def": theirs._replace(path="/blocking"),
        }
        rounds = []
        for label, target in targets.items():
            send_all(target, bodies[:2], 2)
            rounds.append(done := send_all(target, bodies, CLIENTS))
            print(f"{label}: {done.per_second:.1f} pictures/s, {done.cpu_ms:.0f} CPU ms each")
    ratio = rounds[0].per_second / max(each.per_second for each in rounds[1:])
    print(f"Answers: {agreement(rounds[0].replies, rounds[1].replies)}")
    print(f"{ratio:.2f}x the better reference (target {TARGET}x)")
    sys.exit(0 if ratio >= TARGET else "The target was missed.")


if __name__ == "__main__":
    main()
