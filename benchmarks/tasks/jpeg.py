"""What a 640 x 480 JPEG costs the server, beside Pillow's decoding and resizing alone.

python -m benchmarks.tasks.jpeg

The model has ResNet-50's preprocessing and 1,000 labels, and computes next to nothing. The CPU
time is that of all the server's processes, so it includes normalising the pixels on a CPU worker.
"""

import io
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_image

from benchmarks.hardware import describe
from benchmarks.tasks.measuring import Target, send_all
from tests.graphs import build, constant, node, tensor
from tests.images.files import saved
from tests.models.layouts import write
from tests.serving import serving

TARGET, ROUNDS, IMAGES, CLIENTS = 1.3, 5, 200, 32


def write_model(folder: Path, pixel_bytes: bool) -> Path:
    nodes = [
        node("ReduceMean", ["pixel_values"], ["means"], axes=[2, 3], keepdims=0),
        node("MatMul", ["means", "weights"], ["logits"]),
    ]
    weights = constant("weights", np.random.default_rng(0).normal(size=(3, 1000)))
    inputs = [tensor("pixel_values", "FP32", ["batch", 3, 224, 224])]
    files = {
        "model.onnx": build(nodes, inputs, [tensor("logits", "FP32", ["batch", 1000])], [weights]),
        "model.yaml": f"pixel_bytes: {pixel_bytes}",
        "config.json": {"architectures": ["ResNetForImageClassification"], "model_type": "resnet"},
        "preprocessor_config.json": {"size": 224, "crop_pct": 0.875, "resample": 3},
    }
    return write(folder, files)


def pillow_ms(file: bytes) -> float:
    began = time.process_time()
    for _ in range(IMAGES):
        Image.open(io.BytesIO(file)).resize((341, 256), Image.Resampling.BICUBIC)
    return 1e3 * (time.process_time() - began) / IMAGES


def main() -> None:
    photo = Image.fromarray(load_sample_image("china.jpg")).resize((640, 480))
    file = saved(photo, "JPEG", quality=85)
    print(f"{describe()}; a JPEG of {len(file) // 1000} kB")
    with tempfile.TemporaryDirectory() as root:
        folders = [write_model(Path(root, name), name == "bytes") for name in ("bytes", "floats")]
        with serving(*folders, "--workers", len(os.sched_getaffinity(0))) as server:
            costs: dict[str, list[float]] = {"Pillow alone": [], "bytes": [], "floats": []}
            for _ in range(ROUNDS):
                costs["Pillow alone"].append(pillow_ms(file))
                for name in ("bytes", "floats"):
                    target = Target(server.process.pid, server.port, f"/models/{name}")
                    costs[name].append(send_all(target, [file] * IMAGES, CLIENTS).cpu_ms)
    alone, as_bytes, as_floats = map(statistics.median, costs.values())
    print(f"Pillow alone: {alone:.2f} CPU ms")
    print(
        f"Served, with pixel_bytes: {as_bytes:.2f}, or {as_bytes / alone:.2f}x (target {TARGET}x)"
    )
    print(f"Served, as floats: {as_floats:.2f}, or {as_floats / alone:.2f}x")
    sys.exit(0 if as_bytes / alone <= TARGET else "The target was missed.")


if __name__ == "__main__":
    main()
