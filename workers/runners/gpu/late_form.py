"""A form that is too slow to build before readiness: cuDNN's convolution fused with its bias.

Its kernels are compiled for each shape, which takes an H200 about 12 s. A thread does that for the
buckets that traffic uses, on a session of its own, while the worker serves. Each bucket is then
captured again, and replaces the old one if it agrees and is faster.
"""

import threading
from collections.abc import Callable
from typing import Any

from ortserve.workers.dropped import drop
from ortserve.workers.faults import DeviceError, classify, plain_words
from ortserve.workers.forms.table import LEAST_SPEEDUP
from ortserve.workers.ipc.logs import log
from ortserve.workers.runners.gpu.buckets import Bucket, BucketTable
from ortserve.workers.runners.gpu.capture import Capturer
from ortserve.workers.runners.gpu.card import Card
from ortserve.workers.runners.gpu.checks import FailedCheck

# A bucket is worth it once it has run this often.
USES = 200


class LateForm:
    def __init__(
        self, name: str, open_session: Callable[[], Any], capturer: Capturer, card: Card
    ) -> None:
        self._name = name
        self._open_session = open_session
        self._capturer = capturer
        self._card = card
        self._session: Any = None
        self._tried: set[Bucket] = set()
        self._building: Bucket | None = None
        self._error: Exception | None = None
        self._won = self._over = False
        self._asked = 0

    def is_due(self, table: BucketTable) -> bool:
        self._asked += 1
        if self._over or self._building:
            return not self._over
        return self._asked % USES == 0 and self._busiest(table) is not None

    def step(self, table: BucketTable, bytes_held: int) -> Bucket | None:
        """Start the next build, or end the last. Returns a bucket that it has put in the table."""
        old, self._building = self._building, None
        try:
            if old:
                return self._replace(old, table)
            if self._card.api.memory()[0] < 4 * bytes_held:
                raise MemoryError
            self._build(table)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            try:
                self._capturer.overlap.finish_all()
            except RuntimeError as lasting:
                raise DeviceError(classify(lasting)[1]) from error
            if isinstance(error, FailedCheck):
                if error.blame == "buckets":
                    raise
                drop(self._name, "fused bias", str(error))
            self._give_up(plain_words(error))
        return None

    def _busiest(self, table: BucketTable) -> Bucket | None:
        used = [b for b in table.all() if b.uses >= USES and b not in self._tried]
        return max(used, key=lambda bucket: bucket.uses * bucket.compute_seconds, default=None)

    def _build(self, table: BucketTable) -> None:
        if (bucket := self._busiest(table)) is None:
            return
        self._tried.add(bucket)
        session = self._session = self._session or self._open_session()
        (known,) = self._capturer.reference.ask(bucket.row)

        def build() -> None:
            try:
                row = known.result()[0].inputs
                inputs = (
                    {n: a.repeat(bucket.rows, 0) for n, a in row.items()}
                    if bucket.rows > 1
                    else row
                )
                self._capturer.ordinary_run(session, inputs)
            except Exception as error:  # The worker's own thread deals with it.
                self._error = error

        self._building = bucket
        self._card.builder = threading.Thread(target=build, daemon=True)
        self._card.builder.start()

    def _replace(self, old: Bucket, table: BucketTable) -> Bucket | None:
        if self._error:
            raise self._error
        new = self._capturer.capture(self._session, old.row, old.rows)
        speedup = old.compute_seconds / new.compute_seconds
        if speedup < LEAST_SPEEDUP:
            if not self._won:
                self._give_up(f"it runs at {speedup:.2f}x the speed")
            return None
        log.info("%s: %d rows run %.2fx as fast with fused bias", self._name, old.rows, speedup)
        self._won = True
        self._tried.add(new)
        table.put(new)
        return new

    def _give_up(self, reason: str) -> None:
        log.info("%s: no further convolutions are fused with their bias: %s", self._name, reason)
        self._over, self._session, self._error = True, None, None
