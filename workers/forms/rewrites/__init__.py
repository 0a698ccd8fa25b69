"""The graph rewrites behind a model's faster forms, each made once and kept on disk."""

import contextlib
import io
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import onnxruntime

from ortserve.workers.forms.rewrites import (
    attention,
    attention_check,
    graphs,
    host_values,
    mask_lengths,
)
from ortserve.workers.ipc.cache import cached
from ortserve.workers.ipc.traits import ModelTraits

# Raise it whenever a rewrite changes, so that files made by the old one are left alone.
REVISION = 9
# Given their axes as an input, these stop ONNX Runtime's symbolic inference, and its fusions too.
_UNINFERRED = {
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare"),
    *("ReduceMax", "ReduceMin"),
}
_DISGUISE = "ortserve:"


def fused(path: str, traits: ModelTraits) -> str:
    checked = _checks_every_index(traits)
    facts = traits.independent_rows, traits.max_length, traits.padding, checked
    return rewritten(path, lambda model: _fuse(model, traits), "fused", facts)


def halved(path: str) -> str:
    return rewritten(path, _halve, "fp16")


def without_host_copies(path: str) -> str:
    return rewritten(path, host_values.move_host_values, "host values")


def rewritten(
    path: str, rewrite: Callable[[onnx.ModelProto], onnx.ModelProto], *key: object
) -> str:
    def build(target: Path) -> None:
        with _quiet():
            graphs.save(rewrite(graphs.load_whole(path)), target)

    return str(cached(path, "form", key, REVISION, onnxruntime.__version__, build=build))


def _fuse(model: onnx.ModelProto, traits: ModelTraits) -> onnx.ModelProto:
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    finder, mask = attention.Finder(model.graph), attention_check.mask_of(traits)
    if blocks := attention_check.confirmed(model, finder, traits):
        attention.replace_blocks(model, finder, blocks, mask)
    options = FusionOptions("bert")
    # Its patterns take any divisor for the usual one, and would fuse the blocks just refused.
    options.enable_attention = False
    # The default reduces a mask to its length, which is silently wrong for left-padded rows.
    options.use_raw_attention_mask(True)
    # The fused lookup reads past its tables unless every index is checked at the door.
    options.enable_embed_layer_norm = _checks_every_index(traits)
    result = optimize_by_fusion(_disguised(model), "bert", optimization_options=options)
    result.topological_sort()
    model = _undisguised(result.model)
    graphs.import_contrib(model)
    if traits.padding:
        mask_lengths.offer_lengths(model, traits.padding.mask)
    return model


def _checks_every_index(traits: ModelTraits) -> bool:
    indices = {spec.name for spec in traits.inputs} - {attention_check.mask_of(traits)}
    return bool(traits.max_length) and indices <= traits.index_ranges.keys()


def _halve(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxruntime.transformers.onnx_model import OnnxModel

    wrapped = OnnxModel(_disguised(model))
    # Only symbolic inference knows the types that fused operators give.
    symbolic = any(node.domain == "com.microsoft" for node in model.graph.node)
    wrapped.convert_float_to_float16(use_symbolic_shape_infer=symbolic, keep_io_types=True)
    wrapped.topological_sort()
    return _undisguised(wrapped.model)


def _disguised(model: onnx.ModelProto) -> onnx.ModelProto:
    """Those reductions pass for ReduceSum, whose results have the same shapes."""
    for node in model.graph.node:
        if node.op_type in _UNINFERRED and len(node.input) > 1:
            node.doc_string, node.op_type = _DISGUISE + node.op_type, "ReduceSum"
    return model


def _undisguised(model: onnx.ModelProto) -> onnx.ModelProto:
    for node in model.graph.node:
        if (operator := node.doc_string.removeprefix(_DISGUISE)) != node.doc_string:
            node.doc_string, node.op_type = "", operator
    return model


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The rewriters warn of every pattern that they miss. What counts is the check afterwards."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(before)
