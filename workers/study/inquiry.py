"""Asks each question about a model in turn, and keeps every answer with its reason."""

import contextlib
import math
from typing import Any

import onnxruntime as ort
from msgspec.structs import replace

from ortserve.workers.faults import LoadError
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.samples import free_axes
from ortserve.workers.ipc.tensors import Tensors
from ortserve.workers.ipc.traits import Dimension, Finding, ModelTraits, Padding, TensorSpec
from ortserve.workers.runner import Device
from ortserve.workers.study import experiments, layouts, limits, verdicts, watching
from ortserve.workers.study.examples import find_example
from ortserve.workers.study.first_axes import whole_outputs
from ortserve.workers.study.outline import GraphIndex
from ortserve.workers.study.probe import Probe, Rejected, read_sample, shapes_of
from ortserve.workers.study.proof.claims import Proof, follow_sizes
from ortserve.workers.study.proof.step import Limit
from ortserve.workers.study.proof.table import ONE_SCALE

ROWS = "Are rows independent?"
PADDING = "Is padding harmless?"
SIZES = "Which sizes must agree for requests to merge?"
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
_HOW_TO_OVERRULE = (
    "So `dynamic_batching` merges nothing. If you know that no row affects another, write "
    "`independent_rows: true` in model.yaml"
)
_HOW_TO_QUANTISE = "Serve its fp32 file with --precision int8, whose requests do merge"
_HOW_TO_PAD = (
    "Requests of unequal length could share a batch, and so be served faster. To allow it, take "
    "`harmless_padding: false` out of model.yaml"
)


def study(
    path: str,
    session: ort.InferenceSession,
    outline: GraphIndex,
    signature: ModelTraits,
    load_spec: LoadSpec,
    device: Device,
) -> ModelTraits:
    probe = Probe(session, shapes_are_costly=device.kind == "cuda" and bool(outline.convolutions))
    return _Inquiry(path, probe, outline, signature, load_spec, device).answer_all()


class _Inquiry:
    def __init__(
        self,
        path: str,
        probe: Probe,
        outline: GraphIndex,
        signature: ModelTraits,
        load_spec: LoadSpec,
        device: Device,
    ) -> None:
        self._path, self._probe, self._outline = path, probe, outline
        self._load_spec, self._declared, self._device = load_spec, load_spec.declared, device
        self._found = signature
        self._tolerance = experiments.tolerance_for(outline.elements)
        # The proof of all that is done with requests, unless some of that is only declared.
        self._proof: Proof | None = None

    def answer_all(self) -> ModelTraits:
        self._learn(
            sampled=self._declared.sample is not None,
            value_dependent=limits.is_value_dependent(self._outline),
            index_ranges=limits.index_ranges(self._outline, self._found),
            shared_inputs=tuple(s.name for s in self._found.inputs if not self._may_have_rows(s)),
        )
        self._found, proof = verdicts.on_rows(self._outline, self._found)
        try:
            example = self._find_example(proof)
        except Rejected as objection:
            self._answer_unprobed(proof, f"random inputs cannot run it ({objection})")
        else:
            self._answer_rows(proof, example)
            self._answer_sizes(example)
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
        return 0 in free_axes(spec)

    def _batched(self) -> list[TensorSpec]:
        return layouts.batched(self._found)

    def _find_example(self, proof: Proof) -> Tensors:
        if self._declared.sample is None:
            example = find_example(self._probe, self._outline, self._found, self._load_spec, proof)
        else:
            example = read_sample(self._declared.sample, self._found)
            try:
                self._probe.alone(self._found, example)
            except Rejected as objection:
                raise LoadError(f"it rejects the sample in model.yaml: {objection}") from objection
        self._learn(example_shapes=shapes_of(example))
        return example

    def _answer_unprobed(self, proof: Proof, cause: str) -> None:
        undeclared = self._declared.independent_rows is None
        if undeclared and self._load_spec.asks_to_merge and proof.objection is None:
            self._learn(independent_rows=True)
            self._say(ROWS, "yes", f"proved from the graph, though {cause}")
        elif undeclared:
            reason = f"{cause}, so requests are not merged. {_HOW_TO_HELP}"
            self._say(ROWS, "unknown", reason, warning=bool(self._batched()))
        else:
            self._learn(independent_rows=self._declared.independent_rows and bool(self._batched()))
            answer = "yes" if self._found.independent_rows else "no"
            self._say(ROWS, answer, f"declared, and not checked: {cause}")
        if self._found.independent_rows and self._declared.harmless_padding:
            candidates = layouts.paddings(self._found, maskless=True)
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

    def _answer_rows(self, proof: Proof, example: Tensors) -> None:
        declared, asked = self._declared.independent_rows, self._load_spec.asks_to_merge
        possible = any(spec.name in example for spec in self._batched())
        judged = self._found
        if asked and proof.objection:
            judged, proof = verdicts.without_row_counts(self._outline, judged, proof)
        mixing = proof.objection if possible else verdicts.NO_ROWS
        if mixing is None:
            scores = watching.scores(self._outline, judged, proof)
            self._probe = watching.watching(
                self._probe, self._path, scores, self._load_spec, self._device
            )
            merging = replace(judged, independent_rows=True)
            mixing = experiments.compare_rows(self._probe, merging, example, self._tolerance)
        evidence = mixing or "proved from the graph, and rows run alone and together agree"
        independent = mixing is None if declared is None else declared and possible
        self._learn(independent_rows=independent)
        whole = judged.outputs == self._found.outputs
        self._proof = proof if independent and mixing is None and whole else None
        disagrees = declared is not None and declared != (mixing is None)
        if disagrees and declared:
            evidence = f"declared independent, but {evidence}"
        elif disagrees:
            evidence = f"merging is turned off, but {evidence}. {_HOW_TO_MERGE}"
        elif asked and declared is None and mixing:
            evidence, disagrees = f"{evidence}. {_HOW_TO_OVERRULE}", True
        if mixing and mixing.endswith(ONE_SCALE) and not independent:
            evidence, disagrees = f"{evidence}. {_HOW_TO_QUANTISE}", True
        self._say(ROWS, "yes" if independent else "no", evidence, warning=disagrees)

    def _answer_sizes(self, example: Tensors) -> None:
        outline = self._outline
        if self._found.independent_rows:
            if any(axis > 0 for spec in self._batched() for axis in free_axes(spec)):
                self._answer_padding(example)
            units = limits.max_units(outline, self._found, self._device)
            self._learn(max_units=units)
            reason = "more would take too much memory; most batches are far smaller"
            self._say(MEMORY, self._largest_batch(), reason)
        else:
            self._learn(shared_inputs=(), size_rules=())
        if not (self._found.value_dependent or self._found.padding):
            self._vary_sizes(example)
        proof = self._proof or follow_sizes(outline, self._found)
        shapes = limits.output_shapes(outline, self._found, proof, self._probe.seen)
        self._learn(output_shapes=shapes)

    def _largest_batch(self) -> str:
        units, axes = self._found.max_units, max(len(free_axes(s)) for s in self._batched()) - 1
        if axes < 1:
            return f"{units:,} rows"
        side = min(self._found.max_length or units, 128 if axes == 1 else 224)
        sizes = [side] * axes
        if axes > 2:
            # Some of them are no sides, but channels or frames.
            widest = max(self._batched(), key=lambda spec: len(free_axes(spec)))
            example = self._found.example_shapes.get(widest.name)
            sizes[:-2] = [example[axis] if example else 1 for axis in free_axes(widest)[1:-2]]
        rows, size = max(1, units // math.prod(sizes)), " x ".join(map(str, sizes))
        return f"{rows:,} rows of size {size}, or more that are smaller"

    def _vary_sizes(self, example: Tensors) -> None:
        """Runs it with other sizes, to check what the graph says of the outputs' shapes."""
        free = {spec.name: free_axes(spec) for spec in self._found.inputs}
        if self._found.independent_rows:
            free |= {spec.name: [a for a in free_axes(spec) if a > 0] for spec in self._batched()}
        needless = self._probe.shapes_are_costly and self._found.independent_rows
        if needless or not any(free[name] for name in example):
            return
        # Each axis grows by its own factor where the model allows it, to tell height from width.
        for step in (1, 0):
            larger = dict(example)
            for name, array in example.items():
                for order, axis in enumerate(free[name]):
                    size = array.shape[axis] * (2 + step * order)
                    larger[name] = larger[name].take(range(size), axis, mode="wrap")
            with contextlib.suppress(Rejected):
                self._probe.alone(self._found, larger)
                return

    def _answer_lengths(self, verdict: verdicts.PaddingVerdict) -> None:
        own = limits.own_limits(self._outline, self._found)
        found: dict[tuple[Dimension, ...], Limit] = {(each,): own[each] for each in own}
        if together := verdict.limit:
            self._learn(max_length=together.length)
            if not any(d in own and own[d].length <= together.length for d in verdict.limited):
                found[verdict.limited] = together
        self._learn(length_limits=tuple((dims, limit.length) for dims, limit in found.items()))
        if found:
            answer = ", ".join(f"{limit.length:,} in {dims[0][0]}" for dims, limit in found.items())
            tables = ", ".join(dict.fromkeys(str(limit.node) for limit in found.values()))
            self._say(LENGTH, answer, f"it knows no further positions ({tables})")

    def _answer_padding(self, example: Tensors) -> None:
        declared = self._declared.harmless_padding
        verdict = verdicts.on_padding(self._outline, self._found, maskless=bool(declared))
        self._answer_lengths(verdict)
        padding, harm = verdict.padding, verdict.objection
        if padding and (harm is None or declared):
            proved = padding
            padding, differs = experiments.compare_padded(
                self._probe, self._found, proved, example, self._tolerance
            )
            harm = (
                harm or differs or (None if padding == proved else "runs disagree with its graph")
            )
        pads = padding is not None and (harm is None if declared is None else declared)
        if pads:
            self._learn(padding=padding)
            self._proof = verdict.proof if harm is None else None
        evidence = harm or "proved from the graph, and rows run alone and padded agree"
        disagrees = declared is not None and declared != (harm is None)
        if disagrees and declared:
            evidence = f"declared harmless, but {evidence}"
        elif disagrees:
            evidence = f"padding is turned off, but {evidence}. {_HOW_TO_PAD}"
        elif harm:
            evidence += "; only requests of equal shapes merge"
        self._say(PADDING, "yes" if pads else "no", evidence, warning=disagrees)

    def _answer_inputs(self) -> None:
        if not self._found.independent_rows:
            # Nothing merges, and every input counts towards a request's cost.
            self._learn(shared_inputs=(), size_rules=())
        elif shared := self._found.shared_inputs:
            names = ", ".join(shared[:8]) + (f" and {len(shared) - 8} more" if shared[8:] else "")
            self._say(SHARED, names, "they have no batch axis, so only equal values merge")
        if rules := self._found.size_rules:
            answer = ", ".join(
                f"{name}[{axis}] = " + " + ".join(f"{other}[{at}]" for other, at in terms)
                for (name, axis), terms in rules[:4]
            )
            more = f" and {len(rules) - 4} more" if rules[4:] else ""
            self._say(SIZES, answer + more, "the proof needs that, so other requests run alone")
        if ranges := self._found.index_ranges:
            answer = ", ".join(f"{name} ({low} to {high})" for name, (low, high) in ranges.items())
            self._say(INDICES, answer, "the model has nothing for other values, so they get a 400")
