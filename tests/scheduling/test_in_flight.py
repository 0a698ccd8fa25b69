import pytest

from tests.scheduling.rig import Rig, resnet

FULL = resnet(8)


def rig_that_has_learned(round_trip, depth):
    rig = Rig(max_rows=8, depth=depth)
    for _ in range(200):
        rig.queue(8)
        (batch,) = rig.schedule()
        rig.now += FULL + round_trip
        rig.scheduler.finish(batch.id, FULL, rig.now, ended=rig.now - round_trip / 2)
    return rig


@pytest.mark.parametrize(
    ("batches_a_trip", "depth", "held"),
    [(0.01, 1, 1), (0.01, 2, 2), (0.5, 1, 2), (0.5, 2, 2), (1.5, 2, 3), (9, 2, 4)],
)
def test_a_worker_holds_as_many_batches_as_its_round_trip_needs(batches_a_trip, depth, held):
    rig = rig_that_has_learned(batches_a_trip * FULL, depth)
    rig.queue(80)
    assert [batch.rows for batch in rig.schedule()] == [8] * held


def test_a_worker_that_is_late_gets_no_further_batch():
    rig = rig_that_has_learned(FULL, depth=1)
    rig.queue(8)
    assert len(rig.schedule()) == 1
    rig.now += 1
    rig.queue(8)
    assert rig.schedule() == []


def test_batches_may_come_back_in_any_order():
    rig = Rig(max_rows=8, depth=2)
    rig.queue(16)
    first, second = rig.schedule()
    assert rig.scheduler.finish(second.id, FULL, rig.now) is second
    assert rig.scheduler.remove_worker(0) == [first]
