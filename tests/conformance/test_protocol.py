"""What everyday users of Triton and KServe clients do, and the mistakes they make."""

import asyncio
import json
import time

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from tritonclient.utils import InferenceServerException

from tests.conformance.wire import (
    HEADER_LENGTH,
    NUMPY_TYPES,
    Answer,
    assert_refused,
    assert_same,
    binary_input,
    client_input,
    error_message,
    f32,
    infer,
    infer_path,
    json_input,
    wanted,
)
from tests.serving import wait_until

LEFT = f32([[1, 2, 3, 4]])
RIGHT = f32([[0.5, -1, 10, 4]])
INPUT0 = json_input("INPUT0", "FP32", [1, 4], [1, 2, 3, 4])
INPUT1 = json_input("INPUT1", "FP32", [1, 4], [0.5, -1, 10, 4])
SUM = [[1.5, 1, 13, 8]]
DIFFERENCE = [[0.5, 3, -7, 0]]


def add_sub_inputs(left=LEFT, right=RIGHT, binary=True):
    return [client_input("INPUT0", left, binary), client_input("INPUT1", right, binary)]


def signature(tensors):
    return {tensor["name"]: (tensor["datatype"], tensor["shape"]) for tensor in tensors}


class TestHealthAndMetadata:
    def test_server_is_live_and_ready(self, client):
        assert client.is_server_live()
        assert client.is_server_ready()

    def test_health_bodies_are_what_the_kserve_client_reads(self, http):
        for probe in ("live", "ready"):
            response = http.get(f"/v2/health/{probe}")
            assert response.content
            assert response.json()[probe] is True

    def test_server_metadata_announces_extensions(self, client):
        metadata = client.get_server_metadata()
        assert isinstance(metadata["name"], str) and metadata["name"]
        assert isinstance(metadata["version"], str) and metadata["version"]
        assert set(metadata["extensions"]) >= {
            "binary_tensor_data",
            "classification",
            "model_configuration",
            "model_repository",
            "statistics",
        }

    def test_model_readiness(self, client):
        assert client.is_model_ready("add_sub")
        assert client.is_model_ready("add_sub", "1")
        assert not client.is_model_ready("add_sub", "2")
        assert not client.is_model_ready("no_such_model")

    def test_metadata_includes_the_batch_dimension(self, client):
        metadata = client.get_model_metadata("add_sub")
        assert metadata["name"] == "add_sub"
        assert metadata["versions"] == ["1"]
        assert isinstance(metadata["platform"], str) and metadata["platform"]
        each = ("FP32", [-1, 4])
        assert signature(metadata["inputs"]) == {"INPUT0": each, "INPUT1": each}
        assert signature(metadata["outputs"]) == {"OUTPUT0": each, "OUTPUT1": each}

    def test_config_leaves_the_batch_dimension_out(self, client):
        config = client.get_model_config("add_sub")
        assert config["name"] == "add_sub"
        assert config["max_batch_size"] == 8
        assert [(t["name"], t["data_type"], t["dims"]) for t in config["input"]] == [
            ("INPUT0", "TYPE_FP32", [4]),
            ("INPUT1", "TYPE_FP32", [4]),
        ]
        assert [t["name"] for t in config["output"]] == ["OUTPUT0", "OUTPUT1"]
        assert config["dynamic_batching"]["max_queue_delay_microseconds"] == 2000
        # perf_analyzer treats a model as stateful if this key merely exists.
        assert "sequence_batching" not in config

    def test_non_batching_model_has_no_extra_dimension(self, client):
        metadata = client.get_model_metadata("no_batch")
        assert signature(metadata["inputs"]) == {"INPUT": ("FP32", [-1, 3])}
        assert signature(metadata["outputs"]) == {"OUTPUT": ("FP32", [3, -1])}
        config = client.get_model_config("no_batch")
        assert config["max_batch_size"] == 0
        assert config["input"][0]["dims"] == [-1, 3]

    def test_strings_are_bytes_in_metadata_and_type_string_in_config(self, client):
        assert client.get_model_metadata("identity_bytes")["inputs"][0]["datatype"] == "BYTES"
        assert client.get_model_config("identity_bytes")["input"][0]["data_type"] == "TYPE_STRING"


class TestInference:
    @pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])
    def test_add_sub(self, client, binary):
        outputs = [triton.InferRequestedOutput(n, binary) for n in ("OUTPUT0", "OUTPUT1")]
        result = client.infer("add_sub", add_sub_inputs(binary=binary), outputs=outputs)
        assert_same(result.as_numpy("OUTPUT0"), f32(SUM))
        assert_same(result.as_numpy("OUTPUT1"), f32(DIFFERENCE))
        assert ("data" in result.get_output("OUTPUT0")) is not binary

    def test_json_response_layout(self, http):
        response = infer(http, "add_sub", [INPUT0, INPUT1], id="42")
        assert response.status_code == 200
        assert response.headers["Content-Type"].startswith("application/json")
        body = response.json()
        assert (body["id"], body["model_name"], body["model_version"]) == ("42", "add_sub", "1")
        assert {o["name"]: (o["datatype"], o["shape"], o["data"]) for o in body["outputs"]} == {
            "OUTPUT0": ("FP32", [1, 4], SUM[0]),
            "OUTPUT1": ("FP32", [1, 4], DIFFERENCE[0]),
        }

    def test_binary_response_layout(self, http):
        inputs = [binary_input(name, "FP32", [1, 4], 16) for name in ("INPUT0", "INPUT1")]
        outputs = [wanted("OUTPUT1", binary_data=True)]
        response = infer(http, "add_sub", inputs, LEFT.tobytes() + RIGHT.tobytes(), outputs=outputs)
        assert response.status_code == 200
        assert response.headers["Content-Type"] == "application/octet-stream"
        split = int(response.headers[HEADER_LENGTH])
        (output,) = json.loads(response.content[:split])["outputs"]
        assert output["parameters"]["binary_data_size"] == 16
        assert "data" not in output
        assert response.content[split:] == f32(DIFFERENCE).tobytes()

    def test_full_batch_with_no_outputs_named(self, client):
        left = np.arange(32, dtype="<f4").reshape(8, 4)
        right = left[::-1] * 2
        result = client.infer("add_sub", add_sub_inputs(left, right))
        assert_same(result.as_numpy("OUTPUT0"), left + right)
        assert_same(result.as_numpy("OUTPUT1"), left - right)
        assert "data" not in result.get_output("OUTPUT0"), "binary_data_output was ignored"

    def test_only_the_requested_output_is_returned(self, http):
        answer = Answer(infer(http, "add_sub", [INPUT0, INPUT1], outputs=[wanted("OUTPUT1")]))
        assert list(answer.arrays) == ["OUTPUT1"]
        assert answer["OUTPUT1"] == DIFFERENCE

    @pytest.mark.parametrize(
        ("datatype", "values"),
        [
            pytest.param(datatype, values, id=datatype)
            for datatype, values in {
                "BOOL": [True, False, False, True],
                "UINT8": [0, 1, 128, 255],
                "UINT16": [0, 1, 256, 65535],
                "UINT32": [0, 1, 2**31, 2**32 - 1],
                "UINT64": [0, 1, 2**32, 2**40],
                "INT8": [-128, -1, 0, 127],
                "INT16": [-32768, -1, 0, 32767],
                "INT32": [-(2**31), -1, 0, 2**31 - 1],
                "INT64": [-(2**40), -1, 0, 2**40],
                "FP16": [0.5, -2, 65504, 0.1],
                "FP32": [0.1, -2.5, 3e38, 1e-30],
                "FP64": [0.1, -2.5, 2.0**24 + 1, 1.000000001],  # Only -2.5 survives FP32.
                "BYTES": [b"one", b"two words", b"3", b"four"],
            }.items()
        ],
    )
    def test_datatype_round_trip(self, client, datatype, values):
        array = np.array(values, NUMPY_TYPES[datatype]).reshape(2, 2)
        model = f"identity_{datatype.lower()}"
        result = client.infer(model, [client_input("INPUT", array)])
        assert result.get_output("OUTPUT")["datatype"] == datatype
        assert_same(result.as_numpy("OUTPUT"), array)
        if datatype == "FP16":
            return  # The protocol gives FP16 no JSON form.
        outputs = [triton.InferRequestedOutput("OUTPUT", binary_data=False)]
        result = client.infer(model, [client_input("INPUT", array, binary=False)], outputs=outputs)
        if datatype == "BYTES":
            array = np.array([value.decode() for value in values], "O").reshape(2, 2)
        assert_same(result.as_numpy("OUTPUT"), array)
        if datatype not in ("FP32", "FP64"):
            assert {type(v) for v in result.get_output("OUTPUT")["data"]} == {type(array.item(0))}

    def test_variable_length_input(self, client):
        for length in (1, 4, 64):
            array = np.arange(2 * length, dtype="<f4").reshape(2, length)
            result = client.infer("dynamic_length", [client_input("INPUT", array)])
            assert_same(result.as_numpy("DOUBLED"), array * 2)
            assert_same(result.as_numpy("MEAN"), array.mean(axis=1, keepdims=True))

    def test_non_batching_model_has_no_row_limit(self, client):
        array = np.arange(60, dtype="<f4").reshape(20, 3)
        result = client.infer("no_batch", [client_input("INPUT", array)])
        assert_same(result.as_numpy("OUTPUT"), array.T)

    def test_classification_with_labels(self, client):
        scores = f32([[0.125, 0.5, 0.25, 0], [2, -1, 0, 3]])
        outputs = [triton.InferRequestedOutput("SCORES", class_count=2)]
        result = client.infer("classifier", [client_input("INPUT", scores)], outputs=outputs)
        assert result.get_output("SCORES")["datatype"] == "BYTES"
        rows = [[item.decode().split(":") for item in row] for row in result.as_numpy("SCORES")]
        assert [[(float(s), int(i), label) for s, i, label in row] for row in rows] == [
            [(0.5, 1, "banana"), (0.25, 2, "cherry")],
            [(3, 3, "dragon fruit"), (2, 0, "apple")],
        ]

    def test_scheduling_and_custom_parameters_are_accepted(self, client):
        custom = {"tenant": "blue", "attempt": 2, "debug": True}
        result = client.infer(
            "add_sub", add_sub_inputs(), priority=1, timeout=10_000_000, parameters=custom
        )
        assert_same(result.as_numpy("OUTPUT0"), f32(SUM))

    def test_asyncio_client(self, address):
        async def run():
            async with triton_aio.InferenceServerClient(address) as client:
                assert await client.is_server_ready()
                assert (await client.get_model_metadata("add_sub"))["name"] == "add_sub"
                return await client.infer("add_sub", add_sub_inputs())

        result = asyncio.run(run())
        assert_same(result.as_numpy("OUTPUT0"), f32(SUM))
        assert_same(result.as_numpy("OUTPUT1"), f32(DIFFERENCE))

    def test_simultaneous_requests_share_a_batch(self, client):
        pending = [
            client.async_infer("batch_probe", [client_input("INPUT", f32([[n]]))]) for n in range(4)
        ]
        results = [request.get_result() for request in pending]
        assert [result.as_numpy("OUTPUT").tolist() for result in results] == [
            [[n]] for n in range(4)
        ]
        assert max(result.as_numpy("ROWS").item() for result in results) > 1


class TestRepository:
    def test_each_version_gives_its_own_answer(self, client):
        assert sorted(client.get_model_metadata("versioned")["versions"]) == ["1", "2", "3"]
        for version in (1, 2, 3):
            result = client.infer(
                "versioned", [client_input("INPUT", f32([[1, 10]]))], str(version)
            )
            assert result.get_response()["model_version"] == str(version)
            assert_same(result.as_numpy("OUTPUT"), f32([[version, 10 * version]]))

    def test_highest_version_is_the_default(self, client):
        result = client.infer("versioned", [client_input("INPUT", f32([[1, 10]]))])
        assert result.get_response()["model_version"] == "3"
        assert_same(result.as_numpy("OUTPUT"), f32([[3, 30]]))

    def test_model_without_config_batches_if_it_can(self, client):
        metadata = client.get_model_metadata("no_config")
        assert signature(metadata["inputs"]) == {"INPUT": ("FP32", [-1, 3])}
        config = client.get_model_config("no_config")
        assert config["max_batch_size"] >= 4
        assert config["input"][0]["dims"] == [3]
        array = np.arange(12, dtype="<f4").reshape(4, 3)
        result = client.infer("no_config", [client_input("INPUT", array)])
        assert_same(result.as_numpy("OUTPUT"), array * 10)

    def test_model_without_config_and_with_a_fixed_shape(self, client):
        config = client.get_model_config("no_config_fixed")
        assert (config["max_batch_size"], config["input"][0]["dims"]) == (0, [2, 3])
        array = np.arange(6, dtype="<f4").reshape(2, 3)
        result = client.infer("no_config_fixed", [client_input("INPUT", array)])
        assert_same(result.as_numpy("OUTPUT"), array * 10)

    def test_index_has_one_entry_per_version(self, client):
        index = client.get_model_repository_index()
        entries = [(entry["name"], entry.get("version"), entry.get("state")) for entry in index]
        assert ("add_sub", "1", "READY") in entries
        assert sorted(entry for entry in entries if entry[0] == "versioned") == [
            ("versioned", version, "READY") for version in "123"
        ]

    def test_unload_then_load(self, client, http, reloadable):
        inputs = [json_input("INPUT", "FP32", [1, 2], [1, 2])]
        client.unload_model(reloadable)
        wait_until(lambda: not client.is_model_ready(reloadable))
        error_message(infer(http, reloadable, inputs))
        wait_until(client.is_server_ready)  # Triton reports "not ready" while it unloads.
        assert reloadable in {entry["name"] for entry in client.get_model_repository_index()}
        ready = http.post("/v2/repository/index", json={"ready": True}).json()
        assert reloadable not in {entry["name"] for entry in ready}
        client.load_model(reloadable)
        assert Answer(infer(http, reloadable, inputs))["OUTPUT"] == [[7, 14]]


class TestStatistics:
    def test_every_field_that_perf_analyzer_reads(self, client):
        everything = client.get_inference_statistics()["model_stats"]
        assert {("add_sub", "1"), ("versioned", "2")} <= {
            (entry["name"], entry["version"]) for entry in everything
        }
        (entry,) = client.get_inference_statistics("versioned", "2")["model_stats"]
        assert (entry["name"], entry["version"]) == ("versioned", "2")
        numbers = [entry["inference_count"], entry["execution_count"]]
        for stage in (
            *("success", "fail", "queue", "cache_hit", "cache_miss"),
            *("compute_input", "compute_infer", "compute_output"),
        ):
            numbers += [entry["inference_stats"][stage][unit] for unit in ("count", "ns")]
        assert all(type(number) is int and number >= 0 for number in numbers)

    def test_rows_requests_and_executions_are_counted_apart(self, client):
        def counts():
            (entry,) = client.get_inference_statistics("classifier")["model_stats"]
            requests = entry["inference_stats"]["success"]["count"]
            return np.array([entry["inference_count"], requests, entry["execution_count"]])

        # Counters may trail the response slightly.
        time.sleep(0.1)
        before = counts()
        for rows in (3, 2):
            client.infer("classifier", [client_input("INPUT", np.ones((rows, 4), "<f4"))])
        wait_until(lambda: (counts() - before).tolist() == [5, 2, 2])


def mistake(name, inputs, mentions=None):
    return pytest.param(inputs, mentions, id=name)


class TestMistakes:
    @pytest.mark.parametrize(
        ("inputs", "mentions"),
        [
            mistake(
                "wrong_shape", [INPUT0, {**INPUT1, "shape": [1, 3], "data": [1] * 3}], "INPUT1"
            ),
            mistake("no_batch_dimension", [{**INPUT0, "shape": [4]}, {**INPUT1, "shape": [4]}]),
            mistake("wrong_datatype", [{**INPUT0, "datatype": "INT32"}, INPUT1], "INPUT0"),
            mistake("unknown_datatype", [{**INPUT0, "datatype": "FLOAT"}, INPUT1]),
            mistake("missing_input", [INPUT0], "INPUT1"),
            mistake("misnamed_input", [INPUT0, {**INPUT1, "name": "input1"}]),
            mistake("unequal_batches", [INPUT0, {**INPUT1, "shape": [2, 4], "data": [1] * 8}]),
            mistake(
                "batch_over_the_maximum",
                [{**tensor, "shape": [9, 4], "data": [1] * 36} for tensor in (INPUT0, INPUT1)],
            ),
            mistake("too_few_values", [INPUT0, {**INPUT1, "data": [1] * 3}]),
            mistake("too_many_values", [INPUT0, {**INPUT1, "data": [1] * 5}]),
            mistake("words_as_numbers", [INPUT0, {**INPUT1, "data": ["a"] * 4}]),
        ],
    )
    def test_bad_inputs(self, http, inputs, mentions):
        response = infer(http, "add_sub", inputs)
        assert Answer(infer(http, "add_sub", [INPUT0, INPUT1]))["OUTPUT0"] == SUM
        assert_refused(response, mentions)

    def test_unknown_output(self, http):
        assert_refused(infer(http, "add_sub", [INPUT0, INPUT1], outputs=[wanted("SUM")]), "SUM")

    def test_truncated_binary_data(self, http):
        inputs = [binary_input("INPUT", "FP32", [1, 4], 16)]
        assert_refused(infer(http, "identity_fp32", inputs, bytes(12)))

    def test_binary_size_that_contradicts_the_shape(self, http):
        inputs = [binary_input("INPUT", "FP32", [1, 4], 32)]
        assert_refused(infer(http, "identity_fp32", inputs, np.ones(4, "<f8").tobytes()))

    def test_body_is_not_json(self, http):
        assert_refused(http.post(infer_path("add_sub"), content=b'{"inputs": ['))

    def test_body_has_no_inputs(self, http):
        assert_refused(http.post(infer_path("add_sub"), json={"instances": [[1, 2, 3, 4]]}))

    def test_unknown_model_or_version(self, http):
        for target in ("no_such_model", "add_sub/versions/2"):
            assert_refused(infer(http, target, [INPUT0, INPUT1]))
            for route in ("", "/config", "/stats"):
                assert_refused(http.get(f"/v2/models/{target}{route}"))

    def test_wrong_method_or_route(self, http):
        assert_refused(http.get(infer_path("add_sub")))
        assert_refused(http.post("/v2/models/add_sub/predict", json={"inputs": [INPUT0, INPUT1]}))

    def test_client_raises_with_the_servers_message(self, client):
        with pytest.raises(InferenceServerException) as caught:
            client.infer("no_such_model", add_sub_inputs())
        assert caught.value.status().startswith("4")
        assert "no_such_model" in caught.value.message()

    def test_model_failure_is_reported_and_survived(self, http):
        def look_up(index):
            return infer(http, "gather", [json_input("INDEX", "INT64", [1, 1], [index])])

        # Triton says 500. A 4xx is as defensible, since the data caused it.
        error_message(look_up(5))
        assert Answer(look_up(4))["VALUE"] == [[50]]
