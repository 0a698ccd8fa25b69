"""Multiplies by weights in 8-bit integers, with a scale for each row of the input.

The usual int8 export takes one scale from the whole batch, so that a row's answer moves with its
neighbours. Here each row is scaled by its own largest value.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ortserve.workers.forms.rewrites import graphs, rounding
from ortserve.workers.forms.rewrites.builder import Builder
from ortserve.workers.forms.rewrites.graphs import CONTRIB
from ortserve.workers.ipc.tensors import Array, Tensors
from ortserve.workers.reductions import standard_opset

# Below this many values, scaling costs more than integers save.
_LEAST_WEIGHTS, _LEAST_TABLE = 1 << 12, 1 << 20
_KEPT_ROWS = 256
# These make a whole row NaN of one NaN, or read no values.
_SPREADING = ("MatMul", "MatMulNBits", "Gemm", "Conv", "GroupQueryAttention", *graphs.SHAPE_READERS)


@dataclass
class _Product:
    node: onnx.NodeProto
    tensor: onnx.TensorProto
    transposed: bool

    def weights(self) -> Array:
        """[inputs, outputs]"""
        array = numpy_helper.to_array(self.tensor)
        return np.ascontiguousarray(array.T) if self.transposed else array


class _Rows(NamedTuple):
    """A value is its byte less the zero, times the step and its row's scale."""

    values: str
    scales: str
    step: float
    zero: np.uint8


def suits(graph: onnx.GraphProto) -> bool:
    return bool(_products(graph))


def observe(model: onnx.ModelProto, feeds: Sequence[Tensors]) -> Tensors:
    """For each tensor that is multiplied by weights, some of its rows under these inputs."""
    names, rng = list(_products(model.graph)), np.random.default_rng(0)
    seen: dict[str, list[Array]] = {name: [] for name in names}
    for run in graphs.evaluate(model, names, feeds) if names else ():
        for name in names:
            rows = run[name].reshape(-1, run[name].shape[-1])
            seen[name].append(rows[rng.permutation(len(rows))[: -(-_KEPT_ROWS // len(feeds))]])
    return {name: np.concatenate(rows) for name, rows in seen.items()}


def quantize(
    model: onnx.ModelProto,
    seen: Mapping[str, Array],
    layer_error: float,
    finer: str = "",
    few_rows: bool = False,
) -> None:
    """`seen` is what `observe` gave. A layer that would pass `layer_error` on it stays finer.

    So does the one that reads the tensor `finer`, whatever its error. With `few_rows`, as in
    a decode step, a node costs more than a pass over its rows, so the same sums take fewer nodes.
    """
    graph, writer = model.graph, _Writer(model, few_rows)
    replaced: dict[str, list[onnx.NodeProto]] = {}
    unmixed = _unmixed(graph)
    for source, products in _products(graph).items():
        matrices = [product.weights() for product in products]
        way = rounding.cheapest(seen[source], matrices, layer_error)
        if source == finer and way.unit == "row":
            way = rounding.Rounding("block", way.smoothing)
        if way.unit != "float":
            replaced |= writer.products(source, products, matrices, way, source in unmixed)
    constants = graphs.constants(graph)
    for node in graph.node:
        if node.op_type == "Gather" and _is_table(node, constants.get(node.input[0])):
            replaced[node.output[0]] = writer.lookup(node, constants[node.input[0]])
    nodes = [new for node in graph.node for new in replaced.get(node.output[0], [node])]
    graphs.replace_nodes(graph, nodes)
    graphs.import_contrib(model)


def _products(graph: onnx.GraphProto) -> dict[str, list[_Product]]:
    """By the tensor that they multiply, in the graph's order."""
    constants, sources = graphs.constants(graph), graphs.value_sources(graph)
    # An output layer that shares the table of embeddings.
    flipped = {
        node.output[0]: constants[node.input[0]]
        for node in graph.node
        if node.op_type == "Transpose" and node.input[0] in constants
        if graphs.attributes(node).get("perm", [1, 0]) == [1, 0]
    }
    found = defaultdict(list)
    for node in graph.node:
        if node.op_type not in ("MatMul", "Gemm") or not sources.get(node.input[0]):
            continue
        name, settings = node.input[1], graphs.attributes(node)
        tensor = constants.get(name) or flipped.get(name)
        usual = [settings.get(key, 1) for key in ("alpha", "beta")] == [1, 1]
        if tensor and usual and not settings.get("transA") and _is_matrix(tensor, _LEAST_WEIGHTS):
            transposed = (name in flipped) != bool(settings.get("transB"))
            found[node.input[0]].append(_Product(node, tensor, transposed))
    return found


def _unmixed(graph: onnx.GraphProto) -> set[str]:
    """The tensors in which a client's NaN may stand among numbers, and so be rounded to one."""
    floats = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE
    found = {value.name for value in graph.input if value.type.tensor_type.elem_type in floats}
    for node in graph.node:
        if node.op_type not in _SPREADING and not found.isdisjoint(graphs.reads(node)):
            found.update(filter(None, node.output))
    return found


def _is_matrix(tensor: onnx.TensorProto, least: int) -> bool:
    floats = tensor.data_type == TensorProto.FLOAT
    return floats and len(tensor.dims) == 2 and math.prod(tensor.dims) >= least


def _is_table(node: onnx.NodeProto, tensor: onnx.TensorProto | None) -> bool:
    return bool(
        tensor and _is_matrix(tensor, _LEAST_TABLE) and not graphs.attributes(node).get("axis")
    )


class _Writer:
    def __init__(self, model: onnx.ModelProto, few_rows: bool) -> None:
        self._graph, self._opset, self._few_rows = model.graph, standard_opset(model), few_rows
        self._node = Builder("int8")
        self._tables: dict[str, tuple[str, str]] = {}
        graph = model.graph
        self._constants = graphs.constants(graph)
        self._makers = {name: node for node in graph.node for name in node.output}
        readers = [node for node in graph.node if node.op_type not in graphs.SHAPE_READERS]
        self._reads = Counter(name for node in readers for name in graphs.reads(node))
        self._reads.update(value.name for value in graph.output)

    def products(
        self,
        source: str,
        products: Sequence[_Product],
        matrices: Iterable[Array],
        way: rounding.Rounding,
        keeps_nan: bool,
    ) -> dict[str, list[onnx.NodeProto]]:
        """The nodes that take each product's place. The first one's prepare the rows for all."""
        node, replaced = self._node, {}
        if way.smoothing is not None:
            source = self._smoothed(source, way.smoothing, len(products))
            matrices = (each / way.smoothing[:, None] for each in matrices)
        rows = self._rounded_rows(source, way.zero) if way.unit == "row" else None
        nans = [node("Mul", self._reduced("ReduceMean", source), 0.0)] if keeps_nan else []
        for product, weights in zip(products, matrices, strict=True):
            result = self._by_row(rows, weights) if rows else self._by_block(source, weights)
            for bias in filter(None, (*nans, *product.node.input[2:])):
                result = node("Add", result, bias)
            node.nodes[-1].output[0] = product.node.output[0]
            replaced[product.node.output[0]] = node.take()
        return replaced

    def lookup(self, old: onnx.NodeProto, table: onnx.TensorProto) -> list[onnx.NodeProto]:
        """A table of embeddings is half of a small model's memory."""
        node, name = self._node, old.input[0]
        if name not in self._tables:
            values, scales = rounding.by_block(numpy_helper.to_array(table), table.dims[1])
            self._tables[name] = self._stored(values[:, 0]), self._stored(scales[:, 0])
        rows, row_scales = (node("Gather", each, old.input[1]) for each in self._tables[name])
        node("Mul", node("Cast", rows, to=TensorProto.FLOAT), row_scales, into=old.output[0])
        return node.take()

    def _smoothed(self, source: str, factors: Array, products: int) -> str:
        """A norm's own gains take the factors at no cost, if only the products read its result."""
        maker = self._makers.get(source)
        if maker and maker.op_type in ("Mul", "LayerNormalization"):
            gains = {
                index: numpy_helper.to_array(self._constants[name])
                for index, name in enumerate(maker.input)
                if name in self._constants
            }
            if self._reads[source] == products and len(gains) == len(maker.input) - 1:
                for index, values in gains.items():
                    maker.input[index] = self._stored(values * factors)
                return source
        return self._node("Mul", source, factors)

    def _rounded_rows(self, source: str, zero: int) -> _Rows:
        node, step, point = self._node, 1 / (255 - zero), np.uint8(zero)
        mirror = (zero - 255) / zero
        if self._few_rows:
            # A row of zeros gets some bytes, whose product its scale of 0 takes back to zeros.
            scales = self._reduced("ReduceMax", node("LeakyRelu", source, alpha=mirror))
        else:
            highest, lowest = (self._reduced(each, source) for each in ("ReduceMax", "ReduceMin"))
            scales = node("Max", highest, node("Mul", lowest, mirror), rounding.TINY)
        values = node("QuantizeLinear", node("Div", source, scales), step, point, domain=CONTRIB)
        return _Rows(values, scales, step, point)

    def _reduced(self, how: str, source: str) -> str:
        if self._opset >= 18:
            return self._node(how, source, [-1])
        return self._node(how, source, axes=[-1])

    def _by_row(self, rows: _Rows, weights: Array) -> str:
        values, columns = rounding.by_column(weights)
        scale: str | float = rows.step
        if self._few_rows:
            # The operator multiplies its result by a scale that has axes, even of a single row.
            scale, columns = rows.scales, columns * np.float32(rows.step)
        inputs = rows.values, self._stored(values), scale, self._stored(columns), rows.zero
        product = self._node("MatMulIntegerToFloat", *inputs, domain=CONTRIB)
        return product if self._few_rows else self._node("Mul", product, rows.scales)

    def _by_block(self, source: str, weights: Array) -> str:
        """The operator rounds each block of each row by itself."""
        values, scales = rounding.by_block(weights.T, rounding.BLOCK)
        return self._node(
            "MatMulNBits",
            source,
            self._stored(values.view(np.uint8) ^ np.uint8(128)),
            self._stored(scales.ravel()),
            domain=CONTRIB,
            K=weights.shape[0],
            N=weights.shape[1],
            bits=8,
            block_size=rounding.BLOCK,
            accuracy_level=4,
        )

    def _stored(self, array: Array) -> str:
        name = f"int8:weights:{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name
