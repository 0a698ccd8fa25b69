"""Keeps glibc's heap from holding on to what loading and unloading a model leave free."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_HUGE_PAGE = 2 << 20
# Where glibc's own threshold ends up in a process that frees large blocks.
_USUAL_THRESHOLD = 32 << 20


def return_freed_memory() -> None:
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    _call("malloc_trim", 0)


@contextlib.contextmanager
def large_blocks_mapped() -> Iterator[None]:
    """Weights can then get huge pages, and leave no holes in the heap when they are evicted."""
    _call("mallopt", _M_MMAP_THRESHOLD, _HUGE_PAGE)
    try:
        yield
    finally:
        # A batch's tensors would be mapped anew in every run.
        _call("mallopt", _M_MMAP_THRESHOLD, _USUAL_THRESHOLD)
        _call("mallopt", _M_TRIM_THRESHOLD, 2 * _USUAL_THRESHOLD)


def _call(function: str, *arguments: int) -> None:
    with contextlib.suppress(AttributeError):  # Other C libraries have neither.
        getattr(ctypes.CDLL(None), function)(*arguments)
