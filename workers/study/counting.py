"""The two harmless things that graphs do with the number of rows: reshape, and index each row.

Each check reads a tensor's values in both traces, and accepts only forms for which what holds at
two and three rows holds at any number.
"""

from collections.abc import Callable

import numpy as np

from workers.study.operators import RESHAPES
from workers.study.outline import Node
from workers.tensors import Array

TRACED_ROWS = (2, 3)

# A tensor's value in each trace.
Values = Callable[[str], list[Array]]

_ALWAYS_KEEP = RESHAPES | {"Abs", "Cast", "Concat", "Identity", "Mul", "ReduceProd"}


def are_multiples(few: Array, more: Array) -> bool:
    """Whether each element is the same in both traces, or in proportion to their rows."""
    if few.shape != more.shape or few.dtype.kind not in "iuf":
        return False
    return bool(np.all((few == more) | (few * TRACED_ROWS[1] == more * TRACED_ROWS[0])))


def keeps_multiples(node: Node, counts: list[int], values: Values) -> bool:
    """Whether a node fed multiples of the row count, at inputs `counts`, can hide no threshold."""
    match node.operator:
        case "Gather" | "Slice" | "Split":
            return counts == [0]
        case "Where":
            return 0 not in counts
        case "Div":
            pairs = zip(*map(values, node.inputs), strict=True)
            return all(np.all(divisor) and not np.any(count % divisor) for count, divisor in pairs)
        case "Equal":
            # Exporters compare a shape with -1, which no count of rows ever equals.
            few, more = values(node.inputs[counts[0]])
            other, other_more = values(node.inputs[1 - counts[0]])
            return bool(np.all((other == other_more) & ((few == more) | (other <= 0))))
    return node.operator in _ALWAYS_KEEP


def indexes_own_row(node: Node, batch_axis: int, row_size: int, values: Values) -> bool:
    """Whether this is `data[arange(rows), ...]`, as exported attention masks have it.

    The indices count rows along `batch_axis`, and a row takes `row_size` entries of the data.
    """
    plain = not node.attribute("axis") and not node.attribute("batch_dims")
    if node.operator not in ("Gather", "GatherND") or not plain:
        return False
    for count, indices in zip(TRACED_ROWS, values(node.inputs[1]), strict=True):
        step = np.array(row_size)
        if node.operator == "GatherND":
            step = step * (np.arange(indices.shape[-1]) == 0)
        by_row = np.moveaxis(indices, batch_axis, 0).reshape(count, -1, step.size)
        first = by_row[0, :, 0]
        in_step = all(np.array_equal(by_row[row], by_row[0] + row * step) for row in range(count))
        if not in_step or np.any((first < 0) | (first >= row_size)):
            return False
    return True
