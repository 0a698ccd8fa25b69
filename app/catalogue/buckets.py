"""Keeps a local copy of s3://, gs:// or az://, from which models are read like any others.

A model's files enter the copy together, once all have arrived and none has changed meanwhile. Each
keeps its object's size and date, which is all the record there is of what has been downloaded.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from ortserve.app.errors import UserError
from ortserve.app.settings import MIB, size_text
from ortserve.workers.ipc import cache, checksums
from ortserve.workers.ipc.logs import log

SCHEMES = ("s3://", "gs://", "az://")
_TRIES = 3
# A bucket dates its objects to the second, so a second change within one would pass unseen.
_DATE_SECONDS = 1.1

# By path under the address: each object's size and date.
Listing: TypeAlias = dict[str, tuple[int, int]]


class Mirror:
    def __init__(self, address: str) -> None:
        self.address = address.rstrip("/")
        scheme, _, remote = self.address.partition("://")
        if not remote or {"", ".", ".."} & {*remote.split("/")}:
            raise UserError(f"{address} is not of the form {scheme}://bucket[/path]")
        # A file brings those whose names begin with its own, as external weights' usually do.
        self._only = PurePosixPath(remote).name if remote.endswith((".onnx", ".ort")) else ""
        self._remote = remote.removesuffix(f"/{self._only}") if self._only else remote
        # Each top folder is then a model of its own, which need not wait for the others.
        self.is_repository = False
        # Held while files enter the copy, and by whoever reads a model from it.
        self.installing = threading.Lock()
        self._fetching: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._seen: dict[str, Listing] = {}
        with self._reporting():
            self._store, endpoint = _connect(scheme)
            home, claim = _claim_folder(f"{endpoint} {self.address}")
            self.release = weakref.finalize(self, os.close, claim)
            checksums.name(home, self.address)
            self._incoming = home / "incoming"
            shutil.rmtree(self._incoming, ignore_errors=True)
            self.folder = home / "files" / PurePosixPath(self._remote).name
            for folder in (self._incoming, self.folder):
                folder.mkdir(parents=True, exist_ok=True)
        self.path = self.folder / self._only

    def fetch(self, part: str = "") -> None:
        """Bring the whole copy up to date, or one top folder of it. Raises UserError."""
        with self._reporting():
            for _ in range(_TRIES):
                if self._update(part, self._list(part)):
                    return
        raise UserError(f"{self.address} keeps changing while it is being downloaded")

    def poll(self) -> list[str]:
        """The parts that differ from the copy, and have stayed as they are since the last poll."""
        with self._reporting():
            seen, local = self._by_part(self._list("")), self._by_part(self._local(""))
        earlier, self._seen = self._seen, seen
        return [p for p in seen | local if local.get(p) != seen.get(p) == earlier.get(p)]

    def _by_part(self, listing: Listing) -> dict[str, Listing]:
        parts: dict[str, Listing] = {}
        for name, facts in listing.items():
            top, within, _ = name.partition("/")
            if within or not self.is_repository:
                parts.setdefault(top if self.is_repository else "", {})[name] = facts
        return parts

    def _list(self, part: str) -> Listing:
        from pyarrow.fs import FileSelector

        base = f"{self._remote}/{part}".rstrip("/")
        selector = FileSelector(base, allow_not_found=bool(part), recursive=not self._only)
        listing = {}
        for found in self._store.get_file_info(selector):
            name = found.path.removeprefix(f"{self._remote}/")
            # This also keeps a key with ".." in it from leading out of the copy.
            hidden = any(step[:1] in ("", ".") for step in name.split("/"))
            if found.is_file and not hidden and name.startswith(self._only):
                listing[name] = found.size, found.mtime_ns
        return listing

    def _local(self, part: str) -> Listing:
        listing = {}
        for parent, _, names in os.walk(self.folder / part):
            for path in (Path(parent, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    listing[str(path.relative_to(self.folder))] = status.st_size, status.st_mtime_ns
        return listing

    def _update(self, part: str, wanted: Listing) -> bool:
        """False, with the copy as it was, if the bucket changed meanwhile."""
        with self._fetching[part], tempfile.TemporaryDirectory(dir=self._incoming) as incoming:
            local = self._local(part)
            if local == wanted:
                return True
            new = {name: facts for name, facts in wanted.items() if local.get(name) != facts}
            if new:
                size = size_text(sum(size for size, _ in new.values()))
                log.info("downloading %s of %s", size, f"{self.address}/{part}".rstrip("/"))
                age = time.time() - max(date for _, date in new.values()) / 1e9
                time.sleep(min(_DATE_SECONDS, max(0.0, 2 * _DATE_SECONDS - age)))
            arrived = {name: Path(incoming, str(number)) for number, name in enumerate(new)}
            try:
                for name, path in arrived.items():
                    self._download(name, path, *new[name])
            except OSError:
                if self._list(part) == wanted:
                    raise
                return False
            if self._list(part) != wanted:
                return False
            self._install(arrived, gone=local.keys() - wanted.keys())
        return True

    def _download(self, name: str, target: Path, size: int, date: int) -> None:
        source = self._store.open_input_stream(f"{self._remote}/{name}", compression=None)
        with source, target.open("wb") as file:
            shutil.copyfileobj(source, file, 16 * MIB)
            # Its size and date vouch for it from now on, also after a power cut.
            file.flush()
            os.fsync(file.fileno())
        if (got := target.stat().st_size) != size:
            raise OSError(f"{got} bytes of {name} arrived, and it has {size}")
        os.utime(target, ns=(date, date))

    def _install(self, arrived: dict[str, Path], gone: set[str]) -> None:
        with self.installing:
            for name in gone:
                (self.folder / name).unlink()
                # An empty folder would count as a version.
                with contextlib.suppress(OSError):
                    for parent in PurePosixPath(name).parents[:-1]:
                        (self.folder / parent).rmdir()
            for name, path in arrived.items():
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                path.replace(self.folder / name)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, ImportError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"{self.address} cannot be downloaded: {reason}") from None


def _connect(scheme: str) -> tuple[Any, str | None]:
    """The store and its endpoint. Arrow leaves credentials to each cloud's own library."""
    from pyarrow import fs

    if scheme == "s3":
        endpoint = _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        region = _variable("AWS_REGION", "AWS_DEFAULT_REGION")
        store = fs.S3FileSystem(
            region=region, endpoint_override=endpoint, connect_timeout=5, request_timeout=30
        )
        return store, endpoint
    if scheme == "gs":
        from datetime import timedelta

        options: dict[str, Any] = {"retry_time_limit": timedelta(seconds=30)}
        if endpoint := _variable("STORAGE_EMULATOR_HOST"):
            url = urlsplit(endpoint if "://" in endpoint else f"http://{endpoint}")
            options |= {"anonymous": True, "endpoint_override": url.netloc, "scheme": url.scheme}
        return fs.GcsFileSystem(**options), endpoint
    options = _azure_options()
    return fs.AzureFileSystem(**options), options["account_name"]


def _azure_options() -> dict[str, str]:
    """From the variables of Azure's command line, among which a connection string comes first."""
    pairs = (_variable("AZURE_STORAGE_CONNECTION_STRING") or "").strip("'\"").split(";")
    stated = {key.strip().lower(): value for key, _, value in (p.partition("=") for p in pairs)}
    url = urlsplit(stated.get("blobendpoint", ""))
    account, options = stated.get("accountname"), {}
    if url.netloc:
        # An emulator has the account in the path, and Azure itself in the host's name.
        in_path, (in_host, dot, domain) = url.path.strip("/"), url.netloc.partition(".")
        account, authority = (in_path, url.netloc) if in_path else (in_host, dot + domain)
        options = {"blob_storage_authority": authority, "blob_storage_scheme": url.scheme}
        options["dfs_storage_authority"] = authority.replace(".blob.", ".dfs.")
        options["dfs_storage_scheme"] = url.scheme
    elif suffix := stated.get("endpointsuffix"):
        options = {f"{kind}_storage_authority": f".{kind}.{suffix}" for kind in ("blob", "dfs")}
    key, token = stated.get("accountkey"), stated.get("sharedaccesssignature")
    if not account:
        account = _variable("AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME")
        key = _variable("AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY")
        token = _variable("AZURE_STORAGE_SAS_TOKEN")
    if not account:
        raise ValueError(
            "set AZURE_STORAGE_ACCOUNT, or an AZURE_STORAGE_CONNECTION_STRING with an AccountName"
        )
    if key:
        options["account_key"] = key
    elif token:
        options["sas_token"] = "?" + token.removeprefix("?")
    return options | {"account_name": account}


def _variable(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def _claim_folder(key: str) -> tuple[Path, int]:
    """The first copy that no running server uses, and the lock that says so while it is open."""
    digest = hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()[:16]
    for number in count():
        home = cache.folder() / "buckets" / f"{digest}-{number}"
        home.mkdir(parents=True, exist_ok=True)
        lock = os.open(home, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
        else:
            break
    return home, lock
