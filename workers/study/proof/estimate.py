"""How large a network's tensors usually are, which is all that makes -10000 a mask.

True bounds on products with learned weights are far too wide. So a product is taken to be of the
usual size, but only where every factor is, and it adds up a fixed number of terms. Whatever a
request can scale keeps its true bounds, until a normalisation takes the scale out.
"""

from dataclasses import replace

from ortserve.workers.study.outline import GraphIndex, Node
from ortserve.workers.study.proof import intervals
from ortserve.workers.study.proof.intervals import Interval

# For a weight, an entry of a table and a normalised value; and for a product of such things.
WEIGHT, PRODUCT = Interval(-32, 32), Interval(-1000, 1000)
# A factor may be a few products added up, as by a bias or a rotary embedding.
_FACTOR = Interval(-4096, 4096)
_TRANSPARENT = ("Cast", "Identity")


class Estimate:
    def __init__(self, outline: GraphIndex) -> None:
        self._makers = {name: node for node in outline.graph.nodes for name in node.outputs}
        self._constants = outline.graph.constants
        # Where a normalisation is spelt out, the quotient by the root of the mean square.
        self.normalised = {n.outputs[0] for n in outline.graph.nodes if self._normalises(n)}
        fused = (n.outputs[0] for n in outline.nodes if n.operator.endswith("Normalization"))
        unread = (name for name, each in self._constants.items() if each.array is None)
        self._estimated = outline.reached_from([*self.normalised, *fused, *unread])

    def is_usual(self, name: str, part: Interval) -> bool:
        """Bounds that rest on no estimate are really reached, so they must be much narrower."""
        most = _FACTOR if name in self._estimated else WEIGHT
        return part.magnitude <= most.high

    def _normalises(self, node: Node) -> bool:
        if node.operator == "Div":
            return self._is_root_mean_square(node.inputs[1], node.inputs[0])
        if node.operator != "Mul":
            return False
        for value, factor in (node.inputs, node.inputs[::-1]):
            inverse = self._made_by(factor, "Reciprocal", "Div")
            if inverse and (inverse.operator != "Div" or self._number(inverse.inputs[0]) == 1):
                return self._is_root_mean_square(inverse.inputs[-1], value)
        return False

    def _is_root_mean_square(self, name: str, of: str) -> bool:
        root = self._made_by(name, "Sqrt")
        total = root and self._made_by(root.inputs[0], "Add")
        for term, epsilon in (total.inputs, total.inputs[::-1]) if total else ():
            mean = self._made_by(term, "ReduceMean")
            square = mean and self._made_by(mean.inputs[0], "Pow", "Mul")
            if square and (self._number(epsilon) or 0) > 0:
                base, other = map(self._source, square.inputs)
                squares = self._number(other) == 2 if square.operator == "Pow" else other == base
                return squares and base == self._source(of)
        return False

    def _source(self, name: str) -> str:
        while name in self._makers and self._makers[name].operator in _TRANSPARENT:
            name = self._makers[name].inputs[0]
        return name

    def _made_by(self, name: str, *operators: str) -> Node | None:
        node = self._makers.get(self._source(name))
        return node if node and node.operator in operators else None

    def _number(self, name: str) -> float | None:
        constant = self._constants.get(self._source(name))
        if constant is None or constant.array is None or constant.array.size != 1:
            return None
        return float(constant.array.item())


def capped(part: Interval, most: Interval) -> Interval:
    """What may be infinite, or is a mask's constant, stays as it is."""
    if part.magnitude > intervals.ORDINARY or part.low > most.high or part.high < most.low:
        return part
    return replace(part, low=max(part.low, most.low), high=min(part.high, most.high))
