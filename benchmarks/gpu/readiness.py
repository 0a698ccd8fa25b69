"""What holding buckets to the CPU adds to a server's time to readiness.

python -m benchmarks.gpu.readiness [minilm | resnet | ...]... [--rounds 3]

With no GPU, put `DRY_PLAN_MS=27 python -m tests.dry_gpu` before it. The first start fills the
cache, and is not counted: the study and the trial of forms would only make the share smaller.
"""

import argparse
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.exports import write_export
from tests.serving import serving

UNCHECKED = Path(__file__).with_name("unchecked")


def start(path, checked):
    """Its seconds, and its buckets."""
    search = filter(None, ["" if checked else str(UNCHECKED), os.environ.get("PYTHONPATH")])
    started = time.monotonic()
    with serving(path.parent, "--device", "cuda", env={"PYTHONPATH": ":".join(search)}) as server:
        return time.monotonic() - started, int(re.search(r"(\d+) shape bucket", server.log())[1])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="*", default=["minilm", "resnet"])
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()
print("| Model | Unchecked, s | Buckets | Checked, s | Buckets | Added |\n" + "|---" * 6 + "|")
for name in arguments.models:
    with tempfile.TemporaryDirectory() as folder:
        path = write_export(name, folder)
        start(path, checked=True)
        rounds = [(*start(path, False), *start(path, True)) for _ in range(arguments.rounds)]
    before, had, after, has = map(statistics.median, zip(*rounds, strict=True))
    print(f"| {name} | {before:.1f} | {had:g} | {after:.1f} | {has:g} | {after / before - 1:.0%} |")
