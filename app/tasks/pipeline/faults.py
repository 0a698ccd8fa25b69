"""Keeps whatever a pipeline's code raises to the request that caused it."""

import asyncio
import contextlib
import logging
from collections.abc import Coroutine, Iterator
from contextvars import ContextVar
from typing import Any

from ortserve.app.errors import Failed, Invalid, RequestError
from ortserve.app.tasks.pipeline.models import Misuse

log = logging.getLogger("ortserve")

_IN_PIPELINE = ContextVar("in_pipeline", default=False)


class _Exit(Exception):
    """Stands in for a SystemExit, which would stop the event loop if it ended a task."""


@contextlib.contextmanager
def contained(pipeline: str, prefix: str = "") -> Iterator[None]:
    """Nothing but a RequestError, or the task's own cancellation, leaves this block."""
    asyncio.get_running_loop().set_task_factory(_make_task)
    task = asyncio.current_task()
    token = _IN_PIPELINE.set(True)
    try:
        yield
    except GeneratorExit:
        raise
    except BaseException as error:
        if task and task.cancelling() and isinstance(error, asyncio.CancelledError):
            raise
        raise _as_request_error(error, pipeline, prefix) from None
    finally:
        _IN_PIPELINE.reset(token)


def _as_request_error(error: BaseException, pipeline: str, prefix: str) -> RequestError:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, RequestError):
        return error
    if isinstance(error, ValueError):
        return Invalid(f"{prefix}{str(error) or type(error).__name__}")
    log.error("pipeline %r failed", pipeline, exc_info=error)
    if isinstance(error, Misuse):
        return Failed(f"{prefix}pipeline {pipeline!r} has a mistake: {error}")
    kind = type(error.__cause__ if isinstance(error, _Exit) else error).__name__
    return Failed(f"{prefix}pipeline {pipeline!r} raised {kind}; the server's log has the details")


def _make_task(
    loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any
) -> asyncio.Task[Any]:
    if not _IN_PIPELINE.get():
        return asyncio.Task(coroutine, loop=loop, **options)
    task = asyncio.Task(_without_exit(coroutine), loop=loop, **options)
    # A task that is cancelled before it starts would leave it unawaited, with a warning.
    task.add_done_callback(lambda _: coroutine.close())
    return task


async def _without_exit(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await coroutine
    except (SystemExit, KeyboardInterrupt) as error:
        raise _Exit from error
