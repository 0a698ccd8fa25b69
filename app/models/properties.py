"""What a run must know about a served model beyond its tensors.

A server gives these as the `properties` of a model's metadata, where every value is a string.
"""

import hashlib
import json
from pathlib import Path
from weakref import WeakKeyDictionary

from app.inference.model import Model
from app.models.folder import TASK_FILES, onnx_files
from workers.cache import content_digest

# Code, settings, labels and vocabularies. Not every file: logs and outputs may lie there too.
_PIPELINE_FILES = ("*.py", "*/*.py", "*.json", "*.yaml", "*.yml", "*.toml", "*.txt")
_KNOWN: WeakKeyDictionary[Model, dict[str, str]] = WeakKeyDictionary()


def properties(model: Model) -> dict[str, str]:
    """Reads the model's files, the first time for each load."""
    if model not in _KNOWN:
        recipe = model.entry.recipe
        found = {
            "task": model.entry.task,
            "independent_rows": json.dumps(model.findings.independent_rows),
            "shared_inputs": json.dumps(model.findings.shared_inputs),
        }
        if recipe is None:
            found["parameters"] = json.dumps(model.task.schemas()[0])
        try:
            found["digest"] = files_digest(model)
            found["digest"] += "-fp16" if recipe and recipe.precision == "fp16" else ""
        except OSError:
            # A server outlives the files that it loaded.
            found["digest"] = f"load {model.load}"
        _KNOWN[model] = found
    return _KNOWN[model]


def files_digest(model: Model) -> str:
    """Of the files alone, so that it holds in another folder and under another release."""
    entry = model.entry
    folder = Path(entry.folder)
    graphs = [Path(entry.recipe.path)] if entry.recipe else onnx_files(folder)
    beside = {folder / "model.yaml", *(graph.with_name("model.yaml") for graph in graphs)}
    if entry.task != "tensors":
        patterns = _PIPELINE_FILES if entry.task == "pipeline" else TASK_FILES
        beside |= {path for pattern in patterns for path in folder.glob(pattern)}
    parts = [content_digest(graph) for graph in graphs]
    parts += sorted(f"{p.name} {_sha256(p.read_bytes())}" for p in beside if p.is_file())
    return _sha256("\n".join(parts).encode())


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
