"""The seam between HTTP and the handlers: a whole request in, a whole reply out."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol, TypeAlias

from msgspec import Struct

from ortserve.app.inference.call import Call

JSON = b"application/json"
BINARY = b"application/octet-stream"


class Stream(Protocol):
    async def write(self, content_type: bytes, headers: bytes, data: bytes) -> None:
        """Sends a part of the reply, with status 200. The handler's Reply then only ends it."""


class Request(Struct):
    # The model and version in the path, percent-decoded, where the route has them.
    model: str
    version: str | None
    # By lower-case name.
    headers: dict[bytes, bytes]
    # Already decompressed. A large body lies in the arena, so arrays that view it are not
    # copied again; its binary section is aligned.
    body: bytes | memoryview
    call: Call
    stream: Stream


class Reply(Struct, gc=False):
    # Written one after another, with no copy. A memoryview must be of single bytes.
    chunks: Sequence[bytes | memoryview]
    content_type: bytes = JSON
    # Further header lines, each ending in CRLF.
    headers: bytes = b""
    # A handler raises a RequestError for any other.
    status: int = 200


# It has no task until it awaits something other than a model. Before `asyncio.timeout` or a
# TaskGroup, which need one, `await asyncio.sleep(0)`.
Handler: TypeAlias = Callable[[Request], Coroutine[Any, Any, Reply]]
