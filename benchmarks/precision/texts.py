"""A text model in fp32 and int8, one text a request from 32 clients, beside OpenVINO.

python -m benchmarks.precision.texts FOLDER [--openvino PYTHON]

The texts are quotations of mixed lengths from Debian's `fortunes`. The servers take turns, and
share this machine's cores with the load.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import time
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks.hardware import describe
from benchmarks.precision.peer import openvino
from benchmarks.tasks.measuring import Target, send_all
from tests.serving import serving

FORTUNES = Path("/usr/share/games/fortunes")
CLIENTS = 32


def read_texts(count):
    files = (FORTUNES / name for name in ("literature", "people", "science", "work", "food"))
    texts = [" ".join(each.split()) for file in files for each in file.read_text().split("\n%\n")]
    return random.Random(0).sample([text for text in texts if 20 < len(text) < 800], count)


def read_answer(reply, labels):
    """A vector, or the best label's score in that label's place."""
    body = json.loads(reply)
    if not labels:
        return body["data"][0]["embedding"]
    scores = {each["label"]: each["score"] for each in body[0]}
    return [scores.get(label, 0) for label in labels]


def agreement(actual, expected, labels):
    if labels:
        return f"{np.mean(actual.argmax(1) == expected.argmax(1)):.1%} of labels"
    sizes = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
    return f"least cosine {((actual * expected).sum(1) / sizes).min():.4f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="an embedding model or a text classifier")
    parser.add_argument("--openvino", help="a Python that has openvino and nncf")
    parser.add_argument("--texts", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(describe())
    config, texts = (
        json.loads((options.folder / "config.json").read_text()),
        read_texts(options.texts),
    )
    classifies = "Classification" in config["architectures"][0]
    labels = list(config["id2label"].values()) if classifies else []
    path, key = ("/models/m", "inputs") if labels else ("/v1/embeddings", "input")
    bodies = [json.dumps({key: text}).encode() for text in texts]

    def answers(sent):
        return np.array([read_answer(reply, labels) for reply in sent.replies])

    servers, starts, rounds = {}, {}, {"fp32": [], "int8": []}
    with contextlib.ExitStack() as stack:
        for name in rounds:
            cores = len(os.sched_getaffinity(0))
            arguments = f"m={options.folder}", "--precision", name, "--workers", cores
            with serving(*arguments):
                pass
            began = time.perf_counter()
            servers[name] = stack.enter_context(serving(*arguments))
            starts[name] = time.perf_counter() - began
        targets = {n: Target(each.process.pid, each.port, path) for n, each in servers.items()}
        for _ in range(options.rounds):
            for name, target in targets.items():
                rounds[name].append(send_all(target, bodies, CLIENTS))
        alone = answers(send_all(targets["int8"], bodies, 1))
        held = {
            n: each.children("workers")[0].memory_info().rss >> 20 for n, each in servers.items()
        }
        print(*(line for line in servers["int8"].log().splitlines() if "int8" in line), sep="\n")
    results = {
        f"ortserve {name}, second start {starts[name]:.1f} s, {held[name]} MiB a worker": (
            statistics.median(each.per_second for each in sent),
            answers(sent[-1]),
        )
        for name, sent in rounds.items()
    }
    if options.openvino:
        tokenizer = Tokenizer.from_file(str(options.folder / "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        rows = [np.array(each.ids) for each in tokenizer.encode_batch(texts)]
        results |= openvino(options.openvino, next(options.folder.rglob("model.onnx")), rows)
    plain, expected = next(iter(results.values()))
    for name, (rate, actual) in results.items():
        print(
            f"{name}: {rate:.1f} texts/s, {rate / plain:.2f}x,", agreement(actual, expected, labels)
        )
    among = answers(rounds["int8"][-1])
    print(f"int8 alone against among {CLIENTS} clients:", agreement(alone, among, labels), end=", ")
    print(f"largest difference {np.abs(alone - among).max():.4f}")


if __name__ == "__main__":
    main()
