"""python -m benchmarks.gpu [ways] [served] [--rehearse]

`--rehearse` runs the same code on small models and host memory. Its figures mean nothing.
"""

import argparse
import os
import tempfile
from pathlib import Path

from app.machine.limits import raise_descriptor_limit
from benchmarks.gpu import served, ways
from benchmarks.hardware import describe
from benchmarks.networks import minilm, resnet50
from workers import gpu
from workers.arena import Arena, create_memory
from workers.faults import DeviceError
from workers.runner import Device

PARTS = {"ways": ways.compare, "served": served.compare}


def start_gpu():
    try:
        gpu.prepare()
    except DeviceError as error:
        raise SystemExit(str(error)) from None
    from workers.gpu.cuda import device_name

    return device_name()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; all by default")
parser.add_argument("--rehearse", action="store_true")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - PARTS.keys():
    parser.error(f"there is no part called {unknown.pop()}")

raise_descriptor_limit()
print("On", "host memory," if arguments.rehearse else f"{start_gpu()},", describe())
device = Device("cpu" if arguments.rehearse else "cuda", 1, [Arena(create_memory(1 << 28))])
with tempfile.TemporaryDirectory() as folder:
    os.environ.setdefault("ORTSERVE_CACHE", folder)
    images, text = Path(folder, "resnet/model.onnx"), Path(folder, "minilm/model.onnx")
    if arguments.rehearse:
        os.environ["ORTSERVE_REHEARSE_GPU"] = "1"
        resnet50(images, side=8, width=2)
        minilm(text, pooled=True, layers=1, hidden=12, vocabulary=99, positions=32)
    else:
        resnet50(images)
        minilm(text, pooled=True)
    for name in arguments.parts or PARTS:
        PARTS[name](images, text, device)
