"""What `ortserve predict` must know about a served model beyond its tensors.

A server gives these as the `properties` of a model's metadata, where every value is a string.
"""

import contextlib
import json
from pathlib import Path
from weakref import WeakKeyDictionary

from ortserve.app.catalogue.identity import (
    FIRST_TASKS,
    Digests,
    digests,
    is_current,
)
from ortserve.app.errors import UserError
from ortserve.app.formats.entry import ServedModel
from ortserve.app.formats.sentence_files import MODULES, POOLED
from ortserve.app.inference.model import Model
from ortserve.app.protocol.capabilities import (
    TakesRows,
)

_CORRECTED_TASKS = ("token-classification", "question-answering")
_KNOWN: WeakKeyDictionary[Model, dict[str, str]] = WeakKeyDictionary()


def properties(model: Model) -> dict[str, str]:
    """Reads the model's files, the first time for each load."""
    if model not in _KNOWN:
        first, whole = loaded_digests(model.served)
        found = {
            "task": model.entry.task,
            "independent_rows": json.dumps(model.traits.independent_rows),
            "shared_inputs": json.dumps(model.traits.shared_inputs),
            "whole_outputs": json.dumps(model.signature.whole_outputs),
            "digest": first + _variant(model),
            "files": whole,
            "revision": str(revision(model.served)),
        }
        if model.entry.traffic is not None:
            found["version"] = model.version
        if prompts := model.entry.task_options.get("prompts"):
            found["prompts"] = json.dumps(list(prompts))
        if isinstance(model.task, TakesRows):
            found["parameters"] = json.dumps(model.task.row_schemas[0])
        _KNOWN[model] = found
    return _KNOWN[model]


def loaded_digests(served: ServedModel) -> Digests:
    """A load outlives its files. Changed ones say nothing of it, so then it equals only itself."""
    with contextlib.suppress(OSError, UserError):
        found = digests(served.entry)
        if is_current(served.entry):
            return found
    return Digests(*[f"loaded at {served.loaded_at}"] * 2)


def revision(served: ServedModel) -> int:
    """Above 0 where an earlier release gave other answers from the same files."""
    entry = served.entry
    if "borrowed" in entry.task_options or entry.task in _CORRECTED_TASKS:
        return 2
    # That release served a later task's models as tensors, and those are as they were.
    options = entry.task_options if entry.task in FIRST_TASKS else {}
    pooled_anew = options.get("output") == POOLED and not any(
        Path(path).name == MODULES for path in entry.files.every
    )
    applied = options.keys() & {"truncate_dim", "tokenizer"}
    return int(bool(served.signature.whole_outputs or applied or pooled_anew))


def _variant(model: Model) -> str:
    load_spec = model.entry.load_spec
    # A local run writes the graph's own shapes, so its rows must not join a server's.
    reshaped = any(port.graph_shape is not None for port in model.signature.outputs.values())
    return ("-fp16" if load_spec and load_spec.precision == "fp16" else "") + "-reshaped" * reshaped
