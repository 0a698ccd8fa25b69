import json

import pytest

from ortserve.app.formats.saved import Unfit
from ortserve.app.images.settings import FILENAME, PROCESSOR, read_settings


def read(folder, name, **stated):
    (folder / FILENAME).write_text(json.dumps({"image_processor_type": name, **stated}))
    return read_settings(folder, None)


@pytest.mark.parametrize(("name", "crop"), [("Segformer", None), ("Detr", None), ("ViT", (24, 24))])
def test_only_a_processor_that_can_crop_does(tmp_path, name, crop):
    assert read(tmp_path, name, size=32, do_center_crop=True, crop_size=24).crop == crop


@pytest.mark.parametrize(
    "stated",
    [{"use_square_size": True}, {"data_format": "channels_last"}, {"do_sharpen": True}],
    ids=str,
)
def test_a_setting_that_is_not_applied_is_refused_by_name(tmp_path, stated):
    with pytest.raises(Unfit, match=f"sets {min(stated)} to"):
        read(tmp_path, "CLIP", **stated)


def test_a_whole_processors_file_comes_first(tmp_path):
    nested = {"image_processor": {"image_processor_type": "ViTImageProcessor", "size": 40}}
    (tmp_path / PROCESSOR).write_text(json.dumps(nested))
    assert read(tmp_path, "ViT", size=32).size == (40, 40)
