"""Rewrites an exported decoder into the graphs that generation runs.

The step graph feeds each row its next tokens and gives the logits of the last. The source graph
turns an encoder's output into one row of the cross-attention caches.
"""

from pathlib import Path

import msgspec
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ortserve.workers.faults import LoadError
from ortserve.workers.forms.rewrites import graphs, host_values
from ortserve.workers.forms.rewrites.builder import Builder
from ortserve.workers.ipc.tensors import Array
from ortserve.workers.reductions import standard_opset
from ortserve.workers.runners.generation import export
from ortserve.workers.runners.generation.attention import (
    SOURCE_LENGTHS,
    STARTS,
    CachedAttention,
    cache_names,
    updated,
)
from ortserve.workers.runners.generation.export import LOGITS, POSITIONS, SOURCE, TOKENS
from ortserve.workers.runners.generation.probe import LENGTH, Attention, Probe

# Part of the cache's key: raise it with any change to what is written.
REVISION = 3
STEP, SOURCE_GRAPH, LAYOUT, REFERENCE = "step.onnx", "source/model.onnx", "layout.json", "seen.npz"
_FIRST_OPSET = 11


class Options(msgspec.Struct, frozen=True, kw_only=True):
    # The most tokens in a sequence.
    context: int
    # The most positions in the encoder's output; 0 with no encoder.
    source_capacity: int
    # No source is shorter, so none needs a mask.
    whole_source: bool
    half: bool
    on_gpu: bool


class Cache(msgspec.Struct, frozen=True):
    name: str
    # Heads, positions and width of one row.
    shape: tuple[int, int, int]
    cross: bool
    # A step reads all its positions, so those not yet written must hold no NaN.
    read_whole: bool


class Layout(msgspec.Struct, frozen=True):
    caches: list[Cache]
    vocabulary: int
    half: bool


def write_graphs(decoder: str, source: Array | None, options: Options, folder: Path) -> None:
    """With them go their layout, and the export's own logits to check them by. Raises LoadError."""
    model = graphs.load_whole(decoder)
    if standard_opset(model) < _FIRST_OPSET:
        raise LoadError(f"the decoder's opset must be {_FIRST_OPSET} or later")
    export.without_cache_branch(model)
    found, probe = export.Decoder(model.graph), Probe(model, source)
    lookups = _position_lookups(model.graph, found)
    attentions = probe.attentions(found.blocks(), list(lookups), options.context)
    np.savez(folder / REFERENCE, tokens=probe.seen[TOKENS], logits=probe.seen[LOGITS])
    nodes = CachedAttention(
        options.context, options.source_capacity, options.half, on_cpu=not options.on_gpu
    )
    if source is not None:
        (folder / SOURCE_GRAPH).parent.mkdir()
        graphs.save(_source_graph(model, attentions, options, nodes.element), folder / SOURCE_GRAPH)
    offsets = {name: _offset(table, probe.seen[name]) for name, table in lookups.items()}
    caches = _rewrite(model, found, attentions, offsets, nodes, options)
    if options.half:
        _halve_products(model.graph)
    graphs.save(host_values.move_host_values(model) if options.on_gpu else model, folder / STEP)
    layout = Layout(caches, probe.seen[LOGITS].shape[-1], options.half)
    (folder / LAYOUT).write_bytes(msgspec.json.encode(layout))


def _rewrite(
    model: onnx.ModelProto,
    found: export.Decoder,
    attentions: list[Attention],
    offsets: dict[str, int | None],
    attend: CachedAttention,
    options: Options,
) -> list[Cache]:
    graph, node = model.graph, attend.node
    by_result = {each.block.result: (each, index) for index, each in enumerate(attentions)}
    head = _head(found)
    node("Identity", attend.positions, into=POSITIONS)
    for old in graph.node:
        name = old.output[0]
        if name in by_result:
            if by_result[name][0].block.cross:
                attend.cross(*by_result[name], masked=not options.whole_source)
            else:
                attend.own(*by_result[name])
        elif (offset := offsets.get(name)) is not None:
            node("Gather", old.input[0], node("Add", attend.positions, offset), into=name)
        else:
            if name == head:
                old.input[0] = node("Gather", old.input[0], [-1], axis=1)
            node.nodes.append(old)
    nodes = node.take()
    grouped = {n for each in nodes if each.op_type == "GroupQueryAttention" for n in each.input}
    caches = [
        Cache(name, (each.key_heads, size, each.width), each.block.cross, name not in grouped)
        for index, each in enumerate(attentions)
        for size in [options.source_capacity if each.block.cross else options.context]
        for name in cache_names(index)
    ]
    _set_ports(graph, caches, attend.element)
    graphs.replace_nodes(graph, nodes)
    graphs.drop_unread_inputs(graph)
    graphs.import_contrib(model)
    known = {*graphs.constants(graph), *(value.name for value in graph.input)}
    known.update(name for each in graph.node for name in each.output)
    if unknown := {name for each in graph.node for name in each.input if name} - known:
        raise LoadError(f"the decoder reads {min(unknown)!r} outside of its attention")
    return caches


def _set_ports(graph: onnx.GraphProto, caches: list[Cache], element: int) -> None:
    port = helper.make_tensor_value_info
    del graph.input[:], graph.output[:]
    graph.input.append(port(TOKENS, TensorProto.INT64, ["rows", "tokens"]))
    graph.input.extend(port(name, TensorProto.INT64, ["rows"]) for name in (STARTS, SOURCE_LENGTHS))
    graph.input.extend(port(each.name, element, ["rows", *each.shape]) for each in caches)
    graph.output.append(port(LOGITS, TensorProto.FLOAT, None))
    graph.output.extend(port(updated(c.name), element, None) for c in caches if not c.cross)


def _head(found: export.Decoder) -> str:
    """The product that gives the logits, which only the last token needs."""
    name = LOGITS
    while (maker := found.makers.get(name)) and maker.op_type != "MatMul":
        data = [each for each in maker.input if found.sources.get(each)]
        name = data[0] if len(data) == 1 else ""
    if not maker:
        raise LoadError("its logits do not come from a MatMul")
    return name


def _position_lookups(graph: onnx.GraphProto, found: export.Decoder) -> dict[str, Array]:
    """By their outputs, the tables of which shapes alone choose the rows."""
    constants = graphs.constants(graph)
    return {
        node.output[0]: numpy_helper.to_array(table)
        for node in graph.node
        if node.op_type in ("Gather", "Slice")
        and (table := constants.get(node.input[0]))
        and (table.data_type, len(table.dims)) == (TensorProto.FLOAT, 2)
        and found.sources[node.output[0]] <= {"cache_position"}
    }


def _offset(table: Array, seen: Array) -> int | None:
    """The table's row for position 0, if the lookup gave one row for each position."""
    rows = seen.reshape(-1, seen.shape[-1])[:LENGTH]
    return next((n for n in range(3) if np.array_equal(table[n : n + LENGTH], rows)), None)


def _source_graph(
    model: onnx.ModelProto, attentions: list[Attention], options: Options, element: int
) -> onnx.ModelProto:
    made = {
        cache: tensor
        for index, each in enumerate(attentions)
        if each.block.cross
        for cache, tensor in zip(
            cache_names(index), (each.block.key, each.block.value), strict=True
        )
    }
    part, node = graphs.part_for(model, made.values()), Builder("source")
    lacking = node("Sub", [options.source_capacity], node("Gather", node("Shape", SOURCE), [1]))
    padding = node("Concat", [0] * 6, lacking, [0], axis=0)
    for cache, tensor in made.items():
        # A GPU writes the whole row where it lies. A CPU copies in only what the source fills.
        whole = node("Pad", tensor, padding) if options.on_gpu else tensor
        node("Cast", whole, to=element, into=cache)
    del part.graph.output[:]
    part.graph.output.extend(helper.make_tensor_value_info(name, element, None) for name in made)
    graphs.replace_nodes(part.graph, [*part.graph.node, *node.take()])
    return part


def _halve_products(graph: onnx.GraphProto) -> None:
    """Only products with weights: norms and rotations lose too much, or overflow, in fp16."""
    sources, node = graphs.value_sources(graph), Builder("half")
    for old in graph.node:
        if old.op_type in ("MatMul", "Gemm") and _has_weights(old, sources):
            inputs = [node("Cast", name, to=TensorProto.FLOAT16) for name in old.input]
            settings = {each.name: helper.get_attribute_value(each) for each in old.attribute}
            product = node(old.op_type, *inputs, **settings)
            node("Cast", product, to=TensorProto.FLOAT, into=old.output[0])
        else:
            node.nodes.append(old)
    graphs.replace_nodes(graph, node.take())


def _has_weights(node: onnx.NodeProto, sources: dict[str, frozenset[str]]) -> bool:
    return TOKENS in sources.get(node.input[0], ()) and not sources.get(node.input[1])
