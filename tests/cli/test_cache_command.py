import re

import pytest
from typer.testing import CliRunner

from ortserve.app.cli import cli
from ortserve.app.errors import UserError
from tests.graphs import lookup_table, save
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
        assert re.fullmatch(r"Freed 2(\.0\d+)? MiB\.\n", cache("clean", "two"))
        assert listed() == {"one": True, "three": False}
        assert "Kept what a running server uses for one." in cache("clean")
        assert listed() == {"one": True}
        cache("clean", "--all")
        assert not [*(tmp_path / "cache").iterdir()]
