"""Sentiment, one text a request, against transformers' pipeline behind FastAPI.

.cache/export/bin/python -m benchmarks.tasks.sentiment      (scripts/test-export makes that Python)

Both servers and the load share this machine's cores, and the servers take turns.
"""

import argparse
import json
import os
import statistics
import sys

from benchmarks.embeddings import make_texts
from benchmarks.hardware import describe
from benchmarks.tasks.measuring import Round, Target, peer, send_all
from tests.serving import free_port, serving

MODEL = "hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TARGET, CLIENTS = 1.5, 32


def compare(targets: dict[str, Target], texts: int, rounds: int) -> float:
    results: dict[str, list[Round]] = {name: [] for name in targets}
    for seed in range(rounds):
        bodies = [json.dumps({"inputs": text}).encode() for text in make_texts(texts, seed)]
        for name, target in targets.items():
            send_all(target, bodies[:4], 4)
            results[name].append(send_all(target, bodies, CLIENTS))
        for replies in zip(*(each[-1].replies for each in results.values()), strict=True):
            ours, *others = (json.loads(reply)[0][0] for reply in replies)
            for other in others:
                assert (
                    ours["label"] == other["label"] and abs(ours["score"] - other["score"]) < 1e-3
                )
    rates = []
    for name, each in results.items():
        rates.append(statistics.median(one.per_second for one in each))
        cpu = statistics.median(one.cpu_ms for one in each)
        print(f"{name}: {rates[-1]:.1f} texts/s, {cpu:.1f} CPU ms a text")
    return rates[0] / max(rates[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=64, help="in each round")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    print(describe())
    port, cores = free_port(), len(os.sched_getaffinity(0))
    command = [sys.executable, "-m", "uvicorn", "benchmarks.tasks.sentiment_reference:app"]
    command += ["--port", str(port), "--log-level", "warning"]
    with (
        peer(command, port, "/threads", b'{"inputs": "ready"}') as theirs,
        serving(f"mood={MODEL}", "--workers", cores) as ours,
    ):
        targets = {
            "ortserve": Target(ours.process.pid, ours.port, "/models/mood"),
            "FastAPI def": theirs,
            "FastAPI async def": theirs._replace(path="/blocking"),
        }
        ratio = compare(targets, options.texts, options.rounds)
    print(f"{ratio:.2f}x the better reference (target {TARGET}x)")
    sys.exit(0 if ratio >= TARGET else "The target was missed.")


if __name__ == "__main__":
    main()
