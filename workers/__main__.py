"""A worker process, as the parent starts it."""

import contextlib
import gc
import socket
from multiprocessing.connection import Connection

from workers.ipc.boot import WorkerBoot, enter


def main() -> None:
    boot = enter(WorkerBoot)

    # Only now, so that any thread which these start is born on this worker's cores.
    from workers.faults import DeviceError
    from workers.ipc.arena import Arena
    from workers.ipc.messages import Started
    from workers.loop import Loop, send
    from workers.runner import Device

    pipe = Connection(boot.pipe)
    if boot.cuda:
        from workers.gpu import prepare

        try:
            prepare()
        except DeviceError as error:
            send(pipe, Started(str(error)))
            return
    arenas = [Arena(descriptor) for descriptor in boot.arenas]
    device = Device("cuda" if boot.cuda else "cpu", boot.threads, arenas)
    gc.freeze()
    send(pipe, Started(None))
    Loop(pipe, device, [socket.socket(fileno=fd_socket) for fd_socket in boot.fd_sockets]).run()


with contextlib.suppress(EOFError, ConnectionError):
    main()
