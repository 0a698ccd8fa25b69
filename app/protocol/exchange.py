"""The seam between HTTP and the handlers: a whole request in, a whole reply out."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from app.inference.call import Call

JSON = b"application/json"
BINARY = b"application/octet-stream"


@dataclass(slots=True)
class Request:
    # The model and version in the path, percent-decoded, where the route has them.
    model: str
    version: str | None
    # By lower-case name.
    headers: dict[bytes, bytes]
    # Already decompressed. A large body lies in the arena, so arrays that view it are not
    # copied again; its binary section is aligned.
    body: bytes | memoryview
    call: Call


@dataclass(slots=True)
class Reply:
    """Always a 200: a handler raises a RequestError for anything else."""

    # Written one after another, with no copy. A memoryview must be of single bytes.
    chunks: Sequence[bytes | memoryview]
    content_type: bytes = JSON
    # Further header lines, each ending in CRLF.
    headers: bytes = b""


Handler: TypeAlias = Callable[[Request], Awaitable[Reply]]
