import json
import re
from pathlib import Path
from typing import get_args

import jsonschema
import pytest
import yaml

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import Port
from ortserve.app.formats.manifest import (
    Datatype,
    Manifest,
    ModelSection,
    ReductionSection,
    json_schema,
    read_manifest,
)
from ortserve.workers.ipc.load_spec import Declared, LoadSpec, Reduction
from ortserve.workers.ipc.tensors import DTYPES
from tests.graphs import scale
from tests.models.layouts import entries, entry, triton_model, write

DOCS = Path(__file__).parents[2] / "docs"
# Every later release must read this as it is read here.
FORMAT_1 = """\
format: 1
name: café
file: second.onnx
task: tensors
devices: [cpu, "cuda:1"]
precision: fp16
tf32: false
forms: none
sample: sample.npz
independent_rows: true
harmless_padding: false
max_rows: 7
labels:
  y: étiquettes.txt
reductions:
  - {name: best, source: y, kind: top_k, k: 2, axes: [1], keep_source: true}
"""


def folder_with(tmp_path, text):
    files = {"first.onnx": scale(1), "second.onnx": scale(2), "sample.npz": b"", "model.yaml": text}
    return write(tmp_path / "net", files | {"étiquettes.txt": "a\nb\nc\nd\n"})


def test_every_key_reaches_the_entry(tmp_path):
    folder = folder_with(tmp_path, FORMAT_1)
    found = entry(folder)
    assert found.load_spec == LoadSpec(
        name="café",
        path=str(folder / "second.onnx"),
        declared=Declared(
            independent_rows=True,
            harmless_padding=False,
            sample=str(folder / "sample.npz"),
            max_rows=7,
        ),
        reductions=(
            Reduction(name="best", source="y", kind="top_k", k=2, axes=(1,), keep_source=True),
        ),
        precision="fp16",
        tf32=False,
        forms="none",
    )
    assert (found.name, found.devices) == ("café", ("cpu", "cuda:1"))
    assert found.labels["y"].lines == ("a", "b", "c", "d")
    assert entry(f"mine={folder}").name == "mine"


@pytest.mark.parametrize(
    "saved",
    [
        FORMAT_1.replace("\n", "\r\n"),
        FORMAT_1.replace("\n", "\r"),
        "\ufeff" + FORMAT_1,
        "---\n# Modèle\n" + FORMAT_1.replace("\n", "  # pourquoi\n\n"),
        FORMAT_1 + "pooling:\nmodels:\n#  old: {}\n",
    ],
)
def test_the_way_it_was_saved_does_not_matter(tmp_path, saved):
    clean = entry(folder_with(tmp_path, FORMAT_1))
    assert entry(folder_with(tmp_path, saved)) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_row: 3", "unknown key 'max_row'; the nearest valid one is 'max_rows'"),
        ("Precision: fp16", "'Precision'; the nearest valid one is 'precision'"),
        ("lables:", "'lables'; the nearest valid one is 'labels'"),
        (
            "reductions: [{name: a, sorce: y, kind: max}]",
            "'reductions[0].sorce'; the nearest valid one is 'source'",
        ),
        (
            "models: {a: {reductions: [{name: a, source: y, kind: max, axis: 1}]}}",
            "'models.a.reductions[0].axis'; the nearest valid one is 'axes'",
        ),
        ("reductions: [{name: a, source: y}]", "the key 'reductions[0].kind' is missing"),
        ("max_rows: 1\ntf32: true\nmax_rows: 2", "line 3: the key 'max_rows' is given twice"),
        ("max_rows: '3'", "max_rows should be a valid integer, but is '3'"),
        ("max_rows: 0", "max_rows should be greater than or equal to 1, but is 0"),
        ("max_rows: 010", "line 1: write 010 in plain decimal"),
        ("precision: half", "should be 'fp32', 'fp16' or 'int8', but is 'half'"),
        ("devices: [gpu]", "devices[0] should be cpu, cuda or cuda:N, but is 'gpu'"),
        ("devices: cpu", "devices should be a list"),
        ("1: 2", "unknown key 1"),
        ("format: 2\nnew_key: 1", "needs a later release"),
        ("# a\xa0b\nmax_rows:\xa03", "line 2: replace the no-break space"),
        ("max_rows:3", "with a space after the colon"),
        ("labels:\n\ty: a.txt", "line 2: YAML allows no tabs"),
        ("name: !!python/name:os.getcwd", "line 1: could not determine a constructor"),
        ("name: 2024-13-45", "is not valid YAML"),
        ("name: café".encode("cp1252"), "line 1: the text is not UTF-8"),
        ("name: net".encode("utf-16"), "the text is not UTF-8"),
        ("file: third.onnx", "file names 'third.onnx', which is not a file"),
        ("file: ../net/first.onnx", "inside the model's folder"),
        ("file: first.onnx\nsample: gone.npz", "sample names 'gone.npz'"),
        ("file: first.onnx\nnormalize: true", "normalize applies only to the task embeddings"),
        ("task: pipeline", "'pipeline.py', which is not a file"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=r"net/model\.yaml.*" + re.escape(message)) as raised:
        entry(folder_with(tmp_path, text))
    assert "\n" not in str(raised.value)


def test_accents_in_a_file_name_match_however_they_are_composed(tmp_path):
    files = {"cafe\u0301.onnx": scale(1), "model.yaml": "file: caf\xe9.onnx"}
    assert Path(entry(write(tmp_path, files)).load_spec.path).samefile(tmp_path / "cafe\u0301.onnx")


def test_a_yml_file_is_not_silently_ignored(tmp_path):
    with pytest.raises(UserError, match=r"rename it to model\.yaml"):
        entry(write(tmp_path, {"model.onnx": scale(1), "model.yml": "max_rows: 1"}))


def test_a_file_takes_the_manifest_only_if_it_is_meant(tmp_path):
    folder = folder_with(tmp_path, FORMAT_1)
    assert entry(folder / "second.onnx").load_spec.declared.max_rows == 7
    assert entry(folder / "first.onnx").load_spec.declared == Declared()


def test_it_has_the_last_word_in_a_triton_folder(tmp_path):
    folder = triton_model(tmp_path / "net", "max_batch_size: 8 dynamic_batching {}")
    write(folder, {"model.yaml": "independent_rows: false\ntf32: false"})
    load_spec = entry(tmp_path).load_spec
    assert (load_spec.declared, load_spec.tf32) == (
        Declared(independent_rows=False, max_rows=8),
        False,
    )
    write(folder, {"model.yaml": "name: other"})
    with pytest.raises(UserError, match="in a repository the folder names the model"):
        entry(tmp_path)


def test_a_pipeline_follows_its_own_models(tmp_path):
    manifest = """
        inputs: [{name: volume, datatype: FP32, shape: [-1, 3]}]
        outputs: [{name: count, datatype: INT64, shape: []}]
        models:
          second: {max_rows: 2, devices: [cpu]}
          third: {file: nested/other.onnx}
    """
    files = {"pipeline.py": "", "nested/other.onnx": scale(3)}
    *owned, pipeline = entries(write(folder_with(tmp_path, manifest), files))
    assert [(e.name, e.owner, e.load_spec.declared.max_rows, e.devices) for e in owned] == [
        ("net/first", "net", None, ()),
        ("net/second", "net", 2, ("cpu",)),
        ("net/third", "net", None, ()),
    ]
    assert (pipeline.name, pipeline.task, pipeline.load_spec) == ("net", "pipeline", None)
    assert pipeline.inputs == (Port(name="volume", datatype="FP32", shape=(-1, 3)),)
    assert entry(tmp_path / "net/second.onnx").load_spec.declared.max_rows == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_rows: 2", "max_rows belongs under models"),
        ("models: {frist: {max_rows: 2}}", "models.frist names 'frist.onnx', which is not a file"),
        ("inputs: [{name: a, datatype: FP32, shape: []}]", "both inputs and outputs"),
    ],
)
def test_a_pipelines_keys_are_checked(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        entries(write(folder_with(tmp_path, text), {"pipeline.py": ""}))


def test_the_published_schema_is_current():
    published = json.loads((DOCS / "model.schema.json").read_text())
    assert published == json.loads(json_schema()), "rewrite it with scripts/reference"
    jsonschema.validate(yaml.safe_load(FORMAT_1), published)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"max_row": 3}, published)


def test_the_manual_has_every_key_and_valid_examples():
    manual = (DOCS / "reference/models.md").read_text()
    keys = [*Manifest.model_fields, *ReductionSection.model_fields]
    assert [key for key in keys if f"`{key}`" not in manual] == []
    examples = re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)
    assert examples
    for example in examples:
        Manifest.model_validate(yaml.safe_load(example))


def test_the_keys_keep_up_with_the_workers():
    assert set(get_args(Datatype)) == set(DTYPES)
    assert set(Declared.__struct_fields__) <= set(ModelSection.model_fields)
    for_tasks = {"internal", "marked_by"}
    assert set(Reduction.__struct_fields__) - for_tasks == set(ReductionSection.model_fields)


def test_a_model_whose_settings_are_all_commented_out_keeps_the_defaults(tmp_path):
    saved = write(tmp_path / "saved", {"model.yaml": "models:\n  a:\n    # max_rows: 1\n"})
    clean = write(tmp_path / "clean", {"model.yaml": "models: {a: {}}"})
    assert read_manifest(saved) == read_manifest(clean)


def test_k_is_refused_where_it_would_be_ignored(tmp_path):
    write(tmp_path, {"model.yaml": "reductions: [{name: a, source: y, kind: max, k: 5}]"})
    with pytest.raises(UserError, match=r"reductions\[0\]: k applies only to the kind top_k"):
        read_manifest(tmp_path)
