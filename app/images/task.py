"""What the tasks that take an image have in common."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import quote

import msgspec
import numpy as np

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import Port, ServedModel
from ortserve.app.formats.manifest import Manifest
from ortserve.app.formats.outline import outline
from ortserve.app.formats.saved import SavedSettings, Unfit
from ortserve.app.images.settings import (
    FILENAME,
    PIXEL_VALUES,
    ImageSettings,
    read_settings,
    settings_file,
)
from ortserve.app.images.timm import SECTION, read_timm_settings
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.inference.slots import Lease
from ortserve.app.protocol.capabilities import TakesRows
from ortserve.app.protocol.schemas import record
from ortserve.app.task_api import scores
from ortserve.app.task_api.files import FileRow, file_content, read_file_row
from ortserve.app.task_api.hub_task import HubRowTask, blaming
from ortserve.app.task_api.task import Bulk, Example, TaskPlan
from ortserve.workers.ipc.load_spec import PIXELS, PixelInput
from ortserve.workers.ipc.tensors import DTYPES, Array, Tensors
from ortserve.workers.ipc.traits import Finding, TensorSpec

if TYPE_CHECKING:
    from ortserve.app.images.decoding import Picture

FILE_SCHEMA = {"type": "string", "format": "byte", "description": "An image file, in base64"}
ROW_SCHEMA = record({"image": FILE_SCHEMA})
PIXEL_MASK = "pixel_mask"
_PLACEHOLDER = "@FILE@"
# Each may hold the largest image that is allowed.
_MOST_THREADS = 4


class ImageTask(HubRowTask, TakesRows):
    """A subclass adds `result`."""

    keys: ClassVar[tuple[str, ...]] = ("pixel_bytes",)
    bulk = Bulk("rows", holds="image")
    rows_at_once = 16
    outputs: tuple[str, ...] = ()

    @classmethod
    def plan(cls, folder: Path, graph: Path, manifest: Manifest) -> TaskPlan:
        config = SavedSettings(folder / "config.json")
        if config.get(SECTION):
            settings, source = read_timm_settings(config), f"{SECTION} in {config.name}"
        else:
            settings, source = read_settings(folder, config.get("model_type")), FILENAME
        inputs = outline(graph).inputs
        if {*inputs} - {PIXEL_MASK} != {PIXEL_VALUES}:
            raise Unfit(
                f"an image gives {PIXEL_VALUES} and {PIXEL_MASK}, and it takes {', '.join(inputs)}"
            )
        scores.need_outputs(graph, manifest, *cls.outputs)
        plan = TaskPlan({"image": msgspec.to_builtins(settings)})
        way = (
            "as floats",
            "with pixel_bytes in model.yaml they would go as bytes, a quarter the size",
        )
        if manifest.pixel_bytes:
            way = "as bytes", "pixel_bytes in model.yaml: the graph normalises them"
            plan.pixels = PixelInput(
                source=PIXEL_VALUES,
                scale=settings.scale,
                shift=settings.shift,
                size=settings.fixed_size,
            )
        plan.report.append(Finding("How is an image resized?", settings.describe(), source))
        plan.report.append(Finding("How do pixels reach the device?", *way))
        return plan

    @classmethod
    def settings_files(cls, folder: Path) -> list[Path]:
        return sorted(
            {*super().settings_files(folder), *filter(Path.is_file, [settings_file(folder)])}
        )

    def __init__(self, served: ServedModel) -> None:
        from ortserve.app.images.decoding import prepare_image

        self._prepare, self.settings = prepare_image, ImageSettings.of(served.entry)
        specs = {spec.name: spec for spec in served.traits.inputs}
        self._floats, self._mask = specs.get(PIXEL_VALUES), specs.get(PIXEL_MASK)
        if self._floats and (shape := self._floats.shape) is not None:
            row = (3, *(self.settings.fixed_size or (None, None)))
            fixed = zip(shape[1:], row, strict=False)
            fits = len(shape) == 4 and all(a == b for a, b in fixed if isinstance(a, int))
            if not fits or not self._floats.datatype.startswith("FP"):
                raise UserError(
                    f"{served.entry.name}: {PIXEL_VALUES} is {self._floats.datatype} "
                    f"{list(shape)}, and {FILENAME} makes floats of {list(row)}"
                )

    def example(self, model: Model) -> Example:
        body, note = json.dumps({"inputs": _PLACEHOLDER}), "Set FILE to an image."
        path = f"models/{quote(model.name, safe='')}"
        return Example(path, body, placeholder=_PLACEHOLDER, note=note)

    def read(self, row: Any) -> FileRow:
        return read_file_row(row, "image", "an image")

    async def answer(self, call: Call, model: Model, inputs: dict[int | None, Any]) -> list[Any]:
        loop = asyncio.get_running_loop()
        pending = [loop.run_in_executor(_threads(), self._feed, call, *e) for e in inputs.items()]
        try:
            prepared = [await each for each in pending]
        finally:
            for each in pending:
                # Of several that failed, the first is reported.
                if not each.cancel() and not each.cancelled():
                    each.exception()
        answers = await call.infer_all(model, [feed for _, feed, _ in prepared], self.outputs)
        results = []
        for (picture, _, lease), answer in zip(prepared, answers, strict=True):
            lease.release()
            outputs = [answer[name][0].astype(np.float32) for name in self.outputs]
            for output in outputs:
                scores.check_finite(output, model)
            results.append(self.result(picture, *outputs))
        return results

    def result(self, picture: "Picture", *outputs: Array) -> Any:
        raise NotImplementedError

    def _feed(
        self, call: Call, number: int | None, file: FileRow
    ) -> tuple["Picture", Tensors, Lease]:
        with blaming(number):
            picture = self._prepare(file_content(file, "image"), self.settings, call.hold)
        # Its bytes, and their floats.
        lease = call.hold(picture.pixels.size * (5 if self._floats else 1))
        return picture, image_feed(picture.pixels, self.settings, self._floats, self._mask), lease


def image_feed(
    pixels: Array,
    settings: ImageSettings,
    floats: TensorSpec | Port | None,
    mask: TensorSpec | Port | None,
) -> Tensors:
    """The inputs for one image. A graph with no input of floats takes its bytes."""
    feed = {PIXELS: pixels[None]}
    if floats:
        values = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
        values *= np.array(settings.scale, np.float32).reshape(3, 1, 1)
        values += np.array(settings.shift, np.float32).reshape(3, 1, 1)
        feed = {PIXEL_VALUES: values[None].astype(DTYPES[floats.datatype], copy=False)}
    if mask:
        # No image is padded, so every position counts, at whatever size the export fixed.
        sides = zip((mask.shape or (None,) * 3)[1:], pixels.shape, strict=False)
        shape = [fixed if isinstance(fixed, int) and fixed > 0 else side for fixed, side in sides]
        feed[PIXEL_MASK] = np.ones((1, *shape), DTYPES[mask.datatype])
    return feed


@cache
def _threads() -> ThreadPoolExecutor:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return ThreadPoolExecutor(min(cores or 1, _MOST_THREADS), "decode")
