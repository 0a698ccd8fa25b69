import os
import shutil
import subprocess
import sys
import tempfile
import time

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from ortserve.app.errors import UserError
from ortserve.app.formats import exports
from ortserve.workers.ipc import cache as entries
from ortserve.workers.ipc import checksums
from ortserve.workers.ipc.cache import cached
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.sessions import open_session
from tests import graphs
from tests.workers.models import CPU, floats, parse


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTSERVE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def derive(source, text, *key):
    return cached(source, *key, build=lambda target: target.write_text(text)).read_text()


def test_an_entry_follows_the_content_and_the_key_but_not_the_name(tmp_path):
    first = graphs.save(graphs.scale(2), tmp_path / "a.onnx")
    assert derive(first, "one") == "one"
    assert derive(graphs.save(graphs.scale(2), tmp_path / "b.onnx"), "two") == "one"
    assert derive(first, "three", "other key") == "three"
    graphs.save(graphs.scale(3), tmp_path / "new.onnx").replace(first)
    assert derive(first, "four") == "four"


def test_beyond_the_limit_the_entries_used_longest_ago_go_unless_they_are_in_use(
    tmp_path, monkeypatch
):
    def get(key, size=100_000):
        time.sleep(0.01)  # Past the tick of the file system's clock.
        return cached(source, key, build=lambda target: target.write_bytes(bytes(size)))

    source = graphs.save(graphs.scale(2), tmp_path / "a.onnx")
    monkeypatch.setattr(entries, "limit", 250_000)
    verdict, first, second = get("verdict", 10), get(1), get(2)
    get(1)
    entries.release()
    third = get(3)
    assert [path.exists() for path in (verdict, first, second, third)] == [1, 1, 0, 1]
    fourth, fifth = get(4), get(5)
    assert [path.exists() for path in (first, third, fourth, fifth)] == [0, 1, 1, 1]
    entries.release()
    assert get(2).stat().st_size == 100_000
    assert [path.exists() for path in (third, fourth, fifth)] == [0, 0, 1]


def test_external_weights_are_part_of_the_content(tmp_path):
    for name, factor in (("a", 2), ("b", 3)):
        (tmp_path / name).mkdir()
        options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
        onnx.save(graphs.scale(np.full(4, factor)), tmp_path / name / "m.onnx", **options)
    assert (tmp_path / "a/m.onnx").read_bytes() == (tmp_path / "b/m.onnx").read_bytes()
    assert [derive(tmp_path / name / "m.onnx", name) for name in "ab"] == ["a", "b"]


def test_a_build_that_fails_leaves_nothing_to_be_mistaken_for_a_result(tmp_path):
    source = graphs.save(graphs.scale(2), tmp_path / "a.onnx")

    def fail(target):
        target.write_text("half")
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        cached(source, build=fail)
    assert derive(source, "whole") == "whole"


def test_processes_that_ask_at_once_share_one_build(tmp_path):
    source = graphs.save(graphs.scale(2), tmp_path / "a.onnx")
    code = """
import os, sys, time
from ortserve.workers.ipc.cache import cached
def build(target):
    target.write_text("half")
    time.sleep(0.3)
    target.write_text(str(os.getpid()))
print(cached(sys.argv[1], build=build).read_text())
"""
    command = [sys.executable, "-c", code, source]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    (builder,) = {int(process.communicate()[0]) for process in processes}
    assert builder in [process.pid for process in processes]


def test_a_home_that_cannot_be_written_gives_way_to_a_temporary_folder(tmp_path, monkeypatch):
    source = graphs.save(graphs.scale(2), tmp_path / "a.onnx")
    monkeypatch.delenv("ORTSERVE_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    # Not even root can make a folder inside a file.
    monkeypatch.setenv("HOME", str(source))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    result = cached(source, build=lambda target: target.write_text("one"))
    assert result.is_relative_to(tmp_path / "temporary")
    assert derive(source, "two") == "one"


def pair(target):
    target.write_text("graph")
    target.with_name("weights").write_text("weights")


def zeroed(entry):
    before = (entry / "weights").stat()
    (entry / "weights").write_bytes(bytes(before.st_size))
    os.utime(entry / "weights", ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "damage",
    [
        zeroed,
        lambda entry: os.truncate(entry / "model.onnx", 0),
        lambda entry: (entry / "weights").unlink(),
        lambda entry: os.truncate(entry / ".entry.json", 0),
    ],
    ids=["zeros", "empty", "missing", "no record"],
)
def test_a_damaged_entry_is_built_again(tmp_path, damage):
    source = graphs.save(graphs.scale(2), tmp_path / "a.onnx")
    entry = cached(source, build=pair).parent
    time.sleep(0.01)  # Past the tick of the file system's clock.
    damage(entry)
    assert cached(source, build=pair).read_text() == "graph"
    assert (entry / "weights").read_text() == "weights"


def test_an_entry_is_read_again_only_once_after_it_was_copied(tmp_path, cache, monkeypatch):
    source, read = graphs.save(graphs.scale(2), tmp_path / "a.onnx"), []
    assert derive(source, "one") == "one"
    checksum = checksums._checksum
    monkeypatch.setattr(checksums, "_checksum", lambda path: read.append(path) or checksum(path))
    assert (derive(source, "two"), read) == ("one", [])
    monkeypatch.setenv("ORTSERVE_CACHE", str(shutil.copytree(cache, tmp_path / "copy")))
    assert [derive(source, "three"), derive(source, "four"), len(read)] == ["one", "one", 1]


def test_an_entry_is_on_the_disk_before_it_has_its_name(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda fd: flushed.append(os.readlink(f"/proc/self/fd/{fd}")))
    entry = cached(graphs.save(graphs.scale(2), tmp_path / "a.onnx"), build=pair).parent
    draft = entry.with_suffix(".draft")
    assert {str(draft), str(draft / "model.onnx"), str(draft / "weights")} <= set(flushed)


def test_an_entry_stays_in_use_for_as_long_as_its_user_lives(tmp_path):
    class Runner:
        pass

    entry = cached(graphs.save(graphs.scale(2), tmp_path / "a.onnx"), build=pair).parent
    entries.release(runner := Runner())
    assert not entries.delete(entry)
    del runner
    assert entries.delete(entry) and not entry.exists()


def test_an_export_counts_against_the_limit_and_a_refused_one_leaves_nothing(
    tmp_path, cache, monkeypatch
):
    def export(source, folder, shown):
        (folder / "model.onnx").write_bytes(bytes(100_000))
        if "bad" in source:
            raise UserError("its answers differ")

    def make(repository):
        name = repository.removeprefix("team/")
        exports.make(folder := exports.place(repository, "c0"), repository, name, repository)
        entries.release()
        return folder

    monkeypatch.setattr(exports, "is_installed", lambda: True)
    monkeypatch.setattr(exports, "_run", export)
    monkeypatch.setattr(entries, "limit", 150_000)
    with pytest.raises(UserError, match="differ"):
        make("team/bad")
    assert not [*cache.iterdir()]
    first, second = make("team/first"), make("team/second")
    assert [*cache.iterdir()] == [second] != [first]
    assert [entry.model for entry in entries.entries()] == ["second"]


def test_a_graph_made_from_an_entry_stores_only_the_weights_that_are_new(tmp_path):
    a, b, c, new = (floats(64, width, seed=width) for width in (256, 128, 512, 64))
    almost = c.copy()
    almost[-1, -1] += 1
    wanted = {"same": c, "joined": np.hstack([b, a]), "new": new, "almost": almost}

    def write(target, weights):
        outputs = ", ".join(f"float[n,?] y{name}" for name in weights)
        body = " ".join(f"y{name} = MatMul(x, {name})" for name in weights)
        model = parse(f"(float[n,64] x) => ({outputs}) {{ {body} }}")
        model.graph.initializer.extend(map(numpy_helper.from_array, weights.values(), weights))
        onnx.save(model, target, save_as_external_data=True, location="weights")

    def answers():
        path = cached(source, build=lambda target: write(target, wanted))
        session = open_session(str(path), LoadSpec(name="m", path=str(path)), CPU)
        return path.parent, session.run(None, {"x": np.eye(64, dtype="f4")})

    def export(draft):
        write(draft / "model.onnx", {"a": a, "b": b, "c": c})

    source = entries.keep(entries.place("export"), export, "m") / "model.onnx"
    folder, got = answers()
    assert all(map(np.array_equal, got, wanted.values()))
    [size] = [entry.size for entry in entries.entries() if entry.path == folder]
    assert 0 < size - new.nbytes - almost.nbytes < 4096
