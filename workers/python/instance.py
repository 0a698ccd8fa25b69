"""An instance's life: import the file, initialize, execute one batch at a time, finalize."""

import asyncio
import inspect
import json
import os
import sys
import threading
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from ortserve.workers.ipc import python_model as messages
from ortserve.workers.python import backend_utils
from ortserve.workers.python.backend_utils import Logger
from ortserve.workers.python.errors import TritonError, TritonModelException, UnsupportedFeature
from ortserve.workers.python.link import Link
from ortserve.workers.python.model_config import ModelConfig
from ortserve.workers.python.requests import FINAL, InferenceRequest, InferenceResponse


def run(pipe: int) -> NoReturn:
    link = Link.current = Link(pipe)
    (start,) = link.receive()
    assert isinstance(start, messages.Initialize)
    file, config = Path(start.file), start.arguments["model_config"]
    try:
        kind = _import(file)
        if start.complete:
            if hasattr(kind, "auto_complete_config"):
                config = str(kind.auto_complete_config(given := ModelConfig(config)) or given)
            link.send(messages.Initialized(None, config))
            _leave()
        instance = _Instance(link, kind(), start.arguments)
    except BaseException as error:
        link.send(messages.Initialized(f"{_place(error, file)}: {type(error).__name__}: {error}"))
        _leave()
    link.send(messages.Initialized(None))
    link.listen()
    while instance.execute_next():
        pass
    instance.finalize()
    _leave()


def _import(file: Path) -> Any:
    """As Triton does: the version's folder is a package, and its modules are importable too."""
    sys.modules["triton_python_backend_utils"] = backend_utils
    sys.path += [str(file.parent), str(file.parents[1])]
    os.environ["TRITON_MODEL_DIR"] = str(file.parent)
    kind = getattr(import_module(f"{file.parent.name}.{file.stem}"), "TritonPythonModel", None)
    if not hasattr(kind, "execute"):
        raise TypeError("it must define the class TritonPythonModel, with a method execute")
    return kind


def _place(error: BaseException, file: Path) -> str:
    """The last line of the model's own code that an error passed through."""
    lines = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
    own = [f"{name}, line {n}" for name, n in lines if Path(name).is_relative_to(file.parents[1])]
    return own[-1] if own else str(file)


def _leave() -> NoReturn:
    """A thread that the model left behind must not keep the process alive."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


class _Instance:
    def __init__(self, link: Link, model: Any, arguments: dict[str, str]) -> None:
        self._link, self._model, self._name = link, model, arguments["model_name"]
        config = json.loads(arguments["model_config"])
        self._decoupled = backend_utils.using_decoupled_model_transaction_policy(config)
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        if hasattr(model, "initialize"):
            model.initialize(arguments)
        # As on Triton, only a decoupled model's coroutines overlap.
        self._overlapping = self._decoupled and inspect.iscoroutinefunction(model.execute)
        if self._overlapping:
            threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def execute_next(self) -> bool:
        if (batch := self._link.batches.get()) is None:
            return False
        requests = [InferenceRequest.arrived(each, self._decoupled) for each in batch]
        if self._overlapping:
            asyncio.run_coroutine_threadsafe(self._execute_later(requests), self._loop)
        else:
            try:
                result = self._model.execute(list(requests))
                if inspect.isawaitable(result):
                    result = self._loop.run_until_complete(result)
                self._respond(requests, result)
            except BaseException as error:
                self._fail(requests, error)
            result = None
        # Their leases end before the ingress hears that there is room for more.
        del requests
        self._link.send(messages.Executed())
        return True

    async def _execute_later(self, requests: list[InferenceRequest]) -> None:
        try:
            self._respond(requests, await self._model.execute(list(requests)))
        except BaseException as error:
            self._fail(requests, error)

    def _respond(self, requests: list[InferenceRequest], responses: Any) -> None:
        if responses is None:
            return  # They come through each request's sender.
        if self._decoupled:
            raise TritonModelException("a decoupled model's execute must return None")
        if not isinstance(responses, list) or len(responses) != len(requests):
            raise TritonModelException(
                "execute must return a list with a response for each request"
            )
        for request, response in zip(requests, responses, strict=True):
            if response is not None:
                request.get_response_sender().send(response, FINAL)

    def _fail(self, requests: list[InferenceRequest], error: BaseException) -> None:
        Logger.log_error(f"execute failed\n{''.join(traceback.format_exception(error)).rstrip()}")
        # The text of any other may hold a path, and is for the operator alone.
        text = f"model {self._name!r} raised {type(error).__name__}"
        meant = isinstance(error, TritonModelException | UnsupportedFeature)
        text += f": {error}" if meant else "; the server's log has the details"
        for sender in (request.get_response_sender() for request in requests):
            if not sender.closed:
                sender.send(InferenceResponse(error=TritonError(text)), FINAL)

    def finalize(self) -> None:
        try:
            if hasattr(self._model, "finalize"):
                self._model.finalize()
        except Exception:
            traceback.print_exc()
