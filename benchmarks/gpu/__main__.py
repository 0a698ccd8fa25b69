"""python -m benchmarks.gpu [ways] [served] [embeddings] [whisper] [--short] [--rehearse]

`--short` is fp16 alone, for one round, with no `ways`, no bare ceiling and no FastAPI.
`--rehearse` runs the same code on small models and host memory. Its figures mean nothing.
"""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.gpu import embeddings, served, ways, whisper
from benchmarks.gpu.subjects import FULL, REHEARSAL, SHORT, write_models
from benchmarks.hardware import describe
from ortserve.app.machine.limits import raise_descriptor_limit
from ortserve.workers.faults import DeviceError
from ortserve.workers.ipc.arena import Arena, create_memory
from ortserve.workers.runner import Device
from ortserve.workers.runners import gpu
from tests import host_gpu

PARTS = {
    "ways": ways.compare,
    "served": served.compare,
    "embeddings": embeddings.compare,
    "whisper": whisper.compare,
}


def start_gpu():
    try:
        gpu.prepare()
    except DeviceError as error:
        raise SystemExit(str(error)) from None
    from ortserve.workers.runners.gpu.cuda import device_name

    return device_name()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; all by default")
parser.add_argument("--short", action="store_true")
parser.add_argument("--rehearse", action="store_true")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - PARTS.keys():
    parser.error(f"there is no part called {unknown.pop()}")

raise_descriptor_limit()
print("On", "host memory," if arguments.rehearse else f"{start_gpu()},", describe())
device = Device("cpu" if arguments.rehearse else "cuda", 1, [Arena(create_memory(1 << 28))])
effort = REHEARSAL if arguments.rehearse else SHORT if arguments.short else FULL
with tempfile.TemporaryDirectory() as folder:
    os.environ.setdefault("ORTSERVE_CACHE", folder)
    if arguments.rehearse:
        host_gpu.install()
        os.environ.update(host_gpu.environment())
    models = write_models(Path(folder), small=arguments.rehearse)
    for name in arguments.parts or list(PARTS)[arguments.short :]:
        PARTS[name](models, device, effort)
