"""An output while it is being written: the folder OUTPUT.partial.

    lock         held by the one run that may write this output
    rows         chunks, appended in order
    state.json   how much of `rows` is good; replaced only after `rows` is on the disk

The output appears by a rename, so it is whole or absent.
"""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from ortserve.app.bulk import stored
from ortserve.app.bulk.job import Shard
from ortserve.app.bulk.outputs.format import Chunk, Format
from ortserve.app.bulk.stored import Identity, Receipt, State
from ortserve.app.errors import UserError
from ortserve.workers.ipc.checksums import flush

STATE = "state.json"
_FILES = (STATE, "rows", "whole", "scratch", "lock")


@contextlib.contextmanager
def claim(output: Path) -> Iterator[Path]:
    """The output's folder of progress, locked. It is removed unless it is left with a state."""
    if not output.parent.is_dir():
        raise UserError(f"the output's folder {output.parent} does not exist")
    if output.exists() and not output.is_file():
        raise UserError(f"the output {output} exists and is not a regular file")
    folder = output.with_name(f"{output.name}.partial")
    with writing(output):
        lock = _lock(folder, output)
    with lock:
        try:
            yield folder
        finally:
            if not (folder / STATE).exists():
                with contextlib.suppress(OSError):
                    for name in _FILES:
                        (folder / name).unlink(missing_ok=True)
                    folder.rmdir()


def _lock(folder: Path, output: Path) -> BinaryIO:
    while True:
        folder.mkdir(exist_ok=True)
        # The last holder may remove the folder at any point here.
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
            lock = stack.enter_context((folder / "lock").open("ab"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"another run is writing {output}") from None
            if os.path.samestat(os.fstat(lock.fileno()), (folder / "lock").stat()):
                stack.pop_all()
                return lock


@contextlib.contextmanager
def writing(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        text = f"cannot write {output}: {error.strerror or error}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            text += ". Make room, and run the same command again"
        raise UserError(text) from None


def publish(whole: Path, output: Path) -> None:
    flush(whole)
    whole.replace(output)
    flush(output.parent)


class PartialOutput:
    """Used by one thread at a time, while the folder is claimed."""

    def __init__(
        self, folder: Path, output: Path, form: Format, identity: Identity, *, overwrite: bool
    ) -> None:
        self._folder, self._output, self._form = folder, output, form
        self._rows = folder / "rows"
        self.state = State(identity=identity, size=form.reserved)
        with writing(output):
            try:
                self.state = self._resume() or self.state
            except UserError as error:
                if not overwrite:
                    raise UserError(f"{error}. Pass --overwrite to start afresh") from None
                (folder / STATE).unlink()
            if not self.is_published:
                self._rows.touch()
                os.truncate(self._rows, self.state.size)

    @property
    def is_published(self) -> bool:
        """A run was killed after its output appeared, and before it could tidy up."""
        digest = self.state.published
        return bool(digest) and self._output.exists() and stored.digest(self._output) == digest

    def append(self, chunk: Chunk) -> None:
        state = self.state
        layout = self._form.widen(state.layout or chunk.layout, chunk.layout)
        with writing(self._output):
            with self._rows.open("r+b") as file:
                file.seek(state.size)
                file.write(chunk.data)
                file.flush()
                os.fsync(file.fileno())
            rows, errors = state.rows + chunk.rows, state.errors + chunk.errors
            size = state.size + len(chunk.data)
            self._save(replace(state, rows=rows, errors=errors, size=size, layout=layout))

    def finish(self, shard: Shard | None) -> None:
        state = self.state
        with writing(self._output):
            if not self.is_published:
                try:
                    whole = self._form.finish(self._rows, state.rows, state.layout)
                except OSError:
                    (self._folder / "whole").unlink(missing_ok=True)
                    raise
                digest = stored.digest(whole)
                self._save(replace(state, published=digest))
                if shard:
                    self._save_receipt(shard, digest)
                publish(whole, self._output)
            (self._folder / STATE).unlink()

    def _save_receipt(self, shard: Shard, digest: str) -> None:
        receipt = Receipt(
            identity=self.state.identity,
            index=shard.index,
            count=shard.count,
            rows=self.state.rows,
            errors=self.state.errors,
            sha256=digest,
        )
        stored.save(receipt, stored.receipt_path(self._output), self._folder / "scratch")

    def _save(self, state: State) -> None:
        stored.save(state, self._folder / STATE, self._folder / "scratch")
        self.state = state

    def _resume(self) -> State | None:
        state = stored.load(self._folder / STATE, State)
        if state is None:
            return None
        if difference := state.identity.difference(self.state.identity):
            raise UserError(f"{self._folder} holds {state.rows:,} rows from {difference}")
        if self.state.identity.files:
            state = replace(state, identity=self.state.identity)
        if self._rows.exists() and self._rows.stat().st_size >= state.size:
            return state
        if self._output.exists() and stored.digest(self._output) == state.published:
            return state
        raise UserError(f"{self._folder} is damaged: some of its rows are missing")
