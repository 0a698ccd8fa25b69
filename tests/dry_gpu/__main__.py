"""python -m tests.dry_gpu COMMAND...: runs it as if there were a GPU, and prints the counts."""

import os
import subprocess
import sys
import tempfile

from tests.dry_gpu import DryGpu, lack

if problem := __doc__ if len(sys.argv) < 2 else lack():
    raise SystemExit(problem)
with tempfile.TemporaryDirectory() as folder:
    gpu = DryGpu(folder)
    status = subprocess.call(sys.argv[1:], env=os.environ | gpu.environment)
    print(dict(gpu.counts()), file=sys.stderr)
raise SystemExit(status)
