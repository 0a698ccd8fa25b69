"""The graph rewrites behind a model's faster forms, each made once and kept on disk."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnxruntime

from workers.cache import cached

# Raise it whenever a rewrite changes, so that files made by the old one are left alone.
REVISION = 1


def rewritten(path: str, *, fused: bool, fp16: bool) -> str:
    if not fused and not fp16:
        return path
    # The second rewrite starts from the first one's file, which is then made only once.
    source = rewritten(path, fused=fused, fp16=False) if fp16 else path
    rewrite = _halve if fp16 else _fuse

    def build(target: Path) -> None:
        with _quiet():
            model = rewrite(onnx.load(source))
        # External weights are mapped, so workers share them; and no file outgrows protobuf's 2 GB.
        onnx.save(model, target, save_as_external_data=True, location="weights")

    return str(cached(path, "form", fused, fp16, REVISION, onnxruntime.__version__, build=build))


def _fuse(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    options = FusionOptions("bert")
    # The default reduces a mask to its length, which is silently wrong for left-padded rows.
    options.use_raw_attention_mask(True)
    # The fused lookup does not take every index that Gather does, and saves only a few launches.
    options.enable_embed_layer_norm = False
    fused: onnx.ModelProto = optimize_by_fusion(model, "bert", optimization_options=options).model
    if all(opset.domain != "com.microsoft" for opset in fused.opset_import):
        fused.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return fused


def _halve(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxruntime.transformers.onnx_model import OnnxModel

    wrapped = OnnxModel(model)
    # Only symbolic inference knows the types that fused operators give.
    symbolic = any(node.domain == "com.microsoft" for node in model.graph.node)
    wrapped.convert_float_to_float16(use_symbolic_shape_infer=symbolic, keep_io_types=True)
    wrapped.topological_sort()
    halved: onnx.ModelProto = wrapped.model
    return halved


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The rewriters warn of every pattern that they miss. What counts is the check afterwards."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
