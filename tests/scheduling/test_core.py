import gc
import subprocess
import sys
import tracemalloc

import pytest

from ortserve.app.scheduling.fleet import Placement
from tests.scheduling.rig import Rig, gpu_text, resnet


def test_the_core_imports_no_io_arrays_or_metrics():
    code = "import sys, ortserve.app.scheduling.core; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"asyncio", "numpy", "prometheus_client"} & set(modules)


def test_only_a_queued_request_can_be_cancelled():
    rig = Rig()
    first, second, third = rig.queue(3)
    assert rig.scheduler.cancel(second)
    assert not rig.scheduler.cancel(second)
    [batch] = rig.schedule()
    assert batch.jobs == [first, third]
    assert not rig.scheduler.cancel(first)
    assert (rig.scheduler.queue_depth(0), rig.scheduler.pending(0)) == (0, 2)


def test_keys_leave_nothing_behind():
    rig = Rig()
    tracemalloc.start()
    for key in range(2000):
        rig.queue(key=key)
        rig.drain()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 50_000


def test_a_new_worker_gets_nothing_until_it_is_resumed():
    rig = Rig(workers=0)
    rig.scheduler.add_worker(0)
    rig.scheduler.place(0, 0, [])
    rig.queue()
    assert rig.schedule() == []
    rig.scheduler.resume(0, rig.now)
    assert len(rig.schedule()) == 1


def test_a_lost_worker_gives_back_its_batches_and_forgets_its_models():
    rig = Rig(depth=2, max_rows=2)
    rig.queue(5)
    batches = rig.schedule()
    assert len(batches) == 2
    assert rig.scheduler.remove_worker(0) == batches
    assert rig.scheduler.pending(0) == 1
    rig.scheduler.add_worker(0)
    rig.scheduler.resume(0, rig.now)
    assert rig.schedule() == []


def test_a_removed_model_gives_back_its_queue_and_its_running_batch_still_finishes():
    rig = Rig()
    rig.queue()
    [running] = rig.schedule()
    queued, retried = rig.queue(2), [rig.job()]
    rig.scheduler.retry([retried])
    assert rig.scheduler.remove_model(0) == retried + queued
    rig.finish(running)
    rig.scheduler.retry([running.jobs])
    assert rig.schedule() == []
    assert rig.expired == running.jobs


def test_retries_run_as_given_and_ahead_of_the_lanes():
    rig = Rig()
    a, b, c, d = rig.queue(4)
    rig.drain()
    fresh = rig.queue(2)
    rig.scheduler.retry([[a]])
    rig.scheduler.retry([[b]], last=True)
    rig.scheduler.retry([[c], [d]])
    assert [batch.jobs for batch in rig.drain()] == [[c], [d], [a], [b], fresh]


def test_a_retry_has_its_worker_to_itself():
    rig = Rig(depth=2, max_rows=1)
    rig.queue()
    [running] = rig.schedule()
    suspect = [rig.job()]
    rig.scheduler.retry([suspect])
    rig.queue(5)
    assert rig.schedule() == []
    rig.finish(running)
    assert [batch.jobs for batch in rig.schedule()] == [suspect]
    rig.queue()
    assert rig.schedule() == []


def test_a_retry_can_be_cancelled_and_can_expire():
    rig = Rig()
    cancelled, late, fine = rig.job(), rig.job(timeout=0.1), rig.job()
    rig.scheduler.retry([[cancelled, late, fine]])
    assert rig.scheduler.cancel(cancelled)
    rig.now += 1
    assert [batch.jobs for batch in rig.drain()] == [[fine]]
    assert rig.expired == [late]


def test_a_retry_that_no_worker_can_run_holds_up_no_other_model():
    rig = Rig()
    rig.workers = []
    rig.add_model(1, resnet)
    rig.scheduler.retry([[rig.job(model=1)]])
    rig.queue()
    assert [batch.model for batch in rig.drain()] == [0]


def test_running_out_of_memory_lowers_the_limit_which_recovers_slowly():
    rig = Rig(gpu_text)

    def largest():
        rig.queue(64, length=32)
        return rig.drain()[0]

    rig.scheduler.shrink(largest())
    rows = []
    for _ in range(20):
        rows.append(largest().rows)
        rig.now += 10
    assert rows[:3] == [32] * 3
    assert rows == sorted(rows)
    assert rows[-1] == 64


@pytest.mark.parametrize("held", ["worker", "model"])
def test_a_worker_or_model_that_is_gone_keeps_no_successor_alive(held):
    def placements():
        gc.collect()
        return sum(type(each) is Placement for each in gc.get_objects())

    before, rig = placements(), Rig()
    scheduler = rig.scheduler
    first = {"worker": scheduler._workers, "model": scheduler._models}[held][0]
    steps = [replace_worker, reload_model] if held == "worker" else [reload_model, replace_worker]
    for step in steps * 20:
        step(rig)
    assert first.number == 0
    assert placements() - before == 1


def replace_worker(rig):
    [old], model = rig.workers, max(rig.costs)
    rig.scheduler.remove_worker(old)
    rig.workers = [old + 1]
    rig.scheduler.add_worker(old + 1)
    rig.scheduler.place(model, old + 1, [])


def reload_model(rig):
    old = max(rig.costs)
    rig.add_model(old + 1, resnet)
    rig.scheduler.remove_model(old)
