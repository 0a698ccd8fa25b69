"""What `ortserve predict` must know about a served model beyond its tensors.

A server gives these as the `properties` of a model's metadata, where every value is a string.
"""

import contextlib
import hashlib
import json
from pathlib import Path
from weakref import WeakKeyDictionary

from app.errors import UserError
from app.inference.model import Model
from app.models.entry import ModelEntry
from app.models.files import visible
from app.models.folder import PIPELINE, TASK_FILES, watched_files
from app.models.manifest import FILENAME
from app.models.outline import weight_files

# What a pipeline's code may read. Not every file: logs, inputs and outputs may lie there too.
_CODE_AND_SETTINGS = (".py", ".json", ".yaml", ".yml", ".toml", ".txt")
_WEIGHTS = (".npy", ".npz", ".pkl", ".pickle", ".joblib", ".pt", ".safetensors", ".bin", ".model")
_KNOWN: WeakKeyDictionary[Model, dict[str, str]] = WeakKeyDictionary()


def properties(model: Model) -> dict[str, str]:
    """Reads the model's files, the first time for each load."""
    if model not in _KNOWN:
        found = {
            "task": model.entry.task,
            "independent_rows": json.dumps(model.findings.independent_rows),
            "shared_inputs": json.dumps(model.findings.shared_inputs),
            "whole_outputs": json.dumps(model.signature.whole_outputs),
            "digest": _served_digest(model),
        }
        if prompts := model.entry.task_options.get("prompts"):
            found["prompts"] = json.dumps(list(prompts))
        if model.entry.recipe is None:
            found["parameters"] = json.dumps(model.task.schemas()[0])
        _KNOWN[model] = found
    return _KNOWN[model]


def files_digest(entry: ModelEntry) -> str:
    """Of the files alone, so that it holds in another folder and under another release."""
    # A graph may be renamed, but it matters which of a pipeline's files is which.
    parts = sorted(_sha256(file) + ("" if entry.recipe else file.name) for file in _files(entry))
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def _served_digest(model: Model) -> str:
    """A server outlives its files. Changed ones say nothing of what it has loaded."""
    entry, loaded_at = model.entry, model.served.loaded_at
    with contextlib.suppress(OSError, UserError):
        digest = files_digest(entry)
        if entry.recipe and entry.recipe.precision == "fp16":
            digest += "-fp16"
        # A local run writes the graph's own shapes, so its rows must not join a server's.
        if any(port.graph_shape is not None for port in model.signature.outputs.values()):
            digest += "-reshaped"
        if all(file.stat().st_ctime <= loaded_at for file in _files(entry)):
            return digest
    return f"loaded at {loaded_at}"


def _files(entry: ModelEntry) -> set[Path]:
    """Those that decide the model's answers."""
    folder = Path(entry.folder)
    if entry.recipe is None:
        read = (
            path
            for path in visible(folder, "*") + visible(folder, "*/*")
            if path.suffix in _CODE_AND_SETTINGS + _WEIGHTS and not _is_bulk_output(path)
        )
        return {folder / PIPELINE, *filter(Path.is_file, (*watched_files(folder), *read))}
    graph = Path(entry.recipe.path).absolute()
    settings = "config.pbtxt" if entry.triton else FILENAME
    beside = [above / settings for above in graph.parents if (above / settings).is_file()][:1]
    if entry.task != "tensors":
        beside += [path for pattern in TASK_FILES for path in visible(folder, pattern)]
    return {graph, *(graph.parent / name for name in weight_files(graph)), *beside}


def _is_bulk_output(path: Path) -> bool:
    return ".shard-" in path.name or path.parent.suffix == ".partial"


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
