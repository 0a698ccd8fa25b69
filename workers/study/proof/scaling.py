"""Which tensors a request can make as large as it likes. No estimate holds for those."""

from collections.abc import Iterable

from ortserve.workers.study.outline import Node, Outline

# What these give is of a size that no request can choose.
_RESCALING = {
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Shape", "Size"),
    *("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"),
    *("Cos", "EmbedLayerNormalization", "Sigmoid", "Sin", "Softmax", "Tanh"),
}
# Fused attention takes a mask or a count of positions here, and neither scales what it gives.
_MASK_INPUTS = {("com.microsoft", "Attention"): 3, ("com.microsoft", "MultiHeadAttention"): 4}
# Exports put these between attention's softmax and its product with the values.
_AFTER_SOFTMAX = {"Cast", "Dropout", "Identity", "Mul", "Reshape", "Transpose", "Where"}


def scaled_by(outline: Outline, names: Iterable[str]) -> set[str]:
    """These tensors, and those that grow with them."""
    found = set(names)
    for node in outline.nodes:
        if node.nested or not found.isdisjoint(_grows_with(node)):
            # The fourth output of this one is the sum that it normalises.
            skips = node.operator.startswith("Skip")
            found.update(node.outputs[skips:])
    return found - {""}


def _grows_with(node: Node) -> list[str]:
    if node.operator in _RESCALING:
        return []
    if node.operator.startswith("Gather"):
        return node.inputs[:1]
    mask = _MASK_INPUTS.get((node.domain, node.operator))
    return [name for index, name in enumerate(node.reads) if index != mask]


def softmax_weights(outline: Outline) -> set[str]:
    """A product with one of these is a mean, which does not grow with the length."""
    found: set[str] = set()
    for node in outline.nodes:
        follows = node.operator in _AFTER_SOFTMAX and not found.isdisjoint(node.inputs)
        if follows or node.operator == "Softmax":
            found.add(node.outputs[0])
    return found
