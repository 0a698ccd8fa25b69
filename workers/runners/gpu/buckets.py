"""A bucket is one fixed shape of a model, bound to fixed buffers. The table picks a batch's."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import onnxruntime

from ortserve.workers.runner import OutputLayout
from ortserve.workers.runners.gpu.buffers import Buffer
from ortserve.workers.runners.gpu.shapes import BatchShape, RowShape, TensorTemplate

NO_GRAPH = -1


def run_options(graph: int, *, wait: bool) -> Any:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    options.add_run_config_entry("disable_synchronize_execution_providers", str(int(not wait)))
    return options


class Launch(NamedTuple):
    """A graph replays the addresses that it recorded, so its id never gets another binding."""

    inputs: list[Buffer]
    outputs: list[Buffer]
    session: Any
    binding: Any
    options: Any


@dataclass(eq=False)
class Bucket:
    row: RowShape
    rows: int
    outputs: dict[str, TensorTemplate]
    # One for each set of buffers.
    launches: list[Launch]
    graph: bool
    # Warm: a batch with its copies, and its computation alone.
    seconds: float = 0.0
    compute_seconds: float = 0.0
    uses: int = 0
    answer: Any = field(init=False)

    def __post_init__(self) -> None:
        outputs = self.outputs

        @lru_cache(4096)
        def answer(rows: int, length: int, *wanted: str) -> OutputLayout:
            return tuple((n, outputs[n].datatype, outputs[n].shape(rows, length)) for n in wanted)

        self.answer = answer


class BucketTable:
    def __init__(self) -> None:
        self._buckets: dict[tuple[RowShape, int], Bucket] = {}

    def __len__(self) -> int:
        return len(self._buckets)

    def __contains__(self, shape: tuple[RowShape, int]) -> bool:
        return shape in self._buckets

    def all(self) -> list[Bucket]:
        return list(self._buckets.values())

    def put(self, bucket: Bucket) -> None:
        self._buckets[bucket.row, bucket.rows] = bucket

    def clear(self) -> None:
        self._buckets.clear()

    def cover(self, batch: BatchShape, ideal: tuple[RowShape, int]) -> list[Bucket]:
        """Buckets that run the batch one after the other; none if its rows fit no bucket."""
        best = self._buckets.get(ideal)
        if best and best.rows >= batch.rows:
            return [best]
        longest = 2 * ideal[0].length if batch.extensible else batch.row.length
        suitable = [
            bucket
            for bucket in self._buckets.values()
            if bucket.row.dimensions == batch.row.dimensions
            and batch.row.length <= bucket.row.length <= longest
            and (batch.row.by_length or not bucket.row.by_length)
        ]
        chosen: list[Bucket] = []
        left = batch.rows
        while suitable and left > 0:
            quickest = min(suitable, key=lambda b: (-(-left // b.rows) * b.seconds, -b.rows))
            times = max(1, left // quickest.rows)
            chosen += [quickest] * times
            left -= times * quickest.rows
        return chosen
