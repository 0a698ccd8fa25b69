"""The little that must be known of a graph before any worker opens it."""

import functools
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError

from ortserve.app.errors import UserError
from ortserve.app.formats.files import inside
from ortserve.workers.ipc.weights import Stamp, locations, may_have_external, stamp

_LFS_POINTER = b"version https://git-lfs"
# Protobuf holds the interpreter while it parses, so no thread spares the scheduler's loop. From
# this size, a file is parsed by a process of its own.
LARGE_BYTES = 16 << 20


@dataclass(frozen=True)
class Outline:
    # Those that a request must give.
    inputs: tuple[str, ...]
    # Each output's rank, where the graph states it.
    outputs: dict[str, int | None]
    # Files of external weights, relative to the model's folder.
    weights: tuple[str, ...]


def outline(model: Path) -> Outline:
    return _outline(model, stamp(model))


def weight_files(model: Path) -> tuple[str, ...]:
    return outline(model).weights if model.suffix != ".ort" and may_have_external(model) else ()


def check_complete(model: Path) -> None:
    """Name what is missing, which ONNX Runtime's own errors do poorly."""
    if not model.is_file():
        raise UserError(f"{model} does not exist")
    _refuse_placeholder(model)
    for name in weight_files(model):
        path = inside(model.parent, name, f"{model}: the location of external weights")
        if not os.path.isfile(path):
            raise UserError(f"{model} keeps its weights in {name!r}, and that file is missing")
        _refuse_placeholder(path)


def _refuse_placeholder(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise UserError(f"{path} is only a Git LFS pointer; run `git lfs pull` to fetch it")


@functools.lru_cache(maxsize=4096)
def _outline(model: Path, version: Stamp) -> Outline:
    if model.suffix == ".ort":
        model = _as_onnx(model)
    found = (
        _parse(model.read_bytes()) if model.stat().st_size < LARGE_BYTES else _parse_apart(model)
    )
    if found is None:
        raise UserError(f"{model} is not an ONNX model, or is damaged or incomplete")
    return found


def _as_onnx(model: Path) -> Path:
    """The copy that a worker will serve. Making it takes a session, so not in this process."""
    command = [sys.executable, "-P", "-m", "ortserve.workers.portable", str(model)]
    done = subprocess.run(command, capture_output=True, start_new_session=True)
    if done.returncode:
        raise UserError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return Path(os.fsdecode(done.stdout))


def _parse_apart(model: Path) -> Outline | None:
    with model.open("rb") as file:
        command = [sys.executable, "-P", "-m", __name__]
        done = subprocess.run(command, stdin=file, capture_output=True, start_new_session=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UserError(f"{model} cannot be read: {cause or f'exit status {done.returncode}'}")
    found: Outline | None = msgspec.json.decode(done.stdout, type=Outline | None)
    return found


def _parse(content: bytes) -> Outline | None:
    import onnx

    try:
        proto = onnx.load_from_string(content)
    except DecodeError:
        return None
    graph = proto.graph
    constants = {tensor.name for tensor in graph.initializer}
    types = {output.name: output.type.tensor_type for output in graph.output}
    return Outline(
        inputs=tuple(value.name for value in graph.input if value.name not in constants),
        outputs={n: len(t.shape.dim) if t.HasField("shape") else None for n, t in types.items()},
        weights=tuple(sorted(set().union(*locations(proto)))),
    )


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(_parse(sys.stdin.buffer.read())))
