"""Decodes, turns and resizes an image as transformers' pipelines do."""

import io
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, ImageStat, UnidentifiedImageError

from ortserve.app.errors import Invalid, TooLarge
from ortserve.app.images.settings import ImageSettings
from ortserve.workers.ipc.tensors import Array

# Room for a camera's 61 megapixels. Decoded, a pixel takes four bytes.
MAX_PIXELS = 64_000_000
# Pillow's other formats are rare, and some of them start another program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# A mean level of grey, above which a drawing would hardly show on white.
_LIGHT = 223

# Pillow warns of what the limit above refuses, and of flaws that it reads past.
warnings.filterwarnings("ignore", module=r"PIL\.")

# Counts so many bytes against the server's memory for the length of a block.
Hold = Callable[[int], AbstractContextManager[object]]


class Picture(NamedTuple):
    # Bytes, as [height, width, 3].
    pixels: Array
    # Of the file's image, once upright.
    width: int
    height: int


def prepare_image(
    file: bytes | memoryview, settings: ImageSettings, hold: Hold = nullcontext
) -> Picture:
    """Blocks, without the GIL. Raises Invalid or TooLarge, or what `hold` does."""
    with _explained(file):
        image: Image.Image = Image.open(io.BytesIO(file), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
    resized = min(math.prod(settings.resized(image.height, image.width)), MAX_PIXELS)
    # Each step makes a copy of the last one's pixels.
    with hold(2 * 4 * max(image.width * image.height, resized)), closing(image):
        with _explained(file):
            plain = _upright_rgb(image)
        return _resized(plain, settings)


def _resized(image: Image.Image, settings: ImageSettings) -> Picture:
    width, height = image.size
    rows, columns = settings.resized(height, width)
    if not 0 < rows * columns <= MAX_PIXELS:
        raise Invalid(
            f"the image is {width} x {height}, too thin for this model, which would resize it "
            f"to {columns} x {rows}"
        )
    if settings.crop and width > height and rows <= height:
        # Pillow resizes across and then down, so columns that are cropped need only the first.
        # Its `box` would save more, but changes a few pixels by one level.
        image = image.resize((columns, height), settings.resample)
        image = _middle(image, height, columns := settings.crop[1], settings)
    image = image.resize((columns, rows), settings.resample)
    if settings.crop:
        image = _middle(image, *settings.crop, settings)
    return Picture(np.asarray(image), width, height)


def _middle(image: Image.Image, rows: int, columns: int, settings: ImageSettings) -> Image.Image:
    """Where the image is the smaller, black surrounds it."""
    whole = round if settings.rounds_crop else math.floor
    top, left = whole((image.height - rows) / 2), whole((image.width - columns) / 2)
    return image.crop((left, top, left + columns, top + rows))


def _upright_rgb(image: Image.Image) -> Image.Image:
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    # Converting would clip 16 bits to white.
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    return _on_a_ground(image.convert("RGBA"))


def _on_a_ground(image: Image.Image) -> Image.Image:
    """What nobody sees is mostly stored as black or white, which would swallow ink like it."""
    alpha, colours = image.getchannel("A"), image.convert("RGB")
    # Some programs write an alpha of 0 throughout, and mean none.
    if alpha.getbbox():
        is_light = ImageStat.Stat(colours.convert("L"), alpha).mean[0] > _LIGHT
        # Where all has one colour, the drawing is in the alpha alone.
        is_stencil = colours.getcolors(1) is not None
        unseen = ImageOps.invert(alpha) if is_stencil else alpha.point([255] + [0] * 255)
        colours.paste("black" if is_light else "white", mask=unseen)
    return colours


@contextmanager
def _explained(file: bytes | memoryview) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise TooLarge(f"the image has more than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        problem = f"is none of {', '.join(FORMATS)}" if len(file) else "is empty"
        raise Invalid(f"the image file {problem}") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise Invalid(f"the image file is damaged or cut short: {str(error)[:200]}") from None
