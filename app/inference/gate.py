"""What a request must pass on any transport: the key, and a server that is not shutting down."""

import asyncio
import hmac
from collections.abc import Callable

from ortserve.app.errors import Unavailable
from ortserve.app.settings import Settings

# Requests are still taken for this long after readiness has failed, so that a load balancer can
# notice before any is turned away.
NOTICE_SECONDS = 0.5


class Gate:
    def __init__(self, settings: Settings) -> None:
        self._keys = [key.encode() for key in settings.api_keys]
        self.secured = bool(self._keys)
        # For a request that states no deadline.
        self.timeout = settings.deadline
        # While the server drains: first clients are asked to go elsewhere, then new requests
        # are turned away.
        self.closing = False
        self.closed = False

    def accepts(self, key: bytes) -> bool:
        # A sum, so that the time does not tell which key matched.
        return not self.secured or sum(hmac.compare_digest(key, own) for own in self._keys) > 0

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
