import itertools

import pytest

from ortserve.app.scheduling.curve import Curve
from ortserve.workers.ipc.traits import ModelTraits, TensorSpec
from ortserve.workers.study import timing

SPEC = TensorSpec("x", "FP32", ("batch", 4))
TRAITS = ModelTraits(
    inputs=(SPEC,), outputs=(SPEC,), independent_rows=True, example_shapes={"x": (1, 4)}
)


class Clockwork:
    """A runner and its clock. A batch takes 8 ms and 3 ms a row, and one run is interrupted."""

    def __init__(self, interrupted):
        self._now = 0.0
        self._delays = (0.02 * (run == interrupted) for run in itertools.count())

    def start(self, items):
        self._now += 0.008 + 0.003 * len(items[0].inputs["x"]) + next(self._delays)

    def monotonic(self):
        return self._now

    perf_counter = monotonic


@pytest.mark.parametrize("interrupted", range(8))
def test_no_one_interruption_changes_the_launch_cost(monkeypatch, interrupted):
    runner = Clockwork(interrupted)
    monkeypatch.setattr(timing, "time", runner)
    timings = timing.time_batches(runner, TRAITS, None)
    assert Curve((t.rows, t.length, t.seconds) for t in timings).launch == pytest.approx(0.008)
