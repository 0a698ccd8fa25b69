"""The forms of a graph that answers in one run: which suit it, their files, and their proof."""

from pathlib import Path

import onnx
from msgspec.structs import replace

from ortserve.workers.forms import rewrites
from ortserve.workers.forms.inputs import inputs_key, real_inputs
from ortserve.workers.forms.rewrites import convolutions, first_token, int8
from ortserve.workers.forms.table import Form
from ortserve.workers.forms.trial import FailedTrial
from ortserve.workers.ipc.cache import content_bytes
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.traits import ModelTraits
from ortserve.workers.runner import Device
from ortserve.workers.study.model_file import read_model
from ortserve.workers.study.outline import GraphIndex
from ortserve.workers.study.proof.claims import prove_padding, prove_rows

# Launching a smaller model takes longer than any form could save.
_LEAST_BYTES = {"cuda": 1 << 20, "cpu": 16 << 20}
_ATTENTION = {"Softmax", "MatMul", "Transpose"}


def is_worth_rewriting(path: str, load_spec: LoadSpec, device: Device) -> bool:
    if load_spec.forms != "auto":
        return load_spec.forms == "all"
    return load_spec.graph_level == "all" and content_bytes(path) > _LEAST_BYTES[device.kind]


def suited_rewrites(path: str, load_spec: LoadSpec, device: Device) -> list[str]:
    if not is_worth_rewriting(path, load_spec, device):
        return []
    graph, on_gpu = read_model(path).graph, device.kind == "cuda"
    operators = {node.op_type for node in graph.node}
    # On a CPU, fusing costs seconds for little gain, and keeps attention's weights in floats.
    fuses = on_gpu or (load_spec.forms == "all" and load_spec.precision != "int8")
    suits = {
        "first-token": not on_gpu and first_token.suits(graph),
        "fused": fuses and operators >= _ATTENTION,
        "channels-last": on_gpu and "Conv" in operators,
    }
    return [name for name, suited in suits.items() if suited]


def file_of(path: str, load_spec: LoadSpec, traits: ModelTraits) -> str:
    """The file of the form that the traits name."""
    form = Form.named(traits.form)
    if form.precision == "int8":
        given = inputs_key(load_spec)
        return rewrites.rewritten(path, lambda m: _quantized(m, load_spec, traits), form, given)
    if "first-token" in form.rewrites:
        path = rewrites.rewritten(path, first_token.narrow, "first-token")
    if "fused" in form.rewrites:
        path = rewrites.fused(path, traits)
    halves = form.precision == "fp16" and "tensorrt" not in form.rewrites
    return rewrites.halved(path) if halves else path


def session_spec(load_spec: LoadSpec, form: Form) -> LoadSpec:
    """GELU by tanh takes two thirds of the time, and errs far less than 8 bits do."""
    quicker = {"optimization.enable_gelu_approximation": "1"} if form.precision == "int8" else {}
    return replace(load_spec, parameters=quicker | load_spec.parameters)


def prove(file: str, source: str, traits: ModelTraits) -> None:
    """Raises FailedTrial if it would be merged or padded on a proof of its source alone."""

    def outline(path: str) -> GraphIndex:
        return GraphIndex(read_model(path), Path(path).parent)

    def objection(graph: GraphIndex, rounded_from: GraphIndex | None = None) -> str | None:
        found = prove_rows(graph, traits).objection
        if found or not traits.padding:
            return found
        return prove_padding(graph, traits, traits.padding, rounded_from).objection

    if file == source or not traits.independent_rows:
        return
    original, rounds = outline(source), Form.named(traits.form).precision == "int8"
    found = objection(outline(file), original if rounds else None)
    # Where the source has no proof either, the operator has vouched for the model.
    if found and not objection(original):
        raise FailedTrial(f"its rows are not proved to stay apart: {found}")


def _quantized(model: onnx.ModelProto, load_spec: LoadSpec, traits: ModelTraits) -> onnx.ModelProto:
    form, given = Form.named(traits.form), real_inputs(traits, load_spec)
    attends = {node.op_type for node in model.graph.node} >= _ATTENTION
    # Convolutions are the first that a transformer gives up, so that samples never cost it int8.
    convolves = convolutions.suits(model.graph) and not (attends and form.grade)
    if not (convolutions.suits(model.graph) or int8.suits(model.graph)):
        raise FailedTrial(
            "no layer of it suits int8. If it is quantised or in fp16, serve its fp32 file"
        )
    if not given.sampled and not attends:
        raise FailedTrial(
            "it is no transformer, so it needs real inputs: name `samples` in model.yaml"
        )
    if "first-token" in form.rewrites:
        first_token.narrow(model)
    # The other half is left for the trial to find out whether these were typical.
    feeds = given.judged[::2]
    int8.quantize(model, int8.observe(model, feeds), form.layer_error)
    if convolves and given.sampled:
        return convolutions.quantize(model, feeds, form.float_front)
    return model
