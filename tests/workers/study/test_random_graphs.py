"""Whatever the server merges, splits or pads equals the request run alone."""

import pytest

from tests.workers.study.random_graphs.checks import cases
from tests.workers.study.random_graphs.mutants import Hunt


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
        hunt.check(case)
    assert len({mutant[0] for mutant in hunt.found if isinstance(mutant, tuple)}) >= 5
