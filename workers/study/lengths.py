"""Finds the ways for padding to change an answer that experiments are likely to miss.

A padded position wins a maximum only for some inputs, a label hides a small change, and a model may
switch its behaviour at a length too long to try. Traces at two lengths show these in the graph.
"""

import numpy as np

from workers.study.operators import RESHAPES
from workers.study.outline import Node, Outline
from workers.study.trace import Trace

_POOLS = ("Reduce", "ArgM", "TopK", "Global")
# Past these, a position holds values whether or not the mask covered it.
_SPEND_THE_MASK = ("MatMul", "Gemm", "Einsum", "Attention", "EmbedLayer")
_COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "Clip"}
# Token ids are counted and searched through these, and padding's zeros count for nothing.
_KEEP_IDS = RESHAPES | {"Cast", "Equal", "Identity", "Not"}


def find_harm(
    outline: Outline, mask: str, traces: dict[int, Trace], untried: tuple[int, int]
) -> str | None:
    """How padding may reach an output. `untried` bounds the lengths that no experiment covers."""
    short, long = traces[min(traces)], traces[max(traces)]
    masked = {mask}
    ids = {value.name for value in outline.model.graph.input}
    harmed: dict[str, str] = {}
    for node in outline.nodes:
        if node.operator in ("Shape", "Size"):
            continue
        read = [*node.inputs, *(name for _, outputs in node.bodies for name in outputs)]
        data = node.input(0)
        harm = next((harmed[name] for name in read if name in harmed), None)
        if harm is None and data in outline.from_inputs and _drops_length(node, short, long):
            counts_ids = data in ids and node.operator in ("ReduceSum", "ArgMax")
            if node.operator.startswith(_POOLS) and data not in masked and not counts_ids:
                harm = f"{node} works along the length without the mask"
            elif node.input(1) not in outline.from_inputs and _reads_the_end(node, short, long):
                harm = f"{node} reads the last position, which padding moves"
        if harm := harm or _threshold(node, short, long, untried):
            harmed.update(dict.fromkeys(filter(None, node.outputs), harm))
        if data in ids and node.operator in _KEEP_IDS:
            ids.add(node.outputs[0])
        if _carries_mask(node, read, masked):
            masked.update(filter(None, node.outputs))
    outputs = (value.name for value in outline.model.graph.output)
    return next((harmed[name] for name in outputs if name in harmed), None)


def _carries_mask(node: Node, read: list[str], masked: set[str]) -> bool:
    if any(word in node.operator for word in _SPEND_THE_MASK):
        return False
    return not masked.isdisjoint(read[:1] if node.operator == "Gather" else read)


def _drops_length(node: Node, short: Trace, long: Trace) -> bool:
    def growing_axes(name: str) -> int:
        sizes = zip(short.shapes.get(name, ()), long.shapes.get(name, ()), strict=False)
        return sum(few != more for few, more in sizes)

    return growing_axes(node.outputs[0]) < growing_axes(node.inputs[0])


def _reads_the_end(node: Node, short: Trace, long: Trace) -> bool:
    if node.operator not in ("Gather", "Slice") or node.input(1) not in short.values:
        return False
    near, far = short.values[node.input(1)], long.values[node.input(1)]
    return bool(np.any(near < 0)) or not np.array_equal(near, far)


def _threshold(node: Node, short: Trace, long: Trace, untried: tuple[int, int]) -> str | None:
    """Where the length itself is compared with a constant, as long-context rotary models do."""
    if node.operator not in _COMPARISONS:
        return None
    scalars = [name for name in node.inputs if np.size(short.values.get(name, ())) == 1]
    pairs = [(short.values[name].item(), long.values[name].item()) for name in scalars]
    bounds = [near for near, far in pairs if near == far and untried[0] <= near < untried[1]]
    if bounds and any(near != far for near, far in pairs):
        return f"{node} changes what it does past a length of {bounds[0]:g}"
    return None
