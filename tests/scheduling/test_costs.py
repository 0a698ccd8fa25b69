import random
import statistics

import pytest

from ortserve.app.scheduling.costs import Costs, length_class
from tests.scheduling.rig import Rig, cpu_text, resnet, timings, tiny


def test_length_classes_grow_by_halves_and_thirds_without_end():
    classes = sorted({length_class(length) for length in range(1500)})
    assert classes == [8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536]
    assert all(length_class(size) == size for size in classes)


@pytest.mark.parametrize("shape", [(1, 8), (3, 40), (1, 300), (200, 16), (2, 1024)])
def test_untimed_shapes_follow_a_cost_that_is_superlinear_in_length(shape):
    costs = Costs(timings(cpu_text, (16, 128, 512)), 0.0)
    assert costs.typical(*shape) == pytest.approx(cpu_text(*shape), rel=0.02)


def test_noisy_timings_never_make_a_larger_batch_cheaper():
    costs = Costs([(1, 1, 0.009), (2, 1, 0.001), (4, 1, 0.0), (8, 1, 0.002)], 0.0)
    times = [costs.typical(rows, 1) for rows in range(1, 40)]
    assert times == sorted(times)
    assert times[0] > 0


def test_the_steps_of_shape_buckets_are_learned():
    def stepped(rows, length):
        return resnet(1 << (rows - 1).bit_length())

    costs, draw = Costs(timings(stepped), 0.0), random.Random(0)
    for step in range(2000):
        rows = draw.randint(1, 64)
        costs.learn(rows, 1, rows, stepped(rows, 1), step * 0.003)
    for rows in range(1, 65):
        assert costs.typical(rows, 1) == pytest.approx(stepped(rows, 1), rel=0.1)


def test_the_margin_covers_noise_while_the_prediction_stays_at_the_median():
    costs, draw, ratios, overruns = Costs(timings(resnet), 0.0), random.Random(0), [], 0
    for step in range(2000):
        seconds = resnet(8) * draw.lognormvariate(0, 0.1)
        ratios.append(seconds / costs.typical(8, 1))
        overruns += ratios[-1] > costs.margin
        costs.learn(8, 1, 8, seconds, step * 0.002)
    assert statistics.median(ratios) == pytest.approx(1, abs=0.03)
    assert overruns < 0.05 * len(ratios)


@pytest.mark.parametrize("slowness", [0.1, 0.5, 1.25, 2, 20])
def test_a_change_of_speed_is_followed_within_twenty_batches_for_every_shape(slowness):
    costs, draw = Costs(timings(resnet), 0.0), random.Random(0)
    for step in range(220):
        rows = draw.randint(1, 16)
        costs.learn(rows, 1, rows, resnet(rows) * (slowness if step >= 200 else 1), step * 0.02)
    for rows in (1, 10, 60):
        assert costs.typical(rows, 1) == pytest.approx(resnet(rows) * slowness, rel=0.15)


def test_each_worker_has_its_own_speed():
    rig = Rig(workers=2, max_rows=1)
    for _ in range(30):
        rig.queue(2)
        fast, slow = rig.schedule()
        rig.finish(fast)
        rig.finish(slow, slowness=3)
    assert fast.predicted == pytest.approx(resnet(1), rel=0.05)
    assert slow.predicted == pytest.approx(3 * resnet(1), rel=0.05)


def test_a_batch_that_raised_teaches_nothing():
    rig = Rig()
    for _ in range(5):
        rig.queue()
        [batch] = rig.schedule()
        rig.now += 1
        rig.scheduler.finish(batch.id, None, rig.now)
    assert batch.predicted == pytest.approx(resnet(1))


def test_each_request_adds_its_own_cost_to_a_batch():
    costs = Costs(timings(tiny), 4e-6)
    assert costs.typical(30, 1, 30) - costs.typical(30, 1, 1) == pytest.approx(29 * 4e-6)


def test_a_model_with_no_timings_learns_to_batch_despite_a_cold_start():
    rig = Rig(timed=False)
    rig.queue()
    rig.drain(slowness=100)
    rig.queue(10_000)
    batch = rig.drain()[-2]
    assert batch.rows > 200
    assert batch.predicted == pytest.approx(resnet(batch.rows), rel=0.1)


def test_noise_between_short_rows_is_not_blown_up_to_a_huge_one():
    costs = Costs([(1, 128, 10e-6), (4, 128, 10e-6), (1, 512, 10e-6), (4, 512, 12e-6)], 0)
    assert costs.typical(1, 16_000_000) < 0.1
    costs.learn(1, 16_000_000, 1, 0.03, now=1)
    assert costs.typical(1, 16_000_000) == pytest.approx(0.03)


def test_a_shapes_first_run_changes_no_later_batch():
    def batches_after(first_run):
        rig = Rig(resnet)
        rig.queue(4, timeout=10)
        (batch,) = rig.schedule()
        rig.now += first_run
        rig.scheduler.finish(batch.id, None, rig.now)
        refusals = [rig.offer(timeout=0.2) for _ in range(64)]
        return refusals, [batch.rows for batch in rig.drain()]

    refusals, rows = batches_after(1.4)
    assert (refusals, rows) == batches_after(resnet(4))
    assert not any(refusals) and max(rows) >= 32


def test_a_bucket_that_a_worker_adds_is_filled_from_then_on():
    def first_batch(added):
        rig = Rig(buckets=[(rows, 1) for rows in (4, 8, 128)])
        rig.scheduler.add_buckets(0, 0, [(rows, 1, resnet(rows)) for rows in added])
        rig.queue(66)
        return rig.schedule()[0].rows

    assert first_batch([]) != first_batch([64]) == 64
