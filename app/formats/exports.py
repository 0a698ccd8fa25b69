"""Has a PyTorch model exported into the cache, once. PyTorch stays in a process of its own."""

import logging
import shlex
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import Stamps
from ortserve.app.formats.stamps import check_unchanged
from ortserve.workers.ipc import cache

WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
# Settings and vocabularies. A SentencePiece model is a protocol buffer, and no pickle.
SMALL_FILES = ("*.json", "*.jinja", "vocab.txt", "merges.txt", "*.model", "*.codes")
_CHECKOUT = Path(__file__).resolve().parents[2]
# Part of an export's name: raise it when earlier exports should no longer be served.
_REVISION = 1
_LIBRARIES = ("torch", "transformers", "sentence_transformers", "onnxscript")

log = logging.getLogger("ortserve")


def is_installed() -> bool:
    return all(map(find_spec, _LIBRARIES))


def has_weights(folder: Path) -> bool:
    return any((folder / name).is_file() for name in WEIGHTS)


def how_to_install() -> str:
    if _runs_from_checkout():
        return shlex.join([str(_CHECKOUT / "scripts/setup"), "export"])
    return "in ortserve's source folder: pip install '.[export]'; or use the image's export target"


def how_to_add_timm() -> str:
    """It brings torchvision, which must neither replace PyTorch nor be built for another."""
    installer = [sys.executable, "-m", "pip", "install"]
    if _runs_from_checkout():
        installer = [str(_CHECKOUT / ".venv/bin/uv"), "pip", "install", "--python", sys.executable]
    if not find_spec("torch"):
        return f"add the extra `export` ({how_to_install()}), then: {shlex.join(installer)} timm"
    command = shlex.join([*installer, "timm", f"torch=={(release := version('torch'))}"])
    if build := release.partition("+")[2]:
        command += f", with --extra-index-url set to PyTorch's own index of {build} builds"
    return command


def _runs_from_checkout() -> bool:
    """As the README starts it. Neither this environment's pip nor `ortserve` is then on PATH."""
    return Path(sys.prefix).resolve() == (_CHECKOUT / ".venv").resolve()


def _advice(source: str, name: str) -> str:
    """The commands that turn `source` into a served model."""
    folder = shlex.quote(f"{name}-onnx")
    program = "ortserve"
    if _runs_from_checkout():
        program = shlex.quote(str(_CHECKOUT / "scripts/ortserve"))
    commands = f"{program} export {shlex.quote(source)} {folder} && {program} serve {folder}"
    return f"Add the extra `export` ({how_to_install()}), then: {commands}"


def place(*original: object) -> Path:
    """The folder of the export of a commit or of some files. It exists only once it is whole."""
    return cache.place("export", *original, _REVISION)


def make(folder: Path, source: str, name: str, shown: str, stamps: Stamps | None = None) -> None:
    """Unless it is there already, and whole. It stays in use while this process runs.

    `stamps` are of the files that its place was named for.
    """

    def build(draft: Path) -> None:
        if not is_installed():
            problem = f"{shown} holds PyTorch weights, and no ONNX file"
            raise UserError(f"{problem}. {_advice(shown, name)}")
        log.info("%s has no ONNX file, so it is exported, once, to %s", shown, folder)
        _run(source, draft, shown)
        check_unchanged(shown, stamps or {})

    cache.keep(folder, build, name)


def _run(source: str, folder: Path, shown: str) -> None:
    """The child prints a line for each step, and ends when its input closes."""
    command = [sys.executable, "-P", "-m", "ortserve.app.export", source, str(folder)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, errors="replace"
    ) as child:
        problem = ""
        for line in child.stdout or ():
            if problem or line.startswith("Error: "):
                problem += line.removeprefix("Error: ")
            else:
                log.info("export: %s", line.rstrip())
        if status := child.wait():
            ended = "was killed, perhaps for its memory" if status < 0 else "failed"
            raise UserError(
                problem.strip().replace(source, shown) or f"the export of {shown} {ended}"
            )
