import os
import re

import pytest
from typer.testing import CliRunner

from ortserve.app.cli import cli
from ortserve.app.errors import UserError
from ortserve.workers.ipc.cache import cached, keep, place, release
from tests.graphs import lookup_table, save, scale
from tests.models.layouts import write
from tests.serving import serving, wait_until

REDUCED = "reductions: [{name: top, source: y, kind: max}]"


def cache(*arguments):
    return CliRunner().invoke(cli, ["cache", *arguments], catch_exceptions=False).output


def listed():
    return {
        name: bool(use) for name, use in re.findall(r"(?m)^(\w+) .* MiB(  in use)?$", cache("list"))
    }


def test_clean_spares_what_a_running_server_uses_unless_told_otherwise(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTSERVE_CACHE", str(tmp_path / "cache"))
    for number, name in enumerate(("one", "two", "three")):
        save(
            lookup_table(number, 2),
            write(tmp_path / "models" / name, {"model.yaml": REDUCED}) / "model.onnx",
        )
    env = {"ORTSERVE_CACHE": str(tmp_path / "cache")}
    with serving(tmp_path / "models", "--allow-model-control", env=env) as server:
        assert listed() == {"one": True, "two": True, "three": True}
        for name in ("two", "three"):
            server.http.post(f"/v2/repository/models/{name}/unload").raise_for_status()
        wait_until(lambda: listed() == {"one": True, "two": False, "three": False})
        with pytest.raises(UserError, match="holds nothing for 'four'"):
            cache("clean", "two", "four")
        assert re.fullmatch(r"Freed 2(\.0\d+)? MiB\.\n", cache("clean", "hf://team/two/"))
        assert listed() == {"one": True, "three": False}
        assert "Kept what a running server uses for one." in cache("clean")
        assert listed() == {"one": True}
        cache("clean", "--all")
        assert not [*(tmp_path / "cache").iterdir()]


def exported(name):
    def build(draft):
        save(lookup_table(len(name), 2), draft / "model.onnx")

    return keep(place("export", name), build, name) / "model.onnx"


def test_an_export_the_graphs_made_from_it_and_its_parts_are_one_model(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTSERVE_CACHE", str(tmp_path))
    monkeypatch.setattr("ortserve.workers.ipc.cache.model", "alias")
    cached(exported("hub"), build=lambda target: save(scale(2), target))
    keep(place("part"), lambda draft: None, "hub/text_encoder")
    release()
    cache("clean", "hub")
    assert not [*tmp_path.iterdir()]


def test_a_lower_size_holds_though_the_server_builds_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTSERVE_CACHE", str(tmp_path / "cache"))
    model = save(scale(2), tmp_path / "m.onnx")
    with serving(model):
        pass
    for name in ("old", "newer"):
        exported(name)
    release()
    os.utime(place("export", "old"), (0, 0))
    with serving(model, "--cache-size", "3MiB"):
        wait_until(lambda: listed() == {"newer": False})
