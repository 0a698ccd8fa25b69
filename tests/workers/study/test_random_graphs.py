"""Whatever the server merges, splits or pads equals the request run alone."""

import pytest

from tests.workers.study.random_graphs.checks import Case, cases
from tests.workers.study.random_graphs.mutants import WRONG_BOUNDS, Hunt, fault_with


@pytest.mark.parametrize(
    ("first", "count", "settings"),
    [(0, 300, {"proof_only": True}), (1000, 60, {}), (2000, 40, {"rehearse_gpu": True})],
    ids=["proof", "study", "gpu"],
)
def test_no_random_graph_gives_a_wrong_answer(tmp_path, first, count, settings):
    outcomes = {case.seed: case.check(**settings) for case in cases(first, count, tmp_path)}
    assert not {seed: outcome.fault for seed, outcome in outcomes.items() if outcome.fault}
    assert sum(outcome.merged for outcome in outcomes.values()) > count / 2
    assert sum(outcome.padded for outcome in outcomes.values()) > count / 6


def test_the_graphs_show_up_rules_that_are_too_lenient(tmp_path):
    hunt = Hunt()
    for case in cases(0, 40, tmp_path):
        assert hunt.check(case).fault is None
    assert len({mutant[0] for mutant in hunt.found if isinstance(mutant, tuple)}) >= 5
    # Wrong shapes and failed runs alone would reach that count, with no value ever compared.
    faults = [fault_with(mutant, Case(seed, tmp_path)) for mutant, seed in hunt.found.items()]
    for how in ("split", "merged"):
        assert any(how in fault and ", gives " in fault for fault in faults), how
    assert hunt.found.keys() & WRONG_BOUNDS.keys()
    # Each fault is its own mutant's: with nothing waived, the same graphs give none.
    for seed in set(hunt.found.values()):
        assert fault_with(("no rule", None), Case(seed, tmp_path)) is None
