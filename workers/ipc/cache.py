"""Files derived from a model, kept on disk under a name that follows from its content.

An entry is a folder that appears whole, by a rename, and never changes afterwards. One that has
changed all the same is built again. Any entry may be deleted while no server runs. Beyond a size
limit, those that were used longest ago are.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from ortserve.workers.ipc import checksums
from ortserve.workers.ipc.boot import CACHE_SIZE
from ortserve.workers.ipc.logs import log
from ortserve.workers.ipc.weights import content_digest, stamps

# Deleting a smaller entry, such as a trial's verdict, would free nothing and cost a trial.
_SMALL_BYTES = 1 << 16

# In bytes. A worker sets it as it starts.
limit = CACHE_SIZE
# The entries that this process has been given and may yet open, each under a shared lock.
_in_use: dict[Path, int] = {}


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
    before = stamps(source_path)
    key = hashlib.sha256(repr((content_digest(source_path), key_parts)).encode()).hexdigest()[:32]

    def build_in(draft: Path) -> None:
        build(draft / name)
        # It would be kept under the old content's name, and served for that ever after.
        if stamps(source_path) != before:
            raise OSError(f"{Path(source_path).name} changed while it was being read")

    return keep(folder() / key, build_in, Path(source_path).name) / name


def keep(entry: Path, build: Callable[[Path], None], model: str) -> Path:
    """The entry, whole and in use. Where it is not there, `build` fills an empty folder."""
    with entry.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if built := not checksums.is_whole(entry):
            _build(entry, build, model)
        os.utime(entry)
        if entry in _in_use:
            os.close(_in_use.pop(entry))
        _in_use[entry] = os.open(entry, os.O_RDONLY)
        fcntl.flock(_in_use[entry], fcntl.LOCK_SH)
    if built:
        _trim(folder())
    return entry


def _build(entry: Path, build: Callable[[Path], None], model: str) -> None:
    if entry.exists():
        log.warning("%s: the cache entry %s is not whole, so it is made again", model, entry)
    draft = entry.with_suffix(".draft")
    for leftover in (draft, entry):
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir()
    try:
        build(draft)
        checksums.seal(draft, model)
        draft.rename(entry)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def release() -> None:
    """The files that `cached` gave have been opened, so their entries may be deleted."""
    while _in_use:
        os.close(_in_use.popitem()[1])


def _trim(root: Path) -> None:
    entries = []
    for entry in root.glob("[0-9a-f]" * 32):
        # Another process may be deleting it.
        with contextlib.suppress(OSError):
            size = sum(file.stat().st_size for file in entry.rglob("*") if file.is_file())
            entries.append((entry.stat().st_mtime_ns, size, entry))
    excess = sum(size for _, size, _ in entries) - limit
    for _, size, entry in sorted(entries):
        if excess > 0 and size > _SMALL_BYTES and _delete_unless_used(entry):
            excess -= size


def _delete_unless_used(entry: Path) -> bool:
    try:
        with entry.with_suffix(".lock").open("w") as lock, contextlib.ExitStack() as stack:
            descriptor = os.open(entry, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            for each in (lock.fileno(), descriptor):
                fcntl.flock(each, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # By a rename, so that a crash leaves no entry without its weights.
            shutil.rmtree(entry.with_suffix(".draft"), ignore_errors=True)
            shutil.rmtree(entry.rename(entry.with_suffix(".draft")))
    except OSError:
        return False
    return True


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


def content_bytes(model_path: str | Path) -> int:
    """The size of the model and of the external weights that it names."""
    return sum(size for _, size, *_ in stamps(model_path))


def _is_writable(path: Path) -> bool:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(path, os.W_OK)


@functools.cache
def _private_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="ortserve-cache-"))
