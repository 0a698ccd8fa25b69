"""A model in this machine's workers: the server's scheduler, with no HTTP."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from ortserve.app.bulk.backend import Description
from ortserve.app.bulk.job import BulkJob
from ortserve.app.catalogue.migration import as_tensors, loaded_digests, revision
from ortserve.app.errors import RequestError, UserError
from ortserve.app.formats.signature import graph_port
from ortserve.app.inference.call import Call, open_call
from ortserve.app.inference.client import Inference
from ortserve.app.inference.model import Model
from ortserve.app.protocol.capabilities import TakesRows
from ortserve.app.settings import Settings
from ortserve.app.supervision.local import local_inference
from ortserve.workers.ipc.tensors import Array, Tensors


@contextlib.asynccontextmanager
async def local_backend(job: BulkJob) -> AsyncIterator["Local"]:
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
        with self._call() as call:
            results = await call.infer_all(self._model, feeds, wanted)
        # Copied, so that no slot of the arena is held while its window waits for more room.
        return [{name: result[name].copy() for name in wanted} for result in results]

    async def embed(self, texts: list[str], prompt_name: str | None) -> Array:
        with self._call() as call:
            vectors: Array = await self._model.task.embed(call, self._model, texts, prompt_name)
        return vectors

    async def rows(self, rows: list[dict[str, Any]], parameters: dict[str, Any]) -> list[Any]:
        task = self._model.task.with_parameters(parameters) if parameters else self._model.task
        with self._call() as call:
            return list(await task.predict_rows(call, self._model, rows))

    @contextlib.contextmanager
    def _call(self) -> Iterator[Call]:
        """What comes of it counts only if the model is still the one that the run began with."""
        try:
            with open_call(self._inference) as call:
                yield call
        except RequestError:
            self._check_model()
            raise
        self._check_model()

    def _check_model(self) -> None:
        # A worker that restarts after the files have changed has the model reloaded.
        if self._model not in self._inference.models(owned=True):
            raise UserError(f"the model {self._model.name!r} was replaced during the run")


def _describe(model: Model) -> Description:
    traits, digests = model.traits, loaded_digests(model.served)
    outputs = [spec for spec in traits.outputs if spec.name in model.signature.outputs]
    return Description(
        name=model.name,
        task=model.entry.task,
        digest=digests.first,
        files=digests.whole,
        revision=revision(model.served),
        as_tensors=as_tensors(model.served),
        inputs={spec.name: graph_port(spec) for spec in traits.inputs},
        outputs={spec.name: graph_port(spec) for spec in outputs},
        stacks=traits.independent_rows,
        shared_inputs=traits.shared_inputs,
        whole_outputs=model.signature.whole_outputs,
        prompts=tuple(model.entry.task_options.get("prompts", ())),
        parameters=model.task.row_schemas[0] if isinstance(model.task, TakesRows) else {},
        least_rows=2 * model.served.workers,
    )
