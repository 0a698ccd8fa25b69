"""What `export` keeps and refuses, and the export that `serve hf://...` makes by itself."""

import json
import re
import shutil

import pytest
import torch
import transformers as hf

from ortserve.app.errors import UserError
from ortserve.app.export import export_model, graphs
from ortserve.app.export.backbones import replace_timm_resnet
from tests.export.originals import labelled, save_text
from tests.models.layouts import write
from tests.models.stand_in_hub import running_hub
from tests.serving import ortserve, serving


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    return save_text(folder, hf.BertForTokenClassification, **labelled("O", "B-X", "I-X"))


def export(source, folder, task=None):
    export_model(str(source), folder, task, print)


def test_serve_exports_a_hub_model_once_and_works_beside_transformers(original, tmp_path):
    text = "Zoë flew to São Paulo."
    expected = hf.pipeline("ner", str(original))(text, aggregation_strategy="simple")
    body = {"inputs": text, "parameters": {"aggregation_strategy": "simple"}}
    shutil.copytree(original, tmp_path / "hub")
    for unwanted in ("modeling_net.py", "pytorch_model.bin"):
        (tmp_path / "hub" / unwanted).write_text("raise SystemExit")
    env = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    with running_hub(tmp_path / "hub") as hub:
        for offline in "01":
            env |= {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": offline}
            with serving("hf://team/net", env=env) as server:
                got = server.http.post("/models/net", json=body).json()
                steps = ("Downloading model.safetensors", "Exporting", "They agree")
                assert [step in server.log() for step in steps] == [offline == "0"] * 3
            assert got and got == [
                e | {"score": pytest.approx(e["score"], abs=1e-4)} for e in expected
            ]
    assert not [*(tmp_path / "cache").rglob("*.py"), *(tmp_path / "cache").rglob("*.bin")]
    doctor = ortserve("doctor")
    assert doctor.returncode == 0 and "no conflict" in doctor.stdout, doctor.stdout


def test_an_export_with_other_answers_is_not_kept(original, tmp_path, monkeypatch):
    write_graph = graphs._write

    def write_askew(graph, folder, dynamo):
        bias = graph.network.classifier.bias
        bias.data += 0.1
        write_graph(graph, folder, dynamo=False)
        bias.data -= 0.1

    monkeypatch.setattr(graphs, "_write", write_askew)
    with pytest.raises(UserError, match=r"none was kept.*logits differs from the original's"):
        export(original, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_torch_export_takes_over_where_tracing_fixes_a_shape(
    original, tmp_path, monkeypatch, capsys
):
    forward = hf.BertForTokenClassification.forward

    def with_a_plain_number(self, input_ids, attention_mask, token_type_ids):
        result = forward(self, input_ids, attention_mask, token_type_ids)
        rows = len(input_ids) if torch.jit.is_tracing() else input_ids.shape[0]
        return {"logits": result.logits.reshape(rows, -1, 3)}

    monkeypatch.setattr(hf.BertForTokenClassification, "forward", with_a_plain_number)
    (tmp_path / "empty/.empty.draft").mkdir(parents=True)
    export(original, tmp_path / "empty")
    assert re.search(r"by tracing failed: \S.*\nExporting by torch.export", capsys.readouterr().out)
    assert {"model.onnx", "model.yaml", "tokenizer.json"} < {
        p.name for p in (tmp_path / "empty").iterdir()
    }


def test_a_decoder_with_no_padding_token_is_exported_as_a_classifier(tmp_path, capsys):
    save_text(tmp_path / "net", hf.LlamaForSequenceClassification, pad_token_id=None)
    export(tmp_path / "net", tmp_path / "out")
    assert "They agree" in capsys.readouterr().out
    assert json.loads((tmp_path / "out/config.json").read_text())["pad_token_id"] is None


def changed(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))


def own_code(folder):
    (folder / "net.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    changed(folder, model_type="own", auto_map={"AutoConfig": "net.Config"})


def own_module(folder):
    (folder / "net.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    (folder / "modules.json").write_text('[{"type": "net.Module", "path": "", "name": "0"}]')


def own_activation(folder):
    kinds = {"": "Transformer", "1_Dense": "Dense"}
    modules = [{"type": f"sentence_transformers.models.{kinds[p]}", "path": p} for p in kinds]
    dense = {"activation_function": "net.Swish"}
    write(folder, {"modules.json": json.dumps(modules), "1_Dense/config.json": dense})


@pytest.mark.parametrize(
    ("spoil", "task", "message"),
    [
        (own_code, None, "needs its own code"),
        (lambda f: changed(f, auto_map={"AutoModel": "net.Bert"}), None, "own code, net.Bert"),
        (own_activation, "embeddings", "needs its own code, net.Swish"),
        (own_module, None, "needs its own code, net.Module"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), None, "is a pickle"),
        (lambda f: (f / "tokenizer.json").unlink(), None, "tokenizer"),
        (lambda f: (f / "model.safetensors").write_text("cut"), None, "cannot be loaded"),
        (lambda f: changed(f, architectures=["BertForPreTraining"]), None, "PreTraining.*--task"),
        (lambda f: None, "question-answering", "no weights for qa_outputs"),
        (lambda f: None, "ner", "must be one of .*token-classification"),
    ],
)
def test_what_cannot_be_exported_is_explained(original, tmp_path, spoil, task, message):
    spoil(source := shutil.copytree(original, tmp_path / "source"))
    with pytest.raises(UserError, match=message):
        export(source, tmp_path / "out", task)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
    assert not (source / "ran").exists()


def test_a_folder_with_files_in_it_is_left_alone(original):
    with pytest.raises(UserError, match="already exists"):
        export(original, original)


def test_timms_names_for_a_resnet_all_find_their_weights():
    config = hf.DetrConfig(backbone="resnet18")
    renaming = replace_timm_resnet(config)["key_mapping"]
    with torch.device("meta"):
        wanted = {
            f".model.{name}" for name in hf.ResNetBackbone(config.backbone_config).state_dict()
        }
    layers = ["conv1", "bn1", *(f"layer{n}.0.downsample.{m}" for n in "234" for m in "01")]
    layers += [
        f"layer{n}.{b}.{kind}"
        for n in "1234"
        for b in "01"
        for kind in ("conv1", "bn1", "conv2", "bn2")
    ]
    names = {f".model.{layer}.weight" for layer in layers}
    for pattern, new in renaming.items():
        names = {re.sub(pattern, new, name) for name in names}
    assert names == {name for name in wanted if name.endswith(".weight")}
