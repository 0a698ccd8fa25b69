"""Exports, and files derived from a model, kept on disk under a name that follows from a key.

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
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ortserve.workers.ipc import checksums
from ortserve.workers.ipc.boot import CACHE_SIZE
from ortserve.workers.ipc.logs import log
from ortserve.workers.ipc.weights import content_digest, stamps

# Deleting a smaller entry, such as a trial's verdict, would free nothing and cost a trial.
_SMALL_BYTES = 1 << 16
# Entries with their drafts, which alone count against the limit; and copies of buckets.
_OWN, _OTHERS = ("[0-9a-f]" * 32 + "*", "exports/*"), ("buckets/*",)

# In bytes. Each process that builds entries sets it as it starts.
limit = CACHE_SIZE
# The name of the model that this process is loading, under which new entries are listed.
model = ""
# The entries that this process has been given and may yet open, each under a shared lock.
_in_use: dict[Path, int] = {}
_scratch: list[Path] = []


class CacheEntry(NamedTuple):
    used_at: int
    size: int
    path: Path
    model: str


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
    source, before = Path(source_path), stamps(source_path)
    origin = _entry_of(source)

    def build_in(draft: Path) -> None:
        build(draft / name)
        # It would be kept under the old content's name, and served for that ever after.
        if stamps(source) != before:
            raise OSError(f"{source.name} changed while it was being read")
        if origin:
            from ortserve.workers.ipc.sharing import share_weights

            share_weights(draft, source)

    # An export and all that follows from it are listed as one, whatever name it is served under.
    listed_as = (origin and checksums.model_of(origin)) or model or source.stem
    return keep(place(content_digest(source), key_parts), build_in, listed_as) / name


def is_own(path: Path) -> bool:
    """Whether the file is an entry's, and so never changes."""
    return _entry_of(path) is not None


def _entry_of(path: Path) -> Path | None:
    return next((up for up in path.parents if up.match(_OWN[0]) and up.parent == folder()), None)


def place(*key: object) -> Path:
    """Where the entry with this key is, if it has been built."""
    return folder() / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def keep(entry: Path, build: Callable[[Path], None], model: str) -> Path:
    """The entry, whole and in use. Where it is not there, `build` fills an empty folder."""
    with _locked(entry, fcntl.LOCK_EX):
        if built := not checksums.is_whole(entry):
            _build(entry, build, model)
        os.utime(entry)
        if entry in _in_use:
            os.close(_in_use.pop(entry))
        _in_use[entry] = os.open(entry, os.O_RDONLY)
        fcntl.flock(_in_use[entry], fcntl.LOCK_SH)
    if built:
        trim()
    return entry


def release(user: object = None) -> None:
    """The entries that this process was given may be deleted: at once, or when `user` is freed."""
    while _in_use:
        descriptor = _in_use.popitem()[1]
        if user is None:
            os.close(descriptor)
        else:
            weakref.finalize(user, os.close, descriptor)


@contextlib.contextmanager
def scratch() -> Iterator[None]:
    """Whatever this process caches within the block is gone after it."""
    with tempfile.TemporaryDirectory(prefix="ortserve-") as temporary:
        _scratch.append(Path(temporary))
        try:
            yield
        finally:
            _scratch.pop()


def entries(patterns: tuple[str, ...] = _OWN + _OTHERS) -> list[CacheEntry]:
    """Those used longest ago come first."""
    found = []
    for path in filter(Path.is_dir, (path for each in patterns for path in folder().glob(each))):
        # Another process may be deleting it.
        with contextlib.suppress(OSError):
            size = sum(file.lstat().st_size for file in path.rglob("*") if not file.is_dir())
            found.append(CacheEntry(path.stat().st_mtime_ns, size, path, checksums.model_of(path)))
    return sorted(found)


def is_in_use(entry: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(entry, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def delete(entry: Path, *, even_in_use: bool = False) -> bool:
    """False for one that is being built, or is in use. Raises OSError."""
    with contextlib.suppress(BlockingIOError), _locked(entry, fcntl.LOCK_EX | fcntl.LOCK_NB):
        if even_in_use or not is_in_use(entry):
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(entry)
            return True
    return False


@contextlib.contextmanager
def _locked(entry: Path, how: int) -> Iterator[None]:
    """The right to build or delete the entry, and its draft. No file is left behind."""
    path = entry.with_suffix(".lock")
    while True:
        with path.open("w") as lock:
            fcntl.flock(lock, how)
            # Its last holder has removed it, and another process may have locked a new one.
            if os.fstat(lock.fileno()).st_nlink:
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return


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


def trim() -> None:
    """Deletes what is beyond the limit."""
    counted = entries(_OWN)
    excess = sum(entry.size for entry in counted) - limit
    for entry in counted:
        with contextlib.suppress(OSError):
            if excess > 0 and entry.size > _SMALL_BYTES and delete(entry.path):
                excess -= entry.size


def folder() -> Path:
    """ORTSERVE_CACHE or the user's cache folder; a temporary one where that is read-only."""
    if _scratch:
        return _scratch[-1]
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
    return sum(stamp[1] for stamp in stamps(model_path) if stamp)


def _is_writable(path: Path) -> bool:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(path, os.W_OK)


@functools.cache
def _private_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="ortserve-cache-"))
