"""The policy as a whole, in simulated time."""

from dataclasses import replace

import pytest

from benchmarks.simulator import window
from benchmarks.simulator.engine import simulate
from benchmarks.simulator.scenario import Scenario
from benchmarks.simulator.tables import MEASURED, MINILM, RESNET, measured


@pytest.mark.parametrize("load", [2, 3])
@pytest.mark.parametrize(
    ("scenario", "goodput"),
    [
        (Scenario(RESNET, 0.01, duration=0.5), 0.8),
        (Scenario(MINILM, 0.01, duration=0.3), 0.6),
        (Scenario(measured(MEASURED), 0.2, duration=30), 0.85),
    ],
    ids=["fixed shapes", "mixed lengths", "measured on a CPU"],
)
def test_overload_keeps_its_goodput_and_answers_on_time(scenario, goodput, load):
    score = simulate(replace(scenario, load=load))
    assert goodput <= score.goodput < 1
    assert score.late_share < 0.01


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario(RESNET, 0.01, duration=0.4),
        Scenario(MINILM, 0.05, duration=0.4),
        Scenario(measured(MEASURED), 0.5, duration=30),
    ],
    ids=["fixed shapes", "mixed lengths", "measured on a CPU"],
)
def test_at_twice_the_load_an_urgent_fifth_is_on_time_and_costs_little(scenario):
    plain, mixed = (simulate(replace(scenario, load=2, urgent=share)) for share in (0, 0.2))
    assert mixed.urgent_on_time >= 0.99 * mixed.urgent_sent > 0
    assert mixed.goodput >= 0.9 * plain.goodput


def test_the_best_window_of_a_closed_loop_waits_for_all_its_clients():
    scenario = Scenario(RESNET, 10, clients=16, duration=0.2)
    by_hand = 16 * RESNET.work(1) / (RESNET.seconds(16, 1) + 4e-4)
    assert window.best_goodput(scenario) == pytest.approx(by_hand, rel=0.03)
