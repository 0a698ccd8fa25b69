"""What a request must pass on any transport: the key, and a server that is not shutting down."""

import asyncio
import hmac
from collections.abc import Callable

from app.errors import Unavailable
from app.settings import Settings

# Requests are still taken for this long after readiness has failed, so that a load balancer can
# notice before any is turned away.
NOTICE_SECONDS = 0.5


class Gate:
    def __init__(self, settings: Settings) -> None:
        self._key = None if settings.api_key is None else settings.api_key.encode()
        self.secured = self._key is not None
        # For a request that states no deadline.
        self.timeout = settings.deadline
        # While the server drains: first clients are asked to go elsewhere, then new requests
        # are turned away.
        self.closing = False
        self.closed = False

    def accepts(self, key: bytes) -> bool:
        return self._key is None or hmac.compare_digest(key, self._key)

    def check_open(self) -> None:
        if self.closed:
            raise Unavailable("the server is shutting down")

    async def drain(self, is_busy: Callable[[], bool]) -> None:
        """Returns once the transports have answered all that they took."""
        self.closing = True
        await asyncio.sleep(NOTICE_SECONDS)
        self.closed = True
        while is_busy():
            await asyncio.sleep(0.01)
