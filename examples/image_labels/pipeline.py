import asyncio
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from pydantic import Field

LABELS = Path(__file__).with_name("labels.txt").read_text(encoding="utf-8").splitlines()
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
SIDE = 224
# The share of the shorter side that the model was evaluated on.
CROP = 0.875
# A small file can unpack to gigabytes.
MAX_PIXELS = 64_000_000


@dataclass
class Label:
    label: str
    score: float


async def predict(
    models: Any, image: bytes, top: Annotated[int, Field(ge=1, le=1000)] = 5
) -> list[Label]:
    """What a photograph shows, among ImageNet's 1000 classes, likeliest first."""
    pixels = await asyncio.to_thread(decode, image)
    scores = (await models["resnet"](pixels=pixels[None]))["scores"][0]
    return [Label(LABELS[index], float(scores[index])) for index in np.argsort(-scores)[:top]]


def decode(file: bytes) -> NDArray[np.uint8]:
    try:
        image = Image.open(io.BytesIO(file), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"image has more than {MAX_PIXELS} pixels")
        upright = as_rgb(ImageOps.exif_transpose(image))
    except UnidentifiedImageError:
        raise ValueError(f"image is none of {', '.join(FORMATS)}") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"image cannot be decoded: {error}") from None
    side = min(upright.size) * CROP
    left, top = (upright.width - side) / 2, (upright.height - side) / 2
    middle = (left, top, left + side, top + side)
    return np.asarray(upright.resize((SIDE, SIDE), Image.Resampling.BICUBIC, middle))


def as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Converting 16-bit grey directly would clip it to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        # Transparent pixels may hold any colour, so show them as a page would: white.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
