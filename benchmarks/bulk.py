"""`ortserve predict` against bare ONNX Runtime, as files grow, and when it is killed.

python -m benchmarks.bulk [--only rate,text,growth] [--seconds 10]

Rates are those of the closing summary: reading, scoring and writing, without loading the model.
"""

import argparse
import contextlib
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from tokenizers import Tokenizer

from benchmarks.embeddings import make_texts
from benchmarks.hardware import describe
from benchmarks.networks import resnet50
from ortserve.app.formats.hub import Address, download
from tests.bulk.files import linear
from tests.graphs import save
from tests.serving import MINILM, ORTSERVE

CORES = len(os.sched_getaffinity(0))
SIDE = 112


def start(model: object, source: Path, output: Path) -> subprocess.Popen[str]:
    command = [ORTSERVE, "predict", model, "--input", source, "--output", output, "--device", "cpu"]
    return subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True)


def finish(process: subprocess.Popen[str]) -> float:
    """The seconds that the summary gives."""
    said = process.communicate()[1]
    assert process.returncode == 0, said
    return float(re.findall(r"rows in ([\d.]+) s", said)[-1])


def session(model: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def bare(sessions: list, images: np.ndarray, batch: int) -> tuple[float, np.ndarray]:
    """Rows a second and the answers, with the rows in memory and a thread for each session."""
    logits = np.empty((len(images), 1000), np.float32)
    starts = iter(range(0, len(images), batch))

    def work(own: onnxruntime.InferenceSession) -> None:
        for n in starts:
            logits[n : n + batch] = own.run(None, {"pixel_values": images[n : n + batch]})[0]

    began = time.perf_counter()
    with ThreadPoolExecutor(len(sessions)) as pool:
        list(pool.map(work, sessions))
    return len(images) / (time.perf_counter() - began), logits


def verdict(line: str, met: bool) -> bool:
    print(f"{line}{'' if met else '  MISSED'}", flush=True)
    return met


def rate(folder: Path, seconds: float) -> bool:
    model = resnet50(folder / "resnet.onnx", side=SIDE)
    noise = np.random.default_rng(0)
    sample = noise.standard_normal((32 * CORES, 3, SIDE, SIDE), np.float32)
    layouts = {CORES: [session(model, CORES)], 1: [session(model, 1) for _ in range(CORES)]}
    trials = {
        (threads, batch): max(bare(sessions, sample, batch)[0] for _ in range(2))
        for threads, sessions in layouts.items()
        for batch in (1, 4, 16)
    }
    threads, batch = max(trials, key=trials.__getitem__)
    rows = int(trials[threads, batch] * seconds)
    images = noise.standard_normal((rows, 3, SIDE, SIDE), np.float32)
    source, output = folder / "images.npy", folder / "logits.npy"
    np.save(source, images)
    best, expected = bare(layouts[threads], images, batch)
    del layouts
    ours = rows / finish(start(model, source, output))
    tolerance = 1e-3 * np.abs(expected).max()
    np.testing.assert_allclose(np.load(output), expected, atol=tolerance)
    met = verdict(
        f"ResNet-50 at {SIDE} px, {rows} rows: {ours:.1f} rows/s; bare ONNX Runtime at its best"
        f" ({threads} threads a session, batch {batch}) {best:.1f}: {ours / best:.2f} (target 0.9)",
        ours >= 0.9 * best,
    )
    output.unlink()
    met &= kills(model, source, output, ours, seconds)
    np.testing.assert_allclose(np.load(output), expected, atol=tolerance)
    return met


def kills(model: Path, source: Path, output: Path, speed: float, seconds: float) -> bool:
    """Lost work is the time that a run had, less the time that its kept rows take."""
    chance, kept, lost = random.Random(0), 0, []
    state = output.with_name(f"{output.name}.partial") / "state.json"
    for _ in range(3):
        with start(model, source, output) as process:
            assert process.stderr
            assert any("<-" in line for line in process.stderr), "the run did not start"
            time.sleep(worked := chance.uniform(0.2, 0.3) * seconds)
            process.kill()
        before, kept = kept, json.loads(state.read_text())["rows"] if state.exists() else 0
        lost.append(worked - (kept - before) / speed)
    finish(start(model, source, output))
    figures = ", ".join(f"{each:.1f}" for each in lost)
    return verdict(f"Work done again after SIGKILL: {figures} s (target about 2)", max(lost) <= 2.2)


def padded_loop(texts: list[str]) -> tuple[float, np.ndarray]:
    """Texts a second and their vectors, in batches of 32 that are padded to their longest."""
    folder, model = download(Address.parse(MINILM))
    assert model
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    network, vectors = session(model, CORES), []
    began = time.perf_counter()
    for n in range(0, len(texts), 32):
        encodings = tokenizer.encode_batch(texts[n : n + 32])
        ids = np.array([encoding.ids for encoding in encodings])
        mask = np.array([encoding.attention_mask for encoding in encodings])
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = (network.run(None, feed)[0] * mask[..., None].astype(np.float32)).sum(1)
        vectors.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
    return len(texts) / (time.perf_counter() - began), np.concatenate(vectors)


def text(folder: Path, seconds: float) -> bool:
    texts = make_texts(int(50 * CORES * seconds), 0)
    source, output = folder / "texts.jsonl", folder / "vectors.npy"
    source.write_text("".join(json.dumps({"text": each}) + "\n" for each in texts))
    plain, expected = padded_loop(texts)
    ours = len(texts) / finish(start(MINILM, source, output))
    cosine = (np.load(output) * expected).sum(1).min()
    assert cosine > 0.9999, f"the answers differ: cosine {cosine}"
    return verdict(
        f"MiniLM, {len(texts)} texts of mixed length: {ours:.0f} texts/s; padded batches of 32"
        f" {plain:.0f}: {ours / plain:.2f}x (target 1.5x)",
        ours >= 1.5 * plain,
    )


def peak_memory(process: subprocess.Popen[str]) -> int:
    """The most that the run and its workers held together, each shared page counted once."""
    root, peak = psutil.Process(process.pid), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [root, *root.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(0.1)
    return peak


def growth(folder: Path, seconds: float) -> bool:
    noise = np.random.default_rng(0)
    weights = noise.standard_normal((16, 8), np.float32)
    model = save(linear(weights), folder / "linear.onnx")
    times, peaks = [], []
    for rows in (int(20_000 * seconds), 10 * int(20_000 * seconds)):
        x = noise.standard_normal((rows, 16), np.float32)
        source, output = folder / "table.csv", folder / f"scores{rows}.parquet"
        pyarrow.csv.write_csv(pa.table({f"f{n}": x[:, n] for n in range(16)}), source)
        began, process = time.perf_counter(), start(model, source, output)
        peaks.append(peak_memory(process) / 2**20)
        times.append(finish(process))
        print(
            f"CSV to Parquet, {rows:,} rows: {times[-1]:.2f} s"
            f" ({time.perf_counter() - began:.1f} s with start-up), peak {peaks[-1]:.0f} MiB"
        )
        scores = pq.read_table(output)["y"].combine_chunks().flatten().to_numpy()
        np.testing.assert_allclose(scores.reshape(rows, 8), x @ weights, atol=1e-3)
    slower, larger = times[1] / times[0], peaks[1] / peaks[0]
    return verdict(
        f"Ten times the rows: {slower:.1f}x the time, {larger:.2f}x the memory (targets 10x, 1x)",
        slower <= 11 and larger <= 1.1,
    )


def main() -> None:
    parts = {part.__name__: part for part in (rate, text, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(parts), help="comma-separated")
    parser.add_argument("--seconds", type=float, default=10, help="about how long each run is")
    options = parser.parse_args()
    print(describe())
    with tempfile.TemporaryDirectory() as folder:
        met = [parts[name](Path(folder), options.seconds) for name in options.only.split(",")]
    sys.exit(0 if all(met) else "A target was missed.")


if __name__ == "__main__":
    main()
