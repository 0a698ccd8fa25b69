"""Which wheels of ONNX Runtime are installed, and the commands that add what a GPU needs."""

import contextlib
import shlex
import sys
from importlib import metadata, util
from pathlib import Path

TENSORRT = "tensorrt-cu13-libs>=10.14,<11"


def installed_wheels() -> dict[str, str]:
    """The version of each ONNX Runtime distribution that is installed."""
    versions = {}
    for name in ("onnxruntime", "onnxruntime-gpu"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def wheel_problem() -> str | None:
    wheels = installed_wheels()
    if len(wheels) < 2:
        return None
    again = shlex.quote(f"onnxruntime-gpu=={wheels['onnxruntime-gpu']}")
    return (
        "Both onnxruntime and onnxruntime-gpu are installed, and they overwrite each other's "
        f"files. Keep one: {_pip('uninstall')} onnxruntime onnxruntime-gpu && "
        f"{_pip('install')} {again}"
    )


def install_command() -> str:
    """The command that adds the `cuda` extra to the environment that is running."""
    checkout = Path(__file__).resolve().parents[2]
    setup = checkout / "scripts" / "setup"
    if setup.exists() and Path(sys.prefix).resolve() == (checkout / ".venv").resolve():
        return f"{shlex.quote('scripts/setup' if Path.cwd() == checkout else str(setup))} cuda"
    version = installed_wheels()["onnxruntime-gpu"]
    return f"{_pip('install')} {shlex.quote(f'onnxruntime-gpu[cuda,cudnn]=={version}')}"


def tensorrt_command() -> str:
    """A plain install takes a later release than the one that ONNX Runtime links."""
    return f"{_pip('install')} {shlex.quote(TENSORRT)}"


def _pip(verb: str) -> str:
    python = shlex.quote(sys.executable)
    if util.find_spec("pip"):
        return f"{python} -m pip {verb}"
    return f"uv pip {verb} --python {python}"
