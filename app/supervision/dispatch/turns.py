"""Grants workers their turns of generation, and carries the progress back to the ingresses.

Every sequence that an ingress submits ends exactly once, and never while a worker could still
write to its slot: one that is given up during a turn ends with that turn.
"""

from collections import defaultdict
from collections.abc import Iterable
from math import inf
from time import monotonic
from typing import Any, NamedTuple

from msgspec import Struct

from ortserve.app.metrics.ledger import ModelLedger, WorkerLedger
from ortserve.app.scheduling.core import Scheduler
from ortserve.app.scheduling.sequences import OPENING_SECONDS, Sequence, Sequences
from ortserve.app.scheduling.work import Batch, Job
from ortserve.app.supervision.dispatch.tickets import Client
from ortserve.workers.ipc.messages import (
    DecodeTurn,
    Generate,
    Progress,
    Raised,
    Rejection,
    RejectionKind,
    SequenceRejection,
    Stepped,
)
from ortserve.workers.ipc.pipe import Pipe
from ortserve.workers.ipc.traits import GenerationTraits

# A turn steps for this long. It is the delay of a streamed token, and of other models' batches.
TURN_SECONDS = 0.025
# With no other model to delay. Between turns a worker waits, which costs a quick model a fifth.
LONE_TURN_SECONDS = 0.05
# A model's own overrun is for its batches of tensors. A turn is a few steps.
_OVERRUN_SECONDS = 10.0
_MOST_FAILURES = 3
# Times the encoder's: an opening also fills a row of the cache, whose pages are new.
_FIRST_OPENING = 1.5
_UNLOADED = "the model was unloaded"


class _Ticket(Struct):
    client: Client
    message: Generate
    count: int
    arrived_at: float
    # When it last wrote a token, or arrived.
    written_at: float
    # It was given up during a turn, and ends like this with that turn.
    ending: tuple[RejectionKind, str] | None = None

    def opened_by(self) -> float:
        """A default deadline grows with the text to be written, which excuses no slow prefill."""
        message = self.message
        return message.deadline if message.has_source else min(message.deadline, message.open_by)


class _Model(NamedTuple):
    sequences: Sequences
    traits: GenerationTraits
    ledger: ModelLedger
    max_requests: int | None


class Turn(NamedTuple):
    """The payload of the one job in a turn's batch. Its sequences are given up or blamed singly."""

    load_id: int
    sequences: list[Sequence]
    joined: list[Sequence]

    def is_abandoned(self) -> bool:
        return False

    def is_suspect(self) -> bool:
        return any(each.failures for each in self.joined)

    def awaited_until(self, deadline: float) -> float:
        """Steps are short, but the encoder's run or the prefill of a new sequence may be long."""
        awaited = (each.payload.opened_by() for each in self.joined if not each.payload.ending)
        return max(awaited, default=deadline)

    def overrun(self, of_model: float) -> float:
        return min(of_model, _OVERRUN_SECONDS)


class Turns:
    def __init__(self, core: Scheduler, worker_pipes: dict[int, Pipe[Any]]) -> None:
        self._core = core
        self._worker_pipes = worker_pipes
        self._models: dict[int, _Model] = {}
        # Models with sequences, the one that was served last at the end.
        self.active: dict[int, _Model] = {}
        self._by_worker: dict[int, Turn] = {}

    def add_model(
        self, load_id: int, traits: GenerationTraits, ledger: ModelLedger, max_requests: int | None
    ) -> None:
        sequences = Sequences(traits.rows, _FIRST_OPENING * traits.encoder_seconds)
        self._models[load_id] = _Model(sequences, traits, ledger, max_requests)

    def remove_model(self, load_id: int) -> None:
        if model := self._models.pop(load_id, None):
            for sequence in model.sequences.all():
                self._give_up(sequence, _when_unloaded(sequence.payload), _UNLOADED)

    def queue(self, load_id: int) -> tuple[int, float]:
        """How many sequences wait, and how long a further one would."""
        if (model := self.active.get(load_id)) is None:
            return 0, 0.0
        sequences = model.sequences
        return len(sequences.waiting), sequences.wait(None, len(self._core.workers_of(load_id)))

    def waiting_since(self, load_id: int) -> float:
        sequences = self.active[load_id].sequences.all() if load_id in self.active else ()
        return min((each.payload.arrived_at for each in sequences), default=inf)

    def submit(self, client: Client, message: Generate, outage: str | None, now: float) -> None:
        load_id = message.load_id
        ticket = _Ticket(client, message, message.count, now, now)
        if outage or (model := self._models.get(load_id)) is None:
            kind = "unavailable" if outage else _when_unloaded(ticket)
            client.pipe.send(SequenceRejection(Rejection([message.id], kind, outage or _UNLOADED)))
            return
        sequence = Sequence((client, message.request), message.priority, message.deadline, ticket)
        sequence.prefixes = message.prefixes
        wait = model.sequences.wait(sequence, len(self._core.workers_of(load_id)))
        most = model.max_requests if message.open_by < inf else None
        full = most is not None and model.sequences.queued_ahead(message.priority) >= most
        if full or (wait and now + wait > message.open_by):
            text = "the model's queue is full" if full else ""
            refusal = Rejection([message.id], "refused", text, retry_after=wait)
            client.pipe.send(SequenceRejection(refusal))
            return
        model.sequences.add(sequence)
        client.sequences[message.id] = sequence
        self.active.setdefault(load_id, model)
        self._core.offer_seconds(load_id, 1, 0.0, now)

    def cancel(self, client: Client, ids: Iterable[int]) -> None:
        for sequence in filter(None, map(client.sequences.get, ids)):
            self._give_up(sequence, "cancelled")

    def reject_queued(self, client: Client, text: str) -> None:
        for sequence in [each for each in client.sequences.values() if each.worker is None]:
            self._give_up(sequence, "unavailable", text)

    def decide(self, now: float) -> None:
        """Call it after the batches are sent, so that they and the turns alternate."""
        openable: set[int] = set()
        for load_id, model in list(self.active.items()):
            if not model.sequences:
                del self.active[load_id]
                continue
            workers = self._core.workers_of(load_id)
            # Where the model was evicted, its sequences go on elsewhere.
            for worker in model.sequences.running.keys() - {*workers, *self._by_worker}:
                model.sequences.put_all_back(worker)
            for worker in workers:
                if worker not in self._by_worker and self._grant(load_id, worker, workers, now):
                    self.active[load_id] = self.active.pop(load_id)
            openable.update(workers if model.sequences.waiting else ())
        # Only here, or one model's turns would cost another's opening its place in line.
        for worker in self._worker_pipes.keys() - openable:
            self._core.may_stall(worker, 0.0, now)

    def _grant(self, load_id: int, worker: int, workers: list[int], now: float) -> bool:
        sequences, traits, *_ = self.active[load_id]
        if not self._core.may_reserve(worker):
            return False
        opening = max(sequences.predicted(1), OPENING_SECONDS)
        may_open = sequences.waiting and self._core.may_stall(worker, opening, now)
        joined = sequences.join(worker, workers, now) if may_open else []
        if not (running := list(sequences.running.get(worker, ()))):
            return False
        turn = self._by_worker[worker] = Turn(load_id, running, joined)
        length = LONE_TURN_SECONDS if self._core.models_on(worker) == 1 else TURN_SECONDS
        seconds = sequences.predicted(len(joined)) + length + traits.step_seconds
        # However long its sequences may take, a turn is short.
        job = Job(load_id, 0, len(running), 1, now + seconds, turn)
        batch = self._core.reserve(worker, job, seconds, now)
        described = [(each.key, each.payload.message.descriptor) for each in running]
        self._worker_pipes[worker].send_now(DecodeTurn(batch.id, load_id, described, length))
        return True

    def stepped(self, account: WorkerLedger, stepped: Stepped) -> None:
        now, seconds = monotonic(), stepped.seconds
        batch = self._core.finish(stepped.batch_id, None, now)
        turn = self._by_worker.pop(batch.worker)
        sequences, _, ledger, _ = self.active[turn.load_id]
        sequences.learn(batch.worker, len(turn.joined), stepped.opening, seconds - stepped.opening)
        # A lone sequence keeps a worker busy, yet leaves nearly all of it for others.
        demand = len(sequences) / max(1, len(self._core.workers_of(turn.load_id))) / sequences.rows
        work = stepped.opening + (seconds - stepped.opening) * demand
        self._core.offer_seconds(turn.load_id, 0, work, now)
        account.record_batch(seconds, None)
        ledger.record_batch(batch, seconds, padded=False)
        news: defaultdict[Client, Progress] = defaultdict(lambda: Progress([], seconds))
        for sequence, (count, finished) in zip(turn.sequences, stepped.counts, strict=True):
            ticket: _Ticket = sequence.payload
            if count > ticket.count or finished:
                news[ticket.client].sequences.append((ticket.message.id, count, finished))
            if count > ticket.count:
                ledger.record_tokens(ticket.count, count, now - ticket.written_at)
                ticket.count, ticket.written_at, sequence.failures = count, now, 0
            if finished:
                sequences.finish(sequence, now)
                del ticket.client.sequences[ticket.message.id]
        for client, progress in news.items():
            client.pipe.send_now(progress)
        self._end_abandoned(turn)

    def raised(self, batch: Batch, raised: Raised) -> None:
        if raised.fault == "internal":
            self._fail(batch.worker, "failed", "internal error; the server's log has the cause")
        elif raised.fault == "memory":
            self._fail(batch.worker, "memory", "the request ran the device out of memory")
        else:
            self._fail(batch.worker, "invalid", f"the model rejected the request: {raised.text}")

    def worker_lost(self, worker: int, in_turn: bool, hung: bool) -> None:
        if in_turn:
            verb = "hung" if hung else "crashed"
            self._fail(worker, "failed", f"this request {verb} a worker {_MOST_FAILURES} times")
        elif turn := self._by_worker.pop(worker, None):
            self._end_abandoned(turn)
        for model in self.active.values():
            model.sequences.put_all_back(worker)

    def _fail(self, worker: int, kind: RejectionKind, text: str) -> None:
        """All go on from their tokens. Any that had just joined are the likelier cause."""
        turn = self._by_worker.pop(worker)
        for sequence in turn.joined or turn.sequences:
            sequence.failures += 1
        for sequence in turn.sequences:
            self.active[turn.load_id].sequences.put_back(sequence)
            if sequence.failures >= _MOST_FAILURES:
                self._give_up(sequence, kind, text)
        self._end_abandoned(turn)

    def _end_abandoned(self, turn: Turn) -> None:
        for sequence in turn.sequences:
            ticket: _Ticket = sequence.payload
            if ticket.ending and ticket.message.id in ticket.client.sequences:
                self._give_up(sequence, *ticket.ending)

    def _give_up(self, sequence: Sequence, kind: RejectionKind, text: str = "") -> None:
        ticket: _Ticket = sequence.payload
        turn = None if sequence.worker is None else self._by_worker.get(sequence.worker)
        if turn and sequence in turn.sequences:
            ticket.ending = ticket.ending or (kind, text)
            return
        self.active[ticket.message.load_id].sequences.remove(sequence)
        if kind == "reloading":
            # It may have written its first token since.
            kind = _when_unloaded(ticket)
        del ticket.client.sequences[ticket.message.id]
        ticket.client.pipe.send(SequenceRejection(Rejection([ticket.message.id], kind, text)))


def _when_unloaded(ticket: _Ticket) -> RejectionKind:
    """Only a request that has had nothing yet can be handled again after a reload."""
    return "unavailable" if ticket.count or ticket.message.open_by == inf else "reloading"
