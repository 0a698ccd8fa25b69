"""What batches really cost in a simulation. The scheduler only sees a few warm-up timings of it."""

import json
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

MEASURED = Path(__file__).with_name("minilm-cpu.json")


@dataclass(frozen=True)
class CostTable:
    name: str
    padded: bool
    # Of a batch, by rows and length.
    seconds: Callable[[int, int], float]
    # Of one row by its length, at its cheapest. Capacity and goodput are counted in this.
    work: Callable[[int], float]
    # The pipes' round trip, during which the worker idles.
    trip: float = 0.0

    def warm_up(self) -> list[tuple[int, int, float]]:
        lengths = (16, 128, 512) if self.padded else (1,)
        shapes = [(rows, n) for n in lengths for rows in (1, 4, 16, 64) if rows * n <= 1024]
        return [(rows, length, self.seconds(rows, length)) for rows, length in shapes]


def assumed(name: str, launch: float, unit: float, padded: bool) -> CostTable:
    return CostTable(name, padded, lambda rows, n: launch + unit * rows * n, lambda n: unit * n)


# Plausible for a data-centre GPU, and measured on none.
RESNET = assumed("ResNet", launch=1e-3, unit=6e-5, padded=False)
MINILM = assumed("MiniLM", launch=4e-4, unit=6e-7, padded=True)


def measured(path: Path) -> CostTable:
    """Read what `benchmarks.simulator.measure` printed."""
    table = json.loads(path.read_text())
    lines: dict[int, list[tuple[int, float]]] = {}
    for rows, length, taken in sorted(table["timings"]):
        lines.setdefault(length, []).append((rows, taken))

    @cache
    def seconds(rows: int, length: int) -> float:
        return _between([(n, _between(line, rows)) for n, line in sorted(lines.items())], length)

    @cache
    def work(length: int) -> float:
        cheapest = [(n, min(t / rows for rows, t in line)) for n, line in sorted(lines.items())]
        return _between(cheapest, length)

    return CostTable(f"{table['name']} ({table['hardware']})", len(lines) > 1, seconds, work, 2e-4)


def _between(points: list[tuple[int, float]], x: int) -> float:
    if len(points) == 1 or x >= points[-1][0]:
        return points[-1][1] * x / points[-1][0]
    above = max(1, bisect_left(points, (x, 0.0)))
    (x0, y0), (x1, y1) = points[above - 1 : above + 1]
    return y0 + (y1 - y0) * (x - x0) / (x1 - x0)
