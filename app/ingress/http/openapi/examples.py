"""Requests that a model accepts, small enough to read."""

import math
from typing import Any

import numpy as np

from ortserve.app.errors import Invalid
from ortserve.app.formats.entry import ModelEntry, Port, Signature
from ortserve.app.protocol.instances import row_shape
from ortserve.app.protocol.ports import fits, from_graph
from ortserve.app.protocol.schemas import Json
from ortserve.workers.ipc.samples import make_inputs, make_shapes
from ortserve.workers.ipc.tensors import Array, Tensors
from ortserve.workers.ipc.traits import ModelTraits

# A 28 x 28 digit is shown, and a photograph is not.
MAX_VALUES = 1024
_VALUES = {"string": "text", "boolean": False, "object": {}}
_MAX_ITEMS = 64


def examples(
    traits: ModelTraits, signature: Signature, entry: ModelEntry
) -> tuple[Json | None, Json | None]:
    """A request for the tensor route and one for the row route, where there are such."""
    tensors = _sample(traits, signature) if entry.load_spec else None
    if tensors is None:
        return None, None
    inputs = []
    columns = {}
    for name, array in tensors.items():
        port = signature.inputs[name]
        described = {"name": name, "datatype": port.datatype, "shape": list(array.shape)}
        inputs.append(described | {"data": _plain(array.ravel())})
        whole = row_shape(port, signature, traits.shared_inputs) == port.shape
        whole &= port.shape is not None or not signature.batched
        columns[name] = [_plain(array)] if whole else _plain(array)
    instances: list[Any] = [
        {name: column[index % len(column)] for name, column in columns.items()}
        for index in range(max(map(len, columns.values()), default=1))
    ]
    if len(signature.inputs) == len(columns) == 1:
        (instances,) = columns.values()
    return {"inputs": inputs}, {"instances": instances}


def _sample(traits: ModelTraits, signature: Signature) -> Tensors | None:
    """In the shapes that clients see. None unless the study ran the model on such shapes."""
    if traits.inputs and not traits.example_shapes:
        return None
    if sum(map(math.prod, make_shapes(traits, 1, None).values())) > MAX_VALUES:
        return None
    sample = make_inputs(traits, 1, None, np.random.default_rng(0))
    tensors = {}
    for name, port in signature.inputs.items():
        if name not in sample:
            continue
        try:
            array = from_graph(sample[name], port)
        except Invalid:
            return None
        if port.shape is not None and not fits(array.shape, port.shape):
            # The configuration has fixed a dimension that the graph leaves free.
            sizes = zip(array.shape, port.shape, strict=True)
            shape = [size if fixed == -1 else fixed for size, fixed in sizes]
            if math.prod(shape) > MAX_VALUES:
                return None
            array = np.resize(array, shape)
        tensors[name] = array
    return tensors


def _plain(array: Array) -> Any:
    return (array if array.dtype.kind in "biuO" else array.astype(float).round(2)).tolist()


def constant(traits: ModelTraits, port: Port) -> Json:
    """An input whose `data` is one value, to be repeated over its shape."""
    tried = traits.example_shapes.get(port.name, (1,))
    declared = tried if port.shape is None else port.shape
    free = tried if len(tried) == len(declared) else (1,) * len(declared)
    shape = [size if fixed == -1 else fixed for size, fixed in zip(free, declared, strict=True)]
    low, high = traits.index_ranges.get(port.name, (1, 1))
    # A range from -1, as of a speech model's languages, may have gaps, and -1 is its "any".
    number = low if low == -1 else min(max(low, 1), high)
    value = {"BOOL": True, "BYTES": "text"}.get(port.datatype, number)
    return {"name": port.name, "datatype": port.datatype, "shape": shape, "data": [value]}


def value_for(schema: Json, file: str) -> Any:
    """The plainest value that a JSON Schema allows. `file` stands for any bytes."""
    if "const" in schema:
        return schema["const"]
    if given := schema.get("examples") or schema.get("enum"):
        return given[0]
    if choices := schema.get("anyOf"):
        return value_for(choices[0], file)
    if "properties" in schema:
        return {
            key: value_for(schema["properties"][key], file) for key in schema.get("required", ())
        }
    if "prefixItems" in schema:
        return [value_for(item, file) for item in schema["prefixItems"]]
    if "items" in schema:
        return [value_for(schema["items"], file)] * min(schema.get("minItems") or 1, _MAX_ITEMS)
    if schema.get("format") == "byte":
        return file
    if (kind := schema.get("type")) in _VALUES:
        return _VALUES[kind]
    low = schema.get("minimum", schema.get("exclusiveMinimum", 0) + 1)
    return min(max(low, 1), schema.get("maximum", max(low, 1)))
