from math import inf

import pytest

from tests.scheduling.rig import Rig, cpu_text, gpu_text, resnet, tiny


def sizes(batches):
    return [len(batch.jobs) for batch in batches]


def test_a_lone_request_on_an_idle_server_waits_for_nothing():
    rig = Rig()
    jobs = rig.queue(timeout=1)
    [batch] = rig.schedule()
    assert batch.jobs == jobs
    assert batch.predicted == pytest.approx(resnet(1))
    assert rig.scheduler.wake_at() is None


def test_what_arrives_while_the_worker_is_busy_forms_the_next_batch():
    rig = Rig()
    rig.queue()
    [first] = rig.schedule()
    later = rig.queue(5, rows=2)
    assert rig.schedule() == []
    rig.finish(first)
    [second] = rig.schedule()
    assert (second.jobs, second.rows) == (later, 10)


def test_only_equal_keys_share_a_batch():
    rig = Rig()
    a, b, c = rig.queue(key=1), rig.queue(key=2), rig.queue(key=1)
    assert [batch.jobs for batch in rig.drain()] == [a + c, b]


def test_an_unmergeable_model_runs_each_request_alone():
    rig = Rig(mergeable=False)
    rig.queue(3)
    rig.queue(2, rows=0)
    assert sizes(rig.drain()) == [1] * 5


def test_requests_run_in_deadline_order():
    rig = Rig(max_rows=1)
    late, early, middle = (rig.queue(timeout=seconds) for seconds in (3, 1, 2))
    assert [batch.jobs for batch in rig.drain()] == [early, middle, late]


def test_limits_count_rows_and_padded_memory_and_one_request_always_fits():
    rig = Rig(max_rows=8)
    rig.queue(5, rows=3)
    rig.queue(rows=20)
    assert [batch.rows for batch in rig.drain()] == [6, 6, 3, 20]
    rig = Rig(gpu_text, max_units=64)
    rig.queue(length=16)
    rig.queue(5, length=13)
    assert sizes(rig.drain()) == [4, 2]


def test_a_batch_runs_for_at_most_twenty_launches():
    rig = Rig()
    rig.queue(1000)
    assert 0.019 < resnet(rig.schedule()[0].rows) <= 0.020


def test_near_lengths_share_a_batch_and_far_ones_do_not():
    rig = Rig(gpu_text)
    rig.queue(10, length=10)
    rig.queue(10, length=500)
    rig.queue(10, length=20)
    assert [(batch.rows, batch.length) for batch in rig.drain()] == [(20, 20), (10, 500)]


def test_rows_are_not_padded_where_that_costs_more_than_a_launch():
    rig = Rig(cpu_text)
    rig.queue(length=17)
    rig.queue(length=24)
    assert sizes(rig.drain()) == [1, 1]
    rig.queue(length=23)
    rig.queue(length=24)
    assert sizes(rig.drain()) == [2]


def test_the_lane_that_has_waited_longest_goes_next():
    rig = Rig(max_rows=1)
    rig.queue(3, key=1, timeout=1)
    rig.queue(2, key=2, timeout=9)
    assert [batch.jobs[0].key for batch in rig.drain()] == [1, 2, 1, 2, 1]


def test_models_take_turns():
    rig = Rig(max_rows=1)
    rig.add_model(1, resnet, max_rows=1)
    rig.queue(3)
    rig.queue(2, model=1)
    assert [batch.model for batch in rig.drain()] == [0, 1, 0, 1, 0]


def test_a_request_that_would_be_late_alone_expires_without_running():
    rig = Rig()
    doomed, fine = rig.queue(timeout=0.005), rig.queue(timeout=1)
    rig.now += 0.0045
    assert [batch.jobs for batch in rig.drain()] == [fine]
    assert rig.expired == doomed


def test_a_batch_is_not_shrunk_to_save_its_most_urgent_request():
    rig = Rig()
    urgent, others = rig.queue(timeout=0.002), rig.queue(100, timeout=1)
    assert [batch.jobs for batch in rig.drain()] == [others]
    assert rig.expired == urgent


def test_bulk_work_neither_refuses_nor_starves_a_request_with_a_deadline():
    rig = Rig()
    rig.queue(50_000)
    [bulk] = rig.schedule()
    assert rig.offer(timeout=0.05) is None
    rig.finish(bulk)
    rig.finish(*rig.schedule())
    assert sizes(rig.schedule()) == [1]
    assert rig.expired == []


def test_the_parts_of_a_split_request_spread_over_idle_workers():
    rig = Rig(workers=4)
    rig.scheduler.admit([rig.job(rows=16) for _ in range(8)], rig.now, may_refuse=True)
    assert [(b.worker, b.rows) for b in rig.schedule()] == [(w, 32) for w in range(4)]


def test_a_tiny_models_batch_is_not_cut_into_shares():
    rig = Rig(tiny, workers=4, request_seconds=4e-6)
    rig.queue(30, timeout=10)
    assert sizes(rig.schedule()) == [30]


def test_a_neighbour_halves_the_batch_time_only_while_it_has_traffic():
    rig = Rig()
    rig.add_model(1, gpu_text)
    rig.queue(model=1, timeout=0.01)
    rig.drain()
    rig.queue(1000)
    [beside] = rig.schedule()
    rig.finish(beside)
    rig.now += 5
    [alone] = rig.schedule()
    assert 0.004 < beside.predicted <= 0.005
    assert alone.predicted > 0.019


def test_a_slow_worker_leaves_to_a_fast_one_what_it_would_make_late():
    rig = Rig(workers=2)
    rig.scheduler.place(0, 0, [(1, 1, 0.1), (4, 1, 0.2)])
    rig.queue(timeout=0.05)
    assert [batch.worker for batch in rig.schedule()] == [1]
    assert rig.expired == []


def test_a_second_batch_goes_in_flight_once_it_is_as_large_as_the_first():
    rig = Rig(depth=2)
    rig.queue(4)
    assert sizes(rig.schedule()) == [4]
    rig.queue(3)
    assert rig.schedule() == []
    rig.queue()
    assert sizes(rig.schedule()) == [4]
    rig.queue(50)
    assert rig.schedule() == []


@pytest.mark.parametrize(("timeout", "lengths"), [(30, [16, 16, 256]), (0.25, [16, 256, 16])])
def test_lengths_run_in_order_of_arrival_unless_a_deadline_is_in_danger(timeout, lengths):
    rig = Rig(cpu_text, max_rows=2)
    rig.queue(4, length=16, timeout=timeout)
    rig.queue(length=256, timeout=timeout)
    assert [batch.length for batch in rig.drain()] == lengths


@pytest.mark.parametrize(("buckets", "lengths"), [((), [34, 48]), ([(64, 48)], [48])])
def test_close_lengths_stay_apart_unless_a_bucket_would_pad_them_anyway(buckets, lengths):
    rig = Rig(cpu_text, buckets=buckets)
    rig.scheduler.place(0, 0, [(1, 48, 0.02), (4, 48, 0.05)], buckets=buckets)
    rig.queue(8, length=34)
    rig.queue(8, length=48)
    assert [batch.length for batch in rig.drain()] == lengths


@pytest.mark.parametrize("other", [{"model": 1}, {"length": 16}], ids=["model", "live request"])
@pytest.mark.parametrize(("timeout", "turns"), [(600, 1), (inf, 2)])
def test_many_close_lengths_hold_other_work_up_for_few_turns(other, timeout, turns):
    rig = Rig(cpu_text, max_rows=2)
    rig.add_model(1, tiny)
    for length in range(33, 65):
        rig.queue(4, length=length, timeout=timeout)
    [job] = rig.queue(timeout=300, **other)
    # Their lanes are eight, in the classes of 48 and 64.
    assert any(job in batch.jobs for batch in rig.drain()[: turns + 1])


STEPS = [(rows, 1) for rows in (1, 2, 4, 8, 16, 32, 64, 128)]


@pytest.mark.parametrize(("queued", "sent"), [(5, 5), (40, 40), (60, 60), (70, 64), (150, 150)])
def test_a_burst_is_cut_at_a_bucket_only_where_spare_rows_cost_more_than_a_launch(queued, sent):
    rig = Rig(buckets=[(rows, 1) for rows in (4, 8, 32, 48, 64, 128)])
    rig.queue(queued)
    assert sizes(rig.schedule()) == [sent]


def test_a_busy_worker_gets_full_buckets():
    rig = Rig(buckets=STEPS, depth=2, max_rows=80)
    rig.queue(30, rows=8)
    assert [batch.rows for batch in rig.schedule()] == [64, 64]


def test_a_request_larger_than_the_bucket_below_is_not_held_back():
    rig = Rig(buckets=STEPS)
    rig.queue(rows=65)
    rig.queue(rows=2)
    assert [batch.rows for batch in rig.schedule()] == [67]


def test_only_the_buckets_of_a_batchs_own_length_count():
    rig = Rig(gpu_text, buckets=[(16, 32), (256, 32), (16, 512)])
    rig.queue(20, length=400)
    assert sizes(rig.drain()) == [20]
    rig.queue(20, length=30)
    assert sizes(rig.drain()) == [16, 4]


def test_idle_workers_are_served_before_any_gets_a_second_batch():
    rig = Rig(workers=2, depth=2, max_rows=4)
    rig.queue(100)
    assert [batch.worker for batch in rig.schedule()] == [0, 1, 0, 1]


def test_a_delay_holds_a_batch_until_it_is_over():
    rig = Rig(delay=0.05, max_rows=4)
    start = rig.now
    rig.queue()
    rig.now += 0.01
    rig.queue()
    assert rig.schedule() == []
    assert rig.scheduler.wake_at() == start + 0.05
    rig.now = start + 0.05
    assert sizes(rig.schedule()) == [2]
    assert rig.scheduler.wake_at() is None


def test_a_delay_ends_when_the_batch_is_full():
    rig = Rig(workers=2, delay=0.05, max_rows=4)
    rig.queue(key=1)
    rig.queue(5)
    assert sizes(rig.schedule()) == [4]


def test_a_delay_ends_in_time_for_the_deadline():
    rig = Rig(delay=5)
    [job] = rig.queue(timeout=0.1)
    assert rig.schedule() == []
    rig.now = rig.scheduler.wake_at()
    assert sizes(rig.drain()) == [1]
    assert rig.now < job.deadline
