"""Runs at the start of every Python process that has `host_gpu.environment()`."""

import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3]))

from tests import host_gpu

host_gpu.install()
if (fault := os.environ.get("HOST_GPU_FAULT")) and "ortserve.workers" in " ".join(sys.orig_argv):
    from tests.host_gpu import faults

    faults.inject(fault)
