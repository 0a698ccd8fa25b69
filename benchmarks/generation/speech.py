"""Whisper's rate on one core and on two, beside faster-whisper, and during a long recording.

python -m benchmarks.generation.speech rate [--reference-python PATH]
python -m benchmarks.generation.speech long [--minutes 60]

The reference has faster-whisper, transformers, FastAPI and python-multipart. Each server is
confined to its cores, HTTP included, and every answer is compared with transformers'.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import psutil

from benchmarks.generation import peers
from benchmarks.hardware import describe
from tests.serving import serving
from tests.speech import RATE, REFERENCES, WHISPER, encode, recording, samples_of, words

CLIENTS_PER_WORKER = 8
PATH, CLIP = "/v1/audio/transcriptions", "austen-880"
EXPECTED: dict[str, str] = REFERENCES["plain"]


def transcribe(url: str, file: bytes, **headers: str) -> str:
    options = {"timeout": 7200, "trust_env": False, "verify": False}
    reply = httpx.post(url + PATH, files={"file": file}, headers=headers, **options)
    return str(reply.raise_for_status().json()["text"])


def is_right(url: str, name: str) -> bool:
    # Throughput is what is measured, so no request is to be refused for its deadline.
    return transcribe(url, recording(name), **{"X-Deadline-Ms": "600000"}) == EXPECTED[name]


def rate(name: str, url: str, clients: int, rounds: int, exact: bool = True) -> float:
    names = list(EXPECTED) * rounds
    is_right(url, CLIP)
    with ThreadPoolExecutor(clients) as pool:
        began = time.perf_counter()
        right = sum(pool.map(partial(is_right, url), names))
    found = len(names) / (time.perf_counter() - began)
    print(f"{name}: {found:.2f} recordings/s, {right} of {len(names)} as transformers'", flush=True)
    assert right == len(names) or not exact
    return found


def rates(python: Path | None, rounds: int) -> bool:
    cores, found = sorted(os.sched_getaffinity(0)), []
    for count in (1, 2):
        with serving(WHISPER, "--workers", count, prefix=peers.on_cores(cores[:count])) as server:
            clients = CLIENTS_PER_WORKER * count
            found.append(rate(f"{count} one-core worker(s)", server.url, clients, rounds * count))
    print(f"two workers give {found[1] / found[0]:.2f}x one (target 1.6)")
    if python:
        confined = peers.on_cores(cores[:1])
        with (
            tempfile.TemporaryDirectory() as folder,
            peers.reference(python, "openai/whisper-tiny", Path(folder), confined) as url,
        ):
            theirs = rate("faster-whisper on one core", url, CLIENTS_PER_WORKER, rounds, False)
        print(f"one worker gives {found[0] / theirs:.2f}x faster-whisper")
    return found[1] >= 1.6 * found[0]


def long_recording(minutes: float) -> tuple[bytes, float]:
    """The clips over and over, and how many words it holds."""
    pause = np.zeros(RATE, np.float32)
    once = np.concatenate([part for name in EXPECTED for part in (samples_of(name), pause)])
    times = round(minutes * 60 * RATE / len(once))
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        file.write(encode(once))
        file.flush()
        command = ["ffmpeg", "-v", "error", "-stream_loop", str(times - 1), "-i", file.name]
        command += ["-b:a", "32k", "-compression_level", "9", "-f", "mp3", "-"]
        made = subprocess.run(command, check=True, capture_output=True).stdout
    return made, times * len(words(" ".join(EXPECTED.values())))


def clip_seconds(url: str) -> float:
    began = time.perf_counter()
    assert transcribe(url, recording(CLIP)) == EXPECTED[CLIP]
    return time.perf_counter() - began


def during_a_long_one(minutes: float, pause: float) -> bool:
    file, spoken = long_recording(minutes)
    with serving(WHISPER) as server, ThreadPoolExecutor(1) as pool:
        idle = statistics.median(clip_seconds(server.url) for _ in range(5))
        main = psutil.Process(server.process.pid)
        began, clips, memory = time.perf_counter(), [], []
        long = pool.submit(transcribe, server.url, file)
        while not long.done():
            memory.append(sum(p.memory_full_info().pss >> 20 for p in (main, *main.children())))
            with contextlib.suppress(TimeoutError):
                long.result(pause)
            clips.append(clip_seconds(server.url))
        seconds, heard = time.perf_counter() - began, len(words(long.result()))
    print(f"{minutes:g} minutes, {len(file) >> 20} MiB: {seconds:.0f} s, {heard} of {spoken} words")
    quarters = ", ".join(str(max(part)) for part in np.array_split(memory, min(4, len(memory))))
    print(f"the most MiB in each quarter of that time: {quarters}")
    median, worst = statistics.median(clips) / idle, max(clips) / idle
    print(f"a clip: {idle:.2f} s idle; meanwhile {median:.2f}x, at worst {worst:.2f}x (target 3)")
    return worst <= 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("rate", "long"))
    parser.add_argument("--reference-python", type=lambda path: Path(path).absolute())
    parser.add_argument("--rounds", type=int, default=2, help="times each worker hears each file")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--pause", type=float, default=5, help="seconds between clips")
    options = parser.parse_args()
    print(describe())
    if options.what == "rate":
        sys.exit(not rates(options.reference_python, options.rounds))
    sys.exit(not during_a_long_one(options.minutes, options.pause))


if __name__ == "__main__":
    main()
