"""An event loop's end of a multiprocessing pipe. It never blocks, however full the pipe is.

A frame is what `Connection.send_bytes` writes: a four-byte length, then a list of messages.
"""

import asyncio
import os
import socket
import struct
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar, cast

import msgspec

from ortserve.workers.ipc.messages import Message

T = TypeVar("T")

_LENGTH = struct.Struct("!i")
_encode = msgspec.msgpack.Encoder().encode


class Pipe(asyncio.Protocol, Generic[T]):
    _transport: asyncio.Transport

    def __init__(self, kind: Any, receive: Callable[[list[T]], None]) -> None:
        self._decode = msgspec.msgpack.Decoder(list[kind]).decode
        self._receive = receive
        self._loop = asyncio.get_running_loop()
        self._partial = bytearray()
        self._outbox: list[Message] = []
        self.closed = asyncio.Event()

    async def open(self, connection: Connection) -> None:
        """Take the connection over."""
        with connection:
            end = socket.socket(fileno=os.dup(connection.fileno()))
        await self._loop.create_unix_connection(lambda: self, sock=end)

    def send(self, message: Message) -> None:
        """Queue a message. All those of one iteration of the loop leave in one write."""
        if not self._outbox:
            self._loop.call_soon(self.flush)
        self._outbox.append(message)

    def queue(self, message: Message) -> None:
        """As `send`, for a caller that will `flush`."""
        self._outbox.append(message)

    def send_now(self, message: Message) -> None:
        self._outbox.append(message)
        self.flush()

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def flush(self) -> None:
        if self._outbox and not self._transport.is_closing():
            frame = _encode(self._outbox)
            self._transport.write(_LENGTH.pack(len(frame)) + frame)
        self._outbox.clear()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def data_received(self, data: bytes) -> None:
        if not self._partial and len(data) > 4 and _LENGTH.unpack_from(data)[0] == len(data) - 4:
            self._receive(self._decode(data[4:]))
            return
        partial = self._partial
        partial += data
        while len(partial) >= 4 and len(partial) >= (end := 4 + _LENGTH.unpack_from(partial)[0]):
            frame = bytes(partial[4:end])
            del partial[:end]
            self._receive(self._decode(frame))
