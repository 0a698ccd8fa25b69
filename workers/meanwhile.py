"""Lets a worker go on serving while it loads a model.

A load runs on the worker's own thread, since a CUDA graph belongs to the thread that captured it.
It hands its slow steps to `aside`, and calls `pause` between the others. Outside `serving`, neither
does anything special, so the same code loads a model in any process.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias, TypeVar

T = TypeVar("T")

# Serves batches until the file descriptor can be read; given none, those that are waiting.
Serve: TypeAlias = Callable[[int | None], None]

_serve: Serve | None = None
_in_serve = False
# Always the same thread, because glibc keeps freed memory for the thread that used it.
_thread = ThreadPoolExecutor(1, "loader")


@contextlib.contextmanager
def serving(serve: Serve) -> Iterator[None]:
    global _serve
    _serve = serve
    try:
        yield
    finally:
        _serve = None


def is_loading() -> bool:
    return _serve is not None


def aside(work: Callable[[], T]) -> T:
    """Run it on another thread. It must release the interpreter, as ONNX Runtime does."""
    if not _is_the_load():
        return work()
    ended, ending = os.pipe()
    try:
        future = _thread.submit(work)
        future.add_done_callback(lambda _: os.close(ending))
        _give_way(ended)
        return future.result()
    finally:
        os.close(ended)


def later(work: Callable[[], None]) -> None:
    """Have it done before the next slow step, with nobody waiting for it."""
    _thread.submit(work)


def pause() -> None:
    if _is_the_load():
        _give_way(None)


def _is_the_load() -> bool:
    return is_loading() and not _in_serve and threading.current_thread() is threading.main_thread()


def _give_way(until: int | None) -> None:
    global _in_serve
    assert _serve
    _in_serve = True
    try:
        _serve(until)
    finally:
        _in_serve = False
