"""Loads timm's ResNets with transformers' own class, since timm brings torchvision with it."""

from pathlib import Path
from typing import Any

import transformers

_BASIC = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
_RESNETS: dict[str, dict[str, Any]] = {
    "resnet18": _BASIC | {"depths": [2, 2, 2, 2]},
    "resnet34": _BASIC | {"depths": [3, 4, 6, 3]},
    "resnet50": {"depths": [3, 4, 6, 3]},
    "resnet101": {"depths": [3, 4, 23, 3]},
}


def replace_timm_resnet(config: Any) -> dict[str, Any]:
    """Changes the config, and gives the arguments that load timm's weights under it."""
    old = getattr(config, "backbone_config", None)
    if getattr(old, "model_type", None) != "timm_backbone" or old is None:
        return {}
    # transformers' ResNet cannot dilate.
    if old.backbone not in _RESNETS or getattr(old, "output_stride", None) not in (None, 32):
        return {}
    config.backbone_config = transformers.ResNetConfig(
        num_channels=old.num_channels, out_indices=list(old.out_indices), **_RESNETS[old.backbone]
    )
    return {"key_mapping": _names(r"\.model\.", ".model.")}


def timm_classifier(saved: dict[str, Any]) -> dict[str, Any]:
    """The arguments that load the plain ResNet of this config.json."""
    sizes = _RESNETS[saved["architecture"]]
    config = transformers.ResNetConfig(num_labels=saved["num_classes"], **sizes)
    if saved["num_classes"] == 1000:
        labels = Path(__file__).with_name("imagenet_labels.txt").read_text().splitlines()[1:]
        config.id2label = dict(enumerate(labels))
    names = _names("^", "resnet.") | {r"^fc\.": "classifier.1."}
    return {"config": config, "key_mapping": names}


def _names(before: str, after: str) -> dict[str, str]:
    """Patterns of timm's names, with transformers' for the same weights."""
    names = {}
    for old, new, shortcut in (("conv", "convolution", 0), ("bn", "normalization", 1)):
        names[rf"{before}{old}1\."] = f"{after}embedder.embedder.{new}."
        for stage in range(4):
            block, renamed = (
                rf"{before}layer{stage + 1}\.(\d+)",
                rf"{after}encoder.stages.{stage}.layers.\1",
            )
            names[rf"{block}\.downsample\.{shortcut}\."] = f"{renamed}.shortcut.{new}."
            for layer in range(3):
                names[rf"{block}\.{old}{layer + 1}\."] = f"{renamed}.layer.{layer}.{new}."
    return names
