"""Takes the checks of buckets out of a worker, so that readiness.py can tell what they cost."""

import os
import runpy
import sys
from pathlib import Path

if "DRY_COUNTS" in os.environ:
    runpy.run_path(str(Path(__file__).parents[3] / "tests/dry_gpu/site/sitecustomize.py"))

if "ortserve.workers" in sys.orig_argv:
    from ortserve.workers.runners.gpu import capture, checks, reference

    class Unchecked(checks.BucketCheck):
        def __init__(self, shapes, row, rows, known, tolerances, run):
            self._rows, self._known, self._merged = rows, known, shapes.traits.independent_rows
            # One ordinary run is still needed, for the outputs' shapes.
            self.outputs = shapes.outputs(run(self.full(0)), row, rows)

        def judge_full(self, *_):
            pass

    capture.BucketCheck = Unchecked
    reference.Reference._open = capture.Capturer._check_part_filled = lambda *_: None
    reference.run, reference.content_digest = lambda *_: [{}], str
