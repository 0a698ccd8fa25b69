"""gRPC's C core on an asyncio loop, through the binding beneath grpcio's own two servers.

`grpc.aio` accepts one call for each trip to its polling thread and back. That costs three times the
CPU, and no two requests ever share a turn of the loop, so none are grouped. Here the loop takes
every event that is ready, and a thread only wakes it. No other module uses the binding.
"""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NoReturn, TypeAlias

from grpc import StatusCode
from grpc._cython import cygrpc

from workers.ipc.logs import log

# Calls that the core can hand over before the loop has asked again.
ACCEPTORS = 128
# Other work gets a turn after this many.
EVENTS_PER_TURN = 512
# The core gives a call with no deadline one that is far beyond this, in seconds since 1970.
_NEVER = 1e12
_NO_EVENT = cygrpc.CompletionType.queue_timeout

# Returns a unary method's response, or raises Aborted.
Handler: TypeAlias = Callable[["Rpc"], Awaitable[bytes | None]]


class Aborted(Exception):
    def __init__(self, code: StatusCode, text: str) -> None:
        self.code, self.text = code, text


class Rpc:
    """One call. Its handler is cancelled when the client hangs up or the deadline passes."""

    def __init__(self, event: Any, handler: Handler, loop: asyncio.AbstractEventLoop) -> None:
        self.metadata: dict[str, str] = {
            key: value for key, value in event.invocation_metadata if isinstance(value, str)
        }
        # Called once the last of the response has been sent or dropped.
        self.on_sent: Callable[[], None] | None = None
        self._deadline: float = event.call_details.deadline
        self._start = event.call.start_server_batch
        self._loop = loop
        self._begun = self._writing = False
        self._task: asyncio.Task[None] | None = loop.create_task(self._run(handler))
        self._start((cygrpc.ReceiveCloseOnServerOperation(0),), self._closed)

    def time_remaining(self) -> float | None:
        return max(0.0, self._deadline - time.time()) if self._deadline < _NEVER else None

    async def read(self) -> bytes | None:
        """None after the last message, and for one that was cut short."""
        coming: asyncio.Future[bytes | None] = self._loop.create_future()
        self._start((cygrpc.ReceiveMessageOperation(0),), partial(_received, coming))
        return await coming

    async def write(self, data: bytes) -> None:
        """One at a time. After one that was cancelled, the call can only be ended."""
        if self._task and not self._writing:
            self._writing, written = True, self._loop.create_future()
            self._send([cygrpc.SendMessageOperation(data, 0)], partial(self._written, written))
            await written

    async def _run(self, handler: Handler) -> None:
        code, text, last = StatusCode.OK, "", []
        try:
            if (data := await handler(self)) is not None:
                last.append(cygrpc.SendMessageOperation(data, 0))
        except Aborted as error:
            code, text = error.code, error.text
        except asyncio.CancelledError:
            code = StatusCode.CANCELLED
        except Exception:
            log.exception("a gRPC call failed")
            code, text = StatusCode.INTERNAL, "internal error; the server's log has the cause"
        self._task = None
        last.append(cygrpc.SendStatusFromServerOperation(None, code.value[0], text.encode(), 0))
        self._send(last, self._sent)

    def _send(self, operations: list[Any], done: Callable[[Any], None]) -> None:
        if not self._begun:
            self._begun = True
            operations.insert(0, cygrpc.SendInitialMetadataOperation(None, 0))
        self._start(operations, done)

    def _written(self, written: asyncio.Future[None], _: object) -> None:
        self._writing = False
        if not written.done():
            written.set_result(None)

    def _sent(self, _: object) -> None:
        if self.on_sent:
            self.on_sent()

    def _closed(self, _: object) -> None:
        if self._task:
            self._task.cancel()


def _received(coming: asyncio.Future[bytes | None], event: Any) -> None:
    if not coming.done():
        coming.set_result(event.batch_operations[0].message())


async def _unknown(_: Rpc) -> NoReturn:
    raise Aborted(StatusCode.UNIMPLEMENTED, "this server has no such method")


class Core:
    def __init__(self, handlers: Mapping[str, Handler], options: Mapping[str, int]) -> None:
        """`handlers` are by path: /SERVICE/METHOD."""
        self._handlers = {path.encode(): handler for path, handler in handlers.items()}
        self._loop = asyncio.get_running_loop()
        self._queue = cygrpc.CompletionQueue()
        self._server = cygrpc.Server(tuple(options.items()), False)
        self._server.register_completion_queue(self._queue)
        self._accepting = False
        # Held while the loop is taking events, and released for the thread to wait for the next.
        self._idle = threading.Lock()

    def start(self, address: str, credentials: Any) -> None:
        secured = (credentials._credentials,) if credentials else ()
        if not self._server.add_http2_port(address.encode(), *secured):
            raise OSError(f"gRPC cannot listen on {address}")
        self._server.start()
        self._accepting = True
        for _ in range(ACCEPTORS):
            self._server.request_call(self._queue, self._queue, self._accept)
        threading.Thread(target=self._wait, name="grpc", daemon=True).start()

    def stop(self) -> asyncio.Future[None]:
        """Sends GOAWAY. The future is done once every call and connection has ended."""
        stopped: asyncio.Future[None] = self._loop.create_future()
        if self._accepting:
            self._accepting = False
            self._server.shutdown(self._queue, lambda _: stopped.set_result(None))
        else:
            stopped.set_result(None)
        return stopped

    def _accept(self, event: Any) -> None:
        if self._accepting:
            self._server.request_call(self._queue, self._queue, self._accept)
        if event.success:
            Rpc(event, self._handlers.get(event.call_details.method, _unknown), self._loop)

    def _wait(self) -> NoReturn:
        while True:
            self._idle.acquire()
            self._loop.call_soon_threadsafe(self._take, self._queue.poll())

    def _take(self, event: Any = None) -> None:
        """Each event's tag is its callback. Until a turn finds none, the thread stays asleep."""
        taken = 0
        try:
            while taken < EVENTS_PER_TURN:
                event = event or self._queue.poll(0)
                if event.completion_type == _NO_EVENT:
                    break
                taken += 1
                event.tag(event)
                event = None
        finally:
            if taken:
                self._loop.call_soon(self._take)
            else:
                self._idle.release()
