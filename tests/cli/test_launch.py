"""`ortserve.serve`, and the user's own package named `app`."""

import subprocess
import sys

import httpx
import psutil
import pytest

import ortserve


def test_a_block_has_a_ready_server_whose_pipeline_imports_its_authors_app(tmp_path, monkeypatch):
    (tmp_path / "project/app").mkdir(parents=True)
    (tmp_path / "project/app/__init__.py").write_text("")
    (tmp_path / "project/app/rules.py").write_text("FACTOR = 3")
    (tmp_path / "thrice").mkdir()
    (tmp_path / "thrice/pipeline.py").write_text(
        "from app.rules import FACTOR\nasync def predict(models, x: int): return FACTOR * x"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "project"))
    monkeypatch.setenv("ORTSERVE_API_KEY", "that of another server")
    with ortserve.serve(tmp_path / "thrice", workers=1, watch=True, grpc_port=None) as server:
        url = f"{server.url}/v1/models/thrice:predict"
        reply = httpx.post(url, json={"instances": [{"x": 2}]}, trust_env=False)
        assert reply.json() == {"predictions": [6]}
        processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children(True)]
    assert not [process for process in processes if process.is_running()]


def test_a_server_that_cannot_start_says_why(tmp_path):
    with pytest.raises(ortserve.StartError, match="holds no model"), ortserve.serve(tmp_path):
        pass


def test_importing_it_loads_no_library_and_changes_no_setting():
    code = (
        "import os, sys; before = dict(os.environ); from ortserve import serve; "
        "print(before == os.environ, {'numpy', 'httpx', 'ortserve.app'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True set()\n"
