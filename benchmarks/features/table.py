"""The features. A new task is one more entry in FEATURES."""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks.features import bare
from tests import speech
from tests.images.files import saved

WORDS = [word for word in topics["types"].split() if word.rstrip(".,").isalpha()]
# Each request gets a number of its own in this place, or its prompt would be found in the KV cache.
FRESH = "@NUMBER@"
QUESTION = "What does the method return?"


@dataclass(frozen=True)
class Feature:
    name: str
    # The Hub's name of a model to export, or with hf:// of one that is in ONNX already.
    source: str
    # Each makes the rows of one request.
    small: Callable[[], list]
    large: Callable[[], list]
    # Its own route, and from the rows that request's arguments for httpx.
    path: str
    request: Callable[[list], dict]
    # From its folder, the rows and a graph's inputs: the tensors. None where it takes none.
    feed: Callable | None = bare.text_feed
    # A row as a line of the input of `ortserve predict`, or as a file. None where that takes none.
    line: Callable[[object], dict | bytes] | None = lambda row: {"text": row}
    # Makes a function that does the same work in ONNX Runtime alone.
    bare: Callable = bare.one_run


def texts(count, words):
    """Prose from Python's own manual."""
    return lambda: [" ".join(WORDS[n * words : (n + 1) * words]) for n in range(count)]


def pairs(count, words):
    return lambda: [(QUESTION, text) for text in texts(count, words)()]


def masked(count, words):
    return lambda: [f"{text} [MASK]." for text in texts(count, words)()]


def premises(count, words):
    return lambda: [(text, "This example is code.") for text in texts(count, words)()]


def photos(count, size):
    """One of scikit-learn's photographs, by danielbuechele, under CC BY 2.0."""
    return lambda: (
        [saved(Image.fromarray(load_sample_images().images[0]).resize(size), "JPEG")] * count
    )


def recording(*names):
    return lambda: [speech.encode(np.concatenate([speech.samples_of(name) for name in names]))]


def numbers(count):
    return lambda: np.random.default_rng(0).random((count, 16), "f4").tolist()


def pixels(*sizes):
    """`sizes` are the height and the width to which the model's settings resize the photos."""
    return lambda _, rows, inputs: {
        name: bare.filled(*kind, len(rows), *sizes) for name, kind in inputs.items()
    }


def as_json(make):
    return lambda rows: {"content": json.dumps(make(rows)).encode()}


def as_files(rows):
    if len(rows) == 1:
        return {"content": rows[0]}
    return {
        "content": json.dumps({"inputs": [base64.b64encode(r).decode() for r in rows]}).encode()
    }


def asking(pair):
    return {"question": pair[0], "context": pair[1]}


HUB = "/models/model"
INPUTS = as_json(lambda rows: {"inputs": rows})
FEATURES = [
    Feature(
        "tensors", "tiny", numbers(1), numbers(16_384),
        "/v1/models/model:predict", as_json(lambda rows: {"instances": rows}),
        feed=lambda _, rows, inputs: {"x": np.array(rows, "f4")}, line=lambda row: {"x": row},
    ),
    Feature(
        "embeddings", "sentence-transformers/all-MiniLM-L6-v2", texts(1, 12), texts(16, 150),
        "/v1/embeddings", as_json(lambda rows: {"input": rows}),
    ),
    Feature(
        "rerank", "cross-encoder/ms-marco-MiniLM-L6-v2", pairs(1, 20), pairs(16, 150),
        "/v1/rerank", as_json(lambda rows: {"query": QUESTION, "documents": [r[1] for r in rows]}),
        line=None,
    ),
    Feature(
        "classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        texts(1, 12), texts(8, 150), HUB, INPUTS,
    ),
    Feature("ner", "dslim/bert-base-NER", texts(1, 12), texts(4, 150), HUB, INPUTS),
    Feature(
        "qa", "distilbert/distilbert-base-cased-distilled-squad", pairs(1, 30), pairs(4, 250),
        HUB, as_json(lambda rows: {"inputs": list(map(asking, rows))}), line=asking,
    ),
    Feature(
        "masks", "distilbert/distilbert-base-uncased", masked(1, 12), masked(4, 150), HUB, INPUTS,
    ),
    Feature(
        "zero-shot", "facebook/bart-large-mnli", premises(1, 12), premises(2, 150), HUB,
        as_json(lambda rows: {
            "inputs": [row[0] for row in rows], "parameters": {"candidate_labels": ["code"]},
        }),
        line=None,
    ),
    Feature(
        "vectors", "facebook/dinov2-small", photos(1, (640, 427)), photos(4, (4000, 2669)),
        HUB, as_files, feed=pixels(224, 224), line=bytes,
    ),
    Feature(
        "timm", "timm/resnet18.a1_in1k", photos(1, (640, 427)), photos(4, (4000, 2669)),
        HUB, as_files, feed=pixels(224, 224), line=bytes,
    ),
    Feature(
        "images", "microsoft/resnet-50", photos(1, (640, 427)), photos(4, (4000, 2669)),
        HUB, as_files, feed=pixels(224, 224), line=bytes,
    ),
    Feature(
        "detection", "facebook/detr-resnet-50", photos(1, (640, 160)), photos(1, (6000, 1500)),
        HUB, as_files, feed=pixels(333, 1333), line=bytes,
    ),
    Feature(
        "chat", "HuggingFaceTB/SmolLM2-135M-Instruct", texts(1, 12), texts(1, 500),
        "/v1/chat/completions",
        as_json(lambda rows: {
            "messages": [{"role": "user", "content": f"{FRESH} {rows[0]}"}],
            "max_tokens": 24, "temperature": 0,
        }),
        feed=None, line=None, bare=bare.chat,
    ),
    Feature(
        "transcription", speech.WHISPER, recording("go-forward"),
        recording(*["austen-870", "austen-880", "austen-930"] * 3),
        "/v1/audio/transcriptions",
        lambda rows: {
            "files": {"file": rows[0]},
            "data": {"language": "en", "response_format": "verbose_json"},
        },
        feed=None, line=bytes, bare=bare.transcription,
    ),
    Feature(
        "ctc", "facebook/wav2vec2-base-960h", recording("go-forward"),
        recording("austen-870", "austen-880", "austen-930"), HUB, as_files,
        feed=lambda _, rows, inputs: {"input_values": speech.decode(rows[0], speech.RATE)[None]},
        line=bytes,
    ),
    Feature(
        "speech", speech.VOICE, texts(1, 8), texts(1, 40),
        "/v1/audio/speech", as_json(lambda rows: {"input": rows[0]}),
        feed=bare.phonemes, bare=bare.voice,
    ),
]  # fmt: skip
