"""What timm's `pretrained_cfg`, a section of config.json, does to an image."""

from ortserve.app.formats.saved import SavedSettings
from ortserve.app.images.settings import IMAGENET, ImageSettings, normalising, sides

SECTION = "pretrained_cfg"
_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}
_DEFAULTS: dict[str, object] = {
    "input_size": [3, 224, 224],
    "interpolation": "bicubic",
    "crop_mode": "center",
}
_DEFAULTS |= {"crop_pct": 0.875, "mean": IMAGENET["image_mean"], "std": IMAGENET["image_std"]}
_HARMLESS = {
    # Sizes that timm uses only when asked to.
    *("test_input_size", "test_crop_pct", "min_input_size", "fixed_input_size"),
    # For loading and changing the network.
    *("custom_load", "num_classes", "label_offset", "pool_size", "first_conv", "classifier"),
    # About the model.
    *("architecture", "tag", "license", "description", "notes", "origin_url", "paper_ids"),
    *("paper_name", "label_names", "label_descriptions", "url", "hf_hub_id", "hf_hub_filename"),
}


def read_timm_settings(config: SavedSettings) -> ImageSettings:
    """Raises Unfit."""
    saved = config.section(SECTION)
    saved.check(_DEFAULTS, _HARMLESS)
    saved.fill(_DEFAULTS)
    match saved.get("input_size"):
        case [3, height, width]:
            height, width = sides(saved, "input_size", height, width)
        case _:
            raise saved.refusal("input_size")
    if not 0.1 <= (share := saved.number("crop_pct") or 0) <= 1:
        raise saved.refusal("crop_pct")
    if (resample := _FILTERS.get(saved.text("interpolation") or "")) is None:
        raise saved.refusal("interpolation")
    squashes = saved.get("crop_mode") == "squash"
    if not squashes and (saved.get("crop_mode") != "center" or height != width):
        raise saved.refusal("crop_mode")
    return ImageSettings(
        processor="timm",
        size=(int(height / share), int(width / share)) if squashes else None,
        shortest_edge=None if squashes else int(height / share),
        resample=resample,
        crop=(height, width),
        rounds_crop=True,
        **normalising(saved, 1 / 255, "mean", "std"),
    )
