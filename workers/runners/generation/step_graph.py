"""Rewrites an exported decoder into the graphs that generation runs.

The step graph feeds each row its next tokens and gives the logits of the last. The source graph
turns an encoder's output into one row of the cross-attention caches.
"""

from collections.abc import Collection
from pathlib import Path

import msgspec
import numpy as np
import onnx
from msgspec.structs import replace
from onnx import TensorProto, helper

from ortserve.workers.faults import LoadError
from ortserve.workers.forms.rewrites import graphs, host_values
from ortserve.workers.forms.rewrites.builder import Builder
from ortserve.workers.forms.rewrites.half_products import halve_products
from ortserve.workers.ipc.tensors import Array, Tensors
from ortserve.workers.reductions import standard_opset
from ortserve.workers.runners.generation import shapes
from ortserve.workers.runners.generation.attention import (
    SOURCE_LENGTHS,
    STARTS,
    Attention,
    CachedAttention,
    cache_names,
    updated,
)
from ortserve.workers.runners.generation.export import (
    LOGITS,
    SOURCE,
    TOKENS,
    Block,
    Export,
    without_cache_branch,
)
from ortserve.workers.runners.generation.positions import SHORTEST, Masking, Positions
from ortserve.workers.runners.generation.probe import Sizes, TensorProbe
from ortserve.workers.runners.generation.products import join_products

# Part of the cache's key: raise it with any change to what is written.
REVISION = 11
STEP, SOURCE_GRAPH, LAYOUT = "step.onnx", "source/model.onnx", "layout.json"
# What the output layer reads.
LAST_STATES = "last_states"
_FIRST_OPSET = 11


class Options(msgspec.Struct, frozen=True, kw_only=True):
    # The most tokens in a sequence.
    context: int
    share: int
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
    # The most tokens in a sequence for which the steps are the export's.
    context: int
    # The tokens that memory is planned for in each row.
    share: int


def _read_export(path: str) -> onnx.ModelProto:
    model = graphs.load_whole(path)
    if standard_opset(model) < _FIRST_OPSET:
        raise LoadError(f"the decoder's opset must be {_FIRST_OPSET} or later")
    without_cache_branch(model)
    return model


def as_stepped(path: str) -> tuple[onnx.ModelProto, str]:
    """The export with the step graph's products, and its tensor that LAST_STATES is taken from."""
    model = _read_export(path)
    join_products(model)
    export = Export(model.graph)
    return model, export.makers[export.head()].input[0]


def write_graphs(decoder: str, source: Array | None, options: Options, folder: Path) -> Tensors:
    """With their layout. Returns tokens and the export's logits for them. Raises LoadError."""
    model = _read_export(decoder)
    seen = _observe(model, source, options)
    export, positions = Export(model.graph), Positions(model, source, options.context)
    blocks = export.blocks()
    tables = positions.tables(blocks)
    attentions = [
        _attention(block, seen, Masking() if block.cross else positions.masking(block))
        for block in blocks
    ]
    if positions.context < min(options.context, SHORTEST):
        raise LoadError("its attention is of a kind that is not supported")
    options = replace(options, context=positions.context)
    capacities = options.context, options.source_capacity
    nodes = CachedAttention(export, tables, capacities, options.half, on_cpu=not options.on_gpu)
    if source is not None:
        (folder / SOURCE_GRAPH).parent.mkdir()
        graphs.save(_source_graph(model, attentions, options, nodes.element), folder / SOURCE_GRAPH)
    caches = _rewrite(model, export.head(), attentions, tables, nodes, options)
    join_products(model)
    if options.half:
        halve_products(model.graph)
    graphs.save(host_values.move_host_values(model) if options.on_gpu else model, folder / STEP)
    share = min(options.share, options.context)
    layout = Layout(caches, seen[LOGITS].shape[-1], options.half, options.context, share)
    (folder / LAYOUT).write_bytes(msgspec.json.encode(layout))
    return seen


def _observe(model: onnx.ModelProto, source: Array | None, options: Options) -> Tensors:
    """Its logits and its attention's tensors for a few tokens. Detaches the model's shapes."""
    sizes = shapes.size_tensors(model.graph)
    inner = [n for b in Export(model.graph).blocks() for n in (b.query, b.key, b.scores)]
    probe = TensorProbe(model, [LOGITS, *inner, *sizes], source)
    seen = probe(Sizes(2, SHORTEST))
    shapes.detach(model, sizes, seen, probe(Sizes(3, 5, None if options.whole_source else 1)))
    return seen


def _attention(block: Block, seen: Tensors, masking: Masking) -> Attention:
    key, query = seen[block.key], seen[block.query]
    if key.ndim != 4 or key.dtype != np.float32:
        raise LoadError("its cache must be float32, as [rows, heads, tokens, width]")
    rows, key_heads, keys, width = key.shape
    products = query.reshape(rows, key_heads, -1, width) @ key.swapaxes(2, 3)
    products = products.reshape(rows, -1, SHORTEST, keys).astype(np.float64)
    scores, heads = seen[block.scores].reshape(products.shape), products.shape[1]
    scale = float(np.vdot(products, scores) / np.vdot(products, products))
    unfolded = query.shape == (rows, heads, SHORTEST, width)
    return Attention(block, heads, key_heads, width, scale, unfolded, masking)


def _rewrite(
    model: onnx.ModelProto,
    head: str,
    attentions: list[Attention],
    tables: Collection[str],
    attend: CachedAttention,
    options: Options,
) -> list[Cache]:
    graph, node = model.graph, attend.node
    by_result = {each.block.result: (each, index) for index, each in enumerate(attentions)}
    for name in tables:
        attend.look_up(name)
    for old in graph.node:
        name = old.output[0]
        if name in by_result:
            if by_result[name][0].block.cross:
                attend.cross(*by_result[name], masked=not options.whole_source)
            else:
                attend.own(*by_result[name])
        elif not attend.made.issuperset(old.output):
            if name == head:
                old.input[0] = node("Gather", old.input[0], [-1], axis=1, into=LAST_STATES)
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
