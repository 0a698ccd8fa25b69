"""Requests and responses as a `model.py` sees them, and its calls of other models."""

import asyncio
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from ortserve.workers.ipc import python_model as messages
from ortserve.workers.ipc.tensors import Array
from ortserve.workers.python.errors import (
    Code,
    Partial,
    TritonError,
    TritonModelException,
    UnsupportedFeature,
)
from ortserve.workers.python.link import Link
from ortserve.workers.python.tensor import Tensor

FINAL = 1


def _tensors(carried: Iterable[messages.Carried]) -> list[Tensor]:
    return [Tensor(each.name, Link.current.unpack(each)) for each in carried]


def _checked(tensors: Iterable[Tensor] | None) -> list[Tensor]:
    listed = list(tensors or ())
    if not all(isinstance(tensor, Tensor) for tensor in listed):
        raise TritonModelException("expected a list of pb_utils.Tensor")
    return listed


def _parameters(given: dict[str, Any] | str | None) -> dict[str, Any]:
    parameters = dict(json.loads(given or "{}") if isinstance(given, str) else given or {})
    for name, value in parameters.items():
        if type(name) is not str or type(value) not in (bool, int, float, str):
            raise TritonModelException(f"parameter {name!r} must be a string, number or bool")
    return parameters


class InferenceResponse(Partial):
    def __init__(
        self,
        output_tensors: Iterable[Tensor] | None = None,
        error: TritonError | None = None,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(error, TritonError | None):
            raise TypeError("error must be a pb_utils.TritonError")
        self._outputs, self._error = _checked(output_tensors), error
        self._parameters = _parameters(parameters)

    def output_tensors(self) -> list[Tensor]:
        return self._outputs

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters) if self._parameters else ""


def _received(message: messages.InstanceResponse) -> InferenceResponse:
    error = TritonError(message.error[1], Code[message.error[0]]) if message.error else None
    return InferenceResponse(_tensors(message.outputs or ()), error, message.parameters)


class ResponseSender(Partial):
    def __init__(self, request: messages.InstanceRequest, decoupled: bool) -> None:
        self._id, self._wanted, self._decoupled = request.id, request.wanted, decoupled
        self.closed = False

    def is_cancelled(self) -> bool:
        return not self.closed and self._id not in Link.current.open

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if self.closed:
            raise TritonModelException("Unable to send response. Response sender has been closed.")
        if flags not in (0, FINAL) or not isinstance(response, InferenceResponse | None):
            raise TritonModelException("send takes an InferenceResponse, the final flag, or both")
        if response is None and not flags:
            raise TritonModelException("a response may be None only with the final flag")
        if not self._decoupled and (response is None or not flags):
            raise TritonModelException("a model that is not decoupled sends one final response")
        link, message = Link.current, messages.InstanceResponse(self._id, final=bool(flags))
        kept: list[Array] = []
        if not self.is_cancelled():
            if response and (error := response.error()):
                message.error = error.code().name, _sendable(error.message())
            elif response:
                # Copied, since the model may write its next response into the same array.
                message.outputs = [
                    link.pack(tensor.name(), tensor._array, kept, copy=True)
                    for tensor in response.output_tensors()
                    if tensor.name() in self._wanted
                ]
                message.parameters = response._parameters
            link.send(message)
        if flags:
            self.closed = True
            link.open.discard(self._id)


def _sendable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class Trace(Partial):
    """As on a Triton that traces nothing."""

    def get_context(self, mode: str = "") -> None:
        return None


class InferenceRequest(Partial):
    _sender: ResponseSender | None = None

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: Any = None,
        trace: Any = None,
        parameters: dict[str, Any] | str | None = None,
    ) -> None:
        """Tensors are always in the CPU's memory, and no model keeps a sequence."""
        self._request_id, self._correlation_id = str(request_id), correlation_id
        self._inputs, self._wanted = _checked(inputs), tuple(map(str, requested_output_names))
        self._model = str(model_name), None if model_version == -1 else str(model_version)
        self._flags, self._timeout, self._parameters = flags, int(timeout), _parameters(parameters)

    @classmethod
    def arrived(cls, message: messages.InstanceRequest, decoupled: bool) -> "InferenceRequest":
        given = message.parameters
        flags = bool(given.pop("sequence_start", 0)) + 2 * bool(given.pop("sequence_end", 0))
        sequence, timeout = given.pop("sequence_id", 0), given.pop("timeout", 0)
        for name in ("priority", "binary_data_output", "triton_enable_empty_final_response"):
            given.pop(name, None)
        request = cls(
            message.request_id, sequence, _tensors(message.inputs), sorted(message.wanted)
        )
        request._flags, request._timeout, request._parameters = flags, timeout, given
        request._sender = ResponseSender(message, decoupled)
        return request

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def request_id(self) -> str:
        return self._request_id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = flags

    def timeout(self) -> int:
        return self._timeout

    def parameters(self) -> str:
        return json.dumps(self._parameters, separators=(",", ":"), ensure_ascii=False)

    def requested_output_names(self) -> set[str]:
        return set(self._wanted)

    def trace(self) -> Trace:
        return Trace()

    def is_cancelled(self) -> bool:
        return self.get_response_sender().is_cancelled()

    def get_response_sender(self) -> ResponseSender:
        if self._sender is None:
            raise TritonModelException("only a request that was given to execute can be answered")
        return self._sender

    def exec(self, decoupled: bool = False) -> "InferenceResponse | ResponseIterator":
        return ResponseIterator(self) if decoupled else self._start().result()

    def async_exec(self, decoupled: bool = False) -> "asyncio.Future[Any]":
        if not decoupled:
            return asyncio.wrap_future(self._start())
        started: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        started.set_result(ResponseIterator(self))
        return started

    def _start(self) -> Future[InferenceResponse]:
        future: Future[InferenceResponse] = Future()
        future.set_running_or_notify_cancel()
        self._ask(False, lambda message: future.set_result(_received(message)))
        return future

    def _ask(self, decoupled: bool, take: Any) -> int:
        link = Link.current
        if not link.serving:
            raise UnsupportedFeature("InferenceRequest.exec in initialize or finalize")
        kept: list[Array] = []
        inputs = [link.pack(t.name(), t._array, kept, copy=False) for t in self._inputs]
        parameters = self._parameters | ({"timeout": self._timeout} if self._timeout else {})
        message = messages.InstanceRequest(0, self._request_id, inputs, self._wanted, parameters)
        (message.model, message.version), message.decoupled = self._model, decoupled
        return link.ask(message, take)


class ResponseIterator(Partial):
    """As on Triton, a decoupled model's responses may end with one that is empty."""

    def __init__(self, request: InferenceRequest) -> None:
        queue: SimpleQueue[tuple[InferenceResponse, bool]] = SimpleQueue()
        self._queue, self._ended = queue, False
        self._id = request._ask(True, lambda each: queue.put((_received(each), each.final)))

    def __iter__(self) -> Iterator[InferenceResponse]:
        return self

    def __next__(self) -> InferenceResponse:
        if self._ended:
            raise StopIteration
        response, self._ended = self._queue.get()
        return response

    def cancel(self) -> None:
        Link.current.send(messages.CancelRequest(self._id))
