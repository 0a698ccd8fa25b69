import pytest

from tests.scheduling.rig import Rig, cpu_text, resnet, tiny


def slow_down(rig, slowness, **job):
    for _ in range(10):
        rig.queue(**job)
        rig.drain(slowness=slowness)


def test_a_request_behind_too_long_a_backlog_is_refused_with_the_prediction():
    rig = Rig()
    rig.queue(1000, timeout=1)
    drain = 1000 * 6e-5 / 0.95
    refusal = rig.offer(timeout=0.05)
    assert refusal.retry_after == pytest.approx(drain, rel=0.02)
    assert drain < refusal.wait < 1.15 * drain
    assert not refusal.queue_full
    assert rig.scheduler.predicted_wait(0, rig.now) == pytest.approx(drain, rel=0.02)
    assert rig.scheduler.queue_depth(0) == 1000
    assert rig.offer(timeout=0.08) is None


def test_no_request_is_admitted_with_a_deadline_before_the_earliest_finish():
    rig = Rig(cpu_text)
    rig.queue(20, length=100, timeout=5)
    rig.schedule()
    earliest = rig.offer(length=512, timeout=0.5).earliest_finish
    assert earliest > rig.now + 0.5
    for _ in range(5):
        assert rig.offer(rows=0, length=0, timeout=earliest - rig.now)
        rig.now += 0.1


def test_the_backlog_is_shared_among_the_workers():
    rig = Rig(workers=2)
    rig.queue(1000, timeout=1)
    assert rig.offer(timeout=0.05) is None


def test_another_models_backlog_refuses_nothing():
    rig = Rig()
    rig.add_model(1, resnet)
    rig.queue(5000, timeout=1)
    assert rig.offer(model=1, timeout=0.01) is None


def test_the_parts_of_a_request_are_refused_together():
    rig = Rig()
    parts = [rig.job(rows=100, timeout=0.02) for _ in range(10)]
    assert rig.scheduler.admit(parts, rig.now, may_refuse=True).wait > 0.06
    assert rig.scheduler.pending(0) == 0


def test_a_full_queue_refuses_and_says_so():
    rig = Rig(max_requests=2)
    assert [rig.offer(), rig.offer()] == [None, None]
    assert rig.offer().queue_full
    rig.schedule()
    assert rig.offer() is None


def test_requests_wait_while_every_worker_is_paused():
    rig = Rig()
    rig.scheduler.pause(0)
    assert all(rig.offer(rows=100, timeout=0.5) is None for _ in range(200))
    assert rig.schedule() == []
    rig.scheduler.resume(0, rig.now)
    assert rig.schedule()


def test_a_model_with_no_timings_refuses_nothing_until_it_has_run():
    rig = Rig(timed=False)
    assert rig.offer(timeout=1e-5) is None
    assert [batch.timed for batch in rig.drain()] == [False]
    assert rig.offer(timeout=1e-5).wait >= resnet(1)


def test_the_round_trip_counts_in_the_backlog():
    rig = Rig(tiny, mergeable=False)
    rig.queue(100)
    rig.drain(trip=2e-4)
    rig.now += 1
    rig.queue(100, timeout=1)
    assert rig.scheduler.predicted_wait(0, rig.now) == pytest.approx(100 * 215e-6, rel=0.05)


def test_an_impossible_deadline_is_refused_on_an_idle_server_without_shutting_the_door():
    rig = Rig()
    assert rig.offer(timeout=5e-4).earliest_finish == rig.now


def test_one_stalled_batch_refuses_nothing():
    rig = Rig()
    rig.queue()
    rig.drain(slowness=5000)
    assert rig.offer(timeout=0.002) is None
    assert len(rig.drain()) == 1


@pytest.mark.parametrize("may_refuse", [True, False])
def test_a_slow_spell_does_not_lock_an_idle_server(may_refuse):
    rig = Rig()
    slow_down(rig, 1000)
    served = []
    for _ in range(20):
        rig.scheduler.admit([rig.job(timeout=0.01)], rig.now, may_refuse)
        served.append(len(rig.drain()))
        rig.now += 0.1
    assert served[:10] == [0] * 10
    assert served[11:] == [1] * 9


def test_a_slow_spell_does_not_lock_out_a_model_beside_a_busy_one():
    rig = Rig()
    rig.add_model(1, resnet)
    slow_down(rig, 1000)
    rig.queue(30_000, model=1)
    admitted = []
    while batches := rig.schedule():
        admitted.append(batches[0].model == 0 or rig.offer(timeout=0.1) is None)
        rig.finish(*batches)
    assert not admitted[0]
    assert all(admitted[-20:])


def test_a_running_probe_does_not_shut_the_door():
    rig = Rig()
    slow_down(rig, 1000)
    assert rig.offer(timeout=0.01)
    rig.now += 1
    assert rig.offer(timeout=0.01) is None
    rig.schedule()
    assert rig.offer(timeout=0.01).earliest_finish == rig.now


def test_probes_of_a_server_that_stays_slow_are_rare():
    rig = Rig()
    slow_down(rig, 50)
    served = 0
    for _ in range(500):
        rig.offer(timeout=0.01)
        served += len(rig.drain(slowness=50))
        rig.now += 0.01
    assert 3 <= served <= 5


@pytest.mark.parametrize("load", [0.3, 1, 2])
@pytest.mark.parametrize("unseen", [0, 3])
def test_load_is_the_work_offered_over_capacity_and_decays(load, unseen):
    rig = Rig(workers=2)
    interval = (1 + unseen) * 10 * 6e-5 / 0.95 / 2 / load
    for _ in range(int(3 / interval)):
        rig.offer(rows=10, timeout=0.2)
        rig.scheduler.offer_unseen(0, unseen, rig.now)
        rig.now += interval
    assert rig.scheduler.offered_load(rig.now) == pytest.approx(load, rel=0.05)
    assert rig.scheduler.offered_load(rig.now + 5) == 0


def test_a_tight_deadline_raises_the_price_of_a_request():
    loads = []
    for timeout in (1, 0.004):
        rig = Rig()
        rig.offer(timeout=timeout)
        loads.append(rig.scheduler.offered_load(rig.now))
    assert loads[1] / loads[0] == pytest.approx(resnet(16) / 16 / (6e-5 / 0.95), rel=0.02)


def test_an_open_ended_request_is_refused_only_for_its_wait():
    rig = Rig()

    def offer():
        parts = [rig.job(rows=100, timeout=0.02) for _ in range(10)]
        return rig.scheduler.admit(parts, rig.now, may_refuse=True, open_ended=True)

    assert offer().lengthy
    rig.queue(10, rows=100)
    assert not offer().lengthy
    assert rig.offer(timeout=0.02) is None
