"""What users write today: a pipeline of transformers behind FastAPI. MODEL names the model."""

import base64
import io
import os
from functools import partial
from importlib.util import find_spec
from typing import Any

import transformers
from fastapi import FastAPI
from PIL import Image
from pydantic import BaseModel
from sentence_transformers import SparseEncoder

from ortserve.app.export import backbones
from ortserve.app.export.originals import load_network
from ortserve.app.export.source import Source
from tests import speech


def load(name: str) -> Any:
    if name.endswith("splade"):
        return partial(weights, SparseEncoder(name))
    if "distilbert" in name:
        return transformers.pipeline("fill-mask", name)
    if "mnli" in name:
        return partial(ranked, transformers.pipeline("zero-shot-classification", name))
    if "whisper" in name or "wav2vec2" in name:
        hear = transformers.pipeline("automatic-speech-recognition", name)
        greedy = {"generate_kwargs": {"num_beams": 1}} if "whisper" in name else {}
        return lambda file: hear(speech.decode(base64.b64decode(file), speech.RATE), **greedy)
    see = load_for_pictures(name)
    return lambda file, **asked: see(Image.open(io.BytesIO(base64.b64decode(file))), **asked)


def weights(encoder: Any, text: str) -> Any:
    vector = encoder.encode(text, show_progress_bar=False).coalesce()
    return {"indices": vector.indices()[0].tolist(), "values": vector.values().tolist()}


def ranked(pipeline: Any, text: str, **asked: Any) -> Any:
    found = pipeline(text, **asked)
    return [{"label": a, "score": b} for a, b in zip(found["labels"], found["scores"], strict=True)]


def load_for_pictures(name: str) -> Any:
    if "dinov2" in name:
        pipeline = transformers.pipeline("image-feature-extraction", name)
        return lambda image: pipeline(image, pool=True)[0]
    if "siglip" in name:
        # Its own class needs SentencePiece.
        tokenizer = transformers.TokenizersBackend.from_pretrained(name)
        return transformers.pipeline("zero-shot-image-classification", name, tokenizer=tokenizer)
    if find_spec("timm"):
        return transformers.pipeline("image-classification", name)
    # The same weights in transformers' ResNet, with timm's crop of a square picture.
    (source := Source(name)).fetch_weights(print)
    own, saved = (
        backbones.timm_classifier(source.config.values),
        source.config.get("pretrained_cfg"),
    )
    network = load_network(source, transformers.AutoModelForImageClassification, **own)
    processor = transformers.ViTImageProcessorPil(
        do_resize=False, image_mean=saved["mean"], image_std=saved["std"]
    )
    pipeline = transformers.pipeline("image-classification", network, image_processor=processor)
    return lambda image: pipeline(image.resize((235, 235)).crop((6, 6, 230, 230)))


app, answer = FastAPI(), load(os.environ["MODEL"])


class Body(BaseModel):
    inputs: str
    parameters: dict[str, Any] = {}


@app.post("/threads")
def in_threads(body: Body) -> Any:
    return answer(body.inputs, **body.parameters)


@app.post("/blocking")
async def blocking(body: Body) -> Any:
    return in_threads(body)
