"""What `ortserve predict` must know about a served model beyond its tensors.

A server gives these as the `properties` of a model's metadata, where every value is a string.
"""

import json
from weakref import WeakKeyDictionary

from ortserve.app.catalogue.migration import as_tensors, loaded_digests, revision
from ortserve.app.inference.model import Model
from ortserve.app.protocol.capabilities import TakesRows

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
        if plain := as_tensors(model.served):
            found["as_tensors"] = json.dumps([plain[0] + _variant(model), *plain[1:]])
        if model.entry.traffic is not None:
            found["version"] = model.version
        if prompts := model.entry.task_options.get("prompts"):
            found["prompts"] = json.dumps(list(prompts))
        if isinstance(model.task, TakesRows):
            found["parameters"] = json.dumps(model.task.row_schemas[0])
        _KNOWN[model] = found
    return _KNOWN[model]


def _variant(model: Model) -> str:
    load_spec = model.entry.load_spec
    # A local run writes the graph's own shapes, so its rows must not join a server's.
    reshaped = any(port.graph_shape is not None for port in model.signature.outputs.values())
    precision = load_spec.precision if load_spec else "fp32"
    return f"-{precision}" * (precision != "fp32") + "-reshaped" * reshaped
