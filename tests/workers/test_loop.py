import subprocess
import sys
from multiprocessing import Pipe

import msgspec
import pytest

from ortserve.workers.faults import plain_words
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.messages import FromWorker, Load, LoadProblem
from tests.workers.test_faults import CUDA_CALL

# A real loop, in which every load raises the given error. It exits with 0 once its pipe closes.
WORKER = """
import contextlib, sys
from multiprocessing.connection import Connection
from ortserve.workers import faults
from ortserve.workers.process import loading
from ortserve.workers.process.loop import Loop
from ortserve.workers.ipc.side_channel import SideChannel
from ortserve.workers.runner import Device
from ortserve.workers.process.stopping import CurrentBatch

def load(*_):
    raise getattr(faults, sys.argv[2], RuntimeError)(sys.argv[3])

loading.load = load
faults.device_works = lambda: False
current = CurrentBatch(SideChannel().descriptors)
with contextlib.suppress(EOFError):
    Loop(Connection(int(sys.argv[1])), Device("cpu", 1), [], current).run()
"""
ILLEGAL_ACCESS = CUDA_CALL.format("CUDA failure 700: an illegal memory access was encountered")


@pytest.mark.parametrize(
    ("kind", "text", "words", "status"),
    [
        ("RuntimeError", ILLEGAL_ACCESS, "the device failed (CUDA failure 700)", 1),
        ("DeviceError", "the provider did not start", "the provider did not start", 1),
        ("LoadError", plain_words(RuntimeError(ILLEGAL_ACCESS)), "illegal memory access", 1),
        ("LoadError", "/models/a.onnx is cut short", "/models/a.onnx is cut short", 0),
        ("RuntimeError", CUDA_CALL.format("CUDA failure 2: out of memory"), "out of memory", 0),
    ],
    ids=["cuda", "provider", "opening", "model", "memory"],
)
def test_a_failed_load_is_answered_and_only_a_device_fault_ends_the_worker(
    kind, text, words, status
):
    ours, theirs = Pipe()
    command = [sys.executable, "-c", WORKER, str(theirs.fileno()), kind, text]
    with subprocess.Popen(command, pass_fds=[theirs.fileno()]) as worker, ours:
        theirs.close()
        ours.send_bytes(msgspec.msgpack.encode([Load(1, LoadSpec(name="a", path="a.onnx"), None)]))
        [reply] = msgspec.msgpack.decode(ours.recv_bytes(), type=list[FromWorker])
    assert isinstance(reply, LoadProblem) and words in reply.problem
    assert worker.returncode == status
