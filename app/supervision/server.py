"""`ortserve serve`, from binding the port to the last child's exit."""

import asyncio
import gc
import math
import os
import signal
import sys
from collections.abc import Sequence
from socket import socket

import uvloop
from msgspec.structs import replace

from ortserve.app.catalogue import Catalogue
from ortserve.app.certificates import Certificates
from ortserve.app.errors import UserError
from ortserve.app.machine import share
from ortserve.app.machine.limits import raise_descriptor_limit
from ortserve.app.machine.placement import ProcessPlan, plan
from ortserve.app.metrics.exposition import serve_metrics
from ortserve.app.settings import Settings
from ortserve.app.supervision.processes.listeners import cannot_listen, listen, reserve
from ortserve.app.supervision.processes.waiting import first_of
from ortserve.app.supervision.service import Service
from ortserve.workers.ipc import cache
from ortserve.workers.ipc.boot import STOP_SIGNALS
from ortserve.workers.ipc.logs import configure_logging, log

# `timeout` and a closing terminal send one wish to stop as two signals, this close together.
ECHO_SECONDS = 0.25
# How long a thread that renders metrics or reads models may keep the interpreter from the loop.
SWITCH_SECONDS = 2e-4


def serve(models: Sequence[str], settings: Settings) -> None:
    configure_logging(settings.logs, "scheduler")
    raise_descriptor_limit()
    sys.setswitchinterval(SWITCH_SECONDS)
    # Nothing needs draining yet, so a signal during a download just ends the process.
    for number in _signals():
        signal.signal(number, lambda *_: os._exit(0))
    if settings.tls:
        Certificates(settings.tls)  # A mistake in them is reported before anything starts.
    placement = plan(settings.device, settings.workers, settings.http_workers)
    listeners = listen(settings.host, settings.port, placement.ingresses)
    if settings.grpc_port is not None:
        if settings.grpc_port and settings.grpc_port == settings.metrics_port:
            raise UserError("--grpc-port and --metrics-port must differ.")
        reserved = reserve(settings.host, settings.grpc_port, "--grpc-port")
        settings = replace(settings, grpc_port=reserved.getsockname()[1])
    cache.limit = settings.cache_size
    may_fill = settings.allow_model_control or settings.watch
    catalogue = Catalogue(
        models,
        settings.precision,
        allow_empty=may_fill,
        allow_bucket_code=settings.allow_bucket_code,
        keep_going=settings.keep_going,
    )
    ingresses = placement.ingresses
    if settings.http_workers is None and ingresses > 1 and catalogue.has_python_models():
        log.info(
            "using one HTTP process, so that each model.py has just the instances that it asks "
            "for. With --http-workers N, each of N processes starts its own"
        )
        ingresses = 1
        for spare in set(listeners) - {listeners[0]}:
            spare.close()
        del listeners[1:]
    generates = not settings.workers and catalogue.has_language_models()
    if generates or ingresses != placement.ingresses:
        placement = plan(settings.device, settings.workers, ingresses, generates=generates)
    share.record(seat.device for seat in placement.workers)
    if sys.platform == "linux":
        os.sched_setaffinity(0, placement.front_cores)
    # Before there are workers and models: what is frozen is never collected.
    gc.freeze()
    uvloop.run(_run(catalogue, settings, placement, listeners))


async def _run(
    catalogue: Catalogue, settings: Settings, placement: ProcessPlan, listeners: list[socket]
) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    service = Service(catalogue, settings, placement)
    first_signal = math.inf

    def on_signal(number: int) -> None:
        nonlocal first_signal
        first_signal = min(first_signal, loop.time())
        if loop.time() > first_signal + ECHO_SECONDS:
            log.warning("a second signal: leaving at once")
            service.kill()
            os._exit(128 + number)
        stop.set()

    for number in _signals():
        loop.add_signal_handler(number, on_signal, number)
    if settings.metrics_port is not None:
        try:
            serve_metrics(settings.host, settings.metrics_port, service.control.moment)
        except OSError as error:
            raise cannot_listen(
                settings.host, settings.metrics_port, error, "--metrics-port"
            ) from None
    try:
        await first_of(service.start(listeners), stop.wait(), service.broken.wait())
        if service.started:
            _log_ready(service, settings, placement, listeners[0].getsockname()[1])
            # The limit may be lower than last time. Only now is it known which entries are in use.
            await asyncio.to_thread(cache.trim)
            await first_of(stop.wait(), service.broken.wait())
            log.info("shutting down once every request is answered")
            await first_of(service.drain(), service.broken.wait())
    finally:
        await service.stop()
    if service.broken.is_set():
        raise UserError("The server stopped on an internal error; the log above has the cause.")


def _log_ready(service: Service, settings: Settings, placement: ProcessPlan, port: int) -> None:
    grpc = f" and gRPC at {settings.address(settings.grpc_port)}" if settings.grpc_port else ""
    names = [each.name for each in service.loaded_models.listings() if not each.problem]
    log.info(
        "ready at %s://%s%s, serving %s on %s",
        "https" if settings.tls else "http",
        settings.address(port),
        grpc,
        ", ".join(names) if 0 < len(names) <= 5 else f"{len(names)} models",
        ", ".join(seat.device for seat in placement.workers),
    )


def _signals() -> list[signal.Signals]:
    """Under nohup, a closed terminal must not stop the server."""
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (nohup and number == signal.SIGHUP)]
