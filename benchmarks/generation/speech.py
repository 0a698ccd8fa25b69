"""Whisper's rate and word error rate beside faster-whisper, and the delays of long work.

python -m benchmarks.generation.speech rate MODEL [--peer-python PATH --peer-model FOLDER]
python -m benchmarks.generation.speech long [--minutes 60]
python -m benchmarks.generation.speech first-sound

`rate` gives each contender one core, our HTTP included, and tells it the language. Its recordings
are those of Debian's pocketsphinx-testdata that have a transcript, clean and with noise. The peer's
model comes from `ct2-transformers-converter --quantization int8 --copy_files tokenizer.json`.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil

from benchmarks.generation import peers
from benchmarks.hardware import describe
from tests.serving import serving
from tests.speech import (
    RATE,
    REFERENCES,
    VOICE,
    WHISPER,
    decode,
    encode,
    recording,
    samples_of,
    words,
)

CLIENTS, TARGET = 8, 1.4
PATH, CLIP = "/v1/audio/transcriptions", "austen-880"
EXPECTED: dict[str, str] = REFERENCES["plain"]
CORPUS = Path("/usr/share/pocketsphinx/test/data")
SPOKEN = {"4": "four", "5": "five", "7": "seven", "8": "eight", "10": "ten", "mr": "mister"}


def transcribe(url: str, file: bytes, **fields: str) -> str:
    options = {"timeout": 7200, "trust_env": False, "verify": False}
    reply = httpx.post(url + PATH, files={"file": file}, data=fields, **options)
    return str(reply.raise_for_status().json()["text"])


def corpus() -> list[tuple[bytes, str]]:
    found = []
    for listing in (CORPUS / "librivox/transcription", CORPUS / "cards/cards.transcription"):
        for text, name in re.findall(r"<s>(.*)</s> \((.*)\)", listing.read_text()):
            clean = decode(listing.with_name(f"{name}.wav").read_bytes(), RATE)
            noise = np.random.default_rng(0).normal(0, clean.std() / 10, len(clean))
            found += [(encode(clean), text), (encode(clean + noise), text)]
    return found


def word_errors(truth: str, heard: str) -> int:
    said = [SPOKEN.get(word, word) for word in words(heard)]
    distances = list(range(len(said) + 1))
    for count, word in enumerate(words(truth), 1):
        above, distances = distances, [count]
        for place, other in enumerate(said):
            distances.append(
                min(above[place] + (word != other), above[place + 1] + 1, distances[-1] + 1)
            )
    return distances[-1]


def report(name: str, seconds: float, texts: list[str], truths: list[str]) -> tuple[float, float]:
    count = len(words(" ".join(truths)))
    rate, errors = len(texts) / seconds, 100 * sum(map(word_errors, truths, texts)) / count
    print(f"{name}: {rate:.2f} recordings/s, word error rate {errors:.1f}% of {count}", flush=True)
    return rate, errors


def served(model: str, precision: str, files: list[bytes]) -> tuple[float, list[str]]:
    # Throughput is what is measured, so no request is to be refused for its deadline.
    flags = "--precision", precision, "--deadline-ms", 600_000
    with serving(model, *flags, prefix=one_core()) as server, ThreadPoolExecutor(CLIENTS) as pool:
        print(*(line for line in server.log().splitlines() if "int8" in line), sep="\n")
        transcribe(server.url, files[0], language="en")
        began = time.perf_counter()
        texts = list(pool.map(lambda file: transcribe(server.url, file, language="en"), files))
        return time.perf_counter() - began, texts


def faster_whisper(python: Path, model: str, files: list[bytes]) -> tuple[float, list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.wav") for number in range(len(files))]
        for path, file in zip(paths, files, strict=True):
            path.write_bytes(file)
        command = [*one_core(), python, peers.HERE / "with_faster_whisper.py", model, *paths]
        seconds, texts = json.loads(subprocess.check_output(command))
    return seconds, texts


def one_core() -> tuple[str, ...]:
    return peers.on_cores([min(os.sched_getaffinity(0))])


def rates(options: argparse.Namespace) -> bool:
    files, truths = map(list, zip(*corpus()[: options.count], strict=True))
    (_, plain_errors), (rate, errors) = (
        report(f"ortserve, {precision}", *served(options.model, precision, files), truths)
        for precision in ("fp32", "int8")
    )
    if options.peer_python:
        theirs = faster_whisper(options.peer_python, options.peer_model, files)
        ratio = rate / report("faster-whisper, int8", *theirs, truths)[0]
        print(f"int8 gives {ratio:.2f}x faster-whisper (target {TARGET})")
        return ratio >= TARGET and errors <= plain_errors + 1
    return errors <= plain_errors + 1


def first_sound() -> bool:
    sentence = "The morning train left the station at seven, and nobody was late. "
    with serving(VOICE, "--deadline-ms", 600_000, env={"ORTSERVE_WORKERS": ""}) as server:

        def seconds(count: int) -> tuple[float, float]:
            """To the first sound, and to the last."""
            began, body = time.perf_counter(), {"input": sentence * count}
            with server.http.stream("POST", "/v1/audio/speech", json=body) as reply:
                times = [time.perf_counter() - began for _ in reply.raise_for_status().iter_raw()]
            return times[0], times[-1]

        one, ten = (np.median([seconds(count) for _ in range(3)], axis=0) for count in (1, 10))
    print(
        f"one sentence: {one[1]:.2f} s; ten: {ten[1]:.2f} s, and their first sound {ten[0]:.2f} s"
    )
    print(f"that is {ten[0] / one[1]:.2f}x one sentence (target 2 at most)")
    return bool(ten[0] <= 2 * one[1])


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
    parser.add_argument("what", choices=("rate", "long", "first-sound"))
    parser.add_argument("model", nargs="?", default=WHISPER)
    parser.add_argument("--peer-python", type=lambda path: Path(path).absolute())
    parser.add_argument("--peer-model", help="the folder of faster-whisper's model")
    parser.add_argument("--count", type=int, help="how many of the 20 recordings")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--pause", type=float, default=5, help="seconds between clips")
    options = parser.parse_args()
    print(describe())
    if options.what == "rate":
        sys.exit(not rates(options))
    if options.what == "first-sound":
        sys.exit(not first_sound())
    sys.exit(not during_a_long_one(options.minutes, options.pause))


if __name__ == "__main__":
    main()
