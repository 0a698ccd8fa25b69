"""A request as it came off the wire."""

from dataclasses import dataclass

from app.errors import RequestError
from app.http.routes import Route


@dataclass(slots=True)
class Incoming:
    method: bytes
    route: Route
    # By lower-case name.
    headers: dict[bytes, bytes]
    id: bytes
    keep_alive: bool
    body: bytes | memoryview = b""
    # What was wrong before the body had even arrived.
    error: RequestError | None = None
    # When its time began, if it has already been to a worker by the shorter way.
    started: float | None = None
