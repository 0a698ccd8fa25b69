"""The manual says what the product does."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

from ortserve.app.cli.reference import page
from tests.serving import Server, free_port, wait_until
from tests.snippets import follow

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")]


@pytest.mark.timeout(600)
def test_the_readmes_commands_work_as_pasted(tmp_path):
    serve, ask, test = re.findall(r"```sh\n(.*?)\n```", PAGES[0].read_text(), re.S)
    port = free_port()
    environment = os.environ | {"ORTSERVE_PORT": str(port)}
    with open(tmp_path / "log", "w") as log:
        process = subprocess.Popen(shlex.split(serve), cwd=ROOT, env=environment, stderr=log)
    try:
        wait_until(Server(process, port, tmp_path / "log").is_ready, 500)
        reply = subprocess.check_output(ask.replace(":8000", f":{port}"), shell=True)
    finally:
        process.terminate()
        assert process.wait(60) == 0
    vector = json.loads(reply)["data"][0]["embedding"]
    assert (len(vector), np.linalg.norm(vector)) == (384, pytest.approx(1, abs=1e-5))

    one_test = f"{__file__}::test_the_reference_is_current"
    result = subprocess.run([test, "-n0", one_test], cwd=ROOT, capture_output=True, text=True)
    assert "1 passed" in result.stdout, result.stderr


def test_the_walk_throughs(tmp_path):
    headings = "A Hub model", "From scikit-learn", "A Triton repository"
    assert follow("start.md", tmp_path, *headings) == 8


def test_the_first_pipeline(tmp_path):
    assert follow("how-to/pipelines.md", tmp_path) == 3


def test_the_reference_is_current():
    assert (ROOT / "docs/reference/commands.md").read_text() == page(), "run scripts/reference"


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_somewhere(path):
    prose = re.sub(r"```.*?```|`[^`]*`", "code", path.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = path.parent / file if file else path
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
