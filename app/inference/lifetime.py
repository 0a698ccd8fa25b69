"""A call's time: how it runs, how its deadline or a hang-up ends it, and how it is counted.

An asyncio task and its futures cost much beside a small request. So a handler is stepped by hand
for as long as it awaits nothing but models, and is handed to a task at any other `await`.
"""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from functools import partial
from time import monotonic
from types import TracebackType
from typing import Any, Self, TypeAlias, TypeVar

from msgspec import Struct

from ortserve.app.errors import Expired, RequestError, forget_frames
from ortserve.app.inference.client import Inference
from ortserve.app.inference.model import Model
from ortserve.app.inference.slots import Lease
from ortserve.app.inference.submissions import Submission

# A deadline gets a timer only once it is this near, so that most requests never pay for one.
TIMER_HORIZON = 2.0
# The loop's timers count in milliseconds, and may fire that much early.
_TIMER_SLACK = 0.002
# The default deadline leaves out the reading of a body, at up to this many seconds a byte.
_READING_SECONDS = 4e-6

# Takes a handler's result and None, or None and what it raised.
Done: TypeAlias = Callable[[Any, BaseException | None], None]
S = TypeVar("S", bound=Submission)


class _Pause:
    """Awaiting it returns to `Lifetime._step`, and runs no Python code on the way."""

    __await__: Any = (Ellipsis,).__iter__


_PAUSE = _Pause()


class Lifetime(Struct, eq=False):
    """Start it with `run`, or enter it in a task. Passing the deadline raises Expired."""

    inference: Inference
    started: float
    deadline: float
    # How a client of this transport sets another deadline.
    deadline_advice: str = ""
    # What its transport holds for it in the arena.
    body_bytes: int = 0
    # As the client gave it: 1 is the most urgent, and 0 leaves it to each model.
    priority: int = 0
    # Where the request has stated no deadline: how long it may wait for each next answer.
    default_seconds: float = 0.0
    # Counts and metrics go to the first model that the request names.
    label: Model | None = None
    # The others that it has been given.
    others: list[Model] | None = None
    # When the first inference was submitted, and when the last was answered.
    submitted: float = 0.0
    answered: float = 0.0
    run_seconds: float = 0.0
    rows: int = 0
    # Refused without a word to the scheduler, which must still count the work as offered.
    unseen: bool = False
    # What it holds outside the arena: see `Call.hold`.
    _leases: list[Lease] | None = None
    _handler: Coroutine[Any, Any, Any] | None = None
    _done: Done | None = None
    _stepping: bool = False
    _task: asyncio.Task[Any] | None = None
    _futures: set[asyncio.Future[None]] | None = None
    _timer: asyncio.TimerHandle | None = None
    _expired: bool = False

    def run(self, handler: Coroutine[Any, Any, Any], done: Done) -> bool:
        """Calls `done` exactly once. False if it has done so already."""
        self._handler = handler
        self._done = done
        self.inference.begin(self)
        if self.deadline - self.started < TIMER_HORIZON:
            self.arm(self.started)
        self._step()
        return self._done is not None

    def cancel(self, expired: bool = False) -> None:
        self._expired |= expired
        if self._task:
            self._task.cancel()
        elif self._handler:
            self._step(asyncio.CancelledError())

    def __enter__(self) -> Self:
        self._task = asyncio.current_task()
        self.inference.begin(self)
        self.arm(self.started)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # Whoever else has cancelled the task must see it cancelled.
        if self._expired and self._task and self._task.uncancel():
            self._expired = False
        if (ending := self._end(error)) and ending is not error:
            raise ending from None

    def uses(self, load_ids: set[int]) -> bool:
        return any(m and m.load_id in load_ids for m in (self.label, *(self.others or ())))

    def arm(self, now: float) -> None:
        if self.deadline - now < TIMER_HORIZON and not self._timer:
            self._timer = self.inference.loop.call_later(self.deadline - now, self._expire)

    def _move_deadline(self, deadline: float) -> None:
        self.deadline = deadline
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self.arm(monotonic())

    def _expire(self) -> None:
        if self.default_seconds:
            reading = 0.0 if self.submitted else self.body_bytes * _READING_SECONDS
            renewed = (self.answered or self.started + reading) + self.default_seconds
            if (deadline := max(self.deadline, renewed)) > monotonic() + _TIMER_SLACK:
                self._move_deadline(deadline)
                return
        self.cancel(expired=True)

    def _progressed(self) -> None:
        self.answered = monotonic()

    def _submission(self, kind: type[S], may_refuse: bool) -> S:
        self.submitted = self.submitted or monotonic()
        open_ended = self.default_seconds > 0
        if open_ended and self.answered:
            self.deadline = max(self.deadline, self.answered + self.default_seconds)
        if self._stepping:
            return kind(self.deadline, may_refuse, open_ended, _PAUSE, self._step)
        if not (self._task or self._handler):
            raise Expired("the request has already ended")
        future: asyncio.Future[None] = self.inference.loop.create_future()
        futures = self._futures = self._futures or set()
        futures.add(future)
        future.add_done_callback(futures.discard)
        return kind(self.deadline, may_refuse, open_ended, future, partial(_resolve, future))

    def _step(self, thrown: BaseException | None = None) -> None:
        handler = self._handler
        assert handler
        self._stepping = True
        try:
            awaited = handler.throw(thrown) if thrown else handler.send(None)
        except StopIteration as stop:
            result, error = stop.value, None
        except BaseException as raised:
            result, error = None, raised
        else:
            self._stepping = False
            if awaited is not Ellipsis:
                self._task = self.inference.loop.create_task(_Continued(handler, awaited))
                self._task.add_done_callback(self._task_ended)
            return
        self._finish(result, error)

    def _task_ended(self, task: asyncio.Task[Any]) -> None:
        try:
            result, error = task.result(), None
        except BaseException as raised:
            result, error = None, raised
        self._finish(result, error)

    def _finish(self, result: Any, error: BaseException | None) -> None:
        done = self._done
        assert done
        self._handler = self._done = None
        self._stepping = False
        done(result, self._end(error))
        if error:
            forget_frames(error)

    def _end(self, error: BaseException | None) -> BaseException | None:
        """Counts the call, and returns what it ended with."""
        self._task = self._leases = None
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._futures:
            for future in self._futures:
                future.cancel()
        if error is None:
            self.inference.end(self, "ok")
            return None
        outcome = "failed"
        if isinstance(error, asyncio.CancelledError):
            outcome, error = "cancelled", self._expiry() if self._expired else error
        else:
            self.inference.accounts.record_error(self.label, error)
        self.inference.end(self, error.outcome if isinstance(error, RequestError) else outcome)
        return error

    def _expiry(self) -> Expired:
        advice = "" if self._is_models_limit() else self.deadline_advice
        return Expired(f"{self._deadline_text(' of ')} passed{advice}")

    def _is_models_limit(self) -> bool:
        return self.label is not None and self.deadline == self.started + self.label.time_limit

    def _deadline_text(self, link: str) -> str:
        name, seconds = "the deadline", self.deadline - self.started
        if self.label and self.label.entry.queue.timeout and self._is_models_limit():
            name, seconds = "the model's queue timeout", self.label.entry.queue.timeout
        return f"{name}{link}{round(seconds * 1e3, 3):.10g} ms"


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class _Continued(Coroutine[Any, Any, Any]):
    """A coroutine that has begun, for a task that has yet to see what it is awaiting."""

    def __init__(self, begun: Coroutine[Any, Any, Any], awaited: Any) -> None:
        self._begun = begun
        self._unseen = [awaited]

    def send(self, value: Any) -> Any:
        return self._unseen.pop() if self._unseen else self._begun.send(value)

    def throw(self, *error: Any) -> Any:
        if self._unseen and (future := self._unseen.pop()):
            future.cancel()
        try:
            return self._begun.throw(*error)
        finally:
            del error  # Its traceback refers to this frame, and the handler may swallow it.

    def close(self) -> None:
        self._begun.close()

    def __await__(self) -> Generator[Any, None, Any]:
        raise TypeError("only a task may drive it")
