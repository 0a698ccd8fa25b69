"""Has a fresh process do one errand of workers/process/errands.py, for a command.

A session may crash, and a GPU must be chosen before any library starts.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from ortserve.workers.ipc import cache


class ErrandFailed(Exception):
    """The text is for the operator, and names the cause."""


@contextlib.contextmanager
def begin(
    name: str, *arguments: object, environment: Mapping[str, str] = {}
) -> Iterator[Connection]:
    """The pipe on which it answers. The process ends with the block."""
    ours, theirs = Pipe()
    command = [sys.executable, "-P", "-m", "ortserve.workers.process.errands", str(theirs.fileno())]
    variables = {**os.environ, **environment, "ORTSERVE_CACHE": str(cache.folder())}
    with theirs:
        process = subprocess.Popen(command, env=variables, pass_fds=[theirs.fileno()])
    with ours, process, contextlib.ExitStack() as stack:
        stack.callback(process.kill)
        ours.send((name, arguments))
        yield ours


def answer(pipe: Connection, seconds: float | None = None) -> Any:
    if not pipe.poll(seconds):
        raise ErrandFailed(f"its process did not answer within {seconds} s")
    try:
        result = pipe.recv()
    except (EOFError, ConnectionError):
        raise ErrandFailed("its process crashed") from None
    if isinstance(result, ErrandFailed):
        raise result
    return result
