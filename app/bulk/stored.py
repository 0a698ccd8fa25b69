"""The two records that outlive a run: its progress, and a finished shard's receipt.

Both are JSON with a `version`. A later release may add fields, with defaults; anything else needs
a new version, and the old one must still be read.
"""

import hashlib
import itertools
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ortserve.app.errors import UserError
from ortserve.workers.ipc.checksums import flush

VERSION = 1
# The `model`, `files` and `revision` of a model's graph, without its task.
AsTensors = tuple[str, str, int] | None


class Identity(Struct, frozen=True, kw_only=True):
    """What decides the answers. Files count by content, so they may be moved or copied."""

    input: str
    model: str
    # Only those that differ from their default, so that a new option changes no old identity.
    options: dict[str, str]
    # Of all the model's files, where `model` leaves some out. The first release's records lack it.
    files: str | None = None
    # Raised for a model whose answers a release has corrected.
    revision: int = 0
    # Only of a run that feeds tensors, whose answers no task changes.
    as_tensors: AsTensors = None

    def difference(self, other: "Identity") -> str | None:
        pairs = itertools.product(self._aliases(), other._aliases())
        found = [mine._difference(theirs) for mine, theirs in pairs]
        return found[0] if all(found) else None

    def _aliases(self) -> list["Identity"]:
        """Also as it was before the model's task was corrected, and before it had one."""
        if self.as_tensors is None:
            return [self]
        model, files, revision = self.as_tensors
        uncorrected = replace(self, revision=revision)
        return [self, uncorrected, replace(uncorrected, model=model, files=files)]

    def _difference(self, other: "Identity") -> str | None:
        if self.input != other.input:
            return "another input"
        if self.model == other.model and self.revision != other.revision:
            return "a release that answers differently for this model"
        if self.model != other.model or len({self.files, other.files} - {None}) > 1:
            return "another model"
        names = sorted(self.options.keys() | other.options.keys())
        changed = [name for name in names if self.options.get(name) != other.options.get(name)]
        return f"other options ({', '.join(changed)})" if changed else None


class State(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    identity: Identity
    rows: int = 0
    errors: int = 0
    # How much of the file of rows is good. Whatever follows is a torn write.
    size: int = 0
    layout: str = ""
    # The output's SHA-256, from just before it is moved into place.
    published: str | None = None


class Receipt(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    identity: Identity
    index: int
    count: int
    rows: int
    errors: int
    sha256: str


class _Versioned(Struct):
    version: int


Stored = TypeVar("Stored", State, Receipt)


def receipt_path(shard: Path) -> Path:
    return shard.with_name(f"{shard.name}.receipt")


def load(path: Path, kind: type[Stored]) -> Stored | None:
    try:
        text = path.read_bytes()
        if msgspec.json.decode(text, type=_Versioned).version > VERSION:
            raise UserError(f"{path} was written by a later release of ortserve")
        return msgspec.json.decode(text, type=kind)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise UserError(f"{path} is damaged: {error}") from None


def save(record: State | Receipt, path: Path, scratch: Path) -> None:
    """Whole or not at all."""
    scratch.write_bytes(msgspec.json.encode(record) + b"\n")
    flush(scratch)
    scratch.replace(path)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
