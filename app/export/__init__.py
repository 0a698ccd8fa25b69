"""Turns a PyTorch model into a folder that serves, and keeps it only if the answers are the same.

Only this package imports PyTorch, and no server process imports this package's other modules.
"""

import contextlib
import logging
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from ortserve.app.errors import UserError
from ortserve.app.formats import exports
from ortserve.workers.ipc import cache

Progress = Callable[[str], None]


def export_model(source: str, folder: Path, task: str | None, say: Progress) -> None:
    from ortserve.app.export.source import Source

    if not exports.is_installed():
        raise UserError(f"this needs the extra `export` ({exports.how_to_install()})")
    # Checking the export rewrites it, and none of that is to outlast a refusal.
    with _draft(folder) as draft, cache.scratch():
        found = Source(source)
        task = found.task(task)
        found.refuse_own_code(task)
        found.fetch_weights(say)
        say(f"Loading {source} for the task {task}")
        with _quietly():
            from ortserve.app.export.graphs import write_checked
            from ortserve.app.export.loading import load_original

            write_checked(load_original(found, task), draft, say)


@contextlib.contextmanager
def _draft(folder: Path) -> Iterator[Path]:
    """A hidden folder beside it, which a watching server ignores until it is renamed."""
    folder = folder.resolve()
    draft = folder.with_name(f".{folder.name}.draft")
    try:
        # An export that was killed leaves its draft, and a new volume has a lost+found.
        harmless = {draft.name, "lost+found"}
        if folder.exists() and (not folder.is_dir() or {*os.listdir(folder)} - harmless):
            raise UserError(f"{folder} already exists. Remove it, or name another folder")
        # An empty folder may be a volume, which cannot be replaced.
        draft = folder / draft.name if folder.exists() else draft
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        yield draft
        if draft.parent != folder:
            draft.rename(folder)
        for path in draft.glob("*"):
            path.rename(folder / path.name)
    except OSError as error:
        raise UserError(f"{error.filename or folder}: {error.strerror or error}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Tracing warns of much that is harmless. What counts is the check of the answers."""
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        import transformers

        transformers.logging.disable_progress_bar()
        yield
