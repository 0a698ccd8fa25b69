"""The steps that a worker and the study's helper both take before their first model."""

from multiprocessing.connection import Connection

from ortserve.workers.faults import DeviceError
from ortserve.workers.ipc import cache
from ortserve.workers.ipc.arena import Arena
from ortserve.workers.ipc.boot import WorkerBoot
from ortserve.workers.ipc.messages import Started
from ortserve.workers.process.loop import send
from ortserve.workers.runner import Device
from ortserve.workers.runners import gpu


def start(boot: WorkerBoot, pipe: Connection) -> Device | None:
    """Tells the parent whether the device works. None if it does not."""
    cache.limit = boot.cache_size
    if boot.cuda:
        try:
            gpu.prepare()
        except DeviceError as error:
            send(pipe, Started(str(error)))
            return None
    arenas = [Arena(descriptor) for descriptor in boot.arenas]
    send(pipe, Started(None))
    return Device(
        "cuda" if boot.cuda else "cpu", boot.threads, arenas, boot.model_memory, boot.memory
    )
