"""The runner that serves a GPU's batches from buckets, and adds buckets for shapes that recur.

A batch takes its own bucket, or else the buckets that there are for its rows, one after another.
Only a row shape with no bucket at all goes through `run()`.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from ortserve.workers.dropped import drop
from ortserve.workers.faults import DeviceError, LoadError, classify, plain_words
from ortserve.workers.ipc.logs import log
from ortserve.workers.ipc.traits import Timing
from ortserve.workers.runner import BatchItem, Runner, Running
from ortserve.workers.runners.gpu.buckets import NO_GRAPH, Bucket, BucketTable, run_options
from ortserve.workers.runners.gpu.capture import BucketTooLarge, Capturer
from ortserve.workers.runners.gpu.card import Card
from ortserve.workers.runners.gpu.checks import FailedCheck
from ortserve.workers.runners.gpu.late_form import LateForm
from ortserve.workers.runners.gpu.overlap import DEPTH
from ortserve.workers.runners.gpu.reference import forget_most
from ortserve.workers.runners.gpu.shapes import SHORTEST, BatchShape, RowShape, Shapes, step_up
from ortserve.workers.runners.gpu.unbound import UnboundRunner

# A shape earns its bucket with this many batches.
RECURRENCES = 3
# CUDA graphs cannot be given back, and each takes memory of its own.
MOST_BUCKETS = 512
_REMEMBERED = 4096
# How long a lack of memory keeps larger buckets out. Another model may be unloaded meanwhile.
_CRAMPED_SECONDS = 60.0

_Wanted = tuple[RowShape, int]


def path_name(graphs: bool, by_length: bool = False) -> str:
    return "attention by lengths" if by_length else "CUDA graphs" if graphs else "IO binding"


class BoundRunner:
    depth = DEPTH

    def __init__(
        self,
        name: str,
        session: Any,
        shapes: Shapes,
        capturer: Capturer,
        card: Card,
        convolves: bool,
        plainer: Callable[[FailedCheck], Runner],
    ) -> None:
        """`plainer` opens the model anew, without what is to blame."""
        self.session = session
        self.shapes = shapes
        self.capturer = capturer
        self.table = BucketTable()
        self.late_form: LateForm | None = None
        # What its buckets have taken of the device, and the rows x length of the largest.
        self.bytes_held = self._largest = 0
        # A further limit on that, where models share --model-memory.
        self.most_bytes: int | None = None
        # The longest that making one of them took.
        self.slowest_capture = 0.0
        self.successor: Runner | None = None
        self._plainer = plainer
        self._failure: FailedCheck | None = None
        self._name = name
        self.card = card
        # Each shape costs cuDNN's plans, so there are fewer of them.
        self._coarse = convolves
        options = run_options(NO_GRAPH, wait=True)
        self._unbound = UnboundRunner(session, shapes.traits, options, convolves)
        self._routes: dict[BatchShape, tuple[list[Bucket], _Wanted | None]] = {}
        self._demand: Counter[_Wanted] = Counter()
        self._earned: _Wanted | None = None
        self._failed: set[_Wanted] = set()
        self._most_rows: dict[RowShape, int] = {}
        self._cramped_until = 0.0

    @property
    def buckets(self) -> list[tuple[int, int]]:
        return sorted({(b.rows, self.shapes.measure(b.row)) for b in self.table.all()})

    def timing(self, bucket: Bucket) -> Timing:
        return Timing(bucket.rows, self.shapes.measure(bucket.row), bucket.seconds)

    def start(self, items: Sequence[BatchItem]) -> Running:
        if read := self.shapes.read(items):
            batch, extents = read
            buckets, wanted = self._routes.get(batch) or self._route(batch)
            if wanted:
                self._note(wanted)
            if buckets:
                try:
                    return self.capturer.overlap.start(buckets, items, extents)
                except Exception as error:
                    # Either an output is not of the foreseen shape, which `run()` takes in its
                    # stride, or the batch is at fault, and only `run()` says how.
                    fault, text = classify(error)
                    if fault == "device":
                        raise
                    if fault == "internal":
                        self._failure = FailedCheck(text, "buckets")
        return self._unbound.start(items)

    def is_due(self) -> bool:
        if self._cramped_until and monotonic() > self._cramped_until:
            self._cramped_until = 0.0
            self._most_rows.clear()
            self._routes.clear()
        if self._earned and not self._failure:
            # Batches go on while the CPU works out what the bucket must answer.
            return (
                self.card.may_capture() and self.capturer.reference.ask(self._earned[0])[0].done()
            )
        due = self._failure or (self.late_form and self.late_form.is_due(self.table))
        return bool(due) and self.card.may_capture()

    def adapt(self) -> list[Timing]:
        started, wanted, self._earned = monotonic(), self._earned, None
        try:
            if self._failure:
                raise self._failure
            if wanted:
                bucket = self._earn(*wanted)
            else:
                bucket = (
                    self.late_form.step(self.table, self.bytes_held) if self.late_form else None
                )
        except FailedCheck as failure:
            self._give_way(failure)
            return []
        finally:
            forget_most()
            self._routes.clear()
            self.card.charge(started)
        return [self.timing(bucket)] if bucket else []

    def add(self, row: RowShape, rows: int, budget: int) -> Bucket:
        """Raises BucketTooLarge if the model's buckets might then hold more than `budget` bytes."""
        units = rows * self.shapes.measure(row)
        # Memory comes in doublings, so what is held may be twice what the largest bucket needs.
        expected = self.bytes_held * max(1, units / max(1, self._largest) / 2)
        if rows > 1 and units >= self._largest and expected > budget:
            raise BucketTooLarge("the device has too little memory to spare")
        (free, _), started = self.card.api.memory(), monotonic()
        try:
            bucket = self.capturer.capture(self.session, row, rows)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            self._recover(error)
            if classify(error)[0] == "memory":
                raise BucketTooLarge("the device ran out of memory") from error
            raise
        finally:
            self.bytes_held += max(0, free - self.card.api.memory()[0])
        self.slowest_capture = max(self.slowest_capture, monotonic() - started)
        self._largest = max(self._largest, units)
        self.table.put(bucket)
        self._routes.clear()
        return bucket

    def most_rows(self, row: RowShape) -> int:
        traits = self.shapes.traits
        if not traits.independent_rows:
            return 1
        allowed = max(1, traits.max_units // self.shapes.measure(row))
        return min(allowed, self._most_rows.get(row, allowed))

    def set_stopped(self, stopped: bool) -> None:
        """A bucket's run has a fixed cost, so only `run()` need ever be stopped."""
        self._unbound.set_stopped(stopped)

    def close(self) -> None:
        self.capturer.close()
        self.table.clear()
        self._routes.clear()
        self._unbound.close()
        self.session = self.late_form = None

    def _route(self, batch: BatchShape) -> tuple[list[Bucket], _Wanted | None]:
        row, longest = batch.row, self.shapes.longest()
        if batch.extensible and row.length < longest:
            row = row._replace(length=min(longest, step_up(max(SHORTEST, row.length))))
        ideal = row, min(step_up(batch.rows, coarse=self._coarse), self.most_rows(row))
        settled = ideal in self.table or ideal in self._failed or not ideal[1]
        settled = settled or not self.capturer.may_fit(row, 1)
        if len(self._routes) >= _REMEMBERED:
            self._routes.clear()
        full = max(len(self.table), len(self._failed)) >= MOST_BUCKETS
        self._routes[batch] = self.table.cover(batch, ideal), None if settled or full else ideal
        return self._routes[batch]

    def _note(self, wanted: _Wanted) -> None:
        if len(self._demand) >= _REMEMBERED:
            self._demand.clear()
        self._demand[wanted] += 1
        count = self._demand[wanted]
        if count >= RECURRENCES and (not self._earned or count > self._demand[self._earned]):
            self._earned = wanted

    def _earn(self, row: RowShape, rows: int) -> Bucket | None:
        self._demand.pop((row, rows), None)
        free, total = self.card.api.memory()
        try:
            budget = min(total // 4, self.bytes_held + free // 2, self.most_bytes or total)
            return self.add(row, rows, budget)
        except BucketTooLarge as error:
            self._most_rows[row] = step_up(rows, coarse=True) // 2
            self._cramped_until = monotonic() + _CRAMPED_SECONDS
            log.debug("%s: no bucket of %d rows: %s", self._name, rows, error)
        except DeviceError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no common base.
            self._failed.add((row, rows))
            if not isinstance(error, FailedCheck):
                log.info("%s: a shape gets no bucket: %s", self._name, plain_words(error))
            elif error.blame == "bucket":
                drop(self._name, path_name(self.capturer.graphs, row.by_length), str(error))
            else:
                raise
        return None

    def _give_way(self, failure: FailedCheck) -> None:
        # First, since the device may have no room for both.
        self.close()
        try:
            self.successor = self._plainer(failure)
        except LoadError as error:
            raise DeviceError(f"{self._name} cannot be opened in a plainer way: {error}") from error

    def _recover(self, error: Exception) -> None:
        """A capture that fails names CUDA's error, but only a lasting one means a broken device."""
        try:
            self.capturer.overlap.finish_all()
        except RuntimeError as lasting:
            raise DeviceError(classify(lasting)[1]) from error
