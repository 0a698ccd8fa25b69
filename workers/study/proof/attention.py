"""Rules for the fused layers of a transformer, as ONNX Runtime's optimiser writes them."""

from dataclasses import replace

from onnx import TensorProto

from ortserve.workers.study.proof import intervals, sizes
from ortserve.workers.study.proof.intervals import ANY, ONE, ZERO
from ortserve.workers.study.proof.step import Entry, Step
from ortserve.workers.study.proof.values import (
    FIRST,
    PADDED,
    UNIT,
    Axis,
    Unproved,
    Value,
    axes_of,
    filled,
    holding,
    require,
    require_fixed,
    require_same,
)

# For each operator: its inputs that have rows along axis 0, and which of them are the keys, the
# mask and a bias that may be broadcast.
_ATTENTION = {
    ("com.microsoft", "Attention"): ((0, 3, 5), 0, 3, 5),
    ("com.microsoft", "MultiHeadAttention"): ((0, 1, 2, 4, 5, 6, 7), 1, 4, 5),
    ("", "Attention"): ((0, 1, 2, 3, 4, 5), 1, -1, 3),
}
_NO_MASK = "attends to padding that its mask is not known to hide"


def _is_mask(mask: Value, rows: Axis, length: Axis) -> bool:
    if mask.axes != (rows, length) or length.offset != 0:
        return False
    [regions] = mask.regions()
    return bool(regions[FIRST] == ONE and regions[PADDED] == ZERO and mask.whole.within(0, 1))


def _is_count(lengths: Value) -> bool:
    """Whether each row's number is at least 1, and at most its own length."""
    index = sizes.as_symbol(lengths.formula.item() - 1) if lengths.formula is not None else None
    return index is not None and (index.kind, index.parts) == ("element", (sizes.LENGTH,))


def attention(step: Step) -> list[Entry]:
    by_row, keys, mask, bias = _ATTENTION[step.node.domain, step.node.operator]
    query, parameters = step.data(0), step.parameters(*by_row)
    rows, values = query.axes[0], [step.data(index) for index in by_row if step.given(index)]
    for index in filter(step.given, by_row):
        value = step.data(index)
        require(not any(axis.rows for axis in value.axes[1:]), "works across the batch axis")
        if index != bias or (value.rank == 4 and value.axes[0] != UNIT):
            require_same(value.axes[0], rows)
        else:
            require(not value.axes[0].rows, "works across the batch axis")
    require(not rows.lengths, _NO_MASK)
    part = intervals.finite(*(value.whole for value in (*values, *parameters)))
    if any(axis.lengths for value in values for axis in value.axes):
        _check_padding(step, keys, mask, bias)
        require(part == intervals.FINITE, _NO_MASK)
    width = Axis.of(sizes.fresh())
    if keys == 0 and not step.node.attribute("qkv_hidden_sizes"):
        width = Axis.of(sizes.divided(parameters[0].axes[1].size, 3) or width.size)
    leading = query.axes[:3] if query.rank == 4 and mask < 0 else query.axes[:2]
    result = holding(query.element, [*leading, width], part)
    cache: Entry = Unproved("gives a cache whose layout is not known")
    if keys and not any(axis.lengths for value in values for axis in value.axes):
        cache = holding(query.element, [rows, *axes_of(sizes.fresh() for _ in range(3))], ANY)
    return [
        replace(result, bounds=step.learned(result.bounds, mask, bias)),
        cache,
        cache,
        Unproved("is not known"),
    ]


def _check_padding(step: Step, keys: int, mask: int, bias: int) -> None:
    """Only self-attention with a mask, which these kernels apply by adding -10000."""
    last = max(index for index in range(len(step.inputs)) if step.given(index) and index != bias)
    require(mask >= 0 and last == mask and step.given(keys), _NO_MASK)
    query, hidden = step.data(0), step.data(mask)
    if step.given(bias):
        require(step.data(bias).axes[2:] == (query.axes[1],) * 2, _NO_MASK)
    for value in (step.data(index) for index in range(2 * keys + 1)):
        require(value.rank == 3 and value.axes[1] == query.axes[1], _NO_MASK)
        require_fixed(value, [2])
    counted = hidden.rank == 1 and query.axes[1].offset == 0 and _is_count(hidden)
    require(counted or _is_mask(hidden, *query.axes[:2]), _NO_MASK)
    name, attribute = step.node.outputs[0], step.node.attribute
    strong = attribute("mask_filter_value", -10000) <= -10000 and abs(attribute("scale", 0)) <= 1
    width = query.axes[2].size if keys else step.data(1).axes[0].size
    if strong and isinstance(width, int) and step.reads_usual(mask):
        step.shared.outweighed.add(name)
    require(name in step.shared.outweighed, _NO_MASK)


def embedding(step: Step) -> list[Entry]:
    """EmbedLayerNormalization."""
    ids, by_row = step.data(0), (0, 1, 7, 8)
    words, positions, *weights = step.parameters(*by_row)
    rows, length = ids.axes
    require(not length.rows and not rows.lengths, "depends on a row's position in the batch")
    require(not length.lengths or length.offset == 0, "counts a length that is flattened")
    if length.lengths and isinstance(size := positions.axes[0].size, int):
        step.limit(size, fails=True)
    for index in filter(step.given, by_row):
        value = step.data(index)
        require_same(rows if index == 8 and value.axes[0] == UNIT else value.axes[0], rows)
        require_same(value.axes[1], length)
    part = intervals.finite(*(value.whole for value in (words, positions, *weights)))
    result = holding(words.element, [rows, length, words.axes[1]], part)
    counts: Entry = holding(TensorProto.INT32, [rows], ANY)
    if length.lengths and step.given(7):
        formula = filled(sizes.fresh("element", sizes.LENGTH) + 1, 1)
        counts = replace(holding(TensorProto.INT32, [rows], ANY), formula=formula)
        require(_is_mask(step.data(7), rows, length), _NO_MASK)
    return [replace(result, bounds=step.learned(result.bounds, *by_row)), counts, result]


def rotary(step: Step) -> Value:
    """Each position turns by its own angle."""
    value = step.data(0)
    require_fixed(value, range(1, value.rank))
    by_row = [n for n in range(1, len(step.inputs)) if step.given(n) and step.data(n).varies]
    for index in by_row:
        require_fixed(step.data(index), range(1, step.data(index).rank))
        require_same(step.data(index).axes[0], value.axes[0])
    places = [1] if step.node.domain else [3] if step.given(3) else [1, 2]
    # One number is where every row starts.
    single = bool(step.node.domain) and step.data(1).axes == (UNIT,)
    require(by_row == places or (single and not by_row), "pairs its rows with something else")
    return holding(value.element, value.axes, ANY)
