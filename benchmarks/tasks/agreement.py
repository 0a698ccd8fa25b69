"""Serves popular Hub models by name, and holds `InferenceClient`'s answers to the originals'.

.cache/export/bin/python -m benchmarks.tasks.agreement [NAME...]

Each is asked alone, and then from 32 connections at once. DETR's original needs timm; without it,
its backbone is loaded as `ortserve export` loads it.
"""

import io
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

import numpy as np
import transformers
from huggingface_hub import InferenceClient
from PIL import Image
from sentence_transformers import SentenceTransformer
from sklearn.datasets import load_sample_images

from ortserve.app.export.originals import load_network
from ortserve.app.export.source import Source
from ortserve.app.formats import hub
from tests.images.files import on_its_side, saved
from tests.serving import serving

CONNECTIONS = 32
TEXTS = [
    "Angela Merkel met Emmanuel Macron of France at the Élysée, and loved it.",
    "Dull.",
    "Zoë left São Paulo for İstanbul 😀 to join the United Nations,\n\nwhich she regrets.",
    "Wolverhampton Wanderers were dreadful against Borussia Mönchengladbach. " * 12,
]
# scikit-learn's two photographs, by danielbuechele and vultilion, under CC BY 2.0.
TEMPLE, FLOWER = map(Image.fromarray, load_sample_images().images)
IMAGES = [saved(TEMPLE, "JPEG"), on_its_side(FLOWER, "JPEG"), saved(TEMPLE.convert("CMYK"), "JPEG")]
IMAGES += [saved(FLOWER.convert("RGBA"))]
SCENES = [
    saved(TEMPLE.crop((0, 267, 640, 427)), "JPEG"),
    on_its_side(FLOWER.crop((0, 150, 640, 310))),
]
MODELS: dict[str, tuple[str, list[Any], dict[str, Any]]] = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        "text-classification",
        TEXTS,
        {"top_k": 2},
    ),
    "dslim/bert-base-NER": ("token-classification", TEXTS, {"aggregation_strategy": "simple"}),
    "distilbert/distilbert-base-uncased": (
        "fill-mask",
        [f"{text} It was [MASK]." for text in TEXTS],
        {},
    ),
    "facebook/bart-large-mnli": (
        "zero-shot-classification",
        TEXTS[:3],
        {"candidate_labels": ["politics", "travel"]},
    ),
    "microsoft/resnet-50": ("image-classification", IMAGES, {}),
    "facebook/detr-resnet-50": ("object-detection", SCENES, {"threshold": 0.2}),
    "sentence-transformers/all-MiniLM-L6-v2": ("feature-extraction", TEXTS, {}),
}


def original(name: str, task: str) -> Callable[..., Any]:
    if task == "feature-extraction":
        return SentenceTransformer(name).encode  # type: ignore[no-any-return]
    model = name
    if task == "object-detection" and not find_spec("timm"):
        (source := Source(name)).fetch_weights(print)
        model = load_network(source, transformers.AutoModelForObjectDetection)
    pipeline = transformers.pipeline(
        task, model, image_processor=name if "image" in task or "object" in task else None
    )
    return lambda given, **asked: pipeline(
        Image.open(io.BytesIO(given)) if isinstance(given, bytes) else given, **asked
    )


def differences(got: Any, expected: Any) -> tuple[float, int]:
    """The largest in a score and in a box's side. All else must be equal."""
    if isinstance(expected, np.ndarray):
        return float(np.abs(got - expected).max()), 0
    if isinstance(expected, dict):
        pairs = zip(expected["labels"], expected["scores"], strict=True)
        expected = [{"label": label, "score": score} for label, score in pairs]
    score, side = 0.0, 0
    for ours, theirs in zip(got, expected, strict=True):
        for key, value in theirs.items():
            if key == "score":
                score = max(score, abs(ours.score - float(value)))
            elif key == "box":
                side = max(side, *(abs(getattr(ours.box, n) - at) for n, at in value.items()))
            else:
                assert getattr(ours, key) == value, (ours, theirs)
    return score, side


def check(name: str) -> bool:
    task, inputs, asked = MODELS[name]
    answer = original(name, task)
    expected = [answer(given, **asked) for given in inputs]
    # A large export takes longer than the wait for a server.
    hub.download(hub.Address.parse(f"hf://{name}"))
    with serving(f"it=hf://{name}", "--deadline-ms", 900_000) as server:

        def ask(number: int) -> tuple[float, int]:
            client = InferenceClient(model=f"{server.url}/models/it", token="none")
            got = getattr(client, task.replace("-", "_"))(inputs[number % len(inputs)], **asked)
            return differences(got, expected[number % len(inputs)])

        found = [ask(number) for number in range(len(inputs))]
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            found += pool.map(ask, range(CONNECTIONS))
    score, side = map(max, zip(*found, strict=True))
    count = sum(map(len, expected))
    print(f"{name}: {count} values agree; scores within {score:.1e}, boxes within {side} pixels")
    return count > 0 and score <= 1e-3 and side <= 1


if __name__ == "__main__":
    sys.exit(0 if all([check(name) for name in sys.argv[1:] or MODELS]) else "They differ.")  # noqa: C419
