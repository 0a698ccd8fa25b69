"""Runs the snippets of a page of the manual, in order, as a reader would.

A block that opens with `# path` is saved there. `ortserve serve` takes the last server's place.
A `text` block holds lines that the block before it prints, with `...` for anything.
"""

import contextlib
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from PIL import Image

from tests.serving import free_port, serving, wait_until

DOCS = Path(__file__).parents[1] / "docs"
LEFT_OUT = {
    "design.md": "tests/tasks/test_new_task.py runs its task",
    "design/gpu.md": "it needs a GPU",
    "how-to/deployment.md": "it needs Docker and a cluster; see scripts/check-deploy",
    "performance.md": "its commands are benchmarks",
}
# These use the model and the repository that start.md has the reader make.
AFTER_START = {"how-to/fleet.md", "how-to/triton.md", "reference/api.md", "reference/monitoring.md"}
SERVE = re.compile(r"((?:\w+=\S+ +)*)ortserve serve (.*)")


def follow(page, folder, *headings):
    """Given headings, only the blocks that stand directly under them. Returns how many ran."""
    sections = re.split(r"^#+ (?=[A-Z])", (DOCS / page).read_text(), flags=re.M)
    text = "".join(s for s in sections if not headings or s.partition("\n")[0] in headings)
    with contextlib.chdir(folder), socket.socket() as collector, contextlib.ExitStack() as server:
        collector.bind(("127.0.0.1", 0))  # So that spans reach no real collector.
        ports = {"8000": free_port(), "8001": free_port(), "4318": collector.getsockname()[1]}
        text = re.sub(r"\b(800[01]|4318)\b", lambda port: str(ports[port[0]]), text)
        blocks, printed = re.findall(r"^```(sh|python|text)\n(.*?)^```", text, re.S | re.M), ""
        for language, code in blocks:
            if path := re.match(r"# (\S+\.\w+)\n", code):
                Path(path[1]).parent.mkdir(exist_ok=True)
                Path(path[1]).write_text(code)
            elif language == "python":
                printed = _run(sys.executable, "-c", code)
            elif language == "sh":
                lines = code.replace("\\\n", "").splitlines()
                printed = "".join(_command(line, server, ports["8000"]) for line in lines)
            elif language == "text":
                for line in code.splitlines():
                    assert re.search(".*".join(map(re.escape, line.split("..."))), printed), printed
    return len(blocks)


def _command(line, server, port):
    if not (serve := SERVE.match(line)):
        return _run("bash", "-c", line.replace("curl ", "curl --fail-with-body --noproxy '*' "))
    server.close()
    env = dict(variable.split("=", 1) for variable in serve[1].split())
    started = serving(*shlex.split(serve[2], comments=True), env=env, port=port, wait=False)
    # It may have models to export first.
    wait_until(server.enter_context(started).is_ready, 900)
    return ""


def _run(*command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "ORTSERVE_DEVICE": "cpu", "no_proxy": "127.0.0.1,localhost"}
    result = subprocess.run(command, capture_output=True, text=True, env=env, timeout=600)
    assert result.returncode == 0, f"{command[-1]}\n{result.stdout}{result.stderr}"
    return result.stdout


def main():
    """The pages that are named, or else every page that has snippets, in one folder."""
    every = ["start.md", *sorted(str(path.relative_to(DOCS)) for path in DOCS.glob("**/*.md"))]
    with tempfile.TemporaryDirectory() as folder:
        Image.radial_gradient("L").save(Path(folder, "photo.jpg"))
        shutil.copy(DOCS.parent / "tests/recordings/cards-5.ogg", Path(folder, "meeting.ogg"))
        shutil.copytree(DOCS.parent / "tests/recordings", Path(folder, "calls"))
        for page in sys.argv[1:] or dict.fromkeys(every):
            if page in LEFT_OUT:
                print(f"{page}: left out, since {LEFT_OUT[page]}", flush=True)
                continue
            if page in AFTER_START and not Path(folder, "models").exists():
                follow("start.md", folder, "From scikit-learn", "A Triton repository")
            # A page that cleans the cache must not clean that of whoever runs this.
            cleans = "\nortserve cache clean" in (DOCS / page).read_text()
            with mock.patch.dict(
                os.environ, {"ORTSERVE_CACHE": f"{folder}/cache"} if cleans else {}
            ):
                print(f"{page}: {follow(page, folder)} blocks", flush=True)


if __name__ == "__main__":
    main()
