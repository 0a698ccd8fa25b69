"""What a request may hold, and how large its results and its batch may be."""

import math

import numpy as np
from onnx import TensorProto

from workers.findings import Findings, TensorSpec
from workers.runner import Device
from workers.study.operators import RESHAPES
from workers.study.outline import Node, Outline
from workers.study.probe import Probe
from workers.study.samples import free_axes
from workers.study.trace import Trace
from workers.tensors import Shape

# Inputs whose values set the size of a result, or a number of turns.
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
_SIZED_BY_ARGUMENTS = {*RESHAPES, "Slice", "Split", "TopK", "STFT"}
_KEEP_VALUES = RESHAPES | {"Identity", "Transpose", "Expand", "Tile", "Concat"}
_INDEX_TYPES = (TensorProto.INT32, TensorProto.INT64)
_KEEP_TABLES = {"Identity", "Cast", "DequantizeLinear"}
# What one batch's intermediate tensors may take, and how many of the largest are alive at once.
_BATCH_BYTES = {"cpu": 1 << 30, "cuda": 4 << 30}
_LIVE_TENSORS = 4
_USUAL_LENGTH = 512


def is_steered(outline: Outline) -> bool:
    """Whether an input's values decide how much time or memory a run takes."""
    for node in outline.nodes:
        names = [node.input(index) for index in _STEERING_INPUTS.get(node.operator, ())]
        if node.operator == "Loop":
            _, (condition, *_) = node.bodies[0]
            names.append(condition)
        if any(name in outline.from_inputs for name in names):
            return True
    return False


def index_ranges(outline: Outline, findings: Findings) -> dict[str, tuple[int, int]]:
    """The values allowed in each input of which every element indexes a constant table."""
    tables = _tables(outline, findings)
    origins = {spec.name: {spec.name} for spec in findings.inputs if "INT" in spec.datatype}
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
    outline: Outline, findings: Findings, traces: dict[int, Trace]
) -> tuple[int, Node] | None:
    """The longest row that every position table covers, from traces at two lengths."""
    tables = _tables(outline, findings)
    limits = []
    for node in outline.nodes:
        if node.nested:
            continue
        if node.operator == "EmbedLayerNormalization" and node.input(3) in tables:
            limits.append((tables[node.input(3)][0], node))
        elif node.operator in ("Gather", "Slice") and node.inputs[0] in tables:
            found = {_table_limit(node, tables[node.inputs[0]], *pair) for pair in traces.items()}
            if len(found) == 1 and (limit := found.pop()):
                limits.append((limit, node))
    return min(limits, key=lambda pair: pair[0], default=None)


def max_units(
    outline: Outline, findings: Findings, traces: dict[int, Trace], rows: int, device: Device
) -> int:
    """The rows x length whose tensors fit the budget, from traces of `rows` rows by length."""
    (short, first), (long, second) = min(traces.items()), max(traces.items())
    # Attention grows with the square of the length, so each tensor is followed out to a long row.
    length = max(long, min(findings.max_length or _USUAL_LENGTH, 4 * _USUAL_LENGTH))
    largest = 1.0
    for name in outline.from_inputs & second.shapes.keys():
        size, smaller = math.prod(second.shapes[name]), math.prod(first.shapes.get(name, ()))
        if size and smaller and long > short:
            power = min(2, max(1, math.log(size / smaller, long / short)))
            size = int(size * (length / long) ** (power - 1))
        largest = max(largest, size / rows / long)
    fitting = _BATCH_BYTES[device.kind] / (_LIVE_TENSORS * largest * np.float32().itemsize)
    return max(1, min(int(fitting), findings.max_units))


def sized_by_values(outline: Outline) -> bool:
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
    probe: Probe, findings: Findings, *, trust_runs: bool
) -> dict[str, tuple[int | tuple[str, int], ...]]:
    """Each output dimension that kept one size, or one input's, in every run so far."""
    free = {
        (spec.name, axis): [inputs[spec.name][axis] for inputs, _ in probe.seen]
        for spec in findings.inputs
        if all(spec.name in inputs for inputs, _ in probe.seen)
        for axis in free_axes(spec)
    }
    varied = {source: sizes for source, sizes in free.items() if len(set(sizes)) > 1}
    # A size that never changed may still follow a dimension that never did either.
    settled = (
        trust_runs
        and len(varied) == len(free)
        and all(spec.shape is not None for spec in findings.inputs)
    )

    def dimension(spec: TensorSpec, axis: int, sizes: list[int]) -> int | tuple[str, int] | None:
        if len(set(sizes)) == 1:
            declared = (spec.shape or ())[axis : axis + 1] == (sizes[0],)
            return sizes[0] if settled or declared else None
        return next((source for source in varied if trust_runs and varied[source] == sizes), None)

    found = {}
    for spec in findings.outputs:
        shapes = [outputs[spec.name] for _, outputs in probe.seen]
        if spec.datatype != "BYTES" and len({*map(len, shapes)}) == 1:
            columns = enumerate(zip(*shapes, strict=True))
            dims = [dimension(spec, axis, list(sizes)) for axis, sizes in columns]
            if None not in dims and (dims or trust_runs):
                found[spec.name] = tuple(dim for dim in dims if dim is not None)
    return found


def _tables(outline: Outline, findings: Findings) -> dict[str, Shape]:
    """The constants that no request can replace."""
    inputs = {spec.name for spec in findings.inputs}
    tables = {name: shape for name, shape in outline.constants.items() if name not in inputs}
    for node in outline.nodes:
        if node.operator in _KEEP_TABLES and node.inputs[0] in tables:
            tables[node.outputs[0]] = tables[node.inputs[0]]
        elif node.operator == "Constant" and node.attribute("value") is None:
            tables[node.outputs[0]] = np.shape(node.attribute(node.proto.attribute[0].name))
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


def _table_limit(node: Node, table: Shape, length: int, trace: Trace) -> int | None:
    """The length at which this node would reach its table's end, if it reads by position."""
    if node.operator == "Gather":
        positions = np.unique(trace.values.get(node.inputs[1], []))
        if len(positions) != length or positions[-1] - positions[0] != length - 1:
            return None
        return int(table[node.attribute("axis", 0)] - positions[0])
    taken = zip(table, trace.shapes[node.outputs[0]], strict=False)
    sizes = [size for size, part in taken if part == length < size]
    starts = trace.values.get(node.input(1), np.zeros(1))
    return min(sizes) - int(starts.max(initial=0)) if sizes else None
