"""Runs the snippets of a page of the manual, in order, as a reader would.

A block that opens with `# path` is saved there. `ortserve serve` takes the last server's place.
A `text` block holds lines that the block before it prints, with `...` for anything.
"""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from tests.serving import free_port, serving, wait_until

DOCS = Path(__file__).parents[1] / "docs"


def follow(page, folder, *headings):
    """Given headings, only the blocks that stand directly under them. Returns how many ran."""
    sections = re.split(r"^#+ (?=[A-Z])", (DOCS / page).read_text(), flags=re.M)
    text = "".join(s for s in sections if not headings or s.partition("\n")[0] in headings)
    ports = {"8000": free_port(), "8001": free_port()}
    text = re.sub(r"\b800[01]\b", lambda port: str(ports[port[0]]), text)
    blocks, printed = re.findall(r"^```(sh|python|text)\n(.*?)^```", text, re.S | re.M), ""
    with contextlib.chdir(folder), contextlib.ExitStack() as server:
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
    if not line.startswith("ortserve serve"):
        return _run("bash", "-c", line.replace("curl ", "curl --fail-with-body --noproxy '*' "))
    server.close()
    arguments = shlex.split(line, comments=True)[2:]
    # It may have models to export first.
    wait_until(server.enter_context(serving(*arguments, port=port, wait=False)).is_ready, 900)
    return ""


def _run(*command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "ORTSERVE_DEVICE": "cpu", "no_proxy": "127.0.0.1,localhost"}
    result = subprocess.run(command, capture_output=True, text=True, env=env, timeout=600)
    assert result.returncode == 0, f"{command[-1]}\n{result.stdout}{result.stderr}"
    return result.stdout


def main():
    """Every page that needs neither Docker nor a cluster, in one folder."""
    pages = ["start.md", "reference/api.md", *sorted(DOCS.glob("how-to/*.md"))]
    with tempfile.TemporaryDirectory() as folder:
        Image.radial_gradient("L").save(Path(folder, "photo.jpg"))
        shutil.copy(DOCS.parent / "tests/recordings/cards-5.ogg", Path(folder, "meeting.ogg"))
        shutil.copytree(DOCS.parent / "tests/recordings", Path(folder, "calls"))
        for page in sys.argv[1:] or pages:
            print(f"{page}: {follow(page, folder)} blocks", flush=True)


if __name__ == "__main__":
    main()
