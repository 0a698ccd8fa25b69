"""Which files tie a run's progress to its model."""

import json
import shutil
from types import SimpleNamespace

import pytest

from ortserve.app.catalogue.migration import digests, revision
from ortserve.app.catalogue.reading import read_folder
from ortserve.app.formats.entry import ModelEntry
from tests.bulk.files import WEIGHTS, linear
from tests.graphs import save


def digest(folder):
    return digests(read_folder("m", folder, "fp32")[-1]).whole


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "m/graphs/new").mkdir(parents=True)
    save(linear(), tmp_path / "m/graphs/new/a.onnx")
    return tmp_path / "m"


@pytest.fixture
def pipeline(folder):
    (folder / "pipeline.py").write_text("async def predict(models): ...")
    (folder / "model.yaml").write_text("models: {a: {file: graphs/new/a.onnx}}")
    return folder


def test_the_settings_of_a_graph_in_a_subfolder_count(folder):
    (folder / "model.yaml").write_text("file: graphs/new/a.onnx")
    before = digest(folder)
    assert digest(shutil.copytree(folder, folder.with_name("moved"))) == before
    (folder / "model.yaml").write_text("file: graphs/new/a.onnx\nprecision: fp16")
    assert digest(folder) != before


def test_a_pipelines_graph_counts_wherever_it_lies(pipeline):
    before = digest(pipeline)
    assert digest(shutil.copytree(pipeline, pipeline.with_name("moved"))) == before
    save(linear(-WEIGHTS), pipeline / "graphs/new/a.onnx")
    assert digest(pipeline) != before


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("scaler.pkl", True),
        ("means.npy", True),
        ("tokenizer/tokenizer.json", True),
        ("run.log", False),
        (".pipeline.py", False),
        ("out.shard-00000-of-00002.npy", False),
        ("out.npy.partial/state.json", False),
    ],
)
def test_what_a_pipeline_may_read_counts_and_what_a_run_writes_does_not(pipeline, name, counts):
    before = digest(pipeline)
    (pipeline / name).parent.mkdir(exist_ok=True)
    (pipeline / name).write_text("1")
    assert (digest(pipeline) != before) == counts


@pytest.mark.parametrize("cropped", [False, True])
def test_a_run_whose_segformer_pictures_were_cropped_does_not_resume(tmp_path, cropped):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"do_center_crop": cropped}))
    options = {"image": {"processor": "Segformer"}}
    entry = ModelEntry(name="m", folder=str(tmp_path), load_spec=None, task_options=options)
    assert revision(SimpleNamespace(entry=entry)) == cropped
