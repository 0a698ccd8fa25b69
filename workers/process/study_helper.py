"""A helper process that studies and rewrites models, so that no serving worker has to."""

import contextlib
import gc
import os
from multiprocessing.connection import Connection

from ortserve.workers.ipc.boot import WorkerBoot, enter

# It yields the cores to the workers, but still gets a quarter of one that is busy.
_NICENESS = 5


def main() -> None:
    boot = enter(WorkerBoot)
    os.nice(_NICENESS)

    from ortserve.workers import dropped
    from ortserve.workers.ipc.messages import Load, Studied
    from ortserve.workers.process import loading
    from ortserve.workers.process.loop import receive, send, send_failure
    from ortserve.workers.process.start import start

    pipe = Connection(boot.pipe)
    if (device := start(boot, pipe)) is None:
        return
    gc.freeze()
    while True:
        for message in receive(pipe):
            assert isinstance(message, Load)
            try:
                traits, timings, size = loading.examine(message.load_spec, device)
                traits = dropped.with_dropped(traits, message.load_spec.name)
                dropped.untold.clear()
                send(pipe, Studied(traits, timings, size))
            except Exception as error:
                send_failure(pipe, message, error)


with contextlib.suppress(EOFError, ConnectionError):
    main()
