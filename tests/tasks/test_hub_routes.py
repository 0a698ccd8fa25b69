"""The routes, limits and files of the tasks that take text or an image. tests/export has the
comparisons with transformers.
"""

import base64
import json
import math

import jsonschema
import numpy as np
import pyarrow.parquet as pq
import pytest
from huggingface_hub import InferenceClient
from PIL import Image

from ortserve.app.errors import UserError
from tests.images.files import saved
from tests.models.layouts import entry, write
from tests.serving import ortserve, serving
from tests.tasks import hub_models

RED, BLUE = (saved(Image.new("RGB", (9, 7), colour)) for colour in ("red", "blue"))
RED_64 = base64.b64encode(RED).decode()
IS_RED = {"label": "red", "score": pytest.approx(1 / (1 + 2 * math.exp(-2)), abs=1e-6)}
ADAM = {"entity_group": "PER", "score": 1.0, "word": "adam", "start": 4, "end": 8}


def sigmoid(logit):
    return pytest.approx(1 / (1 + math.exp(-logit)), abs=1e-6)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("tasks")
    hub_models.counter(root / "mood", "sad", "glad", good=[0, 1], bad=[1, 0])
    hub_models.counter(root / "misfit", "a", "b", "c", good=[0, 1])
    hub_models.counter(root / "ranker", "fit", good=[1], bad=[-1])
    hub_models.names(root / "names")
    hub_models.reader(root / "reader")
    hub_models.masked(root / "masks")
    hub_models.sparse(root / "sparse")
    hub_models.sparse(root / "flatter", activation_function="log1p_relu")
    # transformers would take the last label for the contradiction.
    verdicts = ("ENTAILMENT", "CONTRADICTION", "NEUTRAL")
    hub_models.counter(root / "judge", *verdicts, good=[2, 1, 9], bad=[0, 3, 0])
    hub_models.decoder(root / "vectors")
    hub_models.colours(root / "floats")
    hub_models.colours(root / "bytes", "pixel_bytes: true")
    write(root / "uploads", {"pipeline.py": hub_models.UPLOADS})
    return root


@pytest.fixture(scope="module")
def server(root):
    with serving(root, "--deadline-ms", 150_000) as server:
        yield server


def post(server, path, body=None, **options):
    response = server.http.post(path, json=body, **options)
    assert response.status_code == 200, response.text
    return response.json()


def predict(server, name, rows, **more):
    return post(server, f"/v1/models/{name}:predict", {"instances": rows, **more})["predictions"]


def test_a_row_may_be_a_text_an_object_or_still_tensors(server):
    rows = ["good good", {"text": "bad", "text_pair": "bad bad"}]
    best = [{"label": "glad", "score": sigmoid(2)}, {"label": "sad", "score": sigmoid(3)}]
    assert predict(server, "mood", rows) == best
    assert post(server, "/models/mood", {"inputs": rows}) == [[each] for each in best]
    raw = {"top_k": 1, "function_to_apply": "none"}
    assert predict(server, "mood", rows[:1], parameters=raw) == [[{"label": "glad", "score": 2}]]
    assert predict(server, "mood", [{"input_ids": [4, 5, 5], "attention_mask": [1] * 3}]) == [
        [2, 1]
    ]
    plain = {"content": "good good", "headers": {"Content-Type": "text/plain"}}
    assert post(server, "/models/mood", **plain) == [best[:1]]


def test_spans_point_into_the_text_as_it_was_sent(server):
    simple = {"aggregation_strategy": "simple"}
    assert predict(server, "names", ["😀é \nADAM met", " "], parameters=simple) == [[ADAM], []]
    long = "met " * 40 + "Adam"
    for more in ({}, {"stride": 3}):
        far = predict(server, "names", [long], parameters=simple | more)
        assert far == [[ADAM | {"start": 160, "end": 164}]]
    (answer,) = predict(server, "reader", [{"question": "Who?", "context": long}])
    assert answer == {"score": pytest.approx(1), "start": 160, "end": 164, "answer": "Adam"}


def test_labels_that_the_request_names(server):
    asked = {"candidate_labels": "bad, good", "hypothesis_template": "who {}"}
    expected = [{"label": "good", "score": sigmoid(2)}, {"label": "bad", "score": sigmoid(-2)}]
    # The text gives way, and never the label.
    assert predict(server, "judge", ["met", "met " * 99], parameters=asked) == [expected] * 2
    assert post(server, "/models/judge", {"inputs": "met", "parameters": asked}) == expected
    (apart,) = predict(server, "judge", ["met"], parameters=asked | {"multi_label": True})
    assert [each["score"] for each in apart] == [sigmoid(1), sigmoid(-3)]


def test_long_texts_are_not_refused_for_the_number_of_their_labels(server):
    asked, text = {"candidate_labels": "bad, good", "hypothesis_template": "{}"}, "met " * 300_000
    alone = predict(server, "judge", [text], parameters=asked)
    assert predict(server, "judge", [text] * 7, parameters=asked) == alone * 7


def test_with_no_labels_of_the_requests_a_pair_gets_the_models_own(server):
    pair = {"text": "met", "text_pair": "bad"}
    assert predict(server, "judge", [pair])[0]["label"] == "CONTRADICTION"
    reply = post(server, "/predict", {"model": "judge", "inputs": ["met", "bad"]})
    assert reply[0]["label"] == "CONTRADICTION"


def test_each_mask_gets_its_likeliest_tokens(server):
    score = pytest.approx(math.exp(2) / (math.exp(2) + math.e + 9))
    good = {"score": score, "token": 4, "token_str": "good"}
    one, two = predict(server, "masks", ["Adam met ?", "? met ?"], parameters={"top_k": 1})
    assert one == [good | {"sequence": "adam met good"}]
    assert two == [
        [good | {"sequence": s}] for s in ("[CLS] good met? [SEP]", "[CLS]? met good [SEP]")
    ]
    (among,) = predict(server, "masks", ["?"], parameters={"targets": ["met", "BAD"]})
    assert [each["token_str"] for each in among] == ["bad", "met"]


def test_a_sparse_vector_holds_each_tokens_largest_weight(server, tmp_path):
    weights = np.log1p([2, 1, 3])
    vector = {"indices": [4, 5, 6], "values": pytest.approx(weights)}
    assert predict(server, "sparse", ["ada ? ada", "met"]) == [
        vector,
        {"indices": [], "values": []},
    ]
    assert post(server, "/embed_sparse", {"model": "flatter", "inputs": "ada"}) == [
        [{"index": 6, "value": pytest.approx(np.log1p(weights[2]))}]
    ]
    write(tmp_path, {"in.csv": "text\n? ada\n"})
    assert run_predict(server, "sparse", tmp_path / "in.csv", tmp_path / "out.jsonl") == [vector]
    summed = entry(hub_models.sparse(tmp_path / "summed", pooling_strategy="sum"))
    assert summed.task == "tensors" and "pooling_strategy" in summed.warnings[0]


def test_a_long_text_has_each_entity_once_wherever_its_windows_end(server):
    text = "met Adam " * 30
    (groups,) = predict(server, "names", [text], parameters={"aggregation_strategy": "first"})
    assert groups == [ADAM | {"start": 9 * n + 4, "end": 9 * n + 8} for n in range(30)]
    (tokens,) = predict(server, "names", [text])
    assert [each["index"] for each in tokens] == [3 * n + k for n in range(30) for k in (2, 3)]


def test_an_answer_in_several_windows_scores_its_best_in_one(server):
    context = "met " * 11 + "Adam " + "met " * 20
    asked = {"doc_stride": 11, "align_to_words": False, "max_answer_len": 1}
    (answer,) = predict(server, "reader", [{"question": "?", "context": context}], parameters=asked)
    assert answer == {"score": pytest.approx(1), "start": 44, "end": 47, "answer": "Ada"}


@pytest.mark.parametrize("name", ["floats", "bytes"])
def test_an_image_may_come_in_any_way(server, name):
    kinds = ("image/png", "application/x-www-form-urlencoded", "application/json")
    for headers in ({}, *({"Content-Type": kind} for kind in kinds)):
        assert post(server, f"/models/{name}", content=RED, headers=headers)[0] == IS_RED
    assert post(server, f"/models/{name}", files={"file": RED}, data={"top_k": "1"}) == [IS_RED]
    rows = [RED_64, {"b64": RED_64}, {"image": RED_64}, f"data:image/png;base64,{RED_64}"] * 5
    assert predict(server, name, rows, parameters={"top_k": 1}) == [[IS_RED]] * 20


def test_an_image_model_keeps_its_tensors_unless_told_to_take_bytes(server):
    ones = np.ones((1, 3, 2, 5), np.float32)
    assert server.infer("floats", pixel_values=ones)["logits"].tolist() == [[1, 1, 1]]
    assert predict(server, "floats", ones.tolist()) == [[1, 1, 1]]
    black = np.zeros((1, 4, 4, 3), np.uint8)
    assert server.infer("bytes", pixels=black)["logits"].tolist() == [[-1, -1, -1]]


def test_a_model_that_does_not_suit_its_task_keeps_its_tensors(server, tmp_path):
    assert "config.json has 3 labels, and the output 'logits' has 2" in server.log()
    assert predict(server, "misfit", [{"input_ids": [4], "attention_mask": [1]}]) == [[0, 1]]
    for settings in (
        {"image_processor_type": "OwnImageProcessor"},
        {"do_resize": "yes"},
        {"size": 0},
    ):
        found = entry(hub_models.colours(tmp_path / "recognised", **settings))
        assert found.task == "tensors" and "only its tensors" in found.warnings[0]
        with pytest.raises(UserError, match=r"Own|do_resize must be|sets size"):
            entry(hub_models.colours(tmp_path / "stated", "task: image-classification", **settings))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda folder: hub_models.counter(folder, "a", "b", good=[0, 1]), "tokenizer.json"),
        (hub_models.names, "tokenizer.json"),
        (hub_models.colours, "preprocessor_config.json"),
    ],
)
def test_a_file_that_the_task_lacks_is_named(tmp_path, make, name):
    (make(tmp_path) / name).unlink()
    found = entry(tmp_path)
    assert found.task == "tensors" and f"there is no {name}" in found.warnings[0]


@pytest.mark.parametrize(
    ("name", "body", "status", "message"),
    [
        ("mood", {"text": "good"}, 400, "inputs is missing"),
        ("mood", {"inputs": 3}, 400, "inputs: Expected"),
        ("mood", {"inputs": ["good", {"txet": "a"}]}, 400, "input 1: 'txet' is no field"),
        ("mood", {"inputs": "a", "parameters": {"top_k": 0}}, 400, "parameters.top_k"),
        ("mood", {"inputs": "a", "return_all_scores": True}, 400, "'return_all_scores' is not"),
        ("mood", {"inputs": "a " * 20, "parameters": {"truncation": False}}, 400, "22 tokens"),
        ("mood", {"inputs": ["a"] * 2049}, 400, "may have 2048"),
        ("names", {"inputs": "a", "parameters": {"stride": 14}}, 400, "below the 14 tokens"),
        ("names", {"inputs": "a " * 2000, "parameters": {"stride": 13}}, 413, "lower stride"),
        ("names", {"inputs": "a" * 1_000_001}, 413, "limit is 1000000"),
        ("reader", {"inputs": {"question": "Who?"}}, 400, "context is missing"),
        ("reader", {"inputs": {"question": "Who?", "context": " "}}, 400, "context is empty"),
        ("reader", {"inputs": {"question": "? " * 9, "context": "a " * 9}}, 400, "doc_stride"),
        ("masks", {"inputs": ["?", "ada"]}, 400, "input 1: the text holds no ?"),
        ("masks", {"inputs": "met " * 20 + "?"}, 400, "more than the 16 tokens"),
        ("masks", {"inputs": "?", "parameters": {"targets": "adam"}}, 400, "no single token"),
        ("masks", {"inputs": "? ?", "parameters": {"top_k": 501}}, 400, "more than 1000"),
        ("judge", {"inputs": "a", "multi_label": True}, 400, "candidate_labels is missing"),
        ("judge", {"inputs": "a", "candidate_labels": []}, 400, "1 to 1024 labels"),
        ("judge", {"inputs": "a", "candidate_labels": "a,a"}, 400, "twice"),
        ("judge", {"inputs": "a", "candidate_labels": ["a " * 9]}, 400, "may have 8"),
        (
            "judge",
            {"inputs": "a", "candidate_labels": "a", "hypothesis_template": "{0}"},
            400,
            "{}",
        ),
        ("bytes", {"inputs": "cat.jpg"}, 400, "not base64"),
        ("bytes", {"inputs": "https://example.invalid/cat.jpg"}, 400, "fetches no URL"),
        ("bytes", {"inputs": [RED_64, "AAAA", "AAAA"]}, 400, "input 1: the image file is none of"),
        ("misfit", {"inputs": "good"}, 400, "/v1/models/misfit:predict"),
        ("absent", {"inputs": "good"}, 404, "absent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_request_is_explained(server, name, body, status, message):
    response = server.http.post(f"/models/{name}", json=body)
    assert (response.status_code, message in response.json()["error"]) == (status, True), (
        response.text
    )


def test_the_routes_of_text_embeddings_inference_and_cohere(server):
    vectors = post(server, "/embed", {"inputs": ["good bad", "good", "bad " * 3]})
    np.testing.assert_allclose(vectors, [[0.6, 0.8], [1, 0], [0, 1]], atol=1e-6)
    ranks = post(server, "/rerank", {"query": "?", "texts": ["bad", "good"], "return_text": True})
    assert ranks == [
        {"index": 1, "score": sigmoid(1), "text": "good"},
        {"index": 0, "score": sigmoid(-1), "text": "bad"},
    ]
    pair = [{"label": "glad", "score": 2}, {"label": "sad", "score": 0}]
    asked = {"model": "mood", "raw_scores": True}
    assert post(server, "/predict", asked | {"inputs": ["good", "good"]}) == pair
    assert (
        post(server, "/predict", asked | {"inputs": [["good good"], ["good", "good"]]})
        == [pair] * 2
    )
    body = {"model": "ranker", "query": "?", "documents": ["bad", "good"], "return_documents": None}
    assert post(server, "/v2/rerank", body)["results"][0] == {
        "index": 1,
        "relevance_score": sigmoid(1),
    }


def test_text_embeddings_inferences_health_info_and_tokens(server):
    assert server.http.get("/health").status_code == 200
    unnamed = server.http.get("/info")
    assert unnamed.status_code == 400 and "names, ranker" in unnamed.text
    vectors, mood = (server.http.get(f"/info?model={name}").json() for name in ("vectors", "mood"))
    assert (vectors["model_id"], vectors["max_input_length"]) == ("vectors", 16)
    assert vectors["model_type"] == {"embedding": {"pooling": "mean"}}
    assert mood["model_type"]["classifier"]["label2id"] == {"sad": 0, "glad": 1}
    client = InferenceClient(f"{server.url}/models/mood", provider="hf-inference", token="-")
    assert client.health_check() and client.get_endpoint_info() == mood
    assert not client.health_check(f"{server.url}/models/absent")
    (tokens,) = post(server, "/tokenize", {"model": "names", "inputs": "é Adam"})
    assert [tuple(token.values()) for token in tokens] == [
        (2, "[CLS]", True, None, None),
        (1, "é", False, 0, 2),
        (6, "Ada", False, 3, 6),
        (7, "m", False, 6, 7),
        (3, "[SEP]", True, None, None),
    ]
    bare = {"model": "mood", "inputs": ["met " * 900, ""], "add_special_tokens": False}
    assert list(map(len, post(server, "/tokenize", bare))) == [900, 0]
    paths = server.http.get("/openapi.json").json()["paths"]
    schema = paths["/tokenize"]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
    jsonschema.validate([tokens], schema)


@pytest.mark.parametrize(
    ("name", "key"), [("masks", "token"), ("judge", "cooking"), ("sparse", "[[")]
)
def test_the_pages_example_is_answered(server, name, key):
    example = server.http.get(f"/page/example?model={name}").json()
    reply = server.http.post(f"/{example['path']}", content=example["body"])
    assert (reply.status_code, key in reply.text) == (200, True), reply.text


def test_a_pipeline_takes_a_form(server):
    path = "/v1/models/uploads:predict"
    files = [("file_in", b"\0\xff"), ("more", b"["), ("more", b"b")]
    reply = post(server, path, files=files, data={"note": "12", "top": "3"})
    assert reply == {"predictions": [["00ff", ["5b", "62"], "12", 3]]}
    assert post(server, path, files={"file": b"a"}, data={"top": ""})["predictions"] == [
        ["61", [], "", 1]
    ]
    for fields, message in [
        ({"top": "x"}, "top"),
        ({"tpo": "1"}, "tpo"),
        ({"top": ["1", "2"]}, "twice"),
    ]:
        response = server.http.post(path, files={"file_in": b"a"}, data=fields)
        assert response.status_code == 400 and message in response.text


def test_openapi_types_each_models_request_and_reply(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    for name in (
        "mood",
        "ranker",
        "names",
        "reader",
        "vectors",
        "bytes",
        "masks",
        "sparse",
        "judge",
    ):
        operation = paths[f"/models/{name}"]["post"]
        request = operation["requestBody"]["content"]["application/json"]["schema"]
        body = {"inputs": request["properties"]["inputs"].get("examples", [RED_64])[0]}
        body = {"masks": {"inputs": "?"}}.get(name) or request.get("examples", [body])[0]
        jsonschema.validate(body, request)
        reply = operation["responses"]["200"]["content"]["application/json"]["schema"]
        answer = post(server, f"/models/{name}", body)
        assert answer and "anyOf" not in str(operation)
        jsonschema.validate(answer, reply)
    names = [
        operation["operationId"]
        for item in paths.values()
        for operation in item.values()
        if "operationId" in operation
    ]
    assert len(names) == len(set(names))


def run_predict(server, name, source, output, *more):
    result = ortserve(
        "predict", name, "--url", server.url, "--input", source, "--output", output, *more
    )
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in output.read_text().splitlines()]


def test_predict_reads_a_column_of_text(server, tmp_path):
    write(tmp_path, {"in.csv": "id,review\n7,good\n8,bad bad\n"})
    rows = run_predict(server, "mood", tmp_path / "in.csv", tmp_path / "out.jsonl", "--keep", "id")
    assert [(row["label"], row["score"]) for row in rows] == [
        ("glad", sigmoid(1)),
        ("sad", sigmoid(2)),
    ]
    given = ("--input", tmp_path / "in.csv", "--output", tmp_path / "b.jsonl", "--url", server.url)
    assert (
        "'top' is not supported"
        in ortserve("predict", "mood", *given, "--parameters", '{"top": 1}').stderr
    )


@pytest.mark.parametrize(
    ("name", "asked"), [("masks", {"top_k": 2}), ("judge", {"candidate_labels": ["good", "bad"]})]
)
def test_predict_fills_masks_and_scores_labels(server, tmp_path, name, asked):
    texts, flags = ["Adam met ?", "? met ?"], ("--parameters", json.dumps(asked))
    write(tmp_path, {"in.csv": "\n".join(["text", *texts])})
    rows = run_predict(server, name, tmp_path / "in.csv", tmp_path / "out.jsonl", *flags)
    assert [row["prediction"] for row in rows] == predict(server, name, texts, parameters=asked)


def test_predict_reads_a_folder_of_images_and_still_arrays(server, root, tmp_path):
    files = {"b/ä 1.PNG": BLUE, "a.png": RED, "c.jpg": b"text", "._a.png": b"", "notes.txt": ""}
    folder = write(tmp_path / "photos", files)
    flags = ("--on-error", "record", "--parameters", '{"top_k": 1}')
    rows = run_predict(server, "bytes", folder, tmp_path / "out.jsonl", *flags)
    assert [row["path"] for row in rows] == ["a.png", "b/ä 1.PNG", "c.jpg"]
    assert rows[0]["prediction"] == [IS_RED] and rows[1]["prediction"][0]["label"] == "blue"
    assert "none of JPEG" in rows[2]["error"]

    local = (
        "--input",
        folder,
        "--output",
        folder / "out.parquet",
        "--device",
        "cpu",
        "--workers",
        1,
    )
    assert ortserve("predict", root / "floats", *local, *flags).returncode == 0
    assert pq.read_table(folder / "out.parquet")["prediction"][0].as_py() == [IS_RED]

    np.save(tmp_path / "in.npy", np.ones((2, 3, 4, 4), np.float32))
    assert (
        run_predict(server, "floats", tmp_path / "in.npy", tmp_path / "c.jsonl")
        == [{"logits": [1] * 3}] * 2
    )
