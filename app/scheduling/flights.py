"""The batches that workers hold, by id: when each should be back, and what its time teaches."""

from collections.abc import Mapping
from itertools import count
from math import inf

from ortserve.app.scheduling.fleet import BatchInFlight, Placement, WorkerState
from ortserve.app.scheduling.work import Batch, Job

# A batch that is this far past its prediction is expected to run as long again.
_OVERDUE_SECONDS = 0.25


class Flights:
    def __init__(self, workers: Mapping[int, WorkerState]) -> None:
        self._workers = workers
        self._ids = count(1)
        self._by_id: dict[int, BatchInFlight] = {}
        # No worker is expected to be busy beyond this time.
        self.all_free_at = -inf

    def batch(self, batch_id: int) -> Batch:
        return self._by_id[batch_id].batch

    def oldest(self, worker: int) -> tuple[Batch, float] | None:
        """The batch that a worker is running, and since when it has had the device to itself."""
        host = self._workers.get(worker)
        if not host or not host.flights:
            return None
        return host.flights[0].batch, max(host.flights[0].sent, host.finished_at)

    def expect_busy(self, until: float) -> None:
        self.all_free_at = max(self.all_free_at, until)

    def note_overdue(self, now: float) -> None:
        """Call now and then, so that nothing is admitted behind a batch that does not end."""
        for worker in self._workers.values():
            if worker.flights and now > worker.free_at + _OVERDUE_SECONDS:
                worker.overdue = now - worker.free_at
                self.expect_busy(now + 2 * worker.overdue)

    def send(
        self, placement: Placement, jobs: list[Job], now: float, alone: bool, seconds: float = 0.0
    ) -> Batch:
        """`seconds` stands in for the cost model's prediction."""
        model, worker, costs = placement.model, placement.worker, placement.costs
        rows = weight = length = 0
        for job in jobs:
            rows += job.rows
            weight += job.weight
            if job.length > length:
                length = job.length
        predicted = seconds or costs.typical(weight, length or 1, len(jobs))
        timed = bool(seconds) or costs.curve is not None
        id = next(self._ids)
        batch = Batch(worker.number, model.number, jobs, rows, length, predicted, timed, id)
        worker.free_at = max(worker.free_at, now + worker.trip) + predicted
        self.expect_busy(worker.free_at)
        flight = self._by_id[id] = BatchInFlight(batch, placement, now, weight, alone)
        worker.flights.append(flight)
        model.running += len(jobs)
        model.running_rows += weight
        return batch

    def finish(
        self, batch_id: int, seconds: float | None, now: float, ended: float | None
    ) -> Batch:
        landed = self.remove(batch_id)
        batch, placement, host = landed.batch, landed.placement, landed.placement.worker
        if ended is not None:
            # The way there takes about as long as the way back.
            host.learn_round_trip(2 * (now - ended))
        if seconds is not None:
            host.learn_trip(now - max(landed.sent, host.finished_at) - seconds)
            shape = landed.weight, batch.length or 1, len(batch.jobs)
            if batch.jobs[0].probe:
                placement.costs.apply_probe(*shape, seconds)
            if placement.costs.learn(*shape, seconds, now) or batch.jobs[0].probe:
                placement.model.forget()
        host.finished_at = host.free_at = now
        host.overdue = 0.0
        for flight in host.flights:
            host.free_at += flight.batch.predicted
        self.expect_busy(host.free_at)
        return batch

    def remove(self, batch_id: int) -> BatchInFlight:
        flight = self._by_id.pop(batch_id)
        placement = flight.placement
        placement.worker.flights.remove(flight)
        placement.model.running -= len(flight.batch.jobs)
        placement.model.running_rows -= flight.weight
        return flight
