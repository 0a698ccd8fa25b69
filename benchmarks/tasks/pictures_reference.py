"""What users write today: a pipeline of transformers behind FastAPI. MODEL names the model."""

import base64
import io
import os
from importlib.util import find_spec
from typing import Any

import transformers
from fastapi import FastAPI
from PIL import Image
from pydantic import BaseModel

from ortserve.app.export import backbones
from ortserve.app.export.originals import load_network
from ortserve.app.export.source import Source


def load(name: str) -> Any:
    if "dinov2" in name:
        pipeline = transformers.pipeline("image-feature-extraction", name)
        return lambda image: pipeline(image, pool=True)[0]
    if "siglip" in name:
        # Its own class needs SentencePiece.
        tokenizer = transformers.TokenizersBackend.from_pretrained(name)
        return transformers.pipeline("zero-shot-image-classification", name, tokenizer=tokenizer)
    if find_spec("timm"):
        return transformers.pipeline("image-classification", name)
    # The same weights in transformers' ResNet, with the processor that is nearest to timm's.
    (source := Source(name)).fetch_weights(print)
    own, saved = (
        backbones.timm_classifier(source.config.values),
        source.config.get("pretrained_cfg"),
    )
    network = load_network(source, transformers.AutoModelForImageClassification, **own)
    processor = transformers.ConvNextImageProcessorPil(
        size=224, crop_pct=saved["crop_pct"], image_mean=saved["mean"], image_std=saved["std"]
    )
    return transformers.pipeline("image-classification", network, image_processor=processor)


app, answer = FastAPI(), load(os.environ["MODEL"])


class Body(BaseModel):
    inputs: str
    parameters: dict[str, Any] = {}


@app.post("/threads")
def in_threads(body: Body) -> Any:
    return answer(Image.open(io.BytesIO(base64.b64decode(body.inputs))), **body.parameters)


@app.post("/blocking")
async def blocking(body: Body) -> Any:
    return in_threads(body)
