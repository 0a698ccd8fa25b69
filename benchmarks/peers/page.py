"""The outcomes as Markdown tables, the ratios that ortserve is held to, and a plot."""

from benchmarks.peers.contenders import ECHO, FASTAPI, OURS
from benchmarks.peers.contests import BARE, BARE_SINGLY

_COLUMNS = {
    "rate": ("Requests/s", 1),
    "cpu": ("CPU ms a request", 1e3),
    "p50": ("Median ms", 1e3),
    "p50 alone": ("Median ms, one connection", 1e3),
}


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(outcome):
    columns = [key for key in _COLUMNS if key in outcome.figures[OURS.name]]
    lines = [
        f"| {outcome.title} | " + " | ".join(_COLUMNS[key][0] for key in columns) + " |",
        "|---|" + "--:|" * len(columns),
    ]
    for name, figures in outcome.figures.items():
        cells = [_number(figures[k] * _COLUMNS[k][1]) if k in figures else "" for k in columns]
        lines.append(f"| {'**ortserve**' if name == OURS.name else name} | {' | '.join(cells)} |")
    notes = [f"\nSkipped: {name} ({why[:160]})." for name, why in outcome.skipped.items()]
    notes += [f"\nNot in the plot, since requests failed: {what}." for what in outcome.unplotted]
    return "\n".join(lines + notes)


def summary(outcomes):
    """The highest rate of each kind of server."""
    kinds = (OURS.name, "FastAPI", "LitServe", "mosec", "Triton")
    lines = ["| Requests a second | " + " | ".join(kinds) + " |", "|---|" + "--:|" * len(kinds)]
    for outcome in outcomes.values():
        rates = (
            [each["rate"] for name, each in outcome.figures.items() if kind in name]
            for kind in kinds
        )
        cells = (_number(max(each)) if each else "" for each in rates)
        lines.append(f"| {outcome.title} | {' | '.join(cells)} |")
    return "\n".join(lines)


def ratios(name, outcome):
    """(what, measured, "at most" or "at least", target), for those whose rivals ran."""
    figures = outcome.figures
    ours, fastapi = figures[OURS.name], figures.get(FASTAPI.name)
    peers = [f for n, f in figures.items() if n not in (OURS.name, BARE, BARE_SINGLY, ECHO.name)]
    if name == "tiny":
        if fastapi:
            yield "CPU over plain FastAPI's", ours["cpu"] / fastapi["cpu"], "at most", 1 / 8
            share = ours["parent cpu"] / fastapi["cpu"]
            yield "the scheduler's CPU over plain FastAPI's", share, "at most", 1 / 50
        if peers:
            yield (
                "CPU over the best peer's",
                ours["cpu"] / min(p["cpu"] for p in peers),
                "at most",
                1,
            )
            alone = ours["p50 alone"] / min(p["p50 alone"] for p in peers)
            yield "latency on one connection over the best peer's", alone, "at most", 1.5
        yield (
            "CPU at 640 connections over that at 64",
            ours["cpu at 640"] / ours["cpu"],
            "at most",
            1.3,
        )
    if name == "pooled" and peers:
        yield (
            "rate over the best peer's",
            ours["rate"] / max(p["rate"] for p in peers),
            "at least",
            1.15,
        )
    if name == "json":
        yield (
            "CPU over bare's, one at a time",
            ours["cpu"] / figures[BARE_SINGLY]["cpu"],
            "at most",
            1.2,
        )
        yield (
            "CPU over bare's at its best batch",
            ours["cpu"] / figures[BARE]["cpu"],
            "at most",
            1.2,
        )
    if name == "resnet":
        yield "rate over bare's", ours["rate"] / figures[BARE]["rate"], "at least", 0.95
    if name == "large" and ECHO.name in figures:
        yield "rate over the echo's", ours["rate"] / figures[ECHO.name]["rate"], "at least", 0.5


def targets(outcomes):
    lines = ["| Ratio within one run | Measured | Target | |", "|---|--:|---|---|"]
    for name, outcome in outcomes.items():
        for what, value, bound, target in ratios(name, outcome):
            met = value <= target if bound == "at most" else value >= target
            verdict = "met" if met else "**missed**"
            if outcome.skipped and "peer" in what:
                verdict += f", with {len(outcome.skipped)} skipped"
            lines.append(
                f"| {outcome.title}: {what} | {value:.3g} | {bound} {target:.3g} | {verdict} |"
            )
    return "\n".join(lines)


def plot(outcomes, path):
    from matplotlib.figure import Figure

    drawn = [outcome for outcome in outcomes.values() if outcome.curves]
    figure = Figure(figsize=(5.5 * len(drawn), 4.6), layout="constrained")
    for axes, outcome in zip(figure.subplots(1, len(drawn), squeeze=False)[0], drawn, strict=True):
        for name, points in sorted(outcome.curves.items(), key=lambda curve: curve[0].lower()):
            style = {"color": "black", "linewidth": 2.5} if name == OURS.name else {}
            axes.plot(*zip(*points, strict=True), marker="o", label=name, **style)
        axes.set(
            title=outcome.title, xlabel="Answers a second", ylabel="p99 latency, ms", yscale="log"
        )
        axes.grid(alpha=0.3)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=2, fontsize="small")
    figure.savefig(path, dpi=110)
