"""The inputs and outputs that a model can be served with."""

from collections.abc import Mapping

import onnx
import onnxruntime as ort

from ortserve.workers.faults import LoadError
from ortserve.workers.ipc.tensors import DTYPES
from ortserve.workers.ipc.traits import Finding, ModelTraits, TensorSpec

_DATATYPES = {
    f"tensor({onnx.TensorProto.DataType.Name(element).lower()})": datatype
    for datatype, dtype in DTYPES.items()
    for element in [onnx.helper.np_dtype_to_tensor_dtype(dtype)]
}

Classes = Mapping[str, tuple[int | str, ...]]


def read_signature(
    session: ort.InferenceSession, graph: onnx.GraphProto, classes: Classes
) -> ModelTraits:
    """Traits that hold only the signature. `classes` has the keys of outputs that were maps."""
    # ONNX Runtime reports a scalar and an unknown rank alike; the graph tells them apart.
    ranked = {value.name for value in (*graph.input, *graph.output) if _has_rank(value.type)}

    def spec(arg: ort.NodeArg, datatype: str, optional: bool = False) -> TensorSpec:
        dims = tuple(None if dim in ("", -1) else dim for dim in arg.shape)
        shape = dims if dims or arg.name in ranked else None
        return TensorSpec(arg.name, datatype, shape, optional, classes.get(arg.name))

    inputs = []
    for arg in session.get_inputs():
        optional = arg.type.startswith("optional(")
        datatype = _DATATYPES.get(arg.type[len("optional(") : -1] if optional else arg.type)
        if datatype is None:
            raise LoadError(f"input {arg.name!r} is a {arg.type}, which no request can carry")
        inputs.append(spec(arg, datatype, optional))
    for arg in session.get_overridable_initializers():
        if arg.type in _DATATYPES:
            inputs.append(spec(arg, _DATATYPES[arg.type], optional=True))

    args = {arg.name: arg for arg in session.get_outputs()}.values()
    outputs = [spec(arg, _DATATYPES[arg.type]) for arg in args if arg.type in _DATATYPES]
    left_out = ", ".join(f"{a.name!r} is a {a.type}" for a in args if a.type not in _DATATYPES)
    if not outputs:
        raise LoadError(f"it has no output that a reply can carry: {left_out or 'it has none'}")
    if any(s.datatype == "BF16" for s in outputs) and any(s.datatype == "BYTES" for s in inputs):
        raise LoadError("ONNX Runtime cannot take strings and give bfloat16 in one run")
    warning = Finding("Is every output served?", "no", f"{left_out}: no reply can carry that", True)
    return ModelTraits(
        inputs=tuple(inputs), outputs=tuple(outputs), report=(warning,) if left_out else ()
    )


def _has_rank(kind: onnx.TypeProto) -> bool:
    if kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    return kind.tensor_type.HasField("shape")
