"""The server's own steps, against those of transformers."""

import json

import numpy as np
import pytest
import transformers as hf

from ortserve.app.formats.saved import Unfit
from ortserve.app.images import settings
from ortserve.app.images.decoding import prepare_image
from tests.images.files import picture, saved

SIZES = [(64, 48), (33, 50), (40, 40), (301, 37), (23, 170), (48, 64), (49, 48)]
SETTINGS = [
    {"size": 48},
    {"size": 48, "max_size": 70, "resample": 1, "do_normalize": False, "crop_size": 55},
    {"size": {"shortest_edge": 48}, "crop_size": {"height": 21, "width": 30}, "do_rescale": False},
    {"size": 48, "do_center_crop": True, "crop_size": 30, "do_pad": True, "crop_pct": 1.0},
    {"size": 400, "do_center_crop": True, "crop_size": [20, 31], "do_reduce_labels": True},
    {"size": 40, "default_to_square": False, "image_mean": 0.3, "rescale_factor": 0.01},
    {"size": 40, "default_to_square": True, "do_center_crop": False},
    {"size": {"shortest_edge": 40, "longest_edge": 64}, "do_convert_rgb": False},
    {"do_resize": False, "do_center_crop": True, "crop_size": 32, "data_format": "channels_first"},
]


@pytest.mark.parametrize("name", settings._PROCESSORS)
def test_each_image_processor_gives_the_same_pixels(tmp_path, name):
    compared = 0
    for stated in ({}, *SETTINGS):
        (tmp_path / settings.FILENAME).write_text(
            json.dumps({"image_processor_type": f"{name}ImageProcessor", **stated})
        )
        try:
            ours = settings.read_settings(tmp_path, None)
        except Unfit:
            # It would crop twice, or has no shortest edge to crop by.
            assert name == "ConvNext" and {"do_center_crop", "default_to_square"} & {*stated}
            continue
        theirs = getattr(hf, f"{name}ImageProcessorPil").from_pretrained(tmp_path)
        for size in SIZES if stated else SIZES[:1]:
            try:
                expected = theirs(images=picture(*size))["pixel_values"][0]
            except ValueError:
                # Those for detection take no shortest edge alone, and may round a side to 0.
                assert "Detr" in name or name == "Yolos"
                continue
            pixels = prepare_image(saved(picture(*size), "BMP"), ours).pixels
            got = (pixels * np.array(ours.scale) + ours.shift).transpose(2, 0, 1)
            np.testing.assert_allclose(got, expected, atol=1e-3, err_msg=f"{stated} {size}")
            compared += 1
    assert compared
