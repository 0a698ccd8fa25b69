"""Originals that take an image."""

import contextlib
import io
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from ortserve.app.export import backbones
from ortserve.app.export.originals import (
    HEADS,
    SAFELY,
    Axes,
    Differs,
    Graph,
    Untrained,
    answers,
    load_network,
)
from ortserve.app.export.source import Source
from ortserve.app.formats.entry import ModelEntry
from ortserve.app.images.decoding import prepare_image
from ortserve.app.images.settings import PIXEL_VALUES, ImageSettings
from ortserve.app.images.timm import read_timm_settings
from ortserve.workers.ipc.load_spec import PIXELS
from ortserve.workers.ipc.tensors import Tensors

# By model_type: their pooler is a layer that a classifier's weights lack.
_POOLER = ("vit", "deit")


class _Unpadded(Graph):
    """DETR resizes its mask of padding with the batch as channels, which forbids merging.

    No image is padded here, so each resized mask is made of ones instead.
    """

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        with contextlib.ExitStack() as hooks:
            for module in self.network.modules():
                if type(module).__name__.endswith("ConvEncoder"):
                    hooks.enter_context(module.register_forward_hook(_with_whole_masks))
            return super().forward(*tensors)


def _with_whole_masks(module: Any, arguments: Any, maps: Any) -> Any:
    return [(each, torch.ones_like(each[:, 0], dtype=torch.bool)) for each, _ in maps]


class ImageOriginal:
    def __init__(self, source: Source, task: str) -> None:
        self.task, self._source = task, source
        self._network, outputs = self._load()
        self._processor = self._load_processor()
        wide, tall = self._pixels([_picture(64, 48)] * 2), self._pixels([_picture(30, 50)])
        free = {} if wide.shape[2:] == tall.shape[2:] else {2: "height", 3: "width"}
        # Tracing keeps every tensor, so it gets a small image where any size will do.
        example = wide[:, :, :160, :224].contiguous() if free else wide
        axes = {PIXEL_VALUES: {0: "batch", **free}} | {name: {0: "batch"} for name in outputs}
        self.graphs: list[Graph] = [self._graph({PIXEL_VALUES: example}, axes, outputs)]

    def _load(self) -> tuple[Any, tuple[str, ...]]:
        """The network, and the outputs to keep."""
        kind, outputs = HEADS[self.task]
        try:
            network = load_network(self._source, getattr(transformers, kind))
        except Untrained:
            if (
                self.task != "image-embeddings"
                or self._source.config.get("model_type") not in _POOLER
            ):
                raise
            network = load_network(self._source, transformers.AutoModel, add_pooling_layer=False)
            outputs = ("last_hidden_state",)
        return network, outputs

    def _load_processor(self) -> Any:
        return AutoImageProcessor.from_pretrained(self._source.folder, backend="pil", **SAFELY)

    def _graph(
        self, inputs: dict[str, Any], axes: dict[str, Axes], outputs: tuple[str, ...]
    ) -> Graph:
        return _Unpadded(self._network, inputs, axes, outputs)

    def _pixels(self, images: list[Image.Image]) -> Any:
        return self._processor(images=images, return_tensors="pt")[PIXEL_VALUES]

    def save_settings(self, folder: Path) -> dict[str, Any]:
        self._network.config.save_pretrained(folder)
        self._processor.save_pretrained(folder)
        return {"pixel_bytes": True}

    def cases(self, entry: ModelEntry) -> list[tuple[Tensors, Tensors]]:
        settings, cases = ImageSettings.of(entry), []
        batches = [[_picture(333, 500)], [_picture(640, 480, seed) for seed in range(3)]]
        for images in batches if settings.fixed_size else batches[:1]:
            ours = [prepare_image(_as_file(image), settings).pixels for image in images]
            theirs = self._pixels(images)
            if ours[0].shape[:2] != theirs.shape[2:]:
                raise Differs(
                    f"an image would be resized to {ours[0].shape[:2]}, and not {theirs.shape[2:]}"
                )
            cases.append(
                ({PIXELS: np.stack(ours)}, answers(self.graphs[0], {PIXEL_VALUES: theirs}))
            )
        return cases


class TimmOriginal(ImageOriginal):
    def _load(self) -> tuple[Any, tuple[str, ...]]:
        kind, outputs = HEADS[self.task]
        if self.task == "image-classification" and self._source.is_plain_resnet():
            own = backbones.timm_classifier(self._source.config.values)
        else:
            own = {"config": transformers.AutoConfig.from_pretrained(self._source.folder, **SAFELY)}
            # timm saves it for a fine-tuned model, and transformers would pass it twice.
            (own["config"].model_args or {}).pop("num_classes", None)
        return load_network(self._source, getattr(transformers, kind), **own), outputs

    def _load_processor(self) -> Any:
        if find_spec("timm"):
            return transformers.TimmWrapperImageProcessor.from_pretrained(self._source.folder)
        settings = read_timm_settings(self._source.config)

        def as_the_server(images: list[Image.Image], **_: Any) -> dict[str, Any]:
            pixels = np.stack([prepare_image(_as_file(each), settings).pixels for each in images])
            values = torch.tensor(pixels * settings.scale + settings.shift, dtype=torch.float32)
            return {PIXEL_VALUES: values.permute(0, 3, 1, 2).contiguous()}

        return as_the_server

    def save_settings(self, folder: Path) -> dict[str, Any]:
        saved = self._source.config.values
        labels = saved.get("label_names") or list(self._network.config.id2label.values())
        (folder / "config.json").write_text(json.dumps(saved | {"label_names": labels}, indent=2))
        return {"pixel_bytes": True}


def _picture(width: int, height: int, seed: int = 0) -> Image.Image:
    """Patches of colour, which tell a wrong crop, filter or order of channels."""
    colours = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.NEAREST)


def _as_file(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "BMP")
    return file.getvalue()
