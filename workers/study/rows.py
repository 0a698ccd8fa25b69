"""Follows the batch axis through a graph, to show that no output mixes rows.

Experiments cannot show that: a batch's maximum may matter only past a threshold that no random
input reaches. So every tensor gets one of the states below, from its node's inputs and from its
shape in two traces of the same row, repeated two and three times. Whatever is not understood
counts as mixing.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from workers.findings import Findings
from workers.study import counting, operators
from workers.study.counting import TRACED_ROWS
from workers.study.outline import Node, Outline
from workers.study.trace import Trace
from workers.tensors import Array


class Whole(Enum):
    """A tensor with no batch axis."""

    FIXED = "follows from weights and from the size of one row"
    SHARED = "also depends on a shared input, or on a loop's turn"
    COUNT = "each element is fixed, or a multiple of the number of rows"


@dataclass(frozen=True)
class Rows:
    """Axis `axis` is [outer, rows, inner] flattened, and each row's part is that row's alone."""

    axis: int
    outer: int = 1
    inner: int = 1
    # Holds the row's position in the batch, which is good only for indexing that same row.
    numbered: bool = False


class Mixed(Exception):
    """Also a state: the tensor depends on the rest of the batch, for this reason."""


State = Whole | Rows | Mixed

_KEEP_NUMBERS = operators.RESHAPES | {"Add", "Cast", "Concat", "Expand", "Identity", "Mul"}


def find_mixing(outline: Outline, findings: Findings, traces: list[Trace]) -> str | None:
    """Why some output depends on other rows, or None where none does."""
    follower = _Follower(outline, findings, traces)
    for spec in findings.outputs:
        state = follower.state(spec.name)
        if isinstance(state, Mixed):
            return str(state)
        if state is Whole.COUNT or (isinstance(state, Rows) and state.numbered):
            return f"output {spec.name!r} depends on the number or the order of the rows"
        if state != Rows(0):
            return f"output {spec.name!r} does not have one entry for each row along axis 0"
    return None


class _Follower:
    def __init__(self, outline: Outline, findings: Findings, traces: list[Trace]) -> None:
        self._opset = outline.opset
        self._traces = traces
        self._makers = {node.outputs[0]: node for node in outline.nodes}
        shared = {*findings.shared_inputs, *outline.carried}
        self._states: dict[str, State] = {
            spec.name: Whole.SHARED if spec.name in shared else Rows(0) for spec in findings.inputs
        }
        for node in outline.nodes:
            for name in filter(None, node.outputs):
                try:
                    state = self._follow(node, name)
                except Mixed as mixed:
                    state = mixed.with_traceback(None)
                self._states[name] = (
                    Whole.SHARED if state is Whole.FIXED and name in shared else state
                )

    def state(self, name: str) -> State:
        return self._states.get(name, Whole.FIXED)

    def _follow(self, node: Node, output: str) -> State:
        states = [self.state(name) for name in node.inputs]
        if mixed := next((state for state in states if isinstance(state, Mixed)), None):
            return mixed
        if node.bodies:
            return self._control_flow(node, output)
        if node.operator in ("Shape", "Size"):
            return self._count(node, output)
        if node.operator == "OptionalHasElement":
            return Whole.SHARED
        if node.operator == "CastLike":
            return states[0]
        rows = {index: state for index, state in enumerate(states) if isinstance(state, Rows)}
        counts = [index for index, state in enumerate(states) if state is Whole.COUNT]
        if not rows and not counts and node.operator != "SequenceMap":
            return Whole.SHARED if Whole.SHARED in states else Whole.FIXED
        if node.domain not in operators.KNOWN_DOMAINS:
            raise Mixed(f"{node} is not known to keep rows apart")
        shaped_by_count = counts == [operators.SHAPE_INPUTS.get(node.operator)]
        if rows and (not counts or shaped_by_count):
            return self._rows(node, output, rows)
        if shaped_by_count and node.operator != "Reshape":
            axis = self._batch_axis(node, output)
            return self._placed(node, output, Rows(axis, 1, self._shape(output)[axis] // 2))
        if rows or Whole.SHARED in states:
            raise Mixed(f"{node} computes with the number of rows")
        if node.operator == "Range" and counts == [1]:
            return self._placed(node, output, Rows(0, numbered=True))
        return self._count(node, output, counts)

    def _rows(self, node: Node, output: str, rows: dict[int, Rows]) -> State:
        operator, first = node.operator, next(iter(rows.values()))
        numbered = [index for index, state in rows.items() if state.numbered]
        if numbered == [1] and 0 in rows and self._indexes_own_row(node, rows[0], rows[1]):
            return self._placed(node, output, replace(rows[1], numbered=False))
        # A number may sit beside a row's values, but an offset from them could reach any row.
        apart = operator == "Concat" or len(numbered) == len(rows) == 1
        apart = apart or self._offsets_within_row(node, numbered)
        if numbered and not (operator in _KEEP_NUMBERS and apart):
            raise Mixed(f"{node} depends on a row's position in the batch")
        if cause := _special_cause(node, output, rows):
            raise Mixed(f"{node} {cause}")
        shaping = 1 if operator in operators.RESHAPES else operators.SHAPE_INPUTS.get(operator)
        if shaping and self.state(node.input(shaping)) not in (Whole.FIXED, Whole.COUNT):
            raise Mixed(f"{node} takes its shape from the values of a request")
        if operator == "ArrayFeatureExtractor" and list(rows) == [1]:
            # It lays out its indices flat, along the last axis of its result.
            shape = self._shape(node.inputs[1])
            outer, inner = math.prod(shape[: first.axis]), math.prod(shape[first.axis + 1 :])
            return self._placed(node, output, Rows(0, first.outer * outer, first.inner * inner))
        if operator in operators.RESHAPES:
            return self._reshaped(node, output, first)
        for index, state in rows.items():
            self._check_axis(node, index, state)
            if (state.outer, state.inner) != (first.outer, first.inner):
                raise Mixed(f"{node} pairs the values of different rows")
        return self._placed(node, output, replace(first, numbered=bool(numbered)))

    def _check_axis(self, node: Node, index: int, state: Rows) -> None:
        def argument(position: int) -> list[int] | None:
            if not (name := node.input(position)):
                return None
            if self.state(name) is not Whole.FIXED:
                raise LookupError(name)
            return list(self._traces[0].values[name].ravel().tolist())

        # A sequence has no shape, and passes on the state of its elements.
        rank = len(self._traces[0].shapes.get(node.inputs[index], [0]))
        try:
            axes = operators.mixed_axes(node, index, rank, self._opset, argument)
        except LookupError:
            raise Mixed(f"{node} lets a request choose the axes that it works on") from None
        if axes is None:
            raise Mixed(f"{node} is not known to keep rows apart")
        if state.axis in [axis % rank for axis in axes]:
            raise Mixed(f"{node} works across the batch axis")

    def _reshaped(self, node: Node, output: str, state: Rows) -> Rows:
        before, after = self._shape(node.inputs[0]), self._shape(output)
        axis = self._batch_axis(node, output)
        outer = math.prod(before[: state.axis]) * state.outer / (math.prod(after[:axis]) or 1)
        inner = after[axis] / TRACED_ROWS[0] / (outer or 1)
        if not (outer and outer.is_integer() and inner.is_integer()):
            raise Mixed(f"{node} spreads a row over the places of others")
        return self._placed(node, output, Rows(axis, int(outer), int(inner), state.numbered))

    def _control_flow(self, node: Node, output: str) -> State:
        """A branch or a loop keeps rows apart if its bodies do, and no row steers it."""
        position = node.outputs.index(output)
        inputs, outputs = node.bodies[0]
        steering = {"If": node.inputs, "Loop": [*node.inputs[:2], outputs[0]], "Scan": []}
        ends = [self.state(name) for _, names in node.bodies for name in names]
        if mixed := next((state for state in ends if isinstance(state, Mixed)), None):
            return mixed
        if any(self.state(n) not in (Whole.FIXED, Whole.SHARED) for n in steering[node.operator]):
            raise Mixed(f"{node} takes one path for the whole batch, chosen by its rows")
        if node.operator == "Loop":
            inputs, outputs = inputs[2:], outputs[1:]
        carried = len(inputs) - node.attribute("num_scan_inputs", 0)
        for given, returned in zip(inputs[:carried], outputs, strict=False):
            state = self.state(returned)
            settled = Whole.SHARED if state is Whole.FIXED else state
            if settled != self.state(given) or state is Whole.COUNT:
                raise Mixed(f"{node} moves rows from one turn to the next")
        bodies = [names for _, names in node.bodies] if node.operator == "If" else [outputs]
        state, *others = {self.state(names[position]) for names in bodies}
        if {state, *others} <= {Whole.FIXED, Whole.SHARED}:
            return Whole.SHARED
        if others or not isinstance(state, Rows) or state.numbered:
            raise Mixed(f"{node} gives a result that depends on the whole batch")
        return self._placed(node, output, state)

    def _count(self, node: Node, output: str, counts: list[int] | None = None) -> Whole:
        """The state of a shape, or of arithmetic on the shapes at these inputs."""
        if counts is None or counting.keeps_multiples(node, counts, self._values):
            few, more = self._values(output)
            if np.array_equal(few, more):
                return Whole.FIXED
            if counting.are_multiples(few, more):
                return Whole.COUNT
        raise Mixed(f"{node} computes with the number of rows")

    def _indexes_own_row(self, node: Node, data: Rows, index: Rows) -> bool:
        plain = (data.axis, data.outer, index.outer) == (0, 1, 1)
        return plain and counting.indexes_own_row(node, index.axis, data.inner, self._values)

    def _offsets_within_row(self, node: Node, numbered: list[int]) -> bool:
        """Whether this is `arange(rows) * length + argmax`, which finds a row's last token."""
        if node.operator != "Add" or len(numbered) != 1:
            return False
        maker = self._makers.get(node.inputs[1 - numbered[0]])
        if maker is None or maker.operator not in ("ArgMax", "ArgMin"):
            return False
        length = self._shape(maker.inputs[0])[maker.attribute("axis", 0)]
        starts, _ = self._values(node.inputs[numbered[0]])
        return bool(starts.ravel().tolist() == [0, length])

    def _placed(self, node: Node, output: str, state: Rows) -> Rows:
        """`state`, on whichever axis of the output grows with the batch."""
        if output not in self._traces[0].shapes:
            return state
        axis = self._batch_axis(node, output)
        for count, trace in zip(TRACED_ROWS, self._traces, strict=True):
            if trace.shapes[output][axis] != state.outer * count * state.inner:
                raise Mixed(f"{node} adds or drops rows")
        return replace(state, axis=axis)

    def _batch_axis(self, node: Node, output: str) -> int:
        few, more = (trace.shapes[output] for trace in self._traces)
        axes = [
            axis for axis, sizes in enumerate(zip(few, more, strict=False)) if len({*sizes}) > 1
        ]
        if len(few) != len(more) or not axes:
            raise Mixed(f"{node} works across the batch axis")
        if len(axes) > 1:
            raise Mixed(f"{node} pairs each row with every other")
        return axes[0]

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._traces[0].shapes[name]

    def _values(self, name: str) -> list[Array]:
        if name not in self._traces[0].values:
            raise Mixed(f"tensor {name!r} is computed from the number of rows")
        return [trace.values[name] for trace in self._traces]


def _special_cause(node: Node, output: str, rows: dict[int, Rows]) -> str | None:
    """How an operator mixes rows other than along an axis."""
    operator = node.operator
    if operator in operators.DYNAMIC_QUANTISERS:
        return "is dynamically quantised: it takes one scale from the whole batch"
    trains = node.attribute("training_mode") or len(list(filter(None, node.outputs))) > 1
    if operator == "BatchNormalization" and trains:
        return "is in training mode: it normalises across the batch axis"
    if operator == "MaxPool" and output != node.outputs[0]:
        return "gives indices that count from the start of the batch"
    if operator == "GatherElements":
        # Off its own axis, element i of the indices reads element i of the data.
        aligned = rows.keys() == {0, 1} and rows[0].axis == rows[1].axis
        return None if aligned else "reads by a row's position in the batch"
    return None
