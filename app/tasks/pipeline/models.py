"""The `models` that a pipeline's `predict` is given."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from time import monotonic
from typing import Any, TypeAlias

import numpy as np

from ortserve.app.errors import Invalid, NotFound, NotLoaded
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.inference.plans import SMALL_BYTES
from ortserve.app.tasks.pipeline.values import to_array
from ortserve.workers.ipc.tensors import DTYPES, Array, Tensors
from ortserve.workers.ipc.traits import TensorSpec

Caller: TypeAlias = Callable[..., Awaitable[Any]]

# Pipelines that call each other in a circle end here.
MAX_DEPTH = 16
# Each answer renews the default deadline. A `predict` that outlasts so many is taken for endless.
_MOST_DEADLINES = 20


class Misuse(Exception):
    """The pipeline's own mistake, in words that are safe to send to a client."""


class NoSuchModel(Misuse, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class Models(Mapping[str, Caller]):
    """One request's view: the folder's own models by stem, then every served model by name.

    `models["name", 2]` is that version.
    """

    def __init__(self, call: Call, own: dict[str, Model], depth: int) -> None:
        self._call = call
        self._own = own
        self._depth = depth
        self._found: dict[tuple[str, str | None], Model] = {(n, None): m for n, m in own.items()}
        self._ended = False
        self._renews_until = monotonic() + _MOST_DEADLINES * call.default_seconds

    def __enter__(self) -> "Models":
        return self

    def __exit__(self, *error: object) -> None:
        self._ended = True

    def __getitem__(self, key: str | tuple[str, int | str]) -> Caller:
        name, version = (key[0], str(key[1])) if isinstance(key, tuple) else (key, None)
        with contextlib.suppress(NotLoaded):  # The call will wait for it.
            self._find(name, version)
        return partial(self._run, name, version)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._own, *self._call.inference.directory.tasks()]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _find(self, name: str, version: str | None) -> Model:
        """One run of `predict` never meets two versions of a model, unless it names them."""
        if (name, version) not in self._found:
            try:
                self._found[name, version] = self._call.model(name, version)
            except NotFound as error:
                if version and name in self._call.inference.directory.tasks():
                    raise NoSuchModel(str(error)) from None
                asked = repr(name) if version is None else f"{name!r}, {version}"
                raise NoSuchModel(f"there is no models[{asked}], only {', '.join(self)}") from None
        return self._found[name, version]

    async def _run(self, name: str, version: str | None, /, *unnamed: Any, **values: Any) -> Any:
        if unnamed:
            raise Misuse(f"models[{name!r}] takes its inputs by name")
        if monotonic() > self._renews_until:
            self._call.default_seconds = 0.0
        while not self._ended:
            try:
                return await self._call_model(name, self._find(name, version), values)
            except NotLoaded as error:
                if error.name != name:
                    raise
            self._call.let_go(self._found.pop((name, version), None))
            await self._call.inference.loaded(name)
        # `gather` leaves the other branches running when one fails.
        raise asyncio.CancelledError

    async def _call_model(self, name: str, model: Model, values: dict[str, Any]) -> Any:
        if model.entry.load_spec is None:
            if self._depth >= MAX_DEPTH:
                raise Misuse(f"pipelines call each other more than {MAX_DEPTH} deep")
            pipeline: Any = model.task
            return await pipeline.serve_another(self._call, values, self._depth + 1)
        try:
            return await self._call.infer(model, _tensors(name, model, values))
        except Invalid as error:
            # Sizes and values usually come from the request, and the pipeline may catch this.
            raise ValueError(f"the pipeline's call of models[{name!r}]: {error}") from None


def _tensors(name: str, model: Model, values: dict[str, Any]) -> Tensors:
    """Names, types and ranks are written in the code, so a wrong one is not the caller's fault."""
    specs = {spec.name: spec for spec in model.traits.inputs}
    required = [spec.name for spec in specs.values() if not spec.optional]
    if not set(required) <= values.keys() <= specs.keys():
        given = ", ".join(values) or "nothing"
        raise Misuse(f"models[{name!r}] takes {', '.join(required)}, and was given {given}")
    return {key: _tensor(name, specs[key], value) for key, value in values.items()}


def _tensor(name: str, spec: TensorSpec, value: Any) -> Array:
    dtype = DTYPES[spec.datatype]
    place = f"input {spec.name!r} of models[{name!r}]"
    if isinstance(value, np.ndarray) and value.dtype != dtype and spec.datatype != "BYTES":
        raise Misuse(f"{place} takes {dtype}, and was given {value.dtype}")
    try:
        array = to_array(value, dtype)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    if spec.shape is not None and array.ndim != len(spec.shape):
        wanted = ", ".join(str(-1 if size is None else size) for size in spec.shape)
        raise Misuse(f"{place} takes shape [{wanted}], and was given {list(array.shape)}")
    # A small input is read as the loop's iteration ends, and another task may reuse it by then.
    return array.copy() if array.nbytes < SMALL_BYTES else array
