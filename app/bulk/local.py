"""A model in this machine's workers: the server's scheduler, with no HTTP."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

from app.bulk.backend import Description
from app.bulk.job import Job
from app.bulk.stored import digest
from app.errors import UserError
from app.inference.client import Inference
from app.inference.model import Model
from app.models.entry import Port
from app.models.folder import TASK_FILES, onnx_files
from app.models.triton_ports import graph_shape
from app.settings import Settings
from app.supervision.local import local_inference
from workers.cache import content_digest
from workers.findings import TensorSpec
from workers.tensors import Array, Tensors

# Code, settings, labels and vocabularies. Not every file: logs and outputs may lie there too.
_PIPELINE_FILES = ("*.py", "*/*.py", "*.json", "*.yaml", "*.yml", "*.toml", "*.txt")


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
        self._task: Any = model.task
        self.description = description

    async def tensors(self, feeds: Sequence[Tensors], wanted: tuple[str, ...]) -> list[Tensors]:
        with self._inference.call(None) as call:
            results = await call.infer_all(self._model, feeds, wanted)
        # Copied, so that no slot of the arena is held while its window waits for more room.
        return [{name: result[name].copy() for name in wanted} for result in results]

    async def embed(self, texts: list[str]) -> Array:
        with self._inference.call(None) as call:
            vectors: Array = await self._task.embed(call, self._model, texts)
        return vectors

    async def pipeline(self, rows: list[dict[str, Any]]) -> list[Any]:
        with self._inference.call(None) as call:
            return list(await self._task.predict_rows(call, rows))


def _describe(model: Model) -> Description:
    task: Any = model.task
    findings, workers = model.findings, model.served.workers
    return Description(
        name=model.name,
        task=model.entry.task,
        digest=_digest(model),
        inputs={spec.name: _port(spec) for spec in findings.inputs},
        outputs={s.name: _port(s) for s in findings.outputs if s.name in model.signature.outputs},
        stacks=findings.independent_rows,
        shared_inputs=findings.shared_inputs,
        parameters=task.schemas()[0] if model.entry.task == "pipeline" else {},
        least_rows=2 * workers,
    )


def _port(spec: TensorSpec) -> Port:
    return Port(
        name=spec.name,
        datatype=spec.datatype,
        shape=graph_shape(spec),
        optional=spec.optional,
        classes=spec.classes,
    )


def _digest(model: Model) -> str:
    """Of the files alone, so that it holds in another folder and under another release."""
    entry = model.entry
    folder = Path(entry.folder)
    graphs = [Path(entry.recipe.path)] if entry.recipe else onnx_files(folder)
    beside = {folder / "model.yaml", *(graph.with_name("model.yaml") for graph in graphs)}
    if entry.task == "pipeline":
        beside |= {path for pattern in _PIPELINE_FILES for path in folder.glob(pattern)}
    elif entry.task != "tensors":
        beside |= {path for pattern in TASK_FILES for path in folder.glob(pattern)}
    parts = [content_digest(graph) for graph in graphs]
    parts += sorted(f"{path.name} {digest(path)}" for path in beside if path.is_file())
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()
