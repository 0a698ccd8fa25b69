import os
import shutil
import subprocess
import sys

import msgspec
import onnx
import pytest

from ortserve.app.catalogue import Catalogue
from ortserve.app.errors import NotFound, UserError
from ortserve.app.formats import outline
from ortserve.app.formats.entry import ModelEntry
from tests.graphs import save, scale
from tests.models.layouts import entries, entry, save_with_external_weights, triton_model, write


def test_a_file_is_named_by_its_stem(tmp_path, monkeypatch):
    path = save(scale(2), tmp_path / "café v1.2.onnx")
    monkeypatch.chdir(tmp_path)
    found = entry(path.name, precision="fp16")
    assert (found.name, found.version, found.task) == ("café v1.2", "1", "tensors")
    assert (found.load_spec.path, found.load_spec.precision) == (str(path), "fp16")
    assert found.triton is None


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["only.onnx"], "only.onnx"),
        (["only.onnx", "._only.onnx"], "only.onnx"),
        (["a.onnx", "model.onnx"], "model.onnx"),
        (["onnx/model.onnx", "onnx/model_quantized.onnx"], "onnx/model.onnx"),
        (["model.onnx", "checkpoints/old.onnx"], "model.onnx"),
    ],
)
def test_a_folder_serves_its_obvious_file(tmp_path, files, chosen):
    folder = write(tmp_path / "net", dict.fromkeys(files, scale(2)))
    found = entry(f"{folder}/")
    assert (found.name, found.load_spec.path) == ("net", str(folder / chosen))


def test_the_current_folder_has_its_own_name(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "net", {"model.onnx": scale(2)}))
    assert entry(".").name == "net"


def test_an_equals_sign_renames_unless_it_is_part_of_the_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(scale(2), tmp_path / "lr=0.1" / "epoch=3.onnx")
    assert entry("lr=0.1/epoch=3.onnx").name == "epoch=3"
    assert entry("best=lr=0.1/epoch=3.onnx").name == "best"
    assert entry("best=lr=0.1").name == "best"


def test_a_renamed_triton_model_keeps_its_config(tmp_path):
    folder = triton_model(tmp_path / "net", 'name: "net" max_batch_size: 3')
    found = entry(f"other={folder}")
    assert (found.name, found.load_spec.declared.max_rows) == ("other", 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone.onnx"], "gone.onnx does not exist$"),
        (["x=gone.onnx"], "^gone.onnx does not exist"),
        (["x="], "'' does not exist"),
        (["Xenova/all-MiniLM-L6-v2"], "write hf://Xenova/all-MiniLM-L6-v2"),
        (["ftp://host/models"], "only local paths, hf://, s3://"),
        (["hf://name"], "not of the form"),
        (["dangling.onnx"], "is a link to nowhere, which does not exist"),
        (["empty"], "empty holds no model"),
        (["several"], r"several models \(a.onnx, b.onnx\)"),
        (["repo/net/config.pbtxt"], "name its folder"),
        (["a/model.onnx", "b/model.onnx"], "two models are named 'model': a/model.onnx and b/"),
        (["repo", "net=a"], "two models are named 'net'"),
        (["x=repo"], "is a repository"),
        (["my/name=a"], "'my/name' cannot name a model"),
        (["pointer.onnx"], "git lfs pull"),
    ],
)
def test_a_mistaken_argument_is_explained(tmp_path, monkeypatch, arguments, message):
    names = ["a/model.onnx", "b/model.onnx", "several/a.onnx", "several/b.onnx"]
    write(tmp_path, dict.fromkeys(names, scale(2)))
    write(tmp_path, {"pointer.onnx": "version https://git-lfs.github.com/spec/v1\n"})
    triton_model(tmp_path / "repo/net", "")
    (tmp_path / "empty").mkdir()
    (tmp_path / "dangling.onnx").symlink_to("nowhere")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        entries(*arguments)


def test_a_repository_is_rescanned_and_its_clutter_skipped(tmp_path):
    catalogue = Catalogue([str(tmp_path)], "fp32", allow_empty=True)
    assert catalogue.names() == []
    triton_model(tmp_path / "versioned")
    triton_model(tmp_path / ".staging")
    write(tmp_path, {"plain/net.onnx": scale(2), "docs/index.md": "", "stray.onnx": scale(2)})
    assert catalogue.names() == ["plain", "versioned"]
    assert [(e.name, e.triton is None) for e in entries(tmp_path)] == [
        ("plain", True),
        ("versioned", False),
    ]
    shutil.rmtree(tmp_path / "versioned")
    assert catalogue.names() == ["plain"]
    assert catalogue.fingerprint("versioned") is None


@pytest.mark.parametrize(
    "name",
    ["..", ".", "", "../outside", "net/1", "net/../../outside", "{outside}", "a\0", "x" * 999],
)
def test_no_name_leaves_the_repository(tmp_path, name):
    triton_model(tmp_path / "repo/net")
    outside = triton_model(tmp_path / "outside")
    with pytest.raises(NotFound):
        Catalogue([str(tmp_path / "repo")], "fp32").read(name.format(outside=outside))


def test_a_model_that_cannot_be_read_is_not_taken_for_removed(tmp_path):
    first, second = (triton_model(tmp_path / name / name).parent for name in "ab")
    catalogue = Catalogue([str(first), str(second)], "fp32")
    triton_model(second / "a")
    assert catalogue.fingerprint("a") is not None
    with pytest.raises(UserError, match="two models are named 'a'"):
        catalogue.read("a")
    second.rename(tmp_path / "unmounted")
    assert catalogue.fingerprint("b") is not None
    with pytest.raises(UserError, match="cannot be read"):
        catalogue.read("b")


def test_a_missing_weights_file_is_named(tmp_path):
    path = save_with_external_weights(tmp_path / "net.onnx")
    assert entry(path).load_spec.path == str(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(UserError, match=r"keeps its weights in 'weights\.bin', and that file is"):
        entry(path)


@pytest.mark.parametrize("argument", ["net", "net/model.onnx"])
@pytest.mark.parametrize("changed", ["model.onnx", "weights.bin", "model.yaml", "names.txt"])
def test_the_fingerprint_follows_the_files_that_matter(tmp_path, argument, changed):
    folder = write(tmp_path / "net", {"model.yaml": "labels: {y: names.txt}", "names.txt": "a"})
    save_with_external_weights(folder / "model.onnx")
    catalogue = Catalogue([f"m={tmp_path / argument}"], "fp32")
    before = catalogue.fingerprint("m")
    catalogue.read("m")
    write(folder, {"server.log": "started", "answers.json": {}})
    assert catalogue.fingerprint("m") == before
    # The same size and date, as `cp -p` or a volume's update leaves.
    shutil.copy2(folder / changed, folder / "new")
    os.replace(folder / "new", folder / changed)
    assert catalogue.fingerprint("m") != before


@pytest.mark.parametrize("changed", ["pipeline.py", "plain/cut.py", "steps/deep/join.py"])
def test_the_fingerprint_follows_the_code_that_a_pipeline_may_import(tmp_path, changed):
    write(tmp_path, {"pipeline.py": "", "steps/__init__.py": "", changed: ""})
    catalogue = Catalogue([f"m={tmp_path}"], "fp32")
    before = catalogue.fingerprint("m")
    write(tmp_path, {changed: "SIZE = 2"})
    assert catalogue.fingerprint("m") != before


def test_a_new_version_changes_the_fingerprint(tmp_path):
    folder = triton_model(tmp_path / "net")
    catalogue = Catalogue([str(tmp_path)], "fp32")
    before = catalogue.fingerprint("net")
    write(folder, {".2.partial/model.onnx": scale(2)})
    assert catalogue.fingerprint("net") == before
    (folder / ".2.partial").rename(folder / "2")
    assert catalogue.fingerprint("net") != before


def test_roots_cover_a_link_and_its_target(tmp_path):
    real = triton_model(tmp_path / "real/net").parent
    (tmp_path / "link").symlink_to(real)
    roots = Catalogue([str(tmp_path / "link")], "fp32").roots()
    assert set(roots) == {str(tmp_path / "link"), str(real.resolve())}


def test_an_entry_crosses_a_pipe_unchanged(tmp_path):
    config = 'max_batch_size: 2 output { name: "y" label_filename: "l.txt" } dynamic_batching {}'
    found = entry(write(triton_model(tmp_path / "net", config), {"l.txt": "é\nb"}))
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(found), type=ModelEntry) == found


def test_a_local_model_needs_no_heavy_library(tmp_path):
    program = (
        "import sys, ortserve.app.catalogue as c, ortserve.app.formats.signature;"
        "c.Catalogue(sys.argv[1:], 'fp32').read('net');"
        "print(*{'onnx', 'onnxruntime', 'huggingface_hub'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", program, triton_model(tmp_path / "net")]
    assert subprocess.check_output(command, text=True).strip() == ""


def test_a_large_file_is_parsed_by_another_process(tmp_path, monkeypatch):
    path = save_with_external_weights(tmp_path / "net.onnx")
    expected = outline.outline(shutil.copyfile(path, tmp_path / "small.onnx"))
    monkeypatch.setattr(outline, "LARGE_BYTES", 0)
    monkeypatch.delattr(onnx, "load_from_string")
    assert outline.outline(path) == expected
    assert expected.weights == ("weights.bin",)
    path.write_bytes(b"not a model")
    with pytest.raises(UserError, match="not an ONNX model"):
        outline.outline(path)
