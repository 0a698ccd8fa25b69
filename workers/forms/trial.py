"""The one trial of forms. A form serves only if it stays near the source graph and outruns it.

Each kind of runner brings a `Subject`. The verdict is kept on disk for the model
and the device, so only the first start pays for it.
"""

import platform
import statistics
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgspec
import numpy as np
import onnxruntime
from msgspec.structs import replace

from ortserve.workers.dropped import drop
from ortserve.workers.faults import classify, plain_words, raise_if_device_failed
from ortserve.workers.forms import agreement, rewrites, table
from ortserve.workers.forms.inputs import inputs_key
from ortserve.workers.forms.table import PLAIN, Form
from ortserve.workers.ipc.cache import cached
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.tensors import Tensors
from ortserve.workers.ipc.traits import Finding
from ortserve.workers.runner import Device

QUESTION = "Does a faster form agree?"
DIFFERS = "its answers differ"

_LOGITS = "logits"
_TIMED_PAIRS = 7
# A slow model is timed for no longer, in three pairs at least.
_TIMING_SECONDS = 2.0

Opened = TypeVar("Opened")


class FailedTrial(Exception):
    """This form cannot serve this model. The message is the reason, as the log gives it."""


class Subject(Protocol[Opened]):
    # Its answers are logits of next tokens, along their last axis.
    predicts_tokens: bool

    def inputs(self) -> str:
        """What the answers are to, in words for the log, such as "32 texts"."""

    def expected(self) -> Sequence[Tensors]:
        """The answers of the source graph on the CPU."""

    def open(self, form: Form) -> AbstractContextManager[Opened]:
        """As it would be served."""

    def answers(self, opened: Opened) -> Sequence[Tensors]: ...

    def seconds(self, opened: Opened) -> float:
        """The time of one typical piece of work."""


class Verdict(msgspec.Struct, frozen=True):
    form: Form
    # How far its answers moved, or why it cannot be used.
    finding: str
    # 0 if it cannot be used.
    speedup: float = 0.0

    def __str__(self) -> str:
        speed = f"{self.speedup:.2f}x the plain speed, " if self.speedup else ""
        return f"{self.form.name}: {speed}{self.finding}"


def choose(
    path: str,
    forms: Sequence[Form],
    subject: Subject[Any],
    load_spec: LoadSpec,
    device: Device,
    *key: object,
) -> tuple[Form, Finding]:
    """The form to serve, and why. `key` is whatever else decides that, such as the GPU's name."""
    settings = msgspec.json.encode(replace(load_spec, name="", path="", companions={}))
    simd = np.show_config("dicts")["SIMD Extensions"]
    machine = platform.machine(), simd, device.kind, device.threads, onnxruntime.__version__

    def build(target: Path) -> None:
        record = subject.inputs(), _try_all(forms, subject, load_spec, device)
        target.write_bytes(msgspec.json.encode(record))

    try:
        key = forms, settings, inputs_key(load_spec), machine, rewrites.REVISION, *key
        kept = cached(path, "trials", key, build=build, name="trials.json")
        inputs, verdicts = msgspec.json.decode(kept.read_bytes(), type=tuple[str, list[Verdict]])
        reason = f"on {inputs}, " + "; ".join(map(str, verdicts))
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise_if_device_failed(error)
        # Nothing is kept, so the next start tries again.
        verdicts, reason = [], f"no form could be tried: {classify(error)[1]}"
    for verdict in verdicts if device.kind == "cuda" else ():
        # On a CPU that is the model's doing. On a card it may be a fault of ours, or the driver's.
        if verdict.finding.startswith(DIFFERS):
            drop(load_spec.name, f"the form {verdict.form.name}", verdict.finding)
    winners = [verdict for verdict in verdicts if verdict.speedup >= table.LEAST_SPEEDUP]
    form = max(winners, key=lambda verdict: verdict.speedup).form if winners else PLAIN
    if form.precision != load_spec.precision:
        reason = f"{load_spec.precision} is not used: {reason}"
    # Whoever asked for a precision should learn what it costs, or why it is not used.
    return form, Finding(QUESTION, form.name, reason, load_spec.precision != "fp32")


def judge(
    form: Form,
    actual: Sequence[Tensors],
    expected: Sequence[Tensors],
    load_spec: LoadSpec,
    device: Device,
    *,
    predicts_tokens: bool = False,
) -> str:
    """How far the answers moved, in words. Raises FailedTrial if that is too far."""
    limit = table.tolerance(form, load_spec, device)
    if form.precision != "int8":
        measure = agreement.logit_error if predicts_tokens else agreement.relative_error
        error = max(measure(*pair) for pair in zip(actual, expected, strict=True))
        moved = f"relative error {error:.1e}"
    elif predicts_tokens:
        limit, error = table.MOST_DIVERGENCE, agreement.divergence(actual, expected)
        moved = f"divergence {error:.4f} nats a token"
    else:
        error = agreement.worst_row_error(actual, expected)
        moved = f"relative error {error:.3f} in the worst row"
    _require(error, limit, moved)
    shape = expected[0][_LOGITS].shape if _LOGITS in expected[0] else ()
    if form.precision == "int8" and not predicts_tokens and shape and shape[-1] > 1:
        # What all classes share can be most of the logits' size, and so hide their error.
        got, wanted = ([{_LOGITS: each[_LOGITS]} for each in some] for some in (actual, expected))
        error = agreement.divergence(got, wanted)
        _require(error, table.MOST_DIVERGENCE, f"divergence {error:.4f} nats")
        moved += f", and {agreement.labels_kept(got, wanted):.1%} of labels stay"
    return moved


def _require(error: float, limit: float, moved: str) -> None:
    if not error <= limit:
        raise FailedTrial(f"{DIFFERS}, with {moved} where {limit:g} is allowed")


def _try_all(
    forms: Sequence[Form], subject: Subject[Opened], load_spec: LoadSpec, device: Device
) -> list[Verdict]:
    expected, tokens = subject.expected(), subject.predicts_tokens

    def attempt(form: Form, plain: Opened) -> Verdict:
        try:
            with subject.open(form) as opened:
                actual = subject.answers(opened)
                moved = judge(form, actual, expected, load_spec, device, predicts_tokens=tokens)
                return Verdict(form, moved, _speedup(subject, opened, plain))
        except FailedTrial as reason:
            return Verdict(form, str(reason))
        except Exception as error:  # The rewriters raise whatever they run into.
            if isinstance(error, OSError) or classify(error)[0] == "memory":
                raise
            return Verdict(form, f"it failed: {plain_words(error)[:200]}")

    verdicts: list[Verdict] = []
    with subject.open(PLAIN) as plain:
        for form in forms:
            # A finer grade mends nothing but answers that differ.
            if not (form.grade and verdicts) or verdicts[-1].finding.startswith(DIFFERS):
                verdicts.append(attempt(form, plain))
        # A form may have left the GPU unusable, which must not be kept as a verdict on the others.
        subject.seconds(plain)
    return verdicts


def _speedup(subject: Subject[Opened], opened: Opened, plain: Opened) -> float:
    """The two alternate, so that a busy machine slows both alike."""
    pairs: list[tuple[float, float]] = []
    while len(pairs) < 3 or (len(pairs) < _TIMED_PAIRS and np.sum(pairs) < _TIMING_SECONDS):
        pairs.append((subject.seconds(plain), subject.seconds(opened)))
    return statistics.median(before / after for before, after in pairs)
