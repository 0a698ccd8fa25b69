"""Triton's own gRPC clients, and messages built by hand, against the conformance repository."""

import asyncio
import queue

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from ortserve.workers.ipc.tensors import DTYPES
from tests import rpc
from tests.conformance.repository import ELEMENT_TYPES
from tests.conformance.wire import f32

A, B = f32([[1, 2, 3, 4]]), f32([[10, 20, 30, 40]])


@pytest.fixture(scope="module")
def channel(repository_server):
    with rpc.channel(repository_server) as opened:
        yield opened


@pytest.fixture
def grpc_client(repository_server):
    with triton.InferenceServerClient(repository_server.grpc_address) as opened:
        yield opened


def inputs(**arrays):
    return [
        triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for name, a in arrays.items()
    ]


def add_sub():
    return rpc.request("add_sub", INPUT0=A, INPUT1=B)


def test_health_and_metadata(grpc_client, channel):
    assert grpc_client.is_server_live() and grpc_client.is_server_ready()
    assert grpc_client.is_model_ready("versioned", "2")
    for name, version in (("nothing", ""), ("versioned", "7"), ("add_sub/config", ""), ("", "")):
        assert not grpc_client.is_model_ready(name, version)
    assert "statistics" in grpc_client.get_server_metadata().extensions
    metadata = grpc_client.get_model_metadata("add_sub")
    assert (metadata.platform, list(metadata.inputs[0].shape)) == ("onnxruntime_onnx", [-1, 4])
    health = health_pb2_grpc.HealthStub(channel)
    serving = health_pb2.HealthCheckResponse.SERVING
    assert health.Check(health_pb2.HealthCheckRequest()).status == serving
    assert next(health.Watch(health_pb2.HealthCheckRequest())).status == serving


def test_every_config_is_that_of_http(grpc_client, http):
    from ortserve.app.formats.triton_schema import as_json

    for row in grpc_client.get_model_repository_index().models:
        if row.state == "READY":
            config = as_json(grpc_client.get_model_config(row.name).config)
            assert config == http.get(f"/v2/models/{row.name}/config").json()


def test_reflection_describes_the_service(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "inference.GRPCInferenceService" in database.get_services()
    file = database.FindFileContainingSymbol("inference.ModelInferRequest")
    assert "ModelStreamInfer" in [method.name for method in file.service[0].method]


def test_inference_with_an_id_a_version_and_chosen_outputs(grpc_client):
    before = grpc_client.get_inference_statistics("add_sub").model_stats[0].inference_count
    wanted = [triton.InferRequestedOutput("OUTPUT1")]
    result = grpc_client.infer(
        "add_sub", inputs(INPUT0=A, INPUT1=B), "1", wanted, "né", compression_algorithm="gzip"
    )
    reply = result.get_response()
    assert (reply.id, reply.model_name, reply.model_version) == ("né", "add_sub", "1")
    assert [output.name for output in reply.outputs] == ["OUTPUT1"]
    assert np.array_equal(result.as_numpy("OUTPUT1"), A - B)
    (after,) = grpc_client.get_inference_statistics("add_sub").model_stats
    assert after.inference_count == before + 1
    assert len(grpc_client.get_inference_statistics().model_stats) > 10


def test_classification_and_reshape(grpc_client):
    wanted = [triton.InferRequestedOutput("SCORES", class_count=1)]
    result = grpc_client.infer("classifier", inputs(INPUT=f32([[0, 0.7, 0.2, 0.1]])), "", wanted)
    assert result.as_numpy("SCORES").tolist() == [[b"0.700000:1:banana"]]
    result = grpc_client.infer("reshaped", inputs(INPUT=f32([[1], [2]])))
    assert result.as_numpy("OUTPUT").tolist() == [[3], [6]]


@pytest.mark.parametrize("datatype", ELEMENT_TYPES)
def test_every_datatype_raw_and_typed(channel, datatype):
    dtype, values = DTYPES[datatype], [0, 1]
    if datatype == "BYTES":
        values = [b"", "茶".encode()]
    elif dtype.kind in "iuf":
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        values = [limits.min, limits.max]
    array = np.array([values], dtype)
    for typed in {False, datatype in rpc.CONTENTS}:
        message = rpc.request(f"identity_{datatype.lower()}", typed, INPUT=array)
        output = rpc.arrays(rpc.stub(channel).ModelInfer(message))["OUTPUT"]
        assert (output.dtype, output.tolist()) == (dtype, array.tolist())


def _changed(change, message=None):
    message = message or add_sub()
    change(message)
    return message


def _int8(change):
    return _changed(change, rpc.request("identity_int8", True, INPUT=np.ones((1, 1), "i1")))


def _shared_memory(tensor):
    tensor.parameters["shared_memory_region"].string_param = "region"


@pytest.mark.parametrize(
    ("message", "text"),
    [
        (b"\xff\xff\xff", "not a valid ModelInferRequest"),
        (add_sub().SerializeToString()[:-3], "not a valid ModelInferRequest"),
        (rpc.request("add_sub", INPUT0=A), "missing input 'INPUT1'"),
        (rpc.request("add_sub", INPUT0=A, INPUT1=B.astype("f8")), "expects datatype FP32"),
        (rpc.request("add_sub", INPUT0=A, INPUT1=B[:, :2]), "expects shape"),
        (rpc.request("vocabulary", WORD=np.array([[b"\xff"]], object)), "not UTF-8"),
        (_changed(lambda m: m.raw_input_contents.pop()), "1 entries, for 2 inputs"),
        (_changed(lambda m: m.inputs[0].shape.__setitem__(0, 1 << 62)), "bytes for the"),
        (_changed(lambda m: m.inputs[0].shape.__setitem__(0, -1)), "actual sizes"),
        (_changed(lambda m: m.inputs[0].contents.fp32_contents.append(1)), "has contents"),
        (_changed(lambda m: setattr(m.inputs[1], "name", "INPUT0")), "given twice"),
        (_changed(lambda m: m.outputs.add(name="nothing")), "unknown output"),
        (_changed(lambda m: _shared_memory(m.inputs[0])), "shared memory"),
        (_changed(lambda m: _shared_memory(m.outputs.add(name="OUTPUT0"))), "shared memory"),
        (_changed(lambda m: setattr(m.parameters["timeout"], "string_param", "1")), "timeout"),
        (_int8(lambda m: m.inputs[0].contents.int_contents.__setitem__(0, 300)), "hold 300"),
        (_int8(lambda m: m.inputs[0].contents.int_contents.append(1)), "expects 1 values"),
        (_int8(lambda m: m.inputs[0].contents.fp32_contents.append(1)), "goes in int_contents"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_an_invalid_argument(channel, message, text):
    code, details = rpc.status_of(channel, "ModelInfer", message)
    assert (code, text in details) == ("INVALID_ARGUMENT", True), details


def test_other_errors_have_their_codes(channel):
    assert rpc.status_of(channel, "ModelInfer", rpc.request("茶" * 9000))[0] == "NOT_FOUND"
    assert rpc.status_of(channel, "ModelInfer", iter([]))[0] == "INVALID_ARGUMENT"
    assert (
        rpc.status_of(channel, "ModelConfig", rpc.pb.ModelConfigRequest(name="x"))[0] == "NOT_FOUND"
    )
    assert rpc.status_of(channel, "SystemSharedMemoryRegister", b"")[0] == "UNIMPLEMENTED"


def test_a_stream_keeps_its_order_and_outlives_an_error(grpc_client):
    results = queue.Queue()
    grpc_client.start_stream(lambda result, error: results.put(result or error))
    for number in range(300):
        model = "nothing" if number == 5 else "add_sub"
        tensors = inputs(INPUT0=A * number, INPUT1=B)
        grpc_client.async_stream_infer(model, tensors, request_id=str(number))
    grpc_client.stop_stream()
    for number in range(300):
        result = results.get_nowait()
        if number == 5:
            assert "unknown model 'nothing'" in result.message()
        else:
            assert result.get_response().id == str(number)
            assert np.array_equal(result.as_numpy("OUTPUT0"), A * number + B)


def test_a_stream_may_ask_for_errors_as_its_status(channel):
    strict = [("triton_grpc_error", "true")]
    message = rpc.request("nothing")
    assert rpc.status_of(channel, "ModelStreamInfer", message)[0] == "OK"
    assert rpc.status_of(channel, "ModelStreamInfer", message, metadata=strict)[0] == "NOT_FOUND"


async def test_the_asyncio_client(repository_server):
    async def requests():
        for number in range(3):
            yield {"model_name": "add_sub", "inputs": inputs(INPUT0=A * number, INPUT1=B)}

    async with triton_aio.InferenceServerClient(repository_server.grpc_address) as client:
        calls = [client.infer("add_sub", inputs(INPUT0=A * n, INPUT1=B)) for n in range(64)]
        results = await asyncio.gather(*calls)
        streamed = [result async for result, _ in client.stream_infer(requests())]
    assert len(streamed) == 3
    for number, result in (*enumerate(results), *enumerate(streamed)):
        assert np.array_equal(result.as_numpy("OUTPUT0"), A * number + B)


def test_unloading_and_loading(grpc_client, reloadable):
    grpc_client.unload_model(reloadable)
    assert not grpc_client.is_model_ready(reloadable)
    grpc_client.load_model(reloadable, config='{"max_batch_size": 3}')
    assert grpc_client.get_model_config(reloadable).config.max_batch_size == 3
    with pytest.raises(InferenceServerException, match="may not carry files") as refusal:
        grpc_client.load_model(reloadable, config="{}", files={"file:1/model.onnx": b"\xff"})
    assert refusal.value.status() == str(grpc.StatusCode.UNAVAILABLE)
