"""gRPC, ensembles and Python models with priorities, versions and models that load on demand."""

import asyncio
import sys

import numpy as np
import pytest
import tritonclient.grpc as triton

from tests import rpc
from tests.graphs import save, scale
from tests.serving import outputs_of, serving, wait_until
from tests.triton.test_instances import PYTHON, X, body, post, write

# Shows the server twice its cores, of which it would make several ingresses.
MORE_CORES = """
import runpy, sys
from ortserve.app.machine import cores, placement
placement.read_cores = lambda: cores.Cores((cores.read_cores().allowed * 4)[:4])
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
QUEUE = PYTHON.replace("max_batch_size: 8", "max_batch_size: 1").replace(
    "dynamic_batching { }",
    "dynamic_batching { priority_levels: 3 default_priority_level: 2 default_queue_policy { %s } }",
)


def chain(*models):
    """An ensemble that passes x through each model in turn."""
    names = ["x", *(f"after {number}" for number in range(len(models) - 1)), "y"]
    steps = ", ".join(
        f"""{{ model_name: "{model}" model_version: -1
        input_map {{ key: "x" value: "{fed}" }} output_map {{ key: "y" value: "{made}" }} }}"""
        for model, fed, made in zip(models, names, names[1:], strict=False)
    )
    return f"""platform: "ensemble" max_batch_size: 8 ensemble_scheduling {{ step [ {steps} ] }}
    input {{ name: "x" data_type: TYPE_FP32 dims: [ 2 ] }}
    output {{ name: "y" data_type: TYPE_FP32 dims: [ 2 ] }}"""


def put(root, name, factor, version=1):
    save(scale(factor, ("batch", 2)), root / name / str(version) / "model.onnx")


@pytest.fixture(scope="module")
def notes(tmp_path_factory):
    return tmp_path_factory.mktemp("notes")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    for name, factor, version in (("split", 2, 1), ("split", 3, 2), ("step", 5, 1)):
        put(root, name, factor, version)
    (root / "split" / "model.yaml").write_text("traffic: {1: 50, 2: 50}")
    write(root, "twice", chain("split", "split"))
    write(root, "inner", chain("step"))
    write(root, "outer", chain("inner"))
    write(root, "ranked", QUEUE % "max_queue_size: 4")
    write(root, "hasty", QUEUE % "default_timeout_microseconds: 200000")
    return root


@pytest.fixture(scope="module")
def server(root, notes):
    flags, prefix = ("--allow-model-control", "--model-memory", "1GiB"), (sys.executable, "-c")
    options = {"env": {"NOTES": str(notes)}, "prefix": (*prefix, MORE_CORES), "grpc": True}
    with serving(root, *flags, **options) as started:
        yield started


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.grpc_address) as opened:
        yield opened


@pytest.fixture
def stub(server):
    with rpc.channel(server) as channel:
        yield rpc.stub(channel)


def factor(stub, model, version="", **options):
    message = rpc.request(model, x=X)
    message.model_version = version
    return rpc.arrays(stub.ModelInfer(message, **options))["y"][0, 0]


def test_a_python_model_has_just_the_instances_that_it_asks_for(server):
    assert "using one HTTP process" in server.log()
    (ingress,) = server.children("app.ingress")
    assert not ingress.children(), "they start on demand"
    assert np.array_equal(outputs_of(post(server, "echo", model="ranked"))["Y"], X)
    assert len(ingress.children()) == 1


async def test_one_request_meets_one_version_from_the_first_load_on(server, stub):
    async with server.async_client() as client:
        tensors = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]}
        asked = (client.post("/v2/models/twice/infer", json=tensors) for _ in range(10))
        assert {outputs_of(reply)["y"][0, 0] for reply in await asyncio.gather(*asked)} == {4, 9}
    assert {factor(stub, "twice") for _ in range(10)} == {4, 9}
    replies = [post(server, "call_twice", model="ranked") for _ in range(10)]
    assert {outputs_of(reply)["Y"][0, 0] for reply in replies} == {4, 9}


def test_grpc_shares_traffic_and_takes_a_version_in_the_message_or_its_metadata(server, stub):
    second = {"metadata": [("x-model-version", "2")]}
    assert {factor(stub, "split") for _ in range(6)} == {2, 3}
    assert {factor(stub, "split", **second) for _ in range(6)} == {3}
    assert {factor(stub, "split", "1") for _ in range(6)} == {2}
    with rpc.channel(server) as channel:
        message, bad = rpc.request("split", x=X), [("x-priority", "high")]
        assert rpc.status_of(channel, "ModelInfer", message, metadata=bad)[0] == "INVALID_ARGUMENT"
        message.model_version = "1"
        assert rpc.status_of(channel, "ModelInfer", message, **second)[0] == "INVALID_ARGUMENT"


def block(stub, notes, model):
    for name in ("blocked", "go"):
        (notes / name).unlink(missing_ok=True)
    running = stub.ModelInfer.future(order(model, "block"))
    wait_until((notes / "blocked").exists)
    return running


def order(model, text):
    return rpc.request(model, X=X, ORDER=np.array([[text]], object))


def test_a_python_model_takes_the_most_urgent_first(server, stub, notes):
    running = block(stub, notes, "ranked")
    # One stream keeps their order of arrival. The last finds four ahead of it.
    messages = [order("ranked", "number") for _ in range(5)]
    for message, priority in zip(messages, (3, 0, 1, 9, 3), strict=True):
        message.parameters["priority"].uint64_param = priority
    calls = stub.ModelStreamInfer(iter(messages))
    counted = 'ortserve_requests_total{model="ranked",outcome="refused"} 1'
    wait_until(lambda: counted in server.http.get("/metrics").text)
    urgent = stub.ModelInfer.future(order("ranked", "number"), metadata=[("x-priority", "1")])
    # It is queued once the default priority has four requests ahead of it.
    probe = {"model": "ranked", "headers": {"X-Deadline-Ms": "50"}}
    wait_until(lambda: post(server, "echo", **probe).status_code == 429)
    (notes / "go").touch()
    running.result()
    *answered, refused = calls
    turns = [rpc.arrays(each.infer_response)["Y"].item() for each in answered]
    assert [*turns, rpc.arrays(urgent.result())["Y"].item()] == [5, 3, 1, 4, 2]
    assert "queue is full" in refused.error_message


def test_the_queues_timeout_counts_the_wait_alone(server, stub, notes):
    running = block(stub, notes, "hasty")
    late = server.http.post("/v2/models/hasty/infer", json=body("echo"))
    assert (late.status_code, "queue timeout of 200 ms" in late.text) == (503, True)
    (notes / "go").touch()
    assert np.array_equal(rpc.arrays(running.result())["Y"], X)


def test_an_ensemble_and_its_steps_are_loaded_and_unloaded_together(root, client, stub):
    def ready():
        return [name for name in ("outer", "inner", "step") if client.is_model_ready(name)]

    assert factor(stub, "outer") == 5
    client.unload_model("step")
    assert ready() == []
    client.load_model("step")
    assert factor(stub, "outer") == 5
    client.unload_model("outer", unload_dependents=True)
    assert ready() == ["inner", "step"], "they were not loaded for its sake"
    client.unload_model("inner")
    client.unload_model("step")
    client.load_model("outer")
    assert factor(stub, "outer") == 5
    put(root, "step", 7)
    client.load_model("inner")
    assert factor(stub, "outer") == 7
    client.unload_model("outer")
    client.unload_model("inner", unload_dependents=True)
    assert ready() == []


def test_an_unknown_model_has_tritons_code_for_each_method(server):
    asked = {
        "ModelStatistics": rpc.pb.ModelStatisticsRequest(name="nothing"),
        "RepositoryModelLoad": rpc.pb.RepositoryModelLoadRequest(model_name="nothing"),
        "RepositoryModelUnload": rpc.pb.RepositoryModelUnloadRequest(model_name="nothing"),
    }
    with rpc.channel(server) as channel:
        codes = [rpc.status_of(channel, *pair)[0] for pair in asked.items()]
    assert codes == ["INVALID_ARGUMENT", "INTERNAL", "OK"]


def test_a_step_waits_for_the_reload_that_a_workers_restart_brings(root, server, stub):
    assert factor(stub, "twice") in (4, 9)
    for version in (1, 2):
        put(root, "split", 10, version)
    server.children("workers")[0].kill()
    assert factor(stub, "twice") == 100
