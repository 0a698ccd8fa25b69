"""One inference that a call is waiting for."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct

from ortserve.workers.ipc.messages import Answers, Rejection
from ortserve.workers.ipc.tensors import Tensors

# For a request whose group has met a fault that may be another's: it is to run again, alone.
UNGROUPED = Rejection([], "failed")


class Submission(Struct, eq=False):
    """It is settled once, with outputs or with a rejection. `signal` can be awaited until then."""

    deadline: float
    may_refuse: bool
    open_ended: bool
    signal: Awaitable[Any]
    # None once it is settled, or given up.
    wake: Callable[[], None] | None
    # Its jobs have `count` ids from this one upwards, once they are sent.
    id: int = 0
    count: int = 1
    # Lower is more urgent, and 0 is its model's default.
    priority: int = 0
    # The length of its group, where that is more than its own.
    padded_to: int = 0
    outputs: Tensors | None = None
    rejection: Rejection | None = None
    run_seconds: float = 0.0

    def answer(self, id: int, outputs: Tensors, batch: Answers) -> None:
        if wake := self.wake:
            self.wake = None
            self.outputs = outputs
            self.run_seconds = batch.run_seconds
            wake()

    def reject(self, rejection: Rejection) -> None:
        if wake := self.wake:
            self.wake = None
            self.rejection = rejection
            wake()


class SubmissionInParts(Submission):
    """Its jobs succeed or fail together."""

    # By id, as they come.
    parts: dict[int, Tensors] = {}
    last_batch: Answers | None = None
    # Called for each batch that answers some of them.
    on_progress: Callable[[], None] | None = None

    def answer(self, id: int, outputs: Tensors, batch: Answers) -> None:
        if not (wake := self.wake):
            return
        self.parts[id] = outputs
        if batch is not self.last_batch:
            self.last_batch = batch
            self.run_seconds += batch.run_seconds
            if self.on_progress:
                self.on_progress()
        if len(self.parts) == self.count:
            self.wake = None
            wake()
