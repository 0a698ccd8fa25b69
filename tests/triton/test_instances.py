"""What no recorded answer shows: blocking, crashes, kept arrays, batches and the end of a load."""

import asyncio
import shutil

import numpy as np
import pytest

from ortserve.app.catalogue import Catalogue
from ortserve.app.errors import UserError
from tests import rpc
from tests.graphs import save, scale
from tests.serving import infer_body, outputs_of, serving, wait_until
from tests.triton.cases import HERE

X = np.array([[1, 2]], "f4")
INPUTS = """max_batch_size: 8
input [ { name: "X" data_type: TYPE_FP32 dims: [ -1 ] },
        { name: "ORDER" data_type: TYPE_STRING dims: [ 1 ] } ]
"""
PYTHON = INPUTS + 'output { name: "Y" data_type: TYPE_FP32 dims: [ -1 ] } dynamic_batching { }'
STEP = """{{ model_name: "{0}" model_version: -1 output_map {{ key: "Y" value: "{0}" }}
  input_map [ {{ key: "X" value: "X" }}, {{ key: "ORDER" value: "ORDER" }} ] }}"""
BOTH = f"""{INPUTS} platform: "ensemble"
output [ {{ name: "first" data_type: TYPE_FP32 dims: [ -1 ] }},
         {{ name: "second" data_type: TYPE_FP32 dims: [ -1 ] }} ]
ensemble_scheduling {{ step [ {STEP.format("first")}, {STEP.format("second")} ] }}"""
PIPELINE = """async def predict(models, x: list[float]):
    return (await models["first"](X=[x], ORDER=[["through_dlpack"]]))["Y"][0]
"""


def write(root, name, config):
    (root / name / "1").mkdir(parents=True)
    (root / name / "config.pbtxt").write_text(config)
    if "ensemble" not in config:
        shutil.copy(HERE / "trials" / "model.py", root / name / "1")


@pytest.fixture(scope="module")
def notes(tmp_path_factory):
    return tmp_path_factory.mktemp("notes")


@pytest.fixture(scope="module")
def server(tmp_path_factory, notes):
    root = tmp_path_factory.mktemp("repository")
    for name, config in (("first", PYTHON), ("second", PYTHON), ("both", BOTH)):
        write(root, name, config)
    save(scale(3, ("batch", 2)), root / "triple" / "1" / "model.onnx")
    (root / "caller").mkdir()
    (root / "caller" / "pipeline.py").write_text(PIPELINE)
    with serving(root, "--allow-model-control", env={"NOTES": str(notes)}, grpc=True) as started:
        yield started


def body(order, x=X):
    return infer_body(X=x, ORDER=np.array([[order]], object))


def post(server, order, x=X, model="first", **options):
    return server.http.post(f"/v2/models/{model}/infer", json=body(order, x), **options)


def held(server):
    return server.http.get("/status").json()["ingresses"][0]["bytes_held"]


async def test_blocking_code_holds_up_only_its_instance_and_what_waits_is_batched(server, notes):
    async with server.async_client() as client:

        def ask(order, x):
            return asyncio.ensure_future(client.post("/v2/models/first/infer", json=body(order, x)))

        blocked = ask("block", X)
        await asyncio.to_thread(wait_until, (notes / "blocked").exists)
        arrays = [X * number for number in range(10)] + [np.ones((1, 3), "f4")]
        waiting = [ask("echo", x) for x in arrays]
        await asyncio.sleep(1)
        assert np.array_equal(server.infer("triple", x=X)["y"], 3 * X)
        assert np.array_equal(outputs_of(post(server, "echo", model="second"))["Y"], X)
        assert not blocked.done()
        (notes / "go").touch()
        replies = await asyncio.gather(blocked, *waiting)
    for x, reply in zip([X, *arrays], replies, strict=True):
        assert np.array_equal(outputs_of(reply)["Y"], x)
    batches = sorted(reply.json()["parameters"]["batch"] for reply in replies)
    assert batches == [1, 1, 2, 2, *[8] * 8]


def test_independent_steps_run_at_once(server):
    outputs = outputs_of(post(server, "meet", model="both"))
    assert [array.tolist() for array in outputs.values()] == [X.tolist()] * 2


def test_a_step_whose_output_is_not_wanted_does_not_run(server, notes):
    asked = body("echo") | {"outputs": [{"name": "first"}]}
    before = server.http.get("/v2/models/second/stats").json()
    assert list(outputs_of(server.http.post("/v2/models/both/infer", json=asked))) == ["first"]
    assert server.http.get("/v2/models/second/stats").json() == before


def test_a_deadline_reaches_the_code_as_a_cancellation(server, notes):
    reply = post(server, "until_cancelled", model="both", headers={"X-Deadline-Ms": "500"})
    assert reply.status_code == 504
    wait_until((notes / "cancelled").exists)
    assert np.array_equal(outputs_of(post(server, "echo"))["Y"], X)


def test_an_array_that_the_model_keeps_stays_as_it_was(server):
    def send(order, x):
        with rpc.channel(server) as channel:
            message = rpc.request("first", X=x, ORDER=np.array([[order]], object))
            return rpc.arrays(rpc.stub(channel).ModelInfer(message))["Y"]

    large = np.arange(100_000, dtype="f4")[None]
    send("keep", large)
    for number in range(3):
        assert np.array_equal(send("echo", large + number), large + number)
    assert np.array_equal(send("keep", X[:, :1]), large[:, 1:])
    wait_until(lambda: not held(server), 10)


def test_a_crash_fails_its_own_requests_and_the_instance_is_replaced(server):
    reply = post(server, "crash", np.ones((1, 20_000), "f4"))
    assert (reply.status_code, "ended during the request" in reply.text) == (500, True)
    assert np.array_equal(outputs_of(post(server, "echo"))["Y"], X)
    assert "exited with status 3; starting another" in server.log()
    wait_until(lambda: not held(server), 10)


def test_what_is_not_supported_fails_with_its_name_and_a_path_stays_in_the_log(server):
    assert "triton_python_backend_utils.MetricFamily is not supported" in post(server, "count").text
    text = post(server, "reveal").text
    assert "OSError" in text and "secret" not in text
    wait_until(lambda: "/a/secret/path" in server.log())


def test_readiness_of_other_models_and_a_call_from_a_pipeline(server):
    assert outputs_of(post(server, "ask_readiness"))["Y"].tolist() == [[1, 0]]
    reply = server.http.post("/v1/models/caller:predict", json={"instances": [{"x": [1, 2]}]})
    assert reply.json() == {"predictions": [[2, 4]]}


def test_finalize_runs_on_unloading_and_at_shutdown(server, notes):
    assert server.http.post("/v2/repository/models/second/unload").is_success
    wait_until((notes / "finalized second").exists, 15)
    assert post(server, "echo", model="both").status_code == 404
    (instance,) = wait_until(
        lambda: (c := server.children("app.ingress")[0].children())[1:] == [] and c
    )
    assert not (notes / "finalized first").exists()
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert (notes / "finalized first").exists() and not instance.is_running()


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (PYTHON + " sequence_batching { }", "sequence_batching|dynamic_batching"),
        (
            PYTHON + ' parameters { key: "EXECUTION_ENV_PATH" value { string_value: "env.tar" } }',
            "EXECUTION_ENV_PATH is not supported",
        ),
        (INPUTS, "names an output"),
        (PYTHON + ' default_model_filename: "other.py"', "no Python file other.py"),
    ],
)
def test_a_configuration_that_cannot_be_honoured_is_refused(tmp_path, config, named):
    write(tmp_path, "model", config)
    with pytest.raises(UserError, match=named):
        Catalogue([str(tmp_path)]).read("model")
