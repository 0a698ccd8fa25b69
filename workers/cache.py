"""Files derived from a model, kept on disk under a name that follows from its content.

An entry is a folder that appears whole, by a rename, and never changes afterwards. Any entry may
be deleted while no server runs.
"""

import fcntl
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path


def cached(
    source_path: str | Path,
    *key_parts: object,
    build: Callable[[Path], None],
    name: str = "model.onnx",
) -> Path:
    """The file that `build` derives from a model. It is built once, whoever asks.

    `build` writes the path that it is given, and may put companions beside it. The key parts must
    have a stable `repr`, and cover everything but the model that the result depends on.
    """
    stamps = _stamps(Path(source_path))
    key = hashlib.sha256(repr((content_digest(source_path), key_parts)).encode()).hexdigest()[:32]
    entry = folder() / key
    result = entry / name
    if result.exists():
        return result
    with entry.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not result.exists():
            draft = entry.with_suffix(".draft")
            for leftover in (draft, entry):
                shutil.rmtree(leftover, ignore_errors=True)
            draft.mkdir()
            try:
                build(draft / result.name)
                # It would be kept under the old content's name, and served for that ever after.
                if _stamps(Path(source_path)) != stamps:
                    raise OSError(f"{Path(source_path).name} changed while it was being read")
                draft.rename(entry)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return result


def folder() -> Path:
    """ORTSERVE_CACHE or the user's cache folder; a temporary one where that is read-only."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    wanted = Path(os.path.expanduser(os.environ.get("ORTSERVE_CACHE") or f"{home}/ortserve"))
    shared = Path(tempfile.gettempdir(), f"ortserve-cache-{os.getuid()}")
    if _is_writable(wanted):
        return wanted.absolute()
    # Models are loaded from here, so a folder that another user laid out will not do.
    if _is_writable(shared) and shared.lstat().st_uid == os.getuid():
        return shared
    return _private_folder()


def content_digest(model_path: str | Path) -> str:
    """A digest of the model and of the external weights that it names."""
    path = Path(model_path)
    digest, weights = _digest_and_weights(path, _stamp(path))
    parts = [digest, *(_file_digest(file, _stamp(file)) for file in weights)]
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def _is_writable(path: Path) -> bool:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(path, os.W_OK)


@functools.cache
def _private_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="ortserve-cache-"))


def _stamps(model: Path) -> list[tuple[int, ...]]:
    own = _stamp(model)
    return [own, *map(_stamp, _digest_and_weights(model, own)[1])]


def _stamp(path: Path) -> tuple[int, ...]:
    """Passed to the cached functions below so that a changed file is read again."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.lru_cache(maxsize=256)
def _file_digest(path: Path, stamp: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.lru_cache(maxsize=256)
def _digest_and_weights(path: Path, stamp: tuple[int, ...]) -> tuple[str, tuple[Path, ...]]:
    content = path.read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    # External weights are named under this key. Without it, there is no need to parse the model.
    if b"\x0a\x08location" not in content or content[4:8] == b"ORTM":
        return digest, ()
    import onnx
    from onnx.external_data_helper import _get_all_tensors

    tensors = _get_all_tensors(onnx.load_model_from_string(content))
    names = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    return digest, tuple(path.parent / name for name in sorted(names))
