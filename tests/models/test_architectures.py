"""Which task a folder is for, and what one that no task fits is told."""

import json
import sys

import pytest

from ortserve.app.catalogue import Catalogue
from ortserve.app.catalogue.reading import read_folder
from ortserve.app.errors import UserError
from ortserve.app.formats import checkpoints, exports
from tests.graphs import save, scale


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"architectures": ["VitsModel"], "sampling_rate": 1}, "no task fits its architecture"),
        ({"architectures": ["CLIPModel"], "vision_config": {}}, "a graph for each encoder"),
        ({"architectures": ["DPTForDepthEstimation"]}, "is for depth estimation, which no task"),
    ],
)
def test_a_folder_that_no_task_fits_is_told_why(tmp_path, config, words):
    save(scale(2, ("batch", 1)), tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer.json").write_text("{}")
    (entry,) = read_folder("m", tmp_path, "fp32")
    assert entry.task == "tensors" and words in entry.warnings[0]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"architectures": ["DPTForDepthEstimation"]}, "none of the tasks that can be exported"),
        ({"architectures": ["BertModel"], "auto_map": {"AutoModel": "a.B"}}, "its own code"),
        ({"architectures": ["BertModel"], "quantization_config": {"bits": 4}}, "is quantised"),
        (
            {"architecture": "eva02", "num_classes": 2, "pretrained_cfg": {"tag": ""}},
            "only with timm: .* install .*timm",
        ),
        ({"architectures": ["Dinov2Model"], "image_size": 8}, "holds PyTorch weights"),
    ],
)
def test_an_export_is_advised_only_where_it_would_begin(tmp_path, monkeypatch, config, words):
    monkeypatch.setattr(checkpoints, "find_spec", lambda name: None)
    monkeypatch.setattr(exports, "is_installed", lambda: False)
    (tmp_path / "model.safetensors").write_text("")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "any"} | config))
    with pytest.raises(UserError, match=words):
        Catalogue([str(tmp_path)], "fp32")


@pytest.mark.parametrize(
    ("torch", "ending"), [("2.13.0", "timm torch==2.13.0"), ("2.13.0+cpu", "of cpu builds")]
)
def test_timm_is_advised_with_the_torchvision_of_this_pytorch(monkeypatch, torch, ending):
    monkeypatch.setattr(exports, "find_spec", bool)
    monkeypatch.setattr(exports, "version", lambda name: torch)
    advice = exports.how_to_add_timm()
    assert sys.executable in advice and f"torch=={torch}" in advice and advice.endswith(ending)
