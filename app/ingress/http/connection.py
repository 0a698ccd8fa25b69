"""One client's connection: uvicorn's protocol class for this server.

It stands in for uvicorn's own, which costs as much as all the rest of a small request, copies
large bodies twice, and has no limits for slow peers. Requests are answered in order, one at a
time. A large body is read by the kernel straight into the arena.
"""

import asyncio
from collections import deque
from time import monotonic
from typing import cast

import httptools

from ortserve.app.errors import HeadTooLarge, Invalid, RequestError, TimedOut
from ortserve.app.inference.call import Call
from ortserve.app.inference.slots import Lease
from ortserve.app.ingress.http.front import Front
from ortserve.app.ingress.http.pace import STALL_SECONDS, ReadingPace, least_progress, undelivered
from ortserve.app.ingress.http.replies import body_part, opening, streaming_end, streaming_head
from ortserve.app.ingress.http.requests import Head, HttpRequest, read_head
from ortserve.app.ingress.http.routes import route
from ortserve.app.protocol.events import EVENT_STREAM
from ortserve.app.protocol.exchange import Reply
from ortserve.app.settings import size_text

HEAD_BYTES = 64 * 1024
_HEAD_TOO_LARGE = f"the request's head is over {size_text(HEAD_BYTES)}"
# Bodies from this size go to the arena.
LARGE_BYTES = 32 * 1024
# At a shutdown, a client has this long to send its first request, or to read why it was refused.
PARTING_SECONDS = 1.0
# Longer than load balancers keep a connection, so that they close it first.
IDLE_SECONDS = 620.0

# One loop reads for all connections and parses at once, so they can share it.
_scratch = memoryview(bytearray(64 * 1024))
# What the parser made of each head: a client sends the same few again and again.
_known_heads: dict[bytes, Head] = {}
_PER_REQUEST = frozenset([b"expect", b"x-request-id", b"traceparent"])


class Connection(asyncio.BufferedProtocol):
    _transport: asyncio.Transport

    def __init__(self, front: Front, connections: "set[Connection]", **_: object) -> None:
        self._front = front
        self._connections = connections
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        # The request being read: its head, then its body in pieces or in the arena.
        self._head = b""
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._request: HttpRequest | None = None
        self._pieces: list[bytes] = []
        self._unfilled: memoryview | None = None
        self._length = 0
        self._head_bytes = 0
        self._unparsed = 0
        # For a chunked body, which has no room made for it in the arena.
        self._chunks = Lease(front.inference.slots)
        # After an error that leaves the stream unreadable, input is thrown away.
        self._deaf = False
        self._waiting: deque[HttpRequest] = deque()
        self._paused = False
        # The request being answered.
        self._work: Call | None = None
        self._unsent = Lease(front.inference.slots)
        self._drained: asyncio.Future[None] | None = None
        self._pace: ReadingPace | None = None
        # Whether the head of the present stream has said that the connection ends with it.
        self._last_stream = False
        # When the present period began, and the bytes that had then been read.
        self._since = self._opened = monotonic()
        self._mark = 0
        self._received = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(high=256 * 1024, low=0)
        self._connections.add(self)
        self._front.inference.connections += 1

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        self._front.inference.connections -= 1
        self._unsent.release()
        self._stop_reading()
        self._waiting.clear()
        # The parser refers back to this object.
        del self._parser
        if self._work:
            self._work.cancel()

    def is_busy(self) -> bool:
        unsent = self._transport.get_write_buffer_size()
        return bool(self._work or self._request or self._waiting or unsent)

    def close_if_idle(self) -> None:
        """Its client then connects anew, and so to another replica, instead of being refused."""
        used = self._since != self._opened
        if used and not (self.is_busy() or self._deaf or self._target or self._unparsed):
            self._close()

    def would_be_reset(self, now: float) -> bool:
        """Closing a socket to which the client then writes resets it."""
        unused = self._since == self._opened
        return (unused or self._deaf) and now - self._since < PARTING_SECONDS

    # Reading.

    def get_buffer(self, sizehint: int) -> memoryview:
        return _scratch if self._unfilled is None else self._unfilled

    def buffer_updated(self, nbytes: int) -> None:
        if self._deaf:
            return
        if not self._target:
            if not self._unparsed and nbytes < LARGE_BYTES and self._take_whole(nbytes):
                return
            self._since, self._mark = monotonic(), self._received
        self._received += nbytes
        if self._unfilled is None:
            self._unparsed += nbytes
            self._parse(_scratch[:nbytes])
            if self._unparsed > HEAD_BYTES:
                self._fail(HeadTooLarge(_HEAD_TOO_LARGE))
            return
        self._unfilled = self._unfilled[nbytes:]
        if not self._unfilled:
            # The parser has not seen this body, so it cannot go on from where it is.
            self._parser = httptools.HttpRequestParser(self)
            self.on_message_complete()

    def _take_whole(self, nbytes: int) -> bool:
        """Spare the parser a request that came in one piece, with a head that was admitted."""
        text, blank, body = _scratch[:nbytes].tobytes().partition(b"\r\n\r\n")
        head, front = _known_heads.get(text), self._front
        if head is None:
            self._head = text if blank else b""
            return False
        if head.length != len(body) or front.gate.closed:
            return False
        request = HttpRequest(self, head, next(front.gate.ids), body)
        if self._work or self._unsent.size or self._waiting:
            self._take(request)
        else:
            self._work = front.start(request, self._send)
        return True

    def _remember_head(self, head: Head) -> None:
        text, self._head = self._head, b""
        usual = head.keep_alive and head.length and _PER_REQUEST.isdisjoint(head.headers)
        # The read may have begun in the middle of a method's name, or with blank lines.
        whole = head.method == b"POST" and text.startswith(b"POST %s " % self._target)
        if usual and whole and len(text) < 2048:
            if len(_known_heads) >= 2048:
                _known_heads.clear()
            _known_heads[text] = head

    def _parse(self, data: bytes | memoryview) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # Java's client offers HTTP/2 with every request, and the parser then skips the body.
            method, headers = self._parser.get_method(), self._headers
            if headers.pop(b"upgrade", None) is None:
                self._fail(Invalid("the request asks for a tunnel"))
                return
            lines = b"".join(b"%s: %s\r\n" % header for header in headers.items())
            head = b"%s %s HTTP/1.1\r\n%s\r\n" % (method, self._target, lines)
            self._head, self._target, self._headers, self._head_bytes = b"", b"", {}, 0
            self._parser = httptools.HttpRequestParser(self)
            self._parse(head + bytes(data[upgrade.args[0] :]))
        except httptools.HttpParserCallbackError as error:
            if not isinstance(error.__context__, RequestError):
                raise
            self._fail(error.__context__)
        except httptools.HttpParserError as error:
            self._fail(Invalid(f"the request is not valid HTTP/1.1: {error}"))

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._request is None:
            self._headers[name.lower()] = value
            self._head_bytes += len(name) + len(value) + len(b": \r\n")

    def on_headers_complete(self) -> None:
        parser, headers, front = self._parser, self._headers, self._front
        # `_unparsed` stops only a head that is still incomplete after a read.
        if len(self._target) + self._head_bytes > HEAD_BYTES:
            raise HeadTooLarge(_HEAD_TOO_LARGE)
        if parser.should_upgrade():
            return
        self._unparsed = 0
        method, keep_alive = parser.get_method(), parser.should_keep_alive()
        head = read_head(method, route(self._target), headers, keep_alive)
        id = front.gate.request_id(headers)
        request = self._request = HttpRequest(self, head, id)
        self._length = head.length
        front.admit(head)
        if self._head:
            self._remember_head(head)
        if head.length >= LARGE_BYTES:
            request.body = self._unfilled = front.allocate_body(head, head.length)
        if b"expect" in headers and not self._work:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, piece: bytes) -> None:
        self._unparsed = 0
        if self._unfilled is not None:
            self._unfilled[: len(piece)] = piece
            self._unfilled = self._unfilled[len(piece) :]
            return
        self._pieces.append(piece)
        if not self._length and self._request:
            self._count_chunk(self._request, len(piece))

    def _count_chunk(self, request: HttpRequest, size: int) -> None:
        """A chunked body has no length to check beforehand."""
        slots, pieces = self._front.inference.slots, self._pieces
        if len(pieces) > 1 and len(pieces[-2]) < 4096:
            pieces[-2:] = [b"".join(pieces[-2:])]
        self._chunks.resize(length := self._chunks.size + size)
        self._front.check_length(request.head, length)
        slots.check_size(length)
        if slots.held() > slots.arena.size:
            raise slots.full()

    def on_message_complete(self) -> None:
        request = self._request
        if request is None:
            return
        if (length := self._chunks.size) >= LARGE_BYTES:
            self._chunks.release()
            request.body = body = self._front.allocate_body(request.head, length)
            end = 0
            for piece in self._pieces:
                body[end : end + len(piece)] = piece
                end += len(piece)
        elif self._pieces:
            request.body = b"".join(self._pieces)
        self._reset()
        self._take(request)

    def _reset(self) -> None:
        self._chunks.release()
        self._target, self._headers, self._pieces = b"", {}, []
        self._request = self._unfilled = None
        self._unparsed = self._length = self._head_bytes = 0

    def _stop_reading(self) -> None:
        self._deaf = True
        self._reset()

    def _fail(self, error: RequestError) -> None:
        """Answer at once, without waiting for the rest of the request."""
        request = self._request or HttpRequest(
            self, Head(b"-", route(self._target[:200]), {}, False), next(self._front.gate.ids)
        )
        request.error, request.body = error.with_traceback(None), b""
        self._stop_reading()
        self._take(request)

    # Answering.

    def _take(self, request: HttpRequest) -> None:
        """It starts a moment later, so that no reply is written from inside the parser."""
        if self._work or self._unsent.size or self._waiting:
            self._paused = True
            self._transport.pause_reading()
        else:
            self._loop.call_soon(self._next)
        self._waiting.append(request)

    def _next(self) -> None:
        if self._waiting and not self._work and not self._unsent.size:
            request = self._waiting.popleft()
            if self._paused and not self._waiting:
                self._paused = False
                self._transport.resume_reading()
            self._work = self._front.start(request, self._send)

    async def write_part(
        self, request: HttpRequest, content_type: bytes, headers: bytes, data: bytes
    ) -> None:
        """Returns once the client has room for more. Its hang-up cancels the handler."""
        head = b""
        if not request.streaming:
            self._last_stream = self._front.gate.closing and not self._waiting
            head = streaming_head(request, content_type, headers, self._last_stream)
        if not self._transport.is_closing():
            self._transport.write(head + body_part(request, data))
        request.streaming = content_type
        if self._unsent.size:
            self._drained = self._loop.create_future()
            await self._drained

    def _send(self, request: HttpRequest, reply: Reply | None) -> None:
        self._work = None
        transport, head = self._transport, request.head
        keep_alive = head.keep_alive and not request.error
        # Either may refer to the other, and the body may hold a slot.
        request.body, request.error = b"", None
        # A file has no place for an error, so its client must see that it is cut short.
        if reply and reply.status != 200 and request.streaming not in (b"", EVENT_STREAM):
            reply = None
        if reply is None:
            transport.abort()
        if reply is None or transport.is_closing():
            return
        gate = self._front.gate
        # The client of a stream that began before the shutdown was told that it may ask again.
        leaving = (self._last_stream or gate.closed) if request.streaming else gate.closing
        if leaving and not self._waiting:
            keep_alive = False
        chunks = reply.chunks
        lines = b"%s%scontent-length: %d\r\nx-request-id: %s\r\nconnection: %s\r\n\r\n" % (
            opening(reply.status, reply.content_type),
            reply.headers + head.reply_headers,
            length := sum(map(len, chunks)),
            request.id,
            b"keep-alive" if keep_alive else b"close",
        )
        if request.streaming:
            transport.write(streaming_end(request, reply))
        elif head.method == b"HEAD":
            transport.write(lines)
        elif length < LARGE_BYTES:
            transport.write(b"".join((lines, *chunks)))
        else:
            transport.writelines((lines, *chunks))
        self._since, self._pace = monotonic(), None
        if self._unsent.size:
            self._pace = ReadingPace(undelivered(transport))
        if not keep_alive:
            self._close()
        elif self._waiting:
            self._loop.call_soon(self._next)

    def _close(self) -> None:
        self._waiting.clear()
        if not self._deaf:
            self._stop_reading()
            self._transport.close()
            return
        # The client may still be sending. Closing now would reset it before it read the reply.
        self._transport.resume_reading()
        if self._transport.can_write_eof():  # TLS cannot, and `check` closes it later.
            self._transport.write_eof()

    def pause_writing(self) -> None:
        self._unsent.resize(self._transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        self._unsent.release()
        self._since, self._mark = monotonic(), self._received
        if self._drained and not self._drained.done():
            self._drained.set_result(None)
        self._next()

    # Slow peers.

    def check(self, now: float) -> None:
        if self._work or now - self._since < STALL_SECONDS:
            return
        if left := undelivered(self._transport):
            if self._pace is None:
                self._pace = ReadingPace(left)
            elif not self._pace.is_kept(left):
                self._transport.abort()
            self._since = now
        elif self._deaf:
            self._transport.close()
        elif self._target or self._unparsed:
            if self._received - self._mark < least_progress(self._length or self._chunks.size):
                self._fail(TimedOut(f"the request stalled for {STALL_SECONDS:.0f} s"))
            self._since, self._mark = now, self._received
        elif now - self._since > IDLE_SECONDS:
            self._transport.close()
