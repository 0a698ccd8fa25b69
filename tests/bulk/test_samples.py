"""`samples` of model.yaml become the inputs that the model's own task would make."""

import json

import numpy as np
import pytest
from PIL import Image

from ortserve.app.catalogue.migration import digests
from ortserve.app.catalogue.reading import read_folder, watched_files
from ortserve.app.errors import UserError
from tests import graphs
from tests.graphs import node, tensor
from tests.speech import RATE, encode
from tests.tasks.test_ctc import TOKENS, spelling_model


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTSERVE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "m/seen").mkdir(parents=True)
    (tmp_path / "m/model.yaml").write_text("samples: seen")
    return tmp_path / "m"


def prepared(folder, **settings):
    for name, values in settings.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return dict(np.load(read_folder("m", folder, "int8")[0].load_spec.samples))


def test_pictures_get_the_mask_and_the_floats_that_the_graph_takes(folder):
    inputs = [
        tensor("pixel_values", "FP16", ["rows", 3, "height", "width"]),
        tensor("pixel_mask", "INT64", ["rows", "height", "width"]),
    ]
    nodes = [node("ReduceMean", ["pixel_values"], ["logits"], axes=[2, 3], keepdims=0)]
    model = graphs.build(nodes, inputs, [tensor("logits", "FP16", ["rows", 3])], [])
    graphs.save(model, folder / "model.onnx")
    Image.new("RGB", (9, 9), "white").save(folder / "seen/a.png")
    rows = prepared(
        folder,
        config={"architectures": ["ViTForImageClassification"], "model_type": "vit"},
        preprocessor_config={"size": {"height": 4, "width": 6}},
    )
    np.testing.assert_array_equal(rows["0/pixel_mask"], np.ones((1, 4, 6), "i8"), strict=True)
    np.testing.assert_array_equal(rows["0/pixel_values"], np.ones((1, 3, 4, 6), "f2"), strict=True)


def test_the_starts_of_recordings_are_normalised_and_a_broken_one_is_named(folder):
    graphs.save(spelling_model(), folder / "model.onnx")
    (folder / "seen/a.wav").write_bytes(encode(np.sin(np.arange(7 * RATE, dtype="f4") / 9) / 4))
    [sound] = prepared(
        folder,
        config={"architectures": ["Wav2Vec2ForCTC"], "conv_stride": [5, 64]},
        vocab={token: number for number, token in enumerate(TOKENS)},
    ).values()
    assert sound.shape == (1, 5 * RATE) and sound.std() == pytest.approx(1, abs=1e-3)
    (folder / "seen/b.wav").write_text("no sound")
    with pytest.raises(UserError, match=r"samples: .*b\.wav"):
        prepared(folder)


def test_samples_are_watched_and_count_for_the_digest(folder):
    graphs.save(graphs.scale(3), folder / "model.onnx")
    (folder / "model.yaml").write_text("samples: seen/rows.npy")
    seen = []
    for value in (1, 2, 1):
        np.save(folder / "seen/rows.npy", np.full((2, 4), value, "f4"))
        seen.append(digests(read_folder("m", folder, "int8")[0]).whole)
    assert seen[0] == seen[2] != seen[1] and folder / "seen/rows.npy" in watched_files(folder)
    (folder / "model.yaml").write_text("samples: seen")
    assert folder / "seen/rows.npy" in watched_files(folder)


def test_whisper_refuses_them_by_name(folder):
    (folder / "model.yaml").write_text("samples: seen\ntask: transcription")
    with pytest.raises(UserError, match="samples does not apply"):
        prepared(folder)
