"""OpenVINO with no HTTP and no tokenizer: with_openvino.py MODEL.onnx ROWS.npz RESULT.npz

It runs in an environment with openvino and nncf, and without openvino-telemetry. Each precision
gets the best of its batch sizes and of its two performance hints. As many rows as the servers have
clients are sorted by length before they are batched.
"""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import nncf
import numpy as np
import openvino

CLIENTS, CALIBRATED = 32, 64
model = openvino.Core().read_model(sys.argv[1])
rows = list(np.load(sys.argv[2]).values())
names = [port.any_name for port in model.inputs]
is_text = "input_ids" in names


def feed(batch):
    if not is_text:
        return {names[0]: np.stack(batch)}
    ids, mask = np.zeros((2, len(batch), max(map(len, batch))), np.int64)
    for place, row in enumerate(batch):
        ids[place, : len(row)], mask[place, : len(row)] = row, 1
    given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    return {name: given[name] for name in names}


def run(compiled, count, size):
    """Rows a second, and each row's logits or mean vector."""
    answers, own = [None] * count, threading.local()

    def answer(places):
        own.request = getattr(own, "request", None) or compiled.create_infer_request()
        outputs = own.request.infer(feed([rows[n] for n in places]))[0]
        for place, output in zip(places, outputs, strict=True):
            answers[place] = output[: len(rows[place])].mean(0) if output.ndim == 2 else output

    batches = []
    for first in range(0, count, CLIENTS):
        waiting = sorted(range(first, min(count, first + CLIENTS)), key=lambda n: len(rows[n]))
        batches += [waiting[n : n + size] for n in range(0, len(waiting), size)]
    began = time.perf_counter()
    with ThreadPoolExecutor(compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")) as pool:
        list(pool.map(answer, batches))
    return count / (time.perf_counter() - began), np.array(answers)


def best(graph):
    ways = []
    for hint in ("LATENCY", "THROUGHPUT"):
        compiled = openvino.Core().compile_model(graph, "CPU", {"PERFORMANCE_HINT": hint})
        for size in (1, 4, 8) if is_text else (1, 4):
            run(compiled, 8, size)
            ways.append((run(compiled, CLIENTS, size)[0], size, hint, compiled))
    _, size, hint, compiled = max(ways, key=lambda way: way[0])
    rate, answers = run(compiled, len(rows), size)
    return {"rate": rate, "answers": answers, "way": f"batches of {size}, {hint.lower()}"}


quantized = nncf.quantize(
    model,
    nncf.Dataset([feed([row]) for row in rows[:CALIBRATED]]),
    subset_size=CALIBRATED,
    model_type=nncf.ModelType.TRANSFORMER if is_text else None,
)
results = {"default": best(model), "int8": best(quantized)}
np.savez(sys.argv[3], **{f"{a}/{b}": v for a, each in results.items() for b, v in each.items()})
