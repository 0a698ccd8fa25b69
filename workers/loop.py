"""A worker's life: receive, execute, reply, in the order asked. It decides nothing."""

import os
import select
import socket
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import Connection
from time import monotonic
from typing import NamedTuple

import msgspec

from workers import loading
from workers.faults import DeviceError, LoadError, classify, is_the_models
from workers.ipc.logs import log
from workers.ipc.messages import (
    BucketsAdded,
    Fault,
    FromWorker,
    Load,
    Loaded,
    NotLoaded,
    Raised,
    Ran,
    Run,
    ToWorker,
)
from workers.results import SlotItem
from workers.runner import Adaptive, Device, Runner, Running

# While the device computes, how often at most it is asked whether it has finished.
POLL_SECONDS = 50e-6

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[ToWorker]).decode


def send(pipe: Connection, message: FromWorker) -> None:
    pipe.send_bytes(_encode((message,)))


class _Started(NamedTuple):
    batch_id: int
    items: list[SlotItem]
    at: float
    running: Running


class Loop:
    def __init__(
        self, pipe: Connection, device: Device, fd_sockets: Sequence[socket.socket]
    ) -> None:
        self._pipe = pipe
        self._device = device
        self._fd_sockets = fd_sockets
        self._runners: dict[int, Runner] = {}
        self._adaptive: dict[int, Adaptive] = {}
        self._running: deque[_Started] = deque()
        self._last_finish = 0.0

    def run(self) -> None:
        """Returns only by raising: EOFError when the parent has gone."""
        while True:
            while self._running and not self._has_mail():
                if self._running[0].running.done():
                    self._finish(*self._running.popleft())
            for message in _decode(self._pipe.recv_bytes()):
                if isinstance(message, Run):
                    self._start(message)
                    if self._adaptive:
                        self._adapt(message.load_id)
                    continue
                self._finish_all()
                if isinstance(message, Load):
                    self._load(message)
                else:
                    self._adaptive.pop(message.load_id, None)
                    self._runners.pop(message.load_id).close()
                    loading.return_freed_memory()

    def _has_mail(self) -> bool:
        """Waits for half of what the oldest batch should still take: each waking costs CPU."""
        oldest = self._running[0]
        end = max(oldest.at, self._last_finish) + (oldest.running.device_seconds or 0.0)
        seconds = max(POLL_SECONDS, (end - monotonic()) / 2)
        return bool(select.select([self._pipe], [], [], seconds)[0])

    def _load(self, message: Load) -> None:
        try:
            runner, traits, timings = loading.load(message.load_spec, message.traits, self._device)
        except Exception as error:
            # A LoadError too may quote a failure of the device, met while opening a session.
            fault, text = classify(error)
            log.debug("loading %s raised", message.load_spec.name, exc_info=True)
            send(self._pipe, NotLoaded(str(error) if isinstance(error, LoadError) else text))
            _exit_if_broken(fault)
        else:
            self._runners[message.load_id] = runner
            if isinstance(runner, Adaptive):
                self._adaptive[message.load_id] = runner
            send(self._pipe, Loaded(traits, timings, runner.depth, runner.buckets))

    def _start(self, message: Run) -> None:
        try:
            runner, arenas = self._runners[message.load_id], self._device.arenas
            # The runner would wait for these anyway, and their replies need not wait with it.
            while len(self._running) >= runner.depth:
                self._finish(*self._running.popleft())
            started = monotonic()
            items = [SlotItem(arenas, *job) for job in message.jobs]
            running = runner.start(items)
        except Exception as error:
            self._finish_all()
            self._report(message.batch_id, error)
            return
        if running:
            self._running.append(_Started(message.batch_id, items, started, running))
        else:
            self._finish_all()
            self._finish(message.batch_id, items, started, None)

    def _adapt(self, load_id: int) -> None:
        runner = self._adaptive.get(load_id)
        if runner is None or not runner.is_due():
            return
        self._finish_all()
        try:
            timings = runner.adapt()
        except DeviceError as error:
            self._report(None, error)
        else:
            if timings:
                send(self._pipe, BucketsAdded(load_id, timings))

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
        if fault == "rejected" and not is_the_models(error):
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
