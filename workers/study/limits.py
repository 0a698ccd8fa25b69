"""What a request may hold, and how large its results and its batch may be."""

import contextlib
import math
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec.structs import replace
from onnx import TensorProto

from ortserve.workers.ipc.samples import free_axes, is_mask, make_shapes
from ortserve.workers.ipc.tensors import Shape
from ortserve.workers.ipc.traits import Dimension, ModelTraits, Padding, TensorSpec
from ortserve.workers.runner import Device
from ortserve.workers.study.first_axes import Run
from ortserve.workers.study.layouts import batched
from ortserve.workers.study.outline import GraphIndex, Node
from ortserve.workers.study.proof.claims import Proof, shapes_at, tables_along
from ortserve.workers.study.proof.step import Limit
from ortserve.workers.study.proof.values import Mismatch, Value

_RESHAPES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze"}
# Inputs whose values set the size of a result, or a number of iterations.
_STEERING_INPUTS = {
    **dict.fromkeys(("Expand", "Tile", "Pad", "OneHot", "Upsample", "DFT", "Col2Im"), (1,)),
    **dict.fromkeys(("ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    "AffineGrid": (1,),
    "CenterCropPad": (1,),
    "Loop": (0, 1),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
}
_SIZED_BY_VALUES = {
    *("Compress", "If", "ImageDecoder", "Loop", "NonMaxSuppression", "NonZero", "StringSplit"),
    *("StringNormalizer", "Tokenizer", "Unique"),
}
_SIZED_BY_ARGUMENTS = {*_RESHAPES, "Slice", "Split", "TopK", "STFT"}
_KEEP_VALUES = _RESHAPES | {"Identity", "Transpose", "Expand", "Tile", "Concat"}
_INDEX_TYPES = (TensorProto.INT32, TensorProto.INT64)
_KEEP_TABLES = {"Identity", "Cast", "DequantizeLinear"}
# What one batch's intermediate tensors may take, and how many of the largest are alive at once.
_BATCH_BYTES, _GPU_BATCH_BYTES = 1 << 30, 4 << 30
_LIVE_TENSORS = 4
_USUAL_LENGTH = 512


def is_value_dependent(outline: GraphIndex) -> bool:
    """Whether an input's values decide how much time or memory a run takes."""
    for node in outline.nodes:
        names = [node.input(index) for index in _STEERING_INPUTS.get(node.operator, ())]
        if node.operator == "Loop":
            names.append(node.bodies["body"].outputs[0])
        if any(name in outline.from_inputs for name in names):
            return True
    return False


def index_ranges(outline: GraphIndex, traits: ModelTraits) -> dict[str, tuple[int, int]]:
    """The values allowed in each input of which every element indexes a constant table."""
    tables = _tables(outline, traits)
    origins = {spec.name: {spec.name} for spec in traits.inputs if "INT" in spec.datatype}
    ranges: dict[str, tuple[int, int]] = {}
    for node in outline.nodes:
        if node.nested:
            continue
        widens = node.operator == "Cast" and node.attribute("to") in _INDEX_TYPES
        if widens or node.operator in _KEEP_VALUES:
            data = node.inputs if node.operator == "Concat" else node.inputs[:1]
            origins[node.outputs[0]] = {name for d in data for name in origins.get(d, ())}
        for indices, low, high in _lookups(node, tables):
            for name in origins.get(indices, ()):
                known_low, known_high = ranges.get(name, (low, high))
                ranges[name] = max(low, known_low), min(high, known_high)
    return ranges


def position_limit(
    outline: GraphIndex, traits: ModelTraits, padding: Padding, tables: Iterable[Limit]
) -> Limit | None:
    """The shortest table of positions, if a longer row fails, which no run on CUDA would show."""
    limit = min(tables, key=lambda table: (table.length, not table.fails), default=None)
    if limit is None or limit.fails:
        return limit
    longer = make_shapes(replace(traits, padding=padding), 1, limit.length + 1)
    # The other inputs' sizes stay open, so that the failure is none of theirs.
    try:
        shapes_at(outline, traits, {n: s for n, s in longer.items() if n in padding.input_axes})
    except Mismatch:
        return limit
    return None


def own_limits(outline: GraphIndex, traits: ModelTraits) -> dict[Dimension, Limit]:
    """The limit that each input's length has by itself, as a query's and a document's differ."""
    found = {}
    for spec in batched(traits):
        axes = [axis for axis in free_axes(spec) if axis > 0]
        # A KV cache is dozens of inputs of rank 4, whose positions come from another input.
        if len(axes) == 1 and len(spec.shape or ()) < 4:
            masked = is_mask(spec) and len(spec.shape or ()) == 2
            alone = Padding(spec.name, {spec.name: axes[0]}, {}, masked)
            tables = tables_along(outline, traits, alone)
            if limit := position_limit(outline, traits, alone, tables):
                found[spec.name, axes[0]] = limit
    return found


def max_units(outline: GraphIndex, traits: ModelTraits, device: Device) -> int:
    """The rows x length whose tensors fit the budget."""
    # Attention grows with the square of the length, so a long row is followed where one runs.
    _, own = traits.measure(traits.example_shapes)
    long = min(traits.max_length or _USUAL_LENGTH, 4 * _USUAL_LENGTH)
    largest = 1.0
    for length in (long, None) if long > own else (None,):
        with contextlib.suppress(Mismatch):
            given = make_shapes(traits, 1, length)
            shapes = shapes_at(outline, traits, given)
            counts = (math.prod(shapes[name]) for name in outline.from_inputs & shapes.keys())
            largest = max(largest, max(counts, default=0) / traits.measure(given)[1])
            break
    budget = _GPU_BATCH_BYTES if device.kind == "cuda" else min(_BATCH_BYTES, device.memory // 4)
    fitting = budget / (_LIVE_TENSORS * largest * np.float32().itemsize)
    # An image's length is all its pixels, of which the usual cap would allow only a few rows.
    has_area = not traits.padding and any(len(free_axes(s)) > 2 for s in traits.inputs)
    return max(1, int(fitting) if has_area else min(int(fitting), traits.max_units))


def sized_by_values(outline: GraphIndex) -> bool:
    """Whether some tensor's shape may follow from the inputs' values."""
    return any(
        node.operator in _SIZED_BY_VALUES
        or (
            (node.operator in _SIZED_BY_ARGUMENTS or node.operator.startswith("Reduce"))
            and any(name in outline.from_inputs for name in node.inputs[1:])
        )
        for node in outline.nodes
    )


def output_shapes(
    outline: GraphIndex, traits: ModelTraits, proof: Proof, runs: Sequence[Run]
) -> dict[str, tuple[int | Dimension, ...]]:
    """Each output whose dimensions are fixed or an input's, by the graph and in every run."""
    sources = {size: dimension for dimension, size in reversed(list(proof.dimensions.items()))}
    first = int(traits.independent_rows)
    leader = next((s.name for s in traits.inputs if s.name not in traits.shared_inputs), "")
    # With nothing free but the rows, one run shows the shapes that the graph does not.
    settled = (
        all(spec.shape is not None for spec in traits.inputs)
        and all(
            axis < first and name not in traits.shared_inputs for name, axis in proof.dimensions
        )
        and not (traits.value_dependent or sized_by_values(outline))
    )

    def rule(spec: TensorSpec) -> tuple[int | Dimension, ...] | None:
        if isinstance(value := proof.tensors.get(spec.name), Value):
            dims = [a.size if isinstance(a.size, int) else sources.get(a.size) for a in value.axes]
            if None not in dims:
                return tuple(dim for dim in dims if dim is not None)
        return (*[(leader, 0)] * first, *runs[0][1][spec.name][first:]) if settled else None

    def held(name: str, dims: tuple[int | Dimension, ...]) -> bool:
        return all(
            all(isinstance(dim, int) or dim[0] in inputs for dim in dims)
            and outputs[name]
            == tuple(d if isinstance(d, int) else inputs[d[0]][d[1]] for d in dims)
            for inputs, outputs in runs
        )

    rules = {spec.name: rule(spec) for spec in traits.outputs if spec.datatype != "BYTES"}
    return {name: dims for name, dims in rules.items() if dims is not None and held(name, dims)}


def _tables(outline: GraphIndex, traits: ModelTraits) -> dict[str, Shape]:
    """The constants that no request can replace."""
    inputs = {spec.name for spec in traits.inputs}
    tables = {name: shape for name, shape in outline.constants.items() if name not in inputs}
    for node in outline.nodes:
        if node.operator in _KEEP_TABLES and node.inputs[0] in tables:
            tables[node.outputs[0]] = tables[node.inputs[0]]
    return tables


def _lookups(node: Node, tables: dict[str, Shape]) -> list[tuple[str, int, int]]:
    """The index tensors of this node, each with its lowest and highest valid value."""
    if node.operator in ("Gather", "GatherElements") and tables.get(node.inputs[0]):
        size = tables[node.inputs[0]][node.attribute("axis", 0)]
        return [(node.inputs[1], -size, size - 1)]
    if node.operator == "EmbedLayerNormalization":
        pairs = [(node.input(ids), node.input(table)) for ids, table in ((0, 2), (1, 4), (8, 3))]
        return [(ids, 0, tables[table][0] - 1) for ids, table in pairs if table in tables]
    return []
