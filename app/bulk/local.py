"""A model in this machine's workers: the server's scheduler, with no HTTP."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any

from app.bulk.backend import Description
from app.bulk.job import Job
from app.errors import UserError
from app.inference.client import Inference
from app.inference.model import Model
from app.models.properties import files_digest
from app.models.signature import graph_port
from app.settings import Settings
from app.supervision.local import local_inference
from workers.tensors import Array, Tensors


@contextlib.asynccontextmanager
async def local_backend(job: Job) -> AsyncIterator["Local"]:
    settings = Settings(device=job.device, workers=job.workers, precision=job.precision)
    async with local_inference([job.model], settings) as inference:
        names = sorted({model.name for model in inference.models()})
        if len(names) != 1:
            raise UserError(
                f"predict runs one model, and {job.model} holds {', '.join(names) or 'none'}."
                " Name the folder or the file of one"
            )
        model = inference.find(names[0])
        yield Local(inference, model, await asyncio.to_thread(_describe, model))


class Local:
    def __init__(self, inference: Inference, model: Model, description: Description) -> None:
        self._inference, self._model = inference, model
        self.description = description

    async def tensors(self, feeds: Sequence[Tensors], wanted: tuple[str, ...]) -> list[Tensors]:
        with self._inference.call(None) as call:
            results = await call.infer_all(self._model, feeds, wanted)
        # Copied, so that no slot of the arena is held while its window waits for more room.
        return [{name: result[name].copy() for name in wanted} for result in results]

    async def embed(self, texts: list[str], prompt_name: str | None) -> Array:
        with self._inference.call(None) as call:
            vectors: Array = await self._model.task.embed(call, self._model, texts, prompt_name)
        return vectors

    async def pipeline(self, rows: list[dict[str, Any]]) -> list[Any]:
        with self._inference.call(None) as call:
            return list(await self._model.task.predict_rows(call, rows))


def _describe(model: Model) -> Description:
    findings = model.findings
    outputs = [spec for spec in findings.outputs if spec.name in model.signature.outputs]
    return Description(
        name=model.name,
        task=model.entry.task,
        digest=files_digest(model.entry),
        inputs={spec.name: graph_port(spec) for spec in findings.inputs},
        outputs={spec.name: graph_port(spec) for spec in outputs},
        stacks=findings.independent_rows,
        shared_inputs=findings.shared_inputs,
        whole_outputs=model.signature.whole_outputs,
        prompts=tuple(model.entry.task_options.get("prompts", ())),
        parameters=model.task.schemas()[0] if model.entry.task == "pipeline" else {},
        least_rows=2 * model.served.workers,
    )
