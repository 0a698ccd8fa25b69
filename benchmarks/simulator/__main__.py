"""Check the scheduler against its targets in simulation. Exits 1 if one is missed."""

import argparse
import statistics
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.simulator import window
from benchmarks.simulator.engine import simulate
from benchmarks.simulator.scenario import Scenario
from benchmarks.simulator.tables import MEASURED, MINILM, RESNET, CostTable, measured


class Check(NamedTuple):
    what: str
    value: float
    least: float | None = None
    most: float | None = None

    @property
    def passed(self) -> bool:
        return (self.least is None or self.value >= self.least) and (
            self.most is None or self.value <= self.most
        )

    def __str__(self) -> str:
        bounds = {">=": self.least, "<=": self.most}
        target = ", ".join(f"{sign} {n:g}" for sign, n in bounds.items() if n is not None)
        verdict = "" if not target else "pass" if self.passed else "FAIL"
        return f"  {self.what:<74}{self.value:7.3f}  {target:<18}{verdict}".rstrip()


def overload(scenario: Scenario, goodput: float, over_window: float) -> Iterator[Check]:
    name = f"{scenario.table.name.partition(' (')[0]}, {scenario.deadline * 1e3:g} ms"
    twice, thrice = simulate(scenario), simulate(replace(scenario, load=3))
    best = window.best_goodput(scenario)
    yield Check(f"{name}, 2x: goodput", twice.goodput, goodput)
    yield Check(f"{name}, 2x: over the best window ({best:.3f})", twice.goodput / best, over_window)
    if scenario.table is MINILM:
        single = simulate(scenario, one_lane_a_batch=True).goodput
        yield Check(f"{name}, 2x: over one lane a batch ({single:.3f})", twice.goodput / single)
    yield Check(f"{name}, 3x: goodput less that at 2x", thrice.goodput - twice.goodput, -0.02)
    late = 100 * max(twice.late_share, thrice.late_share)
    yield Check(f"{name}, 2x and 3x: % of answers late", late, most=1)


def priorities(scenario: Scenario) -> Iterator[Check]:
    name = f"{scenario.table.name.partition(' (')[0]}, {scenario.deadline * 1e3:g} ms"
    plain, mixed = simulate(scenario), simulate(replace(scenario, urgent=0.2))
    on_time = 100 * mixed.urgent_on_time / mixed.urgent_sent
    yield Check(f"{name}, 2x, a fifth urgent: % of those on time", on_time, 99)
    yield Check(
        f"{name}, 2x, a fifth urgent: goodput over none", mixed.goodput / plain.goodput, 0.9
    )


def light_load(table: CostTable) -> Iterator[Check]:
    scenario = Scenario(table, deadline=0.01, load=0.3, duration=1)
    windows = [
        (score.goodput, {50: score.latency(0.5), 99: score.latency(0.99)})
        for score in window.search(scenario, latencies=True)
    ]
    # A window that is quick because it drops requests is no rival.
    enough = 0.99 * max(goodput for goodput, _ in windows)
    ours = simulate(scenario)
    for percent in (50, 99):
        best = min(latency[percent] for goodput, latency in windows if goodput >= enough)
        what = f"{table.name}, 0.3x: p{percent} over the best window's ({best * 1e3:.1f} ms)"
        yield Check(what, ours.latency(percent / 100) / best, most=1.05)


def closed_loop(table: CostTable, clients: int, workers: int) -> Iterator[Check]:
    for back in (3e-4, 1e-3):
        scenario = Scenario(table, deadline=10, clients=clients, workers=workers, duration=0.5)
        scenario.turnaround = (back - 1e-4, back + 1e-4)
        best = window.best_goodput(scenario)
        what = f"{table.name}, {clients} clients on {workers}, back in {back * 1e3:g} ms"
        ours = simulate(scenario).goodput
        yield Check(f"{what}: over the best window ({best:.3f})", ours / best, 0.8)


def scaling(scenario: Scenario) -> Iterator[Check]:
    name, one = scenario.table.name.partition(" (")[0], simulate(scenario).goodput
    for workers in (2, 4, 8):
        goodput = simulate(replace(scenario, workers=workers)).goodput
        what = f"{name}, {scenario.deadline * 1e3:g} ms, 2x: {workers} workers over one"
        yield Check(what, workers * goodput / one, 0.95 * workers)


def assumed_checks() -> Iterator[Check]:
    for deadline, goodput in ((0.01, 0.8), (0.02, 0.9), (0.05, 0.9)):
        yield from overload(Scenario(RESNET, deadline, load=2), goodput, over_window=0.95)
    for deadline, goodput in ((0.01, 0.6), (0.05, 0.75)):
        yield from overload(Scenario(MINILM, deadline, load=2), goodput, over_window=2)
    for table in (RESNET, MINILM):
        yield from light_load(table)
        for deadline in (0.01, 0.05):
            yield from priorities(Scenario(table, deadline, load=2))
    yield from closed_loop(RESNET, clients=16, workers=1)
    yield from closed_loop(RESNET, clients=64, workers=4)
    yield from closed_loop(MINILM, clients=256, workers=1)
    for table in (RESNET, MINILM):
        yield from scaling(Scenario(table, deadline=0.02, load=2, duration=0.6))


def measured_checks(table: CostTable, deadline: float) -> Iterator[Check]:
    scenario = Scenario(table, deadline, load=2, duration=300 * deadline)
    yield from overload(scenario, goodput=0.85, over_window=0.95)
    yield from scaling(scenario)
    yield from priorities(replace(scenario, deadline=2.5 * deadline))
    ratio = statistics.median(simulate(scenario).ratios)
    yield Check("Actual over predicted batch time, median", ratio, 0.85, 1.15)
    for load in (0.3, 1, 2):
        # Eight workers get enough requests in the load's few seconds for chance to average out.
        score = simulate(replace(scenario, load=load, workers=8, duration=10))
        yield Check(f"Reported over true load at {load:g}x", score.reported_load / load, 0.8, 1.2)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.simulator", description=__doc__)
    parser.add_argument("--table", type=Path, help="run only this measured cost table")
    parser.add_argument("--deadline-ms", type=float, default=200, help="for the measured table")
    arguments = parser.parse_args()
    table = measured(arguments.table or MEASURED)
    sections = {} if arguments.table else {"ASSUMED GPU costs, measured on none": assumed_checks()}
    sections[f"Measured costs: {table.name}"] = measured_checks(table, arguments.deadline_ms / 1e3)
    missed = 0
    for title, checks in sections.items():
        print(title)
        for check in checks:
            print(check, flush=True)
            missed += not check.passed
    print(f"{missed} target(s) missed")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
