"""gRPC's C core on an asyncio loop, through the binding beneath grpcio's own two servers.

`grpc.aio` accepts one call for each trip to its polling thread and back. That costs three times the
CPU, and no two requests ever share a turn of the loop, so none are grouped. Here the loop takes
every event that is ready, and a thread only wakes it. No other module uses the binding.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NoReturn, TypeAlias

from grpc import StatusCode
from grpc._cython import cygrpc

from ortserve.workers.ipc.logs import log

# Calls that the core can hand over before the loop has asked again.
ACCEPTORS = 128
# Of one stream, in each direction.
BUFFER_BYTES = 256 * 1024
MESSAGES_AHEAD = 128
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
    """One call. Its handler is cancelled when the client hangs up or the deadline passes.

    The core takes one read and one write at a time. Each that ends starts the next, so that many
    messages of a stream pass in one turn of the loop.
    """

    def __init__(self, event: Any, handler: Handler, loop: asyncio.AbstractEventLoop) -> None:
        self.metadata: dict[str, str] = {
            key: value for key, value in event.invocation_metadata if isinstance(value, str)
        }
        # Called once the last of the response has been sent or dropped.
        self.on_sent: Callable[[], None] | None = None
        # Whether to read messages before they are asked for.
        self.reads_ahead = False
        self.unsent_bytes = 0
        self._deadline: float = event.call_details.deadline
        self._start = event.call.start_server_batch
        self._loop = loop
        self._begun = self._reading = False
        self._unread: deque[bytes | None] = deque()
        self._unread_bytes = 0
        self._reader: asyncio.Future[None] | None = None
        # The first is with the core. Each has its size, its operations and who waits for it.
        self._unsent: deque[tuple[int, list[Any], asyncio.Future[None] | None]] = deque()
        self._task: asyncio.Task[None] | None = loop.create_task(self._run(handler))
        self._start((cygrpc.ReceiveCloseOnServerOperation(0),), self._closed)

    def time_remaining(self) -> float | None:
        return max(0.0, self._deadline - time.time()) if self._deadline < _NEVER else None

    async def read(self) -> bytes | None:
        """None after the last message, and for one that was cut short."""
        if not self._unread:
            self._reader = self._loop.create_future()
            if not self._reading:
                self._receive()
            await self._reader
        data = self._unread.popleft()
        self._unread_bytes -= len(data or b"")
        return data

    async def write(self, data: bytes) -> None:
        """It waits only where much is unsent. The message is queued even if that is cancelled."""
        if self._task:
            sent = self._loop.create_future() if self.would_wait(data) else None
            self._send(len(data), [cygrpc.SendMessageOperation(data, 0)], sent)
            if sent:
                await sent

    def would_wait(self, data: bytes) -> bool:
        return self.unsent_bytes + len(data) > BUFFER_BYTES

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
        # Nobody counts these any longer, and their client may never read them.
        while code != StatusCode.OK and len(self._unsent) > 1 and self.would_wait(b""):
            self.unsent_bytes -= self._unsent.pop()[0]
        last.append(cygrpc.SendStatusFromServerOperation(None, code.value[0], text.encode(), 0))
        self._send(0, last, None)

    def _receive(self) -> None:
        self._reading = True
        self._start((cygrpc.ReceiveMessageOperation(0),), self._received)

    def _received(self, event: Any) -> None:
        self._reading = False
        self._unread.append(data := event.batch_operations[0].message())
        _resolve(self._reader)
        self._unread_bytes += len(data or b"")
        has_room = self._unread_bytes < BUFFER_BYTES and len(self._unread) < MESSAGES_AHEAD
        if self.reads_ahead and has_room and data is not None:
            self._receive()

    def _send(self, size: int, operations: list[Any], sent: asyncio.Future[None] | None) -> None:
        if not self._begun:
            self._begun = True
            operations.insert(0, cygrpc.SendInitialMetadataOperation(None, 0))
        self.unsent_bytes += size
        self._unsent.append((size, operations, sent))
        if len(self._unsent) == 1:
            self._start(operations, self._sent)

    def _sent(self, _: object) -> None:
        """Also where it failed, as the rest then will."""
        size, _, sent = self._unsent.popleft()
        self.unsent_bytes -= size
        _resolve(sent)
        if self._unsent:
            self._start(self._unsent[0][1], self._sent)
        elif self.on_sent and self._task is None:
            self.on_sent()

    def _closed(self, _: object) -> None:
        if self._task:
            self._task.cancel()


def _resolve(future: asyncio.Future[None] | None) -> None:
    if future and not future.done():
        future.set_result(None)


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
