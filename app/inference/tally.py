"""Sums up the requests that have ended, for the scheduler, which owns the metrics."""

from collections import Counter, defaultdict
from time import monotonic
from typing import Protocol

import numpy as np

from ortserve.app.errors import Expired, Failed, LoadFailure, Refused, RequestError
from ortserve.app.inference.model import Model
from ortserve.app.metrics.histogram import SECONDS, fine_steps
from ortserve.workers.ipc.messages import Ended, Errors
from ortserve.workers.ipc.tensors import Array


class OpenCall(Protocol):
    """What is counted of a call. `Lifetime` says what each is."""

    label: Model | None
    started: float
    submitted: float
    answered: float
    run_seconds: float
    rows: int
    unseen: bool
    priority: int

    def uses(self, load_ids: set[int]) -> bool:
        """Whether it has been given any of these."""

    def arm(self, now: float) -> None:
        """Set a timer, if the deadline is near."""


class _Account:
    def __init__(self) -> None:
        self.others: Counter[str] = Counter()
        self.by_priority: defaultdict[str, dict[str, int]] = defaultdict(dict)
        self.rows = 0
        self.unseen = 0
        self.failed_seconds = 0.0
        # Five numbers for each answered request, left for NumPy to work through.
        self.times: list[float] = []

    def summary(self, model: Model) -> Ended:
        started, submitted, run, answered, ended = np.reshape(self.times, (-1, 5)).T
        # Parts that ran side by side took no longer than the request waited.
        run = np.minimum(run, answered - submitted)
        seconds = {
            "request": ended - started,
            "decode": submitted - started,
            "queue": answered - submitted - run,
            "run": run,
            "encode": ended - answered,
        }
        counted = {stage: _counted(values) for stage, values in seconds.items()}
        outcomes = {"ok": len(started), **self.others}
        name, version = model.name, model.version
        figures = self.rows, self.unseen, counted, self.failed_seconds, dict(self.by_priority)
        return Ended(name, version, outcomes, *figures, fine_steps(seconds["request"]))


def _counted(seconds: Array) -> tuple[list[int], float]:
    counts = np.bincount(np.searchsorted(SECONDS, seconds), minlength=len(SECONDS) + 1)
    return counts.tolist(), float(seconds.sum())


class Accounts:
    def __init__(self) -> None:
        self._accounts: defaultdict[Model, _Account] = defaultdict(_Account)
        self._errors: dict[tuple[str, int], Errors] = {}

    def record(self, call: OpenCall, outcome: str) -> None:
        if call.label is None:
            return  # A name that no model has must not create a series.
        account = self._accounts[call.label]
        now = monotonic()
        if call.priority and (level := call.label.level(call.priority)):
            counts = account.by_priority["urgent" if level < 0 else "low"]
            counts[outcome] = counts.get(outcome, 0) + 1
        if outcome == "ok":
            account.rows += call.rows
            submitted = call.submitted or now
            answered = call.answered or submitted
            account.times += (call.started, submitted, call.run_seconds, answered, now)
        else:
            account.others[outcome] += 1
            account.unseen += call.unseen
            account.failed_seconds += now - call.started

    def record_error(self, model: Model | None, error: BaseException) -> None:
        if model and isinstance(error, Refused | Expired):
            return
        kind = type(error) if isinstance(error, RequestError) else Failed
        name = model.name if model else error.name if isinstance(error, LoadFailure) else ""
        self.record_status(name, kind.status, kind.outcome)

    def record_status(self, name: str, status: int, outcome: str) -> None:
        """Never an error's text, which may quote the request: every client can read /status."""
        self._errors.setdefault((name, status), Errors(name, status, outcome, 0)).count += 1

    def take_errors(self) -> list[Errors]:
        errors, self._errors = list(self._errors.values()), {}
        return errors

    def take(self) -> list[Ended]:
        ended = [account.summary(model) for model, account in self._accounts.items()]
        self._accounts.clear()
        return ended
