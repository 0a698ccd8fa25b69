"""Serves a folder's `predict` function: on rows, on tensors, and to other pipelines."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from ortserve.app.errors import Invalid, NotFound, UserError
from ortserve.app.formats.entry import ModelEntry, ServedModel
from ortserve.app.formats.manifest import Manifest, read_manifest
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.capabilities import StreamsRows
from ortserve.app.task_api.task import Bulk, FolderTask
from ortserve.app.tasks.pipeline.faults import contained
from ortserve.app.tasks.pipeline.importing import import_pipeline
from ortserve.app.tasks.pipeline.models import Misuse, Models
from ortserve.app.tasks.pipeline.reading import read_pipeline
from ortserve.app.tasks.pipeline.types import Types
from ortserve.app.tasks.pipeline.values import to_json, to_tensor
from ortserve.workers.ipc.load_spec import Precision
from ortserve.workers.ipc.tensors import Tensors

# Of one request. Enough to fill batches, while what they have decoded still fits in memory.
ROWS_IN_FLIGHT = 64


class Pipeline(FolderTask, StreamsRows):
    bulk = Bulk("rows", or_tensors=False)
    keys = ("inputs", "outputs", "models")

    @classmethod
    def read_entries(
        cls, name: str, folder: Path, manifest: Manifest, precision: Precision
    ) -> list[ModelEntry]:
        return read_pipeline(name, folder, manifest, precision)

    def __init__(self, served: ServedModel) -> None:
        folder = Path(served.entry.folder).absolute()
        self._name = served.entry.name
        files = [*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")]
        self._stems = sorted({file.stem for file in files} | read_manifest(folder).models.keys())
        self._outputs = served.signature.outputs
        predict = getattr(import_pipeline(folder, self), "predict", None)
        if not inspect.isfunction(predict):
            raise UserError(f"{folder / 'pipeline.py'} has no `async def predict(models, ...)`")
        code = inspect.unwrap(predict).__code__
        place = f"{code.co_filename}, line {code.co_firstlineno}"
        self.streams = inspect.isasyncgenfunction(predict)
        if not (self.streams or inspect.iscoroutinefunction(predict)):
            raise UserError(f"{place}: predict must be an `async def` that returns or yields")
        if self.streams and self._outputs:
            raise UserError(f"{place}: predict yields, so model.yaml can declare no outputs")
        try:
            self._types = Types(predict, served.signature.inputs)
        except Exception as error:
            raise UserError(f"{place}: the signature of predict: {error}") from None
        self._predict = predict
        self.row_schemas = self._types.schemas

    async def predict_rows(self, call: Call, model: Model, rows: list[Any]) -> list[Any]:
        """Every row is validated before any runs, and the first to fail ends them all."""
        prefixes = [f"row {index}: " for index in range(len(rows))] if len(rows) > 1 else [""]
        arguments = []
        for prefix, row in zip(prefixes, rows, strict=False):
            with contained(self._name, prefix):
                arguments.append(self._types.arguments(row))
        results: list[Any] = [None] * len(rows)
        waiting = enumerate(arguments)
        own = self._own_models(call)

        async def take_rows() -> None:
            for index, keywords in waiting:
                with contained(self._name, prefixes[index]):
                    results[index] = self._row_out(await self._run(call, own, keywords))

        tasks = [asyncio.create_task(take_rows()) for _ in arguments[:ROWS_IN_FLIGHT]]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return results

    async def stream_row(
        self, call: Call, row: Any, send: Callable[[Any], Awaitable[None]]
    ) -> None:
        await asyncio.sleep(0)
        with contained(self._name), Models(call, self._own_models(call), 0) as models:
            results = self._predict(models, **self._types.arguments(row))
            async with contextlib.aclosing(results):
                async for result in results:
                    await send(self._row_out([result])[0])
                    # A generator that awaits nothing would never hear of a deadline or a hang-up.
                    await asyncio.sleep(0)

    async def infer(
        self, call: Call, model: Model, inputs: Tensors, wanted: tuple[str, ...]
    ) -> Tensors:
        if not self._outputs:
            raise Invalid(
                f"pipeline {self._name!r} declares no tensors; "
                f"use POST /v1/models/{self._name}:predict"
            )
        # The user's code may need a task, which a handler has only from its first such await.
        await asyncio.sleep(0)
        with contained(self._name):
            keywords = self._types.arguments(self._types.row_from(inputs))
            return self._tensors_out(await self._run(call, self._own_models(call), keywords))

    async def serve_another(self, call: Call, values: dict[str, Any], depth: int) -> Any:
        """For another pipeline, which gets exceptions and results as they are."""
        result = await self._run(call, self._own_models(call), self._types.arguments(values), depth)
        return self._tensors_out(result) if self._outputs else result

    def _own_models(self, call: Call) -> dict[str, Model]:
        """Found as a request starts, so that a reload never gives old code new weights."""
        own = {}
        for stem in self._stems:
            with contextlib.suppress(NotFound):
                own[stem] = call.inference.find(f"{self._name}/{stem}", owned=True)
        return own

    async def _run(
        self, call: Call, own: dict[str, Model], keywords: dict[str, Any], depth: int = 0
    ) -> Any:
        with Models(call, own, depth) as models:
            if self.streams:
                return [result async for result in self._predict(models, **keywords)]
            return await self._predict(models, **keywords)

    def _row_out(self, result: Any) -> Any:
        try:
            plain = to_json(result)
        except ValueError as error:
            raise Misuse(f"what predict returned has no JSON form: {error}") from None
        try:
            self._types.check_result(result)
        except ValueError as error:
            raise Misuse(f"predict did not return what its annotation says: {error}") from None
        return plain

    def _tensors_out(self, result: Any) -> Tensors:
        if not isinstance(result, Mapping) and len(self._outputs) == 1:
            result = dict.fromkeys(self._outputs, result)
        tensors = {}
        for name, port in self._outputs.items():
            if not isinstance(result, Mapping) or name not in result:
                raise Misuse(f"predict must return a dict with the output {name!r} in it")
            try:
                tensors[name] = to_tensor(result[name], port)
            except ValueError as error:
                raise Misuse(f"output {name!r} is not as model.yaml declares it: {error}") from None
        return tensors
