"""Checks many random graphs, and exits with 1 if any gives a wrong answer."""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.workers.study.random_graphs.checks import cases
from tests.workers.study.random_graphs.mutants import Hunt


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0, help="of the first graph")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--gpu", action="store_true", help="rehearse the GPU path")
    mode.add_argument("--mutants", action="store_true", help="also make each rule too lenient")
    parser.add_argument("--proof-only", action="store_true", help="leave the experiments out")
    options = parser.parse_args()
    hunt, totals = Hunt(), Counter()
    with tempfile.TemporaryDirectory() as folder:
        for case in cases(options.seed, options.count, Path(folder)):
            if options.mutants:
                outcome = hunt.check(case)
            else:
                outcome = case.check(rehearse_gpu=options.gpu, proof_only=options.proof_only)
            totals.update(merged=outcome.merged, padded=outcome.padded, wrong=bool(outcome.fault))
            totals["excused for a tie or NaN"] += outcome.undefined
            if outcome.fault:
                print(f"seed {case.seed}: {outcome.fault}", flush=True)
    print(f"{options.count} graphs: " + ", ".join(f"{n:d} {word}" for word, n in totals.items()))
    if options.mutants:
        report(hunt)
    return bool(totals["wrong"])


def report(hunt):
    kinds = {
        "wrong bounds": [mutant for mutant in hunt.tries if isinstance(mutant, str)],
        "whole rules": [m for m in hunt.tries if isinstance(m, tuple) and m[1] is None],
        "single conditions": [m for m in hunt.tries if isinstance(m, tuple) and m[1]],
    }
    for kind, mutants in kinds.items():
        print(f"{kind}: {sum(mutant in hunt.found for mutant in mutants)} of {len(mutants)} found")
        for mutant in sorted(set(mutants) - hunt.found.keys()):
            print(f"    not found in {hunt.tries[mutant]} graphs: {mutant}")
    print("rules that refused nothing:", ", ".join(hunt.unrefused_rules()))
    whole = {m: seed for m, seed in hunt.found.items() if isinstance(m, str) or m[1] is None}
    print("found by seed:", {m if isinstance(m, str) else m[0]: seed for m, seed in whole.items()})


if __name__ == "__main__":
    sys.exit(main())
