"""A worker process, as the parent starts it."""

import contextlib
import gc
import socket
from multiprocessing.connection import Connection

from ortserve.workers.ipc.boot import WorkerBoot, enter


def main() -> None:
    boot = enter(WorkerBoot)

    # Only now, so that any thread which these start is born on this worker's cores.
    from ortserve.workers.process.loop import Loop
    from ortserve.workers.process.start import start
    from ortserve.workers.process.stopping import CurrentBatch

    pipe = Connection(boot.pipe)
    if (device := start(boot, pipe)) is None:
        return
    fd_sockets = [socket.socket(fileno=fd_socket) for fd_socket in boot.fd_sockets]
    assert boot.side_channel
    gc.freeze()
    Loop(pipe, device, fd_sockets, CurrentBatch(boot.side_channel)).run()


with contextlib.suppress(EOFError, ConnectionError):
    main()
