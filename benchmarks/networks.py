"""Models with the shapes of ResNet-50 and MiniLM and random weights, made with no download."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class _Graph:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._rng = np.random.default_rng(0)

    def add(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        name = f"{operator}_{len(self._nodes)}"
        output = output or f"{name}_output"
        self._nodes.append(helper.make_node(operator, inputs, [output], name, **attributes))
        return output

    def constant(self, value: Any, dtype: type = np.float32) -> str:
        name = f"constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def integers(self, value: Any) -> str:
        return self.constant(value, np.int64)

    def random(self, scale: float, *shape: int) -> str:
        return self.constant(self._rng.standard_normal(shape, np.float32) * scale)

    def save(
        self, path: Path, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]
    ) -> Path:
        graph = helper.make_graph(self._nodes, path.stem, inputs, outputs, self._constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save(model, path)
        return path


def resnet50(path: str | Path, *, side: int = 224, width: int = 64) -> Path:
    """`pixel_values` [batch, 3, side, side] to `logits` [batch, 1000], batch norms folded in."""
    graph = _Graph()

    def conv(x: str, before: int, after: int, kernel: int, stride: int = 1, gain: float = 2) -> str:
        scale = math.sqrt(gain / (before * kernel * kernel))
        weights = graph.random(scale, after, before, kernel, kernel), graph.random(0.02, after)
        shape = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [kernel // 2] * 4}
        return graph.add("Conv", x, *weights, output="", **shape)

    x = graph.add("Relu", conv("pixel_values", 3, width, 7, 2))
    x = graph.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = width
    for stage, blocks in enumerate((3, 4, 6, 3)):
        inner = width << stage
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            y = graph.add("Relu", conv(x, channels, inner, 1))
            y = graph.add("Relu", conv(y, inner, inner, 3, stride))
            # A weak branch keeps sixteen sums within the range of float16.
            y = conv(y, inner, 4 * inner, 1, gain=0.2)
            skip = x if block else conv(x, channels, 4 * inner, 1, stride, gain=1)
            x, channels = graph.add("Relu", graph.add("Add", y, skip)), 4 * inner
    x = graph.add("Flatten", graph.add("GlobalAveragePool", x))
    head = graph.random(channels**-0.5, channels, 1000), graph.random(0.02, 1000)
    graph.add("Gemm", x, *head, output="logits")
    return graph.save(
        Path(path),
        [_tensor("pixel_values", TensorProto.FLOAT, "batch", 3, side, side)],
        [_tensor("logits", TensorProto.FLOAT, "batch", 1000)],
    )


def minilm(
    path: str | Path,
    *,
    pooled: bool = False,
    layers: int = 6,
    hidden: int = 384,
    vocabulary: int = 30522,
    positions: int = 512,
) -> Path:
    """A BERT encoder with twelve heads, in the operators that PyTorch exports one as.

    It gives `last_hidden_state` [batch, length, hidden] or, pooled, the mean of the unmasked
    positions as `embedding` [batch, hidden].
    """
    graph = _Graph()
    x = _embed(graph, hidden, vocabulary, positions)
    mask = graph.add("Unsqueeze", "attention_mask", graph.integers([1]))
    mask = graph.add("Cast", graph.add("Unsqueeze", mask, graph.integers([2])), to=1)
    mask = graph.add("Mul", graph.add("Sub", graph.constant(1), mask), graph.constant(-10000))
    for layer in range(layers):
        x = _normalize(graph, graph.add("Add", _attend(graph, x, mask, hidden), x), hidden)
        y = _linear(graph, _gelu(graph, _linear(graph, x, hidden, 4 * hidden)), 4 * hidden, hidden)
        name = "last_hidden_state" if layer == layers - 1 else ""
        x = _normalize(graph, graph.add("Add", y, x), hidden, name)
    output = _tensor(x, TensorProto.FLOAT, "batch", "length", hidden)
    if pooled:
        weights = graph.add("Cast", "attention_mask", to=1)
        weights = graph.add("Unsqueeze", weights, graph.integers([2]))
        total, count = (
            graph.add("ReduceSum", terms, graph.integers([1]), keepdims=0)
            for terms in (graph.add("Mul", x, weights), weights)
        )
        graph.add("Div", total, count, output="embedding")
        output = _tensor("embedding", TensorProto.FLOAT, "batch", hidden)
    names = "input_ids", "attention_mask", "token_type_ids"
    inputs = [_tensor(name, TensorProto.INT64, "batch", "length") for name in names]
    return graph.save(Path(path), inputs, [output])


def _embed(graph: _Graph, hidden: int, vocabulary: int, positions: int) -> str:
    length = graph.add("Gather", graph.add("Shape", "input_ids"), graph.integers(1), axis=0)
    end = graph.add("Unsqueeze", length, graph.integers([0]))
    every = graph.integers([range(positions)])
    places = graph.add("Slice", every, graph.integers([0]), end, graph.integers([1]))
    words, kinds, places = (
        graph.add("Gather", graph.random(0.5, count, hidden), indices)
        for count, indices in (
            (vocabulary, "input_ids"),
            (2, "token_type_ids"),
            (positions, places),
        )
    )
    return _normalize(graph, graph.add("Add", graph.add("Add", words, kinds), places), hidden)


def _attend(graph: _Graph, x: str, mask: str, hidden: int) -> str:
    heads = 12

    def project(order: list[int]) -> str:
        split = graph.integers([0, 0, heads, hidden // heads])
        by_head = graph.add("Reshape", _linear(graph, x, hidden, hidden), split)
        return graph.add("Transpose", by_head, perm=order)

    query, key, value = project([0, 2, 1, 3]), project([0, 2, 3, 1]), project([0, 2, 1, 3])
    scale = graph.constant(math.sqrt(hidden // heads))
    scores = graph.add("Add", graph.add("Div", graph.add("MatMul", query, key), scale), mask)
    mixed = graph.add("MatMul", graph.add("Softmax", scores, axis=-1), value)
    mixed = graph.add("Transpose", mixed, perm=[0, 2, 1, 3])
    return _linear(
        graph, graph.add("Reshape", mixed, graph.integers([0, 0, hidden])), hidden, hidden
    )


def _linear(graph: _Graph, x: str, before: int, after: int) -> str:
    product = graph.add("MatMul", x, graph.random(0.7 * before**-0.5, before, after))
    return graph.add("Add", graph.random(0.02, after), product)


def _gelu(graph: _Graph, x: str) -> str:
    curve = graph.add("Erf", graph.add("Div", x, graph.constant(math.sqrt(2))))
    gated = graph.add("Mul", x, graph.add("Add", curve, graph.constant(1)))
    return graph.add("Mul", gated, graph.constant(0.5))


def _normalize(graph: _Graph, x: str, hidden: int, output: str = "") -> str:
    weights = graph.constant(np.ones(hidden)), graph.random(0.02, hidden)
    return graph.add("LayerNormalization", x, *weights, output=output, axis=-1, epsilon=1e-12)


def _tensor(name: str, element: int, *shape: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element, shape)
