"""Which worker holds which model: the present state in, one next action out.

With no limit on memory, every worker holds every model that may run on it. With one, these hold:

- No load takes a worker past the limit, and a worker that has outgrown it evicts.
- Whoever has waited longest is served first. A model's last copy is never evicted for a request
  that came after one of its own, so every load answers the requests that it was made for.
- While demand stays as it is, the actions come to an end.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import ceil, inf
from typing import NamedTuple

# A model gets a further copy once its work would keep each of the present ones this busy.
BUSY_ENOUGH = 0.6
# A further copy displaces only models that are asked for this many times less often.
_CLEAR_GAIN = 2.0


class ModelDemand(NamedTuple):
    id: int
    # The bytes that a copy takes when it is loaded.
    size: int
    # Those on which it may run.
    workers: frozenset[int]
    # When the oldest of the requests that wait for it came.
    waiting_since: float = inf
    # Requests a second, over the last minutes.
    rate: float = 0.0
    # How many workers its requests would keep busy.
    work: float = 0.0


class IdleTokenizer(NamedTuple):
    """Of a model that no worker holds and no request waits for."""

    id: int
    # Each worker's share of its bytes.
    size: int
    rate: float
    # Not while the request that it was loaded for may still be on its way.
    may_go: bool = True


class Holdings(NamedTuple):
    id: int
    # The bytes of each model that it holds or is loading.
    held: Mapping[int, int]
    # It loads one model at a time.
    loading: bool = False


class AddCopy(NamedTuple):
    model: int
    worker: int


class Evict(NamedTuple):
    model: int
    worker: int


def next_action(
    models: Sequence[ModelDemand], workers: Sequence[Holdings], limit: int | None
) -> AddCopy | Evict | None:
    """Every model that a worker holds must be among `models`."""
    free = [worker for worker in workers if not worker.loading]
    by_wait = sorted(models, key=lambda model: model.waiting_since)
    if limit is None:
        missing = (AddCopy(m.id, w.id) for m in by_wait for w in free if _may_add(m, w))
        return next(missing, None)
    state = _State(models, workers, limit)
    for worker in free:
        # Its only model stays, however it has grown.
        if sum(worker.held.values()) > limit and len(worker.held) > 1:
            for victim in state.by_use(worker):
                if not state.is_needed(victim):
                    return Evict(victim.id, worker.id)
    for model in by_wait:
        if model.waiting_since < inf and not state.copies[model.id]:
            if action := state.make_room(model, free):
                return action
            # Later arrivals must not take the room that it is waiting for.
            free = [worker for worker in free if worker.id not in model.workers]
    for model in sorted(models, key=state.gain, reverse=True):
        if 0 < state.copies[model.id] < copies_wanted(model) and (
            action := state.make_room(model, free)
        ):
            return action
    return None


def crowded_out(idle: Sequence[IdleTokenizer], largest_awaited: int, limit: int) -> list[int]:
    """The models whose tokenizers must go, the least asked for first.

    An evicted model's tokenizer stays, so that the model is soon back. Together they may take a
    quarter of the limit, and none of the room that an awaited model needs.
    """
    excess = sum(each.size for each in idle) - min(limit // 4, limit - largest_awaited)
    chosen = []
    for each in sorted(idle, key=lambda each: (each.rate, each.id)):
        if excess > 0 and each.may_go:
            excess -= each.size
            chosen.append(each.id)
    return chosen


def copies_wanted(model: ModelDemand) -> int:
    return max(1, ceil(model.work / BUSY_ENOUGH))


def _may_add(model: ModelDemand, worker: Holdings) -> bool:
    return worker.id in model.workers and model.id not in worker.held


class _State:
    def __init__(
        self, models: Sequence[ModelDemand], workers: Sequence[Holdings], limit: int
    ) -> None:
        self._models = {model.id: model for model in models}
        self._limit = limit
        self.copies = Counter(id for worker in workers for id in worker.held)

    def use(self, model: ModelDemand) -> float:
        """The requests a second that one copy is good for.

        Size is left out: a large model frees more memory, but takes as much longer to bring back.
        """
        copies = self.copies[model.id]
        return 0.0 if copies > copies_wanted(model) else model.rate / copies

    def gain(self, model: ModelDemand) -> float:
        """The use of a further copy."""
        return model.rate / (self.copies[model.id] + 1)

    def is_needed(self, model: ModelDemand, before: float = inf) -> bool:
        return self.copies[model.id] == 1 and model.waiting_since < before

    def by_use(self, worker: Holdings) -> list[ModelDemand]:
        held = (self._models[id] for id in worker.held)
        return sorted(held, key=lambda m: (self.is_needed(m), self.use(m), m.id))

    def make_room(self, model: ModelDemand, free: Sequence[Holdings]) -> AddCopy | Evict | None:
        """The next step on the worker that loses least, or else has the least work."""
        choices = []
        for worker in free:
            if _may_add(model, worker) and (victims := self._victims(model, worker)) is not None:
                loss = sum(map(self.is_needed, victims)), sum(map(self.use, victims)), len(victims)
                work = sum(self._models[id].work / self.copies[id] for id in worker.held)
                step = Evict(victims[0].id, worker.id) if victims else AddCopy(model.id, worker.id)
                choices.append(((*loss, work, sum(worker.held.values()), worker.id), step))
        return min(choices)[1] if choices else None

    def _victims(self, model: ModelDemand, worker: Holdings) -> list[ModelDemand] | None:
        """None if the room cannot be made."""
        lacking, victims = sum(worker.held.values()) + model.size - self._limit, []
        for other in self.by_use(worker):
            if lacking > 0 and self._may_displace(model, other):
                lacking -= worker.held[other.id]
                victims.append(other)
        return victims if lacking <= 0 else None

    def _may_displace(self, model: ModelDemand, other: ModelDemand) -> bool:
        if not self.copies[model.id]:
            return not self.is_needed(other, before=model.waiting_since + 1e-9)
        return self.use(other) * _CLEAR_GAIN < self.gain(model) and not self.is_needed(other)
