"""One request's use of the models: its deadline, its inferences and its account."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Sequence
from time import monotonic
from types import TracebackType
from typing import TYPE_CHECKING

from app.errors import Expired, Failed, Invalid, Refused, RequestError, TooLarge, Unavailable
from app.inference.model import Model
from app.inference.slots import Full, Slot
from app.inference.staging import Staged
from app.settings import MIB
from workers.messages import Rejection
from workers.tensors import Tensors

if TYPE_CHECKING:
    from app.inference.client import Inference
    from app.inference.jobs import Submission

# A deadline gets a timer only once it is this near, so that most requests never pay for one.
TIMER_HORIZON = 2.0
# Larger copies would hold up other requests, so they leave the event loop.
THREAD_BYTES = 4 * MIB
ROOM_POLL_SECONDS = 0.005
# A part that alone runs the device out of memory is cut in two, at most this many times over.
MOST_HALVINGS = 6

_ERRORS: dict[str, type[RequestError]] = {
    "invalid": Invalid,
    "too_large": TooLarge,
    "memory": TooLarge,
    "failed": Failed,
    "unavailable": Unavailable,
}


class Call:
    """A context manager. Passing the deadline inside it raises Expired."""

    # Counts and metrics go to the first model that the request names.
    label: Model | None = None
    # When the first inference was submitted, and when the last was answered.
    submitted = 0.0
    answered = 0.0
    run_seconds = 0.0
    rows = 0
    # Refused without a word to the scheduler, which must still count the work as offered.
    unseen = False
    _timer: asyncio.TimerHandle | None = None
    _expired = False
    _task: asyncio.Task[object] | None = None

    def __init__(
        self, inference: Inference, timeout: float | None, started: float | None = None
    ) -> None:
        self.inference = inference
        self.started = started or monotonic()
        self.deadline = math.inf if timeout is None else self.started + timeout
        self._open: set[Submission] = set()

    def __enter__(self) -> Call:
        self._task = asyncio.current_task()
        self.inference.begin(self)
        self.arm(monotonic())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        task, self._task = self._task, None
        if self._timer:
            self._timer.cancel()
            self._timer = None
        for submission in self._open:
            submission.done.cancel()
        if error is None:
            self.inference.end(self, "ok")
        elif not isinstance(error, asyncio.CancelledError):
            outcome = error.outcome if isinstance(error, RequestError) else "failed"
            self.inference.end(self, outcome)
        elif self._expired and task and not task.uncancel():
            self.inference.end(self, "expired")
            raise self._expiry() from None
        else:
            self.inference.end(self, "cancelled")

    def model(self, name: str, version: str | None = None) -> Model:
        model = self.inference.find(name, version)
        if self.label is None:
            self.label = model
            if model.time_limit and self.deadline < math.inf:
                self._move_deadline(min(self.deadline, self.started + model.time_limit))
        return model

    def count_under(self, name: str, version: str | None) -> None:
        """For a request that may end before its handler has named the model."""
        with contextlib.suppress(RequestError):
            self.model(name, version)

    def set_timeout(self, seconds: float) -> None:
        """As in Triton, a model's own timeout can only be shortened, and only if it says so."""
        if self.label and self.label.time_limit:
            if not self.label.entry.queue.allow_timeout_override:
                return
            seconds = min(seconds, self.label.time_limit)
        self._move_deadline(self.started + seconds)

    def _move_deadline(self, deadline: float) -> None:
        self.deadline = deadline
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self.arm(monotonic())

    def arm(self, now: float) -> None:
        if self.deadline - now < TIMER_HORIZON and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(self.deadline - now, self._expire)

    def refuse_if_hopeless(self, model: Model) -> None:
        if model.earliest_finish > self.deadline:
            self.unseen = True
            wait = model.earliest_finish - self.started
            raise Refused(self._refusal_text(f"at least {wait * 1e3:.0f} ms"), wait)

    async def infer(
        self, model: Model, inputs: Tensors, wanted: tuple[str, ...] | None = None
    ) -> Tensors:
        return (await self.infer_all(model, (inputs,), wanted))[0]

    async def infer_all(
        self,
        model: Model,
        feeds: Sequence[Tensors],
        wanted: tuple[str, ...] | None = None,
        halvings: int = 0,
    ) -> list[Tensors]:
        """Outputs for each feed. The feeds are admitted or refused together."""
        if not feeds:
            return []
        slots, jobs = self.inference.slots, self.inference.jobs
        staged = [Staged(slots, model, feed, wanted, halvings) for feed in feeds]
        if len(staged) > 1:
            slots.check_size(sum(each.size() for each in staged))
        try:
            room = [slots.allocate(each.size()) for each in staged]
        except Full as full:
            if self._may_refuse():
                self.unseen = True
                full.needed = sum(each.size() for each in staged)
                raise
            room = await self._wait_for_room(staged)
        for each in staged:
            if each.copied_bytes < THREAD_BYTES:
                each.fill(room.pop(0))
            else:
                await asyncio.to_thread(each.fill, room.pop(0))
        if not self._task:
            raise Expired("the request has already ended")

        self.submitted = self.submitted or monotonic()
        submission = jobs.submit(model, staged, self.deadline, self._may_refuse())
        self._open.add(submission)
        try:
            rejection = await submission.done
        finally:
            self._open.discard(submission)
            if submission.unanswered:
                jobs.cancel(submission)
        if rejection:
            if rejection.kind == "memory" and _can_halve(staged, halvings):
                del staged, each
                return await self.infer_all(model, feeds, wanted, halvings + 1)
            raise self._error(model, rejection)
        self.answered = monotonic()
        self.run_seconds += submission.run_seconds
        results = []
        for each in staged:
            last = each.plan.cuts[-1]
            self.rows += last.start + last.rows
            if not last.start:
                results.append(each.outputs[0])
            elif each.plan.room < THREAD_BYTES:
                results.append(each.join())
            else:
                results.append(await asyncio.to_thread(each.join))
        return results

    def _may_refuse(self) -> bool:
        return not self.answered and self.deadline < math.inf

    async def _wait_for_room(self, staged: list[Staged]) -> list[Slot]:
        """All at once or none: callers that each held a part could wait for ever."""
        while True:
            await asyncio.sleep(ROOM_POLL_SECONDS)
            try:
                return [self.inference.slots.allocate(each.size()) for each in staged]
            except Full:
                continue

    def _error(self, model: Model, rejection: Rejection) -> RequestError:
        if rejection.kind in ("expired", "cancelled"):
            return Expired(f"{self._deadline_text(' of ')} could no longer be met")
        if rejection.kind == "refused":
            model.earliest_finish = rejection.earliest_finish
            predicted = f"{(rejection.finish - self.started) * 1e3:.1f} ms"
            return Refused(rejection.text or self._refusal_text(predicted), rejection.retry_after)
        return _ERRORS[rejection.kind](rejection.text)

    def _expiry(self) -> Expired:
        remedy = "" if self._is_models_limit() else "; X-Deadline-Ms sets another"
        return Expired(f"{self._deadline_text(' of ')} passed{remedy}")

    def _refusal_text(self, predicted: str) -> str:
        return f"{self._deadline_text(' is ')}, and the answer would take {predicted}"

    def _is_models_limit(self) -> bool:
        return self.label is not None and self.deadline == self.started + self.label.time_limit

    def _deadline_text(self, link: str) -> str:
        name, seconds = "the deadline", self.deadline - self.started
        if self.label and self.label.entry.queue.timeout and self._is_models_limit():
            name, seconds = "the model's queue timeout", self.label.entry.queue.timeout
        return f"{name}{link}{round(seconds * 1e3, 3):.10g} ms"

    def _expire(self) -> None:
        if self._task:
            self._expired = True
            self._task.cancel()


def _can_halve(staged: list[Staged], halvings: int) -> bool:
    divisible = any(each.plan.divisible and each.plan.cuts[0].rows > 1 for each in staged)
    return divisible and halvings < MOST_HALVINGS
