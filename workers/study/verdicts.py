"""Looks for a way to batch a model that the proof allows. Nothing here runs the model."""

from dataclasses import dataclass, replace

from msgspec import structs

from ortserve.workers.ipc.samples import free_axes
from ortserve.workers.ipc.traits import Dimension, ModelTraits, Padding
from ortserve.workers.study import layouts, limits
from ortserve.workers.study.outline import GraphIndex
from ortserve.workers.study.proof.claims import Proof, prove_padding, prove_rows
from ortserve.workers.study.proof.sizes import ROWS
from ortserve.workers.study.proof.step import Limit
from ortserve.workers.study.proof.values import Axis, Value

NO_ROWS = "no input has a free first dimension that counts rows"
_NO_MASK = "it has no [rows, length] input with `mask` in its name"


@dataclass(frozen=True)
class PaddingVerdict:
    # The likeliest way to pad, where none is proved.
    padding: Padding | None
    objection: str | None
    proof: Proof | None = None
    # A longer row fails, whether or not rows are padded.
    limit: Limit | None = None
    # The dimensions that were lengthened together to find it.
    limited: tuple[Dimension, ...] = ()


def on_rows(outline: GraphIndex, traits: ModelTraits) -> tuple[ModelTraits, Proof]:
    """The traits with the shared inputs and size rules that were proved, or the likeliest."""
    refusals: list[tuple[ModelTraits, Proof]] = []
    for shared in layouts.shared_inputs(traits) or [traits.shared_inputs]:
        sharing = structs.replace(traits, shared_inputs=shared)
        proofs = []
        for rules in layouts.size_rules(sharing):
            ruled = structs.replace(sharing, size_rules=rules)
            proofs.append(prove_rows(outline, ruled))
            if proofs[-1].objection is None:
                return ruled, proofs[-1]
        # With sizes taken as equal, the objection is one that no rule on sizes would meet.
        refusals.append((sharing, proofs[-1]))
    traits, proof = refusals[0]
    for spec in traits.inputs:
        if spec.shape is None:
            reason = f"the graph does not give the rank of input {spec.name!r}"
            return traits, replace(proof, objection=reason)
    return traits, proof


def without_row_counts(
    outline: GraphIndex, traits: ModelTraits, proof: Proof
) -> tuple[ModelTraits, Proof]:
    """Sets aside the outputs that only say how large the batch is, and hold no request's data."""

    def counts_rows(name: str) -> bool:
        value = proof.tensors.get(name)
        if not isinstance(value, Value) or value.formula is None:
            return False
        return value.axes[:1] == (Axis.of(ROWS),) and set(value.formula.flat) == {ROWS}

    rest = tuple(spec for spec in traits.outputs if not counts_rows(spec.name))
    if rest == traits.outputs:
        return traits, proof
    traits = structs.replace(traits, outputs=rest)
    return traits, prove_rows(outline, traits)


def on_padding(outline: GraphIndex, traits: ModelTraits, *, maskless: bool) -> PaddingVerdict:
    """With `maskless`, a model that has no mask may be padded too."""
    refusals = []
    for padding in layouts.paddings(traits, maskless=True):
        verdict = _judged(outline, traits, padding)
        if not (padding.masked or maskless):
            return replace(verdict, padding=None, objection=_NO_MASK, proof=None)
        if verdict.objection is None:
            return _narrowed(outline, traits, padding, verdict)
        refusals.append(verdict)
    return next(iter(refusals), PaddingVerdict(None, _NO_MASK))


def _judged(outline: GraphIndex, traits: ModelTraits, padding: Padding) -> PaddingVerdict:
    proof = prove_padding(outline, traits, padding)
    trimmed = {spec.name: proof.trimmed_axes(spec.name) for spec in traits.outputs}
    padding = structs.replace(padding, output_axes={n: axes for n, axes in trimmed.items() if axes})
    limit = limits.position_limit(outline, traits, padding, proof.limits)
    objection = proof.objection
    if objection is None and proof.limits and limit is None:
        table = min(proof.limits, key=lambda table: table.length)
        objection = f"{table.node} changes what it does past a length of {table.length}"
    # Without padding, a request's length is the product of all its free dimensions.
    one_axis = all(len(free_axes(spec)) <= 2 for spec in layouts.batched(traits))
    limit = limit if one_axis or not objection else None
    return PaddingVerdict(padding, objection, proof, limit, tuple(padding.input_axes.items()))


def _narrowed(
    outline: GraphIndex, traits: ModelTraits, padding: Padding, verdict: PaddingVerdict
) -> PaddingVerdict:
    """Leaves out an input that need not be as long as the mask, as a decoder's ids need not."""
    for name in reversed(list(padding.input_axes)):
        rest = {other: axis for other, axis in padding.input_axes.items() if other != name}
        if name != padding.mask and len(rest) > 1:
            narrower = structs.replace(padding, input_axes=rest)
            if (tried := _judged(outline, traits, narrower)).objection is None:
                padding, verdict = narrower, tried
    return verdict
