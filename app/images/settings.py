"""What preprocessor_config.json does to an image. Each setting is applied, or refused by name.

The defaults are those of the processors of transformers 5.27.
"""

from pathlib import Path
from typing import Any, Self

import msgspec

from ortserve.app.formats.entry import ModelEntry
from ortserve.app.formats.saved import SavedSettings, Unfit

FILENAME, PROCESSOR = "preprocessor_config.json", "processor_config.json"
PIXEL_VALUES = "pixel_values"
_LARGEST_SIDE = 8192

Size = tuple[int, int]

_HALVES = {"image_mean": 0.5, "image_std": 0.5}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_COMMON = {
    "do_resize": True,
    "do_rescale": True,
    "do_normalize": True,
    "rescale_factor": 1 / 255,
    "size": 224,
    "resample": 3,
    **_HALVES,
}
# With this, a size that is one number is the shortest edge's, and not a square's.
_BY_EDGE = {"default_to_square": False}
_CROPPING = {**_BY_EDGE, "do_center_crop": True, "crop_size": 224}
_DETR = {**IMAGENET, **_BY_EDGE, "resample": 2, "size": 800, "max_size": 1333}
_PROCESSORS: dict[str, dict[str, Any]] = {
    "Beit": {"crop_size": 224},
    "Bit": _CROPPING | _OPENAI,
    "CLIP": _CROPPING | _OPENAI,
    "ConvNext": _BY_EDGE | {"size": 384, "crop_pct": 0.875},
    "DeiT": {"size": 256, "do_center_crop": True, "crop_size": 224},
    "MobileNetV1": _CROPPING | {"size": 256, "resample": 2},
    "MobileNetV2": _CROPPING | {"size": 256, "resample": 2},
    "Pvt": IMAGENET,
    "Segformer": IMAGENET | {"size": 512, "resample": 2},
    "Siglip": _BY_EDGE | {"size": {"height": 224, "width": 224}},
    "ViT": {"resample": 2},
    "Detr": _DETR,
    "ConditionalDetr": _DETR,
    "DeformableDetr": _DETR,
    "Yolos": _DETR | {"multiple": 16},
    "RTDetr": IMAGENET | _BY_EDGE | {"resample": 2, "do_normalize": False, "size": [640, 640]},
}
# These ignore do_center_crop, which their files often set.
_NEVER_CROP = ("Segformer", "Detr", "ConditionalDetr", "DeformableDetr", "Yolos", "RTDetr")
# By model_type, for a file that names no processor.
_USUAL = {
    **dict.fromkeys(("vit", "vit_msn", "swin", "swinv2"), "ViT"),
    **dict.fromkeys(("resnet", "regnet", "convnext", "convnextv2", "cvt"), "ConvNext"),
    "deit": "DeiT",
    "beit": "Beit",
    "detr": "Detr",
    "yolos": "Yolos",
}
_SUFFIXES = ("Fast", "Pil", "ImageProcessor", "FeatureExtractor")
_APPLIED = {
    *_COMMON,
    *("image_processor_type", "feature_extractor_type", "default_to_square"),
    # Each by the processors that have it. The others ignore it, as they do in transformers.
    *("do_center_crop", "crop_size", "crop_pct", "max_size"),
}
_HARMLESS = {
    # Every picture is made RGB, and is alone, so that there is nothing to pad it to.
    *("do_convert_rgb", "input_data_format", "do_pad", "pad_and_return_pixel_mask"),
    # For the annotations of training.
    *("do_reduce_labels", "reduce_labels", "format", "do_convert_annotations"),
    *("return_segmentation_masks", "num_labels", "ignore_index"),
    # For the library's own bookkeeping.
    *("processor_class", "_processor_class", "_valid_processor_keys", "transformers_version"),
    *("device", "return_tensors", "disable_grouping", "image_seq_length"),
}
_NEUTRAL = {"data_format": "channels_first", "use_square_size": False}
_NEUTRAL |= {"do_flip_channel_order": False, "size_divisor": 0}


class ImageSettings(msgspec.Struct, frozen=True, kw_only=True):
    processor: str
    # To this height and width; or else in proportion, by the edges; or else not at all.
    size: Size | None = None
    shortest_edge: int | None = None
    longest_edge: int | None = None
    # Each side is then rounded down to a multiple of this.
    multiple: int = 1
    # One of Pillow's filters.
    resample: int
    crop: Size | None = None
    # Where the margins are odd, torchvision rounds to even, and transformers down.
    rounds_crop: bool = False
    # For each channel: a value is its byte times the scale, plus the shift.
    scale: tuple[float, ...]
    shift: tuple[float, ...]

    @classmethod
    def of(cls, entry: ModelEntry) -> Self:
        return msgspec.convert(entry.task_options["image"], cls)

    @property
    def fixed_size(self) -> Size | None:
        return self.crop or self.size

    def resized(self, height: int, width: int) -> Size:
        """Rounded exactly as transformers does, since one pixel more moves every other."""
        if self.size or not self.shortest_edge:
            return self.size or (height, width)
        short, long = sorted((height, width))
        edge: float = self.shortest_edge
        if self.longest_edge and long / short * edge > self.longest_edge:
            edge = self.longest_edge * short / long
        edges = [round(edge), int(edge * long / short)]
        if short == edges[0] and (self.multiple == 1 or height <= width):
            edges = [short, long]
        short, long = (side - side % self.multiple for side in edges)
        return (long, short) if width < height else (short, long)

    def describe(self) -> str:
        steps = ["{} x {}".format(*self.size)] if self.size else []
        if self.shortest_edge:
            most = f" and at most {self.longest_edge} on the longest" if self.longest_edge else ""
            steps.append(f"{self.shortest_edge} on the shortest edge{most}")
        steps += ["the middle {} x {}".format(*self.crop)] if self.crop else []
        return ", then ".join(steps) or "it is not"


def settings_file(folder: Path) -> Path:
    """A whole processor saves its part for pictures in a file of its own, which then counts."""
    nested = SavedSettings(folder / PROCESSOR).get("image_processor")
    return folder / (PROCESSOR if nested else FILENAME)


def read_settings(folder: Path, model_type: object) -> ImageSettings:
    """Raises Unfit, or UserError for a value of the wrong type."""
    if not (path := settings_file(folder)).is_file():
        raise Unfit(f"there is no {FILENAME} beside it")
    file = SavedSettings(path)
    file = file.section("image_processor") if path.name == PROCESSOR else file
    name = file.text("image_processor_type") or file.text("feature_extractor_type") or ""
    for suffix in _SUFFIXES:
        name = name.removesuffix(suffix)
    if (name := name or _USUAL.get(str(model_type), "")) not in _PROCESSORS:
        raise Unfit(
            f"its image processor, {name or 'unnamed'}, is none of {', '.join(_PROCESSORS)}"
        )
    file.check(_APPLIED, _HARMLESS, _NEUTRAL)
    defaults = _COMMON | _PROCESSORS[name]
    file.fill(defaults)
    if type(file.get("resample")) is not int or file.get("resample") not in range(6):
        raise file.refusal("resample")
    factor = (file.number("rescale_factor") or 0) if file.flag("do_rescale") else 1
    values: dict[str, Any] = {"scale": (factor,) * 3, "shift": (0.0,) * 3}
    if file.flag("do_normalize"):
        values = normalising(file, factor, "image_mean", "image_std")
    sizes = _resizing(file, defaults) if file.flag("do_resize") else {}
    if file.flag("do_center_crop") and name not in _NEVER_CROP:
        if "crop" in sizes:
            raise file.refusal("do_center_crop")
        sizes["crop"] = _size(file, "crop_size", by_edge=False).get("size")
        if not sizes["crop"]:
            raise file.refusal("crop_size")
    return ImageSettings(processor=name, resample=file.get("resample"), **values, **sizes)


def normalising(file: SavedSettings, factor: float, mean: str, deviation: str) -> dict[str, Any]:
    """The scale and the shift, given the keys of the means and the deviations."""
    middles, spreads = _channels(file, mean), _channels(file, deviation)
    if not all(spreads):
        raise file.refusal(deviation)
    shift = tuple(-middle / each for middle, each in zip(middles, spreads, strict=True))
    return {"scale": tuple(factor / each for each in spreads), "shift": shift}


def _resizing(file: SavedSettings, defaults: dict[str, Any]) -> dict[str, Any]:
    detects = "max_size" in defaults
    sizes = _size(file, "size", by_edge=detects or file.flag("default_to_square") is False)
    if "crop_pct" in defaults:
        edge, share = sizes.get("shortest_edge"), file.number("crop_pct") or 0
        if not edge or not 0.1 <= share <= 1:
            raise file.refusal("crop_pct" if edge else "size")
        # From this size on, ConvNeXt's images are squeezed whole.
        if edge >= 384:
            return {"size": (edge, edge)}
        return {"shortest_edge": int(edge / share), "crop": (edge, edge)}
    if detects and isinstance(file.get("size"), int):
        sizes["longest_edge"] = sides(file, "max_size", file.get("max_size"))[0]
    return sizes | ({"multiple": defaults.get("multiple", 1)} if "longest_edge" in sizes else {})


def _size(file: SavedSettings, key: str, *, by_edge: bool) -> dict[str, Any]:
    given = file.get(key)
    if isinstance(given, dict):
        given = {name: side for name, side in given.items() if side is not None}
    match given:
        case int() if by_edge:
            return {"shortest_edge": sides(file, key, given)[0]}
        case int():
            return {"size": sides(file, key, given, given)}
        case [height, width] | {"height": height, "width": width}:
            return {"size": sides(file, key, height, width)}
        case {"shortest_edge": _} if given.keys() <= {"shortest_edge", "longest_edge"}:
            return dict(zip(given, sides(file, key, *given.values()), strict=True))
    raise file.refusal(key)


def sides(file: SavedSettings, key: str, *given: Any) -> tuple[int, ...]:
    if not all(type(side) is int and 0 < side <= _LARGEST_SIDE for side in given):
        raise file.refusal(key)
    return given


def _channels(file: SavedSettings, key: str) -> list[float]:
    given = file.get(key)
    values = given if isinstance(given, list) else [given] * 3
    if len(values) != 3 or not all(type(value) in (int, float) for value in values):
        raise file.refusal(key)
    return values
