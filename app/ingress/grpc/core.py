"""gRPC's C core on an asyncio loop, through the binding beneath grpcio's own two servers.

`grpc.aio` accepts one call for each trip to its polling thread and back. That costs three times the
CPU, and no two requests ever share an iteration of the loop, so none are grouped. Here the loop
takes every event that is ready, and a thread only wakes it. No other module uses the binding, which
is private: pyproject.toml allows only the versions of grpcio that it is tested with.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeAlias

from grpc import StatusCode
from grpc._cython import cygrpc

from ortserve.app.inference.slots import Lease, Slots

# Calls that the core can hand over before the loop has asked again.
ACCEPTORS = 128
# Of one stream, in each direction.
BUFFER_BYTES = 256 * 1024
MESSAGES_AHEAD = 128
# Other work may run after this many.
EVENTS_AT_ONCE = 512
# The core gives a call with no deadline one that is far beyond this, in seconds since 1970.
_NEVER = 1e12
_NO_EVENT = cygrpc.CompletionType.queue_timeout
_NUMBERS = {code: code.value[0] for code in StatusCode}
# Most calls end sooner, and are spared the event that tells of a hang-up.
UNWATCHED_SECONDS = 0.04

# Takes a call that has just come, and sees to it that it is finished.
Method: TypeAlias = Callable[["Rpc"], None]


class Rpc:
    """One call. The messages that wait in it, in either direction, count against `--memory`.

    The core takes one read and one write at a time. Each that ends starts the next, so that many
    messages of a stream pass in one iteration of the loop.
    """

    # Called whenever a message has been sent or dropped.
    on_sent: Callable[[], None] | None = None
    unsent_bytes = 0
    # When the core was given the message that it has now.
    sending_since = 0.0
    _on_close: Callable[[], object] | None = None
    _begun = _reading = _finished = False
    _unread_bytes = 0
    _reader: asyncio.Future[None] | None = None
    _lease: Lease | None = None

    def __init__(self, core: "Core", event: Any, method: str) -> None:
        self.method = method
        self.headers: dict[bytes, bytes] = {}
        for key, value in event.invocation_metadata:
            if isinstance(value, str):
                self.headers[key.encode()] = value.encode()
        self._core = core
        self._deadline: float = event.call_details.deadline
        self._start = event.call.start_server_batch
        self._watched = False
        self._unread: list[bytes | None] = []
        # The first is with the core. Each has its size and its operations.
        self._unsent: deque[tuple[int, list[Any]]] = deque()

    def time_remaining(self) -> float | None:
        return max(1e-9, self._deadline - time.time()) if self._deadline < _NEVER else None

    def watch(self, on_close: Callable[[], object]) -> None:
        """Calls `on_close` if the client hangs up, or the deadline passes, before `finish`."""
        self._on_close = on_close
        self._core.watch_soon(self)

    def begin_watching(self) -> None:
        self._watched = True
        self._start((cygrpc.ReceiveCloseOnServerOperation(0),), self._closed)

    def receive(self, take: Callable[[bytes | None], None]) -> None:
        """The next message. None after the last, and for one that was cut short."""
        operations = (cygrpc.ReceiveMessageOperation(0),)
        self._start(operations, lambda event: take(event.batch_operations[0].message()))

    async def read(self) -> bytes | None:
        """As `receive`, for a stream, of which it reads a few messages ahead."""
        if not self._unread:
            self._reader = asyncio.get_running_loop().create_future()
            if not self._reading:
                self._reading = True
                self.receive(self._received)
            await self._reader
        data = self._unread.pop(0)
        self._unread_bytes -= len(data or b"")
        self._count()
        return data

    def write(self, data: bytes) -> None:
        if not self._finished:
            self._send(len(data), [cygrpc.SendMessageOperation(data, 0)])

    def is_backed_up(self) -> bool:
        return self.unsent_bytes > BUFFER_BYTES

    def finish(self, code: StatusCode, text: str, data: bytes | None = None) -> None:
        """Only its first use has any effect."""
        if self._finished:
            return
        self._finished = True
        self._on_close = self.on_sent = None
        self._core.unwatched.pop(self, None)
        # Their client may never read them.
        while code is not StatusCode.OK and len(self._unsent) > 1 and self.is_backed_up():
            self.unsent_bytes -= self._unsent.pop()[0]
        last = [cygrpc.SendStatusFromServerOperation(None, _NUMBERS[code], text.encode(), 0)]
        if data is not None:
            last.append(cygrpc.SendMessageOperation(data, 0))
        if not self._watched:
            last.append(cygrpc.ReceiveCloseOnServerOperation(0))
        if self._begun or (data and len(data) > BUFFER_BYTES):
            self._send(len(data or b""), last)
        else:
            self._start([cygrpc.SendInitialMetadataOperation(None, 0), *last], _ignore)

    def _received(self, data: bytes | None) -> None:
        self._unread.append(data)
        self._unread_bytes += len(data or b"")
        self._count()
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
        has_room = self._unread_bytes < BUFFER_BYTES and len(self._unread) < MESSAGES_AHEAD
        self._reading = has_room and data is not None and not self._finished
        if self._reading:
            self.receive(self._received)

    def _send(self, size: int, operations: list[Any]) -> None:
        if not self._begun:
            self._begun = True
            operations.insert(0, cygrpc.SendInitialMetadataOperation(None, 0))
        self.unsent_bytes += size
        self._unsent.append((size, operations))
        self._count()
        if len(self._unsent) == 1:
            self.sending_since = time.monotonic()
            self._start(operations, self._sent)

    def _sent(self, _: object) -> None:
        """Also where it failed, as the rest then will."""
        self.unsent_bytes -= self._unsent.popleft()[0]
        self._count()
        if self._unsent:
            self.sending_since = time.monotonic()
            self._start(self._unsent[0][1], self._sent)
        if self.on_sent:
            self.on_sent()

    def _count(self) -> None:
        # The core sends from a copy of its own.
        size = self._unread_bytes + self.unsent_bytes + (self._unsent[0][0] if self._unsent else 0)
        self._lease = Lease(self._core.slots, size) if size > BUFFER_BYTES else None

    def _closed(self, _: object) -> None:
        if self._on_close:
            self._on_close()


def _ignore(_: object) -> None:
    pass


def _unknown(rpc: Rpc) -> None:
    rpc.finish(StatusCode.UNIMPLEMENTED, "this server has no such method")


class Core:
    def __init__(
        self, methods: Mapping[str, Method], options: Mapping[str, int], slots: Slots
    ) -> None:
        """`methods` are by path: /SERVICE/METHOD."""
        self.slots = slots
        # Oldest first, each with the time at which it is to be watched.
        self.unwatched: dict[Rpc, float] = {}
        self._watching: asyncio.TimerHandle | None = None
        self._methods = {
            path.encode(): (path.rpartition("/")[2], method) for path, method in methods.items()
        }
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
            name, method = self._methods.get(event.call_details.method) or ("", _unknown)
            method(Rpc(self, event, name))

    def watch_soon(self, rpc: Rpc) -> None:
        self.unwatched[rpc] = time.monotonic() + UNWATCHED_SECONDS
        self._watching = self._watching or self._loop.call_later(UNWATCHED_SECONDS, self._watch)

    def _watch(self) -> None:
        self._watching, now = None, time.monotonic()
        for rpc, due in list(self.unwatched.items()):
            if due > now:
                self._watching = self._loop.call_later(UNWATCHED_SECONDS / 2, self._watch)
                break
            del self.unwatched[rpc]
            rpc.begin_watching()

    def _wait(self) -> NoReturn:
        while True:
            self._idle.acquire()
            self._loop.call_soon_threadsafe(self._take, self._queue.poll())

    def _take(self, event: Any = None) -> None:
        """Each event's tag is its callback. Until it finds none, the thread stays asleep."""
        taken = 0
        try:
            while taken < EVENTS_AT_ONCE:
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
