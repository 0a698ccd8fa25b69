"""Waits that leave no task behind, and raise errors as they are and not in groups."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any


async def first_of(*works: Awaitable[Any]) -> None:
    """Wait until one has finished, and cancel the others."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await _cancel(tasks)
    for task in done:
        task.result()


async def all_or_none(tasks: Sequence[asyncio.Future[Any]]) -> None:
    """Wait for every task, or raise the first error once the others have been cancelled."""
    try:
        await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


async def _cancel(tasks: Sequence[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
