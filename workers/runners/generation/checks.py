"""Holds a step graph to its export, and a GPU's way of running it to the CPU's."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnxruntime as ort

from ortserve.workers.faults import LoadError
from ortserve.workers.forms import agreement, trial
from ortserve.workers.forms.rewrites import graphs
from ortserve.workers.forms.table import PLAIN, Form
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.tensors import Array, Tensors
from ortserve.workers.runner import Device
from ortserve.workers.runners.generation.decoder import Decoder
from ortserve.workers.runners.generation.export import LOGITS, TOKENS
from ortserve.workers.runners.generation.memory import CpuMemory
from ortserve.workers.runners.generation.sampler import WARM_UP
from ortserve.workers.runners.generation.sampler_graph import SamplingRule, noise_for
from ortserve.workers.runners.generation.spec import DecoderSpec, TrialSequence

# An encoder's output for one row, as an OrtValue; None with no encoder.
Encoded: TypeAlias = Any

# Three sequences of these lengths. The first goes on at the very end of the context.
_LENGTHS = 4, 1, 8
# Steps alternate between these, so that one which leaves the last one's logits in place is seen.
_LAST_TOKENS = 30, 31
_JUDGED_COLUMNS = 2048


def step(
    decoder: Decoder, tokens: list[int], starts: list[int], rule: SamplingRule = WARM_UP[0]
) -> list[int]:
    """One decode step under one rule. Returns the tokens chosen."""
    noise = noise_for(0, 0, 0, decoder.vocabulary.side)
    choices = decoder.step(tokens, starts, [rule] * len(tokens), lambda *_: noise)
    # Logits that are NaN may choose any number.
    return [int(np.clip(np.nan_to_num(c[0]), 0, decoder.vocabulary.size - 1)) for c in choices]


def encoded(decoder: Decoder, source: Array | None) -> Encoded:
    return decoder.encoder(source) if decoder.encoder and source is not None else None


def hold_to_export(folder: Path, spec: DecoderSpec, seen: Tensors) -> None:
    """On the CPU, with two rows that stand at different positions. Raises LoadError."""
    load_spec, cpu = LoadSpec(name="", path="", parameters=graphs.UNPACKED), Device("cpu", 1)
    (first, second), source = seen[TOKENS].tolist(), spec.random_source()
    actual, expected = [], []
    decoder = Decoder(folder, spec.vocabulary, load_spec, cpu, CpuMemory(), False)
    with contextlib.closing(decoder):
        decoder.resize(2)
        for row in range(2):
            decoder.open(row, None if source is None else ort.OrtValue.ortvalue_from_numpy(source))
        decoder.feed(0, first[:4], 0)
        decoder.feed(0, first[4:7], 4)
        actual.append({LOGITS: decoder.logits(1)})
        expected.append({LOGITS: seen[LOGITS][:1, 6]})
        decoder.feed(1, second[:2], 0)
        for one, other in zip(range(7, len(first)), range(2, len(second)), strict=False):
            step(decoder, [first[one], second[other]], [one, other])
            actual.append({LOGITS: decoder.logits(2)})
            expected.append({LOGITS: seen[LOGITS][[0, 1], [one, other]]})
    try:
        trial.judge(PLAIN, actual, expected, load_spec, cpu, predicts_tokens=True)
    except trial.FailedTrial as reason:
        raise LoadError(
            "its attention or its positions are of a kind that is not supported, since steps "
            f"through a KV cache differ from the export's: {reason}"
        ) from None


def reference(decoder: Decoder, examples: Sequence[TrialSequence]) -> Array:
    """[last token, sequence, column]: the logits that `hold_to_reference` expects."""
    decoder.resize(len(_LENGTHS))
    starts = _fill(decoder, examples)
    return np.stack([_judged_step(decoder, token, starts)[0] for token in _LAST_TOKENS])


def hold_to_reference(
    decoder: Decoder,
    examples: Sequence[TrialSequence],
    expected: Array,
    form: Form,
    load_spec: LoadSpec,
    device: Device,
) -> None:
    """Every bucket, full and part-filled, with prefill and moved rows. Raises FailedTrial."""
    starts, buckets = _fill(decoder, examples), decoder.buckets()
    # A part-filled step spoils the rows that pad it, so the largest comes first.
    counts = sorted({*buckets, *(bucket + 1 for bucket in buckets[1:])}, reverse=True)
    for number, count in enumerate([*counts, 1]):
        variant = number % len(_LAST_TOKENS)
        logits, shortfall = _judged_step(decoder, _LAST_TOKENS[variant], starts[:count])
        wanted = [{LOGITS: expected[variant, row % len(_LENGTHS)]} for row in range(count)]
        try:
            rows = [{LOGITS: row} for row in logits]
            trial.judge(form, rows, wanted, load_spec, device, predicts_tokens=True)
            if agreement.relative_error({LOGITS: shortfall}, {LOGITS: np.zeros_like(shortfall)}):
                raise trial.FailedTrial("it does not choose the likeliest token")
        except trial.FailedTrial as reason:
            raise trial.FailedTrial(f"in a step of {count} sequences, {reason}") from None


def _fill(decoder: Decoder, examples: Sequence[TrialSequence]) -> list[int]:
    """Gives the rows the sequences in turn. Returns each row's next position."""
    context, starts = decoder.layout.context, []
    for row, length in enumerate(_LENGTHS[: decoder.rows]):
        decoder.open(row, encoded(decoder, examples[row % len(examples)].source))
        tokens = list(range(3 + 9 * row, 3 + 9 * row + length))
        decoder.feed(row, tokens, 0)
        if not row:
            # The positions between stay empty, since a CPU would take minutes to fill them.
            decoder.feed(row, tokens, context - 1 - length)
        starts.append(length if row else context - 1)
    for row in range(len(starts), decoder.rows):
        decoder.move(row % len(_LENGTHS), row)
        starts.append(starts[row % len(_LENGTHS)])
    return starts


def _judged_step(decoder: Decoder, token: int, starts: list[int]) -> tuple[Array, Array]:
    """Some columns of the logits, and by how much each chosen token's falls short of the best."""
    chosen = step(decoder, [token] * len(starts), starts)
    logits, bans = decoder.logits(len(starts)), decoder.vocabulary.bans
    allowed = logits if bans is None else logits + bans[0]
    shortfall = allowed.max(axis=1) - allowed[range(len(starts)), chosen]
    return logits[:, :: max(1, logits.shape[1] // _JUDGED_COLUMNS)].copy(), shortfall
