"""A worker's life: receive, execute, reply, in the order asked. It decides nothing."""

import contextlib
import os
import select
import socket
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import Connection
from time import monotonic
from typing import NamedTuple

import msgspec

from ortserve.workers import dropped, meanwhile
from ortserve.workers.faults import DeviceError, LoadError, classify, is_the_models
from ortserve.workers.ipc import heap
from ortserve.workers.ipc.logs import log
from ortserve.workers.ipc.messages import (
    BucketsAdded,
    DecodeTurn,
    Fault,
    FromWorker,
    Load,
    Loaded,
    LoadProblem,
    PathsDropped,
    Raised,
    Ran,
    Run,
    ToWorker,
    TraitsFound,
)
from ortserve.workers.ipc.traits import ModelTraits
from ortserve.workers.process import loading
from ortserve.workers.process.results import SlotItem
from ortserve.workers.process.stopping import CurrentBatch
from ortserve.workers.runner import Adaptive, Device, Runner, Running
from ortserve.workers.runners.generation.turn import Generating, take_turn

# While the device computes, how often at most it is asked whether it has finished.
POLL_SECONDS = 50e-6

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[ToWorker]).decode


def send(pipe: Connection, message: FromWorker) -> None:
    pipe.send_bytes(_encode((message,)))


def receive(pipe: Connection) -> list[ToWorker]:
    return _decode(pipe.recv_bytes())


def send_failure(pipe: Connection, message: Load, error: Exception) -> None:
    # A LoadError too may quote a failure of the device, met while opening a session.
    fault, text = classify(error)
    dropped.untold.pop(message.load_spec.name, None)
    log.debug("loading %s raised", message.load_spec.name, exc_info=error)
    send(pipe, LoadProblem(str(error) if isinstance(error, LoadError) else text, fault == "memory"))
    _exit_if_broken(fault)


class _Started(NamedTuple):
    batch_id: int
    items: list[SlotItem]
    at: float
    running: Running


class Loop:
    def __init__(
        self,
        pipe: Connection,
        device: Device,
        fd_sockets: Sequence[socket.socket],
        current: CurrentBatch,
    ) -> None:
        self._current = current
        self._mail: deque[ToWorker] = deque()
        self._pipe = pipe
        self._device = device
        self._fd_sockets = fd_sockets
        self._runners: dict[int, Runner] = {}
        self._names: dict[int, str] = {}
        self._adaptive: dict[int, Adaptive] = {}
        self._running: deque[_Started] = deque()
        self._last_finish = 0.0

    def run(self) -> None:
        """Returns only by raising: EOFError when the parent has gone."""
        while True:
            self._finish_until_mail()
            self._mail += _decode(self._pipe.recv_bytes())
            self._handle_mail()

    def _serve_meanwhile(self, until: int | None) -> None:
        """Within a load, which goes on with no batch in flight."""
        self._handle_mail()
        if until is None:
            if self._has_mail(0):
                self._mail += _decode(self._pipe.recv_bytes())
                self._handle_mail()
        else:
            sources = [until, self._pipe.fileno()]
            while until not in select.select(sources, [], [])[0]:
                self._mail += _decode(self._pipe.recv_bytes())
                self._handle_mail()
                self._finish_until_mail()
        self._finish_all()

    def _handle_mail(self) -> None:
        while self._mail:
            message = self._mail.popleft()
            if isinstance(message, Run):
                self._start(message)
                if self._adaptive:
                    self._adapt(message.load_id)
                if dropped.untold:
                    self._tell_dropped(message.load_id)
                continue
            self._finish_all()
            if isinstance(message, DecodeTurn):
                self._step(message)
                self._tell_dropped(message.load_id)
            elif isinstance(message, Load):
                self._load(message)
            else:
                del self._names[message.load_id]
                self._adaptive.pop(message.load_id, None)
                self._runners.pop(message.load_id).close()
                # A load that follows at once will reuse the memory.
                if not (self._mail and isinstance(self._mail[-1], Load)):
                    heap.return_freed_memory()

    def _finish_until_mail(self) -> None:
        while self._running:
            oldest = self._running[0]
            end = max(oldest.at, self._last_finish) + (oldest.running.device_seconds or 0.0)
            # Half of what the oldest batch should still take: each waking costs CPU.
            if self._has_mail(max(POLL_SECONDS, (end - monotonic()) / 2)):
                return
            if oldest.running.done():
                self._finish(*self._running.popleft())

    def _has_mail(self, seconds: float) -> bool:
        return bool(select.select([self._pipe], [], [], seconds)[0])

    def _load(self, message: Load) -> None:
        # A worker studies a model only before the server takes requests.
        serving = meanwhile.serving(self._serve_meanwhile)
        mapped = (
            heap.large_blocks_mapped() if self._device.model_memory else contextlib.nullcontext()
        )
        name = message.load_spec.name

        def found(traits: ModelTraits) -> None:
            send(self._pipe, TraitsFound(dropped.with_dropped(traits, name)))

        on_traits = None if message.traits else found
        try:
            with serving if message.traits else contextlib.nullcontext(), mapped:
                runner, traits, timings = loading.load(
                    message.load_spec, message.traits, self._device, message.timings, on_traits
                )
        except Exception as error:
            send_failure(self._pipe, message, error)
        else:
            traits, self._names[message.load_id] = dropped.with_dropped(traits, name), name
            self._tell_dropped(message.load_id)
            self._adopt(message.load_id, runner)
            send(self._pipe, Loaded(traits, timings, runner.depth, runner.buckets))
        if message.timings is not None:
            # Such a load has left this until now, and a request is waiting for it.
            meanwhile.later(heap.trim_heap)

    def _adopt(self, load_id: int, runner: Runner) -> None:
        self._runners[load_id] = runner
        self._adaptive.pop(load_id, None)
        if isinstance(runner, Adaptive):
            self._adaptive[load_id] = runner

    def _start(self, message: Run) -> None:
        try:
            runner, arenas = self._runners[message.load_id], self._device.arenas
            # The runner would wait for these anyway, and their replies need not wait with it.
            while len(self._running) >= runner.depth:
                self._finish(*self._running.popleft())
            started = monotonic()
            self._current.begin(message.batch_id, runner)
            items = [SlotItem(arenas, *job) for job in message.jobs]
            running = runner.start(items)
        except Exception as error:
            stopped = self._current.end() and classify(error)[0] != "device"
            self._finish_all()
            if stopped:
                send(self._pipe, Raised(message.batch_id, "stopped", ""))
            else:
                self._report(message.batch_id, error)
            return
        self._current.end()
        if running:
            self._running.append(_Started(message.batch_id, items, started, running))
        else:
            self._finish_all()
            self._finish(message.batch_id, items, started, None)

    def _step(self, message: DecodeTurn) -> None:
        try:
            runner = self._runners[message.load_id]
            assert isinstance(runner, Generating)
            self._current.begin(message.batch_id, runner)
            send(self._pipe, take_turn(runner.generator, message, self._device.arenas))
        except Exception as error:
            self._report(message.batch_id, error)
        self._current.end()
        self._last_finish = monotonic()

    def _adapt(self, load_id: int) -> None:
        runner = self._adaptive.get(load_id)
        if runner is None or not runner.is_due():
            return
        self._finish_all()
        held = runner.bytes_held
        try:
            timings = runner.adapt()
        except DeviceError as error:
            self._report(None, error)
        else:
            if runner.successor:
                self._adopt(load_id, runner.successor)
            elif timings or runner.bytes_held != held:
                send(self._pipe, BucketsAdded(load_id, timings, runner.bytes_held - held))

    def _tell_dropped(self, load_id: int) -> None:
        if findings := dropped.untold.pop(self._names.get(load_id, ""), None):
            send(self._pipe, PathsDropped(load_id, findings))

    def _finish_all(self) -> None:
        while self._running:
            self._finish(*self._running.popleft())

    def _finish(
        self, batch_id: int, items: list[SlotItem], started: float, running: Running | None
    ) -> None:
        try:
            if running:
                running.finish()
            results = [item.deliver(self._fd_sockets) for item in items]
        except Exception as error:
            self._report(batch_id, error)
            return
        now = monotonic()
        # Time that overlapped the batch before is that batch's, not this one's.
        ran = Ran(batch_id, results, now - max(started, self._last_finish), now)
        if running:
            ran.cold, ran.device_seconds = running.cold, running.device_seconds
        send(self._pipe, ran)
        self._last_finish = now

    def _report(self, batch_id: int | None, error: Exception) -> None:
        fault, text = classify(error)
        if fault == "internal" or (fault == "rejected" and not is_the_models(error)):
            log.error("a batch failed, and not in the model", exc_info=error)
            fault, text = "internal", ""
        else:
            log.debug("a batch raised", exc_info=error)
        send(self._pipe, Raised(batch_id, fault, text))
        _exit_if_broken(fault)


def _exit_if_broken(fault: Fault) -> None:
    if fault == "device":
        # Destructors would call into the broken device, and may never return.
        os._exit(1)
