"""The less travelled parts of the protocol and of Triton's extensions."""

import gzip
import json
import math
import re

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tests.conformance.wire import (
    HEADER_LENGTH,
    Answer,
    assert_refused,
    assert_same,
    binary_input,
    client_input,
    encode,
    f32,
    infer,
    infer_path,
    json_input,
    pack_strings,
    wanted,
)

ONE = [json_input("INPUT", "FP32", [1, 2], [1, 2])]
PAIR = [json_input(f"INPUT{i}", "FP32", [1, 4], [i + 1] * 4) for i in (0, 1)]


class TestRequests:
    def test_json_and_binary_tensors_mix_in_any_order(self, http):
        text = pack_strings([b"", "茶".encode()])
        inputs = [
            binary_input("FLAG", "BOOL", [1, 1], 1),
            binary_input("COUNT", "INT64", [1, 1], 8),
            json_input("HALF", "FP16", [1, 2], [[0.5, -2]]),
            binary_input("TEXT", "BYTES", [1, 2], len(text)),
        ]
        outputs = [wanted("TEXT_OUT"), wanted("COUNT_OUT", binary_data=False), wanted("FLAG_OUT")]
        outputs += [wanted("HALF_OUT"), wanted("TEXT_OUT")]
        blob = b"\1" + (2**63 - 1).to_bytes(8, "little") + text
        everything = {"binary_data_output": True}
        answer = Answer(infer(http, "mixed", inputs, blob, outputs=outputs, parameters=everything))
        assert [(name, answer[name]) for name in answer.arrays] == [
            ("TEXT_OUT", [[b"", "茶".encode()]]),
            ("COUNT_OUT", [[2**63 - 1]]),
            ("FLAG_OUT", [[True]]),
            ("HALF_OUT", [[0.5, -2]]),
        ]
        assert answer.binary == {"TEXT_OUT", "FLAG_OUT", "HALF_OUT"}

    def test_a_large_tensor_may_follow_one_of_odd_size(self, http):
        counts = np.arange(100_000).reshape(1, -1)
        inputs = [
            binary_input("FLAG", "BOOL", [1, 1], 1),
            binary_input("COUNT", "INT64", [1, counts.size], counts.nbytes),
            json_input("HALF", "FP16", [1, 0], []),
            json_input("TEXT", "BYTES", [1, 1], ["a"]),
        ]
        answer = Answer(infer(http, "mixed", inputs, b"\1" + counts.tobytes()))
        assert_same(answer.arrays["COUNT_OUT"], counts)

    @pytest.mark.parametrize("binary", [True, False])
    def test_large_tensors_with_nan_come_back_whole(self, client, binary):
        array = np.random.default_rng(0).standard_normal((3, 40_000), np.float32)
        array[1, ::9999] = math.nan, math.inf, -math.inf, -0.0, 1e-45
        outputs = [triton.InferRequestedOutput("OUTPUT", binary)]
        inputs = [client_input("INPUT", array, binary)]
        assert_same(
            client.infer("identity_fp32", inputs, outputs=outputs).as_numpy("OUTPUT"), array
        )

    @pytest.mark.parametrize("binary", [True, False])
    def test_a_dimension_may_be_empty(self, client, binary):
        array = np.zeros((2, 0), "<f4")
        result = client.infer("identity_fp32", [client_input("INPUT", array, binary)])
        assert result.get_output("OUTPUT")["shape"] == [2, 0]

    def test_the_graph_sees_real_text(self, client):
        words = np.array([["café".encode()], ["茶".encode()], [b"milk"]], object)
        result = client.infer("vocabulary", [client_input("WORD", words)])
        assert result.as_numpy("NUMBER").tolist() == [[2], [3], [-1]]

    def test_a_raw_request(self, http):
        response = http.post(
            infer_path("dynamic_length"),
            content=f32([1, 2, 6]).tobytes(),
            headers={HEADER_LENGTH: "0"},
        )
        answer = Answer(response)
        assert (answer["DOUBLED"], answer["MEAN"]) == ([[2, 4, 12]], [[3]])
        assert answer.binary == {"DOUBLED", "MEAN"}
        word = http.post(infer_path("vocabulary"), content="café", headers={HEADER_LENGTH: "0"})
        assert Answer(word)["NUMBER"] == [[2]]

    @pytest.mark.parametrize("coding", ["gzip", "deflate"])
    def test_compression_in_both_directions(self, client, coding):
        array = np.ones((2, 4000), "<f4")
        result = client.infer(
            "identity_fp32",
            [client_input("INPUT", array)],
            request_compression_algorithm=coding,
            response_compression_algorithm=coding,
        )
        assert_same(result.as_numpy("OUTPUT"), array)

    def test_content_type_chunking_query_and_encoded_names_change_nothing(self, http):
        body, _ = encode(ONE, model_name="other", id=None, outputs=None, parameters=None)
        response = http.post(
            "/v2/models/identity%5Ffp32/infer?debug=1",
            content=iter([body[:9], body[9:]]),
            headers={"Content-Type": "application/x-www-form-urlencoded"},
        )
        assert Answer(response)["OUTPUT"] == [[1, 2]]
        assert "id" not in response.json()

    def test_the_header_length_may_cover_the_whole_body(self, http):
        assert Answer(infer(http, "identity_fp32", ONE, b""))["OUTPUT"] == [[1, 2]]

    def test_the_id_is_echoed_exactly_and_sequences_are_ignored(self, http):
        sequence = {"sequence_id": "a", "sequence_start": True}
        answer = Answer(infer(http, "identity_fp32", ONE, id='é "\0" null', parameters=sequence))
        assert answer.json["id"] == 'é "\0" null'

    @pytest.mark.parametrize(("model", "factor"), [("reshaped", 3), ("no_config_vector", 10)])
    def test_clients_see_a_vector_as_a_column(self, http, model, factor):
        answer = Answer(infer(http, model, [json_input("INPUT", "FP32", [2, 1], [1, 2])]))
        assert answer["OUTPUT"] == [[factor], [2 * factor]]
        assert_refused(infer(http, model, [json_input("INPUT", "FP32", [2], [1, 2])]), "INPUT")

    def test_rows_go_through_a_repository_model(self, http):
        rows = [[float(n)] * (1 + n % 2) for n in range(20)]
        reply = http.post("/v1/models/dynamic_length:predict", json={"instances": rows}).json()
        assert reply["predictions"] == [
            {"DOUBLED": [2 * value for value in row], "MEAN": row[:1]} for row in rows
        ]


class TestRefusals:
    @pytest.mark.parametrize("length", ["-1", "abc", "99999", "9" * 5000], ids=lambda t: t[:6])
    def test_bad_header_length(self, http, length):
        assert_refused(infer(http, "identity_fp32", ONE, headers={HEADER_LENGTH: length}))

    def test_surplus_binary_data(self, http):
        inputs = [binary_input("INPUT", "FP32", [1, 1], 4)]
        assert_refused(infer(http, "identity_fp32", inputs, bytes(8)), "4 bytes more")

    def test_shared_memory_is_never_ignored(self, http):
        region = {"shared_memory_region": "r", "shared_memory_byte_size": 8}
        inputs = [{**ONE[0], "parameters": region}]
        assert_refused(infer(http, "identity_fp32", inputs), "shared memory")
        outputs = [wanted("OUTPUT", **region)]
        assert_refused(infer(http, "identity_fp32", ONE, outputs=outputs), "shared memory")

    def test_a_repeated_input_or_no_rows(self, http):
        assert_refused(infer(http, "add_sub", [*PAIR, PAIR[0]]), "twice")
        assert_refused(infer(http, "identity_fp32", [json_input("INPUT", "FP32", [0, 2], [])]))

    def test_strings_cannot_be_classified(self, http):
        inputs = [json_input("INPUT", "BYTES", [1, 1], ["a"])]
        outputs = [wanted("OUTPUT", classification=1)]
        assert_refused(infer(http, "identity_bytes", inputs, outputs=outputs), "OUTPUT")

    @pytest.mark.parametrize(("coding", "status"), [("br", 415), ("gzip", 400)])
    def test_bodies_that_do_not_decompress(self, http, coding, status):
        body = gzip.compress(encode(ONE)[0])[:-9]
        headers = {"Content-Encoding": coding}
        response = http.post(infer_path("identity_fp32"), content=body, headers=headers)
        assert response.status_code == status

    @pytest.mark.parametrize(
        ("method", "path", "status"),
        [
            ("GET", "/v2/nothing", 404),
            ("GET", "/v2/models/add_sub/", 404),
            ("GET", "/v2/models/add_sub/versions/x", 404),
            ("GET", "/v1/models/nothing", 404),
            ("GET", "/v2/models/add_sub/infer", 405),
            ("GET", "/v1/models/add_sub:predict", 405),
            ("POST", "/v2/health/live", 405),
            ("POST", "/v2/repository/index", 400),
            ("POST", "/v1/models/add_sub:predict", 400),
        ],
    )
    def test_every_error_has_the_form_that_kserve_reads(self, http, method, path, status):
        response = http.request(method, path, content=b"[" if method == "POST" else None)
        assert (response.status_code, list(response.json())) == (status, ["error"])
        assert response.headers["Content-Type"] == "application/json"


class TestControl:
    def test_both_spellings_of_the_server_route(self, http):
        assert http.get("/v2").json() == http.get("/v2/").json()

    def test_a_version_in_the_path_narrows_metadata_and_statistics(self, client):
        assert client.get_model_metadata("versioned", "2")["versions"] == ["2"]
        assert client.get_model_metadata("versioned_latest")["versions"] == ["10"]
        assert len(client.get_inference_statistics("versioned")["model_stats"]) == 3

    def test_the_routes_of_kserve_v1(self, http):
        assert http.get("/").json()["status"] == "alive"
        assert http.get("/v1/models/add_sub").json()["ready"] is True
        listing = http.get("/v1/models").json()
        assert listing["models"].count("versioned") == 1
        assert [card["id"] for card in listing["data"]] == listing["models"]

    def test_load_takes_a_config(self, client, reloadable):
        client.load_model(reloadable, config=json.dumps({"max_batch_size": 2}))
        assert client.get_model_config(reloadable)["max_batch_size"] == 2

    def test_a_failed_load_leaves_the_old_model_serving(self, client, http, reloadable):
        with pytest.raises(InferenceServerException, match="400"):
            client.load_model(reloadable, config='{"max_batch_sise": 2}')
        assert Answer(infer(http, reloadable, ONE))["OUTPUT"] == [[7, 14]]

    def test_load_refuses_files_and_unknown_names(self, client, http):
        with pytest.raises(InferenceServerException, match="403"):
            client.load_model("reloadable", config="{}", files={"file:1/model.onnx": b"x"})
        assert_refused(http.post("/v2/repository/models/nothing/load"), "nothing")
        assert http.post("/v2/repository/models/nothing/unload").status_code == 200

    def test_the_document_follows_the_loaded_models(self, client, http, reloadable):
        path = f"/v1/models/{reloadable}:predict"
        assert path in http.get("/openapi.json").json()["paths"]
        client.unload_model(reloadable)
        assert path not in http.get("/openapi.json").json()["paths"]

    def test_every_example_in_the_document_works(self, http):
        tried = set()
        for path, item in http.get("/openapi.json").json()["paths"].items():
            if "post" in item and item["post"]["tags"] == ["Models"]:
                example = item["post"]["requestBody"]["content"]["application/json"]["example"]
                response = http.post(path, json=example)
                assert response.status_code == 200, (path, response.text)
                tried.add(path)
        assert len(tried) == 2 * len(http.get("/v1/models").json()["models"])

    def test_the_docs_page_needs_nothing_from_outside(self, http):
        links = re.findall(r'(?:src|href)="([^"]+)"', http.get("/docs").text)
        assert len(links) == 4
        for link in links:
            assert "//" not in link
            assert len(http.get(link).raise_for_status().content) > 100
