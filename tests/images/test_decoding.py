import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from ortserve.app.errors import Invalid, TooLarge
from ortserve.app.images.decoding import prepare_image
from ortserve.app.images.settings import ImageSettings
from tests.images.files import on_its_side, picture, saved

PLAIN = {"processor": "ViT", "resample": 2, "scale": (1, 1, 1), "shift": (0, 0, 0)}
AS_IT_IS = ImageSettings(**PLAIN)
IMAGE, GREY = picture(), picture().convert("L")


@pytest.mark.parametrize(
    ("file", "original"),
    [
        (on_its_side(IMAGE), IMAGE),
        (saved(IMAGE.convert("CMYK"), "TIFF"), IMAGE),
        (saved(Image.merge("RGBA", [*IMAGE.split(), GREY])), IMAGE),
        (saved(IMAGE, "WEBP", lossless=True), IMAGE),
        (saved(GREY, "GIF", save_all=True, append_images=[picture(seed=1)]), GREY),
        (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    ],
    ids=["rotated", "cmyk", "alpha", "webp", "animated", "16 bits"],
)
def test_a_file_as_it_is_saved_gives_the_plain_pixels(file, original):
    pixels, width, height = prepare_image(file, AS_IT_IS)
    assert (width, height) == original.size
    assert np.array_equal(pixels, np.asarray(original.convert("RGB")))


def png_that_claims(width, height):
    file = saved(IMAGE)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("file", "error", "message"),
    [
        (png_that_claims(8001, 8000), TooLarge, "64,000,000 pixels"),
        (png_that_claims(90000, 90000), TooLarge, "64,000,000 pixels"),
        (saved(IMAGE, "JPEG")[:900], Invalid, "cut short"),
        (b"", Invalid, "is empty"),
        (saved(IMAGE, "EPS"), Invalid, "none of JPEG, PNG"),
        (saved(picture(1, 9000)), Invalid, "1 x 9000, too thin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used_is_explained(file, error, message):
    with pytest.raises(error, match=message):
        prepare_image(file, ImageSettings(shortest_edge=256, **PLAIN))


@pytest.mark.parametrize("resample", range(6))
@pytest.mark.parametrize("size", [(640, 480), (91, 57), (57, 91), (300, 32), (40, 20)])
def test_a_crop_has_the_pixels_of_the_whole_resized_image(size, resample):
    image = picture(*size)
    for crop in ((24, 21), (35, 70)):
        settings = ImageSettings(
            processor="CLIP", shortest_edge=32, crop=crop, resample=resample, scale=(), shift=()
        )
        rows, columns = settings.resized(*size[::-1])
        top, left = (rows - crop[0]) // 2, (columns - crop[1]) // 2
        whole = image.resize((columns, rows), resample)
        expected = whole.crop((left, top, left + crop[1], top + crop[0]))
        got = prepare_image(saved(image, "BMP"), settings).pixels
        np.testing.assert_array_equal(got, np.asarray(expected))


@pytest.mark.parametrize("kind", ["PNG", "GIF", "TIFF"])
def test_ink_on_a_transparent_ground_is_ink_on_white(kind):
    ink = Image.new("RGBA", (4, 4))
    ink.putpixel((0, 0), (0, 0, 0, 255))
    pixels = prepare_image(saved(ink, kind), AS_IT_IS).pixels
    assert pixels.reshape(16, 3).tolist() == [[0] * 3] + [[255] * 3] * 15


@pytest.mark.parametrize(
    ("stored", "seen"),
    [
        ([(255, 255, 255, 255), (0, 0, 0, 0)], [255, 0]),
        ([(255, 255, 255, 255), (255, 255, 255, 0)], [255, 0]),
        ([(0, 0, 0, 255), (0, 0, 0, 55)], [0, 200]),
        ([(10, 10, 10, 0), (90, 90, 90, 0)], [10, 90]),
    ],
    ids=["white ink", "white on hidden white", "drawn in alpha", "no alpha meant"],
)
def test_no_drawing_is_lost_with_its_alpha(stored, seen):
    file = saved(Image.fromarray(np.array([stored], np.uint8)))
    assert prepare_image(file, AS_IT_IS).pixels[0].tolist() == [[level] * 3 for level in seen]


def test_memory_is_asked_for_before_any_pixel_is_decoded():
    def hold(size):
        raise TooLarge(size)

    with pytest.raises(TooLarge, match=str(8 * 7000 * 7000)):
        prepare_image(png_that_claims(7000, 7000), AS_IT_IS, hold)
