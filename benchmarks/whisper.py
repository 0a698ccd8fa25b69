"""Does Whisper scale with workers? One worker on one core, against two workers on two.

    python -m benchmarks.whisper

Each server is confined to its cores, HTTP process included, and is sent recorded speech by eight
clients for each worker. Every answer is compared with the reference. Needs Linux and two cores.
"""

import argparse
import itertools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from tests.serving import Server, serving
from tests.speech import RATE, REFERENCES, WHISPER, recording, samples_of

TARGET = 1.6
CLIENTS_PER_WORKER = 8
# Throughput is what is measured, so no request is to be refused for its deadline.
PATIENCE_SECONDS = 600
EXPECTED: dict[str, str] = REFERENCES["plain"]


def transcribe(server: Server, name: str) -> None:
    response = server.http.post(
        "/v1/audio/transcriptions",
        files={"file": recording(name)},
        headers={"X-Deadline-Ms": str(PATIENCE_SECONDS * 1000)},
        timeout=PATIENCE_SECONDS,
    )
    if response.status_code != 200 or response.json()["text"] != EXPECTED[name]:
        sys.exit(f"{name}: expected {EXPECTED[name]!r}, got {response.text}")


def recordings_per_second(cores: list[int], rounds: int) -> float:
    workers = len(cores)
    confined = ("taskset", "--cpu-list", ",".join(map(str, cores)))
    with (
        serving(WHISPER, "--workers", workers, prefix=confined) as server,
        ThreadPoolExecutor(CLIENTS_PER_WORKER * workers) as clients,
    ):

        def send(names: list[str]) -> float:
            start = time.perf_counter()
            list(clients.map(transcribe, itertools.repeat(server), names))
            return len(names) / (time.perf_counter() - start)

        # The first full batch is slow, because a worker's memory grows to hold it.
        send(list(EXPECTED) * workers)
        return send(list(EXPECTED) * workers * rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3, help="times each worker hears each file")
    rounds = parser.parse_args().rounds
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        sys.exit("this benchmark needs two cores")
    mean_seconds = sum(len(samples_of(name)) for name in EXPECTED) / RATE / len(EXPECTED)
    rates = []
    for workers in (1, 2):
        rates.append(rate := recordings_per_second(cores[:workers], rounds))
        speech = f"{rate * mean_seconds:.1f} s of speech a second"
        print(f"{workers} one-core worker(s): {rate:.2f} recordings/s, {speech}", flush=True)
    speedup = rates[1] / rates[0]
    print(f"speed-up: {speedup:.2f}x (target {TARGET}x); every answer matched the reference")
    sys.exit(speedup < TARGET)


if __name__ == "__main__":
    main()
