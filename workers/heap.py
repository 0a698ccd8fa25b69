"""Loading makes copies of the weights, whose pages glibc would keep for good."""

import contextlib
import ctypes
import gc
import threading

# New pages are two thirds of the time to open a model, so loads that follow closely reuse them.
_KEPT_SECONDS = 2.0

_trimming: threading.Timer | None = None


def return_freed_memory() -> None:
    gc.collect()
    _trim()


def trim_soon() -> None:
    global _trimming
    if not (_trimming and _trimming.is_alive()):
        _trimming = threading.Timer(_KEPT_SECONDS, _trim)
        _trimming.daemon = True
        _trimming.start()


def _trim() -> None:
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
