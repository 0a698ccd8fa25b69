"""Stacks the small, like requests of one iteration of the loop into one job.

Checking values, taking a slot, the messages, the scheduler's choice and the worker's copies cost
about the same for many rows as for one. Nothing waits for company: under light load a group is
one request. A group never fails. If anything is wrong, each member runs again by itself.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Hashable
from operator import attrgetter, itemgetter
from time import monotonic
from typing import Any

import numpy as np
from msgspec import Struct

from ortserve.app.errors import RequestError
from ortserve.app.inference.jobs import Jobs
from ortserve.app.inference.model import Model
from ortserve.app.inference.plans import Plan
from ortserve.app.inference.slots import Slots
from ortserve.app.inference.staging import StagedInputs
from ortserve.app.inference.submissions import UNGROUPED, Submission
from ortserve.app.settings import MIB
from ortserve.workers.ipc.logs import log
from ortserve.workers.ipc.pipe import Pipe
from ortserve.workers.ipc.tensors import Array, Tensors

# Any member's outputs hold the whole slot, as a slow reader's may for long.
MOST_BYTES = 2 * MIB


class _Group(Struct):
    model: Model
    members: list[Submission] = []
    plans: list[Plan] = []
    feeds: list[Tensors] = []

    def only(self, chosen: list[int]) -> "_Group":
        members, plans = [self.members[n] for n in chosen], [self.plans[n] for n in chosen]
        return _Group(self.model, members, plans, [self.feeds[n] for n in chosen])


_length, _deadline = attrgetter("length"), attrgetter("deadline")
_wake, _may_refuse = attrgetter("wake"), attrgetter("may_refuse")


class Groups:
    def __init__(self, slots: Slots, jobs: Jobs, pipe: Pipe[Any]) -> None:
        self._slots = slots
        self._jobs = jobs
        self._pipe = pipe
        self._loop = asyncio.get_running_loop()
        self._most_bytes = min(MOST_BYTES, slots.arena.size // 64)
        self._forming: dict[Hashable, _Group] = {}

    def join(self, model: Model, plan: Plan, inputs: Tensors, member: Submission) -> None:
        likeness = (plan.likeness, member.priority) if member.priority else plan.likeness
        group = self._forming.get(likeness)
        if group is None:
            if not self._forming:
                self._loop.call_soon(self._submit_all)
            group = self._forming[likeness] = _Group(model)
        group.members.append(member)
        group.plans.append(plan)
        group.feeds.append(inputs)

    def _submit_all(self) -> None:
        forming, self._forming = self._forming, {}
        for group in forming.values():
            if len(group.members) > 1:
                for each in self._divided(group):
                    self._submit(each)
            elif group.members[0].wake:
                self._submit(group)
        self._pipe.flush()

    def _divided(self, group: _Group) -> list[_Group]:
        """Without those that have hung up, and into groups that fit a slot and are as urgent.

        A job has its most urgent member's deadline, so the times left differ twofold at most.
        """
        members, now = group.members, monotonic()
        most = max(1, self._most_bytes // max(1, max(group.plans, key=_length).size))
        first, *_, last = sorted(map(_deadline, members))
        alike = last - now <= 2 * (first - now) and len(set(map(_may_refuse, members))) == 1
        if alike and len(members) <= most and all(map(_wake, members)):
            return [group]
        kinds: defaultdict[Hashable, list[int]] = defaultdict(list)
        for index, member in enumerate(members):
            if member.wake:
                urgency = math.frexp(min(member.deadline - now, 1e300))[1]
                kinds[urgency, member.may_refuse].append(index)
        return [
            group.only(chosen[start : start + most])
            for chosen in kinds.values()
            for start in range(0, len(chosen), most)
        ]

    def _submit(self, group: _Group) -> None:
        model, members = group.model, group.members
        try:
            plan, inputs, filled = group.plans[0], group.feeds[0], 1.0
            if len(members) > 1:
                plan, inputs, filled = _stacked(group)
            staged = StagedInputs(self._slots, model, plan, inputs)
            # The key is narrowed where some row must not be padded.
            if filled == 1 or staged.key == plan.key:
                size = staged.copied_bytes + len(members) * plan.output_space
                staged.fill(self._slots.allocate(size))
                self._jobs.submit_group(model, staged, members, filled)
                return
        except RequestError:
            pass  # Whose fault it is shows when each is alone.
        except Exception:
            log.exception("stacking a group failed")
        for member in members:
            member.reject(UNGROUPED)


def _stacked(group: _Group) -> tuple[Plan, Tensors, float]:
    """The longest member's plan, all the rows, and the share of them that is not padding."""
    plans, padding = group.plans, group.model.traits.padding
    plan = max(plans, key=_length)
    filled = sum(map(_length, plans)) / (len(plans) * plan.length)
    axes = padding.input_axes if padding and filled < 1 else {}
    inputs = {}
    for name in group.feeds[0]:
        column = list(map(itemgetter(name), group.feeds))
        if name in axes:
            inputs[name] = _padded(column, axes[name], plan.length)
        else:
            inputs[name] = np.concatenate(column)
    if axes:
        for member, own in zip(group.members, plans, strict=True):
            member.padded_to = plan.length if own.length < plan.length else 0
    return plan, inputs, filled


def _padded(column: list[Array], axis: int, length: int) -> Array:
    shape = list(column[0].shape)
    shape[axis] = length
    stack = np.zeros((len(column), *shape), column[0].dtype)
    # A view with the padded axis second.
    by_length = stack.swapaxes(1, axis + 1)
    for index, array in enumerate(column):
        by_length[index, : array.shape[axis]] = array.swapaxes(0, axis)
    return stack.reshape(len(column) * shape[0], *shape[1:])


def trimmed(outputs: Tensors, model: Model, padded_to: int, length: int) -> Tensors | None:
    """A padded member's outputs at its own length. None if they do not have the group's."""
    padding = model.traits.padding
    assert padding
    for name, array in outputs.items():
        for axis in padding.output_axes.get(name, ()):
            if array.shape[axis : axis + 1] != (padded_to,):
                return None
            array = outputs[name] = array[*(slice(None),) * axis, :length]
    return outputs
