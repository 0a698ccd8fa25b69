"""Messages between an ingress and a process that runs one instance of a Triton `model.py`.

A large tensor stays in the ingress's arena, and the instance gets a lease on it. The ingress keeps
the slot until the instance releases the lease, so the user's code may hold on to an array.
"""

from typing import Any, TypeAlias

from msgspec import field

from ortserve.workers.ipc.boot import Boot
from ortserve.workers.ipc.messages import Message, Record
from ortserve.workers.ipc.tensors import Shape

# Smaller tensors, and all strings, travel inside the message.
LEASE_BYTES = 32 * 1024


class InstanceBoot(Boot, kw_only=True):
    pass


class Carried(Record):
    name: str
    datatype: str
    shape: Shape
    data: bytes = b""
    # Where it is not 0, the values lie at `offset` in the arena.
    lease: int = 0
    offset: int = 0


class Initialize(Message):
    file: str
    arguments: dict[str, str]
    # Only run `auto_complete_config`, and leave.
    complete: bool


class Initialized(Message):
    """The ingress answers with the arena's descriptor, once it has a request."""

    problem: str | None
    config: str = ""


class InstanceRequest(Message):
    """One for the instance, or one that the instance makes of another model."""

    id: int
    request_id: str
    inputs: list[Carried]
    wanted: tuple[str, ...]
    parameters: dict[str, Any]
    model: str = ""
    version: str | None = None
    decoupled: bool = False


class Execute(Message):
    requests: list[InstanceRequest]


class Executed(Message):
    """`execute` has returned, and the instance can take more."""


class InstanceResponse(Message):
    id: int
    # None where a decoupled model only says that it has finished.
    outputs: list[Carried] | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    # The name of a TritonError's code, and its text.
    error: tuple[str, str] | None = None
    final: bool = True


class CancelRequest(Message):
    id: int


class Allocate(Message):
    """Answered by a Response, with one leased tensor of bytes."""

    id: int
    size: int


class IsReady(Message):
    """Answered by a Response, which is an error unless the model is."""

    id: int
    model: str
    version: str | None


class ReleaseLeases(Message):
    leases: list[int]


class Log(Message):
    level: int
    text: str


ToInstance: TypeAlias = Initialize | Execute | InstanceResponse | CancelRequest
FromInstance: TypeAlias = (
    Initialized
    | InstanceRequest
    | Executed
    | InstanceResponse
    | CancelRequest
    | Allocate
    | IsReady
    | ReleaseLeases
    | Log
)
