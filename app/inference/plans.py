"""What follows from a request's shapes alone: its lane, its parts and its output space."""

import math
from dataclasses import dataclass
from hashlib import blake2b

from ortserve.app.formats.entry import ServedModel
from ortserve.app.inference import checks
from ortserve.app.scheduling.costs import length_class
from ortserve.workers.ipc.arena import aligned
from ortserve.workers.ipc.placing import numbers_in_a_row
from ortserve.workers.ipc.tensors import DATATYPES, Shape, Tensors, pack_strings
from ortserve.workers.ipc.traits import ModelTraits

# A part shorter than this costs more in messages than another worker gains.
SHORTEST_PART_SECONDS = 0.002
# By this many of its smallest batches a model is efficient, and longer parts only block others.
LAUNCHES_PER_PART = 20
# With more bytes of inputs than this, a request costs more in copies than in bookkeeping.
SMALL_BYTES = 32 * 1024
# A request that runs longer than this may lose more by padding than it gains in a group.
_PADDED_SECONDS = 1e-4


@dataclass(frozen=True, slots=True)
class RowRange:
    """Rows that run together."""

    start: int
    rows: int
    output_space: int


@dataclass(frozen=True, slots=True)
class Plan:
    # Equal for requests whose shapes can merge; None for one that must run alone.
    key: int | None
    rows: int
    length: int
    cuts: tuple[RowRange, ...]
    output_space: int
    wanted: tuple[str, ...]
    datatypes: dict[str, str]
    # Its rows may be cut anywhere.
    divisible: bool
    # Equal for small requests that may be stacked into one job; None for any other.
    likeness: int | None = None
    # Of a slot, where it has a likeness.
    size: int = 0


def make_plan(
    served: ServedModel, inputs: Tensors, wanted: tuple[str, ...], halvings: int = 0
) -> Plan:
    traits = served.traits
    checks.check_inputs(traits, inputs)
    checks.check_outputs(traits, wanted)
    shapes = {name: array.shape for name, array in inputs.items()}
    datatypes = {name: DATATYPES[array.dtype] for name, array in inputs.items()}
    by_row = {name: 0 for name in inputs if name not in traits.shared_inputs}
    regular = traits.independent_rows and checks.sizes_agree(inputs, by_row)
    regular = regular and traits.obeys_size_rules(inputs)
    if regular and traits.padding:
        regular = checks.sizes_agree(inputs, traits.padding.input_axes)
    if not regular:
        measurable = all(shapes[name] for name in by_row) or not traits.independent_rows
        rows, length = traits.measure(shapes) if measurable else (1, 1)
        cut = RowRange(0, rows, _output_space(traits, shapes, wanted))
        key = None if traits.independent_rows else digest(repr(sorted(shapes.items())).encode())
        return Plan(key, rows, length, (cut,), cut.output_space, wanted, datatypes, divisible=False)

    rows, length = traits.measure(shapes)
    step = math.ceil(_rows_per_part(served, rows, length) / 2**halvings)
    cuts = []
    for start in range(0, rows, step):
        count = min(step, rows - start)
        part = shapes | {name: (count, *shapes[name][1:]) for name in by_row}
        cuts.append(RowRange(start, count, _output_space(traits, part, wanted)))
    output_space = sum(cut.output_space for cut in cuts)
    key = _shape_key(traits, shapes)
    size = sum(array.nbytes for array in inputs.values())
    stackable = len(by_row) == len(inputs) and "BYTES" not in datatypes.values()
    likeness = None
    if stackable and len(cuts) == 1 and size < SMALL_BYTES:
        alike = served.load_id, key, rows, _like_lengths(served, rows, length), wanted
        likeness = digest(repr(alike).encode())
    return Plan(
        key,
        rows,
        length,
        tuple(cuts),
        output_space,
        wanted,
        datatypes,
        True,
        likeness,
        size + output_space,
    )


def _like_lengths(served: ServedModel, rows: int, length: int) -> int:
    """Lengths for which this is equal are padded to their longest. A GPU's buckets do the same."""
    cheap = served.timings and _seconds(served, rows, length) <= _PADDED_SECONDS
    return -length_class(length) if cheap and served.traits.padding else length


def _seconds(served: ServedModel, rows: int, length: int) -> float:
    """At the best rate, because an interruption at warm-up only ever makes a timing longer."""
    return rows * length * min(t.seconds / max(1, t.rows * t.length) for t in served.timings)


def digest(*parts: bytes) -> int:
    """The same in every ingress, which `hash` is not."""
    state = blake2b(digest_size=8)
    for part in parts:
        state.update(len(part).to_bytes(8))
        state.update(part)
    return int.from_bytes(state.digest()) >> 1


def key_for(plan: Plan, traits: ModelTraits, inputs: Tensors) -> int | None:
    """The plan's key, narrowed by what only the values can tell. Checks them too."""
    if traits.index_ranges:
        checks.check_indices(traits, inputs)
    if (key := plan.key) is None:
        return None
    if traits.shared_inputs:
        arrays = (inputs[name] for name in traits.shared_inputs if name in inputs)
        values = (pack_strings(a) if a.dtype.hasobject else a.tobytes() for a in arrays)
        key = digest(key.to_bytes(8), *values)
    if traits.padding and not traits.padding.suits(inputs):
        # It may still share a batch with others of its own length.
        key = digest(key.to_bytes(8), plan.length.to_bytes(8))
    return key


def _shape_key(traits: ModelTraits, shapes: dict[str, Shape]) -> int:
    padded = traits.padding.input_axes if traits.padding else {}
    fixed = []
    for name, shape in sorted(shapes.items()):
        free = () if name in traits.shared_inputs else (0, padded.get(name))
        fixed.append((name, [size for axis, size in enumerate(shape) if axis not in free]))
    return digest(repr(fixed).encode())


def _rows_per_part(served: ServedModel, rows: int, length: int) -> int:
    most = served.traits.max_units // max(1, length)
    if served.entry.load_spec and served.entry.load_spec.declared.max_rows:
        most = min(most, served.entry.load_spec.declared.max_rows)
    parts = math.ceil(rows / max(1, most))
    if served.timings:
        shortest = min(timing.seconds for timing in served.timings)
        seconds = _seconds(served, rows, length)
        longest = max(LAUNCHES_PER_PART * shortest, 5 * SHORTEST_PART_SECONDS)
        worthwhile = int(seconds / max(SHORTEST_PART_SECONDS, shortest / 2))
        parts = max(parts, math.ceil(seconds / longest), min(served.workers, worthwhile))
    if parts > served.workers:
        parts += -parts % served.workers
    return math.ceil(rows / parts)


def _output_space(traits: ModelTraits, shapes: dict[str, Shape], wanted: tuple[str, ...]) -> int:
    """Bytes for the outputs of predictable size."""
    datatypes = {spec.name: spec.datatype for spec in traits.outputs}
    outputs = []
    for name in wanted:
        template = traits.output_shapes.get(name)
        if template is None or datatypes[name] == "BYTES":
            continue
        try:
            sizes = [dim if isinstance(dim, int) else shapes[dim[0]][dim[1]] for dim in template]
        except LookupError:
            continue  # It follows an optional input that is absent, or one of another rank.
        outputs.append((name, datatypes[name], tuple(sizes)))
    _, end = numbers_in_a_row(outputs)
    # The parts of a lone output lie end to end, so that joining them copies nothing.
    return end if len(wanted) == 1 else aligned(end)
