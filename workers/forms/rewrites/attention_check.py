"""Runs a model on the CPU to learn what each suggested block computes, and keeps the true ones."""

import copy
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from ortserve.workers.forms.rewrites import graphs
from ortserve.workers.forms.rewrites.attention import SCALINGS, AttentionBlock, Finder
from ortserve.workers.ipc.samples import is_mask, make_inputs
from ortserve.workers.ipc.tensors import Array, Tensors
from ortserve.workers.ipc.traits import ModelTraits
from ortserve.workers.study.outline import GraphIndex
from ortserve.workers.study.proof import sizes
from ortserve.workers.study.proof.claims import follow_sizes
from ortserve.workers.study.proof.step import Entry
from ortserve.workers.study.proof.values import Value

_SHAPES = ((3, 7), (2, 12))
_TOLERANCE = 1e-4
# An addend at or below this leaves nothing of a position after the softmax.
_MASKED = -1e4
_LOWEST = float(np.finfo(np.float32).min)


def mask_of(traits: ModelTraits) -> str | None:
    masks = [spec.name for spec in traits.inputs if is_mask(spec) and len(spec.shape or ()) == 2]
    return masks[0] if len(masks) == 1 else None


def confirmed(model: onnx.ModelProto, finder: Finder, traits: ModelTraits) -> list[AttentionBlock]:
    blocks, mask = list(finder.blocks()), mask_of(traits)
    if not blocks or not traits.independent_rows:
        return []
    tensors = follow_sizes(GraphIndex(copy.deepcopy(model), Path()), traits).tensors
    if not (blocks := [b for b in blocks if _is_alike_at_every_size(b, finder, tensors)]):
        return []
    rng = np.random.default_rng(0)
    feeds = [_feed(traits, rows, n if mask else None, mask, rng) for rows, n in _SHAPES]
    names = [name for b in blocks for name in (b.source, b.scores, b.result, *b.addends)]
    runs = list(graphs.evaluate(model, names, feeds))
    blocks = [block for block in blocks if _settle(block, finder, runs, mask)]
    if masks := {block.padding for block in blocks if block.padding}:
        # A sliding window looks like plain padding until a row is longer than the window.
        wide = set()
        if mask and traits.max_length:
            feed = _feed(traits, 1, traits.max_length, mask, rng)
            (run,) = graphs.evaluate(model, masks, [feed])
            wide = {name for name in masks if _masked_value(run[name], run[mask]) is not None}
        blocks = [block for block in blocks if not block.padding or block.padding in wide]
    return blocks


def _is_alike_at_every_size(
    block: AttentionBlock, finder: Finder, tensors: Mapping[str, Entry]
) -> bool:
    """Short runs show neither a scale that grows in long rows, nor rows that are cut in chunks."""

    def free_sizes(name: str) -> set[sizes.Symbol] | None:
        value = tensors.get(name)
        if not isinstance(value, Value):
            return None
        return {symbol for axis in value.axes for symbol in sizes.symbols(axis.size)}

    def is_fixed(name: str) -> bool:
        value, maker = tensors.get(name), finder.makers.get(name)
        if isinstance(value, Value) and value.formula is not None:
            return not value.symbols and value.fixed_shape is not None
        if name in finder.constants:
            return True
        # A head's width, read from a shape, is a formula with no symbol.
        return maker is not None and all(map(is_fixed, filter(None, graphs.reads(maker))))

    own = free_sizes(block.source)
    for node in finder.within(block):
        free = free_sizes(node.output[0])
        if own is None or free is None or not free <= own:
            return False
        factors = (name for name in node.input if not finder.sources.get(name))
        if node.op_type in SCALINGS and not all(map(is_fixed, factors)):
            return False
    return True


def _feed(
    traits: ModelTraits, rows: int, length: int | None, mask: str | None, rng: np.random.Generator
) -> Tensors:
    """Masks have holes anywhere, and the third row is all masked."""
    feed = make_inputs(traits, rows, length, rng)
    if mask:
        feed[mask][...] = rng.random(feed[mask].shape) < 0.7
        feed[mask][:, 1:3] = 0, 1
        feed[mask][2:] = 0
    return feed


def _settle(block: AttentionBlock, finder: Finder, runs: list[Tensors], mask: str | None) -> bool:
    """Fills in what the operator must be told. False if it would not give the block's results."""
    first = runs[0]
    weights, bias = finder.weights(block)
    if first[block.source].ndim != 3 or first[block.scores].ndim != 4:
        return False
    block.heads = first[block.scores].shape[1]
    if len(bias) % (3 * block.heads) or not _sort_addends(block, finder, runs, mask):
        return False
    for run in runs:
        rows, length, _ = run[block.source].shape
        packed = (run[block.source] @ weights + bias).reshape(rows, length, 3, block.heads, -1)
        query, key, value = packed.transpose(2, 0, 3, 1, 4)
        products = query @ key.swapaxes(2, 3)
        if products.shape != run[block.scores].shape or not products.any():
            return False
        fitted = np.vdot(products, run[block.scores]) / np.vdot(products, products)
        block.scale = block.scale or float(fitted)
        scores = products * np.float32(block.scale) + (run[block.bias] if block.bias else 0)
        if block.padding and mask:
            scores += np.float32(block.masked_value) * (run[mask] == 0)[:, None, None]
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = shares / shares.sum(-1, keepdims=True) @ value
        if block.zeroes_empty_rows and block.padding and mask:
            mixed *= np.reshape(run[mask].any(1), (-1, 1, 1, 1))
        if not _agree(mixed.swapaxes(1, 2).reshape(rows, length, -1), run[block.result]):
            return False
    return block.scale > 0


def _sort_addends(
    block: AttentionBlock, finder: Finder, runs: list[Tensors], mask: str | None
) -> bool:
    """The operator takes one padding mask, and one bias that is the same for all requests."""
    for name in block.addends:
        sources = finder.sources.get(name, frozenset())
        if mask and sources == {mask} and not block.padding:
            values = {_masked_value(run[name], run[mask]) for run in runs}
            if len(values) > 1 or (value := values.pop()) is None:
                return False
            block.padding, block.masked_value = name, max(value, _LOWEST)
            block.zeroes_empty_rows &= value < _LOWEST
        elif not sources and not block.bias and not block.zeroes_empty_rows:
            if any(run[name].shape[1:] != run[block.scores].shape[1:] for run in runs):
                return False
            block.bias = name
        else:
            return False
    return True


def _masked_value(addend: Array, mask: Array) -> float | None:
    """What stands at masked keys, if that is all which the addend holds."""
    if addend.ndim != 4 or (len(addend), addend.shape[3]) != mask.shape:
        return None
    value = float(addend.min())
    expected = np.where(mask == 0, np.float32(value), np.float32(0))[:, None, None]
    return value if value <= _MASKED and (addend == expected).all() else None


def _agree(actual: Array, expected: Array) -> bool:
    if actual.shape != expected.shape:
        return False
    # Row by row. Scores near -10,000 keep only three decimals, so an empty row is coarser.
    error = np.linalg.norm(actual - expected, axis=(1, 2))
    allowed = np.linalg.norm(expected, axis=(1, 2)) * _TOLERANCE
    allowed[2:] *= 20
    return bool((error <= allowed).all())
