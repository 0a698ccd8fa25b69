import math

import pytest

from ortserve.app.scheduling.work import Batch, Job
from ortserve.app.supervision.dispatch.watchdog import Watchdog, patience
from tests.scheduling.rig import Rig


def batch(predicted=0.01, deadline=30.0, timed=True):
    return Batch(0, 1, [Job(1, 0, 1, 1, deadline, None)], 1, 1, predicted, timed)


@pytest.mark.parametrize(
    ("running", "overrun", "second_try", "seconds"),
    [
        (batch(), 0, False, 5),
        (batch(deadline=0.2), 0, False, 5),
        (batch(), 0, True, 15),
        (batch(predicted=4), 0, False, 40),
        (batch(predicted=1), 20, False, 30),
        (batch(deadline=600), 0, False, 100),
        (batch(deadline=math.inf), 0, False, 600),
        (batch(predicted=0, timed=False), 0, False, 30),
    ],
)
def test_patience(running, overrun, second_try, seconds):
    assert patience(running, 0.0, overrun, second_try, running.jobs[0].deadline) == seconds


def test_a_batch_is_timed_from_when_the_one_before_it_returned():
    rig = Rig(depth=2, max_rows=1)
    rig.now = 0.0
    rig.scheduler.resume(0, rig.now)
    rig.queue(2, timeout=30)
    first, second = rig.schedule()
    watchdog = Watchdog(rig.scheduler)
    rig.scheduler.finish(first.id, None, 4.0)
    assert not watchdog.is_overdue(0, 8.9, lambda _: (0, False, 30))
    assert watchdog.is_overdue(0, 9.1, lambda _: (0, False, 30))
    rig.scheduler.finish(second.id, None, 9.2)
    assert not watchdog.is_overdue(0, 100.0, lambda _: (0, False, 30))
