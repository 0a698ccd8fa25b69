"""The same scheduler and workers as the server's, called from this process with no HTTP."""

import contextlib
import multiprocessing
from collections.abc import AsyncIterator, Sequence

from ortserve.app.catalogue import Catalogue
from ortserve.app.inference.client import Inference
from ortserve.app.inference.slots import Slots
from ortserve.app.machine.placement import plan
from ortserve.app.settings import Settings
from ortserve.app.supervision.service import Service
from ortserve.app.tasks import prepare
from ortserve.workers.ipc.arena import Arena
from ortserve.workers.ipc.messages import FromIngress
from ortserve.workers.ipc.pipe import Pipe


@contextlib.asynccontextmanager
async def local_inference(models: Sequence[str], settings: Settings) -> AsyncIterator[Inference]:
    catalogue = Catalogue(models, settings.precision)
    generates = catalogue.has_language_models()
    placement = plan(settings.device, settings.workers, http_workers=1, generates=generates)
    service = Service(catalogue, settings, placement)
    (ingress,) = service.ingresses
    inference = Inference(0, Slots(Arena(ingress.arena)), ingress.fd_receiver, prepare)
    pipe = Pipe[FromIngress](FromIngress, ingress.receive)
    ours, theirs = multiprocessing.Pipe()
    await pipe.open(ours)
    await inference.connect(theirs)
    ingress.attach(pipe)
    try:
        await service.start()
        yield inference
    finally:
        inference.close()
        pipe.close()
        await service.stop()
