"""The shape of the images that a model's preprocessor_config.json makes."""

import contextlib
from pathlib import Path

from ortserve.app.errors import UserError
from ortserve.app.formats.files import read_json

_LARGEST_SIDE = 8192


def image_shape(folder: Path) -> tuple[int, int, int] | None:
    """Channels, height and width. Only a hint of what to prepare, so a bad file gives None."""
    with contextlib.suppress(UserError):
        settings = read_json(folder / "preprocessor_config.json")
        cropped = settings.get("do_center_crop", True) and settings.get("crop_size")
        # Where only the shortest edge is set and nothing crops, a square is one of many sizes.
        match cropped or settings.get("size"):
            case {"height": int(height), "width": int(width)}:
                pass
            case int(height) | {"shortest_edge": int(height)}:
                width = height
            case _:
                return None
        channels = read_json(folder / "config.json").get("num_channels", 3)
        if isinstance(channels, int) and all(
            0 < size <= _LARGEST_SIDE for size in (channels, height, width)
        ):
            return channels, height, width
    return None
