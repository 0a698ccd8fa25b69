"""Starts the process of one instance, and waits until its `initialize` has returned."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec

from ortserve.app.errors import UserError
from ortserve.app.machine import share
from ortserve.workers.ipc import boot
from ortserve.workers.ipc import python_model as messages
from ortserve.workers.ipc.logs import LogStyle, log

_decode = msgspec.msgpack.Decoder(list[messages.FromInstance]).decode
# A child dies with the thread that started it, so this must be one that stays.
_starter = ThreadPoolExecutor(1)


class Process:
    def __init__(self, start: messages.Initialize) -> None:
        self.start = start
        self.name = start.arguments["model_name"]
        # Slots that it may use until it has ended.
        self.leases: object = None
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.popen = _starter.submit(_spawn, self.name, theirs.fileno()).result()
        self.connection.send_bytes(msgspec.msgpack.encode([start]))

    def wait_until_initialized(self) -> messages.Initialized:
        """Raises UserError."""
        try:
            while True:
                for message in _decode(self.connection.recv_bytes()):
                    if isinstance(message, messages.Log):
                        self.log(message)
                    elif isinstance(message, messages.Initialized):
                        if message.problem:
                            self.kill()
                            raise UserError(message.problem)
                        return message
        except (EOFError, OSError):
            raise UserError(f"{self.start.file}: its process {self.kill()} as it started") from None

    def log(self, message: messages.Log) -> None:
        log.log(message.level, "%s: %s", self.name, message.text)

    def kill(self, grace: float = 0.5) -> str:
        """It blocks. Says how the process ended."""
        self.connection.close()
        try:
            status = self.popen.wait(grace)
        except subprocess.TimeoutExpired:
            self.popen.kill()
            status = self.popen.wait()
        return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"


def _spawn(name: str, pipe: int) -> subprocess.Popen[bytes]:
    plan = messages.InstanceBoot(
        name=name, parent=os.getpid(), cores=share.cores(), logs=LogStyle(), pipe=pipe
    )
    # The child inherits the mask, so a signal to the group cannot kill it while it starts.
    signal.pthread_sigmask(signal.SIG_BLOCK, boot.STOP_SIGNALS)
    # -B, or a __pycache__ would appear in the repository and count as a change to the model.
    return subprocess.Popen(
        [sys.executable, "-BPu", "-m", "ortserve.workers.python"],
        stdin=subprocess.DEVNULL,
        stdout=sys.__stderr__,
        env={**os.environ, boot.VARIABLE: msgspec.json.encode(plan).decode()},
        pass_fds=[pipe],
    )
