"""An ingress's life: serve until told to drain, answer what was received, leave."""

import asyncio
import contextlib
import gc
import os
import socket
import sys
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection as PipeEnd
from time import monotonic
from typing import TYPE_CHECKING, Any, NoReturn, cast

import uvicorn
import uvloop

from ortserve.app.certificates import Certificates
from ortserve.app.inference.client import Inference
from ortserve.app.inference.slots import Slots
from ortserve.app.ingress.boot import IngressBoot
from ortserve.app.ingress.gate import Gate
from ortserve.app.ingress.http.backlog import turn_newcomers_away
from ortserve.app.ingress.http.connection import PARTING_SECONDS, Connection
from ortserve.app.ingress.http.control import create_app
from ortserve.app.ingress.http.front import Front
from ortserve.app.tasks import prepare
from ortserve.workers.ipc.arena import Arena

if TYPE_CHECKING:
    from ortserve.app.ingress.grpc.server import GrpcServer

# Long enough for a handshake that has begun to end, and to be accepted.
HANDSHAKE_SECONDS = 0.1


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The parent says when to stop.


def run(boot: IngressBoot) -> None:
    uvloop.run(_serve(boot))


async def _serve(boot: IngressBoot) -> None:
    settings = boot.settings
    slots = Slots(Arena(boot.arena), locked=boot.arena_is_locked)
    inference = Inference(boot.index, slots, socket.socket(fileno=boot.fd_socket), prepare)
    application = create_app(gate := Gate(settings, inference))
    front = Front(gate, application)
    connections: set[Connection] = set()
    config = uvicorn.Config(
        application,
        http=cast(Any, partial(Connection, front, connections)),
        ws="none",
        lifespan="off",
        log_config=None,
        backlog=4096,
    )
    config.load()
    certificates = Certificates(settings.tls) if settings.tls else None
    if certificates:
        config.ssl = certificates.listening_context
    grpc = _grpc_server(gate) if settings.grpc_port else None
    # Before any model comes: what is frozen is never collected.
    gc.freeze()
    # Each request makes a few dozen short-lived objects and no cycles.
    gc.set_threshold(20_000)
    await inference.connect(PipeEnd(boot.pipe))
    listener = socket.socket(fileno=boot.listener)
    listener.set_inheritable(False)

    async def accept() -> None:
        if boot.replacement:
            # Until then clients wait in the socket's backlog, instead of getting 503.
            await inference.serving.wait()
        servers = [_Server(config).serve([listener])]
        if grpc and settings.grpc_port:
            servers.insert(0, grpc.serve(settings.address(settings.grpc_port), certificates))
        await asyncio.gather(*servers)

    tasks = [
        asyncio.create_task(work)
        for work in (
            accept(),
            inference.pipe.closed.wait(),
            _drain(gate, listener, connections, grpc),
            _sweep(connections, slots),
            *([certificates.follow(announce=boot.index == 0)] if certificates else []),
        )
    ]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()
    if inference.draining.is_set():
        await asyncio.gather(*(model.task.close() for model in inference.models()))
    gate.close()
    _leave()


def _grpc_server(gate: Gate) -> "GrpcServer":
    """Imported only when asked for, as gRPC starts threads."""
    from ortserve.app.ingress.grpc.server import GrpcServer

    return GrpcServer(gate)


async def _drain(
    gate: Gate, listener: socket.socket, connections: set[Connection], grpc: "GrpcServer | None"
) -> None:
    await gate.inference.draining.wait()
    await gate.give_notice()
    await asyncio.gather(_drain_http(connections), *([grpc.drain()] if grpc else []))
    turn_newcomers_away(listener)
    await asyncio.sleep(HANDSHAKE_SECONDS)
    # Inference is refused by now, so a client that never pauses is owed no more than this.
    last = monotonic() + 2 * PARTING_SECONDS
    while (now := monotonic()) < last and any(
        each.is_busy() or each.would_be_reset(now) for each in connections
    ):
        await asyncio.sleep(0.01)


async def _drain_http(connections: set[Connection]) -> None:
    for connection in list(connections):
        connection.close_if_idle()
    while any(connection.is_busy() for connection in connections):
        await asyncio.sleep(0.01)


async def _sweep(connections: set[Connection], slots: Slots) -> None:
    while True:
        await asyncio.sleep(1)
        now = monotonic()
        unchecked = list(connections)
        # A loop's variable would keep the last connection after it has closed.
        while unchecked:
            unchecked.pop().check(now)
        slots.sweep(now)


def _leave() -> NoReturn:
    """A thread that a pipeline left behind must not keep the process alive."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
