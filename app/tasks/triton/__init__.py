"""Models that a config.pbtxt describes and no worker loads, and their calls of other models."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator
from pathlib import Path
from time import monotonic
from typing import Any, TypeAlias

import numpy as np

from ortserve.app.errors import Invalid, NotLoaded, Unavailable, Unimplemented, UserError
from ortserve.app.formats.entry import ModelEntry, ServedModel
from ortserve.app.formats.manifest import FILENAME, Manifest
from ortserve.app.inference.call import Call, Parameters
from ortserve.app.inference.model import Model
from ortserve.app.protocol.capabilities import Response, StreamsTensors, is_decoupled
from ortserve.app.protocol.envelope import Input, Output
from ortserve.app.protocol.infer import check_form, prepare_inputs, wanted_outputs
from ortserve.app.protocol.ports import check_complete, from_graph
from ortserve.app.protocol.wording import quoted
from ortserve.app.task_api.task import Bulk, FolderTask
from ortserve.workers.ipc.load_spec import Precision
from ortserve.workers.ipc.tensors import DATATYPES, DTYPES, Array, Tensors

# Gives the entries of any model that the server knows.
Reader: TypeAlias = Callable[[str], list[ModelEntry]]


class ConfiguredTask(FolderTask, StreamsTensors):
    """A subclass has `stream`, which serves decoupled models and the others alike."""

    bulk = Bulk(None, "tensors through a server's inference route only")

    @classmethod
    def read_entries(
        cls, name: str, folder: Path, manifest: Manifest, precision: Precision
    ) -> list[ModelEntry]:
        raise UserError(
            f"{folder / FILENAME}: the task {cls.name} is chosen by a config.pbtxt, "
            "in a Triton repository"
        )

    @classmethod
    def complete(cls, entry: ModelEntry, read: Reader) -> ModelEntry:
        """The last step of reading, and the first that may run the model's code."""
        return entry

    def __init__(self, served: ServedModel) -> None:
        self.decoupled = served.entry.task_options["decoupled"]
        self._identity = served.entry.name, served.entry.version

    async def infer(
        self, call: Call, model: Model, inputs: Tensors, wanted: tuple[str, ...]
    ) -> Tensors:
        if self.decoupled:
            raise Unimplemented(
                f"model {quoted(model.name)} is decoupled, so it answers only on a gRPC stream"
            )
        # A handler has a task only from its first such await.
        await asyncio.sleep(0)
        async with contextlib.aclosing(self.stream(call, model, inputs, wanted)) as responses:
            outputs, call.reply_parameters, _ = await anext(responses)
        return outputs

    async def serve_another(self, call: Call, values: dict[str, Any], depth: int) -> Tensors:
        """For a pipeline, which gets the outputs by name."""
        model, inputs = call.inference.find(*self._identity), {}
        for name, value in values.items():
            port = model.signature.inputs.get(name)
            typed = port and (port.datatype == "BYTES" or not isinstance(value, np.ndarray))
            array = np.asarray(value, DTYPES[port.datatype] if port and typed else None)
            if array.dtype not in DATATYPES:
                raise Invalid(f"input {quoted(name)} cannot be of NumPy's {array.dtype}")
            inputs[name] = read_only(array)
        with inner_call(call, call.id, None) as inner:
            inner.model(*self._identity)
            responses = [each async for each in ask(inner, model, inputs, (), streamed=False)]
        return responses[0].outputs


def read_only(array: Array) -> Array:
    """For an array that someone else will read. A Python model then gets a copy to write to."""
    view = array.view()
    view.flags.writeable = False
    return view


@contextlib.contextmanager
def inner_call(outer: Call, request_id: str, parameters: Parameters | None) -> Iterator[Call]:
    """Counted under the model that it reaches, as Triton does, and due when `outer` is."""
    call = Call(outer.inference, monotonic(), outer.deadline, priority=outer.priority)
    # Once some of the request's work is done, a refusal would waste it.
    call.id, call.parameters, call.answered = request_id, parameters, outer.answered
    call.drawn = outer.drawn = {} if outer.drawn is None else outer.drawn
    with call:
        yield call


async def inner_model(call: Call, name: str, version: str | None) -> Model:
    """For an `inner_call`. One request never meets two versions of a model unless it names them."""
    assert call.drawn is not None
    call.version = version
    await call.inference.find_loaded(name, version)
    if version is None and (name, call.drawn.get(name, "")) in call.inference.directory.by_name:
        return call.model(name, call.drawn[name])
    model = call.model(name)
    if version is None:
        call.drawn[name] = model.version
    return model


async def ask(
    call: Call, model: Model, inputs: Tensors, names: tuple[str, ...], *, streamed: bool
) -> AsyncGenerator[Response, None]:
    """As a client would: with its shapes, and under its checks. No names means every output."""
    signature, given = model.signature, dict[str, Any]()
    if call.inference.refusing and call.inference.serving.is_set():
        raise Unavailable(call.inference.problem)
    wanted = tuple(wanted_outputs([Output(name) for name in names], True, signature))
    for name, array in inputs.items():
        port, _, _ = check_form(Input(name, DATATYPES[array.dtype], array.shape), model, given)
        if array.dtype.hasobject and not port.any_bytes and bytes in map(type, array.flat):
            raise Invalid(f"input {quoted(name)} of model {quoted(model.name)} is not UTF-8")
        given[name] = array
    check_complete(given, signature)
    rows = prepare_inputs(given, model)

    def shown(outputs: Tensors) -> Tensors:
        present = (name for name in wanted if name in outputs)
        return {name: from_graph(outputs[name], signature.outputs[name]) for name in present}

    if streamed and is_decoupled(model.task):
        async with contextlib.aclosing(model.task.stream(call, model, given, wanted)) as responses:
            async for outputs, parameters, final in responses:
                yield Response(shown(outputs), parameters, final)
    else:
        try:
            outputs = await model.task.infer(call, model, given, wanted)
        except NotLoaded as error:
            if error.name != model.name:
                raise
            # A worker has restarted and found other files. The reload must not wait for this call.
            call.label = None
            await call.inference.loaded(model.name)
            model = await inner_model(call, model.name, call.version)
            async for response in ask(call, model, inputs, names, streamed=streamed):
                yield response
            return
        call.rows = rows or call.rows
        yield Response(shown(outputs), call.reply_parameters or {}, True)
