"""Host memory in a GPU's place: a CPU worker takes the bound path, and its answers can be checked.

Once `install` has run, ORTSERVE_REHEARSE_GPU=1 turns it on. A child process also needs
`environment()`, which can name one of the faults in faults.py.
"""

import os
from pathlib import Path

from ortserve.workers.runners import gpu


def install():
    binds, open_api = gpu.binds, gpu.open_api

    def open_either(device):
        if device.kind == "cuda":
            return open_api(device)
        from tests.host_gpu.api import HostApi

        return HostApi()

    gpu.binds = lambda device: binds(device) or os.environ.get("ORTSERVE_REHEARSE_GPU") == "1"
    gpu.open_api = open_either


def environment(fault=""):
    search = filter(None, [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")])
    return {
        "ORTSERVE_REHEARSE_GPU": "1",
        "HOST_GPU_FAULT": fault,
        "PYTHONPATH": os.pathsep.join(search),
    }
