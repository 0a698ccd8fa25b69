"""A child process's first steps, taken before any library has started a thread."""

import ctypes
import os
import signal
import sys
from functools import partial
from typing import TypeVar

import msgspec

from ortserve.workers.ipc.logs import LogStyle, configure_logging

# In the environment, where other users cannot read an API key as they could in the arguments.
VARIABLE = "_ORTSERVE_BOOT"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
CACHE_SIZE = 20 << 30
_PR_SET_PDEATHSIG = 1


class Boot(msgspec.Struct, kw_only=True):
    name: str
    parent: int
    cores: tuple[int, ...]
    logs: LogStyle
    pipe: int = -1


class WorkerBoot(Boot, kw_only=True):
    cuda: bool
    threads: int
    # For each ingress: its arena, and the socket on which it takes one-off mappings.
    arenas: list[int]
    fd_sockets: list[int]
    # In bytes: the limits of its models, and of the rewritten ones on disk.
    model_memory: int | None
    cache_size: int
    # Its share of what the container's limit leaves beside the arenas.
    memory: int
    # The descriptors of its SideChannel. The study's helper has none.
    side_channel: tuple[int, int] | None = None


B = TypeVar("B", bound=Boot)


def enter(kind: type[B]) -> B:
    boot = msgspec.json.decode(os.environ.pop(VARIABLE), type=kind)
    if sys.platform == "linux":
        os.sched_setaffinity(0, boot.cores)
        # A closed pipe ends a healthy child; this also ends one that is stuck in a batch.
        die_with_parent = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
        die_with_parent()
        # A pipeline's process pool inherits the pipe, and would hide this process's end.
        os.register_at_fork(after_in_child=die_with_parent)
    if os.getppid() != boot.parent:
        sys.exit()
    # These reach the whole process group, and only the parent knows when the work is done.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.set_inheritable(boot.pipe, False)
    configure_logging(boot.logs, boot.name)
    return boot
