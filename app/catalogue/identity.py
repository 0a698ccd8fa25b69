"""Every file that decides a model's answers, and whether they are still the ones that were loaded.

An entry records its files' stamps before any process reads them. A process that then finds the same
stamps after reading has read the same content as every other, and no weights need be hashed.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import Files, ModelEntry, Stamps
from ortserve.app.formats.files import Stamp, stamp
from ortserve.app.formats.folder import PIPELINE, code_files, matching, watched_files
from ortserve.app.formats.manifest import FILENAME
from ortserve.app.formats.outline import weight_files
from ortserve.app.formats.stamps import changed
from ortserve.app.tasks import all_tasks

# What a pipeline's code may read. Not every file: logs, inputs and outputs may lie there too.
_CODE_AND_SETTINGS = (".py", ".json", ".yaml", ".yml", ".toml", ".txt")
_WEIGHTS = (".npy", ".npz", ".pkl", ".pickle", ".joblib", ".pt", ".safetensors", ".bin", ".model")
# Stored runs hold a digest of these files for the first release's tasks, so it can never change.
FIRST_TASKS = ("embeddings", "rerank", "transcription")
_FIRST_TASK_FILES = (
    *("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("generation_config.json", "preprocessor_config.json", "modules.json"),
    *("sentence_bert_config.json", "config_sentence_transformers.json", "*_Pooling/config.json"),
)
_HASHES: dict[tuple[Path, Stamp], str] = {}


class Digests(NamedTuple):
    """Of content alone, so that they hold in another folder and under another release."""

    # Of the fewer files that the first release counted, which is all that its records hold.
    first: str
    whole: str


def stamp_files(entry: ModelEntry) -> Files:
    folder = Path(entry.folder)
    worker: list[Path] = []
    ingress: list[Path] = []
    if entry.load_spec is None and entry.triton:
        ingress = _code_of_version(folder)
    elif entry.load_spec is None:
        ingress = [folder / FILENAME, *code_files(folder)]
    else:
        worker = [path for graph in _graphs(entry).values() for path in _with_weights(graph)]
        worker += map(Path, filter(None, [entry.load_spec.declared.sample]))
    task = all_tasks()[entry.task]
    worker += [folder / name for name in task.worker_files]
    ingress += [folder / name for name in task.ingress_files]
    every = _stamps(_by_role(entry).values())
    return Files(worker=_stamps(worker), ingress=_stamps(ingress), every=every)


def is_stale_for_ingress(entry: ModelEntry) -> bool:
    """Whether an ingress that started now might read something else than the others did."""
    return bool(changed(entry.files.ingress)) or (entry.load_spec is None and not is_current(entry))


def is_current(entry: ModelEntry) -> bool:
    """Whether no file has changed, come or gone."""
    try:
        return not changed(entry.files.every) and stamp_files(entry) == entry.files
    except (UserError, OSError):
        return False


def digests(entry: ModelEntry) -> Digests:
    """Of the files as they are now."""
    first = sorted(_sha256(path) + ("" if entry.load_spec else path.name) for path in _first(entry))
    whole = sorted(f"{role}\0{_sha256(path)}\0" for role, path in _by_role(entry).items())
    # The digest of settings that a copy takes from its original.
    whole.append(entry.task_options.get("borrowed", ""))
    return Digests(_joined(first), _joined(whole))


def _sha256(path: Path) -> str:
    if (key := (path, stamp(path))) not in _HASHES:
        with path.open("rb") as file:
            _HASHES[key] = hashlib.file_digest(file, "sha256").hexdigest()
    return _HASHES[key]


def _joined(parts: list[str]) -> str:
    return hashlib.sha256("".join(parts).encode(errors="surrogateescape")).hexdigest()


def _stamps(paths: Iterable[Path]) -> Stamps:
    return {str(path): stamp(path) for path in paths}


def _graphs(entry: ModelEntry) -> dict[str, Path]:
    assert entry.load_spec
    paths = {"graph": entry.load_spec.path, **entry.load_spec.companions}
    # Whisper's workers are also told its folder.
    return {role: Path(path) for role, path in paths.items() if path and not Path(path).is_dir()}


def _with_weights(graph: Path) -> list[Path]:
    return [graph, *(graph.parent / name for name in weight_files(graph))]


def _by_role(entry: ModelEntry) -> dict[str, Path]:
    """A graph may be renamed, but it matters which file is which."""
    folder = Path(entry.folder)
    if entry.load_spec is None and entry.triton:
        return {str(path.relative_to(folder.parent)): path for path in _first(entry)}
    if entry.load_spec is None:
        return {str(path.relative_to(folder)): path for path in _of_pipeline(folder)}
    files = {}
    for role, graph in _graphs(entry).items():
        files[f":{role}"] = graph
        files |= {f":{role}:{name}": graph.parent / name for name in weight_files(graph)}
    if entry.load_spec.declared.sample:
        files[":sample"] = Path(entry.load_spec.declared.sample)
    # A Triton model may have both.
    for name in (FILENAME, "config.pbtxt") if entry.triton else (FILENAME,):
        files |= {f":{name}": path for path in _nearest(entry, name)}
    beside = all_tasks()[entry.task].settings_files(folder)
    return files | {str(path.relative_to(folder)): path for path in beside}


def _first(entry: ModelEntry) -> set[Path]:
    folder = Path(entry.folder)
    if entry.load_spec is None and entry.triton:
        return {*_code_of_version(folder), *matching(folder.parent, ["config.pbtxt"])}
    if entry.load_spec is None:
        return _of_pipeline(folder) - {folder / "chat_template.jinja"}
    files = _with_weights(Path(entry.load_spec.path))
    files += _nearest(entry, "config.pbtxt" if entry.triton else FILENAME)
    if entry.task in FIRST_TASKS:
        files += matching(folder, _FIRST_TASK_FILES)
    return set(files)


def _nearest(entry: ModelEntry, name: str) -> list[Path]:
    above = _graphs(entry)["graph"].absolute().parents
    return [folder / name for folder in above if (folder / name).is_file()][:1]


def _code_of_version(folder: Path) -> list[Path]:
    return [*code_files(folder), *matching(folder.parent, ["*.py"])]


def _of_pipeline(folder: Path) -> set[Path]:
    read = (
        path
        for path in matching(folder, ("*", "*/*"))
        if path.suffix in _CODE_AND_SETTINGS + _WEIGHTS and not _is_bulk_output(path)
    )
    return {folder / PIPELINE, *filter(Path.is_file, (*watched_files(folder), *read))}


def _is_bulk_output(path: Path) -> bool:
    return ".shard-" in path.name or path.parent.suffix == ".partial"
