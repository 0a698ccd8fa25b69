"""An ingress's end of its pipe: the models being served, and the way to the scheduler."""

import asyncio
import socket
from collections.abc import Callable
from itertools import count
from multiprocessing.connection import Connection
from time import monotonic, process_time
from typing import Any

import msgspec

from ortserve.app.errors import Failed, Invalid, NotFound, NotLoaded, Unavailable, UserError
from ortserve.app.formats.entry import Listing, ServedModel
from ortserve.app.inference.directory import Directory
from ortserve.app.inference.groups import Groups
from ortserve.app.inference.jobs import Jobs
from ortserve.app.inference.model import Model
from ortserve.app.inference.sequences import Generations
from ortserve.app.inference.slots import Slots
from ortserve.app.inference.tally import Accounts, OpenCall
from ortserve.workers.ipc import messages
from ortserve.workers.ipc.heap import return_freed_memory
from ortserve.workers.ipc.pipe import Pipe

TALLY_SECONDS = 0.25


class Inference:
    def __init__(
        self,
        index: int,
        slots: Slots,
        fd_socket: socket.socket,
        prepare: Callable[[ServedModel], Any],
    ) -> None:
        self.pipe = Pipe[messages.ToIngress](messages.ToIngress, self._receive)
        self.index = index
        self.slots = slots
        self.jobs = Jobs(index, self.slots, fd_socket, self.pipe)
        self.groups = Groups(self.slots, self.jobs, self.pipe)
        self.generations = Generations(index, self.pipe)
        self.problem: str | None = "the server is starting"
        self.refusing = True
        # Set once the first models are being served, and once the server is to stop.
        self.serving = asyncio.Event()
        self.draining = asyncio.Event()
        self.connections = 0
        self.grpc_counts: Callable[[], tuple[int, int]] = lambda: (0, 0)
        # Set for good once any request may have to wait for its model to be loaded.
        self.loads_on_demand = False
        self.directory = Directory(prepare)
        self._by_name = self.directory.by_name
        self.loop = asyncio.get_running_loop()
        self._calls: set[OpenCall] = set()
        self.accounts = Accounts()
        self._ticking = False
        self._control_replies: dict[int, asyncio.Future[messages.ControlReply]] = {}
        self._control_ids = count()
        self._switches: set[asyncio.Task[None]] = set()
        self._awaited: dict[str, asyncio.Task[bytes]] = {}

    async def connect(self, connection: Connection) -> None:
        await self.pipe.open(connection)

    def close(self) -> None:
        self.send_tally()
        self.jobs.close()
        self.generations.close()
        self.pipe.close()

    def models(self, *, owned: bool = False) -> list[Model]:
        return [model for model in self.directory.models() if owned or not model.entry.owner]

    def get(self, name: str) -> Model | None:
        """Its main version, if clients can reach it."""
        model = self._by_name.get((name, None))
        return None if model is None or model.entry.owner else model

    def find(self, name: str, version: str | None = None, *, owned: bool = False) -> Model:
        """The version with the largest share, or else the highest, unless one is given."""
        model = self._by_name.get((name, version))
        if model and (owned or not model.entry.owner):
            return model
        if not self.serving.is_set():
            raise Unavailable(self.problem)
        raise self.directory.absence(name, version)

    async def loaded(self, name: str) -> None:
        """Have a model loaded, and wait for that. Raises Unavailable if it cannot be."""

        def forget(task: asyncio.Task[bytes]) -> None:
            del self._awaited[name]
            # Everyone may have hung up, and asyncio logs an error that nobody has seen.
            _ = task.cancelled() or task.exception()

        if name not in self._awaited:
            self._awaited[name] = asyncio.create_task(self.request_control("await", name))
            self._awaited[name].add_done_callback(forget)
        await asyncio.shield(self._awaited[name])

    async def find_loaded(self, name: str, version: str | None = None) -> Model:
        """As `find`, but it has the model loaded if need be."""
        while True:
            try:
                return self.find(name, version)
            except NotLoaded:
                await self.loaded(name)

    async def request_control(self, action: messages.ControlAction, *arguments: str) -> bytes:
        id = next(self._control_ids)
        coming = self._control_replies[id] = self.loop.create_future()
        self.pipe.send(messages.ControlRequest(id, action, list(arguments)))
        reply: messages.ControlReply = await coming
        if reply.status == 200:
            return reply.body
        raise {400: Invalid, 404: NotFound, 503: Unavailable}.get(reply.status, Failed)(
            reply.body.decode()
        )

    def begin(self, call: OpenCall) -> None:
        self._calls.add(call)
        if not self._ticking:
            self._ticking = True
            self.loop.call_later(TALLY_SECONDS, self._tick)

    def end(self, call: OpenCall, outcome: str) -> None:
        self._calls.discard(call)
        self.accounts.record(call, outcome)

    def send_tally(self, flush: int = 0) -> None:
        ended, held = self.accounts.take(), self.slots.held()
        figures = process_time(), self.connections, held, flush, self.accounts.take_errors()
        self.pipe.send(messages.Tally(ended, *figures, self.grpc_counts()))

    def _tick(self) -> None:
        self.send_tally()
        now = monotonic()
        for call in self._calls:
            call.arm(now)
        self._ticking = bool(self._calls)
        if self._ticking:
            self.loop.call_later(TALLY_SECONDS, self._tick)

    def _receive(self, received: list[messages.ToIngress]) -> None:
        for message in received:
            match message:
                case messages.Answers():
                    self.jobs.answer(message)
                case messages.Rejection():
                    self.loads_on_demand |= message.kind == "reloading"
                    self.jobs.reject(message)
                case messages.Progress():
                    self.generations.progress(message)
                case messages.SequenceRejection():
                    self.loads_on_demand |= message.rejection.kind == "reloading"
                    self.generations.reject(message.rejection)
                case messages.Flush():
                    self.send_tally(message.id)
                case messages.ControlReply():
                    reply = self._control_replies.pop(message.id)
                    if not reply.done():
                        reply.set_result(message)
                case messages.Publish():
                    self._switches.add(switch := asyncio.create_task(self._switch(message)))
                    switch.add_done_callback(self._switches.discard)
                case messages.Readiness():
                    if not self.draining.is_set():
                        self.problem, self.refusing = message.problem, message.refuse
                case messages.Drain():
                    self.problem = "the server is shutting down"
                    self.draining.set()

    async def _switch(self, message: messages.Publish) -> None:
        errors, retired = {}, list[Model]()
        for listing in msgspec.msgpack.decode(message.listings, type=list[Listing]):
            try:
                models = await self.directory.prepare(listing)
            except UserError as error:
                errors[listing.name], models = str(error), []
                listing = Listing(listing.name, problem=f"model {listing.name!r} is unavailable")
            if message.step != "prepare":
                self.loads_on_demand |= listing.on_demand
                retired += self.directory.commit(message.id, listing, models)
        if message.step == "first":
            self.serving.set()
        gone = {m.load_id for m in retired} - {m.load_id for m in self._by_name.values()}
        using = set(self._calls) if gone else set()
        while using := {call for call in using & self._calls if call.uses(gone)}:
            await asyncio.sleep(0.01)
        self.pipe.send(messages.Switched(message.id, errors))
        await asyncio.gather(*(model.task.close() for model in retired if model.load_id in gone))
        if retired:
            # Tokenizers and pipelines' modules are large, lie in cycles, and are too old for the
            # usual collections. By then the last tally has let go of them too.
            self.loop.call_later(2 * TALLY_SECONDS, return_freed_memory)
