"""An image classifier in int8 with `samples`, beside ONNX Runtime's own quantiser and OpenVINO.

python -m benchmarks.precision.pictures FOLDER PICTURES [--openvino PYTHON]

Every fourth picture is a sample, and the others are judged. All contenders get prepared tensors.
"""

import argparse
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
from onnxruntime.quantization import QuantType, quantize_static
from tritonclient.http import InferenceServerClient, InferInput

from benchmarks.hardware import describe
from benchmarks.precision.peer import openvino
from ortserve.app.catalogue.reading import read_folder
from ortserve.app.images.decoding import prepare_image
from ortserve.app.images.settings import PIXEL_VALUES, ImageSettings
from tests.serving import serving

CLIENTS, CORES = 8, len(os.sched_getaffinity(0))


def prepared(folder, files):
    """As the bytes that an export by ortserve takes, and as floats."""
    settings = ImageSettings.of(read_folder("m", folder, "fp32")[0])
    pixels = np.array([prepare_image(file.read_bytes(), settings).pixels for file in files])
    floats = pixels * np.float32(settings.scale) + np.float32(settings.shift)
    return pixels, np.ascontiguousarray(floats.transpose(0, 3, 1, 2))


def timed(answer, rows, threads):
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(answer, rows[:threads]))
        began = time.perf_counter()
        answers = np.concatenate(list(pool.map(answer, rows)))
    return len(rows) / (time.perf_counter() - began), answers


def served(folder, precision, rows):
    with serving(f"m={folder}", "--precision", precision, "--workers", CORES) as server:

        def answer(row):
            given = InferInput("pixels", [1, *row.shape], "UINT8").set_data_from_numpy(row[None])
            with InferenceServerClient(f"127.0.0.1:{server.port}") as client:
                return client.infer("m", [given]).as_numpy("logits")

        print(*(line for line in server.log().splitlines() if "int8" in line), sep="\n")
        return timed(answer, rows, CLIENTS)


def bare(graph, samples, rows, scratch):
    """With the settings that its documentation gives for a CPU that may lack VNNI."""
    feeds = ({PIXEL_VALUES: row[None]} for row in samples)
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    settings = {"per_channel": True, "reduce_range": True, "activation_type": QuantType.QUInt8}
    quantize_static(graph, scratch / "static.onnx", reader, **settings)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        scratch / "static.onnx", options, ["CPUExecutionProvider"]
    )
    return timed(lambda row: session.run(None, {PIXEL_VALUES: row[None]})[0], rows, CORES)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("--openvino", help="a Python that has openvino and nncf")
    options = parser.parse_args()
    print(describe())
    files, graph = sorted(options.pictures.iterdir()), options.folder / "model.onnx"
    pixels, rows = prepared(options.folder, [file for n, file in enumerate(files) if n % 4])
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(options.folder, Path(scratch, "m"))
        (folder / "samples").mkdir()
        for file in files[::4]:
            shutil.copy(file, folder / "samples")
        with (folder / "model.yaml").open("a") as manifest:
            manifest.write("samples: samples\n")
        results = {f"ortserve {name}": served(folder, name, pixels) for name in ("fp32", "int8")}
        samples = prepared(options.folder, files[::4])[1]
        results["ONNX Runtime's quantiser, no HTTP"] = bare(graph, samples, rows, Path(scratch))
    if options.openvino:
        results |= openvino(options.openvino, graph, rows)
    logits = results["ortserve fp32"][1]
    sure = np.exp(logits).max(1) > np.exp(logits).sum(1) / 2
    for name, (rate, actual) in results.items():
        kept = actual.argmax(1) == logits.argmax(1)
        print(
            f"{name}: {rate:.1f} pictures/s, {kept.mean():.1%} of {len(kept)} labels, and "
            f"{kept[sure].mean():.1%} of the {sure.sum()} that fp32 scores above a half"
        )


if __name__ == "__main__":
    main()
