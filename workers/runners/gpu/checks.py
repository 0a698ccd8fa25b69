"""Batches for one bucket whose answers are known, and the verdict on what the device gives.

Every row of a batch is one of the reference's few. Each batch is shifted by one from the last,
so that a row which is stale, out of place or not waited for differs from the right one.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ortserve.workers.forms.agreement import worst_row_error
from ortserve.workers.ipc.tensors import Array, Tensors
from ortserve.workers.runner import BatchItem
from ortserve.workers.runners.gpu.reference import KnownRow
from ortserve.workers.runners.gpu.shapes import RowShape, Shapes, Unbindable, cut

# Rounding can decide a tie the other way, so this share of whole numbers may differ from the CPU's.
_TIES = 0.5
_MOST_REQUESTS = 7


class FailedCheck(Unbindable):
    """The blame is on one bucket, on all of a session's, or on the form, wrong even by `run()`."""

    def __init__(
        self, text: str, blame: Literal["bucket", "buckets", "form"] = "bucket", error: float = 0.0
    ) -> None:
        super().__init__(text)
        self.blame = blame
        self.error = error


class Tolerances(NamedTuple):
    of_cpu: float
    # An ordinary run on the device rounds as a bucket does, and so shows smaller faults.
    of_run: float


class BucketCheck:
    """Raises FailedCheck, from its constructor too: `run` must agree with the CPU at this shape."""

    def __init__(
        self,
        shapes: Shapes,
        row: RowShape,
        rows: int,
        known: list[KnownRow],
        tolerances: Tolerances,
        run: Callable[[Tensors], Tensors],
    ) -> None:
        self._inputs, self._rows, self._known = shapes.inputs(row), rows, known
        self._merged, self._tolerances = shapes.traits.independent_rows, tolerances
        self._name = f"a bucket of {rows} x {shapes.measure(row)}"
        # Whole, so that these shapes are what cuDNN has planned when the graph is captured.
        runs = [run(self.full(shift)) for shift in range(0, len(known), rows)]
        self.outputs = shapes.outputs(runs[0], row, rows)
        for tensor in self.outputs:
            if any(other[tensor.name].shape != runs[0][tensor.name].shape for other in runs):
                raise Unbindable(f"the shape of output {tensor.name!r} follows the data")
        self._by_cpu = [cut(each.outputs, self.outputs, 0, each.length) for each in known]
        self._by_run = [
            cut(runs[index // rows], self.outputs, index % rows, each.length)
            for index, each in enumerate(known)
        ]
        if error := self._from_the_cpu(self._by_run):
            text = f"for {self._name}, even run() differs from the CPU by {error:.1e}"
            raise FailedCheck(text, "form", error)

    def full(self, shift: int) -> Tensors:
        """One request that fills the bucket."""
        rows = [self._known[(shift + n) % len(self._known)].inputs for n in range(self._rows)]
        if not self._merged:
            return rows[0]
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

    def part_filled(self, shift: int) -> tuple[list[BatchItem], list[tuple[int, int]]]:
        """Requests of one row that leave rows and length to spare, and their extents."""
        count, wanted = max(1, min(self._rows - 1, _MOST_REQUESTS)), [t.name for t in self.outputs]
        rows = [self._known[(shift + n) % len(self._known)] for n in range(count)]
        items = [BatchItem(cut(row.inputs, self._inputs, 0, row.length), wanted) for row in rows]
        return items, [(1, row.length) for row in rows]

    def judge_full(self, shift: int, outputs: Tensors) -> None:
        answers, distinct = list(self._by_run), len(self._known)
        for first in range(min(self._rows, distinct)):
            index, worst = (shift + first) % distinct, {}
            for tensor in self.outputs:
                array = outputs[tensor.name][tensor.place(0, self._rows, self._known[index].length)]
                if self._merged:
                    array = _furthest(array[first::distinct], answers[index][tensor.name])
                worst[tensor.name] = array
            answers[index] = worst
        self._judge(answers, "full")

    def judge_part_filled(self, shift: int, items: Sequence[BatchItem]) -> None:
        distinct = len(self._known)
        for start in range(0, len(items), distinct):
            answers = list(self._by_run)
            for index, item in enumerate(items[start : start + distinct], shift):
                answers[index % distinct] = item.outputs
            self._judge(answers, "part-filled")

    def _judge(self, answers: list[Tensors], how: str) -> None:
        # Answers that equal run()'s have been held to the CPU already.
        pairs = zip(answers, self._by_run, strict=True)
        if all(np.array_equal(got[name], known[name]) for got, known in pairs for name in known):
            return
        if error := self._from_the_cpu(answers):
            raise FailedCheck(f"{self._name}, {how}, differs from the CPU by {error:.1e}")
        if not (from_run := worst_row_error(answers, self._by_run)) <= self._tolerances.of_run:
            raise FailedCheck(f"{self._name}, {how}, differs from run() by {from_run:.1e}")

    def _from_the_cpu(self, answers: list[Tensors]) -> float:
        """The error of an output that is too far from it, or 0."""
        for tensor in self.outputs:
            name = tensor.name
            error = worst_row_error(answers, [{name: each[name]} for each in self._by_cpu])
            if not error <= (_TIES if tensor.dtype.kind in "biu" else self._tolerances.of_cpu):
                return error
        return 0.0


def _furthest(rows: Array, expected: Array) -> Array:
    """Of rows that should all be `expected`, the one that is least so."""
    with np.errstate(all="ignore"):
        if expected.dtype.kind in "biu":
            gaps = (rows != expected).astype(np.float32)
        else:
            gaps = np.subtract(rows, expected, dtype=np.float32)
            gaps[:, ~np.isfinite(expected[0])] = 0
        gaps = gaps.reshape(len(rows), -1)
        # A NaN counts as the largest.
        index = int(np.einsum("ij,ij->i", gaps, gaps).argmax())
    return rows[index : index + 1]
