"""python -m benchmarks.peers [WORKLOAD...] [--write]

Installs each peer in an environment of its own under .cache/, checks every server's answers, and
measures them in turn. --write puts a summary and the plot into docs/performance.md.
"""

import argparse
import re
from pathlib import Path

from benchmarks.hardware import describe
from benchmarks.peers import page
from benchmarks.peers.contests import CONTESTS, SCREENING_ROUNDS, hold
from ortserve.app.machine.limits import raise_descriptor_limit

DOCS = Path(__file__).parents[2] / "docs"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workloads", nargs="*", help=f"of {', '.join(CONTESTS)}; all by default")
parser.add_argument("--only", action="append", help="only peers whose names hold this")
parser.add_argument("--rounds", type=int, default=7)
parser.add_argument("--seconds", type=float, default=2)
parser.add_argument("--write", action="store_true")
arguments = parser.parse_args()
if arguments.write and (arguments.workloads or arguments.only):
    parser.error("--write needs every workload and every peer")

raise_descriptor_limit()
outcomes = {}
for name in arguments.workloads or CONTESTS:
    outcomes[name] = hold(CONTESTS[name], arguments.rounds, arguments.seconds, arguments.only)
    print(page.table(outcomes[name]), end="\n\n", flush=True)
print(page.targets(outcomes))

if arguments.write:
    heading = (
        f"Measured on {describe()}, with no GPU. Medians of {arguments.rounds} rounds, or of "
        f"{SCREENING_ROUNDS} for a setting that trailed."
    )
    parts = [heading, page.summary(outcomes), page.targets(outcomes)]
    text = (DOCS / "performance.md").read_text()
    between = re.compile(r"(?<=<!-- peers -->\n).*(?=<!-- end of peers -->)", re.S)
    (DOCS / "performance.md").write_text(between.sub(lambda _: "\n\n".join(parts) + "\n", text))
    page.plot(outcomes, DOCS / "latency.png")
