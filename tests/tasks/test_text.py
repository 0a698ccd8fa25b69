"""/v1/embeddings and /v1/rerank, against what sentence-transformers gave for the same texts."""

import asyncio
import json
import shutil

import jsonschema
import numpy as np
import openai
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.graphs import build, constant, node, save, tensor
from tests.serving import MINILM, serving
from tests.tasks.cross_encoder import write_cross_encoder
from tests.tasks.texts import DOCUMENTS, LONG_QUERY, QUERY, REFERENCES, TEXTS

NAME = "all-MiniLM-L6-v2"
EXPECTED = np.load(REFERENCES)
TOKENIZER = "Xenova/all-MiniLM-L6-v2", "tokenizer.json"


def write_counter(folder, shape):
    """A reranker whose logit is a tenth of its pair's tokens."""
    nodes = [
        node("Cast", ["attention_mask"], ["mask"], to=1),
        node("ReduceSum", ["mask", "axis"], ["count"]),
        node("Mul", ["count", "tenth"], ["logits"]),
    ]
    inputs = [tensor(name, "INT32", shape) for name in ("input_ids", "attention_mask")]
    constants = [constant("axis", [1], np.int64), constant("tenth", 0.1)]
    outputs = [tensor("logits", "FP32", [shape[0], 1])]
    save(build(nodes, inputs, outputs, constants), folder / "model.onnx")
    shutil.copyfile(hf_hub_download(*TOKENIZER), folder / "tokenizer.json")
    (folder / "model.yaml").write_text("task: rerank\n")
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("text")
    folders = write_cross_encoder(root / "marco"), write_counter(root / "counter", [1, 12])
    with serving(MINILM, *folders, "--deadline-ms", 150_000) as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def vectors_of(reply):
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data])


def assert_original(vectors, indices):
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert (vectors * EXPECTED["vectors"][indices]).sum(1).min() > 0.9999


def rerank(server, **body):
    reply = server.http.post("/v1/rerank", json={"model": "marco", "query": QUERY, **body})
    assert reply.status_code == 200, reply.text
    return reply.json()["results"]


def test_a_list_of_mixed_lengths_and_scripts_matches_the_original(client):
    reply = client.embeddings.create(model=NAME, input=TEXTS)
    assert_original(vectors_of(reply), slice(None))
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == EXPECTED["tokens"].sum()
    assert reply.model == NAME


@pytest.mark.parametrize("index", [0, 1, 9, 18])
def test_a_string_alone_matches_the_original_as_floats(client, index):
    reply = client.embeddings.create(model=NAME, input=TEXTS[index], encoding_format="float")
    assert_original(vectors_of(reply), [index])


async def test_answers_do_not_change_under_load(server):
    random = np.random.default_rng(0)
    picks = [random.integers(19, size=random.integers(1, 4)) for _ in range(48)]
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        replies = await asyncio.gather(
            *(client.embeddings.create(model=NAME, input=[TEXTS[i] for i in p]) for p in picks)
        )
    for reply, indices in zip(replies, picks, strict=True):
        assert_original(vectors_of(reply), indices)


def test_token_ids_give_their_texts_vectors_even_when_cut(client):
    tokenizer = Tokenizer.from_file(hf_hub_download(*TOKENIZER))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    short, long = (tokenizer.encode(TEXTS[i]).ids for i in (3, -1))
    assert len(long) > 512
    assert_original(vectors_of(client.embeddings.create(model=NAME, input=short)), [3])
    both = vectors_of(client.embeddings.create(model=NAME, input=[long, short]))
    np.testing.assert_allclose(both, EXPECTED["vectors"][[-1, 3]], atol=1e-5)


def test_a_huge_text_is_cut_like_any_other(client):
    assert_original(vectors_of(client.embeddings.create(model=NAME, input=TEXTS[-1] * 900)), [-1])


def test_words_count_however_much_blank_space_comes_first(client):
    text = " \n" * 40_000 + TEXTS[3]
    assert_original(vectors_of(client.embeddings.create(model=NAME, input=text)), [3])


def test_dimensions_keeps_the_first_and_scales_them_again(client):
    (vector,) = vectors_of(client.embeddings.create(model=NAME, input=TEXTS[3], dimensions=16))
    first = EXPECTED["vectors"][3, :16]
    np.testing.assert_allclose(vector, first / np.linalg.norm(first), atol=1e-4)


@pytest.mark.parametrize("model", [None, "Xenova/all-MiniLM-L6-v2"])
def test_the_only_model_may_go_unnamed_or_by_its_hub_id(server, model):
    assert server.http.post("/v1/embeddings", json={"model": model, "input": "a"}).is_success


def test_an_unknown_name_is_never_answered_by_another_model(client):
    with pytest.raises(openai.NotFoundError, match=f"served for embeddings: {NAME}"):
        client.embeddings.create(model="text-embedding-3-small", input="a")


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("embeddings", {}, 400, "`input`"),
        ("embeddings", {"input": []}, 400, "empty"),
        ("embeddings", {"input": [[101, 102], []]}, 400, "text 1 has no tokens"),
        ("embeddings", {"input": ["a", 5]}, 400, "only strings"),
        ("embeddings", {"input": [None]}, 400, "input[0]"),
        ("embeddings", {"input": [101, 30522]}, 400, "token id 30522"),
        ("embeddings", {"input": [[4438, 656, 358, 30]]}, 400, "check_embedding_ctx_length"),
        ("embeddings", {"input": [[4438, 99999]]}, 400, "check_embedding_ctx_length"),
        ("embeddings", {"input": " " * 1_000_001 + "a"}, 413, "hardly any words"),
        ("embeddings", {"input": [-1]}, 400, "token id -1"),
        ("embeddings", {"input": [2**70]}, 400, "token id"),
        ("embeddings", {"input": "\ud800"}, 400, "JSON"),
        ("embeddings", {"input": ["a"] * 2049}, 400, "2048"),
        ("embeddings", {"input": "a", "dimensions": 385}, 400, "gives 384"),
        ("embeddings", {"input": "a", "dimensions": 0}, 400, "dimensions"),
        ("embeddings", {"input": "a", "encoding_format": "hex"}, 400, "encoding_format"),
        ("embeddings", {"input": ["a", "a " * 255], "truncate": False}, 400, "1 has 257 tokens"),
        ("embeddings", {"input": "a " * 60_000, "truncate": False}, 400, "tokens or more"),
        ("embeddings", {"input": 5}, 400, "input: Expected `str | array`"),
        ("embeddings", {"input": "a", "model": "marco"}, 400, "does not do embeddings"),
        ("rerank", {"query": "a", "documents": ["b"]}, 400, "counter, marco"),
        ("rerank", {"model": "marco", "query": "a", "documents": "b"}, 400, "documents"),
        ("rerank", {"model": "marco", "query": "a" * 9000, "documents": [""] * 2000}, 413, "limit"),
    ],
)
def test_a_wrong_request_is_told_why(server, route, body, status, words):
    reply = server.http.post(f"/v1/{route}", content=json.dumps(body))
    assert reply.status_code == status
    error = reply.json()["error"]
    assert words in (error["message"] if route == "embeddings" else error)


def test_a_flood_of_token_ids_is_refused_before_it_is_decoded(server):
    reply = server.http.post("/v1/embeddings", content=b'{"input":[%b[]]}' % (b"[]," * 6_000_000))
    assert (reply.status_code, "over 100000 strings, lists" in reply.text) == (413, True)
    reply = server.http.post("/v1/embeddings", content=b'{"input":[%b1]}' % (b"1," * 600_000))
    assert (reply.status_code, "only strings" in reply.text) == (413, True)


@pytest.mark.parametrize(
    ("path", "field"),
    [("/v1/embeddings", "input"), ("/v1/rerank", "documents"), ("/models/marco", "inputs")],
)
def test_a_flood_of_strings_is_refused_before_it_is_decoded(server, path, field):
    reply = server.http.post(path, json={field: ["a"] * 100_001})
    assert (reply.status_code, "over 100000 strings" in reply.text) == (413, True)


def test_quotes_and_braces_inside_a_text_are_no_flood(server):
    reply = server.http.post("/v1/embeddings", json={"input": '{"a": ["\\"]} ' * 110_000})
    assert reply.json()["usage"]["prompt_tokens"] == 256


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("embeddings", {"input": ["café // au lait", "NaN"]}),
        ("rerank", {"model": "marco", "query": "café", "documents": ["/* a */"]}),
    ],
)
def test_a_body_saved_in_an_editor_gets_the_clean_ones_answer(server, route, body):
    lines = json.dumps(body, indent=1, ensure_ascii=False).replace("[", "[ // the texts")
    saved = lines.replace("\n", "\r\n").encode("utf-8-sig")
    reply = server.http.post(f"/v1/{route}", content=saved)
    assert reply.status_code == 200
    assert reply.json() == server.http.post(f"/v1/{route}", json=body).json()


@pytest.mark.parametrize(("query", "key"), [(QUERY, "scores"), (LONG_QUERY, "long_query_scores")])
def test_scores_match_the_original_and_come_best_first(server, query, key):
    order = np.argsort(-EXPECTED[key])
    # This model's files name the identity as its activation.
    logits = EXPECTED[key][order]
    for raw, expected in ((True, logits), (None, 1 / (1 + np.exp(-logits)))):
        results = rerank(server, query=query, documents=DOCUMENTS, raw_scores=raw)
        assert [result["index"] for result in results] == order.tolist()
        scores = [result["relevance_score"] for result in results]
        np.testing.assert_allclose(scores, expected, rtol=1e-3)


def test_top_n_with_documents_as_objects_and_returned(server):
    documents = [{"text": text} for text in DOCUMENTS[:5]]
    (best,) = rerank(server, documents=documents, top_n=1, return_documents=True)
    assert (best["index"], best["document"]) == (3, documents[3])
    assert len(rerank(server, documents=documents[:2], top_n=9)) == 2
    assert rerank(server, documents=[]) == []


def test_a_fixed_shape_is_filled(server):
    results = rerank(server, model="counter", query="a", documents=["b", "b " * 50, "b c"])
    assert [result["index"] for result in results] == [1, 2, 0]
    expected = 1 / (1 + np.exp(-np.array([1.2, 0.6, 0.5])))
    np.testing.assert_allclose([r["relevance_score"] for r in results], expected, rtol=1e-5)


@pytest.mark.parametrize("route", ["/v1/embeddings", "/v1/rerank"])
def test_the_openapi_document_describes_requests_replies_and_errors(server, route):
    operation = server.http.get("/openapi.json").json()["paths"][route]["post"]
    request = operation["requestBody"]["content"]["application/json"]["schema"]
    jsonschema.validate(request["examples"][0], request)
    for body, status in ((request["examples"][0], "200"), ({}, "400")):
        schema = operation["responses"][status]["content"]["application/json"]["schema"]
        jsonschema.validate(server.http.post(route, json=body).json(), schema)


@pytest.mark.parametrize("letter", ["a", "é"])
def test_a_text_far_past_the_limit_is_refused_before_it_is_decoded(server, letter):
    # A parser would have found that it never ends.
    reply = server.http.post("/v1/embeddings", content='{"input":"' + letter * 21_000_000)
    assert (reply.status_code, "too many characters" in reply.text) == (413, True)
