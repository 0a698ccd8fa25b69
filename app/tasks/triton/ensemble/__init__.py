"""Triton's ensembles: each step starts as soon as its inputs exist."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextvars import ContextVar
from time import monotonic

from msgspec.structs import replace

from ortserve.app.errors import Invalid, NotFound, UserError
from ortserve.app.formats.entry import ModelEntry, Port, ServedModel
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.capabilities import Response, is_decoupled
from ortserve.app.protocol.ports import fits
from ortserve.app.tasks.triton import (
    ConfiguredTask,
    Reader,
    ask,
    inner_call,
    inner_model,
    read_only,
)
from ortserve.app.tasks.triton.ensemble.steps import (
    EnsembleStep,
    check_graph,
    check_models,
    read_steps,
)
from ortserve.workers.ipc.tensors import Array, Tensors

# The ensembles whose steps are being read, the outermost first.
_READING = ContextVar[tuple[str, ...]]("reading", default=())


class Ensemble(ConfiguredTask):
    runs_code = False

    @classmethod
    def complete(cls, entry: ModelEntry, read: Reader) -> ModelEntry:
        chain = (*_READING.get(), entry.name)
        if entry.name in chain[:-1]:
            raise UserError(f"ensembles form a cycle: {' -> '.join(chain)}")
        token, steps = _READING.set(chain), read_steps(entry)
        try:
            check_graph(entry, steps)
            models = {step: _entry_of(step, read) for step in steps}
            check_models(entry, models)
            streams = [m.name for m in models.values() if m.task_options.get("decoupled")]
            if len(streams) > 1:
                raise UserError(f"only one step may be decoupled, and {', '.join(streams)} are")
        except UserError as error:
            raise UserError(f"the ensemble {entry.name}: {error}") from None
        finally:
            _READING.reset(token)
        assert entry.triton
        policy = {"model_transaction_policy": {"decoupled": bool(streams)}}
        options = {"decoupled": bool(streams)}
        return replace(entry, triton=entry.triton | policy, task_options=options)

    def __init__(self, served: ServedModel) -> None:
        super().__init__(served)
        self._steps = read_steps(served.entry)
        uses = Counter(name for step in self._steps for name in step.inputs.values())
        uses.update(served.signature.outputs.keys())
        self._shared = {name for name, count in uses.items() if count > 1}

    async def stream(
        self, call: Call, model: Model, inputs: Tensors, wanted: tuple[str, ...]
    ) -> AsyncGenerator[Response, None]:
        call.submitted = call.submitted or monotonic()
        call.rows = 1
        tensors = dict(inputs)
        waiting = self._needed_for(wanted)
        # Optional inputs that were left out, which no step waits for.
        absent = model.signature.inputs.keys() - inputs.keys()
        streams = await self._run_all(call, waiting, tensors, absent)
        if streams is None:
            if missing := [name for name in wanted if name not in tensors]:
                raise Invalid(f"a step of {model.name!r} left out what {missing[0]!r} needs")
            yield Response({name: tensors[name] for name in wanted}, {}, True)
            return
        # The steps after a decoupled one run once for each of its responses.
        tensors = {name: read_only(array) for name, array in tensors.items()}
        async with contextlib.aclosing(self._responses(call, streams, tensors)) as responses:
            async for made in responses:
                if made:
                    await self._run_all(call, list(waiting), made := tensors | made, absent)
                    yield Response({name: made[name] for name in wanted if name in made}, {}, False)
        yield Response({}, {}, True)

    def _needed_for(self, wanted: tuple[str, ...]) -> list[EnsembleStep]:
        """As on Triton, a step runs only if a wanted output depends on it."""
        names, needed = set(wanted), list[EnsembleStep]()
        while more := [
            s for s in self._steps if s not in needed and not names.isdisjoint(s.outputs.values())
        ]:
            needed += more
            names.update(name for step in more for name in step.inputs.values())
        return needed

    async def _run_all(
        self, call: Call, waiting: list[EnsembleStep], tensors: Tensors, absent: set[str]
    ) -> EnsembleStep | None:
        """Takes each step that can run out of `waiting`. A decoupled one is returned instead."""
        running: set[asyncio.Task[None]] = set()
        streams = None
        try:
            while True:
                for step in list(waiting):
                    if all(name in tensors or name in absent for name in step.inputs.values()):
                        waiting.remove(step)
                        if self.decoupled and await _is_decoupled(call, step):
                            streams = step
                        else:
                            running.add(asyncio.create_task(self._run(call, step, tensors)))
                if not running:
                    return streams
                done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                await asyncio.gather(*done)
        finally:
            for task in running:
                task.cancel()
            # An error's traceback refers to this frame, and the cycle would hold the slots.
            done = running = set()

    async def _run(self, call: Call, step: EnsembleStep, tensors: Tensors) -> None:
        async for made in self._responses(call, step, tensors):
            tensors.update(made)

    async def _responses(
        self, outer: Call, step: EnsembleStep, tensors: Tensors
    ) -> AsyncGenerator[Tensors, None]:
        with inner_call(outer, outer.id, outer.parameters) as call:
            with _as_a_step():
                model = await inner_model(call, step.model, step.version)
            inputs = {
                own: self._fitted(name, tensors[name], model.signature.inputs.get(own))
                for own, name in step.inputs.items()
                if name in tensors
            }
            asking = ask(call, model, inputs, tuple(step.outputs), streamed=self.decoupled)
            async with contextlib.aclosing(asking) as responses:
                async for response in responses:
                    outer.answered = monotonic()
                    yield {step.outputs[own]: array for own, array in response.outputs.items()}
            outer.run_seconds += call.run_seconds

    def _fitted(self, name: str, array: Array, port: Port | None) -> Array:
        if name in self._shared:
            array = read_only(array)
        # Between a model that batches and one that does not, a batch of one comes or goes.
        if port and not fits(array.shape, port.shape):
            if array.shape[:1] == (1,) and fits(array.shape[1:], port.shape):
                return array.reshape(array.shape[1:])
            if fits((1, *array.shape), port.shape):
                return array[None]
        return array


async def _is_decoupled(call: Call, step: EnsembleStep) -> bool:
    with _as_a_step():
        return is_decoupled((await call.inference.find_loaded(step.model, step.version)).task)


@contextlib.contextmanager
def _as_a_step() -> Iterator[None]:
    try:
        yield
    except NotFound as error:
        raise Invalid(f"a step of the ensemble is not loaded: {error}") from None


def _entry_of(step: EnsembleStep, read: Reader) -> ModelEntry:
    try:
        entries = [entry for entry in read(step.model) if not entry.owner]
    except NotFound:
        raise UserError(f"its step {step.model!r} is no model of this server") from None
    if chosen := [entry for entry in entries if step.version in (None, entry.version)]:
        return chosen[-1]
    raise UserError(
        f"it needs version {step.version} of {step.model!r}, which is not served; "
        "model_version: -1 takes the latest"
    )
