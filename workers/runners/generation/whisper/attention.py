"""Rewrites the encoder so that it never holds its attention weights.

The usual export writes out [heads, 1500, 1500] weights for each layer and row, and keeps them all
as outputs: 216 MB a row for the smallest model. One MultiHeadAttention node computes the same
values in tiles.
"""

from pathlib import Path

import onnx
from onnx import helper

from ortserve.workers.forms.rewrites import graphs

# Part of the cache key: raise it with any change to what is written.
REVISION = 1

_SWAP_LAST_AXES = [0, 2, 1]


def write_lean_encoder(source: str, target: Path) -> None:
    model = graphs.load_whole(source)
    graph = model.graph
    del graph.output[1:]
    makers = {name: node for node in graph.node for name in node.output}
    nodes = [new for node in graph.node for new in _fused(node, makers) or [node]]
    graphs.replace_nodes(graph, nodes)
    graphs.import_contrib(model)
    graphs.save(model, target)


def _fused(node: onnx.NodeProto, makers: dict[str, onnx.NodeProto]) -> list[onnx.NodeProto]:
    """What replaces Softmax(q @ Transpose(k)) @ v on [rows x heads, frames, width], if it is so."""
    if node.op_type != "MatMul":
        return []
    weights = makers.get(node.input[0])
    # The export reshapes the weights for its output, and back again.
    while weights and weights.op_type == "Reshape":
        weights = makers.get(weights.input[0])
    if not weights or weights.op_type != "Softmax":
        return []
    if [attribute.i for attribute in weights.attribute] not in ([2], [-1]):
        return []
    scores = makers.get(weights.input[0])
    if not scores or scores.op_type != "MatMul":
        return []
    keys = makers.get(scores.input[1])
    if not keys or keys.op_type != "Transpose":
        return []
    if [list(attribute.ints) for attribute in keys.attribute] != [_SWAP_LAST_AXES]:
        return []
    inputs = [scores.input[0], keys.input[0], node.input[1]]
    # The heads are already folded into the rows, and the queries already scaled.
    attention = helper.make_node(
        "MultiHeadAttention",
        inputs,
        node.output,
        node.name,
        domain=graphs.CONTRIB,
        num_heads=1,
        scale=1.0,
    )
    return [attention]
