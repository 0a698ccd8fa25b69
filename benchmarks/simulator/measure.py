"""Time an ONNX model on one CPU thread with plain ONNX Runtime, and print a cost table."""

import argparse
import json
import platform
import statistics
import time
from pathlib import Path

import numpy as np
import onnxruntime

ROWS = (1, 2, 4, 8, 16, 32)
LENGTHS = (8, 16, 32, 64, 128, 256, 512)
MOST_UNITS = 1024
DTYPES = {"tensor(int64)": np.int64, "tensor(int32)": np.int32, "tensor(float)": np.float32}


def time_batch(session: onnxruntime.InferenceSession, rows: int, length: int) -> float:
    """The first axis of each input is rows, and any other free axis is the length."""
    feed = {
        spec.name: np.ones(
            [rows, *(size if isinstance(size, int) else length for size in spec.shape[1:])],
            DTYPES[spec.type],
        )
        for spec in session.get_inputs()
    }
    times = []
    for _ in range(6):
        # The thread's CPU time leaves out the turns that other processes take.
        start = time.thread_time()
        session.run(None, feed)
        times.append(time.thread_time() - start)
    return statistics.median(times[1:])


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.simulator.measure", description=__doc__)
    parser.add_argument("model", type=Path, help="an .onnx file")
    parser.add_argument("--name", required=True, help="what the simulator calls the model")
    arguments = parser.parse_args()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(arguments.model, options, ["CPUExecutionProvider"])
    sizes = (size for spec in session.get_inputs() for size in spec.shape[1:])
    lengths = (1,) if all(isinstance(size, int) for size in sizes) else LENGTHS
    table = {
        "name": arguments.name,
        "hardware": f"one thread of {processor()}, ONNX Runtime {onnxruntime.__version__}",
        "timings": [
            [rows, length, round(time_batch(session, rows, length), 7)]
            for length in lengths
            for rows in ROWS
            if rows * length <= MOST_UNITS
        ],
    }
    print(json.dumps(table))


if __name__ == "__main__":
    main()
