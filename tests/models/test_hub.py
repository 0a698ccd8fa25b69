"""Against a stand-in for the Hub on loopback, through the real client."""

import sys
from pathlib import Path

import pytest
from huggingface_hub import HfApi, constants, hf_hub_url
from msgspec.structs import replace

from ortserve.app.bulk.stored import Identity
from ortserve.app.catalogue.migration import digests, revision
from ortserve.app.errors import UserError
from ortserve.app.formats import exports, provenance
from ortserve.app.formats.entry import ServedModel, Signature
from tests.graphs import scale
from tests.models.layouts import encoder, entry, save_with_external_weights, write
from tests.models.stand_in_hub import Hub, running_hub
from tests.models.test_text_tasks import BERT, TRANSFORMER, pooled, text_model
from tests.speech import WHISPER_SETTINGS


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub(write(tmp_path / "hub", {".gitattributes": "*.onnx filter=lfs"})) as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        # A release of the client that ignored these would ask the real Hub.
        assert hf_hub_url("team/net", "file").startswith(server.url)
        assert HfApi().endpoint == server.url
        yield server


def fetched(found):
    files = (path for path in Path(found.folder).rglob("*") if path.is_file())
    return {str(path.relative_to(found.folder)) for path in files} - {".gitattributes"}


def test_only_what_the_task_needs_is_fetched_and_never_python(hub):
    needed = {
        "onnx/model.onnx": encoder(),
        "tokenizer.json": {"version": "1.0"},
        "1_Pooling/config.json": {"pooling_mode_cls_token": True},
    }
    others = ["onnx/model_int8.onnx", "model.safetensors", "pipeline.py", "model.yaml"]
    others += ["1/model.py", "config.pbtxt"]
    write(hub.folder, needed | dict.fromkeys(others, "unwanted"))
    found = entry("hf://team/net")
    assert fetched(found) == set(needed)
    assert (found.name, found.task) == ("net", "embeddings")
    assert found.load_spec.reductions[0].kind == "first_token"
    # Another program may fetch the rest into the same cache.
    write(Path(found.folder), {"pipeline.py": "", "model.yaml": "task: pipeline"})
    write(Path(found.folder), {"1/model.py": "", "config.pbtxt": 'backend: "python"'})
    assert entry("hf://team/net") == found


def test_external_weights_come_along_and_the_cache_serves_offline(hub, monkeypatch):
    save_with_external_weights(hub.folder / "fp32/big.onnx", location="any name.bin")
    write(hub.folder, {"onnx/model.onnx": scale(1)})
    found = entry("mine=hf://team/net@v2/fp32/big.onnx")
    assert (found.name, fetched(found)) == ("mine", {"fp32/big.onnx", "fp32/any name.bin"})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert entry("mine=hf://team/net@v2/fp32/big.onnx") == found
    with pytest.raises(UserError, match="not in the cache, and HF_HUB_OFFLINE is set"):
        entry("hf://team/net@v2")


def test_the_cache_serves_when_the_hub_refuses(hub, monkeypatch):
    write(hub.folder, {"model.onnx": scale(1)})
    found = entry("hf://team/net")
    assert fetched(found) == {"model.onnx"}
    monkeypatch.setattr(Hub, "do_GET", lambda self: self.answer(403, b""))
    assert entry("hf://team/net") == found


def test_whisper_takes_its_two_graphs(hub):
    graphs = dict.fromkeys(["onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"], scale(1))
    needed = graphs | WHISPER_SETTINGS
    write(hub.folder, needed | {"onnx/decoder_model.onnx": scale(2)})
    found = entry("hf://team/net")
    assert (found.task, fetched(found)) == ("transcription", set(needed))


@pytest.mark.parametrize(
    ("address", "files", "message"),
    [
        ("hf://team/other", [], "does not exist, or needs an HF_TOKEN"),
        ("hf://team/net@v9", [], "no such revision"),
        ("hf://team/net", ["pytorch_model.bin"], "holds no ONNX file, and no model.safetensors"),
        ("hf://team/net", ["a.onnx", "b.onnx"], "add one of these to the address: .*a.onnx"),
        ("hf://team/net/c.onnx", ["a.onnx"], "has no c.onnx"),
        ("hf://team/net/../../c.onnx", [], "inside the model's folder"),
    ],
)
def test_a_wrong_address_is_explained(hub, address, files, message):
    write(hub.folder, dict.fromkeys(files, scale(1)))
    with pytest.raises(UserError, match=message) as raised:
        entry(address)
    assert "\n" not in str(raised.value)


def test_weights_that_the_hub_lacks_are_named(hub):
    save_with_external_weights(hub.folder / "model.onnx")
    (hub.folder / "weights.bin").unlink()
    with pytest.raises(UserError, match=r"lacks the file 'weights\.bin'"):
        entry("hf://team/net")


def test_a_file_that_the_cache_lacks_offline_is_named(hub, monkeypatch):
    save_with_external_weights(hub.folder / "model.onnx")
    Path(entry("hf://team/net").folder, "weights.bin").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"needs the file 'weights\.bin'.*HF_HUB_OFFLINE"):
        entry("hf://team/net")


@pytest.mark.parametrize("rest", ["refs/pr/1", "refs%2Fpr%2F1", "refs/pr/1/onnx/model.onnx"])
def test_a_revision_may_have_slashes(hub, rest):
    write(hub.folder, {"onnx/model.onnx": scale(1)})
    assert fetched(entry(f"hf://team/net@{rest}")) == {"onnx/model.onnx"}
    with pytest.raises(UserError, match="no such revision"):
        entry(f"hf://team/net@{rest.replace('1', '2')}")


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again(hub, status):
    write(hub.folder, {"model.onnx": scale(1)})
    hub.refusals += [
        (part, status) for part in ("/revision/", "/revision/", "/tree/", "model.onnx")
    ]
    assert fetched(entry("hf://team/net")) == {"model.onnx"}
    assert not hub.refusals
    hub.refusals += [("/revision/", status)] * 50
    with pytest.raises(UserError, match=f"keeps answering with status {status}"):
        entry("hf://team/net@v2")


def test_a_tokenizer_that_lies_only_beside_the_graph_is_found(hub):
    config = {"architectures": ["BertForSequenceClassification"], "id2label": {0: "no", 1: "yes"}}
    beside = {"onnx/config.json": config, "onnx/tokenizer.json": {"version": "1.0"}}
    write(hub.folder, {"onnx/model.onnx": encoder(["logits"]), "config.json": config, **beside})
    assert entry("hf://team/net").task == "text-classification"


def test_nobody_is_told_to_install_the_extra_for_an_export_that_it_would_refuse(hub, monkeypatch):
    monkeypatch.setattr(exports, "is_installed", lambda: False)
    config = {"model_type": "dpt", "architectures": ["DPTForDepthEstimation"]}
    write(hub.folder, {"model.safetensors": "weights", "config.json": config})
    with pytest.raises(UserError, match="none of the tasks that can be exported"):
        entry("hf://team/net")


def test_without_the_extra_the_error_gives_the_commands(hub, monkeypatch):
    monkeypatch.setattr(exports, "is_installed", lambda: False)
    monkeypatch.setattr(sys, "prefix", "/usr")
    write(hub.folder, {"model.safetensors": "weights"})
    command = r"pip install '.\[export\]'.*ortserve export {} {} && ortserve serve"
    with pytest.raises(UserError, match=command.format("hf://team/net@v2", "net-onnx")):
        entry("hf://team/net@v2")
    with pytest.raises(UserError, match=command.format(hub.folder, "hub-onnx")):
        entry(hub.folder)
    # The README's way of starting, in which the pip on PATH is another environment's.
    monkeypatch.setattr(sys, "prefix", str(Path(__file__).parents[2] / ".venv"))
    with pytest.raises(UserError, match=r"/scripts/setup'? export.*/scripts/ortserve'? export hf"):
        entry("hf://team/net@v2")


NAMED = {"README.md": "---\nbase_model: team/net\n---\n"}
ORIGINAL = pooled("Normalize", cls_token=True) | {TRANSFORMER: {"max_seq_length": 9}}


@pytest.fixture
def original(hub):
    provenance._settings_of.cache_clear()
    write(hub.folder, ORIGINAL | {"config.json": BERT | {"hidden_size": 8}})
    yield hub
    provenance._settings_of.cache_clear()


@pytest.mark.parametrize(
    "files",
    [
        NAMED,
        {"README.md": "\ufeff---\r\nbase_model:\r\n- team/net\r\n---\r\n"},
        {"README.md": "# No header", "config.json": BERT | {"_name_or_path": "team/net"}},
        NAMED | {"config.json": BERT | {"_name_or_path": "other/base"}},
        NAMED | {"config.json": BERT | {"architectures": ["MPNetForMaskedLM"]}},
        NAMED | {"modules.json": ORIGINAL["modules.json"]},
    ],
)
def test_a_copy_takes_the_files_that_it_lacks_from_its_original(original, tmp_path, files):
    found = entry(text_model(tmp_path / "copy", files))
    (pooling,) = found.load_spec.reductions
    assert (pooling.kind, found.task_options["max_length"]) == ("first_token", 9)
    assert found.task_report[0].reason == "team/net/1_Pooling/config.json"


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"config.json": BERT | {"_name_or_path": "/home/me/net"}}, "names an original"),
        ({"README.md": "---\nbase_model: other/base\n---\n"}, "does not exist"),
        (NAMED | {"config.json": BERT | {"hidden_size": 4}}, "another hidden_size"),
        ({"README.md": "---\nbase_model: team/net\nbase_model_relation: finetune\n---"}, "further"),
    ],
)
def test_a_copy_with_no_original_refuses_texts(original, tmp_path, files, reason):
    assert reason in entry(text_model(tmp_path / "copy", files)).task_options["refusal"]


def test_vectors_never_depend_on_whether_the_hub_answers(original, tmp_path, monkeypatch):
    pooling = {"onnx/model.onnx": encoder(["sentence_embedding"])}
    copy = text_model(tmp_path / "copy", NAMED | pooling)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert "`max_length: N`" in entry(copy).task_options["refusal"]
    online = entry(copy)
    assert online.task_options["max_length"] == 9
    provenance._settings_of.cache_clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert entry(copy) == online


def test_a_bulk_run_never_joins_vectors_from_other_settings_of_the_original(original, tmp_path):
    def identity(found):
        served = ServedModel(load_id=1, entry=found, traits=None, signature=Signature())
        first, whole = digests(found)
        return Identity(input="", model=first, options={}, files=whole, revision=revision(served))

    copy = text_model(tmp_path / "copy", NAMED)
    found = entry(copy)
    now = identity(found)
    # An earlier release borrowed nothing.
    earlier = identity(replace(found, task_options={}))
    assert "a release that answers differently" in now.difference(earlier)
    provenance._settings_of("team/net").joinpath(TRANSFORMER).write_text('{"max_seq_length": 7}')
    assert now.difference(identity(entry(copy))) == "another model"
