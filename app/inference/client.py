"""An ingress's end of its pipe: the models being served, and the way to the scheduler."""

import asyncio
import socket
from collections.abc import Callable
from itertools import count
from multiprocessing.connection import Connection
from time import monotonic, process_time
from typing import Any

import msgspec

from app.errors import Failed, Invalid, NotFound, Unavailable, UserError
from app.inference.groups import Groups
from app.inference.jobs import Jobs
from app.inference.model import Model
from app.inference.slots import Slots
from app.inference.tally import Accounts, OpenCall
from app.models.entry import ServedModel
from workers.ipc import messages
from workers.ipc.arena import Arena
from workers.ipc.logs import log
from workers.ipc.pipe import Pipe

TALLY_SECONDS = 0.25


class Inference:
    def __init__(
        self,
        index: int,
        arena: Arena,
        fd_socket: socket.socket,
        prepare: Callable[[ServedModel], Any],
    ) -> None:
        self.pipe = Pipe[messages.ToIngress](messages.ToIngress, self._receive)
        self.index = index
        self.slots = Slots(arena)
        self.jobs = Jobs(index, self.slots, fd_socket, self.pipe)
        self.groups = Groups(self.slots, self.jobs, self.pipe)
        self.problem: str | None = "the server is starting"
        self.refusing = True
        # Set once the first models are being served, and once the server is to stop.
        self.serving = asyncio.Event()
        self.draining = asyncio.Event()
        self.connections = 0
        self._prepare = prepare
        self.loop = asyncio.get_running_loop()
        self._models: list[Model] = []
        self._by_name: dict[tuple[str, str | None], Model] = {}
        self._calls: set[OpenCall] = set()
        self._accounts = Accounts()
        self._ticking = False
        self._control_replies: dict[int, asyncio.Future[messages.ControlReply]] = {}
        self._control_ids = count()
        self._switch: asyncio.Task[None] | None = None

    async def connect(self, connection: Connection) -> None:
        await self.pipe.open(connection)

    def close(self) -> None:
        self.send_tally()
        self.jobs.close()
        self.pipe.close()

    def models(self, *, owned: bool = False) -> list[Model]:
        return [model for model in self._models if owned or not model.entry.owner]

    def get(self, name: str) -> Model | None:
        """Its highest version, if clients can reach it."""
        model = self._by_name.get((name, None))
        return None if model is None or model.entry.owner else model

    def find(self, name: str, version: str | None = None, *, owned: bool = False) -> Model:
        """The highest version, unless one is given."""
        model = self._by_name.get((name, version))
        if model and (owned or not model.entry.owner):
            return model
        if not self.serving.is_set():
            raise Unavailable(self.problem)
        if versions := [model.version for model in self.models() if model.name == name]:
            raise NotFound(
                f"model '{name}' has no version '{str(version)[:40]}': it has {', '.join(versions)}"
            )
        names = sorted({model.name for model in self.models()})
        served = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
        raise NotFound(f"unknown model '{name[:200]}': this server has {served or 'none'}")

    async def request_control(self, action: messages.ControlAction, *arguments: str) -> bytes:
        id = next(self._control_ids)
        coming = self._control_replies[id] = self.loop.create_future()
        self.pipe.send(messages.ControlRequest(id, action, list(arguments)))
        reply: messages.ControlReply = await coming
        if reply.status == 200:
            return reply.body
        raise {400: Invalid, 404: NotFound}.get(reply.status, Failed)(reply.body.decode())

    def begin(self, call: OpenCall) -> None:
        self._calls.add(call)
        if not self._ticking:
            self._ticking = True
            self.loop.call_later(TALLY_SECONDS, self._tick)

    def end(self, call: OpenCall, outcome: str) -> None:
        self._calls.discard(call)
        self._accounts.record(call, outcome)

    def send_tally(self, flush: int = 0) -> None:
        ended, held = self._accounts.take(), self.slots.held()
        self.pipe.send(messages.Tally(ended, process_time(), self.connections, held, flush))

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
                    self.jobs.reject(message)
                case messages.Flush():
                    self.send_tally(message.id)
                case messages.ControlReply():
                    reply = self._control_replies.pop(message.id)
                    if not reply.done():
                        reply.set_result(message)
                case messages.Publish():
                    served = msgspec.msgpack.decode(message.models, type=list[ServedModel])
                    self._switch = asyncio.create_task(self._switch_to(served))
                case messages.Readiness():
                    if not self.draining.is_set():
                        self.problem, self.refusing = message.problem, message.refuse
                case messages.Drain():
                    self.problem = "the server is shutting down"
                    self.draining.set()

    async def _switch_to(self, served: list[ServedModel]) -> None:
        try:
            models = await asyncio.to_thread(self._prepared, served)
        except Exception as error:
            if not isinstance(error, UserError):
                log.exception("preparing a model failed")
            self.pipe.send(messages.Switched(str(error) or type(error).__name__))
            return
        retired = set(self._models) - set(models)
        self._models = sorted(models, key=lambda model: (model.name, int(model.version)))
        self._by_name = {
            (model.name, version): model
            for model in self._models
            for version in (model.version, None)
        }
        self.serving.set()
        earlier = set(self._calls)
        while earlier := earlier & self._calls:
            await asyncio.sleep(0.01)
        self.pipe.send(messages.Switched())
        await asyncio.gather(*(model.task.close() for model in retired))

    def _prepared(self, served: list[ServedModel]) -> list[Model]:
        known = {model.load_id: model for model in self._models}
        return [known.get(each.load_id) or Model(each, self._prepare(each)) for each in served]
