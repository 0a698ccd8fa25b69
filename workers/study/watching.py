"""Lets experiments see the scores behind a label or a flag, which hides all but a large error."""

from pathlib import Path

from msgspec.structs import replace
from onnx import TensorProto, helper

from ortserve.workers.faults import LoadError
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.samples import is_mask
from ortserve.workers.ipc.tensors import DATATYPES
from ortserve.workers.ipc.traits import ModelTraits, TensorSpec
from ortserve.workers.runner import Device
from ortserve.workers.sessions import open_session
from ortserve.workers.study.model_file import embed_all_weights, read_model
from ortserve.workers.study.outline import GraphIndex, Node
from ortserve.workers.study.probe import Probe
from ortserve.workers.study.proof.claims import Proof
from ortserve.workers.study.proof.intervals import FLOATS
from ortserve.workers.study.proof.values import Value

_ROUNDING = {
    *("ArgMax", "ArgMin", "Binarizer", "Ceil", "Floor", "Hardmax", "Round", "Sign", "TopK"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
}
_MOST_WATCHED = 8
# With its weights, a model must fit one protobuf.
_MOST_BYTES = 3 << 29


def scores(outline: GraphIndex, traits: ModelTraits, proof: Proof) -> list[TensorSpec]:
    """The last tensors of floats that are rounded, of those that can be cut into requests."""
    served = {spec.name for spec in (*traits.inputs, *traits.outputs)}
    # Exports turn the mask into floats and back, which is not worth a second copy of the model.
    data = [spec.name for spec in traits.inputs if not is_mask(spec)]
    computed = outline.reached_from(data) if data else outline.from_inputs
    found = {}
    for node in filter(_rounds, outline.graph.nodes):
        for name in computed.intersection(node.inputs) - served:
            value = proof.tensors.get(name)
            floats = isinstance(value, Value) and value.element in FLOATS - {TensorProto.BFLOAT16}
            if isinstance(value, Value) and floats and proof.trimmed_axes(name) is not None:
                datatype = DATATYPES[helper.tensor_dtype_to_np_dtype(value.element)]
                found[name] = TensorSpec(name, datatype, None)
    return list(found.values())[-_MOST_WATCHED:]


def watching(
    probe: Probe, path: str, watched: list[TensorSpec], load_spec: LoadSpec, device: Device
) -> Probe:
    """A probe that gives those tensors too; the same one, if the model is too large to copy."""
    if not watched:
        return probe
    model = read_model(path)
    if not embed_all_weights(model, Path(path).parent, _MOST_BYTES):
        return probe
    for spec in watched:
        model.graph.output.add(name=spec.name)
    try:
        session = open_session(model.SerializeToString(), replace(load_spec, tf32=False), device)
    except LoadError:
        return probe
    return probe.with_session(session, watched)


def _rounds(node: Node) -> bool:
    return node.operator in _ROUNDING or (
        node.operator == "Cast" and node.attribute("to") not in FLOATS
    )
