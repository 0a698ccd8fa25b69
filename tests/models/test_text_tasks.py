import pytest

from app.errors import UserError
from tests.graphs import scale
from tests.models.layouts import encoder, entry, write
from workers.recipe import Reduction

BERT = {"architectures": ["BertModel"], "max_position_embeddings": 512}


def modules(*kinds):
    return [
        {"path": f"{index}_{kind}" if index else "", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(("Transformer", *kinds))
    ]


def pooled(*kinds, **flags):
    flags = {f"pooling_mode_{k}": v for k, v in ({"mean_tokens": not flags} | flags).items()}
    return {"modules.json": modules("Pooling", *kinds), "1_Pooling/config.json": flags}


def text_model(folder, files=()):
    usual = {"onnx/model.onnx": encoder(), "tokenizer.json": {}, "config.json": BERT}
    return write(folder, usual | dict(files))


@pytest.mark.parametrize("argument", ["", "onnx", "onnx/model.onnx"])
def test_a_bare_encoder_gives_normalised_masked_means(tmp_path, argument):
    found = entry(text_model(tmp_path) / argument)
    assert (found.task, found.folder) == ("embeddings", str(tmp_path))
    assert found.task_options == {
        "output": "ortserve:embedding",
        "normalize": True,
        "max_length": 512,
        "lowercase": False,
    }
    assert found.recipe.reductions == (
        Reduction(
            name="ortserve:embedding",
            source="last_hidden_state",
            kind="mean",
            axes=(1,),
            mask="attention_mask",
            normalize=True,
            keep_source=True,
            internal=True,
        ),
    )


@pytest.mark.parametrize(
    ("files", "kind", "normalize"),
    [
        (pooled(), "mean", False),
        (pooled("Normalize", cls_token=True), "first_token", True),
        (pooled(max_tokens=True), "max", False),
        (pooled(lasttoken=True), "last_token", False),
        (pooled() | {"1_Pooling/config.json": {"pooling_mode": "cls"}}, "first_token", False),
        (pooled("Normalize") | {"model.yaml": "pooling: max\nnormalize: false"}, "max", False),
    ],
)
def test_pooling_follows_the_sentence_transformers_files(tmp_path, files, kind, normalize):
    found = entry(text_model(tmp_path, files))
    (reduction,) = found.recipe.reductions
    assert (reduction.kind, reduction.normalize) == (kind, normalize)
    assert found.task_options["normalize"] == normalize


@pytest.mark.parametrize(
    ("files", "length"),
    [
        ({"tokenizer_config.json": {"model_max_length": 128}}, 128),
        ({"tokenizer_config.json": {"model_max_length": 10**30}}, 512),
        ({"tokenizer_config.json": {"model_max_length": 8192}}, 512),
        ({"config.json": BERT | {"model_type": "roberta", "max_position_embeddings": 130}}, 128),
        (
            {
                "tokenizer_config.json": {"model_max_length": 128},
                "sentence_bert_config.json": {"max_seq_length": 256},
            },
            256,
        ),
        ({"sentence_bert_config.json": {"max_seq_length": 256}, "model.yaml": "max_length: 9"}, 9),
    ],
)
def test_the_length_limit(tmp_path, files, length):
    assert entry(text_model(tmp_path, files)).task_options["max_length"] == length


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (pooled("Dense"), "Dense module is not part of the graph"),
        (pooled(weightedmean_tokens=True), "weightedmean_tokens"),
        (pooled(mean_tokens=True, max_tokens=True), "mean_tokens.max_tokens"),
        ({"modules.json": modules("Pooling")}, "1_Pooling/config.json is missing"),
        ({"onnx/model.onnx": encoder(["logits"])}, "no output holds a vector for each token"),
        ({"onnx/model.onnx": scale(2)}, "cannot supply its input 'x'"),
        (
            {
                "config_sentence_transformers.json": {
                    "prompts": {"query": "query: "},
                    "default_prompt_name": "query",
                }
            },
            "prompt 'query: '",
        ),
    ],
)
def test_vectors_that_would_differ_from_the_original_are_never_served(tmp_path, files, reason):
    found = entry(text_model(tmp_path, files))
    assert (found.task, found.recipe.reductions) == ("tensors", ())
    assert found.warnings[0].startswith("/v1/embeddings is not served")
    with pytest.raises(UserError, match=reason):
        entry(write(tmp_path, {"model.yaml": "task: embeddings"}))


def test_an_export_that_includes_its_dense_module_is_served_as_it_is(tmp_path):
    whole = {"onnx/model.onnx": encoder(["token_embeddings", "sentence_embedding"])}
    found = entry(text_model(tmp_path, pooled("Dense", "Normalize") | whole))
    assert (found.task, found.recipe.reductions) == ("embeddings", ())
    assert found.task_options["output"] == "sentence_embedding"


@pytest.mark.parametrize(
    ("architecture", "labels", "task"),
    [
        ("BertForSequenceClassification", 1, "rerank"),
        ("BertForSequenceClassification", 2, "tensors"),
        ("BertForMaskedLM", 1, "tensors"),
        ("GPT2LMHeadModel", 1, "tensors"),
    ],
)
def test_the_architecture_tells_the_task(tmp_path, architecture, labels, task):
    config = {"architectures": [architecture], "id2label": dict.fromkeys(range(labels), "L")}
    found = entry(text_model(tmp_path, {"config.json": config}))
    assert (found.task, found.warnings) == (task, ())
    assert found.task_options == ({"max_length": 512} if task == "rerank" else {})


def test_a_task_can_be_switched_off(tmp_path):
    found = entry(text_model(tmp_path, {"model.yaml": "task: tensors"}))
    assert (found.task, found.recipe.reductions) == ("tensors", ())


@pytest.mark.parametrize("graphs", ["", "onnx/"])
def test_whisper_needs_both_graphs(tmp_path, graphs):
    first, second = f"{graphs}encoder_model.onnx", f"{graphs}decoder_model_merged.onnx"
    write(tmp_path, {"config.json": {"model_type": "whisper"}, first: scale(1), second: scale(2)})
    found = entry(tmp_path)
    assert (found.task, found.recipe.runner) == ("transcription", "whisper")
    assert found.recipe.path == str(tmp_path / first)
    assert found.recipe.companions == {"decoder": str(tmp_path / second), "folder": str(tmp_path)}
    assert entry(tmp_path / first).task == "tensors"
    (tmp_path / second).unlink()
    with pytest.raises(UserError, match=r"needs Whisper's .*decoder_model_merged\.onnx"):
        entry(tmp_path)


@pytest.mark.parametrize(
    "line", ["independent_rows: false", "reductions: [{name: a, source: y, kind: max}]"]
)
def test_whisper_refuses_a_key_that_it_would_ignore(tmp_path, line):
    write(tmp_path, {"model.yaml": f"task: transcription\n{line}"})
    with pytest.raises(UserError, match=f"{line.partition(':')[0]} does not apply"):
        entry(tmp_path)


@pytest.mark.parametrize(
    ("file", "key"), [("config.json", "id2label"), ("config_sentence_transformers.json", "prompts")]
)
def test_a_malformed_setting_is_named_with_its_file(tmp_path, file, key):
    content = {"architectures": ["BertForSequenceClassification"], key: 3}
    with pytest.raises(UserError, match=f"{file}: {key} must be a JSON object"):
        entry(text_model(tmp_path, {file: content}))
