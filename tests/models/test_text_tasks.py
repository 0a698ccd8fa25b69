import pytest

from ortserve.app.errors import UserError
from ortserve.workers.ipc.load_spec import Reduction
from tests.graphs import scale
from tests.models.layouts import encoder, entry, write
from tests.speech import WHISPER_SETTINGS

BERT = {"architectures": ["BertModel"], "max_position_embeddings": 512}
MODEL, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"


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
def test_an_encoder_gives_normalised_masked_means(tmp_path, argument):
    found = entry(text_model(tmp_path, pooled("Normalize")) / argument)
    assert (found.task, found.folder) == ("embeddings", str(tmp_path))
    assert found.task_options == {
        "output": "ortserve:embedding",
        "normalize": True,
        "max_length": 512,
        "lowercase": False,
    }
    assert found.load_spec.reductions == (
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
        (pooled(max_tokens=False), "mean", False),
        (pooled("Dropout", "Normalize"), "mean", True),
        (
            {
                "config.json": {"architectures": ["Qwen3ForCausalLM"]},
                "model.yaml": "pooling: last_token",
            },
            "last_token",
            True,
        ),
        (pooled(lasttoken=True), "last_token", False),
        (pooled() | {"1_Pooling/config.json": {"pooling_mode": "cls"}}, "first_token", False),
        (pooled("Normalize") | {"model.yaml": "pooling: max\nnormalize: false"}, "max", False),
    ],
)
def test_pooling_follows_the_sentence_transformers_files(tmp_path, files, kind, normalize):
    found = entry(text_model(tmp_path, files))
    (reduction,) = found.load_spec.reductions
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
        ({"sentence_roberta_config.json": {"max_seq_length": 75}}, 75),
        ({TRANSFORMER: {"max_seq_length": 8192}}, 512),
        ({TRANSFORMER: {"max_seq_length": 8192}, "config.json": BERT | {"rope_theta": 1e3}}, 8192),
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
        ({"onnx/model.onnx": encoder(["logits"])}, "no output holds a vector for each token"),
        ({"onnx/model.onnx": scale(2)}, "cannot supply its input 'x'"),
        (
            {
                MODEL: {"prompts": {"query": "query: "}, "default_prompt_name": "query"},
                "1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": False},
            },
            "sets include_prompt to False",
        ),
        ({MODEL: {"model_type": "ColBERT"}}, "model_type to 'ColBERT'"),
        ({"modules.json": [{"type": "own.Transformer", "path": ""}]}, "own.Transformer module"),
        ({"modules.json": modules("Normalize", "Pooling")}, "unusual order"),
        (
            pooled("Normalize") | {"2_Normalize/config.json": {"module_input_name": "tokens"}},
            "module_input_name",
        ),
        ({"1_Pooling/config.json": {"pooling_mode": "cls", "layer": 3}}, "sets layer"),
        ({TRANSFORMER: {"query_length": 32}}, "query_length to 32"),
        ({TRANSFORMER: {"transformer_task": "fill-mask"}}, "transformer_task"),
        ({TRANSFORMER: {"config_args": {"num_hidden_layers": 2}}}, "num_hidden_layers"),
        ({TRANSFORMER: {"modality_config": {"message": {"method": "forward"}}}}, "chat template"),
        (
            {TRANSFORMER: {"modality_config": {"text": {"method": "get_text_features"}}}},
            "get_text_features",
        ),
        (
            {TRANSFORMER: {"processing_kwargs": {"text": {"add_special_tokens": False}}}},
            "add_special_tokens",
        ),
        ({"tokenizer_config.json": {"add_eos_token": True}}, "add_eos_token to True"),
        ({"tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["own.Own"]}}}, "auto_map"),
    ],
)
def test_vectors_that_would_differ_from_the_original_are_never_served(tmp_path, files, reason):
    found = entry(text_model(tmp_path, files))
    assert (found.task, found.load_spec.reductions) == ("tensors", ())
    assert found.warnings[0].startswith("/v1/embeddings is not served")
    with pytest.raises(UserError, match=reason):
        entry(write(tmp_path, {"model.yaml": "task: embeddings"}))


@pytest.mark.parametrize(
    "files", [{}, {"modules.json": modules("Pooling")}, {"model.yaml": "task: embeddings"}]
)
def test_no_pooling_is_guessed(tmp_path, files):
    found = entry(text_model(tmp_path, files))
    assert (found.task, found.load_spec.reductions) == ("embeddings", ())
    assert "`pooling: mean`" in found.task_options["refusal"]


def test_an_export_that_includes_its_dense_module_is_served_as_it_is(tmp_path):
    whole = {"onnx/model.onnx": encoder(["token_embeddings", "sentence_embedding"])}
    found = entry(text_model(tmp_path, pooled("Dense", "Normalize") | whole))
    assert (found.task, found.load_spec.reductions) == ("embeddings", ())
    assert found.task_options["output"] == "sentence_embedding"


@pytest.mark.parametrize(
    ("architecture", "labels", "task"),
    [
        ("BertForSequenceClassification", 1, "rerank"),
        ("BertForSequenceClassification", 2, "text-classification"),
        ("BertForPreTraining", 1, "tensors"),
        ("GPT2LMHeadModel", 1, "tensors"),
    ],
)
def test_the_architecture_tells_the_task(tmp_path, architecture, labels, task):
    config = {"architectures": [architecture], "id2label": dict.fromkeys(range(labels), "L")}
    files = {"config.json": config, "onnx/model.onnx": encoder(["logits"])}
    found = entry(text_model(tmp_path, files))
    assert found.task == task
    assert [architecture in warning for warning in found.warnings] == [True] * (task == "tensors")
    text = {"max_length": 512, "lowercase": False, "labels": ["L"] * labels}
    assert found.task_options == {
        "rerank": text | {"function": "sigmoid"},
        "text-classification": text | {"function": "softmax"},
    }.get(task, {})


def test_an_export_that_pools_is_believed_where_no_file_gives_the_pooling(tmp_path):
    whole = {"onnx/model.onnx": encoder(["token_embeddings", "sentence_embedding"])}
    found = entry(text_model(tmp_path, whole))
    assert (found.task_options["output"], found.load_spec.reductions) == ("sentence_embedding", ())


def test_a_chat_template_that_may_or_may_not_apply_needs_a_stated_task(tmp_path):
    found = entry(text_model(tmp_path, {"chat_template.jinja": "{{ messages }}"}))
    assert (found.task, "chat_template" in found.warnings[0]) == ("tensors", True)
    assert entry(write(tmp_path, {"model.yaml": "task: embeddings"})).task == "embeddings"


def test_a_setting_that_the_library_ignores_too_is_a_warning(tmp_path):
    found = entry(
        text_model(tmp_path, pooled() | {MODEL: {"whiten": True, "similarity_fn_name": "dot"}})
    )
    assert found.task == "embeddings"
    assert found.warnings == (f"{MODEL}: whiten is not known, and is not applied",)


def test_scores_that_would_differ_from_the_original_are_never_served(tmp_path):
    files = {"modules.json": modules("LogitScore"), "model.yaml": "task: rerank"}
    with pytest.raises(UserError, match="LogitScore module"):
        entry(text_model(tmp_path, files))


@pytest.mark.parametrize("width", [0, 4.5, "4", True])
def test_a_truncate_dim_that_is_no_count_stops_the_load(tmp_path, width):
    with pytest.raises(UserError, match="truncate_dim must be"):
        entry(text_model(tmp_path, {MODEL: {"truncate_dim": width}}))


def test_a_task_can_be_switched_off(tmp_path):
    found = entry(text_model(tmp_path, {"model.yaml": "task: tensors"}))
    assert (found.task, found.load_spec.reductions) == ("tensors", ())


@pytest.mark.parametrize("graphs", ["", "onnx/"])
def test_whisper_needs_both_graphs(tmp_path, graphs):
    first, second = f"{graphs}encoder_model.onnx", f"{graphs}decoder_model_merged.onnx"
    write(tmp_path, WHISPER_SETTINGS | {first: scale(1), second: scale(2)})
    found = entry(tmp_path)
    assert (found.task, found.load_spec.runner) == ("transcription", "transcription")
    assert found.load_spec.path == str(tmp_path / first)
    assert found.load_spec.companions == {"decoder": str(tmp_path / second)}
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
