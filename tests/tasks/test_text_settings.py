"""Saved settings and request fields that change a vector or a score."""

import json

import numpy as np
import pytest

from ortserve.app.bulk.job import BulkJob
from ortserve.app.bulk.run import run
from ortserve.app.errors import UserError
from ortserve.app.formats.entry import ServedModel, Signature
from ortserve.app.text.model import TextModel
from ortserve.workers.ipc.traits import ModelTraits, TensorSpec
from tests.graphs import build, constant, node, tensor
from tests.models.layouts import encoder, entry, write
from tests.models.test_text_tasks import BERT, MODEL, TRANSFORMER, pooled
from tests.serving import ortserve, serving
from tests.tasks import saved_settings

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "one", "two", "three", "four", "ask", "tell"]
TABLE = np.random.default_rng(0).standard_normal((len(WORDS), 8)).astype("f4")
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
    "model": {
        "type": "WordLevel",
        "vocab": {word: index for index, word in enumerate(WORDS)},
        "unk_token": "[UNK]",
    },
}
PROMPTS = {"query": "ask ", "passage": "tell "}


def text_model_of(folder, inputs):
    found = entry(write(folder, {"model.onnx": encoder(inputs=inputs)}))
    specs = tuple(TensorSpec(name, "INT64", (None, None)) for name in inputs)
    traits = ModelTraits(inputs=specs, outputs=())
    return TextModel(ServedModel(load_id=1, entry=found, traits=traits, signature=Signature()))


@pytest.mark.parametrize("case", saved_settings.CASES)
async def test_the_transformer_is_given_what_sentence_transformers_gives_it(tmp_path, case):
    folder = saved_settings.write_case(case, tmp_path)
    model = text_model_of(folder, ("input_ids", "attention_mask", "token_type_ids"))
    expected = json.loads(saved_settings.TOKENS.read_text())[case]
    for text, row in zip(saved_settings.texts(case), expected, strict=True):
        (feed,) = (await model.from_texts(None, [text], prompt=model.prompts.choose())).feeds
        assert feed["input_ids"].tolist() == [row["input_ids"]]
        types = row.get("token_type_ids", [0] * len(row["input_ids"]))
        assert feed["token_type_ids"].tolist() == [types]


async def test_positions_start_where_the_architecture_starts_them(tmp_path):
    write(tmp_path, {"tokenizer.json": TOKENIZER, "config.json": BERT | {"model_type": "roberta"}})
    model = text_model_of(tmp_path, ("input_ids", "attention_mask", "position_ids"))
    assert (await model.from_texts(None, ["one"])).feeds[0]["position_ids"].tolist() == [[2, 3, 4]]


def lookup(outputs, shape=("batch", "length")):
    """Each token's row of TABLE; their mean; and as a logit, the sum of the ids."""
    nodes = [
        node("Gather", ["table", "input_ids"], ["last_hidden_state"]),
        node("ReduceMean", ["last_hidden_state"], ["sentence_embedding"], axes=[1], keepdims=0),
        node("Cast", ["input_ids"], ["numbers"], to=1),
        node("ReduceSum", ["numbers", "axis"], ["logits"]),
    ]
    shapes = {
        "last_hidden_state": [*shape, 8],
        "sentence_embedding": [None, 8],
        "logits": [None, 1],
    }
    inputs = [tensor(name, "INT64", shape) for name in ("input_ids", "attention_mask")]
    constants = [constant("table", TABLE), constant("axis", [1], np.int64)]
    return build(nodes, inputs, [tensor(n, "FP32", shapes[n]) for n in outputs], constants)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("settings")
    usual = {
        "model.onnx": lookup(["last_hidden_state"]),
        "tokenizer.json": TOKENIZER,
        "config.json": BERT,
    }
    models = {
        "bare": {
            "model.onnx": lookup(["last_hidden_state"], ("batch", 6)),
            "model.yaml": "pooling: mean",
        },
        "copy": {},
        "endless": pooled() | {"tokenizer.json": TOKENIZER | {"post_processor": None}},
        "exported": {"model.onnx": lookup(["sentence_embedding"])},
        "raw": pooled() | {MODEL: {"prompts": PROMPTS}, TRANSFORMER: {"max_seq_length": 5}},
        "narrow": pooled("Normalize")
        | {MODEL: {"truncate_dim": 4, "prompts": PROMPTS, "default_prompt_name": "query"}},
        "unpooled": {
            "1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": False},
            "model.yaml": "prompts: {query: 'ask '}",
        },
        "scorer": {
            "model.onnx": lookup(["logits"]),
            "model.yaml": "task: rerank\nprompts: {query: 'ask '}",
        },
    }
    for name, files in models.items():
        write(root / name, usual | files)
    return root


@pytest.fixture(scope="module")
def server(root):
    with serving(root) as started:
        yield started


def mean(text):
    return TABLE[[2, *map(WORDS.index, text.split()), 3]].mean(0)


def unit(vector):
    return vector / np.linalg.norm(vector)


def embed(server, model, **fields):
    return server.http.post("/v1/embeddings", json={"model": model, "input": "one", **fields})


@pytest.mark.parametrize(
    ("model", "fields", "expected"),
    [
        ("narrow", {}, unit(mean("ask one"))[:4]),
        ("narrow", {"normalize": True}, unit(mean("ask one")[:4])),
        ("narrow", {"dimensions": 6, "prompt": ""}, unit(mean("one")[:6])),
        ("exported", {}, unit(mean("one"))),
        ("raw", {"normalize": False, "precision": "float32", "task": None}, mean("one")),
        ("raw", {"normalize": True}, unit(mean("one"))),
        ("raw", {"prompt_name": "query"}, mean("ask one")),
        ("raw", {"prompt": "two "}, mean("two one")),
        ("raw", {"input_type": "search_query"}, mean("ask one")),
        ("raw", {"input_type": "document"}, mean("tell one")),
        ("unpooled", {"input_type": "document"}, unit(mean("one"))),
        ("raw", {"input": "one two three four"}, mean("one two three")),
        (
            "raw",
            {"input": "one two three four", "truncation_direction": "Left"},
            mean("two three four"),
        ),
        (
            "raw",
            {"input": "one " * 999 + "two four", "truncation_direction": "left"},
            mean("one two four"),
        ),
        (
            "raw",
            {"input": [2, 4, 5, 6, 7, 3], "truncation_direction": "left"},
            mean("two three four"),
        ),
    ],
)
def test_what_is_honoured(server, model, fields, expected):
    reply = embed(server, model, **fields)
    assert reply.status_code == 200, reply.text
    np.testing.assert_allclose(reply.json()["data"][0]["embedding"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "fields", "words"),
    [
        ("narrow", {"normalize": False}, "normalize is false, but 'narrow' normalises"),
        ("raw", {"prompt_name": "title"}, "has the prompts 'query', 'passage'"),
        ("raw", {"input_type": "clustering"}, "input_type is 'clustering'"),
        ("bare", {"input_type": "query"}, "'bare' has no prompts"),
        ("raw", {"prompt": "a", "prompt_name": "query"}, "give only one"),
        ("copy", {}, "Write the line `pooling: mean`"),
        ("raw", {"input": [[2, 4, 3], [9, 7]]}, "text 1 are not this model's own"),
        ("endless", {"input": [4, 5]}, "check_embedding_ctx_length=False"),
        ("raw", {"input": [2, 4, 3], "prompt_name": "query"}, "before token ids"),
        ("unpooled", {"prompt_name": "query"}, "include_prompt"),
        ("raw", {"output_dimension": 4}, "output_dimension would change the answer"),
        ("raw", {"embedding_types": ["int8"], "mystery": 1}, "embedding_types would change"),
    ],
)
def test_what_is_refused(server, model, fields, words):
    reply = embed(server, model, **fields)
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (400, True), reply.text


def test_the_fields_of_a_rerank_request(server):
    def rerank(**fields):
        return server.http.post("/v1/rerank", json={"query": "one", "documents": ["two"], **fields})

    def score(**fields):
        return rerank(**fields).json()["results"][0]["relevance_score"]

    assert score(max_tokens_per_doc=4096) == pytest.approx(1 / (1 + np.exp(-17)), abs=1e-12)
    assert (score(raw_scores=True), score(raw_scores=True, prompt_name="query")) == (17, 25)
    for name, value in {"max_tokens_per_doc": 3, "rank_fields": ["title"], "top_k": 1}.items():
        reply = rerank(**{name: value})
        assert (reply.status_code, name in reply.json()["error"]) == (400, True)


def test_a_copy_with_no_pooling_refuses_texts_on_every_route_and_keeps_its_tensors(server):
    for path, body in (("/embed", {"model": "copy"}), ("/models/copy", {})):
        reply = server.http.post(path, json=body | {"inputs": "one"})
        assert (reply.status_code, "`pooling: mean`" in reply.text) == (400, True)
    assert "copy: texts are refused" in server.log()
    ids = np.array([[4]])
    answer = server.infer("copy", input_ids=ids, attention_mask=ids**0)
    np.testing.assert_array_equal(answer["last_hidden_state"], TABLE[ids])


def test_a_large_batch_of_token_ids_is_read_row_by_row(server):
    rows = [[2, *[4 + n % 3] * 900, 3] for n in range(600)]
    vectors = [each["embedding"] for each in embed(server, "raw", input=rows).json()["data"]]
    expected = [mean(f"{word} " * 3) for word in ("one", "two", "three")]
    np.testing.assert_allclose(vectors, expected * 200, atol=1e-6)
    for stray, words in ((7, "only lists"), (["a"], "input[600]"), ([4] * 600_000, "one text")):
        assert words in embed(server, "raw", input=[*rows, stray]).json()["error"]["message"]


def test_an_unknown_field_is_logged_once(server):
    for _ in range(3):
        assert embed(server, "exported", user="me", colour="red").is_success
    assert server.log().count("ignores the unknown field 'colour'") == 1
    assert "'user'" not in server.log()


def test_the_log_status_and_inspect_say_what_is_used_and_why(server, root):
    models = {model["name"]: model for model in server.http.get("/status").json()["models"]}
    said = {n: [(f["answer"], f["reason"]) for f in m["findings"][:3]] for n, m in models.items()}
    assert said["raw"] == [
        ("mean", "1_Pooling/config.json"),
        ("none", "modules.json"),
        ("5", "max_seq_length in sentence_bert_config.json"),
    ]
    assert said["bare"] == [
        ("mean", "pooling in model.yaml"),
        ("L2", "the default: there is no modules.json"),
        ("6", "the graph takes no more; its files say 512"),
    ]
    printed = ortserve("inspect", root / "bare", "--device", "cpu").stdout
    for answer, reason in said["bare"]:
        assert f"{answer} ({reason})" in server.log()
        assert reason in printed


@pytest.mark.parametrize("remote", [False, True])
def test_predict_follows_the_saved_settings_and_a_prompt_name(server, root, tmp_path, remote):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.npy"
    source.write_text('{"text": "one"}\n')
    if remote:
        run(
            BulkJob(
                model="narrow", url=server.url, input=source, output=output, prompt_name="passage"
            )
        )
    else:
        flags = ["--input", source, "--output", output, "--workers", 1, "--prompt-name", "passage"]
        done = ortserve("predict", root / "narrow", *flags)
        assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.load(output), [unit(mean("tell one"))[:4]], atol=1e-6)


@pytest.mark.parametrize(
    ("row", "name", "words"),
    [
        ({"text": "one"}, "title", "--prompt-name is 'title'"),
        ({"input_ids": [2], "attention_mask": [1]}, "query", "only to a column of text"),
        ({"text": "one", "input_type": "query"}, None, "column 'input_type' cannot be applied"),
    ],
)
def test_predict_refuses_what_it_would_not_apply(server, tmp_path, row, name, words):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.npy"
    source.write_text(json.dumps(row))
    with pytest.raises(UserError, match=words):
        run(BulkJob(model="raw", url=server.url, input=source, output=output, prompt_name=name))
