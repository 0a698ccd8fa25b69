"""Starts a child as a fresh interpreter with a pipe to this process, and ends it."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import msgspec
import psutil

from ortserve.workers.ipc import boot
from ortserve.workers.ipc.pipe import Pipe

T = TypeVar("T")


class Child(Generic[T]):
    _process: subprocess.Popen[bytes]

    def __init__(self, kind: Any, receive: Callable[[list[T]], None]) -> None:
        self.pipe = Pipe[T](kind, receive)

    async def start(
        self, module: str, plan: boot.Boot, shared: Sequence[int], environment: Mapping[str, str]
    ) -> None:
        ours, theirs = multiprocessing.Pipe()
        plan.pipe = theirs.fileno()
        variables = {**os.environ, **environment, boot.VARIABLE: msgspec.json.encode(plan).decode()}
        # The child inherits the mask, so a signal to the group cannot kill it while it starts.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, boot.STOP_SIGNALS)
        try:
            # -P keeps the working directory, and so a user's own app.py, off the import path.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,
                env=variables,
                pass_fds=[plan.pipe, *shared],
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        await self.pipe.open(ours)

    @property
    def pid(self) -> int:
        return self._process.pid

    def is_frozen(self) -> bool:
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        except psutil.Error:
            return False

    def was_killed(self) -> bool:
        return self._process.returncode == -signal.SIGKILL

    def kill(self) -> None:
        self._process.kill()

    async def reap(self) -> str:
        """Make sure that the process is gone, and say how it ended."""
        # One that closed its pipe is usually exiting, and its own status says more than ours.
        for attempt in range(sys.maxsize):
            if (status := self._process.poll()) is not None:
                break
            if attempt >= 50 or not self.pipe.closed.is_set():
                self.kill()
            await asyncio.sleep(0.01)
        self.pipe.close()
        if status is not None and status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"


def backoff(failures: int) -> float:
    """Seconds to wait before another start, after this many in a row have failed."""
    return min(30.0, 0.25 * (1 << min(failures, 8))) if failures else 0.0
