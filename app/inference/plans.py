"""What follows from a request's shapes alone: its lane, its parts and the room for its outputs."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from hashlib import blake2b

from app.inference import checks
from app.models.entry import ServedModel
from app.scheduling.costs import length_class
from workers.arena import aligned
from workers.findings import Findings
from workers.placing import numbers_in_a_row
from workers.tensors import DATATYPES, Shape, Tensors, pack_strings

# A part shorter than this costs more in messages than another worker gains.
SHORTEST_PART_SECONDS = 0.002
# By this many of its smallest batches a model is efficient, and longer parts only block others.
LAUNCHES_PER_PART = 20
# With more bytes of inputs than this, a request costs more in copies than in bookkeeping.
SMALL_BYTES = 32 * 1024
# A request that runs longer than this may lose more by padding than it gains in a group.
_PADDED_SECONDS = 1e-4


@dataclass(frozen=True, slots=True)
class Cut:
    """Rows that run together."""

    start: int
    rows: int
    room: int


@dataclass(frozen=True, slots=True)
class Plan:
    # Equal for requests whose shapes can merge; None for one that must run alone.
    key: int | None
    rows: int
    length: int
    cuts: tuple[Cut, ...]
    room: int
    wanted: tuple[str, ...]
    datatypes: dict[str, str]
    # Its rows may be cut anywhere.
    divisible: bool
    # Equal for small requests that may be stacked into one job; None for any other.
    likeness: Hashable | None = None
    # Of a slot, where it has a likeness.
    size: int = 0


def make_plan(
    served: ServedModel, inputs: Tensors, wanted: tuple[str, ...], halvings: int = 0
) -> Plan:
    findings = served.findings
    checks.check_inputs(findings, inputs)
    checks.check_outputs(findings, wanted)
    shapes = {name: array.shape for name, array in inputs.items()}
    datatypes = {name: DATATYPES[array.dtype] for name, array in inputs.items()}
    by_row = {name: 0 for name in inputs if name not in findings.shared_inputs}
    regular = findings.independent_rows and checks.sizes_agree(inputs, by_row)
    regular = regular and findings.obeys_size_rules(inputs)
    if regular and findings.padding:
        regular = checks.sizes_agree(inputs, findings.padding.input_axes)
    if not regular:
        measurable = all(shapes[name] for name in by_row) or not findings.independent_rows
        rows, length = findings.measure(shapes) if measurable else (1, 1)
        cut = Cut(0, rows, _room(findings, shapes, wanted))
        key = None if findings.independent_rows else digest(repr(sorted(shapes.items())).encode())
        return Plan(key, rows, length, (cut,), cut.room, wanted, datatypes, divisible=False)

    rows, length = findings.measure(shapes)
    step = math.ceil(_rows_per_part(served, rows, length) / 2**halvings)
    cuts = []
    for start in range(0, rows, step):
        count = min(step, rows - start)
        part = shapes | {name: (count, *shapes[name][1:]) for name in by_row}
        cuts.append(Cut(start, count, _room(findings, part, wanted)))
    room = sum(cut.room for cut in cuts)
    key = _shape_key(findings, shapes)
    size = sum(array.nbytes for array in inputs.values())
    stackable = len(by_row) == len(inputs) and "BYTES" not in datatypes.values()
    likeness = None
    if stackable and len(cuts) == 1 and size < SMALL_BYTES:
        likeness = (served.load, key, rows, _like_lengths(served, rows, length), wanted)
    return Plan(
        key, rows, length, tuple(cuts), room, wanted, datatypes, True, likeness, size + room
    )


def _like_lengths(served: ServedModel, rows: int, length: int) -> int:
    """Lengths for which this is equal are padded to their longest. A GPU's buckets do the same."""
    cheap = served.timings and _seconds(served, rows, length) <= _PADDED_SECONDS
    return -length_class(length) if cheap and served.findings.padding else length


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


def key_for(plan: Plan, findings: Findings, inputs: Tensors) -> int | None:
    """The plan's key, narrowed by what only the values can tell. Checks them too."""
    if findings.index_ranges:
        checks.check_indices(findings, inputs)
    if (key := plan.key) is None:
        return None
    if findings.shared_inputs:
        arrays = (inputs[name] for name in findings.shared_inputs if name in inputs)
        values = (pack_strings(a) if a.dtype.hasobject else a.tobytes() for a in arrays)
        key = digest(key.to_bytes(8), *values)
    if findings.padding and not findings.padding.suits(inputs):
        # It may still share a batch with others of its own length.
        key = digest(key.to_bytes(8), plan.length.to_bytes(8))
    return key


def _shape_key(findings: Findings, shapes: dict[str, Shape]) -> int:
    padded = findings.padding.input_axes if findings.padding else {}
    fixed = []
    for name, shape in sorted(shapes.items()):
        free = () if name in findings.shared_inputs else (0, padded.get(name))
        fixed.append((name, [size for axis, size in enumerate(shape) if axis not in free]))
    return digest(repr(fixed).encode())


def _rows_per_part(served: ServedModel, rows: int, length: int) -> int:
    most = served.findings.max_units // max(1, length)
    if served.entry.recipe and served.entry.recipe.declared.max_rows:
        most = min(most, served.entry.recipe.declared.max_rows)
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


def _room(findings: Findings, shapes: dict[str, Shape], wanted: tuple[str, ...]) -> int:
    """Bytes for the outputs of predictable size."""
    datatypes = {spec.name: spec.datatype for spec in findings.outputs}
    outputs = []
    for name in wanted:
        template = findings.output_shapes.get(name)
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
