"""The last commit, installed with pip outside the checkout."""

import os
import re
import sys

import numpy as np
import pytest

from tests import graphs
from tests.deploy.programs import ROOT, run, running
from tests.serving import Server, free_port, wait_until

UV = ROOT / ".venv/bin/uv"
PAGE = ROOT / "app/ingress/http/page/static"


@pytest.fixture(params=["*.whl", "*.tar.gz", "git"])
def requirement(request, tmp_path):
    if request.param == "git":
        return f"git+file://{ROOT}"
    run("git", "clone", ROOT, tmp_path / "clone")
    run(UV, "build", tmp_path / "clone", "--out-dir", tmp_path / "dist")
    [file] = (tmp_path / "dist").glob(request.param)
    return file


def test_it_serves_a_model_and_the_page(requirement, tmp_path):
    venv, home, port, log = tmp_path / "venv", tmp_path / "home", free_port(), tmp_path / "log"
    run(UV, "venv", "--seed", "--python", sys.executable, venv)
    # pip takes minutes to unpack these, and still checks that they are all that is needed.
    run(UV, "pip", "install", "--python", venv, "--requirements", ROOT / "pyproject.toml")
    run(venv / "bin/pip", "install", "--no-compile", requirement, cwd=tmp_path)
    [record] = venv.glob("lib/*/site-packages/ortserve-*.dist-info/RECORD")
    installed = {line.partition("/")[0] for line in record.read_text().splitlines()}
    assert installed == {"ortserve", record.parent.name, ".."}
    graphs.save(graphs.scale(2), home / "double.onnx")
    # A user's own files may have the names of the package's parts.
    for name in ("app.py", "workers.py"):
        (home / name).write_text("raise SystemExit('the wrong module')")
    first = re.search(r"scripts/ortserve (.*)", (ROOT / "README.md").read_text())[1].split()
    command = (venv / "bin/ortserve", *first, "double.onnx", "--workers=1", f"--port={port}")
    # Downloads may need the machine's own settings.
    env = os.environ | {"HOME": str(home), "PYTHONPATH": ""}
    with running(*command, log=log, cwd=home, env=env) as process:
        server = Server(process, port, log)
        wait_until(server.is_ready, 300)
        assert server.infer("double", x=np.ones((1, 4), np.float32))["y"].tolist() == [[2] * 4]
        embedded = server.http.post("/v1/embeddings", json={"input": "A small boat"}).json()
        assert len(embedded["data"][0]["embedding"]) == 384
        page = server.http.get("/", headers={"Accept": "text/html"})
        assert page.status_code == 200 and page.headers["content-type"].startswith("text/html")
        assert "<script" in page.text
        parts = [f"page/{f.name}" for f in PAGE.iterdir() if f.suffix != ".html"]
        for link in (*parts, "status", "docs"):
            assert server.http.get(link).status_code == 200, link
    assert process.returncode == 0, server.log()
