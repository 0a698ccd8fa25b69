"""What all the models of a worker share: its streams, its locked memory and its time."""

import threading
from time import monotonic

from ortserve.workers import meanwhile
from ortserve.workers.faults import is_out_of_memory
from ortserve.workers.runners.gpu.pages import Pages

# While a worker serves, making buckets may take this share of its time, and this much at once.
_SHARE, _BURST_SECONDS = 0.2, 5.0
_TRIVIAL_BYTES = 256


class Card:
    def __init__(self, pages: Pages) -> None:
        self.pages = pages
        self.api = pages.api
        # Builds a slow form. Its allocations would ruin a capture, so none is made meanwhile.
        # The same goes for a model that is being loaded.
        self.builder: threading.Thread | None = None
        self._rested_at = 0.0

    def works(self) -> bool:
        """Whether a trivial operation succeeds, as none does once CUDA's context is broken."""
        api = self.api
        try:
            api.drain()
            address = api.allocate(_TRIVIAL_BYTES)
            api.clear(address, _TRIVIAL_BYTES, api.compute)
            api.wait_for(api.compute)
            api.free(address)
        except RuntimeError as error:
            return is_out_of_memory(error)
        return True

    def may_capture(self) -> bool:
        if meanwhile.is_loading() or (self.builder and self.builder.is_alive()):
            return False
        return (self._rested_at - monotonic()) * _SHARE < _BURST_SECONDS

    def charge(self, started: float) -> None:
        self._rested_at = max(self._rested_at, started) + (monotonic() - started) / _SHARE

    def wait_for_builder(self) -> None:
        if self.builder and self.builder.is_alive():
            meanwhile.aside(self.builder.join)
