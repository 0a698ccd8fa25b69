"""What every rewrite needs: a whole model in memory, and the way its tensors depend on others."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx

from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.tensors import Tensors
from ortserve.workers.runner import Device
from ortserve.workers.sessions import open_session
from ortserve.workers.study.model_file import (
    embed_all_weights,
    graphs_within,
    read_model,
    subgraphs,
)

SHAPE_READERS = ("Shape", "Size")
CONTRIB = "com.microsoft"
# Packing the weights takes longer than a few runs gain by it.
UNPACKED = {"session.disable_prepacking": "1"}


def load_whole(path: str) -> onnx.ModelProto:
    """With its external weights, which `onnx.load` refuses where they are links."""
    model = read_model(path)
    embed_all_weights(model, Path(path).parent)
    return model


def save(model: onnx.ModelProto, target: Path) -> None:
    # External weights are mapped, so workers share them; and no file outgrows protobuf's 2 GB.
    onnx.save(model, target, save_as_external_data=True, location="weights")


def import_contrib(model: onnx.ModelProto) -> None:
    if all(opset.domain != CONTRIB for opset in model.opset_import):
        model.opset_import.append(onnx.helper.make_opsetid(CONTRIB, 1))


def reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and all that its branches or its body read."""
    inner = [graph for subgraph in subgraphs(node) for graph in graphs_within(subgraph)]
    nested = [name for graph in inner for each in graph.node for name in each.input]
    return [*node.input, *nested, *(value.name for graph in inner for value in graph.output)]


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """The tensors that no request can replace."""
    inputs = {value.name for value in graph.input}
    found = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in inputs}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            found[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in found:
            found[node.output[0]] = found[node.input[0]]
    return found


def value_sources(graph: onnx.GraphProto) -> dict[str, frozenset[str]]:
    """For each tensor, the inputs whose values reach it, and not just their shapes."""
    sources = {value.name: frozenset([value.name]) for value in graph.input}
    for node in graph.node:
        read = () if node.op_type in SHAPE_READERS else reads(node)
        reaching = frozenset[str]().union(*(sources.get(name, ()) for name in read))
        sources.update(dict.fromkeys(filter(None, node.output), reaching))
    return sources


class Wiring:
    """For each tensor: the inputs that reach it, the node that makes it, and those that read it."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self.constants = constants(graph)
        self.sources = value_sources(graph)
        self.makers = {name: node for node in graph.node for name in node.output}
        self._readers: dict[str, list[onnx.NodeProto]] = {}
        for node in graph.node:
            for name in node.input if node.op_type not in SHAPE_READERS else ():
                self._readers.setdefault(name, []).append(node)


def needed_for(
    graph: onnx.GraphProto, names: Iterable[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes, in order, and the tensors that it takes to compute these."""
    needed, kept = set(names), []
    for node in reversed(graph.node):
        if needed.intersection(filter(None, node.output)):
            needed.update(reads(node))
            kept.append(node)
    return kept[::-1], needed


def replace_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    """Put these in, and drop the nodes and the weights that no output needs any more."""
    outputs = [value.name for value in graph.output]
    kept, needed = needed_for(onnx.GraphProto(node=nodes), outputs)
    del graph.node[:]
    graph.node.extend(kept)
    needed.update(value.name for value in graph.input)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]


def drop_unread_inputs(graph: onnx.GraphProto) -> None:
    read = {name for node in graph.node for name in reads(node)}
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name not in read:
            del graph.input[index]


def part_for(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """A model that gives these tensors, with only the inputs that they need."""
    names = list(names)
    nodes, needed = needed_for(model.graph, names)
    part = onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
    )
    part.graph.node.extend(nodes)
    part.graph.input.extend(value for value in model.graph.input if value.name in needed)
    part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    for tensor in model.graph.initializer:
        if tensor.name in needed:
            part.graph.initializer.add().CopyFrom(tensor)
    return part


def evaluate(
    model: onnx.ModelProto, names: Iterable[str], feeds: Iterable[Tensors]
) -> Iterator[Tensors]:
    """Each feed with these inner tensors, as the graph computes them on the CPU, unoptimised."""
    return map(evaluator(model, names), feeds)


def evaluator(model: onnx.ModelProto, names: Iterable[str]) -> Callable[[Tensors], Tensors]:
    """Does for one feed what `evaluate` does, and needs only the inputs that those tensors do."""
    names = list(dict.fromkeys(names))
    part = part_for(model, names)
    inputs = [value.name for value in part.graph.input]
    # Through a file, since a model in memory may not pass 2 GB.
    with tempfile.TemporaryDirectory() as folder:
        save(part, path := Path(folder, "part.onnx"))
        del part
        as_it_is = LoadSpec(name="", path="", graph_level="none", parameters=UNPACKED)
        session = open_session(str(path), as_it_is, Device("cpu", 1))

    def run(feed: Tensors) -> Tensors:
        outputs = session.run(names, {name: feed[name] for name in inputs if name in feed})
        return feed | dict(zip(names, outputs, strict=True))

    return run
