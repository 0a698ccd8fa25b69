"""A served model as an ingress holds it."""

from collections.abc import Hashable
from typing import Any, TypeVar

from ortserve.app.formats.entry import ServedModel
from ortserve.app.inference.plans import Plan, make_plan
from ortserve.workers.ipc.tensors import Tensors

T = TypeVar("T")

_REMEMBERED = 2048
# On each side of the default. The scheduler keeps figures for every level in use.
MOST_LEVELS = 100


class Forms(dict[Hashable, Any]):
    """What codecs have worked out from the shapes of requests, so that they need not again."""

    def keep(self, form: Hashable, found: T) -> T:
        if len(self) >= _REMEMBERED:
            self.clear()
        self[form] = found
        return found


class Model:
    def __init__(self, served: ServedModel, task: Any = None) -> None:
        self.served = served
        self.load_id = served.load_id
        self.name = served.entry.name
        self.version = served.entry.version
        self.entry = served.entry
        self.traits = served.traits
        self.signature = served.signature
        # Its Task, which lives in a layer above this one.
        self.task = task
        self.version_header = b"x-model-version: %b\r\n" % self.version.encode()
        # From the latest refusal: no request of that level, or a less urgent one, can be answered
        # before this time.
        self.earliest_finish = 0.0
        self.refused_level = 0
        # The latest deadline that its config.pbtxt allows; 0 where it sets none.
        self.time_limit = _time_limit(served)
        self.forms = Forms()
        self.all_outputs = tuple(served.signature.outputs)
        self._plans = Forms()

    def level(self, priority: int) -> int:
        """A client's priority on the scale that all models share, where 0 is each one's default."""
        queue = self.entry.queue
        # As in Triton, a priority beyond a model's levels is its default.
        if not priority or 0 < queue.priority_levels < priority:
            return 0
        return max(-MOST_LEVELS, min(priority - queue.default_priority, MOST_LEVELS))

    def plan(self, inputs: Tensors, wanted: tuple[str, ...] | None, halvings: int = 0) -> Plan:
        """Checks the shapes once, however often they come."""
        if halvings:
            return make_plan(self.served, inputs, wanted or self.all_outputs, halvings)
        form: tuple[object, ...] = (wanted,)
        for name, array in inputs.items():  # Before Python 3.12, a comprehension costs a call.
            form += name, array.shape, array.dtype
        plan: Plan | None = self._plans.get(form)
        if plan is None:
            plan = self._plans.keep(
                form, make_plan(self.served, inputs, wanted or self.all_outputs)
            )
        return plan


def _time_limit(served: ServedModel) -> float:
    """Triton's timeout is for waiting alone, so there must be ample time left for a full batch."""
    # A Python model's queue is in the ingress, which times the wait itself.
    if not (timeout := served.entry.queue.timeout) or not served.entry.load_spec:
        return 0.0
    rows = served.signature.max_rows or 1
    timings = [timing for timing in served.timings if timing.rows <= rows]
    if not timings:
        return timeout
    largest = max(timings, key=lambda timing: timing.rows * timing.length)
    return timeout + 2 * largest.seconds * rows / largest.rows
