"""A folder of PyTorch weights is served through its export. tests/export has the real exporter."""

from pathlib import Path

import pytest

from ortserve.app.catalogue import Catalogue
from ortserve.app.errors import UserError
from ortserve.app.formats import exports
from tests.graphs import save, scale
from tests.models.layouts import write


@pytest.fixture
def exported_weights(tmp_path, monkeypatch):
    """Those of each export that was made."""
    made = []

    def export(source, folder, shown):
        made.append((weights := Path(source, "model.safetensors")).read_text())
        save(scale(2, ("batch", 1)), folder / "model.onnx")
        if made[-1] == "half written":
            weights.write_text("written to the end")

    monkeypatch.setenv("ORTSERVE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(exports, "is_installed", lambda: True)
    monkeypatch.setattr(exports, "_run", export)
    return made


def test_a_folder_is_exported_again_only_when_its_model_changes(tmp_path, exported_weights):
    folder = write(tmp_path / "tuned", {"model.safetensors": "first"})
    catalogue = Catalogue([str(folder)])
    (first,), seen = catalogue.read("tuned"), catalogue.fingerprint("tuned")
    write(folder, {"checkpoint-5/model.safetensors": "earlier", "train.log": "loss"})
    assert catalogue.fingerprint("tuned") == seen
    assert Catalogue([f"other={folder}"]).read("other")[0].folder == first.folder
    folders = {first.folder}
    for change in ({"model.safetensors": "second"}, {"generation_config.json": {"num_beams": 1}}):
        write(folder, change)
        assert seen != (seen := catalogue.fingerprint("tuned"))
        folders.add(catalogue.read("tuned")[0].folder)
    assert len(folders) == 3 and exported_weights == ["first", "second", "second"]


def test_an_export_of_weights_that_changed_meanwhile_is_not_kept(tmp_path, exported_weights):
    for _ in range(2):
        folder = write(tmp_path / "tuned", {"model.safetensors": "half written"})
        with pytest.raises(UserError, match=r"model\.safetensors changed while"):
            Catalogue([str(folder)])
    assert len(exported_weights) == 2
