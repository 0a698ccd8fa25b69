"""The files that a model is made of: its own, and those that hold its external weights."""

import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import onnx

Stamp = tuple[int, ...]


class External(NamedTuple):
    # As the model names them.
    files: tuple[str, ...] = ()
    # Whether some belong to a branch, a loop's body or a function.
    nested: bool = False


def external(model: Path) -> External:
    return _external(model, stamp(model))


def files_of(model: Path) -> list[Path]:
    return [model, *(model.parent / name for name in external(model).files)]


def stamp(path: Path) -> Stamp:
    """Differs whenever the file does, and is empty for none. Cached functions take it too."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stamps(model: str | Path) -> list[Stamp]:
    return list(map(stamp, files_of(Path(model))))


def content_digest(model: str | Path) -> str:
    parts = (file_digest(file, stamp(file)) for file in files_of(Path(model)))
    return hashlib.sha256("".join(parts).encode()).hexdigest()


@functools.lru_cache(maxsize=4096)
def mentions(path: Path, version: Stamp, word: bytes) -> bool:
    # In pieces, between which other threads can run.
    with path.open("rb") as file:
        tail = b""
        while chunk := file.read(1 << 20):
            if word in tail + chunk:
                return True
            tail = chunk[-len(word) :]
    return False


@functools.lru_cache(maxsize=4096)
def file_digest(path: Path, version: Stamp) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.lru_cache(maxsize=4096)
def _external(path: Path, version: Stamp) -> External:
    if not may_have_external(path):
        return External()
    if (content := path.read_bytes())[4:8] == b"ORTM":
        return External()
    import onnx

    own, nested = locations(onnx.load_model_from_string(content))
    for name in own | nested:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise OSError(f"its weights file {name!r} lies outside the model's folder")
    return External(tuple(sorted(own | nested)), bool(nested))


def may_have_external(model: Path) -> bool:
    """External weights are named under this key. Without it, the model need not be parsed."""
    return mentions(model, stamp(model), b"\x0a\x08location")


def locations(model: "onnx.ModelProto") -> tuple[set[str], set[str]]:
    """The files that its graph names, and those that branches, loops and functions name."""
    sparse = (t for each in model.graph.sparse_initializer for t in (each.values, each.indices))
    own, nested = _locations([*model.graph.initializer, *sparse], model.graph.node)
    for function in model.functions:
        nested = nested.union(*_locations((), function.node))
    return own, nested


def _locations(
    initializers: Iterable["onnx.TensorProto"], nodes: Iterable["onnx.NodeProto"]
) -> tuple[set[str], set[str]]:
    """The files that a graph names itself, and those that the graphs within it name."""
    attributes = [attribute for node in nodes for attribute in node.attribute]
    tensors = [*initializers, *(t for each in attributes for t in (each.t, *each.tensors))]
    graphs = [g for each in attributes for g in (each.g, *each.graphs) if g.node or g.initializer]
    own = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    return own, {
        name for g in graphs for part in _locations(g.initializer, g.node) for name in part
    }
