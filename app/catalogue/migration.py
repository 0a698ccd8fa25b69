"""How a stored bulk run recognises its model, whichever release began it.

All that is kept for the records of earlier releases is here. It lies below app/bulk because a
server works it out too, for `predict --url`.
"""

import contextlib
import hashlib
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ortserve.app.catalogue.identity import (
    by_role,
    is_current,
    nearest,
    of_configured,
    of_pipeline,
    with_weights,
)
from ortserve.app.errors import UserError
from ortserve.app.formats.entry import ModelEntry, ServedModel
from ortserve.app.formats.folder import matching
from ortserve.app.formats.manifest import FILENAME
from ortserve.app.formats.saved import SavedSettings
from ortserve.app.formats.sentence_files import MODULES, POOLED
from ortserve.workers.ipc.weights import file_digest, stamp

# Stored runs hold a digest of these files for the first release's tasks, so it can never change.
_FIRST_TASKS = ("embeddings", "rerank", "transcription")
_FIRST_TASK_FILES = (
    *("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("generation_config.json", "preprocessor_config.json", "modules.json"),
    *("sentence_bert_config.json", "config_sentence_transformers.json", "*_Pooling/config.json"),
)
_CORRECTED_TASKS = ("token-classification", "question-answering")


class Digests(NamedTuple):
    """Of content alone, so that they hold in another folder and under another release."""

    # Of the fewer files that the first release counted, which is all that its records hold.
    first: str
    whole: str


def digests(entry: ModelEntry) -> Digests:
    """Of the files as they are now."""
    first = sorted(_sha256(path) + ("" if entry.load_spec else path.name) for path in _first(entry))
    whole = sorted(f"{role}\0{_sha256(path)}\0" for role, path in by_role(entry).items())
    # The digest of settings that a copy takes from its original.
    whole.append(entry.task_options.get("borrowed", ""))
    return Digests(_joined(first), _joined(whole))


def loaded_digests(served: ServedModel, taken_as: ModelEntry | None = None) -> Digests:
    """A load outlives its files. Changed ones say nothing of it, so then it equals only itself."""
    with contextlib.suppress(OSError, UserError):
        found = digests(taken_as or served.entry)
        if is_current(served.entry):
            return found
    return Digests(*[f"loaded at {served.loaded_at}"] * 2)


def as_tensors(served: ServedModel) -> tuple[str, str, int] | None:
    """Its digests and revision under a release that had no task for its folder."""
    entry = served.entry
    if entry.load_spec is None or entry.task == "tensors":
        return None
    load_spec = replace(entry.load_spec, companions={})
    plain = replace(entry, task="tensors", task_options={}, load_spec=load_spec)
    return *loaded_digests(served, plain), revision(replace(served, entry=plain))


def revision(served: ServedModel) -> int:
    """Above 0 where an earlier release gave other answers from the same files."""
    entry = served.entry
    if "borrowed" in entry.task_options or entry.task in _CORRECTED_TASKS:
        return 2
    if entry.task_options.get("image", {}).get("processor") == "Segformer":
        saved = SavedSettings(Path(entry.folder, "preprocessor_config.json"))
        return int(bool(saved.get("do_center_crop")))
    # That release served a later task's models as tensors, and those are as they were.
    options = entry.task_options if entry.task in _FIRST_TASKS else {}
    pooled_anew = options.get("output") == POOLED and not any(
        Path(path).name == MODULES for path in entry.files.every
    )
    applied = options.keys() & {"truncate_dim", "tokenizer"}
    return int(bool(served.signature.whole_outputs or applied or pooled_anew))


def _first(entry: ModelEntry) -> set[Path]:
    folder = Path(entry.folder)
    if entry.load_spec is None and entry.triton:
        return of_configured(folder)
    if entry.load_spec is None:
        return of_pipeline(folder) - {folder / "chat_template.jinja"}
    files = with_weights(Path(entry.load_spec.path))
    files += nearest(entry, "config.pbtxt" if entry.triton else FILENAME)
    if entry.task in _FIRST_TASKS:
        files += matching(folder, _FIRST_TASK_FILES)
    return set(files)


def _sha256(path: Path) -> str:
    return file_digest(path, stamp(path))


def _joined(parts: list[str]) -> str:
    return hashlib.sha256("".join(parts).encode(errors="surrogateescape")).hexdigest()
