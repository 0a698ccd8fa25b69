"""One request's use of the models: its deadline, its inferences and its account."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from itertools import islice
from time import monotonic
from typing import TypeAlias, TypeVar

from ortserve.app.errors import (
    Expired,
    Failed,
    Invalid,
    NotLoaded,
    Refused,
    RequestError,
    TooLarge,
    Unavailable,
)
from ortserve.app.inference.client import Inference
from ortserve.app.inference.groups import trimmed
from ortserve.app.inference.lifetime import Lifetime
from ortserve.app.inference.model import Model
from ortserve.app.inference.sequences import Generation, prefix_hashes, slot_size
from ortserve.app.inference.slots import Full, Lease, Slot
from ortserve.app.inference.staging import StagedInputs
from ortserve.app.inference.submissions import UNGROUPED, Submission, SubmissionInParts
from ortserve.app.settings import MIB
from ortserve.workers.ipc.messages import Generate, Rejection
from ortserve.workers.ipc.sequence import Sampling
from ortserve.workers.ipc.tensors import Tensors

# Larger copies would hold up other requests, so they leave the event loop.
THREAD_BYTES = 4 * MIB
# Each is encoded on its own.
THREAD_STRINGS = 10_000
ROOM_POLL_SECONDS = 0.005
# A part that alone runs the device out of memory is cut in two, at most this many times over.
MOST_HALVINGS = 6

T = TypeVar("T")

_ERRORS: dict[str, type[RequestError]] = {
    "invalid": Invalid,
    "too_large": TooLarge,
    "memory": TooLarge,
    "failed": Failed,
    "unavailable": Unavailable,
}


Parameters: TypeAlias = dict[str, str | int | float | bool]


class Call(Lifetime):
    # The protocol's own, for a task that hands them to the user's code.
    id: str = ""
    parameters: Parameters | None = None
    reply_parameters: Parameters | None = None
    # Asked for beside the route, which may have no place for it.
    version: str | None = None
    # By name: the version that its ensemble or Python model got of a model with shared traffic.
    drawn: dict[str, str] | None = None
    # Its deadline is the protocol's parameter `timeout`, or that of its model's queue.
    has_models_timeout: bool = False

    def model(self, name: str, version: str | None = None) -> Model:
        """The version given, or the next in its traffic. It stays loaded until the call ends."""
        inference, label = self.inference, self.label
        if label is None:
            if version and self.version not in (None, version):
                raise Invalid(
                    f"the request names version {version[:40]!r}, "
                    f"and X-Model-Version names {str(self.version)[:40]!r}"
                )
            version = version or self.version
        elif label.name == name and version in (None, label.version):
            return label
        model = inference.find(name, version)
        if version is None and name in inference.directory.splits:
            model = inference.directory.splits[name].next()
        if label is None:
            self.label = model
            if model.time_limit and self.deadline < math.inf:
                self.default_seconds = 0.0
                self.has_models_timeout = self.started + model.time_limit < self.deadline
                self._move_deadline(min(self.deadline, self.started + model.time_limit))
        elif model is not label:
            self.others = self.others or []
            self.others += [model] * (model not in self.others)
        return model

    def let_go(self, model: Model | None) -> None:
        """Its reload must not wait for this call, which is about to wait for the reload."""
        if self.others and model in self.others:
            self.others.remove(model)

    async def when_loaded(self, handle: Callable[[], Awaitable[T]]) -> T:
        """Handle the request, and again if its model had first to be loaded."""
        # What the transport holds is not the handler's, and stays. `hold` makes a new list.
        earlier = self._leases
        while True:
            try:
                return await handle()
            except NotLoaded as error:
                name, label = error.name, self.label
                # A pipeline's code may have had effects, and must not run twice.
                if label and label.name != name:
                    raise
            self.label, self._leases = None, earlier
            await self.inference.loaded(name)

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
        self.default_seconds, self.has_models_timeout = 0.0, True
        self._move_deadline(self.started + seconds)

    def extend(self, times: float) -> None:
        """For long work that states no deadline of its own: the default, so many times over."""
        if self.default_seconds and self.started + self.default_seconds * times > self.deadline:
            self._move_deadline(self.started + self.default_seconds * times)

    def refuse_if_hopeless(self, model: Model) -> None:
        if model.earliest_finish > self.deadline and (
            model.level(self.priority) >= model.refused_level
        ):
            self.unseen = True
            wait = model.earliest_finish - self.started
            raise Refused(self._refusal_text(f"at least {wait * 1e3:.0f} ms"), wait)

    def hold(self, size: int) -> Lease:
        """Count memory against `--memory` before it is used. Any thread may call it.

        It counts until the call ends, or in `with call.hold(size):` for that block alone. Raises
        TooLarge if this call could never fit, and Refused if others leave it no room.
        """
        slots = self.inference.slots
        with slots.lock:
            leases = self._leases = [lease for lease in self._leases or () if lease.size]
            slots.check_size(self.body_bytes + self.held_bytes + size)
            if self._may_refuse() and not slots.has_room(size):
                self.unseen = True
                raise slots.full()
            leases.append(lease := Lease(slots, size))
        return lease

    @property
    def held_bytes(self) -> int:
        return sum(lease.size for lease in self._leases or ())

    async def infer(
        self, model: Model, inputs: Tensors, wanted: tuple[str, ...] | None = None
    ) -> Tensors:
        """The inputs must stay as they are until it returns."""
        plan = model.plan(inputs, wanted)
        if plan.likeness is not None:
            member = self._submission(Submission, not self.answered and self.deadline < math.inf)
            if self.priority:
                member.priority = model.level(self.priority)
            self.inference.groups.join(model, plan, inputs, member)
            try:
                await member.signal
            except BaseException:
                self.inference.jobs.cancel(member)
                raise
            outputs = member.outputs
            if member.padded_to and outputs:
                outputs = trimmed(outputs, model, member.padded_to, plan.length)
            if outputs is not None:
                self.answered = monotonic()
                self.run_seconds += member.run_seconds
                self.rows += plan.rows
                return outputs
            if member.rejection and not _may_be_the_groups(member.rejection, member):
                raise self._error(model, member.rejection)
        return (await self._infer_apart(model, (inputs,), wanted))[0]

    async def infer_all(
        self, model: Model, feeds: Sequence[Tensors], wanted: tuple[str, ...] | None = None
    ) -> list[Tensors]:
        """Outputs for each feed. The feeds are admitted or refused together."""
        if len(feeds) == 1:
            return [await self.infer(model, feeds[0], wanted)]
        return await self._infer_apart(model, feeds, wanted) if feeds else []

    @contextlib.asynccontextmanager
    async def generate(
        self, model: Model, tensors: Tensors, sampling: Sampling, open_by: float
    ) -> AsyncIterator[Generation]:
        """A call's first sequence is refused if it would have to wait beyond `open_by`."""
        slots, table, size = self.inference.slots, self.inference.generations, slot_size(tensors)
        first = not self.submitted
        self.submitted = self.submitted or monotonic()
        while True:
            try:
                placed, descriptor = table.place(slots.allocate(size), tensors, sampling)
                break
            except Full:
                if first and open_by < math.inf:
                    slots.check_size(self.body_bytes + size)
                    raise
                await asyncio.sleep(ROOM_POLL_SECONDS)
        level, timing = model.level(self.priority), (self.deadline, open_by if first else math.inf)
        message = Generate(0, model.load_id, descriptor, id(self), level, *timing)
        message.has_source = bool(placed.source.size)
        message.prefixes = prefix_hashes(placed.prompt, sampling.tenant)
        generation = Generation(table, placed, message, partial(self._ending, model, open_by))
        try:
            yield generation
        finally:
            generation.close()
            self.answered = monotonic()
            self.run_seconds += generation.run_seconds
            self.rows += 1

    async def _infer_apart(
        self,
        model: Model,
        feeds: Sequence[Tensors],
        wanted: tuple[str, ...] | None,
        halvings: int = 0,
    ) -> list[Tensors]:
        """In slots of its own, which it may wait for, and in as many parts as its rows need."""
        slots = self.inference.slots
        plans = [model.plan(feed, wanted, halvings) for feed in feeds]
        staging = map(partial(StagedInputs, slots, model), plans, feeds)
        strings = sum(a.size for feed in feeds for a in feed.values() if a.dtype.hasobject)
        staged = await asyncio.to_thread(list, staging) if strings > THREAD_STRINGS else [*staging]
        await self._fill(staged)
        submission = await self._submit(model, staged)
        if (rejection := submission.rejection) and rejection.kind == "lengthy":
            # It runs between the requests that have deadlines, and so shuts none of them out.
            self._move_deadline(max(self.deadline, rejection.finish + self.default_seconds))
            submission = await self._submit(model, staged, lengthy=True)
        if rejection := submission.rejection:
            submission.parts.clear()
            if rejection.kind == "memory" and _can_halve(staged, halvings):
                del staged
                return await self._infer_apart(model, feeds, wanted, halvings + 1)
            raise self._error(model, rejection)
        self.answered = monotonic()
        self.run_seconds += submission.run_seconds
        self.rows += sum(each.plan.rows for each in staged)
        ids = range(submission.id, submission.id + submission.count)
        answers, results = map(submission.parts.pop, ids), []
        for each in staged:
            parts = list(islice(answers, len(each.plan.cuts)))
            if len(parts) == 1:
                results.append(parts[0])
            elif each.plan.output_space < THREAD_BYTES:
                results.append(each.join(parts))
            else:
                results.append(await asyncio.to_thread(each.join, parts))
        return results

    async def _submit(
        self, model: Model, staged: list[StagedInputs], lengthy: bool = False
    ) -> SubmissionInParts:
        submission = self._submission(SubmissionInParts, self._may_refuse())
        submission.priority, submission.on_progress = model.level(self.priority), self._progressed
        if lengthy:
            submission.deadline = math.inf
        self.inference.jobs.submit(model, staged, submission)
        try:
            await submission.signal
        finally:
            self.inference.jobs.cancel(submission)
        return submission

    async def _fill(self, staged: list[StagedInputs]) -> None:
        slots = self.inference.slots
        needed = sum(each.size() for each in staged)
        if len(staged) > 1:
            slots.check_size(needed)
        try:
            taken = [slots.allocate(each.size()) for each in staged]
        except Full:
            if self._may_refuse():
                self.unseen = True
                # Where its own body is what is in the way, retrying would not help.
                slots.check_size(self.body_bytes + self.held_bytes + needed)
                raise
            slots.check_size(self.held_bytes + needed)
            taken = await self._wait_for_room(staged)
        for each in staged:
            if each.copied_bytes < THREAD_BYTES:
                each.fill(taken.pop(0))
            else:
                await asyncio.to_thread(each.fill, taken.pop(0))

    def _may_refuse(self) -> bool:
        return not self.answered and self.deadline < math.inf

    async def _wait_for_room(self, staged: list[StagedInputs]) -> list[Slot]:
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
        if rejection.kind == "reloading":
            return NotLoaded(model.name)
        if rejection.kind == "refused":
            model.refused_level = model.level(self.priority)
            model.earliest_finish = rejection.earliest_finish
            predicted = f"{(rejection.finish - self.started) * 1e3:.1f} ms"
            return Refused(rejection.text or self._refusal_text(predicted), rejection.retry_after)
        return _ERRORS[rejection.kind](rejection.text)

    def _ending(self, model: Model, open_by: float, rejection: Rejection) -> RequestError:
        """A sequence is refused by when it would begin, which says nothing of other requests."""
        if rejection.kind != "refused":
            return self._error(model, rejection)
        allowed, wait = (open_by - self.started) * 1e3, rejection.retry_after
        text = f"the answer must begin within {allowed:.0f} ms, and would wait {wait * 1e3:.0f} ms"
        return Refused(rejection.text or text, wait)

    def _refusal_text(self, predicted: str) -> str:
        return f"{self._deadline_text(' is ')}, and the answer would take {predicted}"


def open_call(inference: Inference, timeout: float | None = None) -> Call:
    """For a caller that has a task, to use in a `with` statement."""
    now = monotonic()
    return Call(inference, now, math.inf if timeout is None else now + timeout)


def _may_be_the_groups(rejection: Rejection, submission: Submission) -> bool:
    """Whether the request might yet be answered unpadded, in parts, or with no deadline."""
    if rejection.kind == "invalid":
        return bool(submission.padded_to)
    return rejection is UNGROUPED or rejection.kind in ("memory", "lengthy")


def _can_halve(staged: list[StagedInputs], halvings: int) -> bool:
    divisible = any(each.plan.divisible and each.plan.cuts[0].rows > 1 for each in staged)
    return divisible and halvings < MOST_HALVINGS
