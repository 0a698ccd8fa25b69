"""One JPEG, text or recording a request from 32 clients, against a pipeline behind FastAPI.

.cache/export/bin/python -m benchmarks.tasks.pipelines MODEL [--precision int8]

Both servers and the load share this machine's cores, and the servers take turns. `splade` is
DistilBERT with its logits lowered until its vectors are sparse, so it has a real one's cost alone.
"""

import argparse
import base64
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sentence_transformers import SparseEncoder
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sparse_encoder.modules import SpladePooling
from sklearn.datasets import load_sample_images

import ortserve
from benchmarks.embeddings import make_texts
from benchmarks.hardware import describe
from benchmarks.tasks.measuring import ROOT, Target, peer, send_all
from ortserve.app.export import export_model
from tests import speech
from tests.images.files import saved
from tests.serving import free_port

LABELS = {"candidate_labels": ["a temple", "a flower", "a lake", "a tree", "a cat"]}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "dinov2": ("facebook/dinov2-small", {}),
    "timm": ("timm/resnet18.a1_in1k", {}),
    "siglip": ("google/siglip-base-patch16-224", LABELS),
    "masks": ("distilbert/distilbert-base-uncased", {}),
    "zero-shot": ("facebook/bart-large-mnli", {"candidate_labels": ["travel", "food", "music"]}),
    "whisper": ("openai/whisper-base", {}),
    "wav2vec2": ("facebook/wav2vec2-base-960h", {}),
    "splade": (str(ROOT / ".cache/benchmarks/splade"), {}),
}
OF_TEXTS = ("masks", "zero-shot", "splade")
TARGET, CLIENTS = 2.0, 32


def make_inputs(model: str, count: int) -> list[str]:
    if model in OF_TEXTS:
        return [text + " [MASK]." * (model == "masks") for text in make_texts(count, 0)]
    if model in ("whisper", "wav2vec2"):
        files = [speech.encode(speech.samples_of(name)) for name in speech.REFERENCES["plain"]]
        return [base64.b64encode(files[n % len(files)]).decode() for n in range(count)]
    photos = list(map(Image.fromarray, load_sample_images().images))
    crops = (photos[n % 2].crop((n % 200, 0, n % 200 + 427, 427)) for n in range(count))
    return [base64.b64encode(saved(crop, "JPEG")).decode() for crop in crops]


def make_splade(folder: str) -> str:
    """Gives the folder of its export."""
    if not os.path.isdir(export := f"{folder}-onnx"):
        encoder = Transformer(MODELS["masks"][0], transformer_task="fill-mask")
        encoder.auto_model.vocab_projector.bias.data -= 5
        SparseEncoder(modules=[encoder, SpladePooling()]).save(folder, create_model_card=False)
        export_model(folder, Path(export), None, print)
    return export


def as_dense(vector: dict[str, Any]) -> Any:
    return np.bincount(vector["indices"], vector["values"], 30522)


def agreement(ours: list[bytes], theirs: list[bytes]) -> str:
    pairs = [(json.loads(a), json.loads(b)) for a, b in zip(ours, theirs, strict=True)]
    if "text" in pairs[0][0]:
        same = sum(a["text"] == b["text"].strip() for a, b in pairs)
        return f"the same text for {same} of {len(pairs)}"
    if "indices" in pairs[0][0]:
        print(f"{np.mean([len(b['indices']) for _, b in pairs]):.0f} weights a text")
        pairs = [(as_dense(a), as_dense(b)) for a, b in pairs]
    if isinstance(pairs[0][0][0], dict):
        key = "label" if "label" in pairs[0][0][0] else "token"
        same = sum(a[0][key] == b[0][key] for a, b in pairs)
        worst = max(abs(a[0]["score"] - b[0]["score"]) for a, b in pairs)
        return f"the same best {key} for {same} of {len(pairs)}, its score within {worst:.1e}"
    lowest = min(np.dot(a, b) / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs)
    return f"lowest cosine {lowest:.5f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--precision", default="fp32")
    options = parser.parse_args()
    name, parameters = MODELS[options.model]
    inputs, port = make_inputs(options.model, options.requests), free_port()
    bodies = [json.dumps({"inputs": each, "parameters": parameters}).encode() for each in inputs]
    source = make_splade(name) if options.model == "splade" else f"hf://{name}"
    print(describe())
    command = [sys.executable, "-m", "uvicorn", "benchmarks.tasks.pipelines_reference:app"]
    command += ["--port", str(port), "--log-level", "warning"]
    flags: Any = {"precision": options.precision, "deadline_ms": 120_000, "port": free_port()}
    with (
        peer(command, port, "/threads", bodies[0], env=os.environ | {"MODEL": name}) as theirs,
        ortserve.serve(f"it={source}", **flags) as server,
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
            print(f"{label}: {done.per_second:.1f} requests/s, {done.cpu_ms:.0f} CPU ms each")
    ratio = rounds[0].per_second / max(each.per_second for each in rounds[1:])
    print(f"Answers: {agreement(rounds[0].replies, rounds[1].replies)}")
    print(f"{ratio:.2f}x the better reference (target {TARGET}x)")
    sys.exit(0 if ratio >= TARGET else "The target was missed.")


if __name__ == "__main__":
    main()
