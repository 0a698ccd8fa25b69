"""Asks each question about a model in turn, and keeps every answer with its reason."""

import contextlib
from typing import Any

import numpy as np
import onnxruntime as ort
from msgspec.structs import replace

from workers.faults import LoadError
from workers.findings import Finding, Findings, Padding, TensorSpec
from workers.recipe import Recipe
from workers.runner import Device
from workers.study import experiments, lengths, limits
from workers.study.counting import TRACED_ROWS
from workers.study.first_axes import whole_outputs
from workers.study.outline import Outline
from workers.study.probe import Probe, Rejected, read_sample, shapes_of, take_rows
from workers.study.rows import find_mixing
from workers.study.samples import SHORT, free_axes, guess_shape, is_width, make_inputs, make_values
from workers.study.trace import Trace, Tracer
from workers.tensors import Tensors

ROWS = "Are rows independent?"
PADDING = "Is padding harmless?"
SHARED = "Which inputs does a batch share?"
INDICES = "Which inputs index a table?"
LENGTH = "How long may a row be?"
MEMORY = "How large may a batch be?"

_HOW_TO_HELP = (
    "In model.yaml, name an .npz file of real inputs as `sample`, or declare "
    "`independent_rows` and `harmless_padding`"
)
_HOW_TO_MERGE = (
    "Requests run one at a time, and merging them could serve more each second. To allow it, give "
    "config.pbtxt `dynamic_batching` and a `max_batch_size` above 0, or take "
    "`independent_rows: false` out of model.yaml"
)
_HOW_TO_PAD = (
    "Requests of unequal length could share a batch, and so be served faster. To allow it, take "
    "`harmless_padding: false` out of model.yaml"
)
# A longer row than this is too costly to try.
_LONGEST_TRIED = 4096


def study(
    session: ort.InferenceSession,
    outline: Outline,
    signature: Findings,
    recipe: Recipe,
    device: Device,
) -> Findings:
    return _Inquiry(Probe(session), outline, signature, recipe, device).answer_all()


class _Inquiry:
    def __init__(
        self, probe: Probe, outline: Outline, signature: Findings, recipe: Recipe, device: Device
    ) -> None:
        self._probe, self._outline, self._recipe, self._device = probe, outline, recipe, device
        self._declared = recipe.declared
        self._found = signature
        self._tracer: Tracer | None = None
        # Traces of TRACED_ROWS[0] rows, by their length.
        self._traces: dict[int, Trace] = {}

    def answer_all(self) -> Findings:
        self._learn(
            sampled=self._declared.sample is not None,
            steered=limits.is_steered(self._outline),
            index_ranges=limits.index_ranges(self._outline, self._found),
            shared_inputs=tuple(s.name for s in self._found.inputs if not self._may_have_rows(s)),
        )
        try:
            example = self._find_example()
        except Rejected as objection:
            self._answer_unprobed(f"random inputs cannot run it ({objection})")
        else:
            mixing = self._find_mixing(example)
            self._answer_rows(mixing)
            self._answer_sizes(example, proven=mixing is None)
        self._answer_inputs()
        self._learn(whole_outputs=whole_outputs(self._outline, self._found, self._probe.seen))
        return self._found

    def _learn(self, **facts: Any) -> None:
        self._found = replace(self._found, **facts)

    def _say(self, question: str, answer: str, reason: str, *, warning: bool = False) -> None:
        self._learn(report=(*self._found.report, Finding(question, answer, reason, warning)))

    def _may_have_rows(self, spec: TensorSpec) -> bool:
        if spec.name in self._outline.constants:
            return False
        if spec.shape is None:
            return bool(self._declared.independent_rows)
        return 0 in free_axes(spec) and not is_width(spec.shape[0], self._found)

    def _batched(self) -> list[TensorSpec]:
        return [spec for spec in self._found.inputs if spec.name not in self._found.shared_inputs]

    def _find_example(self) -> Tensors:
        if self._declared.sample is None:
            example = self._probe.find_example(self._found)
        else:
            example = read_sample(self._declared.sample, self._found)
            try:
                self._probe.alone(self._found, example)
            except Rejected as objection:
                raise LoadError(f"it rejects the sample in model.yaml: {objection}") from objection
        self._learn(example_shapes=shapes_of(example))
        return example

    def _answer_unprobed(self, cause: str) -> None:
        if self._declared.independent_rows is None:
            reason = f"{cause}, so requests are not merged. {_HOW_TO_HELP}"
            self._say(ROWS, "unknown", reason, warning=bool(self._batched()))
        else:
            self._learn(independent_rows=self._declared.independent_rows and bool(self._batched()))
            answer = "yes" if self._found.independent_rows else "no"
            self._say(ROWS, answer, f"declared, and not checked: {cause}")
        if self._found.independent_rows and self._declared.harmless_padding:
            candidates = experiments.padding_candidates(self._found, maskless=True)
            self._learn(padding=next(map(self._with_declared_axes, candidates), None))
            answer = "yes" if self._found.padding else "no"
            self._say(PADDING, answer, "declared, and not checked")

    def _with_declared_axes(self, padding: Padding) -> Padding | None:
        shape = next(spec.shape for spec in self._found.inputs if spec.name == padding.mask)
        symbol = (shape or ())[padding.input_axes[padding.mask]]
        output_axes = {}
        for spec in self._found.outputs:
            axes = output_axes[spec.name] = tuple(axis for axis in free_axes(spec) if axis > 0)
            if spec.shape is None or any(not symbol or spec.shape[a] != symbol for a in axes):
                return None
        return replace(padding, output_axes=output_axes)

    def _find_mixing(self, example: Tensors) -> str | None:
        """Why requests must not merge, or None where the graph and the experiments agree."""
        batched = self._batched()
        if doubt := self._ambiguous_input():
            return doubt
        if not any(spec.name in example for spec in batched):
            return "no input has a free first dimension that counts rows"
        mixing = self._examine(example)
        # Not every free first dimension counts rows: x[batch, n] may come with weights[n].
        first = (batched[0].shape or (None,))[0]
        others = [spec.name for spec in batched if (spec.shape or (None,))[0] != first]
        if mixing and others and not self._declared.independent_rows:
            shared = self._found.shared_inputs
            self._learn(shared_inputs=(*shared, *others))
            # One entry would broadcast against any number of rows, and so hide a pairing.
            single = [name for name in others if name in example and len(example[name]) == 1]
            widened = {name: example[name].repeat(SHORT, axis=0) for name in single}
            if self._examine(example | widened) is None:
                return None
            self._learn(shared_inputs=shared)
        return mixing

    def _ambiguous_input(self) -> str | None:
        """An input that one request may give a batch axis, and the next request none."""
        for spec in self._found.inputs:
            if spec.shape is None and spec.name in self._found.shared_inputs:
                return f"the graph does not give the rank of input {spec.name!r}"
            if spec.name in self._outline.constants and 0 in free_axes(spec):
                return f"input {spec.name!r} has a default, but no fixed size"
        return None

    def _examine(self, example: Tensors) -> str | None:
        merging = replace(self._found, independent_rows=True)
        rng = np.random.default_rng(3)
        # An optional input is followed as if it were there.
        absent = [spec for spec in self._batched() if spec.name not in example]
        row = {
            s.name: make_values(s, guess_shape(s, 1, SHORT), merging, rng) for s in absent
        } | example
        try:
            self._tracer = self._tracer or Tracer(
                self._outline, merging, self._recipe, self._device
            )
            traces = [self._tracer.trace(take_rows(merging, row, [0] * n)) for n in TRACED_ROWS]
        except Rejected as objection:
            differs = experiments.compare_rows(self._probe, merging, example)
            return differs or f"its graph could not be followed ({objection}). {_HOW_TO_HELP}"
        self._traces = {merging.measure(shapes_of(row))[1]: traces[0]}
        mixing = find_mixing(self._outline, merging, traces)
        return mixing or experiments.compare_rows(self._probe, merging, example)

    def _answer_rows(self, mixing: str | None) -> None:
        declared = self._declared.independent_rows
        evidence = mixing or "no operator works across rows, and rows run alone and together agree"
        possible = any(spec.name in self._found.example_shapes for spec in self._batched())
        independent = mixing is None if declared is None else declared and possible
        self._learn(independent_rows=independent)
        disagrees = declared is not None and declared != (mixing is None)
        if disagrees and declared:
            evidence = f"declared independent, but {evidence}"
        elif disagrees:
            evidence = f"merging is turned off, but {evidence}. {_HOW_TO_MERGE}"
        self._say(ROWS, "yes" if independent else "no", evidence, warning=disagrees)

    def _answer_sizes(self, example: Tensors, *, proven: bool) -> None:
        larger = self._vary_sizes(example)
        if self._found.independent_rows:
            if larger and self._tracer and self._traces:
                self._answer_length(self._tracer, [example, larger])
            self._answer_padding(example)
        if self._found.independent_rows and self._traces:
            units = limits.max_units(
                self._outline, self._found, self._traces, TRACED_ROWS[0], self._device
            )
            self._learn(max_units=units)
            self._say(MEMORY, f"{units:,} rows x length", "from the size of its largest tensor")
        by_values = self._found.steered or (not proven and limits.sized_by_values(self._outline))
        shapes = limits.output_shapes(self._probe, self._found, trust_runs=not by_values)
        self._learn(output_shapes=shapes)

    def _vary_sizes(self, example: Tensors) -> Tensors | None:
        """Runs it with other sizes, to see what follows them. Returns the longer request."""
        if self._found.steered:
            return None
        if self._found.independent_rows:
            with contextlib.suppress(Rejected):
                self._probe.alone(self._found, take_rows(self._found, example, [0, 0]))
        free = {spec.name: free_axes(spec) for spec in self._found.inputs}
        if self._found.independent_rows:
            free |= {spec.name: [a for a in free_axes(spec) if a > 0] for spec in self._batched()}
        if not any(free[name] for name in example):
            return None
        # Each axis grows by its own factor where the model allows it, to tell height from width.
        for step in (1, 0):
            larger = dict(example)
            for name, array in example.items():
                for order, axis in enumerate(free[name]):
                    size = array.shape[axis] * (2 + step * order)
                    larger[name] = larger[name].take(range(size), axis, mode="wrap")
            with contextlib.suppress(Rejected):
                self._probe.alone(self._found, larger)
                return larger
        return None

    def _answer_length(self, tracer: Tracer, requests: list[Tensors]) -> None:
        found, rng = self._found, np.random.default_rng(4)
        for request in requests:
            rows = self._without_padding_tokens(take_rows(found, request, [0] * TRACED_ROWS[0]))
            with contextlib.suppress(Rejected):
                self._traces[found.measure(shapes_of(rows))[1]] = tracer.trace(rows)
        one_axis = all(len(free_axes(spec)) <= 2 for spec in self._batched())
        table = limits.position_limit(self._outline, found, self._traces)
        if table is None or len(self._traces) < 2 or not one_axis:
            return
        limit, node = table
        # Positions may be clamped to the table. Only the CPU raises for one that is not.
        if self._device.kind == "cpu" and limit < _LONGEST_TRIED:
            with contextlib.suppress(Rejected):
                longer = self._without_padding_tokens(make_inputs(found, 1, limit + 1, rng))
                self._probe.together(found, [longer])
                return
        self._learn(max_length=limit)
        self._say(LENGTH, f"{limit:,}", f"{node} reads a table with that many positions")

    def _without_padding_tokens(self, inputs: Tensors) -> Tensors:
        """RoBERTa gives no position to its padding token, which is among the first ids."""
        ids = inputs.keys() & self._found.index_ranges.keys()
        return inputs | {n: np.full_like(inputs[n], inputs[n].max(initial=0)) for n in ids}

    def _answer_padding(self, example: Tensors) -> None:
        if not any(axis > 0 for spec in self._batched() for axis in free_axes(spec)):
            return
        declared = self._declared.harmless_padding
        padding: Padding | None = None
        harm: str | None = "it has no [rows, length] input with `mask` in its name"
        for candidate in experiments.padding_candidates(self._found, maskless=bool(declared)):
            padding, harm = experiments.compare_padded(self._probe, self._found, candidate, example)
            harm = harm or self._harm_in_graph(candidate.mask)
            if harm is None:
                break
        pads = padding is not None and (harm is None if declared is None else declared)
        self._learn(padding=padding if pads else None)
        evidence = harm or "rows run alone and padded with a zero mask agree, once trimmed"
        disagrees = declared is not None and declared != (harm is None)
        if disagrees and declared:
            evidence = f"declared harmless, but {evidence}"
        elif disagrees:
            evidence = f"padding is turned off, but {evidence}. {_HOW_TO_PAD}"
        elif harm:
            evidence += "; only requests of equal shapes merge"
        self._say(PADDING, "yes" if pads else "no", evidence, warning=disagrees)

    def _harm_in_graph(self, mask: str) -> str | None:
        if len(self._traces) < 2:
            return None
        untried = max(experiments.PADDED_LENGTHS), self._found.max_length or self._found.max_units
        return lengths.find_harm(self._outline, mask, self._traces, untried)

    def _answer_inputs(self) -> None:
        if not self._found.independent_rows:
            # Nothing merges, and every input counts towards a request's cost.
            self._learn(shared_inputs=())
        elif shared := self._found.shared_inputs:
            names = ", ".join(shared[:8]) + (f" and {len(shared) - 8} more" if shared[8:] else "")
            self._say(SHARED, names, "they have no batch axis, so only equal values merge")
        if ranges := self._found.index_ranges:
            answer = ", ".join(f"{name} ({low} to {high})" for name, (low, high) in ranges.items())
            self._say(INDICES, answer, "they look up a constant table, so other values are refused")
