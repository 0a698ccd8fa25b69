"""Makes the proof's rules too lenient, one at a time, to see whether the graphs would show it."""

import contextlib
import math
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

from ortserve.workers.study.proof import elementwise, estimate, formulas, intervals, table, values

_PACKAGE = Path(table.__file__).parent
_RULES = {rule.__code__: rule.__name__ for rule in table.RULES.values()}
_MODULES = [
    module
    for name, module in sys.modules.items()
    if name.startswith("ortserve.workers.study.proof.") and hasattr(module, "require")
]
_multiply, _span = intervals.multiply, formulas.span


def _keeping_zero(function):
    return lambda *parts: intervals.ZERO if parts[0] == intervals.ZERO else function(*parts)


def _bounds(change):
    return lambda: mock.patch.dict(elementwise.BOUNDS, change)


# Errors in what a tensor is thought to hold, which no condition guards.
WRONG_BOUNDS = {
    "every function keeps zero": _bounds(
        {name: _keeping_zero(function) for name, function in elementwise.BOUNDS.items()}
    ),
    "zero times anything is zero": _bounds(
        {"Mul": lambda a, b: replace(_multiply(a, b), nan=False)}
    ),
    "a quotient is finite": _bounds(dict.fromkeys(("Div", "Reciprocal"), intervals.finite)),
    "a logarithm or a root is finite": _bounds(dict.fromkeys(("Log", "Sqrt"), intervals.finite)),
    "Where takes its last operand": _bounds({"Where": lambda condition, a, b: b}),
    "a product skips NaN": lambda: mock.patch.object(
        intervals, "multiply", lambda a, b: replace(_multiply(a, b), nan=False)
    ),
    "padding starts a position later": lambda: mock.patch.object(
        formulas, "_ends", lambda region, own: [(0,), (1, own - 1), (own + 1, 2**32)][region]
    ),
    "no request can outweigh -10000": lambda: mock.patch.object(
        estimate.Estimate, "is_usual", lambda *_: True
    ),
    "an operator with no rule is elementwise": lambda: mock.patch.dict(
        table.RULES,
        DynamicQuantizeLinear=lambda step: [
            step.data(0),
            *[values.holding(1, (), intervals.Interval(1, math.pi))] * 2,
        ],
    ),
}


def _place():
    """The rule that is being applied, and the line of the condition that it did not meet."""
    frame = sys._getframe(2)
    line = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
    rule = "outputs"
    while frame and Path(frame.f_code.co_filename).parent == _PACKAGE:
        if frame.f_code in _RULES or frame.f_code.co_name == "_by_rule":
            return _RULES.get(frame.f_code, "every rule"), line
        frame = frame.f_back
    return rule, line


@contextlib.contextmanager
def waiving(mutant=None):
    """Waives a rule's every condition, or the one at a line. Yields those that were not met."""
    unmet = set()

    def require(condition, reason):
        if not condition:
            rule, line = _place()
            unmet.update([(rule, None), (rule, line)])
            if mutant not in ((rule, None), (rule, line)):
                raise values.Unproved(reason)

    with contextlib.ExitStack() as patches:
        for module in _MODULES:
            patches.enter_context(mock.patch.object(module, "require", require))
        yield unmet


class Hunt:
    """Tries each mutant on the graphs that it could affect, until one gives a wrong answer."""

    def __init__(self, patience=60):
        self._patience = patience
        self.tries = Counter()
        # The seed that showed each mutant up.
        self.found = {}

    def check(self, case):
        with waiving() as unmet:
            outcome = case.check(proof_only=True)
        if outcome.fault:
            return outcome
        mutants = [*sorted(unmet, key=str), *(() if outcome.padded else WRONG_BOUNDS)]
        for mutant in mutants:
            patient = mutant in WRONG_BOUNDS or self.tries[mutant] < self._patience
            if mutant not in self.found and patient:
                self.tries[mutant] += 1
                if fault_with(mutant, case):
                    self.found[mutant] = case.seed
        return outcome

    def unrefused_rules(self):
        return sorted(set(_RULES.values()) - {mutant[0] for mutant in self.tries})


def fault_with(mutant, case):
    with WRONG_BOUNDS[mutant]() if mutant in WRONG_BOUNDS else waiving(mutant):
        return case.check(proof_only=True).fault
