"""Replaces self-attention, however it was exported, by ONNX Runtime's `Attention` operator.

ONNX Runtime's own fusion matches fixed chains of nodes, which each release of PyTorch changes.
Here the graph only suggests a block: its three projections, its softmax and its result. The model
is then run at two shapes, and the block is replaced only if the operator gives the same result,
and nothing in the block could change at another shape.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ortserve.workers.forms.rewrites import graphs
from ortserve.workers.ipc.tensors import Array

# Between a projection and its product, or after a softmax, these may only lay out or scale.
_LAYOUTS = {"Reshape", "Transpose", "Cast", "Identity", "Dropout"}
SCALINGS = {"Mul", "Div"}
_LONGEST_CHAIN = 12


@dataclass
class Projection:
    source: str
    weights: str
    bias: str | None


@dataclass
class AttentionBlock:
    # The query's, the key's and the value's.
    projections: list[Projection]
    # The scaled products, then what is added to them before the softmax.
    scores: str
    addends: list[str]
    result: str
    # A row with nothing to attend to gives zeros, where a plain softmax gives the mean.
    zeroes_empty_rows: bool
    # What running it showed.
    heads: int = 0
    scale: float = 0.0
    padding: str | None = None
    masked_value: float = 0.0
    bias: str | None = None

    @property
    def source(self) -> str:
        return self.projections[0].source


class Finder(graphs.Wiring):
    def blocks(self) -> Iterator[AttentionBlock]:
        for node in self._graph.node:
            if node.op_type == "Softmax" and (block := self._around(node)):
                yield block

    def weights(self, block: AttentionBlock) -> tuple[Array, Array]:
        """The three projections side by side."""
        matrices = [numpy_helper.to_array(self.constants[p.weights]) for p in block.projections]
        biases = [
            numpy_helper.to_array(self.constants[p.bias]) if p.bias else np.zeros_like(matrix[0])
            for p, matrix in zip(block.projections, matrices, strict=True)
        ]
        return np.concatenate(matrices, axis=1), np.concatenate(biases)

    def within(self, block: AttentionBlock) -> list[onnx.NodeProto]:
        """The nodes that carry values from its source to its result."""
        nodes, names = {}, [block.result]
        while names:
            name = names.pop()
            inner = name not in nodes and name not in (block.source, *block.addends)
            if inner and self.sources.get(name):
                node = nodes[name] = self.makers[name]
                names += node.input[:1] if node.op_type in _LAYOUTS else node.input
        return list(nodes.values())

    def _around(self, softmax: onnx.NodeProto) -> AttentionBlock | None:
        scores, addends = softmax.input[0], []
        while (maker := self.makers.get(scores)) and maker.op_type == "Add":
            scores, addend = sorted(maker.input, key=lambda name: not self._product_behind(name))
            addends.append(addend)
        product = self._product_behind(scores)
        mixing, guarded = self._mixing_after(softmax.output[0])
        if not product or not mixing:
            return None
        projections = [self._projection(name) for name in [*product.input, mixing.input[1]]]
        found = [each for each in projections if each]
        shapes = {(each.source, tuple(self.constants[each.weights].dims)) for each in found}
        if len(found) < 3 or len(shapes) > 1:
            return None
        result = mixing.output[0]
        while len(after := self._readers.get(result, [])) == 1 and after[0].op_type in _LAYOUTS:
            result = after[0].output[0]
        return AttentionBlock(found, scores, addends, result, guarded)

    def _behind(self, name: str) -> onnx.NodeProto | None:
        """The node that made these values, before they were laid out or scaled."""
        for _ in range(_LONGEST_CHAIN):
            maker = self.makers.get(name)
            if maker is None or maker.op_type not in _LAYOUTS | SCALINGS:
                return maker
            data = [each for each in maker.input if self.sources.get(each)]
            if len(data) != 1:
                return None
            name = data[0]
        return None

    def _product_behind(self, name: str) -> onnx.NodeProto | None:
        maker = self._behind(name)
        return maker if maker and maker.op_type == "MatMul" else None

    def _projection(self, name: str) -> Projection | None:
        maker, bias = self._behind(name), None
        if maker and maker.op_type == "Add":
            product, bias = sorted(maker.input, key=self.constants.__contains__)
            maker = self.makers.get(product)
        if not maker or maker.op_type != "MatMul" or maker.input[1] not in self.constants:
            return None
        weights = self.constants[maker.input[1]]
        if weights.data_type != TensorProto.FLOAT or len(weights.dims) != 2:
            return None
        if bias and (bias not in self.constants or self.constants[bias].dims != weights.dims[1:]):
            return None
        return Projection(maker.input[0], maker.input[1], bias)

    def _mixing_after(self, name: str) -> tuple[onnx.NodeProto | None, bool]:
        """The product of the softmax with the values, and whether NaNs are replaced on the way."""
        guarded = False
        for _ in range(_LONGEST_CHAIN):
            match sorted(self._readers.get(name, ()), key=lambda node: node.op_type):
                case [node] if node.op_type == "MatMul" and node.input[0] == name:
                    return node, guarded
                case [node] if node.op_type in _LAYOUTS:
                    name = node.output[0]
                case [test, choice] if (test.op_type, choice.op_type) == ("IsNaN", "Where"):
                    name, guarded = choice.output[0], True
                case _:
                    break
        return None, guarded


def replace_blocks(
    model: onnx.ModelProto, finder: Finder, blocks: list[AttentionBlock], mask: str | None
) -> None:
    graph, by_result = model.graph, {block.result: block for block in blocks}
    nodes = _mask_nodes(mask) if mask else []
    for node in graph.node:
        block = by_result.get(node.output[0])
        if block is None:
            nodes.append(node)
            continue
        name = f"{block.result}:attention"
        for part, array in zip(("weights", "bias"), finder.weights(block), strict=True):
            graph.initializer.append(numpy_helper.from_array(array, f"{name}:{part}"))
        inputs = [block.source, f"{name}:weights", f"{name}:bias"]
        inputs += [f"{mask}:int32" if block.padding else "", "", block.bias or ""]
        while not inputs[-1]:
            inputs.pop()
        settings = {"num_heads": block.heads, "scale": block.scale}
        if block.padding:
            settings["mask_filter_value"] = block.masked_value
        zeroed = block.zeroes_empty_rows and block.padding
        output = name if zeroed else block.result
        nodes.append(helper.make_node("Attention", inputs, [output], name, None, graphs.CONTRIB))
        nodes[-1].attribute.extend(helper.make_attribute(*each) for each in settings.items())
        if zeroed:
            nodes.append(helper.make_node("Mul", [name, f"{mask}:any"], [block.result]))
    graphs.replace_nodes(graph, nodes)
    graphs.import_contrib(model)


def _mask_nodes(mask: str) -> list[onnx.NodeProto]:
    """The mask as the operator takes it, and as [rows, 1, 1] with 0 for an all-masked row."""
    shape = numpy_helper.from_array(np.array([0, 1, -1]))
    return [
        helper.make_node("Cast", [mask], [f"{mask}:int32"], to=TensorProto.INT32),
        helper.make_node("Cast", [mask], [f"{mask}:float"], to=TensorProto.FLOAT),
        helper.make_node("Constant", [], [f"{mask}:shape3"], value=shape),
        helper.make_node("Reshape", [f"{mask}:float", f"{mask}:shape3"], [f"{mask}:rank3"]),
        helper.make_node("GlobalMaxPool", [f"{mask}:rank3"], [f"{mask}:any"]),
    ]
