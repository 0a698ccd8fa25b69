"""One model's fault, or one request's, is its own."""

import asyncio
import shutil

import httpx
import pytest

from tests import traps
from tests.graphs import scale
from tests.models.layouts import triton_model, write
from tests.models.test_reloading import factor, is_served, put
from tests.serving import ortserve, serving, wait_until
from tests.supervision.test_replacement import kill
from tests.traps import assert_right, metric, post, until

BROKEN = {
    "corrupt/model.onnx": b"not a model",
    "misspelt/model.onnx": scale(1),
    "misspelt/model.yaml": "max_row: 4",
    "unimportable/pipeline.py": "import no_such_module",
}
REASONS = {"corrupt": "not an ONNX", "misspelt": "max_rows", "unimportable": "no_such_module"}
LEVELS = "max_batch_size: 1 dynamic_batching { priority_levels: 3 default_priority_level: 2 }"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("isolation"), BROKEN)
    write(folder, {"sound/model.onnx": scale(2), "doomed/model.onnx": scale(3)})
    triton_model(folder / "levels", LEVELS)
    traps.write_trap(folder, merged=False)
    return folder


@pytest.fixture(scope="module")
def server(root):
    with serving(root, root / "absent.onnx", root / ".later", "--keep-going") as started:
        yield started


def states(server):
    return {model["name"]: model for model in server.http.get("/status").json()["models"]}


def test_all_broken_models_are_named_at_once_before_any_is_loaded(root):
    done = ortserve("serve", root, "--port", 0, "--workers", 1, "--device", "cpu")
    assert done.returncode == 1
    listed = done.stderr.partition("3 models cannot be loaded")[2]
    assert all(name in listed and reason in listed for name, reason in REASONS.items())
    assert " is loaded" not in done.stderr


def test_keep_going_serves_the_rest_and_takes_up_a_repair(server, root):
    assert factor(server, "sound") == 2
    index = {row["name"]: row for row in server.http.post("/v2/repository/index").json()}
    for name, reason in (REASONS | {"absent": "does not exist"}).items():
        reply = server.http.post(f"/v2/models/{name}/infer", json={})
        assert (reply.status_code, states(server)[name]["state"]) == (503, "failed")
        for text in (reply.json()["error"], states(server)[name]["reason"], index[name]["reason"]):
            assert reason in text and str(root) not in text
    put(root / "misspelt/model.yaml", "max_rows: 4")
    wait_until(lambda: server.http.get("/v2/models/misspelt/ready").is_success)
    assert factor(server, "misspelt") == 1


def test_a_path_that_was_missing_at_the_start_is_served_once_it_is_there(server, root, tmp_path):
    put(root / "absent.onnx", scale(7))
    triton_model(tmp_path / "newcomer", versions=(8,))
    tmp_path.rename(root / ".later")
    wait_until(lambda: is_served(server, "absent") and is_served(server, "newcomer"))
    assert (factor(server, "absent"), factor(server, "newcomer")) == (7, 8)
    assert ".later" not in states(server)


def test_work_that_nobody_waits_for_is_stopped_with_no_restart(server):
    with pytest.raises(httpx.TimeoutException):
        post(server.http, 0, traps.HANG, headers={"X-Deadline-Ms": "3600000"}, timeout=0.5)
    assert factor(server, "sound") == 2
    assert_right(post(server.http, 1), 1)
    assert metric(server, "ortserve_worker_restarts_total") == 0


async def test_urgent_requests_run_first_and_tritons_levels_hold(server):
    async def ask(name, headers=None, **parameters):
        body = traps.trap_body(1, 20_000) | {"parameters": parameters}
        assert_right(await client.post("/v2/models/trap/infer", json=body, headers=headers), 1)
        order.append(name)

    order = []
    async with server.async_client() as client:
        worker, held, _ = await traps.queue_behind_a_frozen_worker(server, client, [])
        asked = [ask("low", priority=11), ask("default"), ask("next", {"X-Priority": "2"})]
        tasks = []
        for each in [*asked, ask("first", priority=1)]:
            tasks.append(asyncio.ensure_future(each))
            await until(lambda: metric(server, "ortserve_queue_depth") == len(tasks))
        worker.resume()
        await asyncio.gather(held, *tasks)
    assert order == ["first", "next", "default", "low"]

    def counts():
        name = "ortserve_priority_requests_total"
        return [metric(server, name, priority=kind) for kind in ("urgent", "low")]

    assert counts() == [2, 1]
    for priority, expected in (("1", [3, 1]), ("2", [3, 1]), ("3", [3, 2]), ("4", [3, 2])):
        options = {"json": {"instances": [[1] * 4]}, "headers": {"X-Priority": priority}}
        assert server.http.post("/v1/models/levels:predict", **options).is_success
        assert counts() == expected
    reply = post(server.http, 1, headers={"X-Priority": "high"})
    assert (reply.status_code, "X-Priority: expected" in reply.text) == (400, True)


async def test_a_request_is_not_blamed_for_workers_that_never_began_it(tmp_path):
    def held():
        return server.http.get("/status").json()["ingresses"][0]["bytes_held"]

    with serving(traps.write_trap(tmp_path), "--workers", 2) as server:
        workers = server.children("workers")
        for worker in workers:
            worker.suspend()
        async with server.async_client() as client:
            asking = asyncio.ensure_future(post(client, 1))
            await until(held)
            # The first has the request, which then passes to the second.
            for count, worker in enumerate(sorted(workers, key=lambda each: each.pid), 1):
                worker.kill()
                await until(lambda n=count: metric(server, "ortserve_worker_restarts_total") == n)
            assert_right(await asking, 1)


def test_a_model_whose_folder_is_gone_fails_alone_when_a_worker_restarts(server, root):
    shutil.rmtree(root / "doomed")
    kill(server.children("workers")[0])
    assert factor(server, "sound") == 2
    wait_until(lambda: states(server)["doomed"]["state"] == "failed")
    reply = server.http.post("/v2/models/doomed/infer", json={})
    assert reply.json() == {"error": "model 'doomed' is unavailable: its files are gone"}
    assert server.is_ready()
    assert "Traceback" not in server.log()
