"""What holding buckets to the CPU adds to the time in which a new worker has loaded a model.

python -m benchmarks.gpu.readiness [minilm | resnet | ...]... [--rounds 3]

With no GPU, put `DRY_PLAN_MS=27 python -m tests.dry_gpu` before it. The first load fills the
cache, and is not counted: the study and the trial of forms would only make the share smaller.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.exports import write_export

WORKER = """
import os, sys
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.process.loading import load
from ortserve.workers.runner import Device
from ortserve.workers.runners import gpu
from ortserve.workers.runners.gpu import capture, checks, reference

class Unchecked(checks.BucketCheck):
    # One ordinary run is still needed, for the outputs' shapes.
    def __init__(self, shapes, row, rows, known, tolerances, run):
        self._rows, self._known, self._merged = rows, known, shapes.traits.independent_rows
        self.outputs = shapes.outputs(run(self.full(0)), row, rows)

    def judge_full(self, *_):
        pass

if sys.argv[2] == "unchecked":
    reference.Reference._open = capture.Capturer._check_part_filled = lambda *_: None
    reference.run, reference.content_digest = lambda *_: [{}], str
    capture.BucketCheck = Unchecked
gpu.prepare()
load_spec = LoadSpec(name="m", path=sys.argv[1], image_shape=(3, 224, 224))
runner, *_ = load(load_spec, None, Device("cuda", len(os.sched_getaffinity(0))))
print(len(runner.table), flush=True)
os._exit(0)
"""


def load(path, how):
    """Its seconds, and its buckets."""
    started = time.monotonic()
    buckets = int(subprocess.check_output([sys.executable, "-c", WORKER, path, how]))
    return time.monotonic() - started, buckets


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="*", default=["minilm", "resnet"])
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()
print(
    "| Model | Unchecked, s | Buckets | Checked, s | Buckets | Added |", "|---" * 6 + "|", sep="\n"
)
for name in arguments.models:
    with tempfile.TemporaryDirectory() as folder:
        path = write_export(name, folder)
        load(path, "unchecked")
        rounds = [
            (*load(path, "unchecked"), *load(path, "checked")) for _ in range(arguments.rounds)
        ]
    before, had, after, has = map(statistics.median, zip(*rounds, strict=True))
    print(f"| {name} | {before:.1f} | {had:g} | {after:.1f} | {has:g} | {after / before - 1:.0%} |")
