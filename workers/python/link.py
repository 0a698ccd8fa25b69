"""An instance's end of its pipe, for any of the user's threads to use."""

import socket
import threading
import weakref
from collections import deque
from collections.abc import Callable
from itertools import count
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import msgspec
import numpy as np

from ortserve.workers.ipc import python_model as messages
from ortserve.workers.ipc.arena import Arena
from ortserve.workers.ipc.messages import Message
from ortserve.workers.ipc.python_model import LEASE_BYTES, Carried, InstanceResponse
from ortserve.workers.ipc.tensors import DATATYPES, DTYPES, Array, pack_strings, unpack_bytes
from ortserve.workers.python.errors import TritonModelException, UnsupportedFeature

# How long a lease that was dropped may wait for a message to travel with.
RELEASE_SECONDS = 0.1

_decode = msgspec.msgpack.Decoder(list[messages.ToInstance]).decode


class Link:
    # The one of this process.
    current: "Link"
    _arena: Arena

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)
        self._sending = threading.Lock()
        self._ids = count(1)
        self._awaited: dict[int, Callable[[InstanceResponse], None]] = {}
        self._leased: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        # A finalizer may run on a thread that holds the lock, so it only touches this.
        self._dropped: deque[int] = deque()
        # None once the ingress has gone.
        self.batches: SimpleQueue[list[messages.InstanceRequest] | None] = SimpleQueue()
        # Requests that the ingress still wants answered.
        self.open: set[int] = set()
        self.serving = False

    def receive(self) -> list[messages.ToInstance]:
        received: list[messages.ToInstance] = _decode(self._connection.recv_bytes())
        return received

    def send(self, *sent: Message) -> None:
        with self._sending:
            if leases := [self._dropped.popleft() for _ in range(len(self._dropped))]:
                sent = (*sent, messages.ReleaseLeases(leases))
            try:
                self._connection.send_bytes(msgspec.msgpack.encode(sent))
            except OSError:
                self.serving = False

    def ask(self, message: Any, take: Callable[[InstanceResponse], None]) -> int:
        """`take` gets each response, on the thread that reads the pipe."""
        id = message.id = next(self._ids)
        self._awaited[id] = take
        if not self.serving:
            del self._awaited[id]
            raise UnsupportedFeature("calling another model in initialize or finalize")
        self.send(message)
        return id

    def ask_and_wait(self, message: Any) -> InstanceResponse:
        answer: SimpleQueue[InstanceResponse] = SimpleQueue()
        self.ask(message, answer.put)
        return answer.get()

    def listen(self) -> None:
        with socket.fromfd(self._connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as end:
            try:
                descriptors = socket.recv_fds(end, 1, 1)[1]
            except OSError:
                descriptors = []
        if not descriptors:
            self.batches.put(None)
            return
        self._arena, self.serving = Arena(descriptors[0]), True
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        try:
            while True:
                if self._connection.poll(RELEASE_SECONDS):
                    for message in self.receive():
                        self._take(message)
                elif self._dropped:
                    self.send()
        except (EOFError, OSError):
            pass
        finally:
            self.serving = False
            self.open.clear()
            for id in list(self._awaited):
                self._take(
                    InstanceResponse(id, error=("UNAVAILABLE", "the model is being unloaded"))
                )
            self.batches.put(None)

    def _take(self, message: messages.ToInstance) -> None:
        match message:
            case messages.Execute():
                self.open.update(request.id for request in message.requests)
                self.batches.put(message.requests)
            case messages.CancelRequest():
                self.open.discard(message.id)
            case InstanceResponse():
                take = self._awaited.pop(message.id) if message.final else self._awaited[message.id]
                take(message)

    def unpack(self, tensor: Carried) -> Array:
        """Exactly once for each tensor that arrives, or its lease would never end."""
        if tensor.datatype == "BYTES":
            return np.array(unpack_bytes(tensor.data), object).reshape(tensor.shape)
        dtype = DTYPES[tensor.datatype]
        if not tensor.lease:
            return np.ndarray(tensor.shape, dtype, bytearray(tensor.data))
        # NumPy makes this array the base of every view of it.
        array = self._leased[tensor.lease] = np.ndarray(
            tensor.shape, dtype, self._arena.memory, tensor.offset
        )
        weakref.finalize(array, self._dropped.append, tensor.lease)
        return array

    def pack(self, name: str, array: Array, kept: list[Array], *, copy: bool) -> Carried:
        """`kept` must live until the message is sent. `copy` frees the array for other uses."""
        datatype = DATATYPES[array.dtype]
        if datatype == "BYTES":
            return Carried(name, datatype, array.shape, pack_strings(array))
        if array.nbytes < LEASE_BYTES:
            return Carried(name, datatype, array.shape, array.tobytes())
        lease = 0 if copy else self._lease_of(array)
        if not lease:
            response = self.ask_and_wait(messages.Allocate(0, array.nbytes))
            if response.error or not response.outputs:
                raise TritonModelException(response.error and response.error[1])
            (slot,) = response.outputs
            placed = self.unpack(slot).view(array.dtype).reshape(array.shape)
            placed[...] = array
            array, lease = placed, slot.lease
        kept.append(array)
        offset = array.ctypes.data - self._arena.address
        return Carried(name, datatype, array.shape, b"", lease, offset)

    def _lease_of(self, array: Array) -> int:
        if array.flags.c_contiguous and array.flags.aligned:
            for reference in self._leased.valuerefs():
                if (whole := reference()) is not None and (whole is array or whole is array.base):
                    return int(reference.key)
        return 0
