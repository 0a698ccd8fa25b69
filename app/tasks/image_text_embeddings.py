"""CLIP and SigLIP: pictures and texts as vectors of one space, and any labels for a picture.

The model is its graph for pictures. It owns that for texts, which is served as `embeddings`.
"""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from ortserve.app.errors import Invalid, UserError
from ortserve.app.formats.architectures import IMAGE_ENCODER, TEXT_ENCODER
from ortserve.app.formats.entry import ModelEntry, ServedModel
from ortserve.app.formats.files import existing
from ortserve.app.formats.folder import graph_entry, matching
from ortserve.app.formats.manifest import FILENAME, Manifest
from ortserve.app.formats.saved import SavedSettings, Unfit
from ortserve.app.images.task import FILE_SCHEMA
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.schemas import STRING, Json, list_of, record
from ortserve.app.task_api import routes, scores
from ortserve.app.task_api.hub_task import read_texts
from ortserve.app.task_api.task import Example, FolderTask, Task
from ortserve.app.tasks.embeddings import VECTOR, Embedder, unit
from ortserve.app.tasks.image_embeddings import ImageEmbedder, VectorParameters
from ortserve.workers.ipc.load_spec import Precision
from ortserve.workers.ipc.tensors import Array

# An address, or a file in base64. No text looks like either.
_NO_TEXT = re.compile(r"data:[^,]{0,200};base64,|https?://\S*$|[\w+/-]{60}", re.ASCII)
_ROW = record({}, image=FILE_SCHEMA, text=STRING) | {"examples": [{"text": "A cat on a sofa"}]}
_RESULT = record({}, embedding=VECTOR, labels=list_of(scores.LABEL_SCHEMA))
# These name one graph's tensors.
_OF_ONE_GRAPH = {"file", "sample", "reductions", "shapes", "labels", "harmless_padding"}


class MatchParameters(VectorParameters, kw_only=True):
    candidate_labels: Annotated[list[str], msgspec.Meta(min_length=1)] | None = None
    hypothesis_template: str | None = None


class _Words(NamedTuple):
    text: str


class ImageTextEmbedder(ImageEmbedder, FolderTask):
    keys = ("pixel_bytes", "max_length")
    parameters: MatchParameters = MatchParameters()
    row_schemas = (_ROW, _RESULT)
    hub_schemas: ClassVar[tuple[Json, Json]] = (
        FILE_SCHEMA | {"description": "An image file in base64, or a text"},
        {"description": "A vector, or with candidate_labels a label and a score for each"},
    )

    @classmethod
    def read_entries(
        cls, name: str, folder: Path, manifest: Manifest, precision: Precision
    ) -> list[ModelEntry]:
        if idle := manifest.model_fields_set & _OF_ONE_GRAPH:
            raise UserError(f"{folder / FILENAME}: {min(idle)} does not apply to {cls.name}")

        def entry(task: type[Task], name: str, file: str, **stated: Any) -> ModelEntry:
            graph = existing(folder, file, f"the task {cls.name}")
            own = manifest.model_copy(update={"task": task.name, "normalize": True, **stated})
            try:
                plan = task.plan(folder, graph, own)
            except Unfit as reason:
                raise UserError(f"{graph} cannot serve the task {cls.name}: {reason}") from None
            found = graph_entry(name, graph, folder, own, precision)
            return plan.applied(replace(found, task=task.name), folder, own)

        texts = entry(Embedder, _owned(name), TEXT_ENCODER, pooling="last_token", samples=None)
        pictures, config = entry(cls, name, IMAGE_ENCODER), SavedSettings(folder / "config.json")
        for key in ("logit_scale", "logit_bias"):
            pictures.task_options[key] = config.number(key)
        return [replace(texts, owner=name), pictures]

    @classmethod
    def settings_files(cls, folder: Path) -> list[Path]:
        return [*super().settings_files(folder), *matching(folder, [f"{TEXT_ENCODER}*"])]

    @classmethod
    def check_parameters(cls, parameters: Json) -> Any:
        asked = super().check_parameters(parameters)
        if asked.hypothesis_template is not None and "{}" not in asked.hypothesis_template:
            raise Invalid("hypothesis_template needs {} where the label goes")
        return asked

    def __init__(self, served: ServedModel) -> None:
        super().__init__(served)
        self._logit_scale: float | None = served.entry.task_options["logit_scale"]
        self._logit_bias: float | None = served.entry.task_options["logit_bias"]

    def example(self, model: Model) -> Example:
        usual = super().example(model)
        if self._logit_scale is None:
            return usual
        return usual.with_parameters(candidate_labels=["a person", "an animal", "a building"])

    def read(self, row: Any) -> Any:
        if isinstance(row, dict):
            row = {key: value for key, value in row.items() if value is not None}
            if {"image", "text"} <= row.keys():
                raise Invalid("a row has both an image and a text; give each a row of its own")
        bare_text = isinstance(row, str) and not _NO_TEXT.match(row)
        if not (bare_text or (isinstance(row, dict) and "text" in row)):
            return super().read(row)
        if self.parameters.candidate_labels:
            raise Invalid("candidate_labels are for an image, and this is a text")
        return _Words(*read_texts(row, ("text",)))

    async def vectors(self, call: Call, model: Model, inputs: dict[int | None, Any]) -> Array:
        encoder = _text_encoder(call, model)
        texts = {n: each.text for n, each in inputs.items() if isinstance(each, _Words)}
        found: dict[int | None, Array] = {}
        if texts:
            found.update(zip(texts, await _embed(call, encoder, [*texts.values()]), strict=True))
        if pictures := {n: each for n, each in inputs.items() if n not in texts}:
            found.update(zip(pictures, await super().vectors(call, model, pictures), strict=True))
        return np.stack([found[number] for number in inputs])

    async def answer(self, call: Call, model: Model, inputs: dict[int | None, Any]) -> list[Any]:
        if not (labels := self.parameters.candidate_labels):
            return await super().answer(call, model, inputs)
        if self._logit_scale is None:
            raise Invalid(f"{model.name!r} cannot score labels: config.json has no logit_scale")
        template = self.parameters.hypothesis_template or "This is a photo of {}."
        routes.check_size(
            "candidate_labels",
            len(labels),
            sum(map(len, labels)) * template.count("{}") + len(template) * len(labels),
        )
        sentences = [template.replace("{}", label) for label in labels]
        wanted = await _embed(call, _text_encoder(call, model), sentences)
        logits = unit(await self.vectors(call, model, inputs)) @ wanted.T * self._logit_scale
        # SigLIP, which alone has a bias, judges each label by itself.
        bias = self._logit_bias
        shares = scores.softmax(logits) if bias is None else scores.sigmoid(logits + bias)
        call.hold(shares.size * 300)
        return [
            {"labels": [{"score": row[n], "label": labels[n]} for n in best]}
            for row, best in zip(
                shares.tolist(), np.argsort(-shares, kind="stable").tolist(), strict=True
            )
        ]


def _owned(name: str) -> str:
    return f"{name}/{Path(TEXT_ENCODER).stem}"


def _text_encoder(call: Call, model: Model) -> Model:
    return call.inference.find(_owned(model.name), owned=True)


async def _embed(call: Call, encoder: Model, texts: list[str]) -> Array:
    embedder: Embedder = encoder.task
    return await embedder.embed(call, encoder, texts)
