"""One request's fault, or one process's death, fails no other request."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import onnx
import psutil
import pytest

from tests import host_gpu, traps
from tests.graphs import save, scale
from tests.serving import MINILM, infer_body, serving, wait_until
from tests.traps import assert_right, metric, post, queue_behind_a_frozen_worker, until

PATIENT = {"X-Deadline-Ms": "50000"}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with serving(traps.write_trap(tmp_path_factory.mktemp("faults"))) as server:
        yield server


@pytest.fixture
def server(shared):
    wait_until(shared.is_ready)
    return shared


def restarts(server, reason):
    return metric(server, "ortserve_worker_restarts_total", reason=reason)


async def in_one_batch(server, codes, **options):
    async with server.async_client() as client:
        worker, held, tasks = await queue_behind_a_frozen_worker(server, client, codes, **options)
        worker.resume()
        assert_right(await held, -1)
        return await asyncio.gather(*tasks)


def assert_all_right_but(responses, *culprits):
    for number, response in enumerate(responses):
        if number not in culprits:
            assert_right(response, number)


async def test_only_the_requests_that_raise_get_400(server):
    codes = [traps.RAISE if number in (3, 17) else traps.FINE for number in range(24)]
    responses = await in_one_batch(server, codes)
    assert_all_right_but(responses, 3, 17)
    for culprit in (3, 17):
        assert responses[culprit].status_code == 400
        message = responses[culprit].json()["error"]
        assert "out of data bounds" in message
        assert "/" not in message


async def test_a_batch_that_runs_out_of_memory_is_retried_in_smaller_ones(server):
    assert_all_right_but(await in_one_batch(server, [traps.GREEDY] * 8))
    assert "ran out of memory; the limit is lowered" in server.log()


def test_a_lone_request_that_runs_out_of_memory_is_retried_in_smaller_parts(tmp_path):
    x = np.arange(24, dtype="f4").reshape(6, 4)
    with serving(traps.write_trap(tmp_path)) as server:
        answer = server.infer("trap", x=x, code=np.full((6, 1), traps.GREEDY, "i4"))
    assert answer["y"].tolist() == (3 * x).tolist()


def test_a_request_that_runs_out_of_memory_and_cannot_be_split_gets_413(tmp_path):
    body = infer_body(x=np.ones((2, 4), "f4"), code=np.full((2, 1), traps.GREEDY, "i4"))
    with serving(traps.write_trap(tmp_path, merged=False)) as server:
        response = server.http.post("/v2/models/trap/infer", json=body)
    assert (response.status_code, response.json()) == (
        413,
        {"error": "the request alone ran the device out of memory"},
    )


async def test_a_sticky_cuda_error_restarts_the_worker_and_its_requests_are_retried(tmp_path):
    """ONNX Runtime quotes a failing node's name, which gives a CPU's error the words of CUDA's."""
    folder = traps.write_trap(tmp_path)
    model = onnx.load(folder / "model.onnx")
    (gather,) = [node for node in model.graph.node if node.op_type == "Gather"]
    gather.name = "CUDA failure 700: an illegal memory access was encountered ; GPU=0"
    save(model, folder / "model.onnx")
    broken = host_gpu.environment("broken") | {"ORTSERVE_REHEARSE_GPU": "0"}
    with serving(folder, env=broken) as server:
        codes = [traps.RAISE if number == 2 else traps.FINE for number in range(6)]
        responses = await in_one_batch(server, codes, headers=PATIENT)
        assert_all_right_but(responses, 2)
        assert responses[2].status_code == 500
        await until(server.is_ready)
        # In the batch, then twice alone.
        assert (restarts(server, "device"), restarts(server, "crash")) == (3, 0)
        assert "can no longer use its device: the device failed (CUDA failure 700)" in server.log()


async def test_a_request_that_crashes_a_worker_alone_twice_gets_500(server):
    before = restarts(server, "crash")
    codes = [traps.CRASH if number == 2 else traps.FINE for number in range(6)]
    responses = await in_one_batch(server, codes, headers=PATIENT)
    assert_all_right_but(responses, 2)
    assert responses[2].status_code == 500
    assert responses[2].json() == {"error": "this request alone crashed a worker twice"}
    await until(server.is_ready)
    # Twice alone, and once before that unless the lowered limit had it run alone from the start.
    assert restarts(server, "crash") - before in (2, 3)


async def test_a_request_that_hangs_a_worker_twice_gets_500_and_others_wait(server):
    before = restarts(server, "hang")
    async with server.async_client() as client:
        hanging = asyncio.ensure_future(post(client, 0, traps.HANG))
        await until(lambda: restarts(server, "hang") > before)
        assert_right(await post(client, 1, headers=PATIENT), 1)
        response = await hanging
    assert (response.status_code, response.json()["error"]) == (
        500,
        "this request alone hung a worker twice",
    )


@pytest.mark.parametrize(("blow", "reason"), [("kill", "crash"), ("suspend", "hang")])
async def test_no_request_is_lost_with_the_only_worker(server, blow, reason):
    before, answered, done = restarts(server, reason), [], asyncio.Event()

    async def keep_asking(client, first):
        for number in range(first, 10**6, 16):
            assert_right(await post(client, number, traps.BRIEF), number)
            answered.append(number)
            if done.is_set():
                return

    async with server.async_client() as client, asyncio.TaskGroup() as group:
        for first in range(16):
            group.create_task(keep_asking(client, first))
        await until(lambda: len(answered) > 50)
        getattr(server.children("workers")[0], blow)()
        await until(lambda: restarts(server, reason) == before + 1)
        so_far = len(answered)
        await until(lambda: len(answered) > so_far + 50)
        done.set()


async def test_a_client_that_hangs_up_has_its_queued_work_dropped(server):
    cancelled = metric(server, "ortserve_requests_total", outcome="cancelled")
    rows = metric(server, "ortserve_batch_rows_sum")
    async with server.async_client() as client:
        worker, held, tasks = await queue_behind_a_frozen_worker(server, client, [traps.HANG] * 5)
        for task in tasks:
            task.cancel()
        await until(lambda: metric(server, "ortserve_queue_depth") == 0)
        worker.resume()
        assert_right(await held, -1)
    assert metric(server, "ortserve_requests_total", outcome="cancelled") == cancelled + 5
    assert metric(server, "ortserve_batch_rows_sum") == rows + 1
    assert server.http.get("/status").json()["ingresses"][0]["bytes_held"] == 0


def test_a_deadline_ends_the_request_but_keeps_its_slot_while_a_worker_holds_it(server):
    def held():
        return server.http.get("/status").json()["ingresses"][0]["bytes_held"]

    (worker,) = server.children("workers")
    worker.suspend()
    response = post(server.http, 1, headers={"X-Deadline-Ms": "1500"})
    assert (response.status_code, response.json()) == (
        504,
        {"error": "the deadline of 1500 ms passed; X-Deadline-Ms sets another"},
    )
    assert held() > 0
    worker.resume()
    wait_until(lambda: held() == 0)


async def test_a_dead_ingress_is_replaced_once_its_batches_are_back(server):
    async with server.async_client() as client:
        worker, held, tasks = await queue_behind_a_frozen_worker(server, client, [traps.FINE] * 3)
        (ingress,) = server.children("app.ingress")
        ingress.kill()
        lost = await asyncio.gather(held, *tasks, return_exceptions=True)
        assert all(isinstance(outcome, httpx.TransportError) for outcome in lost)
    async with server.async_client() as client:
        waiting = asyncio.ensure_future(post(client, 9))
        await asyncio.sleep(0.5)
        assert not server.children("app.ingress")
        worker.resume()
        assert_right(await waiting, 9)


def test_workers_that_keep_failing_to_start_fail_readiness_and_say_why(tmp_path):
    model, broken = save(scale(3), tmp_path / "triple.onnx"), tmp_path / "broken"
    (tmp_path / "sitecustomize.py").write_text(
        f"import os\nif os.path.exists({str(broken)!r}):\n    os._exit(7)\n"
    )
    with serving(model, env={"PYTHONPATH": str(tmp_path)}) as server:
        broken.touch()
        server.children("workers")[0].kill()
        wait_until(lambda: "keep failing" in server.http.get("/v2/health/ready").text)
        response = server.http.post("/v2/models/triple/infer", json={})
        assert response.status_code == 503
        assert response.json()["error"].endswith("exited with status 7 while starting")
        assert server.http.get("/v2/health/live").status_code == 200
        broken.unlink()
        wait_until(server.is_ready)

        # With its only model gone, a server is of no use until the file is back.
        model.rename(broken.with_name("away"))
        server.children("workers")[0].kill()
        wait_until(lambda: "no model can be served" in server.http.get("/v2/health/ready").text)
        response = server.http.post("/v2/models/triple/infer", json={})
        assert response.status_code == 503
        assert response.json()["error"].endswith("triple.onnx does not exist")
        broken.with_name("away").rename(model)
        wait_until(server.is_ready)


def test_a_restarted_worker_never_serves_other_weights_than_its_peers(tmp_path):
    model = save(scale(3), tmp_path / "scale.onnx")
    with serving(model, "--workers", 2) as server:
        x, seen = np.ones((20_000, 4), "f4"), []

        def ask(_):
            """Its rows are spread over the workers, so two sets of weights give a mixed answer."""
            return np.unique(server.infer("scale", x=x)["y"]).tolist()

        def has_settled():
            switched = seen[-1:] == [[5]]
            answers = sorted(pool.map(ask, range(4)))
            assert all(answer in ([[5]] if switched else [[3], [5]]) for answer in answers)
            seen.extend(answers)
            return switched and all(
                w["ready"] for w in server.http.get("/status").json()["workers"]
            )

        save(scale(5), model)
        server.children("workers")[0].kill()
        with ThreadPoolExecutor(4) as pool:
            wait_until(has_settled)
        assert server.log().count("scale version 1 is loaded") == 2
        assert np.unique(server.infer("scale", x=x)["y"]).tolist() == [5]


async def test_children_exit_when_the_parent_is_killed_even_in_mid_batch(tmp_path):
    with serving(traps.write_trap(tmp_path)) as server:
        children = psutil.Process(server.process.pid).children()
        assert len(children) == 2
        with contextlib.suppress(httpx.TimeoutException):
            post(server.http, 0, traps.HANG, timeout=0.5)
        server.process.kill()
        wait_until(lambda: all(map(has_ended, children)), 20)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_worker_that_dies_while_another_times_the_model_does_not_stop_the_start():
    with serving(MINILM, "--workers", 2, wait=False) as server:
        in_order = {}

        def second_to_read_the_weights():
            for worker in server.children("workers"):
                if worker.memory_info().rss > 170 << 20:
                    in_order.setdefault(worker.pid, worker)
            return list(in_order.values())[1:]

        wait_until(second_to_read_the_weights, 150)[0].kill()
        wait_until(server.is_ready, 150)
        assert server.http.post("/v1/embeddings", json={"input": "a boat"}).status_code == 200
