"""A vector for a picture, from DINOv2, a bare ViT and their kin."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec
import numpy as np

from ortserve.app.errors import Invalid
from ortserve.app.formats.entry import ServedModel
from ortserve.app.formats.manifest import FILENAME, Manifest
from ortserve.app.formats.outline import outline
from ortserve.app.formats.saved import SavedSettings, Unfit
from ortserve.app.images.task import FILE_SCHEMA, ROW_SCHEMA, ImageTask
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.capabilities import EmbedsPictures
from ortserve.app.protocol.schemas import GREY_PNG, Json, record
from ortserve.app.task_api.hub_task import HUB_ENDPOINT, NoParameters
from ortserve.app.task_api.task import TaskPlan
from ortserve.app.tasks.embeddings import EMBEDDINGS, VECTOR, embeddings_path, unit
from ortserve.app.tasks.embeddings.pooling import EMBEDDING
from ortserve.workers.ipc.load_spec import Reduction
from ortserve.workers.ipc.tensors import Array
from ortserve.workers.ipc.traits import Finding

if TYPE_CHECKING:
    from ortserve.app.images.decoding import Picture

_POOLED, _TOKENS = ("image_embeds", "pooler_output"), "last_hidden_state"
# By model_type: their first token stands for the whole picture.
_CLASS_TOKEN = ("vit", "vit_msn", "deit", "dinov2", "dinov2_with_registers", "dinov3_vit")


class VectorParameters(NoParameters, kw_only=True):
    normalize: bool | None = None
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None


class ImageEmbedder(ImageTask, EmbedsPictures):
    endpoints = (HUB_ENDPOINT, EMBEDDINGS)
    keys: ClassVar[tuple[str, ...]] = ("pixel_bytes", "pooling", "normalize")
    parameters: VectorParameters = VectorParameters()
    row_schemas = (ROW_SCHEMA, record({"embedding": VECTOR}))
    hub_schemas = (FILE_SCHEMA, VECTOR)

    @classmethod
    def plan(cls, folder: Path, graph: Path, manifest: Manifest) -> TaskPlan:
        plan, outputs = super().plan(folder, graph, manifest), outline(graph).outputs
        pooled = next((name for name in _POOLED if name in outputs), None)
        if pooled and not manifest.pooling:
            way, source = "as exported", f"the graph's output {pooled!r}"
        elif _TOKENS not in outputs or outputs[_TOKENS] not in (3, None):
            raise Unfit(f"it has no {_TOKENS!r} with a vector for each patch, which it could pool")
        else:
            kind = SavedSettings(folder / "config.json").get("model_type")
            if not manifest.pooling and kind not in _CLASS_TOKEN:
                raise Unfit(f"it has no output {_POOLED[1]!r}; state `pooling` in {FILENAME}")
            pooled, pooling = EMBEDDING, manifest.pooling or "first_token"
            way, source = (
                pooling,
                f"pooling in {FILENAME}" if manifest.pooling else "its model_type",
            )
            plan.reductions = (
                Reduction(
                    name=pooled,
                    source=_TOKENS,
                    kind=pooling,
                    axes=(1,),
                    keep_source=True,
                    internal=True,
                ),
            )
        plan.options |= {"output": pooled, "normalize": bool(manifest.normalize)}
        plan.report.append(Finding("How do patches become one vector?", way, source))
        return plan

    @classmethod
    def openapi_paths(cls, names: Sequence[str]) -> Json:
        example = {"input": [f"data:image/png;base64,{GREY_PNG}"]}
        return super().openapi_paths(names) | embeddings_path(names, example)

    def __init__(self, served: ServedModel) -> None:
        super().__init__(served)
        self.outputs = (served.entry.task_options["output"],)
        self._normalize: bool = served.entry.task_options["normalize"]

    def result(self, picture: "Picture", *outputs: Array) -> Array:
        return outputs[0].ravel()

    async def vectors(self, call: Call, model: Model, inputs: dict[int | None, Any]) -> Array:
        return np.stack(await super().answer(call, model, inputs))

    async def answer(self, call: Call, model: Model, inputs: dict[int | None, Any]) -> list[Any]:
        vectors, asked = await self.vectors(call, model, inputs), self.parameters
        if (asked.dimensions or 0) > (size := vectors.shape[1]):
            raise Invalid(f"dimensions is {asked.dimensions}, but {model.name!r} gives {size}")
        vectors = vectors[:, : asked.dimensions]
        if self._normalize if asked.normalize is None else asked.normalize:
            vectors = unit(vectors)
        # Python's floats, and then their JSON.
        call.hold(vectors.size * 56)
        return [{"embedding": vector} for vector in vectors.tolist()]

    async def reply(self, call: Call, model: Model, inputs: Any) -> Any:
        """Bare values, as the Hub's client reads them."""
        rows = await self.predict_rows(
            call, model, inputs if isinstance(inputs, list) else [inputs]
        )
        values = [value for row in rows for value in row.values()]
        return values if isinstance(inputs, list) else values[0]

    async def embed_inputs(
        self, call: Call, model: Model, inputs: list[str], parameters: Json
    ) -> Array:
        rows = await self.with_parameters(parameters).predict_rows(call, model, inputs)
        return np.array([row["embedding"] for row in rows], np.float32)
