"""Reads a decoder as optimum exports it: its pass without a cache, and its attention blocks."""

import re
from dataclasses import dataclass

import onnx
from onnx import helper

from ortserve.workers.faults import LoadError
from ortserve.workers.forms.rewrites import graphs

TOKENS, POSITIONS, LOGITS = "input_ids", "position_ids", "logits"
SOURCE, SOURCE_MASK = "encoder_hidden_states", "encoder_attention_mask"
PAST = "past_key_values."

_PRESENT_KEY = re.compile(r"present\.\d+\.(decoder\.|encoder\.)?key")
_LAYOUTS = {"Reshape", "Transpose", "Cast", "Identity", "Unsqueeze", "Expand", "Dropout"}
_SCALINGS = {"Mul", "Div"}
# From a product to its softmax, and from there to the values.
_MASKINGS = _LAYOUTS | _SCALINGS | {"Add", "Where", "Max", "Tanh"}
# One scale for a whole tensor lets a row change its neighbours.
_SHARED_SCALES = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul"}


@dataclass
class Block:
    """One attention, by the names of its tensors."""

    # It attends to the encoder's output.
    cross: bool
    query: str
    # [rows, heads, tokens, width], of the tokens just fed.
    key: str
    value: str
    # The scaled products, the softmax's input, and its product with the values.
    scores: str
    masked: str
    result: str


def without_cache_branch(model: onnx.ModelProto) -> None:
    """Of a merged export, keeps only the branch that opens a sequence, which takes any length."""
    graph = model.graph
    choice = next((node for node in graph.node if "use_cache_branch" in node.input), None)
    if choice is not None and choice.op_type == "If":
        branch = helper.get_node_attr_value(choice, "else_branch")
        nodes = [*(node for node in graph.node if node.op_type != "If"), *branch.node]
        for inner, outer in zip(branch.output, choice.output, strict=True):
            nodes += [helper.make_node("Identity", [inner.name], [outer])] * (inner.name != outer)
        graph.initializer.extend(branch.initializer)
        graphs.replace_nodes(graph, nodes)
    del graph.value_info[:]
    graphs.drop_unread_inputs(graph)
    if found := _SHARED_SCALES.intersection(node.op_type for node in graph.node):
        raise LoadError(f"its {found.pop()} nodes would let one sequence change another")


class Decoder:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self.sources = graphs.value_sources(graph)
        self.makers = {name: node for node in graph.node for name in node.output}
        self._readers: dict[str, list[onnx.NodeProto]] = {}
        for node in graph.node:
            for name in node.input if node.op_type not in graphs.SHAPE_READERS else ():
                self._readers.setdefault(name, []).append(node)

    def blocks(self) -> list[Block]:
        """One for each pair of cache outputs. Raises LoadError."""
        keys = [value.name for value in self._graph.output if _PRESENT_KEY.fullmatch(value.name)]
        if not keys or LOGITS not in self.makers:
            raise LoadError(f"the decoder must have the outputs {LOGITS} and present.*")
        products = {
            self._origin(node.input[1], _LAYOUTS | _SCALINGS | {"Concat"}): node
            for node in self._graph.node
            if node.op_type == "MatMul"
        }
        return [self._block(key, products) for key in keys]

    def _block(self, key: str, products: dict[str, onnx.NodeProto]) -> Block:
        value = key.removesuffix("key") + "value"
        product = products.get(self._origin(key, _LAYOUTS | {"Concat"}))
        softmax = product and self._next(product.output[0], "Softmax")
        mixing = softmax and self._next(softmax.output[0], "MatMul")
        if not product or not softmax or not mixing or value not in self.makers:
            raise LoadError(f"the attention that reads {key} is not a MatMul, Softmax and MatMul")
        scores = product.output[0]
        while len(after := self._readers.get(scores, [])) == 1 and after[0].op_type in _SCALINGS:
            scores = after[0].output[0]
        return Block(
            cross=".encoder." in key,
            query=self._origin(product.input[0], _SCALINGS),
            key=self._origin(key, {"Identity", "Concat"}),
            value=self._origin(value, {"Identity", "Concat"}),
            scores=scores,
            masked=softmax.input[0],
            result=mixing.output[0],
        )

    def _origin(self, name: str, through: set[str]) -> str:
        """The tensor from which only these operators lead here. A Concat only adds the past."""
        while (maker := self.makers.get(name)) and maker.op_type in through:
            data = [each for each in maker.input if self.sources.get(each)]
            if maker.op_type == "Concat" and helper.get_node_attr_value(maker, "axis") in (2, -2):
                name = maker.input[-1]
            elif len(data) == 1:
                name = data[0]
            else:
                break
        return name

    def _next(self, name: str, operator: str) -> onnx.NodeProto | None:
        for node in self._readers.get(name, ()):
            if node.op_type == operator:
                return node
            if node.op_type in _MASKINGS and (found := self._next(node.output[0], operator)):
                return found
        return None
