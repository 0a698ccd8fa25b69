"""Reads a decoder as optimum exports it: its pass without a cache, and its attention blocks."""

import re
from dataclasses import dataclass
from typing import Any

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
# Between [rows, heads, tokens, width] and [rows, tokens, heads, width].
_SWAP = [0, 2, 1, 3]
# From a product to its softmax, and from there to the values.
_MASKINGS = _LAYOUTS | _SCALINGS | {"Add", "Where", "Max", "Tanh"}
PRODUCTS = {"MatMul", "Gemm", "MatMulNBits"}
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
    # The scaled products, and the softmax's product with the values.
    scores: str
    result: str
    # The nodes that lead from the scores to the softmax.
    masking: list[onnx.NodeProto]
    # What the query, the key and their products are multiplied or divided by.
    factors: list[str]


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
        raise LoadError(
            f"its {found.pop()} nodes would let one sequence change another; "
            "serve the unquantised file with --precision int8"
        )


class Export(graphs.Wiring):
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

    def head(self) -> str:
        """The product that gives the logits, which only the last token needs."""
        name = LOGITS
        while (maker := self.makers.get(name)) and maker.op_type not in PRODUCTS:
            data = self._data(maker)
            name = data[0] if len(data) == 1 else ""
        if not maker:
            raise LoadError("its logits do not come from a matrix product")
        return name

    def unrotated(self, name: str) -> tuple[str, str, str] | None:
        """x, cos and sin, if this tensor is x * cos + concat(-x[half:], x[:half]) * sin."""
        match self._tree(name, depth=2):
            case ("Add", ("Mul", x, cos), ("Mul", rotated, sin)):
                match self._tree(rotated, depth=2):
                    case ("Concat", ("Neg", upper), ("Slice", whole, *_)) if whole == x:
                        if self._tree(upper, depth=1)[:2] == ("Slice", x):
                            return x, cos, sin
        return None

    def projection(self, name: str) -> str | None:
        """The product, as [rows, tokens, heads x width], that this tensor only cuts into heads."""
        match self._tree(name, depth=2):
            case ("Transpose", ("Reshape", str(whole), _)):
                order = graphs.attributes(self.makers[name]).get("perm")
                if order == _SWAP and self._tree(whole, depth=1)[0] == "MatMul":
                    return whole
        return None

    def rejoined(self, result: str) -> str | None:
        """The tensor, as [rows, tokens, heads x width], in which a product reads these heads."""
        way = self._way(result, "MatMul")
        if [node.op_type for node in way] != ["Transpose", "Reshape", "MatMul"]:
            return None
        return way[1].output[0] if graphs.attributes(way[0]).get("perm") == _SWAP else None

    def _tree(self, name: str, depth: int) -> Any:
        """The operator that makes a tensor, followed by the trees of its inputs."""
        if not depth or not (maker := self.makers.get(name)):
            return name
        return (maker.op_type, *(self._tree(each, depth - 1) for each in maker.input))

    def _block(self, key: str, products: dict[str, onnx.NodeProto]) -> Block:
        value = key.removesuffix("key") + "value"
        product = products.get(self._origin(key, _LAYOUTS | {"Concat"}))
        masking = self._way(product.output[0], "Softmax") if product else []
        mixing = self._way(masking.pop().output[0], "MatMul") if masking else []
        if not product or not mixing or value not in self.makers:
            raise LoadError(f"the attention that reads {key} is not a MatMul, Softmax and MatMul")
        passed: list[onnx.NodeProto] = []
        scores = product.output[0]
        while masking and masking[0].op_type in _SCALINGS:
            passed.append(masking.pop(0))
            scores = passed[-1].output[0]
        query = self._origin(product.input[0], _SCALINGS, passed)
        self._origin(product.input[1], _LAYOUTS | _SCALINGS | {"Concat"}, passed)
        if any(node.op_type not in _LAYOUTS | {"Where"} for node in mixing[:-1]):
            raise LoadError(f"the attention that reads {key} changes its softmax's result")
        scalings = [node for node in passed if node.op_type in _SCALINGS]
        return Block(
            cross=".encoder." in key,
            query=query,
            key=self._origin(key, {"Identity", "Concat"}),
            value=self._origin(value, {"Identity", "Concat"}),
            scores=scores,
            result=mixing[-1].output[0],
            masking=masking,
            factors=[n for node in scalings for n in node.input if not self.is_content(n)],
        )

    def is_content(self, name: str) -> bool:
        """Whether the tokens or the source reach it, and not only their number and positions."""
        return not self.sources.get(name, frozenset()).isdisjoint((TOKENS, SOURCE))

    def _data(self, node: onnx.NodeProto) -> list[str]:
        return [each for each in node.input if self.sources.get(each)]

    def _origin(
        self, name: str, through: set[str], passed: list[onnx.NodeProto] | None = None
    ) -> str:
        """The tensor from which only these operators lead here. A Concat only adds the past."""
        while (maker := self.makers.get(name)) and maker.op_type in through:
            data = self._data(maker)
            if maker.op_type == "Concat" and helper.get_node_attr_value(maker, "axis") in (2, -2):
                name = maker.input[-1]
            elif len(data) == 1:
                name = data[0]
            else:
                break
            if passed is not None:
                passed.append(maker)
        return name

    def _way(self, name: str, operator: str) -> list[onnx.NodeProto]:
        """The nodes from a tensor to the next with this operator, that one included."""
        for node in self._readers.get(name, ()):
            if node.op_type == operator:
                return [node]
            if node.op_type in _MASKINGS and (rest := self._way(node.output[0], operator)):
                return [node, *rest]
        return []
