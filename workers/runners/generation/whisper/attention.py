"""Rewrites the encoder so that it never holds its attention weights.

An export writes out [heads, 1500, 1500] weights for each layer, and some keep them all as outputs:
216 MB a window for the smallest model. MultiHeadAttention computes the same values in tiles.
"""

from pathlib import Path

import onnx

from ortserve.workers.forms import speech, trial
from ortserve.workers.forms.rewrites import attention, graphs
from ortserve.workers.forms.rewrites.builder import Builder
from ortserve.workers.forms.table import PLAIN
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.runner import Device
from ortserve.workers.sessions import open_session

# Part of the cache key: raise it with any change to what is written.
REVISION = 2


def write_lean_encoder(load_spec: LoadSpec, device: Device, target: Path) -> None:
    """Raises FailedTrial unless it gives the export's own output for real speech, on the CPU."""
    assert load_spec.speech_model
    model = graphs.load_whole(load_spec.path)
    del model.graph.output[1:]
    graphs.replace_nodes(model.graph, [*model.graph.node])
    _fuse(model, load_spec.speech_model.encoder_heads)
    graphs.save(model, target)
    source, name = model.graph.input[0].name, model.graph.output[0].name
    del model
    feed = {source: load_spec.speech_model.spectrogram.features(speech.recordings()[0])[None]}
    cpu = Device("cpu", device.threads)
    actual, expected = (
        [{name: open_session(path, load_spec, cpu).run([name], feed)[0]}]
        for path in (str(target), load_spec.path)
    )
    trial.judge(PLAIN, actual, expected, load_spec, cpu)


def _fuse(model: onnx.ModelProto, heads: int) -> None:
    blocks = attention.Finder(model.graph).blocks()
    by_result, node = {each.result: each for each in blocks if not each.addends}, Builder("lean")
    for old in model.graph.node:
        if not (block := by_result.get(old.output[0])):
            node.nodes.append(old)
            continue
        projected = []
        for each in block.projections:
            product = node("MatMul", each.source, each.weights)
            projected.append(node("Add", product, each.bias) if each.bias else product)
        settings = {"num_heads": heads, "domain": graphs.CONTRIB}
        node("MultiHeadAttention", *projected, into=block.result, **settings)
    graphs.replace_nodes(model.graph, node.take())
    graphs.import_contrib(model)
