"""Which outputs of an unmerged model have a first axis that counts something other than rows.

Routes that answer row by row drop an output's first axis. That is right for class scores and wrong
for detections, and neither the axis's name nor its size in one answer tells the two apart.
"""

from collections.abc import Mapping, Sequence

import onnx

from ortserve.workers.ipc.tensors import Shape
from ortserve.workers.ipc.traits import ModelTraits, TensorSpec
from ortserve.workers.study.outline import GraphIndex, Node

# The shapes that went in and came out.
Run = tuple[Mapping[str, Shape], Mapping[str, Shape]]

# The inputs whose values set the size of a result.
_SIZING_INPUTS = {
    **dict.fromkeys(("NonZero", "Unique", "ConstantOfShape", "If"), slice(0, 1)),
    **dict.fromkeys(("Compress", "Expand", "OneHot", "Pad", "Reshape", "Tile"), slice(1, 2)),
    **dict.fromkeys(("Resize", "Slice", "Split", "TopK"), slice(1, None)),
    **dict.fromkeys(("NonMaxSuppression", "Range"), slice(None)),
    "Loop": slice(0, 2),
}
# Their result has the shape of their first input, however many places they write.
_SCATTERS = ("Scatter", "ScatterElements", "ScatterND")


def whole_outputs(outline: GraphIndex, traits: ModelTraits, runs: Sequence[Run]) -> tuple[str, ...]:
    """Outputs whose first axis is free, and neither always 1 nor always an input's first axis."""
    free = [s for s in traits.outputs if s.shape is None or _starts_free(s)]
    if traits.independent_rows or not free:
        return ()
    # Random inputs may well give one detection each, so runs cannot clear these.
    doubtful = _sized_by_values(outline) & {spec.name for spec in free}
    if doubtful:
        doubtful -= _inferred_to_have_rows(outline.model)
    return tuple(s.name for s in free if s.name in doubtful or not _had_rows(s, traits, runs))


def _starts_free(spec: TensorSpec) -> bool:
    return bool(spec.shape) and not isinstance((spec.shape or ())[0], int)


def _had_rows(output: TensorSpec, traits: ModelTraits, runs: Sequence[Run]) -> bool:
    if not runs:
        # With no evidence, a name is a hint that the axis does not follow a length instead.
        lengths = [d for s in traits.inputs for d in (s.shape or ())[1:] if not isinstance(d, int)]
        firsts = {spec.shape[0] for spec in traits.inputs if spec.shape}
        return not lengths or (output.shape or (None,))[0] in firsts - {None, *lengths}
    sizes = [outputs[output.name][:1] for _, outputs in runs]
    sources = ([inputs.get(spec.name, ())[:1] for inputs, _ in runs] for spec in traits.inputs)
    return set(sizes) == {(1,)} or sizes in sources


def _sized_by_values(outline: GraphIndex) -> set[str]:
    """The tensors whose shapes may follow the inputs' values."""
    found: set[str] = set()
    for node in outline.nodes:
        read = node.inputs[:1] if node.operator in _SCATTERS else node.inputs
        returned = [name for body in node.bodies.values() for name in body.outputs]
        if not found.isdisjoint(read + returned) or not outline.from_inputs.isdisjoint(
            _sizes(node)
        ):
            found.update(filter(None, node.outputs))
    return found


def _sizes(node: Node) -> list[str]:
    names = node.inputs[_SIZING_INPUTS.get(node.operator, slice(0))]
    if node.operator == "Loop":
        # The condition that its body returns.
        names += node.bodies["body"].outputs[:1]
    return names


def _inferred_to_have_rows(model: onnx.ModelProto) -> set[str]:
    """What ONNX's shape inference finds, once the exporter's own claims are taken out."""
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    del bare.graph.value_info[:]
    for output in bare.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    for value in bare.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_value < 1:
                dim.dim_param = f"{'length' if axis else 'rows'}:{value.name}:{axis}"
    try:
        outputs = onnx.shape_inference.infer_shapes(bare, data_prop=True).graph.output
    except onnx.shape_inference.InferenceError:
        return set()
    return {
        output.name
        for output in outputs
        for dim in output.type.tensor_type.shape.dim[:1]
        if dim.dim_value == 1 or dim.dim_param.startswith("rows:")
    }
